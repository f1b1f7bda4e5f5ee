"""The Gauss-Newton curvature of a cellwise loss, skipping the zeros of the model's Jacobian."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import Numbers, as_float, epsilon, float_dtype
from pbcm_jax.core.batching import in_lanes
from pbcm_jax.core.compiling import compiled
from pbcm_jax.core.fitting.jacobian import with_slopes
from pbcm_jax.core.fitting.objective import Objective
from pbcm_jax.core.fitting.problem import Problem
from pbcm_jax.core.lanewise import chain, take, total

_MOST_COLOURS = 6
_LEAST_COORDINATES = 4  # Fewer leave nothing to save.
_MOST_ENTRIES = 2**26  # In the table of which pairs of coordinates share which cells.
_POWERS = 1, 1, 1, 1, 4, 8, 16, 32  # Of random shares of the ranges, since bounds may be generous.


class Sparsity(NamedTuple):
    """Which coordinates reach which cells.

    Coordinates that share no cell have one colour, and are differentiated together. The slopes
    are stored by colour, then cell; the tables below index them, padded with zero weights.
    """

    seeds: Numbers  # (colours + 1, coordinates). The last is a direction that checks the others.
    check: Numbers  # (colours, cells): the weights that should give the slopes in that direction.
    own: Numbers  # (cell, slope, weight), each (most cells per coordinate, coordinates).
    shared: Numbers  # (cell, slope, slope, weight), each (most per pair, coordinates, coordinates).


def gauss_newton(
    objective: Objective, sparsity: Sparsity | None, x: Array, slope: Array, weight: Array
) -> tuple[Array, Array, Array, Array]:
    """The prediction, and the loss's gradient, diagonal curvature and other curvature."""

    if sparsity is None:
        prediction, jacobian = in_lanes(with_slopes(objective.predictions), x, None)
        gradient, curvature = chain(jacobian, slope, weight)
        return prediction, gradient, jnp.diagonal(curvature).T, curvature

    def along_seeds(x: Array) -> tuple[Array, Array]:
        along = functools.partial(jax.jvp, objective.predictions, (x,))
        return jax.vmap(lambda seed: along((seed,)), out_axes=(None, 0))(sparsity.seeds)

    prediction, slopes = in_lanes(along_seeds, x)
    # The pattern was seen at a few points only. Where it does not hold, the step is refused.
    parts = slopes[:-1] * sparsity.check[..., None]
    slack = epsilon() ** 0.5 * total(jnp.abs(parts)) + 16 * epsilon() * jnp.abs(prediction)
    holds = jnp.all(jnp.abs(total(parts) - slopes[-1]) <= slack, axis=0, keepdims=True)

    slopes = slopes.reshape(-1, x.shape[1])
    cell, own, present = sparsity.own
    own = take(slopes, own) * present[..., None]
    gradient = jnp.where(holds, total(own * take(slope, cell)), jnp.nan)
    diagonal = total(own**2 * take(weight, cell))
    cell, left, right, present = sparsity.shared
    products = take(slopes, left) * take(slopes, right) * take(weight, cell)
    return prediction, gradient, diagonal, total(products * present[..., None])


def reach_of(problem: Problem) -> np.ndarray | None:
    """Which coordinates move which cells' predictions, if that is worth knowing."""
    n = problem.size
    worthwhile = n >= _LEAST_COORDINATES and n * n * problem.n_cells <= _MOST_ENTRIES
    return np.asarray(_reach(problem)) if problem.cellwise and worthwhile else None


@compiled
def _reach(problem: Problem) -> Array:
    objective = Objective(problem)
    coordinates = objective.coordinates
    shares = np.random.default_rng(0).random((problem.size, len(_POWERS))) ** _POWERS
    lower = jnp.where(
        coordinates.lower > -jnp.inf, coordinates.lower, jnp.minimum(coordinates.upper - 1, 0)
    )
    width = jnp.where(coordinates.upper < jnp.inf, coordinates.upper - lower, 1)
    points = coordinates.normalise(lower[:, None] + width[:, None] * as_float(shares))
    return jnp.any(
        jnp.abs(in_lanes(with_slopes(objective.predictions), points, None)[1]) > 0, axis=-1
    )


def compress(reach: np.ndarray | None) -> Sparsity | None:
    """Tables for `reach[cell, coordinate]`, or None if dense arithmetic would be as quick."""
    if reach is None:
        return None
    n_cells, n = reach.shape
    overlap = reach.T.astype(float) @ reach
    colours = np.zeros(n, int)
    for j in range(n):
        taken = colours[:j][overlap[j, :j] > 0]
        colours[j] = np.setdiff1d(np.arange(j + 1), taken)[0]
    np.fill_diagonal(overlap, 0)
    count = colours.max() + 1
    if count > min(_MOST_COLOURS, n // 2 - 1) or overlap.max() > n_cells / 4:
        return None

    seeds = np.arange(count)[:, None] == colours
    direction = 1 + np.random.default_rng(0).random(n)
    rows = colours * n_cells
    cell, present = _listed(reach)
    own = cell, cell + rows, present
    cell, present = _listed(reach[:, :, None] & reach[:, None] & ~np.eye(n, dtype=bool))
    shared = cell, cell + rows[:, None], cell + rows, present
    return Sparsity(
        seeds=np.vstack([seeds, direction]).astype(float_dtype()),
        check=((seeds * direction) @ reach.T).astype(float_dtype()),
        own=tuple(map(_narrow, own)),
        shared=tuple(map(_narrow, shared)),
    )


def _listed(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The true cells along the first axis, padded to one length, and which entries are real."""
    cells = np.argsort(~mask, axis=0, stable=True)[: max(1, mask.sum(axis=0).max())]
    return cells, np.take_along_axis(mask, cells, axis=0)


def _narrow(table: np.ndarray) -> np.ndarray:
    return table.astype(float_dtype() if table.dtype == bool else np.int32)
