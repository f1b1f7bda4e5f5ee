"""The joint density of two models' fits under each generator (Pitt & Navarro, 2005)."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pbcm_jax.analysis.checks import observed_gof
from pbcm_jax.analysis.differences import settle_ties, spread
from pbcm_jax.analysis.document import Block, Heading, Printable, Table, or_reason
from pbcm_jax.analysis.estimate import least_error, with_error
from pbcm_jax.analysis.failures import check_rate, failed_fits
from pbcm_jax.analysis.record import Record
from pbcm_jax.analysis.verdict import probability

if TYPE_CHECKING:
    import pandas as pd

_GRID = 384
_MOST = 500_000  # Replicates per density. The grid resolves no finer kernel than these need.


class Density:
    """A kernel estimate of the density of (n, 2) pairs of fits.

    A landscape hugs the diagonal and has long tails, which one round kernel would smear. So it is
    smoothed as (the generator's own fit, delta), each compressed by arcsinh and then decorrelated,
    and the Jacobian carries it back. It integrates to `mass`, the share of the data sets that are
    possible under both models, and its tails and contours are among those.
    """

    def __init__(self, fits: np.ndarray, own: int, tolerance: float, mass: float) -> None:
        from scipy.ndimage import gaussian_filter

        self._own, self._tolerance, self._n, self._mass = own, tolerance, len(fits), mass
        raw = self._raw(fits)
        self._centre = np.median(raw, axis=1, keepdims=True)
        scales = np.array([[spread(row)] for row in raw])
        # A coordinate that never varies, as for identical models, becomes a thin ridge.
        self._scale = 2 * np.where(scales > tolerance, scales, max(1e-3 * scales.max(), 1e-6))
        squashed = np.arcsinh((raw - self._centre) / self._scale)
        covariance = np.cov(squashed, ddof=0) + 1e-4 * np.eye(2)
        self._whiten = np.linalg.inv(np.linalg.cholesky(covariance))
        points = self._whiten @ squashed
        # Narrower than is best for a picture, so that the bias is small beside the error.
        width = self._width = max(0.9 * self._n**-0.2, 1.5 * np.ptp(points, axis=1).max() / _GRID)
        limits = np.c_[points.min(axis=1) - 4.5 * width, points.max(axis=1) + 4.5 * width]
        self._step = np.diff(limits) / _GRID
        self._origin = limits[:, :1] + self._step / 2
        counts = np.histogram2d(points[0], points[1], _GRID, limits)[0]
        smooth = gaussian_filter(counts, width / self._step.ravel(), mode="constant")
        self._heights = smooth / (self._n * self._step.prod())
        self._peak = 1 / (2 * math.pi * width**2 * self._n)  # What one replicate adds at itself.
        # A replicate is ranked by the density of the others, as real data would be.
        height, stretch = self._evaluate(fits)
        # The floor keeps a lone replicate above a point that is beyond every kernel.
        self._own_densities = np.sort(np.maximum(height - self._peak, 1e-3 * self._peak) * stretch)

    def _raw(self, fits: np.ndarray) -> np.ndarray:
        delta = settle_ties(fits[:, self._own] - fits[:, 1 - self._own], self._tolerance)
        return np.stack([fits[:, self._own], delta])

    def _evaluate(self, fits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The density in the smoothing coordinates, and the Jacobian."""
        from scipy.ndimage import map_coordinates

        scaled = (self._raw(fits) - self._centre) / self._scale
        cells = (self._whiten @ np.arcsinh(scaled) - self._origin) / self._step
        stretch = np.linalg.det(self._whiten) * (1 / np.hypot(1, scaled) / self._scale).prod(axis=0)
        return map_coordinates(self._heights, cells, order=1), stretch * self._mass

    def at(self, fits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The density at (n, 2) fits, and its standard error."""
        height, stretch = self._evaluate(fits)
        variance = np.maximum(height * self._peak / 2 - height**2 / self._n, self._peak**2)
        return height * stretch, np.sqrt(variance) * stretch

    def tail(self, density: np.ndarray) -> np.ndarray:
        """The share of replicates that lie where the density is no higher than this."""
        return (np.searchsorted(self._own_densities, density, "right") + 1) / (self._n + 1)

    def level(self, mass: float) -> float:
        """The height of the contour that encloses this share of the replicates."""
        return float(np.quantile(self._own_densities, 1 - mass))

    def mesh(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The first fit, the second fit and the density, on a curved grid that covers it."""
        from scipy.ndimage import gaussian_filter

        cells = np.indices((_GRID, _GRID))[:, ::2, ::2]
        points = self._origin + self._step * cells.reshape(2, -1)
        own, delta = self._centre + self._scale * np.sinh(np.linalg.solve(self._whiten, points))
        fits = np.c_[own, own - delta][:, :: -1 if self._own else 1]
        first, second = fits.T.reshape(cells.shape)
        # The narrow kernel of a large sample would leave the outer contours ragged.
        extra = math.sqrt(max(0.12**2 - self._width**2, 0))
        heights = gaussian_filter(self._heights, extra / self._step.ravel(), mode="constant")
        return first, second, heights[::2, ::2] * self._evaluate(fits)[1].reshape(first.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Representativeness(Printable):
    """How typical n observed pairs of fits are of each generator. Each dict holds (n,) arrays.

    Attributes:
        fits: The (n, 2) pairs.
        density: By generating model, the density of its landscape at each pair.
        density_errors: Their standard errors. A density below twice its error is only small.
        tail: By generating model, the share of its replicates that lie at a lower density. Below
            0.05, the pair is outside the contour that holds 95% of the landscape.
        tail_errors: Their standard errors.
    """

    fits: np.ndarray
    density: dict[str, np.ndarray]
    density_errors: dict[str, np.ndarray]
    tail: dict[str, np.ndarray]
    tail_errors: dict[str, np.ndarray]

    def to_frame(self) -> "pd.DataFrame":
        """One row per data set and generating model."""
        import pandas as pd

        frames = {
            name: pd.DataFrame(
                {
                    "density": self.density[name],
                    "density_se": self.density_errors[name],
                    "tail": self.tail[name],
                    "tail_se": self.tail_errors[name],
                }
            )
            for name in self.density
        }
        return pd.concat(frames, names=["generating", "data set"]).reset_index()

    def _blocks(self) -> list[Block]:
        shown = min(len(self.fits), 20)
        rows = [
            [
                str(i),
                name,
                with_error(self.density[name][i], self.density_errors[name][i]),
                probability(self.tail[name][i], self.tail_errors[name][i]),
            ]
            for i in range(shown)
            for name in self.density
        ]
        note = "Tail: the share of the model's own data sets that are less typical of it."
        if shown < len(self.fits):
            note += f" to_frame() has all {len(self.fits):,} data sets."
        header = ["data set", "landscape of", "density", "tail"]
        return [Heading("Representativeness"), Table(header, rows, labels=2), note]


class Landscape(Printable):
    """The joint density of two models' fits, under each of them as the generator.

    Attributes:
        names: The two models, in the order of each pair of fits.
        densities: The kernel estimates, by generating model.
    """

    def __init__(self, record: Record) -> None:
        self.names, self._record = record.names, record
        m = min(len(record.replicates), _MOST)
        if m < 10:
            raise ValueError(f"A landscape needs at least 10 replicates, not {m}. Raise m.")
        self.densities = {}
        for g, (name, fits) in enumerate(zip(self.names, usable_fits(record, m), strict=True)):
            failed = np.count_nonzero(failed_fits(record, slice(m))[g].any(axis=1))
            check_rate(record, "landscape", name, failed / m, 0.5 / math.sqrt(m))
            if len(fits) < 10 <= m - failed:
                raise ValueError(
                    f"No landscape: its rival finds nearly all {name}'s data impossible."
                )
            self.densities[name] = Density(fits, g, record.tie_tolerance, len(fits) / (m - failed))

    def representativeness(self, fits: Any = None) -> Representativeness:
        """The density and the tail probability of observed fits under each generator.

        Args:
            fits: A pair of GOFs, an (n, 2) array of them, or a dict by model name of GOFs or of
                what `fit_many` returns. By default, the result's own real data.
        """
        if fits is None:
            fits = observed_gof(self._record, "representativeness() without fits")
            if np.isinf(fits).any():
                raise ValueError("The real data are impossible under a model, so lie off the map.")
        pairs = observed_pairs(fits, self.names, "fits")
        answer = Representativeness(pairs, {}, {}, {}, {})
        n = min(len(self._record.replicates), _MOST)
        for name, estimate in self.densities.items():
            density, se = answer.density[name], answer.density_errors[name] = estimate.at(pairs)
            tail = answer.tail[name] = estimate.tail(density)
            from_density = (estimate.tail(density + se) - estimate.tail(density - se)) / 2
            error = np.hypot(from_density, np.sqrt(tail * (1 - tail) / n))
            answer.tail_errors[name] = np.maximum(error, least_error(n))
        return answer

    def _blocks(self) -> list[Block]:
        title = Heading(f"Landscape: {' vs '.join(self.names)}")
        if self._record.observation is None:
            return [title, "Place real data on it with representativeness(fits)."]
        return [title, *or_reason(lambda: self.representativeness()._blocks()[1:])]


def usable_fits(record: Record, most: int) -> list[np.ndarray]:
    """Each generator's (n, K) fits, from its first replicates, that are all sound and finite."""
    failed = np.any(failed_fits(record, slice(most)) | np.isinf(record.gof[:, :most]), axis=2)
    return [fits[:most][~lost].astype(float) for fits, lost in zip(record.gof, failed, strict=True)]


def observed_pairs(given: Any, names: tuple[str, ...], argument: str) -> np.ndarray:
    """Fits to real data sets as an (n, 2) array."""
    advice = (
        f"{argument} must be finite GOFs of {names[0]!r} and {names[1]!r}: a pair, an (n, 2) "
        "array, or a dict by those names."
    )
    try:
        if hasattr(given, "keys"):
            columns = [given[name] for name in names]
            if not all(np.all(getattr(column, "ok", True)) for column in columns):
                raise ValueError("Some of these fits failed; leave those data sets out.")
            given = np.column_stack([getattr(column, "gof", column) for column in columns])
        pairs = np.array(given, float, ndmin=2)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{advice} ({error})") from error
    if pairs.ndim != 2 or pairs.shape[1] != 2 or not np.isfinite(pairs).all():
        raise ValueError(advice)
    return pairs
