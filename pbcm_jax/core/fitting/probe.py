"""A check of a finished descent by values alone, since a gradient can be no guide."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, as_float, epsilon
from pbcm_jax.core.fitting.candidates import extent
from pbcm_jax.core.fitting.endpoint import Endpoint
from pbcm_jax.core.fitting.objective import Objective
from pbcm_jax.core.fitting.program import HOPELESS
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.rows import map_chosen, where_rows

_SHORT_RUNGS, _RUNGS = 13, 48  # Those within a factor of e of the point, and all.
_MOST_LINES = 32  # More coordinates than this move in groups.
_NEARBY = 2  # A jump counts if one of its sides is within this many units of the end's loss.
_LEAST_JUMP = 1e-3  # In units, which are nats or tenths of another GOF.
_ENOUGH_STARTS = 64  # For the search itself to try each parameter in other decades.
_LEVELS = 11  # Enough subdivisions to get from a whole line to neighbouring floats.


class Finding(NamedTuple):
    lower: Array  # A point with a clearly lower loss, or NaN.
    jumps: Array  # Whether the loss jumps nearby.


class _Zoom(NamedTuple):
    level: Array
    steps: Array  # (lines, rungs): how far along its line each point is.
    here: Array  # The loss at the end itself.
    found: Finding


def is_needed(continuous: bool, solver: Solver) -> bool:
    """A continuous loss needs no probe, unless the starts may be too few to leave a plateau."""
    return bool(solver.starts) or solver.thorough_starts < _ENOUGH_STARTS or not continuous


def probe(
    objective: Objective, chosen: Array, lanes: int, datasets: PyTree, ends: Endpoint
) -> Finding:
    """What there is around the chosen ends. Only those with a finding pay for `noise`."""

    def look(wary: Array, state: tuple[Array, Finding]) -> tuple[Array, Finding]:
        each = jax.vmap(functools.partial(_around, objective, wary > 0))
        found = map_chosen(each, state[0], max(1, lanes // _RUNGS), datasets, ends.x, ends.margin)
        found = where_rows(state[0], found, nothing)
        return found.jumps | ~jnp.isnan(found.lower[:, 0]), found

    nothing = Finding(jnp.full_like(ends.x, jnp.nan), jnp.zeros_like(chosen))
    return lax.fori_loop(0, 2 * chosen.any(), look, (chosen, nothing))[1]


def _around(objective: Objective, wary: Array, data: PyTree, x: Array, margin: Array) -> Finding:
    """Look both ways along each coordinate, at every scale from its last digits to its bounds.

    Then zoom in on the least smooth part of each line. A curve or a kink fades as the pieces
    shrink, and a jump does not. If `wary`, points whose loss is lost in rounding count for neither.
    """
    coordinates, count = objective.coordinates, min(len(x), _MOST_LINES)
    lower, upper, scale = extent(objective, coordinates.lower, coordinates.upper, x)
    # Lines are straight in arcsinh(x / scale), a logarithm that passes through zero.
    start, *bounds = jnp.arcsinh(jnp.stack([x, lower, upper]) / scale[None])
    scale = scale[:, None]
    groups = np.arange(len(x)) % count == np.arange(count)[:, None]
    spans = jnp.concatenate([groups * (bound - start)[None] for bound in bounds])

    def points_at(span: Array, steps: Array) -> Array:
        moves = jnp.sign(span)[:, None] * jnp.minimum(jnp.abs(span)[:, None], steps[None])
        # Short moves are made from `x` itself, which the logarithm would round.
        short = x[:, None] + 2 * scale * jnp.cosh(start[:, None] + moves / 2) * jnp.sinh(moves / 2)
        points = jnp.where(jnp.abs(moves) <= 1, short, scale * jnp.sinh(start[:, None] + moves))
        return coordinates.normalise(jnp.clip(points, lower[:, None], upper[:, None]))

    def along(line: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        points = points_at(*line)
        lanes = jax.tree.map(lambda a: jnp.broadcast_to(a[..., None], (*a.shape, _RUNGS)), data)
        losses = objective.losses(points, lanes)
        noise = functools.partial(objective.noise, points, lanes, of_params=True)
        return points.T, losses, lax.cond(wary, noise, lambda: jnp.zeros_like(losses))

    def look(zoom: _Zoom) -> _Zoom:
        points, losses, noise = lax.map(along, (spans, zoom.steps))
        first = zoom.level == 0
        here = jnp.where(first, losses[0, 0], zoom.here)
        unit = 1 if objective.gof == "nll" else 0.1 * jnp.abs(here)
        least = jnp.maximum(_LEAST_JUMP * unit, 10 * margin)
        losses = jnp.where(
            (jnp.abs(losses - here) < HOPELESS * unit / 2) & (noise < least / 20), losses, jnp.nan
        )

        lowest = jnp.argmin(jnp.nan_to_num(losses, nan=jnp.inf))
        beaten = losses.ravel()[lowest] < here - least / 5
        point = jnp.where(beaten, points.reshape(-1, len(x))[lowest], jnp.nan)

        near, rises = losses <= here + _NEARBY * unit, jnp.diff(losses, axis=1)
        # How far each rise is from the more similar of its neighbours.
        bends = jnp.pad(jnp.abs(jnp.diff(rises, axis=1)), ((0, 0), (1, 1)), constant_values=jnp.nan)
        odd = jnp.nan_to_num(jnp.fmin(bends[:, 1:], bends[:, :-1]) * (near[:, 1:] | near[:, :-1]))
        # The first rungs are uneven, so the piece after them is all of the line that is nearby.
        last = jnp.argmin(near & (jnp.arange(_RUNGS) < _RUNGS - 1)[None], axis=1)
        piece = jnp.argmax(odd, axis=1)
        ends = jnp.where(first, jnp.stack([0 * last, last], 1), jnp.stack([piece, piece + 1], 1))
        a, b = jnp.take_along_axis(zoom.steps, ends, axis=1, mode="clip").T[..., None]
        found = Finding(jnp.where(first, point, zoom.found.lower), first | (odd.max() > least))
        return _Zoom(
            zoom.level + 1, a + (b - a) * as_float(np.linspace(0, 1, _RUNGS))[None], here, found
        )

    length = jnp.abs(spans).max(axis=1, keepdims=True)
    short = np.r_[
        0, np.geomspace(1e3 * epsilon(), 1, _SHORT_RUNGS), np.ones(_RUNGS - _SHORT_RUNGS - 1)
    ]
    long = np.r_[np.zeros(_SHORT_RUNGS), np.linspace(0, 1, _RUNGS - _SHORT_RUNGS) ** 2]
    steps = jnp.minimum(length, 1) * as_float(short - long)[None] + length * as_float(long)[None]
    zoom = _Zoom(jnp.int32(0), steps, x[0], Finding(x, jnp.bool_(True)))
    return lax.while_loop(lambda z: z.found.jumps & (z.level <= _LEVELS), look, zoom).found
