"""Where a statistic of the real data lies among a model's own."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pbcm_jax.analysis.decisions.tails import probability
from pbcm_jax.analysis.display.document import Block, Heading, Printable, Table
from pbcm_jax.analysis.display.frames import scalar_columns
from pbcm_jax.analysis.estimate import least_error

_ROUNDING = 1e-12  # Values this close, relatively, are equal.


@dataclass(frozen=True, eq=False, repr=False)
class PredictiveCheck(Printable):
    """A statistic of the real data, among its values on m data sets from a model.

    Attributes:
        name: The model.
        observed: The statistic of the real data.
        values: Its m simulated values.
        p: Twice the smaller tail, each (c + 1) / (m + 1), and at most 1. Ties count in both tails,
            and so do values that are NaN.
        p_error: Its Monte Carlo error.
        from_prior: Whether the data sets came from a prior, so that this checks the prior too.
    """

    name: str
    observed: Any
    values: np.ndarray
    p: Any
    p_error: Any
    from_prior: bool

    def _blocks(self) -> list[Block]:
        rows = []
        for index, (label, values) in zip(
            np.ndindex(np.shape(self.observed)),
            scalar_columns({"statistic": self.values}).items(),
            strict=True,
        ):
            known = values[~np.isnan(values)]
            ends: Any = np.quantile(known, [0.025, 0.975], method="nearest") if len(known) else []
            figures = self.observed, self.p, self.p_error
            real, p, se = (float(np.asarray(x)[index]) for x in figures)
            middle = " to ".join(f"{end:.4g}" for end in ends)
            rows.append([label, f"{real:.4g}", middle or "-", probability(p, se)])
        return [
            Heading(
                f"{'Prior predictive' if self.from_prior else 'Predictive'} check: {self.name}"
            ),
            Table(["", "real data", "middle 95% of its own", "p"], rows),
            f"p is two-sided, among {len(self.values):,} data sets.",
            "They come from the prior, so a small p may fault the prior and not the model, and a "
            "wide prior hides misfit. To check the model as fitted, use informed()."
            if self.from_prior
            else "A statistic that the fit itself matches, such as a mean, cannot show misfit.",
        ]


def check_of(
    name: str, observed: np.ndarray, values: np.ndarray, from_prior: bool
) -> PredictiveCheck:
    if np.isnan(observed).any():
        raise ValueError("statistic is NaN for the real data. It must leave out missing values.")
    m, slack = len(values), _ROUNDING * np.abs(np.nan_to_num(observed, posinf=0, neginf=0))
    beyond = np.maximum((values < observed - slack).sum(0), (values > observed + slack).sum(0))
    tail = (m - beyond + 1) / (m + 1)
    se = 2 * np.maximum(np.sqrt(tail * (1 - tail) / m), least_error(m))
    return PredictiveCheck(name, observed[()], values, np.minimum(2 * tail, 1), se, from_prior)
