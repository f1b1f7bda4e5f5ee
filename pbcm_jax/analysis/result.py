"""The result of a run, and every question that can be put to it."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from pbcm_jax.analysis import totals
from pbcm_jax.analysis.audit import Audit, audit
from pbcm_jax.analysis.checks import model_index, require_pair
from pbcm_jax.analysis.decisions import classical, rules
from pbcm_jax.analysis.decisions.confusion import Confusion
from pbcm_jax.analysis.decisions.criterion import Criterion, criterion
from pbcm_jax.analysis.decisions.differences import Differences, delta_of
from pbcm_jax.analysis.decisions.pairwise import verdicts_frame
from pbcm_jax.analysis.decisions.verdict import Verdict, verdict
from pbcm_jax.analysis.display import frames
from pbcm_jax.analysis.display.document import Block, Printable
from pbcm_jax.analysis.display.methods import methods
from pbcm_jax.analysis.display.report import report
from pbcm_jax.analysis.failures import failed_fits, require_comparable
from pbcm_jax.analysis.landscape import Landscape
from pbcm_jax.analysis.parameter_recovery import ParameterRecovery
from pbcm_jax.analysis.populations.recovery import Groups, GroupSize
from pbcm_jax.analysis.records import storage
from pbcm_jax.analysis.records.external import external_record
from pbcm_jax.analysis.records.record import Params, Record
from pbcm_jax.analysis.records.shards import select_models
from pbcm_jax.outcome import Fit

if TYPE_CHECKING:
    import pandas as pd


class Result(Printable):
    """The fits of K models to m simulated data sets from each. Print it for a report.

    Attributes:
        record: The plain arrays and settings behind it.
    """

    def __init__(self, record: Record) -> None:
        if not len(record.replicates):
            raise ValueError("record holds no replicates. A result needs at least one.")
        self.record = record

    @classmethod
    def from_gof(
        cls,
        gof: Any,
        names: Sequence[str],
        *,
        observed: Any = None,
        measure: str | None = None,
        n_params: Any = None,
        n_trials: float | None = None,
        tie_tolerance: float | None = None,
    ) -> "Result":
        """The same analysis for fits that another program made.

        Args:
            gof: Shape (K, m, K): generating model, replicate, fitted model. Lower is better, and
                a value that is not finite is a failed fit. Or the table that R's pbcm returns,
                with the columns `generator`, `GoF1` and `GoF2`.
            names: The K model names.
            observed: Each model's GOF on the real data.
            measure: What the GOF is, such as "nll" or "RSS". If it is left out, rules that work
                in nats take your word that it is the negative log-likelihood.
            n_params: Each model's number of free parameters, for AIC and BIC.
            n_trials: The number of trials, for BIC.
            tie_tolerance: Fits this close are equal. Set it to the accuracy of your solver; the
                default is 1e-9 of a typical GOF.
        """
        return cls(
            external_record(gof, names, observed, measure, n_params, n_trials, tie_tolerance)
        )

    @property
    def names(self) -> tuple[str, ...]:
        """The model names, in the order given."""
        return self.record.names

    @property
    def m(self) -> int:
        """The number of replicates per generating model."""
        return len(self.record.replicates)

    @property
    def settings(self) -> dict[str, Any]:
        """How the run was made: its key, GOF, solver, precision and package versions."""
        return self.record.settings

    @property
    def gof(self) -> np.ndarray:
        """(K, m, K), read-only: generating model, replicate, fitted model. Lower is better."""
        view = self.record.gof.view()
        view.flags.writeable = False  # What is derived from it is cached.
        return view

    @property
    def failed(self) -> np.ndarray:
        """(K, m, K): which fits failed."""
        return failed_fits(self.record)

    @property
    def generating(self) -> dict[str, Params] | None:
        """`generating[model][parameter]`, with leading axis m. None if they were not kept."""
        return self.record.generating

    @property
    def fitted(self) -> dict[str, dict[str, Params]] | None:
        """`fitted[generating model][fitted model][parameter]`, likewise."""
        return self.record.fitted

    @property
    def observed(self) -> dict[str, Fit] | None:
        """Each model's fit to the real data, or None."""
        return None if self.record.observation is None else self.record.observation.fits

    @cached_property
    def audit(self) -> Audit:
        """Failures by cause, fits on a bound, fits redone, and the estimated miss rate."""
        return audit(self.record)

    def pair(self, a: str, b: str) -> "Result":
        """The result for these two models alone, in this order."""
        indices = [model_index(self.names, a, "a"), model_index(self.names, b, "b")]
        if indices[0] == indices[1]:
            raise ValueError(f"a and b are both {a!r}. Name two of {list(self.names)}.")
        if indices == list(range(len(self.names))):
            return self
        return Result(select_models(self.record, indices))

    @property
    def delta(self) -> np.ndarray:
        """(2, m): the first model's GOF minus the second's, by generating model.

        Negative favours the first model. NaN where either fit failed.
        """
        require_pair(self.names, "delta")
        return delta_of(self.record)

    @cached_property
    def _sorted(self) -> Differences:
        return Differences.of(self.record)

    def _differences(self, figure: str) -> Differences:
        require_pair(self.names, figure)
        require_comparable(self.record, "figure from these differences")
        return self._sorted

    @cached_property
    def _corrected(self) -> "Result":
        return Result(totals.corrected(self.record))

    @property
    def _reference(self) -> "Result":
        """The replicates among which the real data are ranked."""
        return self._corrected if totals.is_biased(self.record) else self

    def criterion(self, kappa: float = 1, *, equal_error: bool = False) -> Criterion:
        """The criterion c on delta that maximises F_A(c) + kappa (1 - F_B(c)).

        Choose the first model, A, when delta is below it. It is the midpoint of the median
        maximising gap between distinct deltas, with a bootstrap error.

        Args:
            kappa: The weight on recovering the second model. Above 1 favours that model.
            equal_error: Make the two error rates as equal as they can be instead.
        """
        return criterion(self._differences("A criterion"), kappa, equal_error)

    def confusion(self, rule: rules.Rule = "nominal") -> Confusion:
        """How often a rule chooses each model (columns) for data from each model (rows).

        Args:
            rule: "nominal" (the best fit wins), "aic", "bic", "optimal" (the criterion, for two
                models), "knn" (nearest neighbours among the whole vectors of fits), or K
                penalties in nats to add to the fits: numbers or `Estimate`s, in a list or by
                name. Learnt rules are scored on replicates that they did not learn from.

        Raises:
            TooManyFailures: If failed fits could move a rate by more than max(2 se, 0.01).
        """
        return rules.confusion(self.record, rule, lambda: self._sorted)

    def group_recovery(
        self,
        participants: int | Sequence[int],
        *,
        shares: Any = None,
        rule: rules.Rule = "bic",
        method: str = "random effects",
    ) -> Any:
        """How often a group names the model that is most frequent in its population.

        Groups are drawn from the replicates of an uninformed run, with no new fits. Replicates with
        a failed fit are left out, and over 1% of them are refused.

        Args:
            participants: The group's size, for a confusion matrix. Or a list of sizes, for a
                mapping to their matrices, which `plot.power` draws.
            shares: The population's mixture, as a share for each model, in a list or by name. In
                each row, that row's model swaps shares with the most frequent. One number is the
                row's share, and the others split the rest. By default everyone follows one model.
            rule: Each participant's evidence: "bic", "aic", "nominal", or penalties in nats.
            method: "random effects" names the model of the highest estimated frequency, and "sum"
                that of the best summed evidence.
        """
        return Groups(self.record, shares, rule, method).recovery(participants)

    def group_size(
        self,
        target: float,
        *,
        shares: Any = None,
        rule: rules.Rule = "bic",
        method: str = "random effects",
    ) -> GroupSize:
        """The fewest participants at which `group_recovery` reaches `target` for every model.

        Raises:
            TargetNotReached: If no group of up to half of m does.
        """
        return Groups(self.record, shares, rule, method).size_for(target)

    def verdict(self, alpha: float = 0.05) -> Verdict:
        """Which of two models could have produced the observed difference in fit.

        A model is rejected if p = (c + 1) / (m + 1) < alpha, where c counts its replicates that
        favour the rival at least as much as the real data do. In an informed run, a model that
        contains its rival is never rejected.

        Raises:
            TooManyFailures: If failed fits could change the decision.
        """
        self._differences("A verdict")
        return verdict(self._reference._sorted, alpha)

    def verdicts(self, alpha: float = 0.05) -> "pd.DataFrame":
        """The verdict for every pair of models, one row each, uncorrected for their number.

        A verdict that failed fits could change is "refused", and `note` says why.
        """
        return verdicts_frame(self, alpha)

    def williams(self) -> classical.Williams:
        """Williams' (1970) rule. It rests on normal theory and on extremes that drift with m."""
        return classical.williams(self._reference._differences("Williams' rule"))

    def cox(self) -> dict[str, classical.Cox]:
        """Cox's (1962) normal-theory test of each model, with moments from the replicates."""
        return classical.cox(self._reference._differences("Cox's statistic"))

    def likelihood_ratio_test(self, null: str | None = None) -> classical.LikelihoodRatioTest:
        """The bootstrap likelihood-ratio test. The classical one is run with uncertainty="none".

        Args:
            null: The null model. By default, the one with fewer free parameters.
        """
        differences = self._reference._differences("The likelihood-ratio test")
        return classical.likelihood_ratio_test(differences, null)

    def landscape(self, a: str | None = None, b: str | None = None) -> Landscape:
        """The joint density of the fits of a and b, under each as the generator.

        With two models, the names may be left out.
        """
        return Landscape(self._two(a, b, "A landscape")._reference.record)

    def _two(self, a: Any, b: Any, figure: str) -> "Result":
        if a is None and b is None:
            require_pair(self.names, figure)
            return self
        return self.pair(a, b)

    def parameter_recovery(self, model: str | None = None) -> ParameterRecovery:
        """Bias, RMSE, correlation, share on a bound and trade-offs of a model's parameters.

        Args:
            model: Its name, which may be left out if it is the only one.
        """
        if model is None and len(self.names) > 1:
            raise ValueError(f"model: name the one to recover, from {list(self.names)}.")
        return ParameterRecovery(self.record, self.names[0] if model is None else model)

    def parameter_table(self) -> "pd.DataFrame":
        """Each parameter's estimate (`point`), and its bootstrap `mean` and `se`.

        This is Table 1 of Wagenmakers et al. (2004). `mean_error` and `se_error` are the Monte
        Carlo errors of those two, and `failed` counts the bootstrap fits that are left out.
        `identified` is False, and `se` NaN, where distant values fit the real data as well.
        `on_bound` is True for an estimate on a bound or a tie, where the bootstrap understates
        the error. If its estimates do not vary at all, as for 20 of 20, `se` is NaN.
        """
        return frames.parameter_table(self.record)

    def to_frame(self, *, parameters: bool = False) -> "pd.DataFrame":
        """One row per fit: generating, replicate, fitted, gof, failed and status.

        With `parameters=True`, also a column for each generating and each fitted parameter.
        """
        return frames.fits_frame(self.record, parameters)

    def methods(self) -> str:
        """A paragraph for a paper's methods section, with settings, versions and references."""
        return methods(self.record)

    def save(self, path: storage.PathLike) -> None:
        """Write one file, atomically and to exactly this path. `load` opens it."""
        storage.write(self.record, path)

    def _blocks(self) -> list[Block]:
        return report(self)
