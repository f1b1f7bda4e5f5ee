"""Calling compiled functions on blocks of one size, so that no number of rows compiles anew."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pbcm_jax.core.arrays import PyTree


def length(tree: PyTree) -> int:
    return len(jax.tree.leaves(tree)[0])


def rows_of(tree: PyTree, rows: Any) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def repeated(tree: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (count, *np.shape(leaf))), tree)


def stacked(trees: list[PyTree]) -> PyTree:
    if len(trees) == 1:
        return trees[0]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def padded(tree: PyTree, size: int) -> PyTree:
    """`tree` with its first row repeated at the end, up to `size` rows."""

    def pad(leaf: np.ndarray) -> np.ndarray:
        if len(leaf) == size:
            return leaf
        full = np.empty((size, *leaf.shape[1:]), leaf.dtype)
        full[: len(leaf)], full[len(leaf) :] = leaf, leaf[0]
        return full

    return jax.tree.map(pad, tree)


def in_blocks(kernel: Callable[..., PyTree], size: int, *arguments: PyTree) -> PyTree:
    """`kernel(*arguments)` for any number of rows, as NumPy arrays."""
    total = length(arguments)
    results = []
    for first in range(0, total, size):
        result = kernel(*padded(rows_of(arguments, slice(first, first + size)), size))
        results.append(rows_of(jax.tree.map(np.asarray, result), slice(total - first)))
    return stacked(results)


def block_size(width: int, backend: str) -> int:
    """How many rows of `width` numbers to hand to a device at once."""
    most, room = (2**13, 2**21) if backend == "cpu" else (2**18, 2**25)
    return min(most, 2 ** (max(room // width, 64).bit_length() - 1))
