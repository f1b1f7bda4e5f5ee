"""The two difference distributions of a pair of models."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pbcm_jax.analysis.failures import failed_fits
from pbcm_jax.analysis.records.record import Record


def delta_of(record: Record, rows: slice = slice(None)) -> np.ndarray:
    """GOF of the first model minus GOF of the second, as (2, replicates); NaN if either failed."""
    gof, failed = record.gof[:, rows], failed_fits(record, rows)
    with np.errstate(invalid="ignore"):
        delta = np.subtract(gof[..., 0], gof[..., 1], dtype=np.float64)
    delta[failed[..., 0] | failed[..., 1]] = np.nan
    return delta


def settle_ties(delta: np.ndarray, tolerance: float) -> np.ndarray:
    """Set the differences between tied fits to exactly 0, in place."""
    delta[(delta >= -tolerance) & (delta <= tolerance)] = 0
    return delta


def finite(sample: np.ndarray) -> np.ndarray:
    """A sorted sample without the infinite deltas of data that one model finds impossible."""
    return sample[sample.searchsorted(-np.inf, "right") : sample.searchsorted(np.inf)]


def capped(samples: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """Deltas with the infinite ones just clear of all others, for rules that go by their order."""
    if not any(np.isinf(sample).any() for sample in samples):
        return samples
    values = np.concatenate([[0], *(sample[np.isfinite(sample)] for sample in samples)])
    room = np.ptp(values) or 1
    return [np.clip(sample, values.min() - room, values.max() + room) for sample in samples]


def sorted_valid(values: np.ndarray) -> np.ndarray:
    """Sort in place, and return the part without NaN."""
    values.sort()
    return values[: np.searchsorted(values, np.nan)]


def steps(values: np.ndarray, tolerance: float) -> np.ndarray:
    """For sorted values, whether each is distinct from the one before it.

    In a large continuous sample all neighbours are within the tolerance, and chaining them would
    make one value of it. So a chain is cut wherever it outgrows the spread of a single tie.
    """
    apart = np.diff(values) > tolerance
    if tolerance == 0 or apart.all():
        return apart
    starts = np.flatnonzero(np.r_[True, apart])
    origin = np.repeat(values[starts], np.diff(np.r_[starts, len(values)]))
    return apart | (np.diff((values - origin) // (2 * tolerance)) > 0)


def spread(values: np.ndarray) -> float:
    """A standard deviation that long tails do not inflate."""
    if len(values) < 2:
        return 0.0
    values = values[:: max(1, len(values) // 100_000)]
    lower, upper = np.percentile(values, [25, 75])
    sd = float(np.std(values))
    return min(sd, float(upper - lower) / 1.349) or sd


@dataclass(frozen=True, eq=False)
class Differences:
    """Each generator's deltas: sorted, with ties at 0, and without the failed replicates."""

    record: Record
    samples: tuple[np.ndarray, np.ndarray]

    @classmethod
    def of(cls, record: Record) -> "Differences":
        first, second = settle_ties(delta_of(record), record.tie_tolerance)
        return cls(record, (sorted_valid(first), sorted_valid(second)))

    def drawable(self) -> tuple["Differences", list[tuple[int, int]]]:
        """The finite deltas, and for each generator how many failed and how many are infinite."""
        first, second = map(finite, self.samples)
        pairs = zip(self.samples, (first, second), strict=True)
        left_out = [(self.m - len(whole), len(whole) - len(part)) for whole, part in pairs]
        return Differences(self.record, (first, second)), left_out

    @property
    def m(self) -> int:
        return len(self.record.replicates)

    @property
    def observed(self) -> float | None:
        """The delta of the real data. NaN if both models find them impossible."""
        if self.record.observation is None:
            return None
        first, second = (float(self.record.observation.fits[n].gof) for n in self.record.names)
        return 0.0 if abs(first - second) <= self.record.tie_tolerance else first - second
