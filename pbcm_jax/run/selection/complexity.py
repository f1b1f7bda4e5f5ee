"""The complexity of a model, as minimum description length measures it."""

import math
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array
from scipy.special import expit

from pbcm_jax.analysis.estimate import Estimate
from pbcm_jax.analysis.penalties import Penalty
from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.crossfit.priors import sample_prior, volume_of
from pbcm_jax.core.fitting.fit import as_solver
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.integration import jeffreys
from pbcm_jax.core.integration.information import Volume, roots_at
from pbcm_jax.core.keys import Key
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.model import Model
from pbcm_jax.run.engine.devices import Devices, on_its_devices
from pbcm_jax.run.selection.integrals import joined, keys_for, log_volume
from pbcm_jax.run.selection.nml import nml


@on_its_devices
def complexity(
    key: Key,
    model: Model,
    design: PyTree,
    *,
    method: str = "fia",
    solver: Solver | None = None,
    progress: bool = True,
    chunk_size: int | None = None,
    devices: Devices = None,
) -> Penalty:
    """The MDL penalty in nats, as an `Estimate`. Add it to the negative log-likelihood.

    Args:
        key: A JAX key or an integer seed.
        method: "fia" is -(k/2) ln 2 pi + ln of the integral of sqrt(det I) over the feasible set,
            with I the Fisher information of the whole data set. It needs identified parameters
            and a large sample, and has a `.caveat` where the sample is too small. "nml" is ln of
            the sum over all data sets of the maximised likelihood, and needs neither. It is
            exact, with error 0, where there are at most 50,000 data sets.
        progress: Whether to show a bar.

    `solver`, `chunk_size` and `devices` are those of NML's fits.
    """
    model, solver = inputs.as_model(model), as_solver(solver)
    if not (isinstance(method, str) and method in ("fia", "nml")):
        raise ValueError(f"method must be 'fia' or 'nml', not {method!r}.")
    keys, design = keys_for(key, model.name, method), inputs.as_design(design, [model])
    if not model.n_params:
        sample_prior(key, model, design)  # An infeasible model is an error, not simple.
        found = Estimate(0.0, 0.0)
    elif method == "fia":
        found = _fia(keys, volume_of(model, design), progress)
    else:
        options = {"solver": solver, "chunk_size": chunk_size, "devices": devices}
        found = nml(keys, model, design, progress=progress, **options)
    return Penalty(
        found.value, found.se, caveat=found.caveat, method=method, n_params=model.n_params
    )


def _fia(keys: Iterator[Array], volume: Volume, progress: bool) -> Estimate:
    size = log_volume(keys, volume, progress)
    value = size.value - volume.model.n_params / 2 * math.log(2 * math.pi)
    if value < 0:
        cause = "it is below the 0 of a model with no free parameter"
    elif names := _unresolved(volume, next(keys)):
        cause = f"fixing {' or '.join(map(repr, names))} would raise it"
    else:
        return Estimate(value, size.se, caveat=size.caveat)
    too_small = f"the sample is too small for FIA, since {cause}; use NML"
    return Estimate(value, size.se, caveat=joined(size.caveat, too_small))


def _unresolved(volume: Volume, key: Array) -> list[str]:
    """The parameters that can be fixed so as to give a nested model with a larger FIA.

    Averaged over a density g of the fixed value, the ratio of the two models' exp(FIA) is the mean
    under Jeffreys' prior of g times sqrt(2 pi) times that parameter's standard error.
    """
    pool = jeffreys.survey(volume).pool
    logits, roots, feasible = jax.device_get(roots_at(volume, pool.particles.z[::4], key))
    usable = feasible & np.isfinite(roots).all(axis=(1, 2))
    logits, roots = logits[usable].astype(float), roots[usable].astype(float)
    lengths = np.maximum(np.linalg.norm(roots, axis=2), 1e-150)
    errors = np.linalg.norm(np.linalg.pinv(roots / lengths[..., None]), axis=1) / lengths
    ratios = math.sqrt(2 * math.pi) * errors * expit(logits) * expit(-logits)
    # Capping lowers the mean, so that no single point can raise the alarm.
    raised = np.minimum(ratios, 10).mean(axis=0) > 1
    return list(dict.fromkeys(np.array(volume.transform.owners)[raised].tolist()))
