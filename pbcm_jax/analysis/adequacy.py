"""Whether a model fits at all: its deviance on the real data, among those on its own."""

import math
from typing import NamedTuple

import numpy as np

from pbcm_jax.analysis.checks import observed_gof
from pbcm_jax.analysis.decisions.tails import tail_error
from pbcm_jax.analysis.failures import failed_fits
from pbcm_jax.analysis.records.record import Record


class Adequacy(NamedTuple):
    p: float
    se: float
    reason: str = ""  # Why there is no p.


def adequacy(record: Record) -> dict[str, Adequacy]:
    """By model: (c + 1) / (m + 1), where c of its own data sets fit as badly, or failed."""
    tails, failed = {}, failed_fits(record)
    for i, (name, gof) in enumerate(
        zip(record.names, observed_gof(record, "Adequacy"), strict=True)
    ):
        if gof == np.inf:
            tails[name] = Adequacy(0.0, 0.0)
        elif isinstance(found := _deviances(record, i, failed[i, :, i]), str):
            tails[name] = Adequacy(math.nan, math.nan, found)
        else:
            real, simulated = found
            as_bad = ~(simulated < real - 2 * record.tie_tolerance)
            p = (int(as_bad.sum()) + 1) / (len(as_bad) + 1)
            tails[name] = Adequacy(p, tail_error(record, p, len(as_bad)))
    return tails


def _deviances(record: Record, i: int, failed: np.ndarray) -> tuple[float, np.ndarray] | str:
    """That of the real data and those of the model's own, or why they would show nothing."""
    name, seen, settings = record.names[i], record.observation, record.settings
    assert seen is not None
    if settings.get("kind") == "external":
        if settings.get("gof") == "nll":
            return "a likelihood alone does not say how well any model could have fitted"
        return float(seen.fits[name].gof), np.where(failed, np.nan, record.gof[i, :, i])
    if name not in seen.deviance:
        return settings.get("no_deviance", {}).get(name, "this result holds no deviances")
    real = float(seen.deviance[name])
    if seen.df.get(name, 1) <= 0 and real <= 2 * record.tie_tolerance:
        return "there are as many parameters as free cells"
    if name in seen.simulated_deviance:
        return real, seen.simulated_deviance[name]
    if record.deviance is None:
        return "this result holds no deviances of simulated data"
    return real, np.where(failed, np.nan, record.deviance[i])


def missing_in_words(tails: dict[str, Adequacy]) -> list[str]:
    """Which models have no adequacy, why, and what to do."""
    by_reason: dict[str, list[str]] = {}
    for name, tail in tails.items():
        if tail.reason:
            by_reason.setdefault(tail.reason, []).append(name)
    lines = [f"No adequacy for {' or '.join(names)}: {why}." for why, names in by_reason.items()]
    if lines:
        lines.append("To look for misfit, use predictive_check() on an informed run.")
    return [" ".join(lines)] * bool(lines)
