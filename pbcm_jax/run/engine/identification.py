"""Which parameters a data set leaves open: those with distant values that fit as well.

Moving one coordinate at a time finds ignored parameters and plateaus, and says what "distant" is in
each one's units. Descents from around the estimate then find ridges, and descents from afar find
mirror images, such as a mixture's.
"""

from typing import NamedTuple

import numpy as np

from pbcm_jax.core.arrays import PyTree, epsilon
from pbcm_jax.core.fitting.plan import Effort, Origin
from pbcm_jax.core.fitting.search import Fits
from pbcm_jax.core.model.coordinates import Coordinates, valid_points
from pbcm_jax.core.model.model import Params
from pbcm_jax.core.rows import pieces, repeated, rows_of
from pbcm_jax.outcome import Status
from pbcm_jax.run.engine.fitter import Fitter
from pbcm_jax.run.engine.structure import rank_of

_WORSE, _FLAT = 0.5, 1e-3  # In nats: one standard error away, and no difference at all.
_DISTANT = 0.5  # Of that standard error. An identified parameter is flat over 0.09 of it.
_SAME_DIGITS = 1e-3  # Values this close, relatively, differ only by where a descent stopped.
_SHARES = 0.5 ** np.arange(80)[::-1]  # Of the way to a bound.
_FURTHEST = 1e9  # Times the estimate, where the bound is further still.
_FAR = 0.2  # Of the span between the points halfway to each bound.
_DESCENTS = 16  # Of each kind.
_AT_ONCE = 16  # Coordinates whose slices are scored together.


class Identification(NamedTuple):
    identified: Params  # True or False for each element.
    rank: int  # How many directions of the space move the predictions.
    elsewhere: Params  # A few other points of the space, stacked.


def identify(fitter: Fitter, batch: PyTree, x: np.ndarray) -> Identification:
    """For a batch of one data set, whose best fit has the coordinates `x`."""
    best = _scores(fitter, batch, x[None])
    if not fitter.size:
        return Identification(_by_name(np.ones(_flat(best).size, bool), best), 0, best.params)
    space = Coordinates(fitter.model.params)
    unit = 1 if fitter.gof == "nll" else abs(best.gof[0]) / 2
    rounding = 8 * epsilon() * abs(best.gof[0])
    widths, scales, reach, alike = _slices(fitter, batch, space, x, best, unit, rounding)

    noise = np.random.default_rng(0).normal(size=(_DESCENTS, len(x)))
    far = fitter.scattered(batch, _DESCENTS)
    starts = np.stack([valid_points(space, x + 3 * widths * noise), far], axis=1).reshape(
        -1, len(x)
    )
    descent = Effort(1, 1, origin=Origin.GIVEN, full=not fitter.light)
    found = fitter.score(repeated(rows_of(batch, 0), len(starts)), starts, descent)
    tied = np.abs(found.gof - best.gof) <= fitter.resolution * unit + rounding
    alike = np.concatenate([alike, _flat(found)[tied & (found.status == Status.CONVERGED)]])

    spread = np.ptp(alike, axis=0)
    size = np.minimum(np.abs(alike).max(axis=0), reach)
    settled = spread <= np.maximum(_DISTANT * scales, _SAME_DIGITS * size)
    rank = fitter.model.n_params
    if not settled.all() and fitter.blank is not None:
        rank = rank_of(fitter, batch)
    return Identification(_by_name(settled, best), rank, _scores(fitter, batch, starts[:8]).params)


def _slices(
    fitter: Fitter,
    batch: PyTree,
    space: Coordinates,
    x: np.ndarray,
    best: Fits,
    unit: float,
    rounding: float,
) -> tuple[np.ndarray, ...]:
    """Each coordinate's width; each parameter's width, range, and extremes that fit as well."""
    limit = _FURTHEST * np.maximum(np.abs(x), 1)
    room = np.clip(np.array([space.lower, space.upper]) - x, -limit, limit)
    centre = _flat(best)
    widths, (scales, reach), alike = np.zeros(len(x)), np.zeros((2, centre.size)), centre
    for first in range(0, len(x), _AT_ONCE):
        some = np.arange(first, min(first + _AT_ONCE, len(x)))
        steps = (room[:, some].T[..., None] * _SHARES).reshape(len(some), -1)
        points = x + steps[..., None] * (some[:, None, None] == np.arange(len(x)))
        found = _scores(fitter, batch, valid_points(space, points.reshape(-1, len(x))))
        values, rises = _flat(found), found.gof - best.gof
        reach = np.maximum(reach, np.ptp(values, axis=0))
        alike = np.concatenate([alike, values[np.abs(rises) <= _FLAT * unit + rounding]])
        alike = np.stack([alike.min(axis=0), alike.max(axis=0)])
        sound = np.isfinite(rises).reshape(len(some), 2, -1)
        worse = sound & (rises > _WORSE * unit + rounding).reshape(sound.shape)
        for i, column in enumerate(some):
            # The first step to each side that fits worse or, if there is none, any step.
            firsts = worse[i] & (np.cumsum(worse[i], axis=1) == 1)
            chosen = (firsts if firsts.any() else sound[i]).ravel()
            moved = values.reshape(*steps.shape, -1)[i, chosen] - centre
            # Steps double, so the true width is about this much less.
            widths[column] = np.abs(steps[i, chosen]).max(initial=0) / np.sqrt(2)
            scales = np.maximum(scales, np.abs(moved).max(axis=0, initial=0) / np.sqrt(2))
    return widths, scales, reach, alike


def on_plateaus(fitter: Fitter, data: PyTree, x: np.ndarray) -> np.ndarray:
    """(data sets, elements): whether a distant value fits as well as at each one's best `x`.

    This is the quick part of `identify`, for many data sets: each coordinate moves alone, and only
    halfway to each bound.
    """
    space, count = Coordinates(fitter.model.params), 1 + 2 * fitter.size
    moves = np.concatenate([np.zeros((1, fitter.size)), *[np.eye(fitter.size) / 2] * 2])
    marks = []
    for some, best in pieces((np.arange(len(x)), x[:, None]), max(fitter.block // count, 1)):
        limit = _FURTHEST * np.maximum(np.abs(best), 1)
        ends = np.repeat([space.lower, space.upper], [1 + fitter.size, fitter.size], axis=0)
        points = best + moves * np.clip(ends - best, -limit, limit)
        points = valid_points(space, points.reshape(-1, fitter.size))
        found = fitter.score(rows_of(data, np.repeat(some, count)), points)
        gof, values = found.gof.reshape(-1, count), _flat(found).reshape(len(some), count, -1)
        size, gaps = np.abs(gof[:, :1]), np.abs(values - values[:, :1])
        flat = _FLAT * (1 if fitter.gof == "nll" else size / 2) + 8 * epsilon() * size
        distant = gaps > _FAR * np.ptp(values, axis=1, keepdims=True) + 8 * epsilon() * np.abs(
            values
        )
        marks.append(np.any(distant & (np.abs(gof - gof[:, :1]) <= flat)[..., None], axis=1))
    return np.concatenate(marks)


def _scores(fitter: Fitter, batch: PyTree, points: np.ndarray) -> Fits:
    return fitter.score(repeated(rows_of(batch, 0), len(points)), points)


def _flat(score: Fits) -> np.ndarray:
    """(points, elements of the parameters)."""
    n = len(score.gof)
    return np.concatenate([np.zeros((n, 0)), *(v.reshape(n, -1) for v in score.params.values())], 1)


def _by_name(flat: np.ndarray, like: Fits) -> Params:
    one = rows_of(like.params, 0)
    parts = np.split(flat, np.cumsum([np.size(value) for value in one.values()], dtype=int))
    return {name: part.reshape(np.shape(one[name])) for name, part in zip(one, parts, strict=False)}
