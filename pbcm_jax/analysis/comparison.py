"""One table of selection criteria for several models of one data set."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pbcm_jax.analysis.display.document import Block, Heading, Printable, Table
from pbcm_jax.analysis.estimate import Estimate, with_error
from pbcm_jax.analysis.penalties import reversals
from pbcm_jax.outcome import Fit

if TYPE_CHECKING:
    import pandas as pd

_TITLES = {
    "nll": "ML",
    "aic": "AIC",
    "bic": "BIC",
    "fia": "FIA",
    "nml": "NML",
    "log_evidence": "log evidence",
}
_TIE = 1e-3  # Fits are trusted to this many nats.


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Printable):
    """What `compare` found. Everything is keyed by model name.

    Attributes:
        fits: The maximum-likelihood fits.
        n_params: The numbers of free parameters that the design can identify.
        n_trials: BIC's N, or None where it is unknown or the models disagree on it.
        penalties: Under "fia" and, if asked for, "nml": each model's `complexity`.
        log_evidence: The log marginal likelihoods.
        priors: The priors behind those, in words.
        refusals: Why a figure is missing, for each that is.
    """

    fits: dict[str, Fit]
    n_params: dict[str, int]
    n_trials: float | None
    penalties: dict[str, dict[str, Estimate]]
    log_evidence: dict[str, Estimate]
    priors: dict[str, str]
    refusals: list[str]

    @property
    def criteria(self) -> dict[str, dict[str, Estimate]]:
        """The table, by column and then by model. Refused figures are left out."""
        nll = {name: float(fit.gof) for name, fit in self.fits.items()}

        def deviance_plus(cost: float) -> dict[str, Estimate]:
            return {n: Estimate(2 * nll[n] + cost * self.n_params[n], 0.0) for n in nll}

        return {
            "nll": {name: Estimate(value, 0.0) for name, value in nll.items()},
            "aic": deviance_plus(2),
            "bic": {} if self.n_trials is None else deviance_plus(math.log(max(self.n_trials, 1))),
            **{
                method: {
                    n: Estimate(nll[n] + p.value, p.se, caveat=p.caveat) for n, p in by.items()
                }
                for method, by in self.penalties.items()
            },
            "log_evidence": self.log_evidence,
        }

    @property
    def doubts(self) -> dict[str, list[str]]:
        """For each column, why it should not be used to rank the models."""
        doubts = {
            column: [f"{name}: {each.caveat}." for name, each in figures.items() if each.caveat]
            for column, figures in self.criteria.items()
        }
        doubts["fia"] += reversals(self.penalties["fia"])
        return doubts

    @property
    def best(self) -> dict[str, str | None]:
        """Each column's choice, or None where it is in doubt, incomplete or too close to call."""
        return {column: self._choice(column)[0] for column in self.criteria}

    def _choice(self, column: str) -> tuple[str | None, str]:
        figures = self.criteria[column]
        if self.doubts[column]:
            return None, "unreliable"
        if len(figures) < len(self.fits):
            return None, "-"
        first, *others = sorted(
            figures, key=lambda name: figures[name].value, reverse=column == "log_evidence"
        )
        if math.isinf(figures[first].value):
            return None, "-"
        for other in others:
            a, b = figures[first], figures[other]
            if abs(a.value - b.value) <= max(2 * math.hypot(a.se, b.se), _TIE):
                return None, "too close"
        return first, first

    def to_frame(self) -> "pd.DataFrame":
        """One row per model, with NaN for refused figures and an `_se` for Monte Carlo ones."""
        import pandas as pd

        columns: dict[str, Mapping[str, float]] = {"n_params": self.n_params}
        penalties = {f"{method}_penalty": by_model for method, by_model in self.penalties.items()}
        for column, figures in (self.criteria | penalties).items():
            columns[column] = {name: each.value for name, each in figures.items()}
            if column in (*self.penalties, "log_evidence"):
                columns[f"{column}_se"] = {name: each.se for name, each in figures.items()}
        frame = pd.DataFrame(columns, index=pd.Index(list(self.fits), name="model"), dtype=float)
        return frame.astype({"n_params": int})

    def _blocks(self) -> list[Block]:
        criteria = self.criteria
        rows = [
            [name, str(k), *(_cell(figures.get(name)) for figures in criteria.values())]
            for name, k in self.n_params.items()
        ]
        if len(rows) > 1:
            rows.append(["best", "", *(self._choice(column)[1] for column in criteria)])
        size = "" if self.n_trials is None else f", with N = {self.n_trials:,.0f}"
        blocks: list[Block] = [
            Heading(f"Model comparison: {' vs '.join(self.fits)}"),
            Table(["model", "k", *(_TITLES[column] for column in criteria)], rows),
            "ML is the negative log-likelihood of the best fit, and k counts free parameters. "
            f"AIC = 2 ML + 2k. BIC = 2 ML + k ln N{size}. "
            + "".join(f"{_TITLES[method]} = ML + its penalty. " for method in self.penalties)
            + "Lower is better, except for log evidence. ± is one Monte Carlo error.",
            *(f"Prior of {name}: {prior}." for name, prior in self.priors.items()),
            *self.refusals,
        ]
        for column, doubts in self.doubts.items():
            if doubts:
                blocks += [Heading(f"{_TITLES[column]} is unreliable here"), *doubts]
            if doubts and column == "fia":
                given = "nml" in self.penalties
                remedy = "Use the NML column" if given else "Add NML with compare(..., nml=True)"
                blocks.append(f"{remedy}: it holds at any sample size.")
        return blocks


def _cell(figure: Estimate | None) -> str:
    if figure is None:
        return "-"
    return with_error(figure.value, figure.se) if figure.se else f"{figure.value:z.3f}"
