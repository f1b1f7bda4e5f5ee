"""The density of a cloud of pairs of fits, which may be skewed, spiked and edged.

No one bandwidth suits such a cloud. So it is laid on a grid whose lines follow its own quantiles,
which opens up spikes, and which ends where it ends, so that no window hangs over an edge. Around
each cell a Gaussian window grows until it holds enough replicates. That gives each coordinate's own
density, and then the factor by which the joint density differs from their product.
"""

import functools
from collections.abc import Sequence

import numpy as np

from pbcm_jax.analysis.decisions.differences import settle_ties, spread

_BY_RANK = 0.6  # The share of grid lines that follow quantiles. The rest keep the gaps open.
_ATOM = 0.005  # The share of replicates at one value from which they count as a point mass.
_LEAST_COUNT = 5  # Replicates in a window.
_GROWTH = {1: 0.7, 2: 0.6}  # By dimension: a window holds at most n to this power.
_MOST_LIFT = 3  # How far that product may lift a density above the plain count per area.
_TRIAL = 5_000  # Replicates that suffice to choose the coordinates.


def _bell(gaps: np.ndarray) -> np.ndarray:
    """A Gaussian of height 1 that never underflows to 0."""
    return np.exp(-np.minimum(gaps**2 / 2, 200))


@functools.cache
def _kernels(size: int) -> np.ndarray:
    """(widths, cells, cells): a ladder of windows, each of height 1."""
    widths = 2 ** np.arange(-1, np.log2(size) + 1, 0.5)
    gaps = np.arange(size) - np.arange(size)[:, None]
    return _bell(gaps / widths[:, None, None])


class Windows:
    """The replicates around each cell of a grid, against the product of its axes' `sizes`."""

    def __init__(self, counts: np.ndarray, sizes: list[np.ndarray]) -> None:
        kernels = _kernels(len(counts))
        self._cells, self._sizes = counts, functools.reduce(np.multiply.outer, sizes)
        self._counts, self._areas = kernels @ counts, kernels @ sizes[0]
        if counts.ndim == 2:
            self._counts = self._counts @ kernels
            self._areas = self._areas[:, :, None] * (kernels @ sizes[1])[:, None]

    @functools.cached_property
    def count(self) -> float:
        """How many replicates a window had best hold."""
        n = self._cells.sum()
        least = max(_LEAST_COUNT, n**0.5 / 8)
        doublings = np.arange(max(np.log2(n ** _GROWTH[self._cells.ndim] / least), 1))
        return max(least * 2.0**doublings, key=self.score)

    def ratio(self, count: float, without: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Replicates over size in the windows that hold `count`, and what they do hold.

        `without=1` leaves out one replicate of the cell itself.
        """
        counts = self._counts
        wider = np.clip((counts < count + without).sum(axis=0), 1, len(counts) - 1)[None]
        low, high, small, large = (
            np.take_along_axis(values, at, 0)[0]
            for values in (counts, self._areas)
            for at in (wider - 1, wider)
        )
        low, high = (np.log(np.maximum(held - without, 1e-3)) for held in (low, high))
        share = np.clip((np.log(count) - low) / np.maximum(high - low, 1e-9), 0, 1)
        held = np.exp(low + share * (high - low))
        return held / (small * (large / small) ** share), held

    def score(self, count: float) -> float:
        """The leave-one-out log-likelihood."""
        total = np.sum(self.ratio(count)[0] * self._sizes)
        ratio, held = self.ratio(count, 1)
        # Each replicate also pulled the grid's lines towards itself, which flatters small windows.
        return float(np.sum(self._cells * (np.log(ratio / total) - 0.5 / held)))


class Axis:
    """Grid lines along one coordinate."""

    def __init__(self, values: np.ndarray, size: int, tolerance: float) -> None:
        ranked = np.sort(values)
        self._ranked, n = ranked, len(ranked)
        self._blur = max(tolerance, 1e-9 * spread(ranked), 1e-12 * abs(ranked[n // 2])) or 1e-9
        # The true ends lie about one spacing beyond the extremes, which at an edge is no distance.
        few = min(3, n - 1)
        lower = ranked[0] - (ranked[few] - ranked[0]) / few - self._blur
        upper = ranked[-1] + (ranked[-1] - ranked[-1 - few]) / few + self._blur
        centre, scale = ranked[n // 2], max(spread(ranked), self._blur)
        ends = np.arcsinh((np.array([lower, upper]) - centre) / scale)
        even = centre + scale * np.sinh(np.linspace(ends[0], ends[1], size))
        some = ranked[:: max(1, n // (8 * size))]
        knots = np.unique(np.clip(np.r_[even, some - self._blur, some + self._blur], lower, upper))
        squashed = (np.arcsinh((knots - centre) / scale) - ends[0]) / np.ptp(ends)
        places = _BY_RANK * ranked.searchsorted(knots) / n + (1 - _BY_RANK) * squashed
        self.lines = np.interp(np.linspace(0, 1, size + 1), places, knots)
        self.centres = (self.lines[1:] + self.lines[:-1]) / 2

    def cells(self, values: np.ndarray) -> np.ndarray:
        """Equal values share one cell, in the middle of those that they have opened up."""
        first, last = (self.lines.searchsorted(values + s * self._blur) for s in (-1, 1))
        return np.clip((first + last) // 2 - 1, 0, len(self.lines) - 2)

    def kernel(self, share: float) -> np.ndarray:
        """(cells, cells): a window whose width is this share of the middle of the axis."""
        centres, tenth = self.centres, len(self.lines) // 10
        return _bell((centres[:, None] - centres) / (share * (centres[-tenth] - centres[tenth])))

    def covers(self, values: np.ndarray) -> np.ndarray:
        return (values >= self.lines[0]) & (values <= self.lines[-1])

    def is_atom(self, values: np.ndarray) -> np.ndarray:
        first, last = (self._ranked.searchsorted(values + s * self._blur) for s in (-1, 1))
        return last - first >= max(3, _ATOM * len(self._ranked))


def _outline(counts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """A smooth guess at a coordinate's density, which spares later windows its tails' slope."""
    kernel = _kernels(len(counts))[-10]  # A sixteenth of the grid wide.
    heights = np.ones(len(counts))
    for _ in range(4):
        heights *= (kernel @ counts + 1e-3) / (kernel @ (heights * lengths))
    return heights


class Grid:
    """The cloud in one pair of coordinates, which `frame` makes from (own fit, delta)."""

    def __init__(self, points: np.ndarray, frame: np.ndarray, tolerance: float) -> None:
        self._n, size = points.shape[1], 128 if points.shape[1] < 20_000 else 256
        self.frame, self.axes = frame, [Axis(row, size, tolerance) for row in frame @ points]
        self.occupied = self.cells(points)
        flat = np.ravel_multi_index(self.occupied, (size, size))
        counts = np.bincount(flat, minlength=size**2).reshape(size, size).astype(float)
        self._lengths = [np.diff(axis.lines) for axis in self.axes]
        totals = counts.sum(axis=1), counts.sum(axis=0)
        self._outlines = [_outline(*each) for each in zip(totals, self._lengths, strict=True)]
        sizes = [a * b for a, b in zip(self._outlines, self._lengths, strict=True)]
        margins = [Windows(total, [size]) for total, size in zip(totals, sizes, strict=True)]
        masses = [each.ratio(each.count)[0] * sizes[i] for i, each in enumerate(margins)]
        self._factors = [*margins, Windows(counts, masses)]
        self._plain = Windows(counts, self._lengths)

    def cells(self, points: np.ndarray) -> tuple[np.ndarray, ...]:
        rows = zip(self.axes, self.frame @ points, strict=True)
        return tuple(axis.cells(row) for axis, row in rows)

    def density(self, without: int = 0) -> np.ndarray:
        first, second, joint = (each.ratio(each.count, without)[0] for each in self._factors)
        product = np.outer(first * self._outlines[0], second * self._outlines[1]) * joint
        # A spike in one coordinate would otherwise streak across places where nothing lies.
        most = _MOST_LIFT * self._plain.ratio(_LEAST_COUNT, without)[0]
        return np.minimum(product, most) / self._n

    def smoothed(self, heights: np.ndarray) -> np.ndarray:
        """For a picture, whose contours would follow the noise."""
        near = _kernels(len(heights))[-13]  # A 45th of the grid wide.
        # Sparse cells are wide, so the kernel is capped there. Spikes of one fit are too thin to
        # draw, so it has a floor for those. Spikes of delta are a landscape's ridges.
        kernels = [near * axis.kernel(0.05) for axis in self.axes]
        kernels[0] = np.maximum(kernels[0], self.axes[0].kernel(0.02))
        first, second = (
            kernel * np.minimum(lengths, np.quantile(lengths, 0.75))
            for kernel, lengths in zip(kernels, self._lengths, strict=True)
        )
        weights = np.outer(first.sum(axis=1), second.sum(axis=1))
        return np.exp(first @ np.log(heights) @ second.T / weights)

    def left_out(self) -> np.ndarray:
        """The density at each replicate from all the others, as real data would have it."""
        return self.density(1)[self.occupied]

    def score(self) -> float:
        total = self._lengths[0] @ self.density() @ self._lengths[1]
        return float(np.log(self.left_out() / total).mean())

    def log_error(self) -> np.ndarray:
        """Of the density's logarithm: sampling error, and what other windows would change."""
        squares = []
        for each in self._factors:
            ratio, held = each.ratio(each.count)
            finer, wider = (np.log(each.ratio(each.count * x)[0] / ratio) for x in (1 / 4, 4))
            variance = 1 / (2 * held)  # Weighted counts vary half as much as plain ones.
            squares.append(variance + np.maximum(wider**2 / 4, finer**2 - 2 * variance))
        return np.sqrt(np.add.outer(*squares[:2]) + squares[2])


class Density:
    """An estimate of the density of (n, 2) pairs of fits.

    It integrates to about `mass`, the share of the data sets that are possible under both models,
    and its tails and contours are among those.
    """

    def __init__(self, fits: np.ndarray, own: int, tolerance: float, mass: float) -> None:
        self._own, self._tolerance, self._n = own, tolerance, len(fits)
        points = self._points(fits)
        # Edges and ridges run along a fit, along equal fits, or along the trend between the two.
        trend = np.cov(points)[0, 1] / (np.var(points[1]) or 1)
        frames = np.array([*([[1, -shear], [0, 1]] for shear in (0, 1, trend)), [[1, 0], [1, -1]]])
        grid = max((Grid(points[:, :_TRIAL], each, tolerance) for each in frames), key=Grid.score)
        self._grid = grid = grid if self._n <= _TRIAL else Grid(points, grid.frame, tolerance)
        self._heights = mass * grid.density()
        # Two errors reach the upper end of an interval that is symmetric in the logarithm.
        self._errors = self._heights * np.expm1(2 * np.minimum(grid.log_error(), 2)) / 2
        self._own_densities = mass * np.sort(grid.left_out())

    def _points(self, fits: np.ndarray) -> np.ndarray:
        delta = settle_ties(fits[:, self._own] - fits[:, 1 - self._own], self._tolerance)
        return np.stack([fits[:, self._own], delta])

    def at(self, fits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The density at (n, 2) fits, and its error. A point mass has no finite density to know."""
        points, (first, second) = self._points(fits), self._grid.axes
        cells, (x, y) = self._grid.cells(points), self._grid.frame @ points
        heights, inside = self._heights[cells], first.covers(x) & second.covers(y)
        unknown = ~inside | first.is_atom(x) | second.is_atom(y)
        return heights * inside, np.where(unknown, heights, self._errors[cells])

    def tail(self, density: np.ndarray) -> np.ndarray:
        """The share of replicates that lie where the density is no higher than this."""
        return (np.searchsorted(self._own_densities, density, "right") + 1) / (self._n + 1)

    def contours(self, masses: Sequence[float]) -> tuple[np.ndarray, ...]:
        """The first fit, the second fit and the density on a grid, and the levels to draw.

        Each level encloses that share of the replicates. The grid's rim is 0, which closes them.
        """
        grid, heights = self._grid, self._grid.smoothed(self._heights)
        nodes = [np.r_[axis.lines[0], axis.centres, axis.lines[-1]] for axis in grid.axes]
        coordinates = np.array(np.meshgrid(*nodes, indexing="ij"))
        own, delta = np.tensordot(np.linalg.inv(grid.frame), coordinates, 1)
        first, second = [own, own - delta][:: -1 if self._own else 1]
        levels = np.quantile(heights[grid.occupied], 1 - np.array(masses))
        return first, second, np.pad(heights, 1), np.unique(levels)
