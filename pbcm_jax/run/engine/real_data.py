"""Checking the data that users give, before anything is fitted to them."""

from collections.abc import Sequence

import jax
import numpy as np

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.fitting.real_data import in_both_categories, refuse_slips
from pbcm_jax.core.model import inputs
from pbcm_jax.core.rows import rows_of
from pbcm_jax.run.engine.fitter import Fitter


def checked_data(fitters: Sequence[Fitter], data: PyTree, label: str, *, many: bool) -> PyTree:
    """Data that every model can be fitted to, with a leading axis of data sets."""
    batch = possible_data(fitters, data, label, many=many)
    for fitter in fitters:
        refuse_slips(fitter.model, {label: (fitter.design, batch)}, fitter.gof)
    return batch


def possible_data(fitters: Sequence[Fitter], data: PyTree, label: str, *, many: bool) -> PyTree:
    """The same, without the look for slips. The order of the models makes no difference."""
    batches = []
    for fitter in fitters:
        data = in_both_categories(fitter.model, fitter.problem, data, label, many=many)
    # A model that knows the data for counts makes them whole for all the others.
    for fitter in sorted(fitters, key=lambda fitter: not _counts(fitter)):
        own = inputs.as_data(data, fitter.model, fitter.problem.shapes, label, many=many)
        fitter.check(own if many else rows_of(own, None), label, many=many)
        if _counts(fitter):
            data = own = own.round()  # 0.29 * 100 is 28.999999999999996.
        batches.append(own if many else rows_of(own, None))
    return jax.tree.map(lambda *each: each[0].astype(np.result_type(*each)), *batches)


def _counts(fitter: Fitter) -> bool:
    return bool(getattr(fitter.problem.kind, "walls", ()))
