"""Whether rating counts are in the order that the models take.

The tests ask for a clear pattern that the models do not give, so weak or odd observers pass.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri, ndtr, ndtri

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.model.model import Model, RealData

_ALPHA = 3e-5  # Of a test that decides alone: four standard errors.
_CLEAR, _LEAST_RATIO = 3, 1.3  # Standard errors, and the odds ratio, between two ratings.
_CONSISTENT = 2.5  # Standard errors between people, which takes at least seven of them.
_MOST_FITS = 16


@dataclass(frozen=True)
class RatingOrder:
    """A rating model's `check_data`. It tests everyone together, and then each alone."""

    signed: bool  # Whether the model lets old items seem newer than new ones.
    mirrored: bool  # Whether it takes confidence to mean the same after "old" as after "new".
    yes_is_last = True  # So of two ratings, the counts of "old" will do.

    def __call__(self, model: Model, given: RealData) -> None:
        counts = {label: _old_and_new(*pair) for label, pair in given.items()}
        tests = [(label, own, _ALPHA / len(counts)) for label, own in counts.items()]
        if len(counts) > 1:
            tests.insert(
                0, ("the group's data", np.concatenate([*counts.values()], axis=1), _ALPHA)
            )
        for label, (old, new), alpha in tests:
            if not self.signed and _is_reversed(old, new, alpha):
                raise ValueError(
                    f"In {label}, new items are rated as clearly older than old ones, so the rows "
                    f"or the scale are reversed. Model {model.name!r} needs old items first, and "
                    "ratings from sure-new to sure-old. From trials, name the column that is 1 for "
                    "old items, as in from_table(trials, {'old': 'studied'}, ...)."
                )
            if _is_scrambled(old, new, self.mirrored):
                shares = old.sum(axis=0) / np.maximum((old + new).sum(axis=0), 1)
                raise ValueError(
                    f"In {label}, the ratings are out of order, as alphabetical labels would be: "
                    f"the share of old items at each is {shares.round(2).tolist()}. Model "
                    f"{model.name!r} needs them from sure-new to sure-old. Reorder the columns, "
                    "or from_table's labels. If the order is right, fit Model(model.fn, "
                    "model.params) instead."
                )


def _old_and_new(design: PyTree, data: np.ndarray) -> np.ndarray:
    """By kind of item, data set and rating. Invalid counts are for others to refuse."""
    is_old = np.asarray(design.get("old", [1, 0]))[..., None] != 0
    data = np.where(np.isfinite(data) & (data > 0), data, 0).astype(float)
    kinds = np.stack([data * is_old, data * ~is_old])
    return kinds.reshape(2, len(data), -1, data.shape[-1]).sum(axis=2)


def _trend(old: np.ndarray, new: np.ndarray, scores: np.ndarray) -> float:
    """The z of old items' excess in score, within data sets (Mantel's test)."""
    both, olds = old + new, old.sum(axis=-1)
    n = both.sum(axis=-1)
    centred = scores - ((both * scores).sum(axis=-1) / np.maximum(n, 1))[..., None]
    variance = olds * (n - olds) / np.maximum(n * (n - 1), 1) * (both * centred**2).sum(axis=-1)
    return (old * centred).sum() / np.sqrt(max(variance.sum(), 1e-9))


def _is_reversed(old: np.ndarray, new: np.ndarray, alpha: float) -> bool:
    both, scale = old + new, np.arange(old.shape[1])
    ranks = (both.cumsum(axis=1) - both / 2) / np.maximum(both.sum(axis=1, keepdims=True), 1)
    if _trend(old, new, ranks) > ndtri(alpha):
        return False
    # An honest ROC may be under the diagonal too: with thresholds anywhere but at the middle of the
    # scale, and with unequal variances at just one of its ends.
    below = np.array([_trend(old, new, scale > cut) < -2 for cut in scale[:-1]])
    hits, alarms = (1 - kind.sum(axis=0).cumsum()[:-1] / kind.sum() for kind in (old, new))
    both_ends = np.any(below & (hits < 0.5)) and np.any(below & (alarms > 0.5))
    return len(scale) == 2 or bool(below[len(below) // 2] and both_ends)


def _is_scrambled(old: np.ndarray, new: np.ndarray, mirrored: bool) -> bool:
    def older(these: Sequence[int], those: Sequence[int], consistently: bool = False) -> bool:
        """Whether these ratings hold a clearly greater share of old items than those."""
        a, b = (
            np.c_[kind[:, these].sum(axis=1), kind[:, those].sum(axis=1)] for kind in (old, new)
        )
        more, less = (a * b[:, ::-1]).T / np.maximum((a + b).sum(axis=1), 1)
        if consistently and np.sum(more - less) <= _CONSISTENT * np.linalg.norm(more - less):
            return False
        return more.sum() > _LEAST_RATIO * less.sum() and _trend(a, b, np.array([1, 0])) > _CLEAR

    if (size := old.shape[1]) < 4:  # Unequal variances fit any three ratings.
        return False
    # Thresholds allow any order within a half of the scale, but not across its middle.
    rising = np.argsort((old.sum(axis=0) + 0.5) / ((old + new).sum(axis=0) + 1)).tolist()
    crosses = any(
        older([r for r in rising if r < half][-i:], [r for r in rising if r >= half][:j])
        for half in {size // 2, size - size // 2}
        for i, j in itertools.product(range(1, half + 1), range(1, size - half + 1))
    )
    # People's confidence rises towards both ends.
    lopsided = mirrored and any(
        older([i], [j], consistently=True) and older([-1 - i], [-1 - j], consistently=True)
        for i, j in itertools.permutations(range(size // 2), 2)
    )
    if not (crosses or lopsided):
        return False
    # Unequal variances allow a peak or a valley.
    some = range(0, len(old), -(-len(old) // _MOST_FITS))
    misfit, df = sum(_binormal_misfit(np.stack([old[i], new[i]])) for i in some), size - 3
    return bool(misfit > max(chdtri(df * len(some), 1e-3), 2 * df * len(some)))


def _binormal_misfit(counts: np.ndarray) -> float:
    """The least Freeman-Tukey statistic of two normal distributions that share criteria."""
    from scipy.optimize import least_squares

    def residuals(x: np.ndarray) -> np.ndarray:
        criteria = np.sort(x[2:])
        below = ndtr([x[0] + np.exp(x[1].clip(-9, 9)) * criteria, criteria])
        expected = np.diff(below, prepend=0, append=1) * counts.sum(axis=1, keepdims=True)
        return 2 * (np.sqrt(expected + 0.25) - np.sqrt(counts + 0.25)).ravel()

    totals = (counts + 0.25).cumsum(axis=1)
    old, new = ndtri(totals[:, :-1] / totals[:, -1:])
    slope = old.std() / new.std()
    start = [old.mean() - slope * new.mean(), np.log(slope), *new]
    return 2 * least_squares(residuals, start, ftol=1e-2, max_nfev=40).cost
