"""`fit`, for every kind of model."""

import functools
from typing import Any

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.compiling import under_trace
from pbcm_jax.core.distributions.simulated import NoLikelihood
from pbcm_jax.core.fitting import fit as core
from pbcm_jax.core.model.model import Model
from pbcm_jax.outcome import Fit
from pbcm_jax.run.fit_many import fit_one


@functools.wraps(core.fit)
def fit(model: Model, design: PyTree, data: PyTree, **options: Any) -> Fit:
    try:
        return core.fit(model, design, data, **options)
    except NoLikelihood:
        if under_trace((model, design, data)):
            raise
    return fit_one(model, design, data, **options)
