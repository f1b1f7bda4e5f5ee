"""A k-nearest-neighbour classifier on the whole vector of fits."""

import numpy as np

from pbcm_jax.analysis.decisions.differences import settle_ties, spread

_QUERIES = 4096  # Per batch, which bounds the memory.


class Neighbours:
    """Learns from one (n, K) array of fits per generating model.

    Raw fits lie along a thin diagonal, where distance reflects only how noisy a data set was. So
    the coordinates are the mean fit and each pairwise difference, in units of the tightest
    generator's spread, with long tails compressed by arcsinh.
    """

    def __init__(self, samples: list[np.ndarray], tolerance: float) -> None:
        from scipy.spatial import KDTree

        self._tolerance = tolerance
        features = [self._features(sample) for sample in samples]
        self._centre, self._scale = np.array(
            [_standard([part[:, j] for part in features]) for j in range(features[0].shape[1])]
        ).T
        if not any(part[:, 1:].any() for part in features):
            self._scale[0] = np.inf  # The models always tie, so they share every win.
        # Repeated points become one with several votes, or their order would break ties.
        points, which = np.unique(self._place(np.concatenate(samples)), axis=0, return_inverse=True)
        sizes = np.array([len(sample) for sample in samples])
        self._counts = np.zeros((len(points), len(samples)))
        np.add.at(self._counts, (which.ravel(), np.repeat(np.arange(len(samples)), sizes)), 1)
        self._weights = 1 / np.maximum(sizes, 1)
        self._k = int(np.sqrt(sizes.mean())) | 1
        self._tree = KDTree(points)

    def _features(self, fits: np.ndarray) -> np.ndarray:
        i, j = np.triu_indices(fits.shape[1], 1)
        fits = fits.astype(float)
        features = np.c_[fits.mean(axis=1), settle_ties(fits[:, i] - fits[:, j], self._tolerance)]
        if self._tolerance > 0:
            return np.round(features / self._tolerance) * self._tolerance
        return features

    def _place(self, fits: np.ndarray) -> np.ndarray:
        return np.arcsinh((self._features(fits) - self._centre) / self._scale)

    def votes(self, fits: np.ndarray) -> np.ndarray:
        """Each generator's share of the neighbours of these (n, K) fits."""
        votes = np.empty(fits.shape)
        ranks = np.arange(1, min(self._k, len(self._counts)) + 1)
        for start in range(0, len(fits), _QUERIES):
            batch = slice(start, start + _QUERIES)
            distance, nearest = self._tree.query(self._place(fits[batch]), ranks)
            counts = self._counts[nearest]
            enough = counts.sum(axis=2).cumsum(axis=1) >= self._k
            radius = np.where(enough, distance, np.inf).min(axis=1, keepdims=True)
            votes[batch] = np.einsum("nk,nkg->ng", distance <= radius, counts) * self._weights
        return votes / votes.sum(axis=1, keepdims=True)


def _standard(samples: list[np.ndarray]) -> tuple[float, float]:
    """The centre and spread of the tightest sample that varies at all."""
    varied = [(scale, float(np.median(s))) for s in samples if (scale := spread(s)) > 0]
    scale, centre = min(varied, default=(spread(np.concatenate(samples)) or 1.0, 0.0))
    return centre, scale
