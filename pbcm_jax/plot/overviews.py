"""Figures of many comparisons at once: every pair of models, or every participant."""

from collections.abc import Mapping
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from pbcm_jax.analysis.group import shared_names
from pbcm_jax.analysis.result import Result
from pbcm_jax.plot import style
from pbcm_jax.plot.histograms import delta_label, draw_differences

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def pairs(result: Result, *, ax: Any = None) -> Any:
    """The difference distributions of every pair of models. Returns the array of axes.

    Args:
        result: A result of K models. Each keeps its colour in all panels.
        ax: An array of K (K - 1) / 2 axes.
    """
    style.require_result(result)
    if len(result.names) < 2:
        result._differences("plot.pairs")
    indices = list(combinations(range(len(result.names)), 2))
    ax, panels = style.many_axes(ax, len(indices), (4.2, 3.1))
    for panel, (i, j) in zip(panels, indices, strict=True):
        _panel(panel, result.pair(result.names[i], result.names[j]), (i, j))
    return ax


def participants(
    results: Mapping[Any, Result], a: str | None = None, b: str | None = None, *, ax: Any = None
) -> Any:
    """The difference distributions of each participant. Returns the array of axes.

    Args:
        results: A group's results.
        a: The first model. With two models, both names may be left out.
        b: The second model.
        ax: An array of axes, one per participant.
    """
    compared = _pairs_by_participant(results, a, b)
    ax, panels = style.many_axes(ax, len(compared), (4.2, 3.1))
    for panel, (who, pair) in zip(panels, compared.items(), strict=True):
        _panel(panel, pair, (0, 1))
        panel.set_title(style.plain(who), fontsize="medium")
    return ax


def group(
    results: Mapping[Any, Result],
    a: str | None = None,
    b: str | None = None,
    *,
    ax: "Axes | None" = None,
) -> "Axes":
    """One row per participant: the observed delta, and the middle 50% and 95% under each model.

    The arguments are those of `participants`, with a single `ax`.
    """
    compared = _pairs_by_participant(results, a, b)
    ax = style.one_axes(ax, (6.0, 1.8 + min(0.4, max(0.15, 8 / len(compared))) * len(compared)))
    entries, labels = {}, []
    for row, (who, pair) in enumerate(compared.items()):
        data, left_out = pair._differences("plot.group").drawable()
        labels.append(f"{who}{style.failure_note(*np.sum(left_out, axis=0))}")
        for i, sample in enumerate(data.samples):
            if not len(sample):
                continue
            ends, y = np.quantile(sample, [0.025, 0.25, 0.75, 0.975]), [row + 0.3 * i - 0.15] * 2
            [whisker] = ax.plot(ends[[0, 3]], y, c=style.colour(i), ls=style.line(i), lw=1.2)
            ax.plot(ends[1:3], y, c=style.colour(i), lw=4, solid_capstyle="butt")
            entries[i] = (whisker, f"Data from {pair.names[i]}")
        if data.observed is not None and not np.isfinite(data.observed):
            labels[-1] += " (observed off the scale)"
        elif data.observed is not None:
            [mark] = ax.plot(data.observed, row, "D", c="black", ms=4.5, zorder=3)
            entries[2] = (mark, "Observed")
    ax.axvline(0, color="0.6", lw=0.8, zorder=0)
    ax.set_yticks(range(len(labels)), map(style.plain, labels))
    ax.set(ylim=(len(labels) - 0.4, -0.6), xlabel=delta_label(pair), ylabel="Participant")
    ordered = [entries[i] for i in sorted(entries)]
    style.legend(ax, ordered, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    return ax


def _pairs_by_participant(results: Any, a: str | None, b: str | None) -> dict[Any, Result]:
    if not isinstance(results, Mapping):
        raise TypeError(
            "results must map participants to results, as informed_group() returns. For one "
            "result, use plot.differences."
        )
    shared_names(results)
    return {who: one._two(a, b, "This plot") for who, one in results.items()}


def _panel(ax: "Axes", pair: Result, colours: tuple[int, int]) -> None:
    draw_differences(style.one_axes(ax), pair, colours, criterion=False, fontsize="x-small")
    ax.xaxis.label.set_fontsize("small")
