"""The difference distributions."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from pbcm_jax.analysis.decisions.differences import Differences, spread, steps
from pbcm_jax.analysis.display.report import measure_name
from pbcm_jax.analysis.failures import TooManyFailures
from pbcm_jax.analysis.result import Result
from pbcm_jax.plot import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def differences(
    result: Result, *, bins: Any = None, criterion: bool = True, ax: "Axes | None" = None
) -> "Axes":
    """The distribution of delta under each of two models, with the real data's delta.

    Args:
        result: A result of two models. Use `result.pair(a, b)` to choose or swap them.
        bins: The number of bins, or their edges. By default the outer 0.1% of a large sample is
            left out, and a delta with few distinct values gets a spike at each.
        criterion: Whether to mark the optimal criterion.
        ax: Where to draw.
    """
    style.require_result(result)
    result._differences("plot.differences")
    ax = style.one_axes(ax)
    draw_differences(ax, result, (0, 1), bins, criterion)
    return ax


def draw_differences(
    ax: "Axes",
    result: Result,
    colours: tuple[int, int],
    bins: Any = None,
    criterion: bool = True,
    fontsize: str = "small",
) -> None:
    """Draw one panel, with its legend."""
    result, note = style.as_tested(result)
    data, left_out = result._differences("This plot").drawable()
    atoms = _atoms(data) if bins is None else None
    edges = _edges(data, bins)
    entries: list[tuple[Any, str]] = []
    tallest = 0.0
    for i, (name, sample) in enumerate(zip(result.names, data.samples, strict=True)):
        colour, line = style.colour(colours[i]), style.line(colours[i])
        if atoms is None:
            below = np.r_[sample.searchsorted(edges[:-1]), sample.searchsorted(edges[-1], "right")]
            heights = np.diff(below) / (data.m * np.diff(edges))
            artist: Any = ax.stairs(
                heights, edges, fill=True, fc=(colour, 0.3), ec=colour, ls=line, lw=1.2
            )
        else:
            below = sample.searchsorted((atoms[1:] + atoms[:-1]) / 2)
            heights = np.diff(np.r_[0, below, len(sample)]) / data.m
            at, shares = atoms[heights > 0], heights[heights > 0]
            ax.vlines(at, 0, shares, color=colour, lw=1, alpha=0.6).sticky_edges.y.append(0)
            [artist] = ax.plot(at, shares, style.marker(colours[i]), c=colour, ms=4 + i, mfc="none")
        entries.append((artist, f"Data from {name}{style.failure_note(*left_out[i])}"))
        tallest = max(tallest, heights.max())
    marks = [ax.axvline(0, color="0.6", lw=0.8, zorder=0)]
    if criterion and not note:
        with suppress(TooManyFailures):  # The legend shows the failures.
            best = result.criterion()
            marks.append(ax.axvline(best.value, color="0.2", ls=":", lw=1.4))
            entries.append((marks[-1], f"Criterion: {best}".replace(" -", " −")))
    if data.observed is not None and not np.isfinite(data.observed):
        entries.append((ax.plot([], [], " ")[0], "Observed: impossible, so off the scale"))
    elif data.observed is not None:
        marks.append(ax.axvline(data.observed, color="black", lw=1.6, marker="v", markevery=[1]))
        entries.append((marks[-1], f"Observed: {data.observed:.3g}".replace(" -", " −")))
    free = _legend_on_top(ax, entries, fontsize)
    for mark in marks:
        mark.set_ydata([0, free])
    # Unlike set_ylim, this leaves panels that share the axis to agree on a height.
    ax.update_datalim([(0, tallest / free)])
    ax.autoscale_view()
    ax.set_ylabel("Density" if atoms is None else "Probability")
    ax.set_xlabel(delta_label(result) + note)


def _legend_on_top(ax: "Axes", entries: list[tuple[Any, str]], fontsize: str) -> float:
    """Add a legend no wider than the panel, and return the share of the height left below it."""
    for columns in (2, 1):
        place = {"loc": "upper center", "borderaxespad": 0, "columnspacing": 1.0}
        box = style.legend(ax, entries, ncols=columns, fontsize=fontsize, **place)
        extent = box.get_window_extent()
        if extent.width <= ax.bbox.width:
            break
    # The labels have yet to take their room from the panel.
    return max(1 - 1.3 * extent.height / ax.bbox.height, 0.5)


def delta_label(result: Result) -> str:
    first, second = result.names
    return style.plain(
        f"Δ {measure_name(result.record)}: {first} − {second}\n"
        f"← favours {first}      favours {second} →"
    )


def _atoms(data: Differences) -> np.ndarray | None:
    """The distinct deltas, if they are few and repeat. A histogram of those would alias."""
    tolerance = data.record.tie_tolerance
    for size in (1000, data.m):  # A subsample settles it at once for a continuous delta.
        parts = [np.unique(sample[:: max(1, len(sample) // size)]) for sample in data.samples]
        values = np.unique(np.concatenate(parts))
        if not len(values):
            return None
        values = values[np.r_[True, steps(values, tolerance)]]
        if len(values) > min(120, max(data.m / 2, 1)):
            return None
    return values


def _edges(data: Differences, bins: Any) -> np.ndarray:
    if np.ndim(bins) == 1:
        return np.histogram_bin_edges([], bins)
    samples = [sample for sample in data.samples if len(sample)]
    lower = min((s[len(s) // 2000] for s in samples), default=0.0)
    upper = max((s[-1 - len(s) // 2000] for s in samples), default=0.0)
    if bins is None:
        width = 3.5 * min(map(spread, samples), default=0.0) * data.m ** (-1 / 3)
        bins = int(np.clip((upper - lower) / width, 10, 80)) if width > 0 else 40
    return np.histogram_bin_edges([], bins, (lower, upper))
