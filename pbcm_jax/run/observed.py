"""Fitting the real data set."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.analysis.record import Observation
from pbcm_jax.core import inputs
from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.compiling import compiled
from pbcm_jax.core.distributions import Distribution, Normal
from pbcm_jax.core.model import Model, Params
from pbcm_jax.outcome import Fit, Status, is_answer
from pbcm_jax.run.batch import thorough_fits
from pbcm_jax.run.blocks import rows_of
from pbcm_jax.run.fitter import Fitter


def checked_data(fitters: Sequence[Fitter], data: PyTree, label: str, *, many: bool) -> PyTree:
    """Data that every model can be fitted to, with a leading axis of data sets."""
    for fitter in fitters:
        batch = inputs.as_data(data, fitter.model, fitter.outline.data, label, many=many)
        batch = batch if many else rows_of(batch, None)
        fitter.check(batch, label, many=many)
        if getattr(fitter.outline.kind, "walls", ()):
            batch = batch.round()  # 0.29 * 100 is 28.999999999999996.
    return batch


class Observed(NamedTuple):
    fit: Fit
    scales: tuple[np.ndarray, np.ndarray] | None  # The data and the fit's expectation.


def observe(fitter: Fitter, batch: PyTree) -> Observed:
    """The fit to a batch of one data set. A failed fit is an error."""
    found = rows_of(thorough_fits(fitter, batch), 0)
    params = {name: found.params[name] for name in fitter.model.params}
    fit = Fit(params, float(found.gof), Status(int(found.status)))
    if not is_answer(fit.status):
        # NaN in a design may be padding that the model ignores, so it is only a suspect.
        suspects = "".join(
            f" design{jax.tree_util.keystr(path)} has missing values."
            for path, leaf in jax.tree.leaves_with_path(fitter.design)
            if np.isnan(leaf).any()
        )
        raise ValueError(
            f"Model {fitter.model.name!r} could not be fitted to data: {fit.status}.{suspects}"
        )
    data, stamp = rows_of(batch, 0), fitter.recipe.stamp
    scales = _on_one_scale(fitter.model, fitter.design, params, data, stamp)
    return Observed(fit, jax.device_get(scales))


def observation_of(batch: PyTree, observed: Mapping[str, Observed]) -> Observation:
    scales = {name: each.scales for name, each in observed.items() if each.scales}
    return Observation(
        fits={name: each.fit for name, each in observed.items()},
        data=jax.tree.map(np.asarray, rows_of(batch, 0)),
        scaled=next((data for data, _ in scales.values()), None),
        predicted={name: expected for name, (_, expected) in scales.items()},
    )


@compiled(static_argnums=4)
def _on_one_scale(
    model: Model, design: PyTree, params: Params, data: PyTree, stamp: str
) -> tuple[Array, Array] | None:
    distribution = model.distribution(params, design)
    if isinstance(distribution, Normal):
        return data, distribution.mean
    if not isinstance(distribution, Distribution):
        return None
    observed, counted = distribution.comparable(data)
    return jnp.where(counted, observed, jnp.nan), jnp.where(
        counted, distribution.prediction, jnp.nan
    )
