"""Checking the data that users give, before anything is fitted to them."""

from collections.abc import Sequence

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.model import inputs
from pbcm_jax.core.rows import rows_of
from pbcm_jax.run.engine.fitter import Fitter


def checked_data(fitters: Sequence[Fitter], data: PyTree, label: str, *, many: bool) -> PyTree:
    """Data that every model can be fitted to, with a leading axis of data sets."""
    for fitter in fitters:
        batch = inputs.as_data(data, fitter.model, fitter.problem.shapes, label, many=many)
        batch = batch if many else rows_of(batch, None)
        fitter.check(batch, label, many=many)
        if getattr(fitter.problem.kind, "walls", ()):
            batch = batch.round()  # 0.29 * 100 is 28.999999999999996.
    return batch
