"""Fitting the real data set."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.analysis.records.record import Observation
from pbcm_jax.core.arrays import Numbers, PyTree
from pbcm_jax.core.compiling import compiled
from pbcm_jax.core.distributions.base import Normal
from pbcm_jax.core.distributions.discrete import Binomial, Multinomial
from pbcm_jax.core.fitting.problem import Problem
from pbcm_jax.core.model.model import Params
from pbcm_jax.core.model.spaces import Ordered
from pbcm_jax.core.rows import length, repeated, rows_of
from pbcm_jax.outcome import Fit, Status, is_answer
from pbcm_jax.run.engine.description import Description
from pbcm_jax.run.engine.fitter import Fitted, Fitter
from pbcm_jax.run.engine.identification import Identification, identify

_ROC_POINTS = 100
_UNKNOWN = "the distribution has no known saturated model"


class Saturated(NamedTuple):
    """The model that fits any data set perfectly, against which a deviance is measured."""

    df: int
    offset: float  # What its negative log-likelihood has beyond `Fitter.baseline`.

    def deviance(self, fitter: Fitter, gof: np.ndarray, baseline: np.ndarray) -> np.ndarray:
        """G² or, under another GOF, that GOF."""
        return 2 * (gof - baseline - self.offset) if fitter.gof == "nll" else gof


class Cells(NamedTuple):
    """The data and a prediction on one scale, with NaN for cells without trials."""

    observed: Numbers
    expected: Numbers
    mean: Numbers  # The expected data set itself.
    sd: Numbers = None


class Observed(NamedTuple):
    fit: Fit
    cells: Cells | None
    identified: Params
    saturated: Saturated | str  # Or why a deviance would show nothing.
    deviance: float | None
    roc: list[list[float]] | None = None


def observed_fit(fitter: Fitter, batch: PyTree) -> Fit:
    """The fit to a batch of one data set. A failed fit is an error."""
    return _as_fit(fitter, fitter.fit_thoroughly(batch))


def _as_fit(fitter: Fitter, fits: Fitted) -> Fit:
    found = rows_of(fits, 0)
    params = {name: found.params[name] for name in fitter.model.params}
    fit = Fit(params, float(found.gof), Status(int(found.reported_status)))
    if not is_answer(fit.status):
        # NaN in a design may be padding that the model ignores, so it is only a suspect.
        suspects = "".join(
            f" design{jax.tree_util.keystr(path)} has missing values."
            for path, leaf in jax.tree.leaves_with_path(fitter.design)
            if np.isnan(leaf).any()
        )
        raise ValueError(unfitted(fitter, "data", fit.status) + suspects)
    return fit


def unfitted(fitter: Fitter, what: str, status: Status) -> str:
    problem = f"Model {fitter.model.name!r} could not be fitted to {what}: {status}."
    return " ".join([problem, *fitter.errors])


def observe(fitter: Fitter, batch: PyTree) -> Observed:
    """That fit, with all else that a report says of it."""
    fits = fitter.fit_thoroughly(batch)
    fit = _as_fit(fitter, fits)
    cells = _cells(fitter, fit.params, batch)
    if not fit.ok:
        return Observed(fit, cells, {}, "the data are impossible under it", None)
    if not fitter.searches:
        return Observed(fit, cells, {}, _UNKNOWN, None)
    found = identify(fitter, batch, fits.x[0])
    identified = {name: found.identified[name] for name in fit.params}
    if isinstance(saturated := _saturated(fitter, batch, cells, found), str):
        return Observed(fit, cells, identified, saturated, None)
    deviance = saturated.deviance(fitter, fits.gof, fits.baseline)
    return Observed(fit, cells, identified, saturated, float(deviance[0]), _roc(fitter, fit.params))


def rests_on_single_trials(fitter: Fitter, share: float) -> bool:
    """Whether cells of one trial hold over this share of all, or the others are too few to fit."""
    n = np.ravel(getattr(fitter.blank, "n", 2))
    single, several = np.count_nonzero(n == 1), np.count_nonzero(n > 1)
    return bool(single > share * n.sum() or several < single and several <= fitter.model.n_params)


def _saturated(
    fitter: Fitter, batch: PyTree, cells: Cells | None, found: Identification
) -> Saturated | str:
    if cells is None:
        return _UNKNOWN
    if rests_on_single_trials(fitter, 0.5):
        return "the deviance of single trials says nothing of misfit"
    points = range(length(found.elsewhere)) if fitter.size else ()
    each = [cells, *(_cells(fitter, rows_of(found.elsewhere, i), batch) for i in points)]
    others = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
    if cells.sd is not None:
        if np.any(others.sd != cells.sd):
            return "a fitted noise scale can absorb misfit"
        return Saturated(cells.sd.size - found.rank, float(np.log(cells.sd, dtype=float).sum()))
    # A count that the model fixes, whatever its parameters, is no free cell.
    free = ~np.isnan(cells.observed) & ~np.all(others.expected == 0, axis=0)
    if isinstance(fitter.blank, Binomial):
        free &= ~np.all(others.expected == 1, axis=0)
    totals = np.count_nonzero(free.any(axis=-1)) if isinstance(fitter.blank, Multinomial) else 0
    return Saturated(max(int(free.sum() - totals) - found.rank, 0), 0.0)


def observation_of(
    description: Description, batch: PyTree, observed: Mapping[str, Observed]
) -> Observation:
    data = jax.tree.map(np.asarray, rows_of(batch, 0))
    means = {name: np.asarray(each.cells.mean) for name, each in observed.items() if each.cells}
    return Observation(
        fits={name: each.fit for name, each in observed.items()},
        data=data,
        scaled=description.scaled(data) if means else None,
        predicted=description.predicted(data, means),
        deviance={n: each.deviance for n, each in observed.items() if each.deviance is not None},
        df={n: e.saturated.df for n, e in observed.items() if isinstance(e.saturated, Saturated)},
        identified={name: each.identified for name, each in observed.items()},
    )


def _roc(fitter: Fitter, params: Params) -> list[list[float]] | None:
    """For ratings, the two rows' chances of the highest as all `criteria` slide together.

    A result holds no models, so it keeps what `plot.roc` needs.
    """
    space, blank = fitter.model.params.get("criteria"), fitter.blank
    if not (
        isinstance(space, Ordered) and isinstance(blank, Multinomial) and blank.n.shape == (2,)
    ):
        return None
    places = np.median(params["criteria"]) + np.sinh(np.linspace(-4, 4, _ROC_POINTS))
    moved = repeated(params, _ROC_POINTS) | {"criteria": np.outer(places, np.ones(space.shape))}
    return np.nan_to_num(_highest(fitter.problem, moved)).T.round(7).tolist()


@compiled
def _highest(problem: Problem, params: Params) -> Array:
    return jax.vmap(lambda own: problem.model.distribution(own, problem.design).p[:, -1])(params)


def _cells(fitter: Fitter, params: Params, batch: PyTree) -> Cells | None:
    if fitter.blank is None:
        return None
    return jax.device_get(_on_one_scale(fitter.problem, params, rows_of(batch, 0)))


@compiled
def _on_one_scale(problem: Problem, params: Params, data: Array) -> Cells:
    distribution = problem.model.distribution(params, problem.design)
    if isinstance(distribution, Normal):
        return Cells(data, distribution.mean, distribution.mean, distribution.sd)
    observed, counted = distribution.comparable(data)
    observed, expected = (
        jnp.where(counted, x, jnp.nan) for x in (observed, distribution.prediction)
    )
    return Cells(observed, expected, distribution.mean)
