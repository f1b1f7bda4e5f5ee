"""Reading and running a function's operations, which JAX lists in a jaxpr."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.extend import core

Value = TypeVar("Value")


def equations(outer: Sequence[core.JaxprEqn]) -> Iterator[core.JaxprEqn]:
    """These equations of a jaxpr, and all those within their loops and calls."""
    for equation in outer:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner.eqns)


def source_of(equation: core.JaxprEqn) -> str:
    """The file that defines a function with a derivative rule of its own."""
    jaxpr = equation.params.get("call_jaxpr")
    return jaxpr.jaxpr.debug_info.func_src_info.rpartition(" at ")[2] if jaxpr else ""


def of_own_floats(
    equation: core.JaxprEqn, inputs: Sequence[Array]
) -> tuple[Callable[[dict[int, Array]], list[Array]], dict[int, Array]]:
    """A call with a derivative rule, as a function of its own floats, and those floats."""

    def call(floats: dict[int, Array]) -> list[Array]:
        return apply(equation, [floats.get(i, x) for i, x in enumerate(inputs)])

    own = list(enumerate(inputs))[equation.params["num_consts"] :]
    return call, {i: x for i, x in own if jax.typeof(x).dtype.kind == "f"}


def derivative_of(equation: core.JaxprEqn) -> core.ClosedJaxpr | None:
    """What its rule computes, or None if no fit can be using it. A jaxpr shows only the call."""

    def derivative(*inputs: Array) -> Any:
        call, floats = of_own_floats(equation, inputs)
        if equation.primitive.name == "custom_jvp_call":
            return jax.jvp(call, (floats,), (floats,))
        outputs, pull_back = jax.vjp(lambda x: [y for y in call(x) if y.dtype.kind == "f"], floats)
        return pull_back(outputs)

    try:
        return jax.make_jaxpr(derivative)(*(atom.aval for atom in equation.invars))
    except (TypeError, ValueError, NotImplementedError):
        return None


def apply(equation: core.JaxprEqn, inputs: Sequence[Array]) -> list[Array]:
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def scan_layout(equation: core.JaxprEqn, inputs: list[Value]) -> tuple[list[Value], ...]:
    """A `scan`'s inputs: those that are fixed, that it carries, and that it steps along."""
    body = equation.params["jaxpr"]

    def unchanged(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.shape == b.shape for a, b in zip(outer, inner, strict=True))

    stop = unchanged(equation.invars, body.in_avals)
    start = stop - unchanged(equation.outvars, body.out_avals)
    return inputs[:start], inputs[start:stop], inputs[stop:]


def interpret(
    traced: core.ClosedJaxpr | core.Jaxpr,
    arguments: Sequence[Value],
    step: Callable[[core.JaxprEqn, list[Value]], Sequence[Value]],
    constant: Callable[[Any], Value],
) -> list[Value]:
    """The results, where `step` carries out each equation on another kind of value than arrays."""
    jaxpr = getattr(traced, "jaxpr", traced)
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    known |= zip(jaxpr.constvars, map(constant, getattr(traced, "consts", ())), strict=True)

    def read(atom: Any) -> Value:
        return constant(atom.val) if isinstance(atom, core.Literal) else known[atom]

    for equation in jaxpr.eqns:
        outputs = step(equation, list(map(read, equation.invars)))
        known |= zip(equation.outvars, outputs, strict=True)
    return list(map(read, jaxpr.outvars))
