"""Whether the error of a simulator's learnt probabilities could change an answer."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pbcm_jax.analysis.estimate import proportion
from pbcm_jax.analysis.failures import failed_fits
from pbcm_jax.analysis.records.record import Record
from pbcm_jax.outcome import Flag

REAL_DATA = ""  # As a source of data sets. No model can have this name.
_ALPHA = 0.05
_NEAR = 3  # A fit that may be far too low matters if it is so near to winning.

# By fitted model: "trials" that were simulated, and the GOF's "errors" by source of data.
Approximations = Mapping[str, Mapping[str, Any]]


def _errors(names: Sequence[str], found: Approximations, source: str) -> np.ndarray:
    return np.array(
        [found[name]["errors"].get(source, 0) if name in found else 0 for name in names], float
    )


def sway(
    names: Sequence[str],
    gofs: Sequence[np.ndarray],
    found: Approximations,
    n_params: Sequence[int] | None,
    n_trials: float | None,
    m: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The share of choices that the errors would change, and the share that does no harm.

    That is, as for failed fits, twice the Monte Carlo error of a rate out of `m`, or 0.01. Both are
    by rule and generating model. The rules are the nominal one and, with `n_params`, AIC and BIC.

    Args:
        gofs: For each generating model, (replicates, fitted models).
    """
    from scipy.special import ndtr

    prices = [0, 1, np.log(max(n_trials or 1, 1)) / 2] if n_params else [0]
    shares, harmless = np.zeros((2, len(prices), len(names)))
    for (rule, price), (g, source) in itertools.product(enumerate(prices), enumerate(names)):
        scores = np.nan_to_num(gofs[g] + price * np.array(n_params or 0), nan=1e300, posinf=1e300)
        errors, best = _errors(names, found, source), scores.argmin(axis=1)[:, None]
        spread = np.hypot(errors, errors[best]) * (np.arange(len(names)) != best)
        with np.errstate(all="ignore"):
            chances = ndtr((scores.min(axis=1, keepdims=True) - scores) / spread)
        shares[rule, g] = np.where((spread > 0) & (scores < 1e300), chances, 0).max(axis=1).mean()
        harmless[rule, g] = max(2 * proportion(m * np.mean(best == g), m).se, 0.01)
    return shares, harmless


def tips_a_verdict(
    names: Sequence[str], gofs: Sequence[np.ndarray], observed: np.ndarray, found: Approximations
) -> bool:
    """Whether twice the errors could carry a model's p-value against any rival past 0.05."""
    for a, b in itertools.permutations(range(len(names)), 2):
        errors = [_errors(names, found, source)[[a, b]] for source in (names[a], REAL_DATA)]
        with np.errstate(invalid="ignore"):
            beyond = gofs[a][:, a] - gofs[a][:, b] - (observed[a] - observed[b])
        reach = 2 * np.linalg.norm(errors)
        low, high = ((np.sum(beyond >= edge) + 1) / (len(beyond) + 1) for edge in (reach, -reach))
        if low < _ALPHA <= high:
            return True
    return False


def doubts(record: Record) -> list[str]:
    """What the errors could change in this result."""
    names, m = record.names, len(record.replicates)
    found = {n: each for n, each in record.settings.get("approximation", {}).items() if n in names}
    if not found or len(names) < 2:
        return []
    gofs = list(np.where(failed_fits(record), np.nan, record.gof))
    counts = record.n_params if record.settings.get("gof") == "nll" else None
    shares, harmless = sway(names, gofs, found, counts, record.n_trials, m)
    rare = (record.flags & Flag.RARE > 0) & ~failed_fits(record)
    shares += np.any(
        rare
        & (record.gof <= np.fmin.reduce(record.gof, axis=2, keepdims=True) + _NEAR * bool(counts)),
        axis=2,
    ).mean(axis=1)
    worst = np.where(shares > harmless, shares, 0).max(axis=0)
    things = [f"the recovery of {n} by {s:.2g}" for n, s in zip(names, worst, strict=True) if s]
    if record.observation is not None:
        observed = np.array([record.observation.fits[name].gof for name in names], float)
        things += ["a verdict at alpha = 0.05"] * tips_a_verdict(names, gofs, observed, found)
    return things


def caution(things: Sequence[str]) -> str:
    return (
        f"Caution: the error of the learnt probabilities could change {', and '.join(things)}. "
        "Raise Simulated's effort. If one model is nested in another, no effort settles their ties."
    )


def pooled(records: Sequence[Record]) -> dict[str, dict[str, Any]]:
    """For a sum over participants. Errors add, since one emulator may serve them all."""
    each = [record.settings.get("approximation", {}) for record in records]
    return {
        name: {
            "trials": min(own[name]["trials"] for own in each),
            "errors": {
                s: sum(own[name]["errors"].get(s, 0) for own in each) for s in first["errors"]
            },
        }
        for name, first in each[0].items()
        if all(name in own for own in each)
    }
