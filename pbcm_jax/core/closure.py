"""A user's function as what it computes now: the only way that one enters compiled code.

JAX finds compiled code by a function's identity. So a function that reads a global goes stale when
the global changes, and one that a notebook defines again compiles again.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from pbcm_jax.core.arrays import Numbers, PyTree, is_traced
from pbcm_jax.core.callbacks import contents, is_library
from pbcm_jax.core.compiling import compiled
from pbcm_jax.core.jaxprs import derivative_of, equations, source_of
from pbcm_jax.core.keys import as_keys
from pbcm_jax.core.lapack import without_deadlock
from pbcm_jax.core.tree import Node


@dataclass(frozen=True)
class _Code:
    digest: str
    outputs: jax.tree_util.PyTreeDef
    jaxpr: core.ClosedJaxpr = field(compare=False)


class Closure(Node):
    """`fn` for arguments shaped like these, as a pytree whose leaves are the arrays that it reads.

    It compiles once for all functions that make the same operations, whatever arrays or tracers
    they close over. Derivative rules see those as inputs.
    """

    _leaves = ("_arrays",)
    _static = ("_code",)

    def __init__(self, fn: Callable[..., PyTree], *args: PyTree) -> None:
        # The lambda defeats JAX's own cache.
        traced, shapes = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*args)
        # While anything holds JAX's conversion of a NumPy array, as to float32, every later trace
        # is given that conversion. An edit in place would go unseen.
        self._arrays = [np.array(a) if isinstance(a, np.ndarray) else a for a in traced.consts]
        operations = [[*e.invars, *e.params.values()] for e in traced.eqns]
        constants = list(_constants([operations, traced.jaxpr.outvars]))
        outputs = jax.tree.structure(shapes)
        # Traced once more, with the arrays as inputs, the code that is cached holds none of them.
        bare = jax.make_jaxpr(lambda arrays, x: jax.core.eval_jaxpr(traced.jaxpr, arrays, *x))
        code = without_deadlock(bare(self._arrays, jax.tree.leaves(args)))
        self._code = _Code(digest(_text(traced), str(outputs), constants), outputs, code)

    def __call__(self, *args: PyTree) -> PyTree:
        code = self._code.jaxpr
        given = zip([*self._arrays, *jax.tree.leaves(args)], code.in_avals, strict=True)
        leaves = core.jaxpr_as_fun(code)(*(_as_type(leaf, like.dtype) for leaf, like in given))
        return jax.tree.unflatten(self._code.outputs, leaves)


def _as_type(value: Numbers, dtype: np.dtype) -> Array:
    if not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return jnp.asarray(value, dtype)
    if value.dtype == dtype:
        return value
    return as_keys(jax.random.bits(value, (2,), "uint32"))


@compiled
def run(closure: Closure, *args: PyTree) -> PyTree:
    """`closure(*args)`, compiled."""
    return closure(*args)


def fingerprint(*parts: PyTree) -> str:
    """A `digest` that also covers the code of any closures."""
    nodes = jax.tree.leaves(parts, is_leaf=lambda node: isinstance(node, Closure))
    return digest(parts, [node._code.digest for node in nodes if isinstance(node, Closure)])


def digest(*parts: PyTree) -> str:
    """A hash of a pytree of text and arrays that is the same in every process."""
    sha = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(parts):
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        array = np.asarray(leaf)
        sha.update(f"{jax.tree_util.keystr(path)} {array.dtype} {array.shape}".encode())
        sha.update(array.tobytes())
    return sha.hexdigest()[:16]


def _text(traced: core.ClosedJaxpr) -> str:
    """A jaxpr's text, with the Python code that it only names, and without passing addresses."""
    parts = [str(traced)]
    for equation in equations(traced.eqns):
        if "callback" in equation.params:
            parts += contents(equation.params["callback"])
        elif equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            parts += [] if is_library(source_of(equation)) else [_derivative_rule(equation)]
    return re.sub(r" at 0x[0-9a-fA-F]+", "", "\n".join(parts))


def _derivative_rule(equation: core.JaxprEqn) -> str:
    """A hash of a user's rule. A jaxpr shows only the function that the rule is for."""
    if (traced := derivative_of(equation)) is None:
        return ""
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
