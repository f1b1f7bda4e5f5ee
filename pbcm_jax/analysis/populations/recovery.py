"""How often a group names the right model, from groups drawn among one run's replicates."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from pbcm_jax.analysis.checks import require_nats
from pbcm_jax.analysis.decisions import rules
from pbcm_jax.analysis.decisions.confusion import Confusion
from pbcm_jax.analysis.estimate import least_error
from pbcm_jax.analysis.failures import check_rate, failed_fits, require_comparable
from pbcm_jax.analysis.planning import (
    DesignComparison,
    SampleSize,
    TargetNotReached,
    worst_recovery,
)
from pbcm_jax.analysis.records.record import Record

_MOST_GROUPS, _LEAST_GROUPS, _MEMBERS = (
    10_000,
    500,
    2**19,
)  # The last is over all of a row's groups.
_MOST_MEMBERS = 2000
_CLOSE, _WIDENING, _PAIRS = 0.3, 0.7, 64  # A lead, in about its sds; and for the sampling.
_CHALLENGERS = 3
_METHODS = {"random effects": "random effects by {}", "sum": "the best sum by {} wins"}
_RULES = {"nominal": "the fit alone", "aic": "AIC", "bic": "BIC"}


@dataclass(frozen=True, repr=False)
class GroupSize(SampleSize):
    """The fewest participants with whom every model is recovered often enough. `int()` gives it."""

    def __repr__(self) -> str:
        name, rate = worst_recovery(self.confirmation)
        text = (
            f"{int(self):,} ± {self.se:,.0f} participants recover every model with probability "
            f"{self.target:g}.\nThe hardest is {name}, at {rate}."
        )
        return f"{text}\n{self.caveat}" if self.caveat else text


class Groups:
    """Each member of a group is a replicate from the model that they follow."""

    def __init__(self, record: Record, shares: Any, rule: rules.Rule, method: Any) -> None:
        settings, self.names, self.m = record.settings, record.names, len(record.replicates)
        if (
            settings.get("kind") == "informed"
            or settings.get("participants")
            or len(self.names) < 2
        ):
            raise ValueError(
                "Groups are drawn from an uninformed run of two or more models, whose prior says "
                "how people differ. For a prior from real people, pass it fit_group's table."
            )
        require_comparable(record, "recovery by groups")
        if not (isinstance(method, str) and method in _METHODS):
            raise ValueError(f"method must be one of {list(_METHODS)}, not {method!r}.")
        if isinstance(rule, str) and rule not in _RULES:
            raise ValueError(
                f"rule must be one of {list(_RULES)} or a penalty for each model, not {rule!r}."
            )
        require_nats(record, "A group's evidence")
        self.mixtures, self.summing = _mixtures(shares, self.names), method == "sum"
        self.words = _METHODS[method].format(
            _RULES[rule] if isinstance(rule, str) else "penalised fit"
        )
        if shares is not None:
            self.words += f", where {self.mixtures.max():.0%} of people follow the row's model"
        scores = record.gof + rules.penalties_of(record, rule)[0]
        self.pools = []
        self._matrices: dict[int, Confusion] = {}
        for name, own, failed in zip(self.names, scores, failed_fits(record), strict=True):
            kept = ~np.asarray(failed.any(axis=1))
            check_rate(record, "group recovery", name, 1 - kept.mean(), 0)
            excess = own[kept] - own[kept].min(axis=1, keepdims=True)
            self.pools.append(-np.where(excess <= record.tie_tolerance, 0, excess))

    @property
    def most(self) -> int:
        """A larger group would show little but the luck of these replicates."""
        return min(max(self.m // 2, 1), _MOST_MEMBERS)

    def confusion(self, size: int) -> Confusion:
        if size not in self._matrices:
            self._matrices[size] = self._simulate(size)
        return self._matrices[size]

    def _simulate(self, size: int) -> Confusion:
        k, count = len(self.names), int(np.clip(_MEMBERS // size, _LEAST_GROUPS, _MOST_GROUPS))
        pool, lengths = np.concatenate(self.pools), np.array([*map(len, self.pools)])
        values, covariance = np.zeros((k, k)), np.zeros((k, k, k, k))
        # Groups share replicates. This bounds what that adds to the variance (Hoeffding, 1948).
        effective = 1 / (size * self.mixtures.max() / lengths.min() + 1 / count)
        for row, mixture in enumerate(self.mixtures):
            one, other = (np.random.default_rng([row, i]).random((size, count)) for i in range(2))
            follows = np.minimum(np.searchsorted(np.cumsum(mixture), one, "right"), k - 1)
            members = (np.cumsum(lengths) - lengths)[follows] + (other * lengths[follows]).astype(
                int
            )
            scores = (
                pool[members].sum(axis=0) if self.summing else _frequencies(np.exp(pool)[members])
            )
            wins = scores >= scores.max(axis=1, keepdims=True) - 1e-9
            values[row] = rates = (wins / wins.sum(axis=1, keepdims=True)).mean(axis=0)
            covariance[row, :, row] = (np.diag(rates) - np.outer(rates, rates)) / effective
        flat = covariance.reshape(k * k, -1)
        # One kind of person whom no replicate shows could decide a sum, but not a frequency.
        floor = least_error(effective if self.summing else min(count, self.m))
        errors = np.sqrt(np.maximum(flat.diagonal(), floor**2)).reshape(k, k)
        words = f"{size:,} participant{'s' * (size > 1)}, {self.words}"
        return Confusion(self.names, words, values, errors, self.m, np.zeros(k), flat)

    def recovery(self, participants: Any) -> Confusion | DesignComparison:
        several = np.ndim(participants) == 1 and len(participants) > 0
        for size in participants if several else [participants]:
            if not (isinstance(size, Integral) and not isinstance(size, bool) and int(size) >= 1):
                raise ValueError(
                    "participants must be a whole number of at least 1, or a list of them, not "
                    f"{size!r}."
                )
            if int(size) > self.most:
                raise ValueError(
                    f"participants is {size:,}, and the limit is {self.most:,}: half of m, and at "
                    f"most {_MOST_MEMBERS:,}."
                )
        return (
            self._curve([*map(int, participants)]) if several else self.confusion(int(participants))
        )

    def _curve(self, sizes: list[int]) -> DesignComparison:
        curve = {size: self.confusion(size) for size in sorted(set(sizes))}
        return DesignComparison(curve, "participants", self.words)

    def size_for(self, target: Any) -> GroupSize:
        if not (isinstance(target, Real) and 0 < float(target) < 1):
            raise ValueError(f"target must be a probability between 0 and 1, not {target!r}.")
        goal, tried = float(target), []

        def least(errors: float) -> int | None:
            """The first size whose least recovery, moved by so many errors, reaches the target."""

            def is_enough(size: int) -> bool:
                tried.append(size)
                rate = worst_recovery(self.confusion(size))[1]
                return rate.value + errors * rate.se >= goal

            low, high = 0, 1
            while not is_enough(high):
                if high == self.most:
                    return None
                low, high = high, min(2 * high, self.most)
            while high - low > max(1, high // 32):
                middle = (low + high) // 2
                low, high = (low, middle) if is_enough(middle) else (middle, high)
            return high

        if (size := least(0)) is None:
            name, rate = worst_recovery(self.confusion(self.most))
            error = TargetNotReached(
                f"The target of {goal:g} is not reached with up to {self.most:,} participants, "
                f"where {name} is recovered with probability {rate}. If that is still rising, "
                "raise m. Otherwise each participant needs more trials, or the rule favours a "
                "rival."
            )
            error.curve = self._curve(tried)
            raise error
        fewer, more = least(1) or size, least(-1)
        se = max(((more or math.inf) - fewer) / 2, 0.5)
        caveat = "That is rough. Raise m." * (se > max(size / 3, 1))
        shown = [*tried, min(2 * size, self.most)]
        return GroupSize(size, se, goal, self.confusion(size), self._curve(shown), caveat=caveat)


def _mixtures(shares: Any, names: tuple[str, ...]) -> np.ndarray:
    """A population for each model, in which it has swapped places with the most frequent."""
    k = len(names)
    if hasattr(shares, "keys"):
        if set(shares.keys()) != set(names):
            raise ValueError(f"shares must have an entry for each of {list(names)}.")
        shares = [shares[name] for name in names]
    if shares is None or isinstance(shares, Real):
        most = 1 if shares is None else float(shares)
        shares = [most, *[(1 - most) / (k - 1)] * (k - 1)] if most > 1 / k else [math.nan]
    values = np.array([float(x) if hasattr(x, "__float__") else math.nan for x in np.ravel(shares)])
    sound = len(values) == k and np.all(values >= 0) and abs(values.sum() - 1) < 0.02
    if not sound or np.sum(values > values.max() - 1e-9) > 1:
        raise ValueError(
            f"shares must be {k} shares that sum to 1, of which one is the greatest, or that "
            f"greatest alone, above {1 / k:.3g} and at most 1."
        )
    mixtures, top = np.tile(values / values.sum(), (k, 1)), values.argmax()
    for row, mixture in enumerate(mixtures):
        mixture[[row, top]] = mixture[[top, row]]
    return mixtures


def _frequencies(likelihoods: np.ndarray) -> np.ndarray:
    """For (members, groups, models): the posterior means, under prior counts of 1.

    Sampling so many posteriors would take minutes. So after each member a Dirichlet is matched to
    the exact moments (Minka and Lafferty, 2002), which unlike the variational one keeps its width.
    Where the lead is close, importance sampling then removes what bias that has.
    """
    counts = np.ones_like(likelihoods[0].T, order="C")
    for own in likelihoods.swapaxes(1, 2):
        total, chances = counts.sum(axis=0), counts * own / np.sum(counts * own, axis=0)
        means = (counts + chances) / (total + 1)
        squares = (counts + 1) * (counts + 2 * chances) / ((total + 1) * (total + 2))
        counts = means * np.sum(means - squares, axis=0) / np.sum(squares - means**2, axis=0)
    means, counts, rng = means.T, np.maximum(_WIDENING * counts.T, 1), np.random.default_rng(0)
    groups, order = np.arange(len(means)), np.argsort(-means, axis=1)
    near = means.max(axis=1) - _CLOSE / np.sqrt(counts.sum(axis=1))
    for rivals in order.T[1 : 1 + _CHALLENGERS]:
        close = np.flatnonzero(means[groups, rivals] > near)
        for rows in np.array_split(close, 1 + len(close) * len(likelihoods) // 2**12):
            pairs = np.column_stack([rivals[rows], means[rows].argmax(axis=1)])
            lead = _lead(likelihoods[:, rows].swapaxes(0, 1), counts[rows], pairs, rng)
            means[rows, rivals[rows]] = means[rows].max(axis=1) + lead
    return means


def _lead(
    likelihoods: np.ndarray, counts: np.ndarray, pairs: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """For each group, the posterior mean of the first of a pair's frequencies less the second's.

    Each draw is used again with the two swapped. The error then shrinks with the evidence between
    them, where that of independent draws would drown weak evidence.
    """
    rows, counts = np.arange(len(pairs))[:, None], counts.copy()
    counts[rows, pairs] = counts[rows, pairs].mean(axis=1, keepdims=True)
    draws = rng.gamma(counts[..., None], size=(*counts.shape, _PAIRS))
    draws = np.tile(draws / draws.sum(axis=1, keepdims=True), 2)
    draws[rows, pairs, _PAIRS:] = draws[rows, pairs[:, ::-1], :_PAIRS]
    logs = np.log(likelihoods @ draws).sum(axis=1)
    logs -= np.sum((counts[..., None] - 1) * np.log(draws), axis=1)
    weights = np.exp(logs - logs.max(axis=1, keepdims=True))
    first, second = draws[rows, pairs].swapaxes(0, 1)
    return np.sum((first - second) * weights, axis=1) / weights.sum(axis=1)
