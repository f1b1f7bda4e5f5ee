"""The diffusion model by hddm-wfpt's likelihood and L-BFGS-B, with HDDM's settings. No JAX here."""

import numpy as np
from scipy.optimize import minimize

# Each parameter's bounds and generating range.
SIMPLE = {
    "drift": (-15, 15, -3, 3),
    "boundary": (0.1, 10, 0.8, 2.5),
    "start": (0.02, 0.98, 0.35, 0.65),
    "non_decision": (0, 2, 0.2, 0.5),
}
FULL = SIMPLE | {  # No start can reach a boundary, which the peer has no way to keep from.
    "start": (0.3, 0.7, 0.35, 0.65),
    "drift_sd": (0, 6, 0.5, 2),
    "start_range": (0, 0.5, 0.1, 0.4),
    "non_decision_range": (0, 1, 0.05, 0.3),
}
_SETTINGS = {"err": 1e-4, "n_st": 2, "n_sz": 2, "use_adaptive": True, "simps_err": 1e-3}
_IMPOSSIBLE = 1e5


def nll(x, signed, likelihood):
    v, a, w, t0, sv, sw, st0 = np.pad(x, (0, len(FULL) - len(x)))
    value = -likelihood(signed, v, sv, a, w, sw, t0 + st0 / 2, st0, **_SETTINGS)
    return value if np.isfinite(value) else _IMPOSSIBLE


def fit(ranges, choice, rt):
    """The estimates from one start, with the non-decision time kept below the fastest response."""
    from hddm_wfpt import wfpt  # Only these rows need it.

    table = np.array([*ranges.values()], float)
    start, bounds = table[:, 2:].mean(axis=1), table[:, :2]
    start[3], bounds[3, 1] = 0.8 * rt.min(), rt.min() - 1e-4
    signed = np.where(choice == 1, rt, -rt)
    return minimize(nll, start, (signed, wfpt.wiener_like), "L-BFGS-B", bounds=bounds).x
