"""Which fits are checked by a wider search, and when its findings call for more effort."""

import numpy as np

from pbcm_jax.outcome import Flag

MOST_HINTS = 16  # The better optima from an audit that a repeated run builds on.
FIRST_AUDITED = 64
MOST_THRIFT = 4  # Beyond this, a costly likelihood's audit would show too little.
_STRIDE, _TOGETHER, _LEAST_EACH = 16, 8, 4
_MOST_MISSED = 1e-3


def is_audited(index: np.ndarray, participants: int = 1) -> np.ndarray:
    """The first 64, and 8 from each square of a multiple of 16: a subsample of about sqrt(m) / 2.

    Neighbours are audited together, which fills the lanes. Participants share the work, so that
    a group's audit is about as large as one long run's.
    """
    stride = _STRIDE * int(np.sqrt(participants))
    root = stride * (np.sqrt(index) // stride).astype(np.int64)
    return np.where(
        root > 0,
        index - root**2 < _TOGETHER,
        index < max(_LEAST_EACH, FIRST_AUDITED // participants),
    )


def needs_more_effort(flags: np.ndarray, *, own_data: np.ndarray | None = None) -> bool:
    """Whether a model's checks found misses at a rate above one in a thousand."""
    missed, audited = (np.count_nonzero(flags & bit) for bit in (Flag.MISSED, Flag.AUDITED))
    own = flags[:0] if own_data is None else own_data
    trailed = np.count_nonzero(own & Flag.TRAILED)
    return bool(missed > _MOST_MISSED * audited or trailed > max(1, _MOST_MISSED * own.size))


def corrected(flags: np.ndarray) -> np.ndarray:
    """Where a check found a better optimum than the search had."""
    return (flags & (Flag.MISSED | Flag.TRAILED)) > 0
