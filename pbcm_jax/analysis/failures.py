"""Failed fits: where they are, why they failed, and when they leave too little to report."""

import itertools

import numpy as np

from pbcm_jax.analysis.records.record import Record
from pbcm_jax.outcome import Flag, Status, describe

_FAR_BETTER = 3  # In nats, besides those for each parameter.
_BEYOND_CHANCE, _LEAST_CASES = 0.05, 4  # A share of data sets, and a number of them.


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


def refusal(record: Record, problem: str, *details: str) -> TooManyFailures:
    """The error for a refused figure, with the commonest cause for each model."""
    if record.settings.get("corrected"):
        return TooManyFailures(f"{problem} A sum fails with any of its fits: see the fit audit.")
    reasons = [
        f"{sum(counts.values()):,} of the fits of {name} failed, most often: "
        f"{max(counts, key=counts.__getitem__)}."
        for name, counts in causes(record).items()
    ]
    return TooManyFailures(" ".join([problem, *reasons, *details]))


def rules_out_figures(first: Record, m: int, *, so_far: bool = False) -> bool:
    """Whether the failures in a run's first replicates leave no pair of models any figure.

    That is whatever the rest of its m bring or, with `so_far`, if they fail as often.
    """
    failed, count = failed_fits(first) & ~blurred_fits(first, slice(None)), len(first.replicates)
    most = max(m**-0.5, 0.01) * (count if so_far else m)  # As `check_rate` allows at any rate.
    k = len(first.names)
    for pair in map(list, itertools.combinations(range(k), min(k, 2))):
        lost = failed[pair][..., pair].any(axis=2).sum(axis=1)
        # A verdict needs only enough sound replicates to keep a p above alpha.
        if lost.min() <= most or first.observation and lost.max() <= 0.95 * count:
            return False
    return True


def unnormalised(record: Record, *, surely: bool = False) -> list[tuple[str, str]]:
    """Pairs of a model and a rival, one of them external, whose GOFs seem to differ in scale.

    On a model's own data, a rival with k parameters gains about k / 2 nats at most, and each
    further nat is e times as rare.
    """
    external, pairs = record.settings.get("external", {}), []
    if not (external and record.settings["gof"] == "nll" and record.n_params):
        return []
    sound = ~failed_fits(record)
    for (g, name), (f, rival) in itertools.permutations(enumerate(record.names), 2):
        own, other = record.gof[g, sound[g, :, g] & sound[g, :, f]][:, [g, f]].T
        far, beyond = (np.sum(own > other + _FAR_BETTER + i * record.n_params[f]) for i in (1, 2))
        sure = beyond > max(_BEYOND_CHANCE * len(own), _LEAST_CASES)
        if {name, rival} & external.keys() and (sure or not surely and far > max(len(own) / 2, 2)):
            pairs.append((name, rival))
    return pairs


def unlike_likelihoods(name: str, rival: str) -> str:
    return (
        f"{rival} fits data of {name} far better than {name} does, which rival likelihoods cannot. "
        "Check that each GOF is a negative log-likelihood and no deviance, with all its constants, "
        "such as binomial coefficients, and that it describes what the model simulates."
    )


def require_comparable(record: Record, figure: str) -> None:
    """Refuse a figure that sets one kind of GOF against another."""
    for pair in unnormalised(record, surely=True):
        raise TooManyFailures(f"No {figure}: {unlike_likelihoods(*pair)}")


def check_rate(record: Record, figure: str, generator: str, failed: float, se: float) -> None:
    """Refuse a rate whose worst-case bounds, `failed` apart, span more than max(2 se, 0.01)."""
    if failed >= 1 or failed > max(2 * se, 0.01):
        raise refusal(
            record,
            f"No {figure}: a fit failed in {failed:.1%} of the data sets from {generator}, "
            "and those could have gone either way.",
        )
