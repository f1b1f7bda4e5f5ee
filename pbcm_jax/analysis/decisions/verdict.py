"""Which of two models the real data could have come from."""

import math
from dataclasses import dataclass, field

import numpy as np

from pbcm_jax.analysis.adequacy import adequacy, missing_in_words
from pbcm_jax.analysis.checks import check_alpha, observed_gof
from pbcm_jax.analysis.decisions.differences import Differences
from pbcm_jax.analysis.decisions.evidence_ratio import EvidenceRatio, evidence_ratio
from pbcm_jax.analysis.decisions.nesting import contained
from pbcm_jax.analysis.decisions.tails import probability, tail_error
from pbcm_jax.analysis.display.document import Block, Heading, Printable, Table
from pbcm_jax.analysis.failures import refusal

_TELLING = 3  # An evidence ratio beyond this is not "no difference".


@dataclass(frozen=True, repr=False)
class Verdict(Printable):
    """The observed difference in fit, set against what each model produces.

    Attributes:
        decision: A model's name, "neither" or "indistinguishable".
        alpha: The level at which a model is rejected.
        delta: The observed GOF of the first model minus that of the second.
        p_values: By model, how often its own data favour the rival at least this much. A failed
            replicate counts as if it did.
        p_errors: Their Monte Carlo errors.
        evidence_ratio: The density of the observed delta under the first model over that under
            the second. None where neither model has replicates near it.
        adequacy: By model, how often its deviance on its own data is as large as on the real data.
            NaN where its fit cannot reveal misfit.
        adequacy_errors: Their Monte Carlo errors.
        rejected: The models with p below alpha, except one that contains its rival.
    """

    decision: str
    alpha: float
    delta: float
    p_values: dict[str, float]
    p_errors: dict[str, float]
    evidence_ratio: EvidenceRatio | None
    adequacy: dict[str, float]
    adequacy_errors: dict[str, float]
    rejected: list[str]
    _m: int
    _notes: list[str] = field(compare=False)

    @property
    def winner(self) -> str | None:
        """The one model that is not rejected, if there is exactly one."""
        kept = [name for name in self.p_values if name not in self.rejected]
        return kept[0] if len(kept) == 1 else None

    @property
    def misfits(self) -> list[str]:
        """The models that are not rejected, yet fit the real data worse than they should."""
        return [n for n, p in self.adequacy.items() if n not in self.rejected and p < self.alpha]

    def _blocks(self) -> list[Block]:
        rows = [
            [
                name,
                "rejected" if name in self.rejected else "not rejected",
                probability(p, self.p_errors[name]),
                probability(self.adequacy[name], self.adequacy_errors[name]),
            ]
            for name, p in self.p_values.items()
        ]
        return [
            Heading(f"Verdict: {self.decision}"),
            self._in_words(),
            Table(["model", f"at alpha = {self.alpha:g}", "p", "adequacy"], rows, labels=2),
            "p: how often the model's own data favour its rival as much as the real data do. "
            "Adequacy: how often it fits its own data as badly as it fits the real data.",
            self._evidence_in_words(),
            *self._notes,
            *(
                f"Caution: {name} itself misfits, with an adequacy below alpha. Doing well "
                "against this rival does not make it a good account of these data."
                for name in self.misfits
            ),
            *(
                f"Caution: the p of {name} is within Monte Carlo error of alpha. Raise m."
                for name, p in self.p_values.items()
                if abs(p - self.alpha) < 2 * self.p_errors[name] and self._can_reject
            ),
        ]

    @property
    def _can_reject(self) -> bool:
        return 1 / (self._m + 1) < self.alpha

    def _favoured(self) -> str | None:
        """The model under which the observed delta is several times as likely."""
        ratio, (first, second) = self.evidence_ratio, self.p_values
        if ratio is None or 1 / _TELLING <= ratio.value <= _TELLING:
            return None
        if ratio.bound and (ratio.bound == "lower") != (ratio.value > 1):
            return None
        return first if ratio.value > 1 else second

    def _in_words(self) -> str:
        first, second = self.p_values
        if not math.isfinite(self.delta):
            return f"The real data are impossible under {' and under '.join(self.rejected)}."
        if not self._can_reject:
            return f"With m = {self._m}, no p can fall below alpha, whatever the data. Raise m."
        opening = f"The observed difference in fit ({first} minus {second} = {self.delta:.4g})"
        favoured, ratio = self._favoured(), self.evidence_ratio
        if self.winner is not None:
            [loser] = self.rejected
            if self.delta == 0 or (self.delta < 0) == (loser == first):
                return (
                    f"{opening} is rejected as coming from {loser}, which fits the real data no "
                    f"worse, but wins by more on its own data. It could come from {self.winner}."
                )
            if favoured == loser:
                return (
                    f"{opening} rejects {loser}, but lies beyond what {self.winner} usually "
                    "produces too."
                )
            return f"{opening} speaks against {loser}, and not against {self.winner}."
        if self.decision == "neither":
            return f"{opening} is unlikely under either model, which casts doubt on both."
        if favoured is not None:
            return f"{opening} rejects neither model, although it is more typical of {favoured}."
        if ratio is None or ratio.bound:
            return f"{opening} rejects neither model."
        return f"{opening} could have come from either model: these data cannot tell them apart."

    def _evidence_in_words(self) -> str:
        ratio, (first, second) = self.evidence_ratio, self.p_values
        if ratio is None:
            return "Evidence ratio: none, as too few simulated differences are near this one."
        if ratio.bound == "upper" or (ratio.bound is None and ratio.value < 1):
            first, second = second, first
            value, se = 1 / ratio.value, ratio.se / ratio.value**2
            ratio = EvidenceRatio(value, se, "lower" if ratio.bound else None)
        step = 10.0 ** (math.floor(math.log10(ratio.value)) - 1)
        amount = f"at least {ratio.value // step * step:,.10g}" if ratio.bound else str(ratio)
        return (
            f"Evidence ratio: this difference is {amount} times as likely under {first} as under "
            f"{second}."
        )


def tail_bounds(differences: Differences, model: int, observed: float) -> tuple[float, float]:
    """A model's p if no failed replicate favours the rival as much as the data, and if all do."""
    sample, m = differences.samples[model], differences.m
    if observed_gof(differences.record, "A p-value")[model] == np.inf:
        return 0.0, 0.0  # None of its own data sets is impossible under it.
    if math.isinf(observed):
        return 1.0, 1.0
    tolerance, n = differences.record.tie_tolerance, len(sample)
    if model == 0:
        count = n - int(np.searchsorted(sample, observed - tolerance))
    else:
        count = int(np.searchsorted(sample, observed + tolerance, "right"))
    return (count + 1) / (m + 1), (count + m - n + 1) / (m + 1)


def decide(names: tuple[str, ...], rejected: list[bool]) -> str:
    if rejected[0] == rejected[1]:
        return "neither" if rejected[0] else "indistinguishable"
    return names[rejected.index(False)]


def verdict(differences: Differences, alpha: float) -> Verdict:
    """See `Result.verdict`."""
    check_alpha(alpha)
    record, m = differences.record, differences.m
    observed_gof(record, "A verdict")
    observed = differences.observed
    assert observed is not None
    p_values, rejected, notes = {}, [], []
    for i, name in enumerate(record.names):
        least, p_values[name] = tail_bounds(differences, i, observed)
        if least < alpha <= p_values[name] or not len(differences.samples[i]):
            raise refusal(
                record,
                f"No verdict: the p of {name} lies between {least:.2g} and {p_values[name]:.2g}, "
                "depending on the replicates in which a fit failed.",
            )
        rival = record.names[1 - i]
        if least < alpha and rival in contained([record])[name]:
            notes.append(
                f"Despite its p, {name} is not rejected: it fits whatever {rival} produces at "
                f"least as well as {rival} does, so no data can count against it alone."
            )
        elif least < alpha:
            rejected.append(name)
    tails = adequacy(record)
    notes += missing_in_words(tails)
    if record.settings.get("kind") == "external":
        notes += [
            "This adequacy ranks the other program's GOF as it is. It can reveal misfit only if "
            "that is a distance from the data, with no fitted noise scale."
        ] * (record.settings.get("gof") != "nll")
    if record.settings.get("corrected"):
        notes.append(
            "These figures are corrected for the bias of simulating from each participant's "
            "estimates."
        )
        notes += [
            "Caution: this result was saved without the bounds that each fit lies on. Where the "
            "truth is on a bound or a tie, it rejects a true model too often. Run it again."
        ] * (record.settings.get("same_faces") is None)
    return Verdict(
        decision=decide(record.names, [name in rejected for name in record.names]),
        alpha=alpha,
        delta=observed,
        p_values=p_values,
        # Impossible real data settle the p-values without simulation.
        p_errors={
            n: tail_error(record, p, m) * math.isfinite(observed) for n, p in p_values.items()
        },
        evidence_ratio=evidence_ratio(differences, observed),
        adequacy={name: tail.p for name, tail in tails.items()},
        adequacy_errors={name: tail.se for name, tail in tails.items()},
        rejected=rejected,
        _m=m,
        _notes=notes,
    )
