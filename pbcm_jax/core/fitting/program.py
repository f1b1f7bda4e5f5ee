"""What a model's operations show and its values do not: rounding error, edges and trials."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from pbcm_jax.core import jaxprs
from pbcm_jax.core.arrays import PyTree, epsilon, float_dtype
from pbcm_jax.core.fitting.rounding import rounding_errors
from pbcm_jax.core.jaxprs import equations, scan_layout, source_of

HOPELESS = 1e8  # A loss this large is how many people write "impossible".
_OPAQUE = {"scan", "while", "custom_vjp_call"}
_COMPARISONS = {"lt": -1, "le": -1, "gt": 1, "ge": 1}
_STEPPED = {"floor", "ceil", "round", "sign", "rem", "argmax", "argmin", "sort", "top_k"}
_STEPPED |= {"stop_gradient", "reduce_precision", "bitcast_convert_type", "le_to", "lt_to"}


class _Step(NamedTuple):
    equation: Any
    inputs: list[int]
    outputs: list[int]
    varies: bool  # With the parameters.


class Program:
    """`fn(params, data) -> array` as a list of steps that read and write numbered slots."""

    def __init__(self, fn: Callable[[PyTree, PyTree], Array], params: PyTree, data: PyTree) -> None:
        self._traced = jax.make_jaxpr(lambda params, data: fn(params, data))(params, data)
        self._slots: list[Any] = [None] * len(jax.tree.leaves((params, data)))
        self._varying = set(range(len(jax.tree.leaves(params))))
        self._steps: list[_Step] = []
        (self._result,) = self._inline(self._traced, list(range(len(self._slots))))
        varying = equations([step.equation for step in self._steps if step.varies])
        self._names = {equation.primitive.name for equation in varying}

    def _add(self, value: Any = None) -> int:
        self._slots.append(value)
        return len(self._slots) - 1

    def _inline(self, traced: Any, arguments: list[int]) -> list[int]:
        slot = dict(zip(traced.jaxpr.invars, arguments, strict=True))
        slot |= zip(traced.jaxpr.constvars, map(self._add, traced.consts), strict=True)

        def find(atom: Any) -> int:
            return self._add(atom.val) if isinstance(atom, core.Literal) else slot[atom]

        for equation in traced.eqns:
            name, inputs = equation.primitive.name, list(map(find, equation.invars))
            if name == "jit":
                outputs = self._inline(equation.params["jaxpr"], inputs)
            elif name == "cond" and inputs[0] in self._varying:
                outputs = self._inline(_as_selection(equation), inputs)
            else:
                outputs = [self._add() for _ in equation.outvars]
                varies = name != "stop_gradient" and not self._varying.isdisjoint(inputs)
                self._varying.update(outputs * varies)
                self._steps.append(_Step(equation, inputs, outputs, varies))
            slot |= zip(equation.outvars, outputs, strict=True)
        return list(map(find, traced.jaxpr.outvars))

    def _leading_to(self, slots: set[int]) -> list[_Step]:
        steps = []
        for step in reversed(self._steps):
            if not slots.isdisjoint(step.outputs):
                slots = slots.union(step.inputs)
                steps.append(step)
        return steps[::-1]

    def _run(
        self,
        params: PyTree,
        data: PyTree,
        apply: Callable[..., Any],
        wanted: set[int] | None = None,
    ) -> list[Any]:
        arguments = jax.tree.leaves((params, data))
        slots = [*arguments, *self._slots[len(arguments) :]]
        for step in self._leading_to(wanted or {self._result}):
            for slot, value in zip(
                step.outputs, apply(step, [slots[i] for i in step.inputs]), strict=True
            ):
                slots[slot] = value
        return slots

    @property
    def arrays(self) -> list[Any]:
        """The arrays that the function reads besides its arguments."""
        return list(self._traced.consts)

    @property
    def work(self) -> int:
        """About how many numbers one evaluation computes."""
        return _work([step.equation for step in self._steps if step.varies])

    @property
    def adaptive(self) -> bool:
        """Whether its cost can depend on the parameters, as an adaptive ODE solver's does."""
        return "while" in self._names

    @property
    def loops(self) -> bool:
        return "scan" in self._names

    @property
    def reverse_only(self) -> bool:
        """Whether some of it has no forward-mode derivative."""
        return "custom_vjp_call" in self._names

    @property
    def continuous(self) -> bool:
        """Whether it surely has no jumps, and its derivative is that of its values."""
        reached = [s.equation for s in self._steps if not self._varying.isdisjoint(s.inputs)]
        return not any(map(_may_mislead, reached))

    def rounding_errors(self, params: PyTree, data: PyTree, *, of_params: bool = False) -> Array:
        """Samples of the result's rounding error, along a new first axis."""
        leaves = jax.tree.leaves(params), jax.tree.leaves(data)
        return rounding_errors(self._traced, *leaves, of_params=of_params)

    @functools.cached_property
    def _sums(self) -> dict[int, int]:
        """The numbers of terms in the sums that the result is a formula of, by slot.

        A sum is a reduction to one number, or a number that a `scan` carries.
        """
        direct, indirect, sums = {self._result}, set[int](), {}
        for step in reversed(self._steps):
            equation, name = step.equation, step.equation.primitive.name
            shapes = [atom.aval.shape for atom in (*equation.invars, *equation.outvars)]
            for slot, atom in zip(step.outputs, equation.outvars, strict=True):
                is_number = not atom.aval.shape and atom.aval.dtype == float_dtype()
                if step.varies and is_number and slot in direct and slot not in indirect:
                    if name == "scan":
                        sums[slot] = equation.params["length"]
                    elif name == "reduce_sum" or (name == "dot_general" and len(shapes[0]) == 1):
                        sums[slot] = math.prod(shapes[0])
            if step.varies and not (
                direct.isdisjoint(step.outputs) and indirect.isdisjoint(step.outputs)
            ):
                scalar = all(math.prod(shape) == 1 for shape in shapes) and name not in _OPAQUE
                (direct if scalar and indirect.isdisjoint(step.outputs) else indirect).update(
                    step.inputs
                )
        return {slot: count for slot, count in sums.items() if count > 1}

    @property
    def n_summands(self) -> int:
        return sum(set(self._sums.values()))

    def summands(self, params: PyTree, data: PyTree) -> tuple[Array, Array]:
        """The result, and how it changes with the weight of each trial in its sums.

        Sums of one length are taken to be over the same trials.
        """

        def shifted(shifts: dict[int, Array]) -> tuple[Array, dict[int, Array]]:
            terms: dict[int, Array] = {}

            def apply(step: _Step, inputs: list[Any]) -> list[Any]:
                if self._sums.keys().isdisjoint(step.outputs):
                    return _apply(step, inputs)
                outputs, parts = _with_terms(step, inputs)
                terms.update(
                    (i, a) for i, a in zip(step.outputs, parts, strict=False) if i in shifts
                )
                pairs = zip(step.outputs, outputs, strict=True)
                return [value + shifts[i] if i in shifts else value for i, value in pairs]

            return self._run(params, data, apply)[self._result], terms

        zeros = dict.fromkeys(self._sums, jnp.zeros(()))
        (result, terms), weights = jax.value_and_grad(shifted, has_aux=True)(zeros)
        by_length: dict[int, Array] = {}
        for slot, count in self._sums.items():
            by_length[count] = by_length.get(count, 0) + weights[slot] * terms[slot]
        return result, jnp.concatenate(list(by_length.values()))

    @functools.cached_property
    def edges(self) -> list[tuple[int, bool]]:
        """The comparisons, by step, with the outcome that makes the result infinite or NaN.

        `where(y < shift, -inf, ...)` has one. They are found by supposing each outcome in turn,
        and following what is then certain. Those inside a loop are not seen.
        """
        # For each slot: what one of its entries is, by supposition, or under none.
        known: list[dict[Any, float]] = [
            {None: float(value)} if isinstance(value, int | float | np.generic) else {}
            for value in map(_scalar, self._slots)
        ]
        stacks = {
            s.outputs[0]: s.inputs for s in self._steps if s.equation.primitive.name == "stack"
        }
        for number, step in enumerate(self._steps):
            name, inputs = step.equation.primitive.name, [known[i] for i in step.inputs]
            if name in _COMPARISONS and step.varies:
                if step.equation.invars[0].aval.dtype == float_dtype():
                    known[step.outputs[0]] = {(number, case): case for case in (False, True)}
                continue
            if name == "argmax" and step.equation.invars[0].aval.dtype == bool:
                # `jnp.select` finds the first of its stacked conditions that holds.
                inputs = [known[i] for i in stacks.get(step.inputs[0], ())]
            fixed = [i not in self._varying for i in step.inputs]
            for case in {case for each in inputs for case in each}:
                value = _consequence(name, [k.get(case, k.get(None)) for k in inputs], fixed, case)
                if value is not None:
                    known[step.outputs[0]][case] = value
        outcomes = known[self._result].items()
        return sorted(case for case, value in outcomes if case and not math.isfinite(value))

    def slack(self, params: PyTree, data: PyTree) -> Array:
        """How far each entry of the `edges` is from its fatal outcome, as one vector."""
        compared = {i for number, _ in self.edges for i in self._steps[number].inputs}
        slots, parts = self._run(params, data, _apply, compared), []
        for number, fatal in self.edges:
            step = self._steps[number]
            sign = _COMPARISONS[step.equation.primitive.name] * (-1 if fatal else 1)
            left, right = (slots[i] for i in step.inputs)
            last_digit = jax.lax.stop_gradient(epsilon() * (jnp.abs(left) + jnp.abs(right)))
            parts.append(jnp.ravel(sign * (left - right) + last_digit))
        return jnp.concatenate(parts)


def _as_selection(equation: core.JaxprEqn) -> core.ClosedJaxpr:
    """A `cond` as the `where` that it becomes in lanes, which can differ in their branch."""

    def select(index: Array, *inputs: Array) -> list[Array]:
        branches = (core.jaxpr_as_fun(branch)(*inputs) for branch in equation.params["branches"])
        return [jax.lax.select_n(index, *cases) for cases in zip(*branches, strict=True)]

    return jax.make_jaxpr(select)(*(atom.aval for atom in equation.invars))


def _work(outer: Sequence[Any]) -> int:
    work = 0
    for equation in outer:
        inner = [_work(jaxpr.eqns) for jaxpr in core.jaxprs_in_params(equation.params)]
        own = sum(getattr(atom.aval, "size", 0) for atom in equation.outvars)
        work += equation.params.get("length", 1) * sum(inner) if inner else own
    return work


def _may_mislead(equation: Any) -> bool:
    name = equation.primitive.name
    if name == "convert_element_type":
        before, after = equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype
        return before == float_dtype() != after
    if name.startswith("custom_"):
        # JAX's own functions with rules of their own, such as `log_ndtr`, join their pieces.
        return not source_of(equation).startswith(jax.__path__[0])
    inner = (e for jaxpr in core.jaxprs_in_params(equation.params) for e in jaxpr.eqns)
    return name in _COMPARISONS or name in _STEPPED or any(map(_may_mislead, inner))


def _apply(step: _Step, inputs: list[Any]) -> list[Any]:
    return jaxprs.apply(step.equation, inputs)


def _with_terms(step: _Step, inputs: list[Any]) -> tuple[list[Any], list[Any]]:
    """A sum's outputs, and its terms: for a `scan`, what each turn adds to each carried value."""
    equation = step.equation
    if equation.primitive.name != "scan":
        return _apply(step, inputs), [jnp.ravel(math.prod(inputs))]
    fixed, carried, rows = scan_layout(equation, inputs)

    def turn(before: list[Array], row: list[Array]) -> PyTree:
        outputs = core.jaxpr_as_fun(equation.params["jaxpr"])(*fixed, *before, *row)
        pairs = zip(outputs, before, strict=False)
        added = [new - old if old.dtype == float_dtype() else None for new, old in pairs]
        return outputs[: len(before)], (outputs[len(before) :], added)

    settings = {name: equation.params[name] for name in ("length", "reverse")}
    carried, (stacked, terms) = jax.lax.scan(turn, carried, rows, **settings)
    return [*carried, *stacked], terms


def _scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value


_MOVES = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "convert_element_type", "copy"}
_SPREADS = {"add", "sub", "neg", "mul", "div", "reduce_sum", "log", "concatenate", "dot_general"}


def _consequence(
    name: str, inputs: Sequence[float | None], fixed: Sequence[bool], supposition: Any
) -> float | None:
    """What an operation gives, where None is unknown. Only 0, 1 and NaN are followed far.

    A `fixed` truth value is a mask, and is taken to let the supposed entry through.
    """
    first, given = inputs[0], [value for value in inputs if value is not None]
    if name in _MOVES:
        return first
    if name == "argmax":
        place = next((i for i, value in enumerate(inputs) if value != 0), 0)
        return None if inputs[place] is None else place
    if name == "not":
        return None if first is None else not first
    if name in ("and", "or", "reduce_and", "reduce_or"):
        decisive = name.endswith("or")
        if decisive in given:
            return decisive
        unmasked = [value for value, mask in zip(inputs, fixed, strict=True) if not mask]
        return given[0] if supposition and len(inputs) == 2 and None not in unmasked else None
    if name == "select_n":
        branches = [math.inf if v is not None and abs(v) >= HOPELESS else v for v in inputs[1:]]
        if first is not None:
            return branches[int(first)]
        lost = [value is not None and not math.isfinite(value) for value in branches]
        return math.nan if supposition and (any(lost) if fixed[0] else all(lost)) else None
    if name in _SPREADS and not all(map(math.isfinite, given[:1] if name == "div" else given)):
        return None if name == "div" and first is None else math.nan
    if (name == "mul" and 0 in given) or (name == "div" and first == 0):
        return 0
    return -math.inf if name == "log" and first == 0 else None
