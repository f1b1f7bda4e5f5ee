"""`vmap` that keeps its axis last in every operation, where a CPU can vectorise it.

JAX's own moves that axis to the front, which leaves loops over a model's few cells or arms.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.jaxprs import apply, equations, interpret, scan_layout
from pbcm_jax.core.lanewise import fast_erf, fast_log

_FEW = 8  # So few values are quicker to sum or to choose among when that is written out.
_ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "max", "min", "pow", "select_n", "and", "or", "not"),
    *("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "exp", "log", "integer_pow", "is_finite"),
    *("convert_element_type", "stop_gradient"),
}
_REDUCTIONS: dict[str, Callable[[Array, Array], Array]] = {
    "reduce_sum": lax.add,
    "reduce_max": lax.max,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
_VECTORISED: dict[str, Callable[[Array], Array]] = {"log": fast_log, "erf": fast_erf}
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}


class _Value(NamedTuple):
    array: Array
    by_lane: bool


def in_lanes(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`fn` of each lane of `args`. It drops derivative rules, so take any derivatives inside."""
    leaves = jax.tree.leaves(args)
    one = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[:-1], a.dtype), args)
    traced, shapes = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*one)
    if any(
        "vmap" in e.primitive.name or "callback" in e.primitive.name for e in equations(traced.eqns)
    ):
        return jax.vmap(fn, -1, -1)(*args)  # Such code may count on what `vmap` leaves unbatched.
    results = _Batch(leaves[0].shape[-1]).results(traced, [_Value(leaf, True) for leaf in leaves])
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


class _Batch:
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes

    def spread(self, value: _Value) -> Array:
        if value.by_lane:
            return value.array
        shape = jnp.shape(value.array)
        return lax.broadcast_in_dim(value.array, (*shape, self.lanes), range(len(shape)))

    def call(self, traced: core.ClosedJaxpr, arguments: Sequence[_Value]) -> list[_Value]:
        return interpret(traced, arguments, self.step, lambda array: _Value(array, False))

    def step(self, equation: core.JaxprEqn, inputs: list[_Value]) -> list[_Value]:
        if not any(value.by_lane for value in inputs):
            return [_Value(a, False) for a in apply(equation, [value.array for value in inputs])]
        if (name := equation.primitive.name) in _CALLS:
            return self.call(equation.params[_CALLS[name]], inputs)
        return [_Value(a, True) for a in self.operation(equation, inputs)]

    def results(self, traced: core.ClosedJaxpr, arguments: Sequence[_Value]) -> list[Array]:
        return list(map(self.spread, self.call(traced, arguments)))

    def operation(self, equation: Any, inputs: list[_Value]) -> Sequence[Array]:
        name, params, first = equation.primitive.name, equation.params, inputs[0].array
        shape = (*equation.outvars[0].aval.shape, self.lanes) if equation.outvars else ()
        if name == "broadcast_in_dim":
            axes = (*params["broadcast_dimensions"], len(shape) - 1)
            return [lax.broadcast_in_dim(first, shape, axes)]
        if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
            return [first.reshape(shape)]
        if name == "transpose":
            return [first.transpose(*params["permutation"], len(shape) - 1)]
        if name in ("concatenate", "stack"):
            return apply(equation, list(map(self.spread, inputs)))
        if name in _VECTORISED and jax.default_backend() == "cpu":
            return [_VECTORISED[name](first)]
        if name in _ELEMENTWISE:
            return apply(equation, [jnp.broadcast_to(self.spread(v), shape) for v in inputs])
        if (
            name in _REDUCTIONS
            and len(params["axes"]) == 1
            and 0 < first.shape[params["axes"][0]] <= _FEW
        ):
            return [functools.reduce(_REDUCTIONS[name], jnp.unstack(first, axis=params["axes"][0]))]
        if name == "scan":
            return self.scan(equation, inputs)
        if name == "cond" and not inputs[0].by_lane:
            branches = [functools.partial(self.results, b, inputs[1:]) for b in params["branches"]]
            return lax.switch(first, branches)
        if (result := self.indexed(equation, inputs)) is not None:
            return [result.reshape(shape)]
        mapped = [-1 if value.by_lane else None for value in inputs]
        return jax.vmap(lambda *a: apply(equation, a), mapped, -1)(*(v.array for v in inputs))

    def indexed(self, equation: Any, inputs: list[_Value]) -> Array | None:
        """`values[i]` or `values.at[i].add(...)` for one of a few rows, without gathering."""
        name, params = equation.primitive.name, equation.params
        if name == "dynamic_slice" and sum(value.by_lane for value in inputs[1:]) == 1:
            place = next(i for i, value in enumerate(inputs) if i and value.by_lane)
            axes, window = (place - 1,), equation.outvars[0].aval
        elif name == "gather" and params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
            place, axes, window = (
                1,
                params["dimension_numbers"].start_index_map,
                equation.outvars[0].aval,
            )
        elif name in ("scatter", "scatter-add") and params["mode"] != lax.GatherScatterMode.CLIP:
            numbers = params["dimension_numbers"]
            place, axes, window = 1, numbers.scatter_dims_to_operand_dims, equation.invars[2].aval
        else:
            return None
        whole, (axis, *_) = equation.invars[0].aval.shape, (*axes, 0)
        others = [size for i, size in enumerate(whole) if i != axis and size != 1]
        is_row = equation.invars[place].aval.size == 1 and others == [
            n for n in window.shape if n != 1
        ]
        # A window that is as long as the axis would be a row of another one.
        is_row &= params.get("slice_sizes", (1,) * (axis + 1))[axis] == 1
        if name.startswith("scatter"):
            is_row &= axis in numbers.inserted_window_dims
            is_row &= name == "scatter-add" or params["update_jaxpr"] is None  # Not `.apply`.
        if not (is_row and len(axes) == 1 and whole[axis] <= _FEW):
            return None
        operand, index = self.spread(inputs[0]), self.spread(inputs[place]).ravel().astype(int)
        if not name.startswith("scatter"):
            rows = jnp.unstack(operand, axis=axis)
            return lax.select_n(
                jnp.broadcast_to(index.clip(0, len(rows) - 1).astype("int32"), rows[0].shape), *rows
            )
        update = self.spread(inputs[2]).reshape(*whole[:axis], 1, *whole[axis + 1 :], self.lanes)
        hit = lax.broadcasted_iota(index.dtype, operand.shape, axis) == index
        return jnp.where(hit, operand + update if name == "scatter-add" else update, operand)

    def scan(self, equation: Any, inputs: list[_Value]) -> list[Array]:
        fixed, carried, rows = scan_layout(equation, inputs)

        def turn(carry: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
            given = [_Value(a, like.by_lane) for a, like in zip(row, rows, strict=True)]
            outputs = self.results(
                equation.params["jaxpr"], [*fixed, *(_Value(a, True) for a in carry), *given]
            )
            return outputs[: len(carry)], outputs[len(carry) :]

        settings = {name: equation.params[name] for name in ("length", "reverse")}
        last, stacked = lax.scan(
            turn, list(map(self.spread, carried)), [v.array for v in rows], **settings
        )
        return [*last, *stacked]
