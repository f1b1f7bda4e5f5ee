"""The criterion on delta that best separates two generators, and its bootstrap error."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from pbcm_jax.analysis.decisions.differences import Differences, capped, steps
from pbcm_jax.analysis.estimate import Estimate, proportion
from pbcm_jax.analysis.failures import check_rate

_BLOCK = 2**18  # Deltas scanned at once, which bounds the memory.
_RESAMPLES = 300
_CELLS = 600  # The most cells that a resample draws, whatever m.


@dataclass(frozen=True, repr=False)
class Criterion(Estimate):
    """A criterion on delta: below it choose the first model, above it the second.

    Attributes:
        gap: The neighbouring deltas that it lies midway between. Any value in it does as well.
    """

    gap: tuple[float, float]


class Cells(NamedTuple):
    """The pooled deltas as consecutive runs: the ends of each, and its count from each sample."""

    lowest: np.ndarray
    highest: np.ndarray
    first: np.ndarray
    second: np.ndarray

    def merged(self, gaps: np.ndarray) -> "Cells":
        """Join the cells so that only these gaps remain. Gap i follows cell i."""
        starts, ends = np.r_[0, gaps + 1], np.r_[gaps, len(self.lowest) - 1]
        first, second = (np.add.reduceat(counts, starts) for counts in (self.first, self.second))
        return Cells(self.lowest[starts], self.highest[ends], first, second)


@dataclass(frozen=True)
class Aim:
    """What a criterion maximises."""

    kappa: float = 1.0
    equal_error: bool = False

    def score(self, first: np.ndarray, second: np.ndarray, n_first: int) -> np.ndarray:
        """Up to a constant, the merit of gaps that have these counts below them."""
        if self.equal_error:
            return -np.abs(n_first - first - second).astype(float)
        return first - self.kappa * second

    def best_gap(self, cells: Cells) -> tuple[float, float]:
        """The median of the maximising gaps. With no gap at all, the one value, twice."""
        if len(cells.lowest) == 1:
            value = float(cells.lowest[0] + cells.highest[0]) / 2
            return value, value
        score = self.score(cells.first.cumsum()[:-1], cells.second.cumsum()[:-1], cells.first.sum())
        # Rounding in kappa * count must not break a tie between gaps.
        best = np.flatnonzero(score >= score.max() - 1e-13 * (1 + np.abs(score).max()))
        gap = best[(len(best) - 1) // 2]
        return float(cells.highest[gap]), float(cells.lowest[gap + 1])


def _distinct_blocks(first: np.ndarray, second: np.ndarray) -> Iterator[np.ndarray]:
    """The pooled values in order, in blocks that each repeat the last value of the one before."""
    edges = np.unique(np.r_[first[_BLOCK::_BLOCK], second[_BLOCK::_BLOCK]])
    parts = (np.split(sample, np.searchsorted(sample, edges)) for sample in (first, second))
    values = np.empty(0)
    for from_first, from_second in zip(*parts, strict=True):
        values = np.unique(np.concatenate([values[-1:], from_first, from_second]))
        if len(values):
            yield values


def cells_of(samples: Sequence[np.ndarray], tolerance: float, aim: Aim) -> Cells:
    """Cells from two sorted samples. Large ones keep each good gap, and an even share of others."""
    first, second = samples
    stride = 1 + (len(first) + len(second)) // _BLOCK
    kept = []
    for values in _distinct_blocks(first, second):
        at = np.flatnonzero(steps(values, tolerance))
        below = [np.searchsorted(sample, values[at], "right") for sample in (first, second)]
        score = aim.score(below[0], below[1], len(first))
        keep = score >= score.max(initial=-np.inf) - 50 * max(1, aim.kappa)
        keep[:: stride if len(at) > _CELLS else 1] = True
        kept.append((values[at[keep]], values[at[keep] + 1], below[0][keep], below[1][keep]))
    lower, upper, in_first, in_second = (np.concatenate(part) for part in zip(*kept, strict=True))
    return Cells(
        np.r_[np.r_[first[:1], second[:1]].min(), upper],
        np.r_[lower, np.r_[first[-1:], second[-1:]].max()],
        np.diff(np.r_[0, in_first, len(first)]),
        np.diff(np.r_[0, in_second, len(second)]),
    )


def _contenders(cells: Cells, aim: Aim) -> Cells:
    """Keep only gaps that a resample could make the best: those within five of its deviations."""
    first, second, n_first = (
        cells.first.cumsum()[:-1],
        cells.second.cumsum()[:-1],
        cells.first.sum(),
    )
    score = aim.score(first, second, n_first)
    best = np.argmax(score)
    if aim.equal_error:
        variance = 4 * (n_first - first[best] + second[best])
    else:
        variance = np.abs(first - first[best]) + aim.kappa**2 * np.abs(second - second[best])
    near = score[best] - score <= 5 * np.sqrt(variance + 1)
    # Their neighbours stay too, or a cell beside a contender would merge into the whole tail.
    gaps = np.flatnonzero(np.convolve(near, [1, 1, 1])[1:-1])
    return cells.merged(np.union1d(gaps[:: 1 + len(gaps) // _CELLS], [best, gaps[-1]]))


def resampled_criteria(cells: Cells, aim: Aim) -> np.ndarray:
    """The criteria of bootstrap resamples. Drawing counts per cell spares every re-sort."""
    if len(cells.lowest) == 1:
        return np.full(_RESAMPLES, aim.best_gap(cells)[0])
    cells = _contenders(cells, aim)
    rng = np.random.default_rng(0)  # The same result always prints the same error.
    firsts, seconds = (
        rng.multinomial(counts.sum(), counts / counts.sum(), _RESAMPLES)
        for counts in (cells.first, cells.second)
    )
    criteria = []
    for first, second in zip(firsts, seconds, strict=True):
        drawn = first + second > 0
        resample = Cells(cells.lowest[drawn], cells.highest[drawn], first[drawn], second[drawn])
        criteria.append(sum(aim.best_gap(resample)) / 2)
    return np.array(criteria)


def criterion(differences: Differences, kappa: float, equal_error: bool) -> Criterion:
    """See `Result.criterion`."""
    if not (isinstance(kappa, Real) and 0 < kappa < math.inf):
        raise ValueError(f"kappa must be a positive, finite number, such as 1; got {kappa!r}.")
    if equal_error and kappa != 1:
        raise ValueError("kappa has no meaning with equal_error=True. Give only one of the two.")
    record, m = differences.record, differences.m
    samples = dict(zip(record.names, differences.samples, strict=True))
    for name, sample in samples.items():
        if not len(sample):
            check_rate(record, "criterion", name, 1, 0)
    aim = Aim(float(kappa), equal_error)
    cells = cells_of(capped(differences.samples), record.tie_tolerance, aim)
    gap = aim.best_gap(cells)
    value = sum(gap) / 2
    for name, sample in samples.items():
        rate = proportion(int(np.searchsorted(sample, value)), m)
        check_rate(record, "criterion", name, (m - len(sample)) / m, rate.se)
    variance = float(resampled_criteria(cells, aim).var(ddof=1)) if m > 1 else math.nan
    beside = (cells.highest == gap[0]) | (cells.lowest == gap[1])
    if (cells.first + cells.second)[beside].max(initial=0) == 1:
        # No resample can land inside the gap, but new replicates of a continuous delta would.
        # Where the samples hardly overlap, this is much of the uncertainty.
        variance += (gap[1] - gap[0]) ** 2 / 12
    return Criterion(value, math.sqrt(variance), gap)
