"""Which bounds and ties a fit lies on, judged by its GOF, which has no units or spelling."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.batching import in_lanes
from pbcm_jax.core.compiling import compiled
from pbcm_jax.core.fitting.candidates import extent
from pbcm_jax.core.fitting.objective import Objective
from pbcm_jax.core.fitting.problem import Problem
from pbcm_jax.core.model.model import Params
from pbcm_jax.core.rows import map_rows

_TOGETHER = 64  # Data sets.


@compiled
def faces(
    problem: Problem, datasets: PyTree, params: Params, count: Array, tolerance: Array
) -> Array:
    """For the first `count` fits: whether each coordinate could as well be on each of its bounds.

    A descent may stop just short of a bound that does not press, and anywhere on a plateau. A
    fold of the predictions, as `q**2 + (1 - q)**2` has at 1/2, counts as a lower bound.
    """
    objective = Objective(problem)
    coordinates, n = objective.coordinates, problem.size

    def of_some(datasets: PyTree, params: Params) -> Array:
        x = jax.vmap(coordinates.encode, out_axes=-1)(params)
        data = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), datasets)
        box = coordinates.lower[:, None], coordinates.upper[:, None]
        bounds = jnp.stack(extent(objective, *box, x)[:2])

        def gof(move: Array) -> Array:
            moved = (jnp.arange(n)[:, None] == move % n) & (move < 2 * n)
            point = jnp.where(moved, bounds[move // n % 2], x)
            return objective.as_gof(objective.losses(coordinates.normalise(point), data))

        gofs = lax.map(gof, jnp.arange(2 * n + 1))  # The last is the fit itself.
        if objective.cellwise and not objective.program.reverse_only:
            gofs = gofs.at[:n].set(jnp.fmin(gofs[:n], _at_folds(objective, x, data)))
        return (gofs[:-1] <= gofs[-1:] + tolerance).T

    return map_rows(of_some, count, _TOGETHER, datasets, params)


def _at_folds(objective: Objective, x: Array, data: Array) -> Array:
    """About the GOF where each coordinate's predictions would turn back, if they are a parabola."""
    terms, space = objective.terms(x, data)[0], objective.coordinates

    def along(axis: Array) -> Array:
        def slope(x: Array) -> Array:
            return jax.jvp(lambda x: objective.predictions(space.normalise(x)), (x,), (axis,))[1]

        derivatives = in_lanes(lambda x: jax.jvp(slope, (x,), (axis,)), x)
        speed, bend = (jnp.sum(terms.information * each**2, axis=0) for each in derivatives)
        return objective.as_gof(terms.loss + speed**2 / (8 * bend))

    return lax.map(along, jnp.eye(len(x), dtype=x.dtype))
