"""Failed fits: where they are, why they failed, and when they leave too little to report."""

import numpy as np

from pbcm_jax.analysis.records.record import Record
from pbcm_jax.outcome import Flag, Status, describe


class TooManyFailures(ValueError):
    """Failed fits could change the figure that was asked for, so it is refused."""


def failed_fits(record: Record, rows: slice = slice(None)) -> np.ndarray:
    """Which fits cannot be used, as (K, replicates, K)."""
    status = record.status[:, rows]
    unfinished = (status != Status.CONVERGED) | ~np.isfinite(record.gof[:, rows])
    return unfinished & (status != Status.IMPOSSIBLE)


def blurred_fits(record: Record, rows: slice) -> np.ndarray:
    """Which fits failed only for want of digits."""
    own = (record.flags[:, rows] & Flag.SOURCE_FAILED) == 0
    return own & np.isin(record.status[:, rows], [Status.PRECISION, Status.ROUNDING])


def causes(record: Record) -> dict[str, dict[str, int]]:
    """The number of failed fits by fitted model and cause. Models without any are left out."""
    failed = failed_fits(record)
    found: dict[str, dict[str, int]] = {}
    for f, name in enumerate(record.names):
        where = failed[..., f]
        codes = record.status[..., f][where]
        codes[codes == Status.CONVERGED] = Status.NOT_REPORTED
        inherited = (record.flags[..., f][where] & Flag.SOURCE_FAILED) > 0
        for mask, prefix in (
            (~inherited, ""),
            (inherited, "no data set, as its source ended "),
        ):
            for code, count in zip(*np.unique(codes[mask], return_counts=True), strict=True):
                found.setdefault(name, {})[prefix + describe(code)] = int(count)
    return found


def refusal(record: Record, problem: str) -> TooManyFailures:
    """The error for a refused figure, with the commonest cause for each model."""
    if record.settings.get("corrected"):
        return TooManyFailures(f"{problem} A sum fails with any of its fits: see the fit audit.")
    reasons = [
        f"{sum(counts.values()):,} of the fits of {name} failed, most often: "
        f"{max(counts, key=counts.__getitem__)}."
        for name, counts in causes(record).items()
    ]
    return TooManyFailures(" ".join([problem, *reasons]))


def check_rate(record: Record, figure: str, generator: str, failed: float, se: float) -> None:
    """Refuse a rate whose worst-case bounds, `failed` apart, span more than max(2 se, 0.01)."""
    if failed >= 1 or failed > max(2 * se, 0.01):
        raise refusal(
            record,
            f"No {figure}: a fit failed in {failed:.1%} of the data sets from {generator}, "
            "and those could have gone either way.",
        )
