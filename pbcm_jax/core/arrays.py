"""Turning what users type into arrays, in the caller's precision."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

PyTree = Any
Numbers = Any  # An array of NumPy on the host, and of JAX on the device.


def float_dtype() -> np.dtype:
    """float64, unless the caller has turned `jax_enable_x64` off."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def epsilon() -> float:
    return float(np.finfo(float_dtype()).eps)


def tiny() -> float:
    """A number so small that it stands for zero, yet keeps its digits in a product."""
    return float(np.finfo(float_dtype()).tiny) / epsilon() ** 2


def as_float(value: Any) -> Array:
    return jnp.asarray(value, dtype=float_dtype())


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def for_backend(sizes: Mapping[str, int], backend: str) -> int:
    return sizes["cpu" if backend == "cpu" else "accelerator"]


def is_whole(value: Any, least: int) -> bool:
    """Whether a setting is an integer of at least `least`. True and False are not."""
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    return is_integer and bool(value >= least)


def as_array(value: Any, label: str) -> Any:
    """A numeric NumPy array, or a traced array if `value` holds any."""
    if is_traced(value):
        return jnp.asarray(value)
    if np.ma.is_masked(value):
        raise ValueError(f"{label} has masked entries. Remove those cells, or give them n = 0.")
    try:
        array = np.asarray(value)
        if array.dtype == object:  # pandas' nullable and object columns
            array = np.asarray(array.tolist())
    except ValueError as error:
        raise ValueError(
            f"{label} has rows of different lengths. Give one rectangular array."
        ) from error
    if array.dtype.kind not in "biuf":
        entries = np.asarray(value, dtype=object).ravel()
        stray = next((x for x in entries if not isinstance(x, int | float | np.number)), value)
        raise TypeError(
            f"{label} must hold numbers, but it holds {stray!r}. "
            "Convert text to numbers or to integer codes, and remove missing entries."
        )
    # Narrow types, as pandas gives for category codes, would overflow in a model's arithmetic.
    return array.astype({"b": bool, "i": np.int64, "u": np.int64, "f": float}[array.dtype.kind])


def as_arrays(tree: PyTree, label: str) -> PyTree:
    """`tree` with its lists, tuples of numbers and pandas columns as arrays."""
    if isinstance(tree, Mapping) or hasattr(tree, "columns"):
        return {name: as_arrays(tree[name], f"{label}[{name!r}]") for name in tree}

    def is_column(node: Any) -> bool:
        if type(node) is tuple:
            return all(np.isscalar(entry) or getattr(entry, "ndim", 1) == 0 for entry in node)
        if not isinstance(node, list) or any(isinstance(entry, Mapping) for entry in node):
            return False
        # Arrays of different shapes are separate blocks, where ragged lists are a mistake.
        return not all(hasattr(x, "shape") for x in node) or len({x.shape for x in node}) < 2

    return jax.tree_util.tree_map_with_path(
        lambda path, leaf: as_array(leaf, label + jax.tree_util.keystr(path)),
        tree,
        is_leaf=is_column,
    )
