"""The ratio of the two difference densities at the observed delta."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pbcm_jax.analysis.decisions.differences import Differences, finite, spread, steps
from pbcm_jax.analysis.estimate import Z95, Estimate

_ENOUGH = 5  # With fewer replicates nearby, a sample's density is not estimated.
_REACH = 2.5  # An edge bends the odds from this many half-widths of the window away.
_LAST = 10  # The replicates that show how densely a sample ends.
_UNLIKELY = 1e-4  # The chance of an empty stretch from which it counts as an edge.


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
    lower, upper = _edges(near(_REACH * width), _REACH * width)
    # A sample that has ended has a density of 0, or one too low to see, so there is only a bound.
    ended = [
        bool(len(window))
        and not window[0] <= 0 <= window[-1]
        and (not lower < 0 < upper or not sample[0] <= observed <= sample[-1])
        for window, sample in zip(offsets, samples, strict=True)
    ]
    if ended[0] != ended[1]:
        return _beyond_edge(offsets, ended.index(True), m)
    if not lower < 0 < upper:  # Both end here, so the nearest replicates must speak.
        lower, upper = -math.inf, math.inf

    def within(width: float) -> list[np.ndarray]:
        return [each[(each > lower) & (each < upper) & (np.abs(each) <= width)] for each in offsets]

    def odds(width: float) -> EvidenceRatio | None:
        first, second = (window / width for window in within(width))
        edges = [edge / width for edge in (lower, upper) if abs(edge) <= _REACH * width]
        return _local_odds(first, second, edges, m)

    while min(map(len, within(width))) >= _ENOUGH:
        ratio, nearer = odds(width), odds(width / 3)
        # A third of the window disagrees where a density jumps.
        if ratio and not (
            nearer and abs(math.log(nearer.value / ratio.value)) > 2.5 * nearer.se / nearer.value
        ):
            return ratio
        if width <= tolerance or width < 1e-6 * min(widths):
            return _from_counts(len(within(width)[0]), len(within(width)[1]), m)
        width /= 2
    first, second = (window[np.abs(window) <= width] for window in offsets)
    return _from_few(first, second, m)


def _edges(offsets: list[np.ndarray], width: float) -> tuple[float, float]:
    """Where either sample ends within the window, on each side. Infinite if neither does."""
    (first, second), ends = offsets, [-math.inf, math.inf]
    if min(len(first), len(second)) < _ENOUGH:
        return ends[0], ends[1]
    for side, sign in enumerate((-1, 1)):
        short, long = sorted((np.sort(sign * first), np.sort(sign * second)), key=np.max)
        last, pooled = short[-_LAST:], np.sort(np.r_[short, long])[-_LAST:]
        beside, beyond = np.diff(np.r_[long.searchsorted(last[[0, -1]], "right"), len(long)])
        # The chance, at the last replicates' rates, of no more from one sample, or from either.
        one = ((beside + 1) / (beside + len(last))) ** beyond
        both = (np.ptp(pooled) / max(width - pooled[0], 1e-300)) ** _LAST
        if min(one, both) < _UNLIKELY:
            ends[side] = sign * float(short[-1])
    return ends[0], ends[1]


def _beyond_edge(offsets: list[np.ndarray], ended: int, m: int) -> EvidenceRatio | None:
    """A bound from the gap up to that sample's end or, if that is too short, from just inside."""
    gap = np.abs(offsets[ended]).min()
    first, second = (window[np.abs(window) < gap] for window in offsets)
    found = _from_few(first, second, m)
    if found and found.bound:
        return found
    other = offsets[1 - ended]
    inside = np.count_nonzero((other >= offsets[ended][0]) & (other <= offsets[ended][-1]))
    if inside < _ENOUGH:
        return None
    odds = _least_odds(int(inside), len(offsets[ended]))
    return EvidenceRatio(*((odds, math.nan, "lower") if ended else (1 / odds, math.nan, "upper")))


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


def _local_odds(
    first: np.ndarray, second: np.ndarray, edges: list[float], m: int
) -> EvidenceRatio | None:
    """Logistic regression of the generator on offsets in [-1, 1], read off at 0.

    Unlike a ratio of kernel estimates it has no bias where the densities slope, or where they rise
    or fall as a power of the distance to an edge. None if the samples hardly overlap.
    """
    if min(len(first), len(second)) < _ENOUGH or first[-1] <= second[0] or second[-1] <= first[0]:
        return None
    offset = np.r_[first, second]
    is_first = np.arange(len(offset)) < len(first)
    terms = np.stack(
        [
            np.ones_like(offset),
            offset,
            *(np.log(np.abs(offset - edge) / abs(edge)) for edge in edges),
        ]
    )
    line = np.zeros(len(terms))
    for _ in range(50):
        share = (1 + np.tanh(line @ terms / 2)) / 2
        covariance = np.linalg.pinv((terms * (share * (1 - share))) @ terms.T)
        step = covariance @ (terms @ (is_first - share))
        line += step
        if np.abs(step).max() < 1e-8:
            # The regression treats the two sample sizes as random, and they are not.
            ratio, variance = (
                math.exp(np.clip(line[0], -700, 700)),
                max(covariance[0, 0] - 2 / m, 0),
            )
            return EvidenceRatio(ratio, ratio * math.sqrt(variance)) if variance < 1 else None
    return None
