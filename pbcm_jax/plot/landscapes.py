"""Landscapes: one model's fit against the other's."""

from typing import TYPE_CHECKING, Any

import numpy as np

from pbcm_jax.analysis.checks import model_index, observed_gof
from pbcm_jax.analysis.decisions.neighbours import Neighbours
from pbcm_jax.analysis.decisions.rules import KNN_REPLICATES, Rule, penalties_of
from pbcm_jax.analysis.display.report import measure_name
from pbcm_jax.analysis.landscape import Landscape, observed_pairs, usable_fits
from pbcm_jax.analysis.result import Result
from pbcm_jax.outcome import Status
from pbcm_jax.plot import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.legend import Legend

_DOTS = 10_000  # Per model. More would only fill in the ink.
_MASSES = (0.99, 0.9, 0.5)
_LEGEND_PLACES: list[Any] = ["upper right", "center right", "center left", "lower left"]


def landscape(
    result: Result,
    a: str | None = None,
    b: str | None = None,
    *,
    data_from: str | None = None,
    kind: str = "auto",
    penalties: Rule | None = None,
    boundary: bool = False,
    observed: Any = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The fit of model b against that of model a, for data from each (Pitt & Navarro, 2005).

    Lower is better on both axes, so a wins above the line of equal fit.

    Args:
        result: A result of two or more models.
        a: The model on the x axis. With two models, both names may be left out.
        b: The model on the y axis.
        data_from: One of the two, to draw only the data that it generated.
        kind: "scatter" (the first 10,000 replicates of each), "density" (contours that hold 50%,
            90% and 99%), or "auto": the scatter if it can show every replicate.
        penalties: Draws the MDL line. One per model, as in `Result.confusion`, or "aic" or "bic".
        boundary: Whether to draw the boundary that the "knn" rule learns.
        observed: Fits to real data sets, as in `Landscape.representativeness`. By default, the
            result's own.
        ax: Where to draw.
    """
    style.require_result(result)
    pair, note = style.as_tested(result._two(a, b, "plot.landscape"))
    if kind not in ("auto", "scatter", "density"):
        raise ValueError(f"kind must be 'auto', 'scatter' or 'density'; got {kind!r}.")
    shown = [0, 1] if data_from is None else [model_index(pair.names, data_from, "data_from")]
    shift = None if penalties is None else _shift(result, pair, penalties)
    if observed is None and pair.observed is not None:
        observed = observed_gof(pair.record, "plot.landscape")
        observed = observed if np.isfinite(observed).all() else None
    real = (
        np.empty((0, 2)) if observed is None else observed_pairs(observed, pair.names, "observed")
    )
    smooth = kind == "density" or (kind == "auto" and pair.m > _DOTS)
    densities = Landscape(pair.record).densities if smooth else None
    samples = usable_fits(pair.record, KNN_REPLICATES)
    drawn = {i: samples[i][:_DOTS] for i in shown}

    ax = style.one_axes(ax, (6.0, 5.0))
    if densities is None:
        _scatter(ax, drawn)
    else:
        for i in shown:
            _contours(ax, densities[pair.names[i]], i)
    _frame(ax, list(drawn.values()), real)
    failed = pair.failed.any(axis=2).sum(axis=1)
    impossible = np.any(pair.record.status == Status.IMPOSSIBLE, axis=2).sum(axis=1)
    entries = [
        (
            _key(i, smooth),
            f"Data from {pair.names[i]}{style.failure_note(failed[i], impossible[i])}",
        )
        for i in shown
    ]
    # A point in view anchors the lines, so that they cannot stretch the axes.
    x, is_nll = ax.get_xlim()[0], pair.settings.get("gof") == "nll"
    equal = ax.axline((x, x), slope=1, color="black", lw=0.9)
    entries.append((equal, "Equal fit (ML)" if is_nll else "Equal fit"))
    if shift is not None:
        line = ax.axline((x, x + shift), slope=1, color="black", lw=1.1, ls="--")
        entries.append(
            (line, f"Equal {penalties.upper() if isinstance(penalties, str) else 'MDL'}")
        )
    if boundary and all(map(len, samples)):
        entries += _boundary(ax, samples, pair.record.tie_tolerance)
    if len(real):
        [marks] = ax.plot(*real.T, "^", ms=8, mfc="white", mec="black", mew=1.3, zorder=6)
        entries.append((marks, "Observed"))
    first, second = pair.names
    measure = measure_name(pair.record)
    ax.set_xlabel(style.plain(f"Fit of {first} ({measure})") + note)
    ax.set_ylabel(style.plain(f"Fit of {second} ({measure})"))
    corner: dict[str, Any] = {"transform": ax.transAxes, "fontsize": "small", "style": "italic"}
    left, right, bottom, top = ax.axis()
    if top > left:
        ax.text(0.02, 0.98, style.plain(f"{first} fits better"), va="top", **corner)
    if right > bottom:
        ax.text(0.98, 0.02, style.plain(f"{second} fits better"), ha="right", **corner)
    title = "Contours: 50%, 90%, 99%" if smooth else None
    box = style.legend(
        ax, entries, title=title, title_fontsize="small", frameon=True, framealpha=0.9
    )
    _move_clear(ax, box, np.concatenate(list(drawn.values())), real)
    return ax


def _move_clear(ax: "Axes", legend: "Legend", replicates: np.ndarray, real: np.ndarray) -> None:
    """Put the legend where it hides least. Matplotlib's "best" cannot see contours."""
    replicates, real = ax.transData.transform(replicates), ax.transData.transform(real)

    def hidden(place: Any) -> tuple[int, int]:
        legend.set_loc(place)
        box = legend.get_window_extent()
        return box.count_contains(real), box.count_contains(replicates) // 5

    legend.set_loc(min(_LEGEND_PLACES, key=hidden))


def _shift(result: Result, pair: Result, penalties: Rule) -> float:
    """The first model's penalty minus the second's."""
    if isinstance(penalties, str) and penalties not in ("aic", "bic"):
        raise ValueError("penalties must be numbers, 'aic' or 'bic'. For 'knn', set boundary=True.")
    # A list is in the result's order, as it is for `Result.confusion`.
    owner = pair if hasattr(penalties, "keys") else result
    by_name = dict(zip(owner.names, penalties_of(owner.record, penalties)[0], strict=True))
    return float(by_name[pair.names[0]] - by_name[pair.names[1]])


def _key(index: int, smooth: bool) -> Any:
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    colour = style.colour(index)
    if smooth:
        return Patch(facecolor=(colour, 0.35), edgecolor=colour, linestyle=style.line(index))
    return Line2D([], [], ls="", marker=style.marker(index), color=colour, ms=5)


def _scatter(ax: "Axes", samples: dict[int, np.ndarray]) -> None:
    n = max(1, *map(len, samples.values()))
    size, alpha = np.clip(40 / n**0.35, 2, 5), np.clip(20 / n**0.5, 0.3, 0.8)
    look = {"ms": size, "alpha": alpha, "mew": 0, "rasterized": n > 2000}
    for layer in range(10):  # In alternating layers, so that neither model hides the other.
        for i, sample in samples.items():
            ax.plot(*sample[layer::10].T, style.marker(i), color=style.colour(i), **look)


def _contours(ax: "Axes", density: Any, index: int) -> None:
    first, second, height, levels = density.contours(_MASSES)
    levels = levels[(levels > 0) & (levels < height.max())]
    if not len(levels):
        return
    colour = style.colour(index)
    shades = [(colour, alpha) for alpha in (0.12, 0.3, 0.55)[-len(levels) :]]
    ax.contourf(first, second, height, [*levels, 2 * height.max()], colors=shades)
    ax.contour(
        first, second, height, levels, colors=colour, linewidths=0.8, linestyles=style.line(index)
    )


def _frame(ax: "Axes", samples: list[np.ndarray], real: np.ndarray) -> None:
    """Show all the real data, all but the outer 0.1% of a large sample, and the ML line."""
    ends = [np.quantile(s, [0.0005, 0.9995], axis=0, method="nearest") for s in samples if len(s)]
    points = np.concatenate([*ends, real])
    if not len(points):
        points = np.zeros((1, 2))
    lower, upper = points.min(axis=0), points.max(axis=0)
    lower = np.minimum(lower, upper[::-1])
    margin = np.where(upper > lower, 0.07 * (upper - lower), 0.5)
    limits = np.c_[lower - margin, upper + margin]
    # Limits that are already set, as by a panel that shares the axis, may only grow.
    x = np.r_[limits[0], () if ax.get_autoscalex_on() else ax.get_xlim()]
    y = np.r_[limits[1], () if ax.get_autoscaley_on() else ax.get_ylim()]
    ax.set(xlim=(x.min(), x.max()), ylim=(y.min(), y.max()))


def _boundary(ax: "Axes", samples: list[np.ndarray], tolerance: float) -> list[tuple[Any, str]]:
    from matplotlib.lines import Line2D
    from scipy.spatial import KDTree

    # The grid follows the diagonal, and is fine where the replicates are dense.
    pooled = np.concatenate(samples)
    axes = []
    for values in (pooled.mean(axis=1), pooled[:, 0] - pooled[:, 1]):
        even = np.linspace(values.min(), values.max(), 70)
        axes.append(np.union1d(even, np.quantile(values, np.linspace(0, 1, 70))))
    if min(map(len, axes)) < 2:
        return []
    mean, delta = np.meshgrid(*axes)
    grid = np.stack([mean + delta / 2, mean - delta / 2], axis=-1)
    votes = Neighbours(samples, tolerance).votes(grid.reshape(-1, 2))[:, 0].reshape(mean.shape)
    # Far from every replicate the rule has learnt nothing.
    view = np.ptp([ax.get_xlim(), ax.get_ylim()], axis=1)
    shown = np.ma.masked_where(KDTree(pooled / view).query(grid / view)[0] > 0.08, votes)
    if not shown.min() < 0.5 < shown.max():
        return []
    colour = style.colour(2)
    ax.contour(grid[..., 0], grid[..., 1], shown, [0.5], colors=colour, linewidths=1.8, zorder=4)
    return [(Line2D([], [], color=colour, lw=1.8), "Learnt boundary")]
