"""Which models contain which, as far as their fits to single data sets show."""

from collections.abc import Sequence

import numpy as np

from pbcm_jax.analysis.failures import failed_fits
from pbcm_jax.analysis.records.record import Record

_NEARLY_ALL = 0.99  # Leaves room for a rare local optimum.


def contained(records: Sequence[Record]) -> dict[str, list[str]]:
    """By model, the rivals that it matches on the real data and on their own, person by person.

    Sums would not do. A model with one more parameter can win every sum, and lose for many people.
    """
    names = records[0].names
    if len(records) == 1 and "contains" in records[0].settings:
        return {name: records[0].settings["contains"][name] for name in names}
    shares = np.mean([_no_worse(record) for record in records], axis=0)
    holds = np.all(shares >= _NEARLY_ALL, axis=0)
    return {
        name: [rival for g, rival in enumerate(names) if g != f and holds[g, f]]
        for f, name in enumerate(names)
    }


def _no_worse(record: Record) -> np.ndarray:
    """(real or simulated, g, f): how often model f fits no worse than g, which simulated those."""
    names, seen, failed = record.names, record.observation, failed_fits(record)
    shares = np.zeros((2, len(names), len(names)))
    if "contains" in record.settings:  # It is itself a sum.
        return shares + [[g in record.settings["contains"][f] for f in names] for g in names]
    if seen is None or record.settings.get("kind") != "informed":
        return shares
    real = np.array([float(seen.fits[name].gof) for name in names])
    for g, gof in enumerate(record.gof):
        sound = ~(failed[g] | failed[g, :, g, None])
        worse = sound & (gof > gof[:, g, None] + record.tie_tolerance)
        shares[0, g] = real <= real[g] + record.tie_tolerance
        shares[1, g] = 1 - worse.sum(axis=0) / np.maximum(sound.sum(axis=0), 1)
    return shares
