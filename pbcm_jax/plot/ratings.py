"""Receiver operating characteristics of confidence ratings."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pbcm_jax.analysis.result import Result
from pbcm_jax.core.model.categories import as_label, laid_out
from pbcm_jax.plot import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def roc(
    result: Result,
    *,
    z: bool = False,
    ratings: Sequence[Sequence[object]] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Hits against false alarms: the real data as points, and each model's best fit as a curve.

    A model with `criteria` is drawn as they slide. Any other's fitted points are joined by lines.

    Args:
        result: A result whose real data are ratings of old items and of new, from sure-new on.
        z: Whether the axes are normal quantiles. Rates of 0 and 1 are then left out.
        ratings: For a model of two trees, the categories of old items and those of new, each from
            sure-new on, as in `[["miss", "hit"], ["cr", "fa"]]`.
    """
    from scipy.special import ndtri

    style.require_result(result)
    seen, design = result.record.observation, result.record.design
    shares = None if seen is None else seen.scaled
    if (
        seen is None
        or shares is None
        or shares.shape[:-1] != (2,)
        or not np.allclose(shares.sum(axis=1), 1)
    ):
        raise ValueError(
            "plot.roc needs real data with two rows of ratings, for old items and for new. Use "
            "informed() or uninformed(data=...)."
        )
    rows, columns = _cells(design if isinstance(design, dict) else {}, ratings, shares.shape[1])

    def cumulated(shares: np.ndarray) -> np.ndarray:
        rates = np.cumsum(shares[rows[:, None], columns][:, :0:-1], axis=1)
        return np.where(rates > 1 - 1e-12, 1, rates)

    def scaled(rates: np.ndarray) -> np.ndarray:
        return np.where((rates > 0) & (rates < 1), ndtri(rates.clip(0, 1)), np.nan) if z else rates

    ax, points = style.one_axes(ax, (4.6, 4.4)), scaled(cumulated(shares))
    [dots] = ax.plot(*points, "o", c="black", mfc="none", ms=7, zorder=3, clip_on=False)
    entries: list[tuple[Any, str]] = [(dots, "Observed")]
    for i, name in enumerate(result.names):
        if name not in seen.predicted:
            continue
        fitted, traced = cumulated(seen.predicted[name]), result.settings.get("roc", {}).get(name)
        corners = np.column_stack([[0, 0], fitted, [1, 1]])
        steps = np.arange(0, corners.shape[1] - 0.99, 0.025)
        joined = [np.interp(steps, np.arange(corners.shape[1]), each) for each in corners]
        curve = np.array(traced)[rows] if traced else np.array(joined)
        [line] = ax.plot(*scaled(curve), c=style.colour(i), ls=style.line(i), lw=1.4)
        ax.plot(*scaled(fitted), "+", c=style.colour(i), ms=6)
        entries.append((line, name))
    reach = np.nanmax(np.abs(np.append(points, 1))) + 0.5
    limits, unit = ((-reach, reach), ", as z") if z else ((0, 1), "")
    ax.plot(limits, limits, c="0.75", lw=0.8, zorder=0)
    ax.set(xlim=limits, ylim=limits, aspect="equal")
    ax.set(xlabel=f"False-alarm rate{unit}", ylabel=f"Hit rate{unit}")
    style.legend(ax, entries, loc="lower right")
    return ax


def _cells(
    design: dict[str, Any], ratings: Sequence[Sequence[object]] | None, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of new items and of old, and each one's columns from sure-new on."""
    if "categories" not in design:
        if ratings is not None:
            raise ValueError("ratings is for the data of tree_data. Leave it out.")
        return np.argsort(design.get("old", [1, 0])), np.arange(size)
    labels = [[*map(as_label, own)] for own in ratings or () if len(own) == size]
    cells, layout = laid_out(labels)
    if layout != design["categories"]:
        raise ValueError(
            "A tree's categories have no order, so plot.roc needs all their labels: those of old "
            "items and those of new, each from sure-new on, as in ratings=[['miss', 'hit'], "
            "['cr', 'fa']]."
        )
    places = np.array([[cells[label] for label in own] for own in labels[::-1]])
    return places[:, 0, 0], places[..., 1]
