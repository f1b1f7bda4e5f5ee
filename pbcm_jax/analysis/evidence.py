"""The ratio of the two difference densities at the observed delta."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pbcm_jax.analysis.differences import Differences, finite, spread, steps
from pbcm_jax.analysis.estimate import Z95, Estimate

_ENOUGH = 5  # With fewer replicates nearby, a sample's density is not estimated.


@dataclass(frozen=True, repr=False)
class EvidenceRatio(Estimate):
    """How much likelier the observed delta is under the first model than under the second.

    Attributes:
        bound: None for an estimate. "lower" or "upper" where only one model has replicates near
            the observed delta: `value` is then a 95% bound on the ratio, and `se` is NaN.
    """

    bound: Literal["lower", "upper"] | None = None

    def interval(self) -> tuple[float, float]:
        """The 95% interval, which is symmetric in the logarithm."""
        if self.bound:
            return (self.value, math.inf) if self.bound == "lower" else (0.0, self.value)
        factor = math.exp(Z95 * self.se / self.value)
        return self.value / factor, self.value * factor

    def __format__(self, spec: str) -> str:
        if not self.bound:
            return super().__format__(spec)
        return f"at {'least' if self.bound == 'lower' else 'most'} {self.value:{spec or '.3g'}}"

    def __repr__(self) -> str:
        return format(self) if self.bound else super().__repr__()


def evidence_ratio(differences: Differences, observed: float) -> EvidenceRatio | None:
    """None where neither model has replicates near the observed delta."""
    samples, m = differences.samples, differences.m
    if not math.isfinite(observed):
        first, second = (int(np.count_nonzero(sample == observed)) for sample in samples)
        return _from_counts(first, second, m)
    samples = finite(samples[0]), finite(samples[1])
    tolerance = differences.record.tie_tolerance
    equal = [len(_within(sample, observed, tolerance)) for sample in samples]
    if observed == 0 and sum(equal) > 1:
        return _from_counts(equal[0], equal[1], m)
    # Narrower than is best for a picture, so that the bias is small beside the reported error.
    widths = [max(2 * spread(sample) * m**-0.2, tolerance) for sample in samples]

    def near(width: float) -> list[np.ndarray]:
        # Tied fits are a point mass at 0, which is no part of the density beside it.
        windows = (_within(sample, observed, width) for sample in samples)
        return [window[window != 0] - observed for window in windows]

    tight, width = int(np.argmin(widths)), min(widths)
    if not len(near(width)[tight]):
        # The broad sample may use its own window, as far as the tight one stays out of it.
        reach = np.abs(near(max(widths))[tight]).min(initial=np.inf)
        width = min(max(widths), 0.999 * reach)
    offsets = near(width)
    pooled = np.sort(np.concatenate(offsets))
    if len(pooled) and 1 + steps(pooled, tolerance).sum() <= min(20, len(pooled) / 2):
        return _from_counts(equal[0], equal[1], m)
    while min(map(len, offsets)) >= _ENOUGH:
        if ratio := _local_odds(offsets[0] / width, offsets[1] / width, m):
            return ratio
        if width <= tolerance or width < 1e-6 * min(widths):
            return _from_counts(len(offsets[0]), len(offsets[1]), m)
        width /= 2
        offsets = near(width)
    return _from_few(offsets[0], offsets[1], m)


def _within(sample: np.ndarray, centre: float, width: float) -> np.ndarray:
    return sample[
        sample.searchsorted(centre - width) : sample.searchsorted(centre + width, "right")
    ]


def _from_counts(first: int, second: int, m: int) -> EvidenceRatio | None:
    if first and second:
        ratio = first / second
        return EvidenceRatio(ratio, ratio * math.sqrt(1 / first + 1 / second - 2 / m))
    if first:
        return EvidenceRatio(_least_odds(first, 0), math.nan, "lower")
    return EvidenceRatio(1 / _least_odds(second, 0), math.nan, "upper") if second else None


def _least_odds(many: int, few: int) -> float:
    """The exact (Clopper-Pearson) lower 95% bound on the ratio of two rates."""
    from scipy.special import betaincinv

    share = float(betaincinv(many, few + 1, 0.05))
    return share / (1 - share)


def _from_few(first: np.ndarray, second: np.ndarray, m: int) -> EvidenceRatio | None:
    """What can be said when at least one sample has hardly any replicates nearby."""
    many, few = (first, second) if len(first) >= len(second) else (second, first)
    # On a slope the window overstates the density at its centre, which its emptier half does not.
    count = min(len(many), 2 * int(min((many <= 0).sum(), (many >= 0).sum())))
    if count < _ENOUGH:
        return None
    odds = _least_odds(count, len(few))
    if odds <= 1:
        return _from_counts(len(first), len(second), m)
    if many is first:
        return EvidenceRatio(odds, math.nan, "lower")
    return EvidenceRatio(1 / odds, math.nan, "upper")


def _local_odds(first: np.ndarray, second: np.ndarray, m: int) -> EvidenceRatio | None:
    """Logistic regression of the generator on offsets in [-1, 1], read off at 0.

    Unlike a ratio of kernel estimates it has no bias where the densities slope or end. None if
    the samples hardly overlap in the window.
    """
    if first[-1] <= second[0] or second[-1] <= first[0]:
        return None
    offset = np.r_[first, second]
    is_first = np.arange(len(offset)) < len(first)
    terms = np.stack([np.ones_like(offset), offset])
    line = np.zeros(2)
    for _ in range(50):
        share = (1 + np.tanh(line @ terms / 2)) / 2
        covariance = np.linalg.pinv((terms * (share * (1 - share))) @ terms.T)
        step = covariance @ (terms @ (is_first - share))
        line += step
        if np.abs(step).max() < 1e-8:
            # The regression treats the two sample sizes as random, and they are not.
            ratio, variance = math.exp(min(line[0], 700)), max(covariance[0, 0] - 2 / m, 0)
            return EvidenceRatio(ratio, ratio * math.sqrt(variance)) if variance < 1 else None
    return None
