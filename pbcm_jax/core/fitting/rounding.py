"""How far rounding can move a model's result, found by running it again with errors added.

The errors are finite. A derivative would miss those that have no first-order effect, as where a
0/0 has rounded every residual to zero.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from pbcm_jax.core.callbacks import is_library
from pbcm_jax.core.jaxprs import apply, equations, interpret, scan_layout, source_of

_SAMPLES = 4  # A program keeps its errors, so all must not be near zero by chance.
_GAIN = 16  # Errors are made this much larger, or they would themselves round away.
_ARITHMETIC = {"add", "sub", "mul", "integer_pow", "square", "cumsum", "cumprod"}
_FUNCTIONS = {
    *("div", "pow", "sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log1p", "logistic"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"),
    *("atanh", "erf", "erfc", "erf_inv", "lgamma", "digamma", "igamma", "igammac"),
    *("regularized_incomplete_beta", "bessel_i0e", "bessel_i1e", "custom_jvp_call"),
}
_COMBINATIONS = {"dot_general", "reduce_sum", "reduce_prod"}  # These round each of their terms.
_STEPS = {"floor", "ceil", "round", "sign", "rem", "stop_gradient"}
_CALLS = {"jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call"}
_COSTLY = {"while", "custom_vjp_call", "pure_callback"}  # Run once, as one operation.


class _Value(NamedTuple):
    exact: Array
    blurred: Array | None = None  # None where no parameter reaches it.

    @property
    def either(self) -> Array:
        return self.exact if self.blurred is None else self.blurred


def rounding_errors(
    traced: core.ClosedJaxpr, params: Sequence[Array], data: Sequence[Array], *, of_params: bool
) -> Array:
    """Samples of the rounding error in `traced(*params, *data)`, along a new first axis.

    With `of_params`, the parameters' own last digits count too.
    """

    def sample(number: Array) -> Array:
        run = _Run(np.random.default_rng(0), number, jnp.ones((), "int8"))
        given = [_Value(x, run.blur(x) if of_params else x) for x in params]
        (result,) = run.call(traced, [*given, *map(_Value, data)])
        return (result.either - result.exact) / _GAIN

    errors = jax.vmap(sample)(jnp.arange(_SAMPLES, dtype="int32"))
    return jnp.where(jnp.isfinite(errors), errors, 0)


class _Run(NamedTuple):
    """Every value beside its blurred twin. Both take the same branches, or ties would show."""

    rng: np.random.Generator
    sample: Array
    sign: Array  # Of the errors in this turn of a loop, so that they do not all add up.

    def drawn(self, table: np.ndarray) -> Array:
        return lax.dynamic_index_in_dim(table, self.sample, 0, False, allow_negative_indices=False)

    def blur(self, value: Array) -> Array:
        if not _is_float(value):
            return value
        kind = jnp.result_type(value)
        errors = self.rng.uniform(-0.5, 0.5, (_SAMPLES, *jnp.shape(value))) * _GAIN
        return value * (1 + self.sign * self.drawn((errors * jnp.finfo(kind).eps).astype(kind)))

    def call(self, traced: core.ClosedJaxpr, arguments: Sequence[_Value]) -> list[_Value]:
        return interpret(traced, arguments, self.operation, _Value)

    def operation(self, equation: core.JaxprEqn, inputs: list[_Value]) -> list[_Value]:
        name, params = equation.primitive.name, equation.params
        varies = any(value.blurred is not None for value in inputs)
        # A library's function with a derivative rule of its own is made to keep its digits.
        if varies and name in _CALLS and not is_library(source_of(equation)):
            return self.call(params.get("jaxpr") or params["call_jaxpr"], inputs)
        if varies and name == "scan":
            return self.scan(equation, inputs)
        if varies and name == "cond":
            branches = [lambda b=b: _twins(self.call(b, inputs[1:])) for b in params["branches"]]
            return lax.switch(inputs[0].exact, branches)

        exact = apply(equation, [value.exact for value in inputs])
        if not varies or not any(map(_is_float, exact)):
            return list(map(_Value, exact))
        if name in _STEPS:
            return [_Value(x, x) for x in exact]
        if any(inner.primitive.name in _COSTLY for inner in equations([equation])):
            return [_Value(x, self.blur(x) if _is_float(x) else None) for x in exact]

        given = [value.either for value in inputs]
        blurred = apply(equation, list(map(self.blur, given)) if name in _COMBINATIONS else given)
        if name in _ARITHMETIC or name in _FUNCTIONS:
            blurred = list(map(self.blur, blurred))
        return _comparable(exact, blurred, name in _FUNCTIONS)

    def scan(self, equation: core.JaxprEqn, inputs: list[_Value]) -> list[_Value]:
        fixed, carried, rows = scan_layout(equation, inputs)
        settings = {name: equation.params[name] for name in ("length", "reverse")}
        signs = self.rng.choice(np.array([-1, 1], "int8"), (_SAMPLES, settings["length"]))

        def turn(carry: list[_Value], row: tuple[Array, list[_Value]]) -> Any:
            run = self._replace(sign=self.sign * row[0])
            outputs = run.call(equation.params["jaxpr"], [*fixed, *carry, *row[1]])
            return _twins(outputs[: len(carry)]), outputs[len(carry) :]

        last, stacked = lax.scan(turn, _twins(carried), (self.drawn(signs), rows), **settings)
        return [*last, *stacked]


def _is_float(value: Array) -> bool:
    return jnp.issubdtype(jnp.result_type(value), jnp.inexact)


def _twins(values: Sequence[_Value]) -> list[_Value]:
    """With a twin for every float, since branches and turns must agree in structure."""
    return [_Value(v.exact, v.either if _is_float(v.exact) else None) for v in values]


def _comparable(exact: list[Array], blurred: list[Array], has_domain: bool) -> list[_Value]:
    """An error is dropped if it leaves a function's domain, or changes pivots or an order."""
    pairs = list(zip(exact, blurred, strict=True))
    alike = [jnp.all(x == y) for x, y in pairs if not _is_float(x)]
    values = []
    for x, y in pairs:
        for kept in alike + [jnp.isfinite(y)] * has_domain if _is_float(x) else ():
            y = jnp.where(kept, y, x)
        values.append(_Value(x, y if _is_float(x) else None))
    return values
