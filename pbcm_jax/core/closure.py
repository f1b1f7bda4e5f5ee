"""A fingerprint of what a function computes now.

JAX caches compiled code by the function's identity, so a function that reads a global goes stale
when the global changes. Passing a stamp as a static argument makes the cache see the change.
A `Closure` goes further: the arrays that the function reads become arguments.
"""

import hashlib
import re
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend import core

from pbcm_jax.core.arrays import PyTree, is_traced
from pbcm_jax.core.callbacks import contents, is_library
from pbcm_jax.core.fitting.program import equations
from pbcm_jax.core.tree import Node


def stamp(fn: Callable[..., Any], *args: Any) -> str:
    """A hash of `fn`'s operations and constants, for arguments shaped like these."""
    traced = jax.make_jaxpr(lambda *args: fn(*args))(*args)  # The lambda defeats JAX's own cache.
    constants = list(_constants(traced))
    if is_traced(constants):
        return uuid.uuid4().hex
    return digest(_text(traced), constants)


@dataclass(frozen=True)
class _Code:
    stamp: str
    outputs: Any
    jaxpr: Any = field(compare=False)


class Closure(Node):
    """`fn` for arguments shaped like these, as a pytree whose leaves are the arrays that it reads.

    As an argument of `jit`, it compiles once for all functions that make the same operations,
    whatever arrays or tracers they close over. Derivative rules see those as inputs.
    """

    _leaves = ("_arrays",)
    _static = ("_code",)

    def __init__(self, fn: Callable[..., Any], *args: Any) -> None:
        traced, outputs = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*args)
        self._arrays = list(traced.consts)
        operations = [[*e.invars, *e.params.values()] for e in traced.eqns]
        mark = digest(_text(traced), list(_constants([operations, traced.jaxpr.outvars])))
        # Traced once more, with the arrays as inputs, the code that JAX caches holds none of them.
        bare = jax.make_jaxpr(lambda arrays, x: jax.core.eval_jaxpr(traced.jaxpr, arrays, *x))
        code = bare(self._arrays, jax.tree.leaves(args))
        self._code = _Code(mark, jax.tree.structure(outputs), code)

    def __call__(self, *args: Any) -> PyTree:
        leaves = core.jaxpr_as_fun(self._code.jaxpr)(*self._arrays, *jax.tree.leaves(args))
        return jax.tree.unflatten(self._code.outputs, leaves)


@jax.jit
def run(closure: Closure, *args: Any) -> PyTree:
    """`closure(*args)`, compiled."""
    return closure(*args)


def digest(*parts: Any) -> str:
    """A hash of a pytree of text and arrays that is the same in every process."""
    sha = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(parts):
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        array = np.asarray(leaf)
        sha.update(f"{jax.tree_util.keystr(path)} {array.dtype} {array.shape}".encode())
        sha.update(array.tobytes())
    return sha.hexdigest()[:16]


def _text(traced: Any) -> str:
    """A jaxpr's text, with the Python code that it only names, and without passing addresses."""
    parts = [str(traced)]
    for equation in equations(traced.eqns):
        if "callback" in equation.params:
            parts += contents(equation.params["callback"])
        elif equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            source = equation.params["call_jaxpr"].jaxpr.debug_info.func_src_info
            if not is_library(source.rpartition(" at ")[2]):
                parts.append(_derivative_rule(equation))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", "\n".join(parts))


def _derivative_rule(equation: Any) -> str:
    """A hash of a user's rule. A jaxpr shows only the function that the rule is for."""

    def derivative(*inputs: Any) -> PyTree:
        def call(floats: dict[int, Any]) -> list[Any]:
            arguments = (floats.get(i, x) for i, x in enumerate(inputs))
            return equation.primitive.bind(
                *arguments, **equation.primitive.get_bind_params(equation.params)
            )

        own = list(enumerate(inputs))[equation.params["num_consts"] :]
        floats = {i: x for i, x in own if x.dtype.kind == "f"}
        if equation.primitive.name == "custom_jvp_call":
            return jax.jvp(call, (floats,), (floats,))
        outputs, pull_back = jax.vjp(lambda x: [y for y in call(x) if y.dtype.kind == "f"], floats)
        return pull_back(outputs)

    try:
        traced = jax.make_jaxpr(derivative)(*(atom.aval for atom in equation.invars))
    except (TypeError, ValueError, NotImplementedError):
        return ""  # No fit can be using such a rule.
    hidden = [
        contents(e.params["callback"]) for e in equations(traced.eqns) if "callback" in e.params
    ]
    constants = [c for c in _constants(traced) if not is_traced(c)]
    return digest(re.sub(r" at 0x[0-9a-fA-F]+", "", str(traced)), hidden, constants)


def _constants(node: Any) -> Iterator[Any]:
    """The values in a jaxpr, which its text leaves out or rounds."""
    if isinstance(node, tuple | list):
        for entry in node:
            yield from _constants(entry)
    elif isinstance(node, core.Literal):
        yield node.val
    elif hasattr(node, "eqns"):
        yield from getattr(node, "consts", ())
        for equation in node.eqns:
            yield from _constants([*equation.invars, *equation.params.values()])
