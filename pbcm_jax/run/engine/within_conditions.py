"""Resampling independent trials among those of the same condition."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.closure import Closure, run
from pbcm_jax.core.crossfit.generate import FEW_TRIALS
from pbcm_jax.core.keys import key_shape
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.model import Model


def within_conditions(
    models: Sequence[Model], design: PyTree, data: PyTree, most_single: float
) -> Closure | None:
    """A resampler, unless more than this share of the trials would only be copied.

    Trials share a condition if no model tells them apart, and no column of the design does. A
    column that only numbers the trials, or a covariate that no model reads, makes no conditions.
    """
    rows = []
    for model in models:

        def describe(design: PyTree, model: Model = model) -> Array:
            return model.distribution(inputs.generic_params(model), design).conditions()

        conditions = np.asarray(run(Closure(describe, design), design))
        rows.append(conditions.reshape(-1, conditions.shape[-1]))
    shape, counted = conditions.shape[:-1], np.all([own[:, 0] != 0 for own in rows], axis=0)

    def cells_by(columns: list[np.ndarray]) -> np.ndarray | None:
        table = np.nan_to_num(np.column_stack(columns).astype(float), nan=np.inf)
        _, cell, sizes = np.unique(table, axis=0, return_inverse=True, return_counts=True)
        return None if np.sum(counted & (sizes[cell] == 1)) > most_single * counted.sum() else cell

    if (cell := cells_by(rows)) is None:
        return None
    for column in jax.tree.leaves(design):
        if column.shape == shape and (finer := cells_by([cell, column.ravel()])) is not None:
            cell = finer
    counts = np.bincount(cell)
    order, first, size = (
        np.argsort(cell, stable=True),
        (np.cumsum(counts) - counts)[cell],
        counts[cell],
    )

    def resample(key: Array, design: PyTree, data: PyTree) -> PyTree:
        drawn, left_out = jax.random.uniform(key, (2, len(cell)))
        few = (size > 1) & (size < FEW_TRIALS)
        place = (drawn * (size - few)).astype(int)
        place += few & (place >= (left_out[first] * size).astype(int))
        trials = jnp.asarray(order)[first + place].reshape(shape)
        return jax.tree.map(lambda a: a.reshape(-1, *a.shape[len(shape) :])[trials], data)

    return Closure(resample, key_shape(), design, data)
