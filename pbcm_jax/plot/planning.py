"""Recovery against the design."""

from numbers import Real
from typing import TYPE_CHECKING

import numpy as np

from pbcm_jax.analysis.estimate import Z95
from pbcm_jax.analysis.planning import DesignComparison, OptimizedDesign, SampleSize
from pbcm_jax.plot import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def power(
    result: DesignComparison | SampleSize | OptimizedDesign,
    *,
    target: float | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Each model's recovery under each design, with 95% intervals for Monte Carlo error.

    Labels that are numbers give curves with bands, and other labels give points with bars.

    Args:
        result: From `compare_designs`, `sample_size`, `optimize_design`, a result's `group_size`,
            or its `group_recovery` of several sizes.
        target: A recovery to mark. A sample size brings its own.
    """
    comparison = getattr(result, "curve", getattr(result, "comparison", result))
    if not isinstance(comparison, DesignComparison):
        raise TypeError(
            "result must come from compare_designs, sample_size, optimize_design, group_size or "
            f"group_recovery of a list of sizes, not be a {type(result).__name__}."
        )
    target = getattr(result, "target", None) if target is None else target
    if target is not None and not (isinstance(target, Real) and 0 < float(target) < 1):
        raise ValueError(f"target must be a probability between 0 and 1, not {target!r}.")
    ax = style.one_axes(ax)
    entries = _draw_rates(ax, comparison)
    if target is not None:
        entries.append((ax.axhline(target, c="0.45", lw=0.9, zorder=0), f"Target: {target:g}"))
    if isinstance(result, SampleSize):
        entries.append((ax.axvline(int(result), c="black", ls=":", lw=1.2), f"n = {int(result):,}"))
    ax.set(xlabel=style.plain(comparison.label), ylabel="Probability of recovery")
    bottom, top = ax.get_ylim()
    ax.set_ylim(max(bottom, -0.01), min(top, 1 + 0.02 * (1 - bottom)))
    style.legend(ax, entries)
    return ax


def _draw_rates(ax: "Axes", comparison: DesignComparison) -> list[tuple[object, str]]:
    labels = list(comparison)
    positions = labels == list(range(len(labels))) and comparison.label == "design"
    numeric = len(labels) > 1 and not positions and all(isinstance(x, Real) for x in labels)
    labels = sorted(labels) if numeric else labels
    x = np.array(labels if numeric else range(len(labels)), float)
    entries: list[tuple[object, str]] = []
    for i, name in enumerate(comparison.names):
        rates = [comparison[label][i, i] for label in labels]
        spans = Z95 * np.array([comparison[label].errors[i, i] for label in labels])
        low, high = np.clip([rates - spans, rates + spans], 0, 1)
        colour, shift = style.colour(i), 0.3 * ((i + 0.5) / len(comparison.names) - 0.5)
        places = x if numeric else x + shift
        if numeric:
            ax.fill_between(x, low, high, color=colour, alpha=0.2, lw=0)
        else:
            ax.vlines(places, low, high, color=colour)
        dashes = style.line(i) if numeric else "none"
        [curve] = ax.plot(places, rates, c=colour, ls=dashes, marker=style.marker(i), ms=4.5)
        entries.append((curve, f"Data from {name}"))
    if not numeric:
        ax.set_xticks(x, [style.plain(label) for label in labels])
        ax.set_xlim(-0.5, len(x) - 0.5)
    elif x[0] > 0 and x[-1] > 12 * x[0]:
        from matplotlib.ticker import LogLocator

        ax.set_xscale("log")
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if x[-1] < 300 * x[0] else (1,)))
        ax.xaxis.set_major_formatter("{x:,.10g}")
        ax.xaxis.set_minor_formatter("")
    return entries
