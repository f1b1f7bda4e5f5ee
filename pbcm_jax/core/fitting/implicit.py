"""The derivatives of a finished fit. They rest on the optimum alone, and know no solver.

On its face the optimum is a stationary point of a Lagrangian. The implicit function theorem gives
its motion, and the envelope theorem that of the GOF, which so needs no identified parameters.
Each rule is written in terms of the others, so they hold to any order.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, epsilon
from pbcm_jax.core.compiling import compiled
from pbcm_jax.core.fitting.active_set import ActiveSet, active_set_of, is_squared, smooth_loss
from pbcm_jax.core.fitting.inverse import inverse, times
from pbcm_jax.core.fitting.objective import Objective
from pbcm_jax.core.fitting.problem import Problem
from pbcm_jax.core.model.model import Params
from pbcm_jax.core.tangents import gated, slope_along


@functools.partial(jax.custom_jvp, nondiff_argnums=(4,))
def with_derivatives(
    problem: Problem, x: Array, ok: Array, found: tuple[Params, Array], resolution: float
) -> tuple[Params, Array]:
    """`found`, the parameters and GOF at the optimum `x`, as a function of the problem.

    Nothing is traced until a derivative is asked for. If the fit is not `ok`, that is zero.
    The parameters may be left empty, which saves tracing theirs.
    """
    return found


@functools.partial(with_derivatives.defjvp, symbolic_zeros=True)
def _found_slope(resolution: float, primals: PyTree, tangents: PyTree) -> PyTree:
    problem, x, ok, (params, _) = primals
    slopes = slope_along(
        lambda p: _differentiable_value(p, x, ok, resolution=resolution, with_params=bool(params)),
        problem,
        tangents[0],
    )
    return with_derivatives(*primals, resolution), slopes


@compiled
def _differentiable_value(
    problem: Problem, x: Array, ok: Array, *, resolution: float, with_params: bool
) -> tuple[Params, Array]:
    """Values with the derivatives of the best parameters and of their GOF."""
    still = lax.stop_gradient(problem)
    still.require_forward_mode("The derivative of a fit")
    # Both ends are gated, as a failed fit's NaN travels forwards in one mode and back in the other.
    objective, problem = Objective(still), gated(ok, problem)
    face = active_set_of(objective, still.data, x, resolution)
    coordinates, params = Objective(problem).coordinates, {}
    if with_params:
        params = coordinates.decode(face.place(coordinates, _optimum(problem, face)[: len(x)]))
    gof = _least(problem, face) * face.unit
    if is_squared(objective):
        observed, counted = objective.distribution(x).comparable(still.data)
        # A perfect fit is at the tip of a cone, or stays perfect. Either way its slope is 0.
        perfect = gof <= (1e-18 + (10 * epsilon()) ** 2) * jnp.sum(counted * observed**2)
        gof = jnp.sqrt(jnp.where(perfect, 1, 2 * gof / counted.sum()))
    return gated(ok, (params, gof))


def _lagrangian(point: Array, problem: Problem, face: ActiveSet) -> Array:
    return face.lagrangian(Objective(problem), problem.data, point)


@jax.custom_jvp
def _optimum(problem: Problem, face: ActiveSet) -> Array:
    return jnp.concatenate([jnp.zeros_like(face.x), face.multipliers])


@functools.partial(_optimum.defjvp, symbolic_zeros=True)
def _optimum_slope(primals: tuple[Problem, ActiveSet], tangents: PyTree) -> tuple[Array, Array]:
    problem, face = primals
    point = _optimum(problem, face)
    push = slope_along(lambda p: jax.grad(_lagrangian)(point, p, face), problem, tangents[0])
    # This inverse leaves alone what is held, and what the data do not determine.
    hessian = jax.hessian(_lagrangian)(point, problem, face)
    return point, -times(inverse(hessian, epsilon() ** 0.8), push)


@jax.custom_jvp
def _least(problem: Problem, face: ActiveSet) -> Array:
    """The least loss, in its units."""
    return smooth_loss(Objective(problem), problem.data, face.x) / face.unit


@functools.partial(_least.defjvp, symbolic_zeros=True)
def _least_slope(primals: tuple[Problem, ActiveSet], tangents: PyTree) -> tuple[Array, Array]:
    problem, face = primals
    point = _optimum(problem, face)
    slope = slope_along(lambda p: _lagrangian(point, p, face), problem, tangents[0])
    return _least(problem, face), slope
