"""Pytrees of arrays with a leading axis of rows, and blocks of a fixed number of them.

Compiled functions take blocks of one size, so that no number of rows compiles anew.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, for_backend
from pbcm_jax.core.compiling import compiled
from pbcm_jax.core.lanewise import take

_MOST_ROWS = {"cpu": 2**13, "accelerator": 2**18}
_MOST_NUMBERS = {"cpu": 2**21, "accelerator": 2**25}
_LEAST_ROWS = 64
PARTS = 32  # Of a block. One stays in a processor's cache, and none but the last is padded.
_LEAST_TRANSFER = _MOST_ROWS["cpu"]  # Up to this many rows, padding is not worth cutting off.


def block_size(width: int, backend: str, share: int = 1) -> int:
    """How many rows of `width` numbers to hand to a device at once, or a `share` of the most."""
    room = max(for_backend(_MOST_NUMBERS, backend) // width, _LEAST_ROWS)
    return min(for_backend(_MOST_ROWS, backend) // share, 2 ** (room.bit_length() - 1))


def length(tree: PyTree) -> int:
    return next(map(len, jax.tree.leaves(tree)), 0)


def rows_of(tree: PyTree, rows: object) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def gathered(tree: PyTree, rows: Array) -> PyTree:
    """`rows_of`, on the device, for rows that are known to exist."""
    return jax.tree.map(lambda leaf: take(leaf, rows), tree)


def where_rows(mask: Array, new: PyTree, old: PyTree) -> PyTree:
    def choose(new: Array, old: Array) -> Array:
        return jnp.where(jnp.expand_dims(mask, range(1, old.ndim)), new, old)

    return jax.tree.map(choose, new, old)


def repeated(tree: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (count, *np.shape(leaf))), tree)


def stacked(trees: list[PyTree]) -> PyTree:
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *a: np.concatenate(a), *trees)


def padded(tree: PyTree, size: int) -> PyTree:
    """`tree` with its first row repeated at the end, up to `size` rows."""

    def pad(leaf: np.ndarray) -> np.ndarray:
        full = np.empty((size, *leaf.shape[1:]), leaf.dtype)
        full[: len(leaf)], full[len(leaf) :] = leaf, leaf[0]
        return full

    return jax.tree.map(lambda leaf: leaf if len(leaf) == size else pad(leaf), tree)


def upload(tree: PyTree, size: int) -> PyTree:
    """The rows as a block on the device. Most of a large block's padding is added there."""
    count = min(size, _transferred(length(tree)))
    tree = jax.device_put(padded(tree, count))
    return tree if count == size else _resized(tree, size=size)


def download(tree: PyTree, count: int) -> PyTree:
    """The first rows of a block, as NumPy arrays."""
    if _transferred(count) < length(tree):
        tree = _resized(tree, size=_transferred(count))
    return rows_of(jax.device_get(tree), slice(count))


def _transferred(count: int) -> int:
    return max(_LEAST_TRANSFER, 2 ** (count - 1).bit_length())


@compiled
def _resized(tree: PyTree, *, size: int) -> PyTree:
    return gathered(tree, jnp.minimum(jnp.arange(size), length(tree) - 1))


def pieces(tree: PyTree, size: int) -> list[PyTree]:
    """`tree`, cut into runs of at most `size` rows."""
    return [rows_of(tree, slice(first, first + size)) for first in range(0, length(tree), size)]


def in_blocks(fn: Callable[..., PyTree], size: int, *arguments: PyTree) -> PyTree:
    """`fn(*arguments)` for any number of rows, as NumPy arrays."""
    parts = pieces(arguments, size)
    return stacked([download(fn(*upload(part, size)), length(part)) for part in parts])


def map_rows(fn: Callable[..., PyTree], count: Array, width: int, *arguments: PyTree) -> PyTree:
    """`fn` of the first `count` rows, `width` at a time, so that the others cost nothing."""
    size = length(arguments)
    width, once = min(width, size), jax.jit(fn)  # Its shapes and its loop then share one trace.

    def cut(first: Array) -> PyTree:
        return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, first, width), arguments)

    def fill(i: Array, results: PyTree) -> PyTree:
        def put(whole: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, part, i * width, 0)

        return jax.tree.map(put, results, once(*cut(i * width)))

    shapes = once.eval_shape(*cut(jnp.int32(0)))
    blank = jax.tree.map(lambda a: jnp.zeros((size, *a.shape[1:]), a.dtype), shapes)
    return lax.fori_loop(jnp.int32(0), (count + width - 1) // width, fill, blank)


def map_chosen(fn: Callable[..., PyTree], chosen: Array, width: int, *arguments: PyTree) -> PyTree:
    """As `map_rows`, for the rows that a mask chooses. The others' answers mean nothing."""
    places = jnp.cumsum(chosen, dtype="int32")
    order = jnp.minimum(owners(places, len(chosen)), jnp.argmax(places).astype("int32"))
    answers = map_rows(lambda rows: fn(*gathered(arguments, rows)), places[-1], width, order)
    return gathered(answers, jnp.maximum(places - 1, 0))


def owners(ends: Array, size: int) -> Array:
    """The row that each of `size` tasks belongs to, given where each row's run of tasks `ends`."""
    marks = jnp.zeros(size, "int32").at[ends].add(1, mode="drop", wrap_negative_indices=False)
    return jnp.cumsum(marks, dtype="int32")
