"""Keeping a model's matrix routines from deadlocking on a CPU.

Before jaxlib 0.11.2, a batched LAPACK call hands its matrices to XLA's thread pool and waits on one
of that pool's threads, so enough such calls at once wait for ever. Here each routine becomes a
primitive that takes one matrix at a time, whatever `vmap` and `grad` later make of it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.callbacks import is_library
from pbcm_jax.core.jaxprs import (
    apply,
    derivative_of,
    equations,
    interpret,
    of_own_floats,
    source_of,
)

_ROUTINES = {
    *("cholesky", "lu", "triangular_solve", "tridiagonal_solve", "eig", "eigh", "svd", "schur"),
    *("qr", "geqrf", "geqp3", "householder_product", "ormqr", "hessenberg", "tridiagonal"),
}
_RULED = "custom_jvp_call", "custom_vjp_call"
_unbatched = core.Primitive("one_matrix_at_a_time")
_unbatched.multiple_results = True


def without_deadlock(traced: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """The same function, which is this very jaxpr unless it calls LAPACK."""
    if jax.__version_info__ >= (0, 11, 2) or not _calls_lapack(traced.eqns):
        return traced
    return jax.make_jaxpr(functools.partial(_evaluate, traced))(*traced.in_avals)


def _calls_lapack(outer: Sequence[core.JaxprEqn]) -> bool:
    if any(equation.primitive.name in _ROUTINES for equation in equations(outer)):
        return True
    own = (
        e for e in equations(outer) if e.primitive.name in _RULED and not is_library(source_of(e))
    )
    rules = (equations(rule.eqns) for rule in map(derivative_of, own) if rule)
    return any(equation.primitive.name in _ROUTINES for rule in rules for equation in rule)


def _safely(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    results = _evaluate(traced, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _evaluate(traced: core.ClosedJaxpr, *arguments: Array) -> list[Array]:
    return interpret(traced, arguments, _step, lambda constant: constant)


def _step(equation: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
    name, params = equation.primitive.name, equation.params
    if name in _ROUTINES:
        return _unbatched.bind(*inputs, routine=equation.primitive, settings=tuple(params.items()))
    if not _calls_lapack([equation]):
        return apply(equation, inputs)
    if name in _RULED:
        return _with_safe_rule(equation)(*inputs)

    def replaced(value: Any) -> Any:
        if isinstance(value, core.Jaxpr):
            return without_deadlock(core.ClosedJaxpr(value, ())).jaxpr
        return without_deadlock(value) if isinstance(value, core.ClosedJaxpr) else value

    return apply(equation.replace(params=jax.tree.map(replaced, params)), inputs)


def _with_safe_rule(equation: core.JaxprEqn) -> Callable[..., list[Array]]:
    """A rule is no jaxpr until a derivative is taken, so it is rewritten then."""
    call = functools.partial(_evaluate, equation.params["call_jaxpr"])
    if equation.primitive.name == "custom_jvp_call":
        forward = jax.custom_jvp(call)
        rule = functools.partial(jax.jvp, lambda *given: apply(equation, given))
        forward.defjvp(functools.partial(_safely, rule))
        return forward

    def pulled_back(inputs: Sequence[Array], cotangents: list[Array]) -> tuple[Array | None, ...]:
        (found,) = jax.vjp(*of_own_floats(equation, inputs))[1](cotangents)
        return tuple(map(found.get, range(len(inputs))))

    reverse = jax.custom_vjp(call)
    reverse.defvjp(lambda *inputs: (call(*inputs), inputs), functools.partial(_safely, pulled_back))
    return reverse


def _plain(*inputs: Array, routine: core.Primitive, settings: PyTree) -> list[Array]:
    result = routine.bind(*inputs, **dict(settings))
    return list(result) if routine.multiple_results else [result]


def _looped(*inputs: Array, **params: PyTree) -> list[Array]:
    batch = max((x.shape for x in inputs), key=len)[:-2]
    if math.prod(batch) < 2:
        return _plain(*inputs, **params)
    rows = [lax.collapse(x, 0, len(batch)) for x in inputs]
    results = lax.map(lambda one: _plain(*one, **params), rows)
    return [x.reshape(*batch, *x.shape[1:]) for x in results]


def _shapes(*inputs: Any, routine: core.Primitive, settings: PyTree) -> list[Any]:
    result = routine.abstract_eval(*inputs, **dict(settings))[0]
    return list(result) if routine.multiple_results else [result]


def _mapped(inputs: Sequence[Array], axes: Sequence[int | None], **params: PyTree) -> PyTree:
    results = _safely(jax.vmap(functools.partial(_plain, **params), tuple(axes)), *inputs)
    return results, [0] * len(results)


def _of_chosen(
    inputs: Sequence[Array], chosen: Sequence[int], params: PyTree
) -> Callable[..., Any]:
    def call(*values: Array) -> list[Array]:
        given = dict(zip(chosen, values, strict=True))
        return _plain(*(given.get(i, x) for i, x in enumerate(inputs)), **params)

    return call


def _slopes(inputs: Sequence[Array], tangents: Sequence[Any], **params: PyTree) -> PyTree:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    along = functools.partial(jax.jvp, _of_chosen(inputs, moving, params))
    return _safely(along, [inputs[i] for i in moving], [tangents[i] for i in moving])


def _transposed(cotangents: Sequence[Any], *inputs: Any, **params: PyTree) -> list[Array | None]:
    linear = [i for i, x in enumerate(inputs) if ad.is_undefined_primal(x)]
    shapes = (inputs[i].aval for i in linear)
    back = jax.linear_transpose(_of_chosen(inputs, linear, params), *shapes)
    found = dict(zip(linear, _safely(back, [*map(ad.instantiate_zeros, cotangents)]), strict=True))
    return [found.get(i) for i in range(len(inputs))]


_unbatched.def_impl(_looped)
_unbatched.def_abstract_eval(_shapes)
mlir.register_lowering(_unbatched, mlir.lower_fun(_plain))
mlir.register_lowering(_unbatched, mlir.lower_fun(_looped), platform="cpu")
batching.primitive_batchers[_unbatched] = _mapped
ad.primitive_jvps[_unbatched] = _slopes
ad.primitive_transposes[_unbatched] = _transposed
