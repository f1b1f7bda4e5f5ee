"""Finding responses that came too soon to be decisions."""

from collections.abc import Callable, Mapping

import jax
import numpy as np

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.distributions.response_times.base import ResponseTimes
from pbcm_jax.core.distributions.sequential import Sequential

_SOONEST = 0.1  # Seconds. Nobody sees a stimulus and answers it in less.
_MOST, _RATIO, _NEXT = 0.2, 3, 10
_BY_CHANCE = 0.005  # Several times the share of data sets from the default spaces that look so.


def refuse_fast_guesses(
    given: Mapping[str, tuple[PyTree, PyTree]], distribution_for: Callable[[PyTree], object]
) -> None:
    """Without lapses, the fastest time caps the non-decision time, and so decides a whole fit."""
    for label, (design, data) in given.items():
        trials = data.get("response", data) if isinstance(data, dict) else None
        if not (isinstance(trials, dict) and trials.keys() == {"choice", "rt"}):
            return
        if np.shape(trials["choice"]) != np.shape(trials["rt"]):  # A user's own layout.
            return
        times = np.where((trials["choice"] >= 0) & (trials["rt"] > 0), trials["rt"], np.inf)
        if not np.any(times < _SOONEST):
            continue
        times = np.where(_unguarded(distribution_for(design), times.ndim - 1), times, np.inf)
        rows = np.flatnonzero(_has_gap(np.sort(times.reshape(len(times), -1))))
        if len(rows) > _BY_CHANCE * len(times):
            own = times[rows[0]]
            place = ", ".join(map(str, np.unravel_index(own.argmin(), own.shape)))
            raise ValueError(
                f"In {label}{f'[{rows[0]}]' * (len(times) > 1)}, trial {place} took "
                f"{own.min():.3g} s, far less than the others. Such a fast guess would cap the "
                "non-decision time and distort every estimate. Drop or mask the times under "
                f"{_SOONEST} s, or give the model lapses, as with lapse=0.02."
            )


def _unguarded(distribution: object, axes: int) -> np.ndarray:
    """The trials that count, and that cannot be put down to a lapse."""
    counted = np.array(True)
    if isinstance(distribution, Sequential):
        if distribution.mask is not None:
            counted = np.reshape(np.asarray(distribution.mask) != 0, (-1,) + (1,) * (axes - 1))
        first = jax.tree.map(lambda column: column[0], distribution.inputs)
        distribution = distribution._trial(distribution.state, first)
    if not isinstance(distribution, ResponseTimes) or "lapse" in distribution.arguments:
        return np.array(False)
    return counted & np.asarray(distribution.counted)


def _has_gap(times: np.ndarray) -> np.ndarray:
    """Whether a few of each row's sorted times lie far below the rest, for how those spread."""
    counts = np.isfinite(times).sum(axis=1, keepdims=True)
    ranks = np.arange(1, times.shape[1])
    fast, following = times[:, :-1], times[:, 1:]
    # Of few trials, the tenth after would be in the slow tail.
    later = np.minimum(ranks + np.minimum(_NEXT, counts // 3), len(ranks))
    crowded = 2 * following > fast + np.take_along_axis(times, later, axis=1)
    apart = following > np.where(crowded, _RATIO, 10 * _RATIO) * fast
    return np.any(apart & (fast < _SOONEST) & (ranks <= _MOST * counts), axis=1)
