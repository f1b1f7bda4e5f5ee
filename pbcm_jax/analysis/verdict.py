"""Which of two models the real data could have come from."""

import math
from dataclasses import dataclass

import numpy as np

from pbcm_jax.analysis.checks import check_alpha, observed_gof
from pbcm_jax.analysis.differences import Differences
from pbcm_jax.analysis.document import Block, Heading, Printable, Table
from pbcm_jax.analysis.estimate import proportion
from pbcm_jax.analysis.evidence import EvidenceRatio, evidence_ratio
from pbcm_jax.analysis.failures import failed_fits, refusal
from pbcm_jax.analysis.record import Record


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
        adequacy: By model, how often it fits its own data at least as badly as the real data.
        adequacy_errors: Their Monte Carlo errors.
    """

    decision: str
    alpha: float
    delta: float
    p_values: dict[str, float]
    p_errors: dict[str, float]
    evidence_ratio: EvidenceRatio | None
    adequacy: dict[str, float]
    adequacy_errors: dict[str, float]

    @property
    def winner(self) -> str | None:
        """The one model that is not rejected, if there is exactly one."""
        kept = [name for name, p in self.p_values.items() if p >= self.alpha]
        return kept[0] if len(kept) == 1 else None

    @property
    def misfits(self) -> list[str]:
        """The models that are not rejected, yet fit the real data worse than they should."""
        return [n for n, p in self.p_values.items() if p >= self.alpha > self.adequacy[n]]

    def _blocks(self) -> list[Block]:
        rows = [
            [
                name,
                "rejected" if p < self.alpha else "not rejected",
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
            *(
                f"Caution: {name} itself misfits (adequacy {self.adequacy[name]:.2g}). Doing well "
                "against this rival does not make it a good account of these data."
                for name in self.misfits
            ),
            *(
                f"Caution: the p of {name} is within Monte Carlo error of alpha. Raise m."
                for name, p in self.p_values.items()
                if abs(p - self.alpha) < 2 * self.p_errors[name]
            ),
        ]

    def _in_words(self) -> str:
        first, second = self.p_values
        if not math.isfinite(self.delta):
            losers = " and under ".join(name for name, p in self.p_values.items() if p == 0)
            return f"The real data are impossible under {losers}."
        opening = f"The observed difference in fit ({first} minus {second} = {self.delta:.4g})"
        if self.winner is not None:
            loser = second if self.winner == first else first
            return f"{opening} speaks against {loser}, and not against {self.winner}."
        if self.decision == "neither":
            return f"{opening} is unlikely under either model, which casts doubt on both."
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


def probability(p: float, se: float) -> str:
    """A tail probability in words. One below its own error is known only to be small."""
    if se == 0:
        return f"{p:g}"
    if p <= se < 0.05:
        limit = 2 * se
        digits = 1 - math.floor(math.log10(limit))
        return f"< {math.ceil(round(limit * 10**digits, 6)) / 10**digits:g}"
    decimals = max(3, -math.floor(math.log10(se)))
    return f"{p:.{decimals}f} ± {se:.{decimals}f}"


def tail_bounds(
    differences: Differences, model: int, observed: float, extrapolate: bool = True
) -> tuple[float, float]:
    """A model's p if no failed replicate favours the rival as much as the data, and if all do."""
    from scipy.special import stdtr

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
    least = (count + 1) / (m + 1)
    if (
        extrapolate
        and count == 0
        and n > 1
        and np.isfinite(sample).all()
        and np.ptp(sample) > tolerance
    ):
        t = (observed - sample.mean()) / (sample.std(ddof=1) * math.sqrt(1 + 1 / n))
        least = min(least, float(stdtr(n - 1, -t if model == 0 else t)))
    return least, least if n == m else (count + m - n + 1) / (m + 1)


def decide(names: tuple[str, ...], rejected: list[bool]) -> str:
    if rejected[0] == rejected[1]:
        return "neither" if rejected[0] else "indistinguishable"
    return names[rejected.index(False)]


def adequacy(record: Record) -> dict[str, float]:
    """The tail probability of each model's fit to the real data among its fits to its own."""
    observed, failed = observed_gof(record, "Adequacy"), failed_fits(record)
    tails = {}
    for i, name in enumerate(record.names):
        as_bad = failed[i, :, i] | (record.gof[i, :, i] >= observed[i] - record.tie_tolerance)
        tails[name] = (int(as_bad.sum()) + 1) / (len(as_bad) + 1)
    return tails


def verdict(differences: Differences, alpha: float) -> Verdict:
    """See `Result.verdict`."""
    check_alpha(alpha)
    record, m = differences.record, differences.m
    observed_gof(record, "A verdict")
    observed = differences.observed
    assert observed is not None
    p_values = {}
    for i, name in enumerate(record.names):
        least, p_values[name] = tail_bounds(differences, i, observed)
        if least < alpha <= p_values[name] or not len(differences.samples[i]):
            raise refusal(
                record,
                f"No verdict: the p of {name} lies between {least:.2g} and {p_values[name]:.2g}, "
                "depending on the replicates in which a fit failed.",
            )

    def errors(tails: dict[str, float]) -> dict[str, float]:
        return {name: proportion(p * m, m).se for name, p in tails.items()}

    decision = decide(record.names, [p < alpha for p in p_values.values()])
    ratio, tails = evidence_ratio(differences, observed), adequacy(record)
    # Impossible real data settle the p-values without simulation.
    p_errors = errors(p_values) if math.isfinite(observed) else dict.fromkeys(p_values, 0.0)
    return Verdict(decision, alpha, observed, p_values, p_errors, ratio, tails, errors(tails))
