"""The best fit of one model to one data set, or to each of a batch."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, as_float, is_traced
from pbcm_jax.core.compiling import compiled, public, under_trace
from pbcm_jax.core.distributions.faults import Faults, data_faults, has_fault, refuse_faults
from pbcm_jax.core.fitting import plan
from pbcm_jax.core.fitting.implicit import with_derivatives
from pbcm_jax.core.fitting.problem import Gof, Problem
from pbcm_jax.core.fitting.real_data import in_both_categories, refuse_slips
from pbcm_jax.core.fitting.search import Outcome, Shape, in_turns, search
from pbcm_jax.core.fitting.solvers import interior
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.fitting.solvers.newton import ProjectedNewton
from pbcm_jax.core.fitting.sparsity import Sparsity, compress, reach_of
from pbcm_jax.core.fitting.stages import Rows, State
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.model import Model, Start
from pbcm_jax.core.rows import block_size, length, rows_of
from pbcm_jax.outcome import Fit, Status

jax.tree_util.register_pytree_node(
    Status, lambda status: ((status.code,), None), lambda _, leaves: Status(*leaves)
)


@public
def fit(
    model: Model,
    design: PyTree,
    data: PyTree,
    *,
    gof: Gof = "nll",
    start: Start | None = None,
    solver: Solver | None = None,
) -> Fit:
    """Search the model's whole space for the best fit to one data set.

    A search that fails says so in `.status` and raises nothing. Invalid data, such as a negative
    count, raise an error if their values are known, and otherwise give a status. Valid data that
    the model cannot produce have a GOF of inf, the status "impossible" and NaN parameters.

    Works under `jit`, `vmap`, `grad`, `jacfwd` and `hessian`. `.gof` and `.params` differentiate
    implicitly, with respect to the data, the design, the bounds and whatever the model closes
    over. A failed fit has zero derivatives, so mask it by `.ok`. A `Simulated` model and an
    `ExternalModel` are fitted as by `fit_many`, and so under none of these.

    Args:
        gof: "nll", "rmsd", or a function `(distribution, data) -> scalar`. Lower is better.
        start: The first of the search's starts, in place of the model's own.
        solver: `ProjectedNewton()` by default.
    """
    model, gof = inputs.as_model(model), inputs.as_gof(gof)
    model = with_start(model, start)
    problem, solver = Problem(model, inputs.as_design(design, [model]), gof), as_solver(solver)
    data = in_both_categories(model, problem, data, "data", many=False)
    data = inputs.as_data(data, model, problem.shapes)
    if not under_trace((problem, data)):
        refuse_slips(model, {"data": (problem.design, rows_of(data, None))}, gof)
    x, found, faults = rows_of(_search_each(problem, solver, rows_of(data, None)), 0)
    if not is_traced((faults, data)):
        refuse_faults(faults, data, "data")
    return differentiable(problem, solver, data, x, found) if is_traced((problem, data)) else found


def fit_each(
    model: Model, design: PyTree, datasets: PyTree, gof: Gof, solver: Solver | None
) -> Fit:
    """`vmap(fit)`, for a design that is already checked."""
    problem, solver = Problem(model, design, inputs.as_gof(gof)), as_solver(solver)
    datasets = inputs.as_data(datasets, model, problem.shapes, many=True)
    x, found, _ = _search_each(problem, solver, datasets)
    return jax.vmap(functools.partial(differentiable, problem, solver))(datasets, x, found)


def differentiable(problem: Problem, solver: Solver, data: PyTree, x: Array, found: Fit) -> Fit:
    """A fit that was found at the coordinates `x`, as a function of the problem and the data."""
    problem, values = problem.replace(data=data), (found.params, found.gof)
    return Fit(*with_derivatives(problem, x, found.ok, values, solver.resolution), found.status)


def with_start(model: Model, start: Start | None) -> Model:
    if start is None or callable(start):
        return model if start is None else model.starting_at(start)
    given = model.checked(start, "start", partial=True)
    return model.starting_at(given if callable(model.start) else {**model.start, **given})


def as_solver(solver: object) -> Solver:
    if not isinstance(solver, Solver | None):
        raise TypeError(f"solver must be ProjectedNewton() or ProjectedGradient(), not {solver!r}.")
    return solver or ProjectedNewton()


Found = tuple[Array, Fit, Faults]  # With the fits' coordinates, and the data's faults.


def _search_each(problem: Problem, solver: Solver, datasets: PyTree) -> Found:
    light, sparsity = interior.applies(problem, solver), None
    if light and not is_traced(problem) and (is_traced(datasets) or length(datasets) > 1):
        with jax.core.eval_context():
            sparsity = compress(reach_of(problem))
    each = functools.partial(_thoroughly, sparsity, solver=solver, light=light)
    mappable = jax.custom_batching.custom_vmap(lambda *arguments: each(*arguments))

    def mapped_or_not(*arguments: PyTree) -> Found:
        return mappable(*arguments) if under_trace(arguments) else each(*arguments)

    @mappable.def_vmap
    def _fold(size: int, mapped: PyTree, *arguments: PyTree) -> PyTree:
        """Data sets of one problem share one search. Other problems have each their own."""

        def spread(leaf: Array, is_mapped: bool) -> Array:
            return leaf if is_mapped else jnp.broadcast_to(leaf, (size, *jnp.shape(leaf)))

        if any(jax.tree.leaves(mapped[0])) or not size:
            problems = jax.tree.map(spread, arguments, tuple(mapped))
            found = _one_by_one(sparsity, problems, solver=solver, light=light)
        else:
            datasets = jax.tree.map(spread, arguments[1], mapped[1])
            datasets = jax.tree.map(lambda a: lax.collapse(a, 0, 2), datasets)
            found = mapped_or_not(arguments[0], datasets)
            found = jax.tree.map(lambda a: a.reshape(size, len(a) // size, *a.shape[1:]), found)
        return found, jax.tree.map(lambda _: True, found)

    arguments = problem, datasets
    return mapped_or_not(*(lax.stop_gradient(arguments) if is_traced(arguments) else arguments))


@compiled
def _one_by_one(sparsity: Sparsity | None, problems: PyTree, **static: Any) -> Found:
    """Under `vmap` each search waits for the slowest, which only an accelerator makes up for."""
    together = None if jax.default_backend() == "cpu" else length(problems)
    return lax.map(lambda one: _thoroughly(sparsity, *one, **static), problems, batch_size=together)


def _thoroughly(
    sparsity: Sparsity | None, problem: Problem, datasets: PyTree, *, solver: Solver, light: bool
) -> Found:
    n, backend = length(datasets), jax.default_backend()
    efforts = plan.thorough(solver, light, problem.solves_itself, plan.thrift_of(problem), n)
    wanted = n * min(plan.ROUND, solver.starts or plan.ROUND)
    queue = max(n, plan.ROUND, min(wanted, block_size(problem.size + 1, backend)))
    shape, state = Shape(solver, light, True, queue, backend), State.fresh(n, problem.size)
    policy = plan.Policy.of(efforts, probing=True)
    outcome = in_turns(_search, problem, sparsity, policy, datasets, state=state, shape=shape)
    return outcome.state.best.x, *outcome.extra


def _search(
    problem: Problem,
    sparsity: Sparsity | None,
    policy: plan.Policy,
    datasets: PyTree,
    state: State,
    *,
    shape: Shape,
) -> Outcome:
    """The search, with a `Fit` and the data's faults as its `extra`."""
    blank = problem.blank_distribution()
    faults = jax.vmap(lambda data: data_faults(blank, data, whole=False))(datasets)
    valid = ~jax.vmap(has_fault, axis_size=length(datasets))(faults)
    nowhere = jnp.full_like(state.best.x, jnp.nan)
    seeds, count = jnp.zeros(len(valid), "uint32"), jnp.int32(len(valid))
    rows = Rows(datasets, seeds, jnp.zeros_like(valid), nowhere, count, as_float(0))
    best = state.best._replace(status=jnp.where(valid, state.best.status, Status.INVALID_DATA))
    outcome = search(problem, sparsity, policy, rows, state._replace(best=best), shape=shape)
    gof, status, _, params = outcome.fits
    gof = jnp.where(valid, gof + problem.baseline(datasets), jnp.nan)
    status = Status(jnp.where(valid, status, Status.INVALID_DATA).astype("int32"))
    return outcome._replace(extra=(Fit(params, gof, status), faults))
