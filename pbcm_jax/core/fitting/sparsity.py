"""Index tables that let a solver skip the zeros of a model's Jacobian."""

import numpy as np

from pbcm_jax.core.arrays import float_dtype
from pbcm_jax.core.fitting.solvers.interior import Sparsity

_MOST_COLOURS = 6


def compress(reach: np.ndarray) -> Sparsity | None:
    """Tables for `reach[cell, coordinate]`, or None if dense arithmetic would be as quick."""
    n_cells, n = reach.shape
    overlap = reach.T.astype(float) @ reach
    colours = np.zeros(n, int)
    for j in range(n):
        taken = colours[:j][overlap[j, :j] > 0]
        colours[j] = np.setdiff1d(np.arange(j + 1), taken)[0]
    np.fill_diagonal(overlap, 0)
    count = colours.max() + 1
    if (
        count > min(_MOST_COLOURS, n // 2 - 1)
        or overlap.max() > n_cells / 4
        or n * reach.size > 2**26
    ):
        return None

    seeds = np.arange(count)[:, None] == colours
    direction = 1 + np.random.default_rng(0).random(n)
    rows = colours * n_cells
    cell, present = _listed(reach)
    own = cell, cell + rows, present
    cell, present = _listed(reach[:, :, None] & reach[:, None] & ~np.eye(n, dtype=bool))
    shared = cell, cell + rows[:, None], cell + rows, present
    return Sparsity(
        seeds=np.vstack([seeds, direction]).astype(float_dtype()),
        check=((seeds * direction) @ reach.T).astype(float_dtype()),
        own=tuple(map(_narrow, own)),
        shared=tuple(map(_narrow, shared)),
    )


def _listed(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The true cells along the first axis, padded to one length, and which entries are real."""
    cells = np.argsort(~mask, axis=0, stable=True)[: max(1, mask.sum(axis=0).max())]
    return cells, np.take_along_axis(mask, cells, axis=0)


def _narrow(table: np.ndarray) -> np.ndarray:
    return table.astype(float_dtype() if table.dtype == bool else np.int32)
