"""Tail probabilities from replicates: their errors, and how they are printed."""

import math
from statistics import NormalDist

from pbcm_jax.analysis.estimate import proportion
from pbcm_jax.analysis.records.record import Record


def tail_error(record: Record, p: float, m: int) -> float:
    """The Monte Carlo error of a tail that was counted among m replicates of this record."""
    se = proportion(p * m, m).se
    if not (record.settings.get("corrected") and 0 < p < 1):
        return se
    # The correction is a difference of two means, from the same replicates, of near-normal sums.
    used = m * (record.settings.get("same_faces") or 1)
    return math.hypot(se, 2 * NormalDist().pdf(NormalDist().inv_cdf(p)) / math.sqrt(used))


def probability(p: float, se: float) -> str:
    """A tail probability with its error, in one form however small, so that they read in order."""
    if math.isnan(p):
        return "-"
    if se == 0:
        return f"{p:g}"
    decimals = max(3, -math.floor(math.log10(se)))
    return f"{p:.{decimals}f} ± {se:.{decimals}f}"
