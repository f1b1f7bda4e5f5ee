"""Fits summed over participants, and the correction that a verdict on such sums needs.

Replicates come from each person's estimates and not from the truth, so the mean of each person's
statistic is slightly off. Over P people that bias grows as P, and the spread only as its root.
Data simulated from the refits stand to those from the estimates as those stand to the truth, so the
difference between the two rounds' means estimates the bias. Near a bound it does not, and
`faces` deals with that first.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pbcm_jax.analysis.approximation import pooled
from pbcm_jax.analysis.audit import tally
from pbcm_jax.analysis.checks import observed_gof
from pbcm_jax.analysis.decisions.nesting import contained
from pbcm_jax.analysis.decisions.rules import bic_of
from pbcm_jax.analysis.faces import on_the_same_face
from pbcm_jax.analysis.failures import failed_fits
from pbcm_jax.analysis.records.record import Observation, Record, merged_errors
from pbcm_jax.analysis.records.shards import select
from pbcm_jax.outcome import Fit, Flag, Status

# The estimate of the bias is itself off, by up to a third in small designs, and that too grows as
# P. So the distribution is widened by a normal error of this share of the shift.
_DOUBT = 0.5


def summed(records: list[Record]) -> Record:
    """See `GroupResult.total`."""
    common = functools.reduce(np.intersect1d, (record.replicates for record in records))
    if not len(common):
        raise ValueError("total adds fits replicate by replicate. Run everyone with the same m.")
    records = [
        each
        if len(each.replicates) == len(common)
        else select(each, np.isin(each.replicates, common))
        for each in records
    ]
    first = records[0]
    names = first.names
    status, flags = np.zeros((2, *first.gof.shape), np.uint8)
    for record in records:
        # A sum takes the status of its first failed fit, and with it the flag that explains it.
        fresh = failed_fits(record) & (status == Status.CONVERGED)
        status[fresh] = record.status[fresh]
        flags |= np.where(fresh, record.flags, record.flags & ~np.uint8(Flag.SOURCE_FAILED))
    arrays = {
        field: _add([getattr(record, field) for record in records]) for field in ("gof", "deviance")
    }
    *rounds, sparsity = zip(*map(_on_real_faces, records), strict=True)
    arrays["double_gof"], arrays["double_deviance"] = map(_add, rounds)
    status[(status == Status.CONVERGED) & (arrays["gof"] == np.inf)] = Status.IMPOSSIBLE
    settings = {
        key: value
        for key, value in first.settings.items()
        if key != "identity" and all(record.settings.get(key) == value for record in records)
    }
    counts = _add([tally(record) for record in records]).astype(int).tolist()
    settings["participants"] = sum(record.settings.get("participants", 1) for record in records)
    settings["pooled_counts"] = {
        g: dict(zip(names, row, strict=True)) for g, row in zip(names, counts, strict=True)
    }
    settings["no_deviance"] = {
        name: why for r in records for name, why in r.settings.get("no_deviance", {}).items()
    }
    settings["contains"] = contained(records)
    settings["same_faces"] = None if None in sparsity else float(1 / np.mean(sparsity))
    settings |= {"errors": merged_errors(records), "approximation": pooled(records)}
    n_params = _add([record.n_params for record in records])
    n_trials = _add([record.n_trials for record in records])
    bic_penalties = _add([bic_of(record) for record in records])
    return Record(
        names=names,
        replicates=first.replicates,
        status=status,
        flags=flags,
        **arrays,
        tie_tolerance=sum(record.tie_tolerance for record in records),
        settings=settings,
        n_params=None if n_params is None else tuple(map(int, n_params)),
        n_trials=None if n_trials is None else float(n_trials),
        observation=_summed_observation(records),
        bic_penalties=None if bic_penalties is None else tuple(bic_penalties.tolist()),
    )


def _on_real_faces(record: Record) -> tuple[np.ndarray | None, np.ndarray | None, float | None]:
    """One participant's `double_gof` and `double_deviance`, and how often a replicate is reused."""
    gof, deviance, changes = record.double_gof, record.double_deviance, record.double_faces
    if gof is None or deviance is None or changes is None:
        share = record.settings.get("same_faces")  # It may itself be a sum.
        return gof, deviance, share and 1 / share
    gof, deviance, shares = gof.copy(), deviance.copy(), []
    for g in range(len(gof)):
        # The rivals' fits go in as differences, which impossible data do not drown in noise.
        own = gof[g, :, :, g, None].copy()
        known = np.nan_to_num(deviance[g, :, :, None])  # A model may have none.
        rounds, share = on_the_same_face(np.dstack([own, known, gof[g] - own]), changes[g])
        gof[g] = rounds[..., :1] + rounds[..., 2:]
        deviance[g] = np.where(np.isnan(deviance[g]), np.nan, rounds[..., 1])
        shares.append(share)
    return gof, deviance, 1 / min(shares)


def _add(values: Sequence[Any]) -> Any:
    if any(value is None for value in values):
        return None
    with np.errstate(invalid="ignore"):
        return sum(np.asarray(value, float) for value in values)


def _summed_observation(records: list[Record]) -> Observation | None:
    seen = [record.observation for record in records if record.observation is not None]
    if len(seen) < len(records):
        return None
    names, totals = records[0].names, _add([observed_gof(record, "total") for record in records])
    fits = (
        Fit({}, x, Status(Status.IMPOSSIBLE if x == np.inf else Status.CONVERGED)) for x in totals
    )

    def by_model(field: str) -> dict[str, Any]:
        sums = {name: _add([getattr(each, field).get(name) for each in seen]) for name in names}
        return {name: value for name, value in sums.items() if value is not None}

    return Observation(
        dict(zip(names, fits, strict=True)),
        deviance=by_model("deviance"),
        df={name: int(df) for name, df in by_model("df").items()},
        simulated_deviance=by_model("simulated_deviance") if len(seen) == 1 else {},
    )


def is_biased(record: Record) -> bool:
    """Whether these are sums of replicates that came, or may have come, from estimates."""
    return (
        record.settings.get("participants", 1) > 1
        and record.settings.get("kind") != "uninformed"
        and (record.n_params is None or any(record.n_params))
    )


def corrected(record: Record) -> Record:
    """The replicates among which real data are ranked, in place of those of a biased sum."""
    if record.double_gof is None or record.double_deviance is None:
        raise ValueError(
            "These summed fits cannot be tested. The bias of simulating from each participant's "
            "estimates adds up until it rejects true models, and this result lacks the second "
            "round of simulations that corrects it. Run everyone with informed_group()."
        )
    seen, tolerance = record.observation, record.tie_tolerance
    assert seen is not None
    gof, deviance = np.empty_like(record.gof), np.empty(record.gof.shape[:2])
    real, inside = observed_gof(record, "A total"), contained([record])
    for g, name in enumerate(record.names):
        own = record.double_gof[g, :, :, g]
        gof[g] = _shifted(own)[:, None]
        for f in set(range(len(real))) - {g}:
            gaps = record.double_gof[g, :, :, f] - own
            moved = _shifted(gaps, [0, float(real[f]) - float(real[g])], tolerance)
            # A model cannot fit better than one that contains it.
            lower = 0 if record.names[f] in inside[name] else -np.inf
            gof[g, :, f] += np.clip(moved, lower, 0 if name in inside[record.names[f]] else np.inf)
        kept = [0, seen.deviance.get(name, 0)]
        deviance[g] = _shifted(record.double_deviance[g], kept, 2 * tolerance)
    status = np.select(  # The rounds keep no statuses, so any that is a failure will do.
        [np.isnan(gof), gof == np.inf], [Status.STALLED, Status.IMPOSSIBLE], Status.CONVERGED
    )
    return replace(
        record,
        gof=gof,
        status=status.astype(np.uint8),
        flags=np.zeros_like(record.flags),
        deviance=deviance,
        settings=record.settings | {"corrected": True, "contains": inside},
    )


def _shifted(rounds: np.ndarray, kept: Sequence[float] = (), tolerance: float = 0) -> np.ndarray:
    """The first of (m, 2), moved by how far its mean is from the second's.

    Values among the `kept` stay. They are point masses, such as tied fits or the real data's own
    value, and the slightest shift would carry a whole one out of the tail.
    """
    first, second = rounds.T
    sound = np.isfinite(rounds).all(axis=1)
    shift = np.sum(first[sound] - second[sound]) / max(sound.sum(), 1)
    doubt = np.random.default_rng(0).normal(0, _DOUBT, len(first))
    stays = np.isclose(first[:, None], kept, 0, tolerance).any(axis=1)
    moved = np.where(stays, first, first + shift * (1 + doubt - doubt.mean()))
    return np.where(np.isnan(second), np.nan, moved)
