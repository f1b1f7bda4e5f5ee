"""Replicates whose fits lie on the same face as the real fit: on the same bounds and ties.

Where the truth is on a bound, many estimates are inside it, and their data show too little misfit
(Andrews, 2000). A further round of simulation measures only part of that. But given its face, a
fit's misfit hardly depends on how near the truth is to the bounds: in large samples each adds one
degree of freedom. So each participant is compared with their replicates on their own face.
"""

import numpy as np

_LEAST_SHARE = 1 / 8  # Of the replicates. With fewer on the face, those on the nearest count too.


def on_the_same_face(rounds: np.ndarray, changes: np.ndarray) -> tuple[np.ndarray, float]:
    """Both rounds given the real fit's face, and the share of the replicates that they rest on.

    Args:
        rounds: (m, 2, statistics) of one participant's data from one model. NaN where a fit failed,
            and those rows stay as they are.
        changes: (m, 2, 2): how many bounds that model's own fit has left and how many it has
            reached, beside the fit that generated its data.
    """
    sound = np.flatnonzero(~np.isnan(rounds).any(axis=(1, 2)))
    if not changes[sound].any():
        return rounds, 1
    (first, second), (once, twice) = (a[sound].swapaxes(0, 1) for a in (rounds, changes * 1.0))
    distance = once.sum(axis=1)
    near = distance <= np.quantile(distance, _LEAST_SHARE, method="higher")
    # A bound that the fit has left would have added a chi-square, and not just its mean.
    owed = once[near]
    owed[:, 0] = np.random.default_rng(changes.ravel()).gamma(owed[:, 0] / 2, 2)
    both = np.hstack([once, twice])[near]
    with np.errstate(invalid="ignore"):
        drift = (first - second)[near]
        drift -= both @ _slopes(drift, both)
        first = first[near] - owed @ _slopes(first, once)
        second = np.where(np.isfinite(drift), first - drift, np.inf)
    matched = rounds.copy()
    matched[sound] = np.resize(np.stack([first, second], axis=1), matched[sound].shape)
    return matched, float(near.mean())


def _slopes(values: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """Of each column's regression on the changes, without data that a model finds impossible."""
    slopes = np.zeros((changes.shape[1], values.shape[1]))
    for i, column in enumerate(values.T):
        if (finite := np.isfinite(column)).any():
            centred = changes[finite] - changes[finite].mean(axis=0)
            slopes[:, i] = np.linalg.lstsq(centred, column[finite])[0]
    return slopes
