"""The compiled functions behind a `Fitter`. Each takes a block of rows."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.compiling import FAST_CODE, FAST_COMPILE, compiled
from pbcm_jax.core.distributions.base import Distribution
from pbcm_jax.core.fitting import descend as lanes
from pbcm_jax.core.fitting import probe as probing
from pbcm_jax.core.fitting import starts
from pbcm_jax.core.fitting.objective import Objective
from pbcm_jax.core.fitting.probe import Finding
from pbcm_jax.core.fitting.search import own_end
from pbcm_jax.core.fitting.solvers.interior import InteriorNewton
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.tree import Static
from pbcm_jax.run.engine.blocks import rows_of


class Recipe(NamedTuple):
    """What is static in a kernel. The stamp stands for the user's code."""

    gof: Static
    stamp: str


class Score(NamedTuple):
    gof: Any  # Less `Fitter.baseline`.
    loss: Any
    unsupported: Any  # Whether no parameter value could give these data.
    on_bound: Any
    params: Params


class Tasks(NamedTuple):
    """Arrays of a fixed length, of which the first `count` tasks are real."""

    datasets: PyTree
    rows: Any  # Which of the data sets each task is about.
    columns: list[Any]
    count: Any

    def map(self, fn: Callable[..., PyTree], width: int, blank: PyTree) -> PyTree:
        """`blank`, with `fn(data, *columns)` of each real task, `width` at a time."""

        def one(row: Array, columns: list[Array]) -> PyTree:
            return fn(rows_of(self.datasets, row), *columns)

        def fill(i: Array, results: PyTree) -> PyTree:
            def cut(column: Array) -> Array:
                return lax.dynamic_slice_in_dim(column, i * width, width)

            def put(column: Array, part: Array) -> Array:
                return lax.dynamic_update_slice_in_dim(column, part, i * width, 0)

            answers = jax.vmap(one)(*jax.tree.map(cut, (self.rows, self.columns)))
            return jax.tree.map(put, results, answers)

        return lax.fori_loop(jnp.int32(0), -(-self.count // width), fill, blank)


@compiled(FAST_COMPILE, static_argnames=("recipe", "width"))
def propose(
    model: Model,
    design: PyTree,
    tasks: Tasks,
    library: starts.Library,
    patient: Array,
    recipe: Recipe,
    width: int,
) -> Array:
    """A start for each task, whose columns are a seed, a number and the best point so far."""
    objective = Objective(model, design, recipe.gof.value)
    one = functools.partial(starts.propose, objective, library=library, patient=patient)
    return tasks.map(one, width, tasks.columns[-1])


@compiled(FAST_COMPILE, static_argnames=("recipe", "width"))
def probe(model: Model, design: PyTree, tasks: Tasks, recipe: Recipe, width: int) -> Finding:
    """A finding for each task, whose columns are a fit's coordinates and its margin."""
    objective = Objective(model, design, recipe.gof.value)
    blank = Finding(tasks.columns[0], jnp.zeros(len(tasks.rows), bool))
    return tasks.map(functools.partial(probing.probe, objective), width, blank)


@compiled(static_argnames="recipe")
def reach(model: Model, design: PyTree, points: Array, recipe: Recipe) -> Array:
    """Which coordinates move which cells' predictions, at any of these points."""
    objective = Objective(model, design, recipe.gof.value)
    slopes = jax.vmap(jax.jacfwd(lambda x: objective.distribution(x).prediction.ravel()))(points)
    return jnp.any(jnp.abs(slopes) > 0, axis=0)


@compiled(FAST_COMPILE, static_argnums=(3, 4))
def jacobian(model: Model, design: PyTree, x: Array, recipe: Recipe, reverse: bool) -> Array:
    """(cells, coordinates): how a built-in distribution's predictions move within the space."""
    objective = Objective(model, design, recipe.gof.value)

    def predict(x: Array) -> Array:
        return objective.distribution(objective.coordinates.normalise(x)).prediction.ravel()

    return (jax.jacrev if reverse else jax.jacfwd)(predict)(x)


@compiled(static_argnames="recipe")
def own_ends(model: Model, design: PyTree, data: PyTree, recipe: Recipe) -> Array:
    return jax.vmap(functools.partial(own_end, Objective(model, design, "nll")))(data)


def _descend(
    model: Model,
    design: PyTree,
    tasks: Tasks,
    steps: Array,
    lean: InteriorNewton | None,
    recipe: Recipe,
    solver: Any,
    width: int,
) -> Array:
    """The end of a descent for each task, whose one column is its start."""
    objective = Objective(model, design, recipe.gof.value)
    datasets, rows, (points,), count = tasks
    return lanes.descend(objective, lean or solver, datasets, rows, points, count, steps, width)


# The lean solver runs by the million. With the full one, most of a user's wait is compilation.
descend_lean = compiled(FAST_CODE, static_argnames=("recipe", "solver", "width"))(_descend)
descend = compiled(FAST_COMPILE, static_argnames=("recipe", "solver", "width"))(_descend)


@compiled(FAST_CODE, static_argnames="recipe")
def score(model: Model, design: PyTree, data: PyTree, x: Array, recipe: Recipe) -> Score:
    objective = Objective(model, design, recipe.gof.value)
    coordinates = objective.coordinates

    def one(x: Array, data: PyTree) -> Score:
        loss, unsupported = objective.loss(x, data), jnp.bool_(False)
        if objective.cellwise and objective.gof == "nll":
            # A rival can give negative counts, which the solvers' loss does not stop to look for.
            faults = objective.distribution(x).faults(data).values()
            unsupported = functools.reduce(jnp.logical_or, map(jnp.any, faults))
            loss = jnp.where(unsupported & jnp.isfinite(loss), jnp.inf, loss)
        gof = objective.goodness(x, data) if objective.gof == "rmsd" else loss
        return Score(gof, loss, unsupported, coordinates.on_bound(x), coordinates.decode(x))

    return jax.vmap(one)(x, data)


@compiled(static_argnames="recipe")
def describe(model: Model, design: PyTree, recipe: Recipe) -> tuple[Any, Array | None]:
    result = model.distribution(inputs.blank_params(model), design)
    trials = result.n_trials() if hasattr(result, "n_trials") else None
    return result if isinstance(result, Distribution) else None, trials


@jax.jit(compiler_options=FAST_CODE)
def saturated(distribution: Distribution, data: Array) -> Array:
    return jax.vmap(distribution.saturated)(data)


@jax.jit
def faults(distribution: Any, data: PyTree) -> inputs.Faults:
    return jax.vmap(lambda data: inputs.data_faults(distribution, data, whole=True))(data)


@compiled(static_argnames="recipe")
def model_faults(
    model: Model, params: Params, design: PyTree, data: PyTree, recipe: Recipe
) -> inputs.Faults:
    distribution = model.distribution(params, design)
    return jax.vmap(lambda data: inputs.data_faults(distribution, data, whole=True))(data)
