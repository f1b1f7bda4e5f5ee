"""The step that minimises a quadratic within the spaces, and the convergence test it gives."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import epsilon
from pbcm_jax.core.fitting.objective import Expansion
from pbcm_jax.core.lanewise import deepest_pivot, least_pivot, solve
from pbcm_jax.core.model.coordinates import Coordinates

_APPROACH = 0.9  # The share of the way to a bound taken by a step that may not land on it.


class Step(NamedTuple):
    point: Array
    cut_short: Array  # Coordinates that a bound stopped.
    expected: Array  # The decrease that the quadratic expects at `point`.
    remaining: Array  # The decrease still to be had, by the Newton decrement.
    undamped: Array  # Whether the damping was too small to hide any of that.
    singular: Array  # Whether less damping might show a valley too flat for the curvature's digits.
    stiffness: Array  # The damping that, if added, would about halve the step.


def tolerance(at: Expansion, ulp: Array, relative: float) -> Array:
    """The least decrease worth another step: `relative` units, or what rounding hides."""
    return jnp.maximum(relative * at.unit, 2 * at.noise + jnp.sum(ulp**2 * _diagonal(at), axis=0))


def lengths(at: Expansion, size: Array) -> Array:
    """How far each coordinate moves, within its `size`, to change the loss by about a unit."""
    length = jnp.sqrt(at.unit[None] / _diagonal(at))
    return jnp.where((length > 0) & (length < size), length, size)


def _diagonal(at: Expansion) -> Array:
    return jnp.abs(jnp.diagonal(at.curvature).T)


def propose(
    coordinates: Coordinates,
    x: Array,
    at: Expansion,
    size: Array,
    damping: Array,
    may_land: Array,
    negligible: Array,
) -> Step:
    """A Levenberg-Marquardt step on the face of the spaces that the gradient presses against.

    The largest coordinate of each simplex takes up the others' changes, so that near `x` every
    space is a box (Bertsekas, 1982).
    """
    pivots = coordinates.largest(x)
    gradient = _eliminate(coordinates, pivots, at.gradient)
    curvature = _eliminate(coordinates, pivots, at.curvature)
    curvature = _eliminate(coordinates, pivots, curvature.swapaxes(0, 1))
    diagonal = _diagonal(at._replace(curvature=curvature))
    # The second term bounds steps where the loss is straight.
    scale = diagonal + jnp.abs(gradient) / size

    lower, upper = coordinates.lower[:, None], coordinates.upper[:, None]
    below, above = lower - x, upper - x
    downhill = jnp.abs(jnp.where(gradient > 0, below, above))
    pressed = (downhill * diagonal < jnp.abs(gradient)) & (
        (downhill * jnp.abs(gradient) <= negligible[None]) | (downhill <= epsilon() * jnp.abs(x))
    )
    reach = jnp.where(may_land, 1, _APPROACH)
    least, most = reach * below, reach * above
    idle = pivots | (scale < jnp.finfo(x.dtype).tiny / epsilon())

    unit = jnp.where(idle, 0, 1 / jnp.sqrt(scale))
    scaled = curvature * unit[:, None] * unit[None]
    eye = jnp.eye(len(x), dtype=bool)[:, :, None]

    def solve_face(_: int, face: tuple[Array, ...]) -> tuple[Array, ...]:
        held, step, remaining, weakest = face
        fixed = jnp.where(held, step, 0)
        pull = jnp.where(held, 0, unit * (gradient + jnp.sum(curvature * fixed[None], axis=1)))
        matrix = jnp.where(held[:, None] | held[None], eye, scaled + eye * damping[None, None])
        solution, pivot = solve(matrix, pull, jnp.minimum(damping, least_pivot())[None, None])
        step = jnp.where(held, step, -unit * solution)
        # Only the first face proves anything: later ones hold coordinates on a guess.
        first = remaining < 0
        remaining = jnp.where(first, jnp.abs(jnp.sum(pull * solution, axis=0)) / 2, remaining)
        held |= (step < below) | (step > above)
        step = jnp.where(step < below, least, jnp.where(step > above, most, step))
        return held, step, remaining, jnp.where(first, pivot, weakest)

    # A second solve lets the others make up for the coordinates that a bound stopped.
    onto_bound = jnp.where(pressed & ~idle, jnp.where(gradient > 0, least, most), 0)
    unknown = -jnp.ones_like(damping)
    held, step, remaining, weakest = lax.fori_loop(
        0, 2, solve_face, (pressed | idle, onto_bound, unknown, unknown)
    )

    point, share = x + step, jnp.ones_like(damping)
    for run in coordinates.simplices:
        spent, stock = step[run].sum(axis=0), x[run].max(axis=0)
        share = jnp.minimum(share, _APPROACH * stock / jnp.maximum(spent, _APPROACH * stock))
    if coordinates.simplices:
        step = step * share[None]
        point = x + step
        for run in coordinates.simplices:
            point = point.at[run].add(-(pivots[run] * step[run].sum(axis=0, keepdims=True)))
    point = jnp.where(step <= below, lower, jnp.where(step >= above, upper, point))
    point = coordinates.normalise(jnp.clip(point, lower, upper))

    slope = jnp.sum(gradient * step, axis=0)
    bend = jnp.sum(step * jnp.sum(curvature * step[None], axis=1), axis=0)
    length = jnp.sum(scale * step**2, axis=0)
    return Step(
        point=point,
        cut_short=held & ~idle,
        expected=-slope - bend / 2,
        remaining=remaining,
        undamped=damping <= jnp.maximum(least_pivot(), 0.01 * weakest),
        singular=(weakest < 10 * least_pivot()) & (damping > deepest_pivot()),
        stiffness=jnp.maximum(damping, jnp.where(length > 0, jnp.abs(slope) / length, 1)),
    )


def _eliminate(coordinates: Coordinates, pivots: Array, derivative: Array) -> Array:
    """Derivatives along the first axis, for moves that each simplex's pivot pays for."""
    chosen = pivots if derivative.ndim == 2 else pivots[:, None]
    for run in coordinates.simplices:
        of_pivot = jnp.sum(jnp.where(chosen[run], derivative[run], 0), axis=0, keepdims=True)
        derivative = derivative.at[run].add(-of_pivot)
    return derivative
