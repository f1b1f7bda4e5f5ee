"""The best fit of one model to one data set."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, is_traced
from pbcm_jax.core.closure import stamp
from pbcm_jax.core.compiling import FAST_COMPILE, with_standard_rules
from pbcm_jax.core.distributions.base import Distribution
from pbcm_jax.core.fitting.implicit import with_derivatives
from pbcm_jax.core.fitting.objective import Gof, goodness
from pbcm_jax.core.fitting.problem import Problem
from pbcm_jax.core.fitting.search import final_status, search
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.fitting.solvers.newton import ProjectedNewton
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.model import Model, Params, Start
from pbcm_jax.core.tree import Static
from pbcm_jax.outcome import Fit, Status

jax.tree_util.register_pytree_node(
    Status, lambda status: ((status.code,), None), lambda _, leaves: Status(*leaves)
)


@with_standard_rules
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
    over. A failed fit has zero derivatives, so mask it by `.ok`.

    Args:
        gof: "nll", "rmsd", or a function `(distribution, data) -> scalar`. Lower is better.
        start: The first of the search's starts, in place of the model's own.
        solver: `ProjectedNewton()` by default.
    """
    model, gof = inputs.as_model(model), inputs.as_gof(gof)
    if start is not None:
        model = model.starting_at(start if callable(start) else _overlaid(model, start))
    design = inputs.as_design(design, [model])
    data = inputs.as_data(data, model, inputs.outline(model, design).data)
    problem, solver = Problem(model, design, data, gof), as_solver(solver)
    traced = is_traced(problem)
    # Compiler options are only for the outermost `jit`, under which even a constant is traced.
    fit_compiled = _fit_nested if is_traced(lax.iota("int32", 1)) else _fit_alone
    x, result, faults = fit_compiled(lax.stop_gradient(problem) if traced else problem, solver)
    if not is_traced((faults, data)):
        inputs.refuse_faults(faults, data, "data")
    if traced:
        found = result.params, result.gof
        result = Fit(
            *with_derivatives(problem, x, result.ok, found, solver.resolution), result.status
        )
    return result


def gof_at(
    model: Model, design: PyTree, gof: Gof, solver: Solver, data: PyTree, x: Array, ok: Array
) -> Array:
    """The GOF of a fit that was found elsewhere, at coordinates `x`, with `fit`'s derivatives."""
    problem = Problem(model, design, data, gof)
    still = lax.stop_gradient(problem)
    value = still.objective().goodness(x, still.data)
    return with_derivatives(problem, x, ok & jnp.isfinite(value), ({}, value), solver.resolution)[1]


def _overlaid(model: Model, start: Any) -> Params:
    given = model.checked(start, "start", partial=True)
    return given if callable(model.start) else {**model.start, **given}


def as_solver(solver: Any) -> Solver:
    if not isinstance(solver, Solver | None):
        raise TypeError(f"solver must be ProjectedNewton() or ProjectedGradient(), not {solver!r}.")
    return solver or ProjectedNewton()


def static_gof(gof: Gof) -> Static:
    """The GOF as a static argument. Equal strings need not be one object, so they are interned."""
    return Static(gof if callable(gof) else sys.intern(str(gof)))


def fit_stamp(model: Model, design: PyTree, data: PyTree, gof: Gof) -> str:
    """A stamp of all the user's code that a fit runs."""

    def users_code(model: Model, params: Params, design: PyTree, data: PyTree) -> PyTree:
        distribution = model.distribution(params, design)
        known = isinstance(distribution, Distribution) and not callable(gof)
        value = distribution if known else goodness(gof, distribution, data)
        return value, model.start_for(design, data)

    kind = inputs.outline(model, design).kind.__name__
    return kind + stamp(users_code, model, inputs.blank_params(model), design, data)


def _fit(problem: Problem, solver: Solver) -> tuple[Array, Fit, inputs.Faults]:
    objective, data = problem.objective(), problem.data
    x, status = search(objective, solver, data)
    value = objective.goodness(x, data)
    faults = inputs.data_faults(objective.distribution(x), data, whole=False)
    status = final_status(status, value, objective.gof).astype("int32")
    for fault in faults.values():
        status = jnp.where(fault.any(), Status.INVALID_DATA, status)
    value = jnp.where(status == Status.INVALID_DATA, jnp.nan, value)
    params = objective.coordinates.decode(jnp.where(status == Status.IMPOSSIBLE, jnp.nan, x))
    return x, Fit(params, value, Status(status)), faults


_fit_nested = jax.jit(_fit, static_argnums=1)
_fit_alone = jax.jit(_fit, static_argnums=1, compiler_options=FAST_COMPILE)
