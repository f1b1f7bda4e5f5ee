"""Decision rules: which model each replicate is given to, and the confusion matrix that results."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat

import numpy as np

from pbcm_jax.analysis.checks import require_nats, require_pair
from pbcm_jax.analysis.decisions.confusion import Confusion
from pbcm_jax.analysis.decisions.criterion import Aim, cells_of, resampled_criteria
from pbcm_jax.analysis.decisions.differences import (
    Differences,
    capped,
    delta_of,
    settle_ties,
    sorted_valid,
)
from pbcm_jax.analysis.decisions.neighbours import Neighbours
from pbcm_jax.analysis.estimate import least_error
from pbcm_jax.analysis.failures import blurred_fits, check_rate, failed_fits, require_comparable
from pbcm_jax.analysis.penalties import reversals
from pbcm_jax.analysis.records.record import Record

Rule = str | Sequence[SupportsFloat] | Mapping[str, SupportsFloat] | np.ndarray
# Each model's share of the win in some replicates, as (generating, chosen, replicate).
Judge = Callable[[slice], np.ndarray]

_WORDS = {
    "nominal": "the best fit wins",
    "aic": "the lowest AIC wins",
    "bic": "the lowest BIC wins",
    "optimal": "the optimal criterion, cross-validated",
    "knn": "nearest neighbours, cross-validated",
}
KNN_REPLICATES = 20_000  # Beyond this the rule hardly improves, and the search dominates the time.


def confusion(record: Record, rule: Rule, differences: Callable[[], Differences]) -> Confusion:
    """See `Result.confusion`."""
    name, m = rule if isinstance(rule, str) else "", len(record.replicates)
    require_comparable(record, "recovery rates")
    if name in ("optimal", "knn"):
        _check_learnable(record, name)
    if name == "optimal":
        values, covariance, failed = _moments(record, _by_criterion(record), m)
        covariance += _criterion_covariance(differences())
    elif name == "knn":
        m = min(m, KNN_REPLICATES)
        values, covariance, failed = _by_neighbours(record, m)
    else:
        penalties, errors = penalties_of(record, rule)
        values, covariance, failed = _moments(record, by_penalty(record, penalties), m, True)
        for shift in np.diag(errors)[errors > 0]:  # A penalty's own error moves the rates too.
            up, down = (
                _moments(record, by_penalty(record, penalties + s), m)[0] for s in (shift, -shift)
            )
            covariance += np.outer(up - down, up - down) / 4
    se = np.sqrt(np.maximum(covariance.diagonal(), least_error(m) ** 2)).reshape(values.shape)
    for generator, share, row in zip(record.names, failed, se, strict=True):
        check_rate(record, "recovery rates", generator, share, row.min())
    words = _WORDS.get(name, "the best penalised fit wins")
    return Confusion(record.names, words, values, se, m, failed, covariance)


def penalties_of(record: Record, rule: Rule) -> tuple[np.ndarray, np.ndarray]:
    """What a fixed rule adds to each model's GOF, and the errors of those penalties."""
    k = len(record.names)
    if not isinstance(rule, str):
        return given_penalties(record, rule)
    if rule == "nominal":
        return np.zeros(k), np.zeros(k)
    if rule not in ("aic", "bic"):
        raise ValueError(f"rule: {rule!r} will not do. Use one of {list(_WORDS)} or {k} penalties.")
    require_nats(record, f"rule={rule!r}")
    if record.n_params is None:
        raise ValueError(f"rule={rule!r} needs parameter counts. Pass n_params= to from_gof().")
    if rule == "aic":
        return np.array(record.n_params, float), np.zeros(k)
    if (penalties := bic_of(record)) is None:
        why = record.settings.get("no_trials") or (
            "This result lacks the number of trials N. Pass n_trials= to from_gof() or to an "
            "ExternalModel, or give the penalties (k/2) ln N yourself."
        )
        raise ValueError(f"No BIC. {why}")
    return penalties, np.zeros(k)


def bic_of(record: Record) -> np.ndarray | None:
    """Each model's (k/2) ln N, where those are known."""
    if record.bic_penalties is not None:
        return np.array(record.bic_penalties)
    if record.n_params is None or not record.n_trials:
        return None
    return np.array(record.n_params) * math.log(record.n_trials) / 2


def given_penalties(record: Record, given: Any) -> tuple[np.ndarray, np.ndarray]:
    names = list(record.names)
    if hasattr(given, "keys"):
        missing = [name for name in names if name not in given]
        if missing:
            raise ValueError(f"rule: no penalty for {missing}. Give one for each of {names}.")
        given = [given[name] for name in names]
    advice = f"rule must name a rule, or be one finite penalty for each of {names}; got {given!r}."
    try:
        values = np.array([float(penalty) for penalty in given])
    except (TypeError, ValueError) as error:
        raise ValueError(advice) from error
    if len(values) != len(names) or not np.isfinite(values).all():
        raise ValueError(advice)
    require_nats(record, "A penalty")
    for name, penalty in zip(names, given, strict=True):
        if caveat := getattr(penalty, "caveat", ""):
            warnings.warn(f"The penalty of {name} may mislead: {caveat}", stacklevel=5)
    for reversal in reversals(dict(zip(names, given, strict=True))):
        warnings.warn(f"{reversal} Use complexity(..., method='nml').", stacklevel=5)
    return values, np.nan_to_num([float(getattr(penalty, "se", 0)) for penalty in given])


def _share_wins(scores: np.ndarray, tolerance: float) -> np.ndarray:
    """Split each win among the lowest of (generating, chosen, replicate) scores."""
    with np.errstate(invalid="ignore"):
        wins = scores - scores.min(axis=1, keepdims=True) <= tolerance
    return wins / np.maximum(wins.sum(axis=1, keepdims=True), 1)


def by_penalty(record: Record, penalties: np.ndarray) -> Judge:
    def judge(rows: slice) -> np.ndarray:
        gof = np.ascontiguousarray(record.gof[:, rows].transpose(0, 2, 1), float)
        return _share_wins(gof + (penalties - penalties.min())[:, None], record.tie_tolerance)

    return judge


def _moments(
    record: Record, judge: Judge, m: int, lowest_wins: bool = False
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rates over the first m replicates, their covariance, and each row's failed share.

    The rows of one replicate can share a resample of the data, so they are not independent.
    """
    k = len(record.names)
    total, products, failed = np.zeros(k * k), np.zeros((k * k, k * k)), np.zeros(k)
    size = max(1, 2**18 // k**2)
    for start in range(0, m, size):
        rows = slice(start, min(start + size, m))
        wins, open_fits = judge(rows), failed_fits(record, rows)
        if lowest_wins and open_fits.any():
            # More digits could only lower such a fit, so if it has won already, it has won.
            open_fits &= ~(blurred_fits(record, rows) & (wins.transpose(0, 2, 1) == 1))
        lost = np.logical_or.reduce(list(np.moveaxis(open_fits, 2, 0)))
        wins = (wins * ~lost[:, None]).reshape(k * k, -1)
        total += wins.sum(axis=1)
        products += wins @ wins.T
        failed += lost.sum(axis=1)
    mean = total / m
    return mean.reshape(k, k), (products / m - np.outer(mean, mean)) / m, failed / m


def _check_learnable(record: Record, rule: str) -> None:
    if rule == "optimal" or len(record.names) < 2:
        require_pair(record.names, f"rule={rule!r}")
    m = len(record.replicates)
    if m < 2:
        raise ValueError(f"The {rule} rule is scored on replicates it did not learn from: raise m.")
    for name, failed in zip(record.names, failed_fits(record), strict=True):
        if np.logical_or.reduce(list(failed.T)).sum() > m - 2:
            check_rate(record, "recovery rates", name, 1, 0)


def _by_criterion(record: Record) -> Judge:
    """Judge each replicate by the criterion that was learnt from the other folds."""
    m, tolerance = len(record.replicates), record.tie_tolerance
    folds = min(m, 10) if m <= 200_000 else 2
    (delta,) = capped([settle_ties(delta_of(record), tolerance)])
    criteria, margins = np.zeros((2, folds))
    for fold in range(folds):
        learn = np.ones(m, bool)
        learn[fold::folds] = False
        first, second = (sorted_valid(row[learn]) for row in delta)
        if len(first) + len(second):
            lower, upper = Aim().best_gap(cells_of([first, second], tolerance, Aim()))
            criteria[fold], margins[fold] = (lower + upper) / 2, tolerance * (lower == upper)

    def judge(rows: slice) -> np.ndarray:
        fold = np.arange(rows.start, rows.stop) % folds
        excess = delta[:, rows] - criteria[fold]
        first = np.where(np.abs(excess) <= margins[fold], 0.5, excess < 0)
        return np.stack([first, 1 - first], axis=1)

    return judge


def _criterion_covariance(differences: Differences) -> np.ndarray:
    """What the criterion's own error adds. It trades one model's recovery for the other's."""
    cells = cells_of(capped(differences.samples), differences.record.tie_tolerance, Aim())
    criteria = resampled_criteria(cells, Aim())
    first, second = (np.searchsorted(s, criteria) / differences.m for s in differences.samples)
    return np.cov([first, -first, second, -second])


def _by_neighbours(record: Record, m: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    gof, usable = record.gof[:, :m], ~failed_fits(record, slice(m)).any(axis=2)
    impossible, (gof,) = gof == np.inf, capped([gof])
    fold_of = np.arange(m) % min(m, 10)
    votes = np.zeros(gof.shape)
    for fold in np.unique(fold_of):
        learn, score = usable & (fold_of != fold), usable & (fold_of == fold)
        if learn.any():
            samples = [fits[rows] for fits, rows in zip(gof, learn, strict=True)]
            votes[score] = Neighbours(samples, record.tie_tolerance).votes(gof[score])
    wins = _share_wins(np.where(impossible, np.inf, -votes).transpose(0, 2, 1), 1e-12)
    values, covariance, failed = _moments(record, lambda rows: wins[..., rows], m)
    # Each replicate acts twice, once scored and once as a neighbour, which doubles the variance.
    return values, 2 * covariance, failed
