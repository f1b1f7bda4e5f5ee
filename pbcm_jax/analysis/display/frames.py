"""A record as pandas tables."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from pbcm_jax.analysis.bounds import edges_of, free_elements
from pbcm_jax.analysis.failures import failed_fits
from pbcm_jax.analysis.records.record import Params, Record
from pbcm_jax.outcome import Flag, element_label

if TYPE_CHECKING:
    import pandas as pd


def scalar_columns(params: Params, leading: int = 1) -> dict[str, np.ndarray]:
    """Parameters with one entry per element, labelled `a`, `b[0]`, `c[0,1]`."""
    columns = {}
    for name, given in params.items():
        values = np.asarray(given)
        for index in np.ndindex(values.shape[leading:]):
            columns[element_label(name, index)] = values[(..., *index)]
    return columns


def unidentified(record: Record, name: str) -> list[str]:
    """The labels of the parameters that the real data leave open."""
    known = record.observation.identified.get(name, {}) if record.observation else {}
    return [label for label, settled in scalar_columns(known, leading=0).items() if not settled]


def stored_parameters(record: Record, figure: str) -> tuple[dict[str, Params], dict[str, Any]]:
    """The generating and the fitted parameters, or an error that says why there are none."""
    if record.generating is None or record.fitted is None:
        if record.settings.get("participants"):
            remedy = "Each participant has their own, so take one, as in group[participant]."
        elif record.settings.get("kind") == "external":
            remedy = "from_gof() takes no parameters, so fit the models with this package."
        else:
            remedy = "Run with keep_params=True."
        raise ValueError(
            f"{figure} needs the parameters of each replicate, and this result holds only the "
            f"GOFs. {remedy}"
        )
    return record.generating, record.fitted


def fits_frame(record: Record, parameters: bool) -> "pd.DataFrame":
    """See `Result.to_frame`."""
    import pandas as pd

    names, shape = list(record.names), record.gof.shape

    def spread_out(values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values, shape).flatten()

    codes = np.arange(len(names), dtype=np.int16)
    columns = {
        "generating": pd.Categorical.from_codes(spread_out(codes[:, None, None]), names),
        "replicate": spread_out(record.replicates[:, None]),
        "fitted": pd.Categorical.from_codes(spread_out(codes), names),
        "gof": record.gof.flatten(),
        "failed": failed_fits(record).ravel(),
        "status": record.status.flatten(),
    }
    if parameters:
        generating, fitted = stored_parameters(record, "parameters=True")
        for g, f in np.ndindex(len(names), len(names)):
            sides = {"generating": generating[names[g]], "fitted": fitted[names[g]][names[f]]}
            for side, params in sides.items():
                for label, values in scalar_columns(params).items():
                    if (key := f"{side}_{label}") not in columns:
                        columns[key] = np.full(record.gof.size, np.nan)
                    columns[key].reshape(shape)[g, :, f] = values
    return pd.DataFrame(columns, copy=False)


def parameter_table(record: Record) -> "pd.DataFrame":
    """See `Result.parameter_table`."""
    import pandas as pd

    if record.settings.get("kind") != "informed" or record.observation is None:
        raise ValueError(
            "parameter_table() needs the bootstrap of an informed() run. For parameters drawn "
            "from a prior, use parameter_recovery()."
        )
    generating, fitted = stored_parameters(record, "parameter_table()")
    failed, rows = failed_fits(record), []
    for g, name in enumerate(record.names):
        if record.settings.get("uncertainty") == "none":
            # The refits to data from the point estimate are then the bootstrap.
            draws, lost = fitted[name][name], failed[g, :, g]
        else:
            draws, lost = generating[name], (record.flags[g, :, g] & Flag.SOURCE_FAILED) > 0
        best = record.observation.fits[name].params
        points, free, edges = (
            scalar_columns(each, leading=0)
            for each in (
                best,
                free_elements(record, name, best),
                edges_of(record, name, best, ties=True),
            )
        )
        unknown, checked = unidentified(record, name), record.observation.identified.get(name)
        for label, values in scalar_columns(draws).items():
            mean, se, mean_error, se_error = _summary(values[~lost].astype(float))
            # The spread is then the search's, or that of resamples which can only copy the data.
            if label in unknown or free.get(label) and se <= 8 * np.spacing(abs(mean)):
                se = se_error = math.nan
            figures = float(points[label]), mean, se, mean_error, se_error
            settled = label not in unknown if checked else None
            edge = bool(edges[label]) if label in edges else None
            rows.append((name, label, *figures, int(lost.sum()), settled, edge))
    columns = ["model", "parameter", "point", "mean", "se", "mean_error", "se_error"]
    marks = dict.fromkeys(["identified", "on_bound"], "boolean")
    table = pd.DataFrame(rows, columns=[*columns, "failed", *marks]).astype(marks)
    return table.set_index(["model", "parameter"])


def _summary(values: np.ndarray) -> tuple[float, float, float, float]:
    """The mean and the standard deviation, then the Monte Carlo error of each."""
    n = len(values)
    if n < 2:
        return float(values[0]) if n else math.nan, math.nan, math.nan, math.nan
    mean, sd = float(values.mean()), float(values.std(ddof=1))
    sd_error = float(((values - mean) ** 2).std(ddof=1)) / (2 * sd * math.sqrt(n)) if sd else 0.0
    return mean, sd, sd / math.sqrt(n), sd_error
