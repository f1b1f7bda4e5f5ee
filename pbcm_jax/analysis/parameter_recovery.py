"""Parameter recovery: how well a model's fits to its own data find the generating values."""

import math
from typing import TYPE_CHECKING

import numpy as np

from pbcm_jax.analysis.bounds import edges_of, free_elements
from pbcm_jax.analysis.checks import model_index
from pbcm_jax.analysis.display.document import Block, Heading, Printable, Table
from pbcm_jax.analysis.display.frames import scalar_columns, stored_parameters
from pbcm_jax.analysis.estimate import Estimate, proportion
from pbcm_jax.analysis.failures import check_rate, failed_fits
from pbcm_jax.analysis.records.record import Record

if TYPE_CHECKING:
    import pandas as pd

_UNKNOWN = Estimate(math.nan, math.nan)


class ParameterRecovery(Printable):
    """Generating against fitted values of one model. Each dict is by label, such as "w[0]".

    Fixed parameters and failed fits are left out.

    Attributes:
        name: The model.
        generating: The values that generated each data set.
        fitted: The values fitted to it.
        failed: The number of failed fits.
        bias: The mean of fitted minus generating.
        rmse: The root of the mean squared difference.
        correlation: Between generating and fitted. NaN where either does not vary.
        on_bound: The share of fitted values on the lower or the upper bound of their space.
        trade_offs: The correlations between the parameters' estimation errors, as a matrix in
            the order of the labels. Near 1 or -1, two parameters stand in for each other.
        trade_off_errors: Their standard errors.
    """

    def __init__(self, record: Record, name: str) -> None:
        g = model_index(record.names, name, "model")
        self.name = name = record.names[g]
        generating, fitted = stored_parameters(record, "Parameter recovery")
        usable = ~failed_fits(record)[g, :, g]
        self.failed, n = int((~usable).sum()), int(usable.sum())
        if self.failed:
            share = self.failed / len(usable)
            check_rate(record, "parameter recovery", name, share, 0.5 / math.sqrt(len(usable)))
        if n < 2:
            raise ValueError("Parameter recovery needs at least 2 replicates. Raise m.")
        own = fitted[name][name]
        columns, first = scalar_columns(own), {key: values[0] for key, values in own.items()}
        free = scalar_columns(free_elements(record, name, first), leading=0)
        edges = scalar_columns(edges_of(record, name, own, ties=False))
        labels = [k for k in columns if free.get(k, True)]
        if not labels:
            raise ValueError(f"model: {name} has no free parameter to recover. Choose another.")
        true = scalar_columns(generating[name])
        self.generating = {k: true[k][usable].astype(float) for k in labels}
        self.fitted = {k: columns[k][usable].astype(float) for k in labels}
        errors = {k: self.fitted[k] - self.generating[k] for k in labels}
        self.bias = {k: _mean(error) for k, error in errors.items()}
        self.rmse = {k: _root(_mean(error**2)) for k, error in errors.items()}
        self.correlation = {}
        for k in labels:
            values, ses = correlations(np.array([self.generating[k], self.fitted[k]]))
            self.correlation[k] = Estimate(float(values[0, 1]), float(ses[0, 1]))
        self.on_bound = {
            k: proportion(edges[k][usable].sum(), n) if k in edges else _UNKNOWN for k in labels
        }
        self.trade_offs, self.trade_off_errors = correlations(np.array(list(errors.values())))

    def to_frame(self) -> "pd.DataFrame":
        """One row per parameter: bias, rmse, correlation and on_bound, each with its `_se`."""
        import pandas as pd

        columns = {}
        for figure in ("bias", "rmse", "correlation", "on_bound"):
            estimates = getattr(self, figure).values()
            columns[figure] = [estimate.value for estimate in estimates]
            columns[f"{figure}_se"] = [estimate.se for estimate in estimates]
        return pd.DataFrame(columns, pd.Index(list(self.fitted), name="parameter"))

    def _blocks(self) -> list[Block]:
        labels = list(self.fitted)
        figures = (self.bias, self.rmse, self.correlation, self.on_bound)
        rows = [
            [k, *("-" if math.isnan(figure[k].value) else str(figure[k]) for figure in figures)]
            for k in labels
        ]
        strength = np.triu(np.nan_to_num(np.abs(self.trade_offs)), 1)
        order = np.unravel_index(np.argsort(-strength, axis=None)[:5], strength.shape)
        strong = [
            f"{labels[i]} and {labels[j]} "
            f"({Estimate(self.trade_offs[i, j], self.trade_off_errors[i, j])})"
            for i, j in zip(*order, strict=True)
            if strength[i, j] >= 0.5
        ]
        return [
            Heading(f"Parameter recovery: {self.name}"),
            f"From {len(self.fitted[labels[0]]):,} fits to its own simulated data, leaving out "
            f"{self.failed:,} that failed. Bias is fitted minus generating. ± is one Monte Carlo "
            "error.",
            Table(["parameter", "bias", "RMSE", "correlation", "share on a bound"], rows),
            f"The strongest trade-offs, as correlations of errors: {'; '.join(strong)}."
            if strong
            else "No strong trade-off: no two parameters' errors correlate beyond 0.5.",
        ]


def _mean(values: np.ndarray) -> Estimate:
    return Estimate(float(values.mean()), float(values.std(ddof=1)) / math.sqrt(len(values)))


def _root(square: Estimate) -> Estimate:
    root = math.sqrt(square.value)
    return Estimate(root, square.se / (2 * root) if root else 0.0)


def correlations(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pearson correlations between rows, with errors that do not assume normality."""
    n = rows.shape[1]
    sd = np.where(np.ptp(rows, axis=1) > 0, rows.std(axis=1), np.nan)
    z = (rows - rows.mean(axis=1, keepdims=True)) / sd[:, None]
    r, cubes, squares = np.clip(z @ z.T / n, -1, 1), z**3 @ z.T / n, z**2 @ (z**2).T / n
    fourth = squares.diagonal()
    # The variance of the influence function, x y - r (x² + y²) / 2.
    variance = squares - r * (cubes + cubes.T) + r**2 * (fourth + fourth[:, None] + 2 * squares) / 4
    np.fill_diagonal(variance, 0)
    return r, np.sqrt(np.maximum(variance, 0) / n)
