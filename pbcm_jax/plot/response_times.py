"""Quantiles of response times against the probabilities of their choices."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pbcm_jax.analysis.result import Result
from pbcm_jax.plot import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEAST_RESPONSES = 5  # With fewer, a choice shows only its median.
_MOST_CONDITIONS = 24
_LEGEND_ROW = 0.08  # Of the height.
_NAMED = 8  # Columns of points, up to which each is labelled.


def quantiles(
    result: Result,
    by: str | Sequence[str] | None = None,
    *,
    quantiles: Sequence[float] = (0.1, 0.3, 0.5, 0.7, 0.9),
    ax: "Axes | None" = None,
) -> "Axes":
    """The quantile-probability plot (Ratcliff and Tuerlinckx, 2002), with each model's best fit.

    Each choice in each condition is a column of points: its times' quantiles, above the share of
    trials on which it was made. A model's columns come from trials simulated at its estimates.

    Args:
        result: A result with real choices and times.
        by: The design's key for the conditions, or several. By default, all that have few values.
        ax: Where to draw.
    """
    style.require_result(result)
    seen = result.record.observation
    if seen is None or not seen.simulated_trials:
        raise ValueError(
            "plot.quantiles needs real choices and times, and this result has none. Use informed() "
            "or uninformed(data=...), with data {'choice': ..., 'rt': ...}."
        )
    real, levels = seen.data.get("response", seen.data), np.asarray(quantiles, float)
    if levels.ndim != 1 or not np.all((levels >= 0) & (levels <= 1)):
        raise ValueError(f"quantiles must be shares between 0 and 1, not {quantiles!r}.")
    conditions = _conditions(result.record.design, real, by)
    made = [real["choice"], *(trials["choice"] for trials in seen.simulated_trials.values())]
    counted = np.any(list(conditions.values()), axis=0)
    choices = np.unique(np.concatenate([each[..., counted].ravel() for each in made]))
    cells = [(name, choice) for name in conditions for choice in choices[choices >= 0]]

    def columns(trials: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        shares, times = np.zeros(len(cells)), np.full((len(cells), len(levels)), np.nan)
        for i, (name, choice) in enumerate(cells):
            chosen = trials["choice"][..., conditions[name]] == choice
            shares[i], own = chosen.mean(), trials["rt"][..., conditions[name]][chosen]
            if own.size >= _LEAST_RESPONSES:
                times[i] = np.quantile(own, levels)
            elif own.size:
                times[i, len(levels) // 2] = np.median(own)
        return shares, times

    ax = style.one_axes(ax, (6.4, 4.4))
    shares, times = columns(real)
    entries: list[tuple[Any, str]] = []
    for choice in choices[choices >= 0].astype(int):
        own = np.array([made == choice for _, made in cells])
        x, y = np.repeat(shares[own], len(levels)), times[own].ravel()
        [dots] = ax.plot(x, y, style.marker(choice), c="black", mfc="none", zorder=3)
        entries.append((dots, f"Observed, choice {choice}"))
    for name in filter(seen.simulated_trials.__contains__, result.names):
        index, (x, y) = result.names.index(name), columns(seen.simulated_trials[name])
        order = np.argsort(x, kind="stable")
        look = {
            "c": style.colour(index),
            "ls": style.line(index),
            "lw": 1.1,
            "marker": "+x"[index % 2],
        }
        entries.append((ax.plot(x[order], y[order], **look)[0], name))
    if len(conditions) > 1 and len(cells) <= _NAMED:
        _label(ax, [name for name, _ in cells], shares, times)
    shown = ", ".join(f"{level:g}" for level in levels)
    ax.set(
        xlim=(-0.03, 1.03),
        xlabel="Probability of the choice",
        ylabel=f"Time, s (quantiles {shown})",
    )
    bottom, top = ax.get_ylim()
    ax.set_ylim(bottom, top + _LEGEND_ROW * -(-len(entries) // 2) * (top - bottom))
    style.legend(ax, entries, loc="upper center", ncols=2)
    return ax


def _label(ax: "Axes", names: list[str], shares: np.ndarray, times: np.ndarray) -> None:
    """Name the columns above the axes, each clear of the one before."""
    places, place = {}, -1.0
    for i in np.argsort(shares, kind="stable"):
        if not np.isnan(times[i]).all():
            places[i] = place = max(shares[i], place + 0.035)
    for rank, i in enumerate(reversed(places)):
        x, top = min(places[i], 1.02 - 0.035 * rank), ax.get_xaxis_transform()
        ax.annotate(
            style.plain(names[i]),
            (shares[i], 1),
            (x, 1.04),
            xycoords=top,
            arrowprops={"arrowstyle": "-", "color": "0.6", "relpos": (0.5, 0), "shrinkA": 0},
            rotation=90,
            ha="center",
            va="bottom",
            fontsize="x-small",
        )


def _conditions(design: Any, real: Mapping[str, np.ndarray], by: Any) -> dict[str, np.ndarray]:
    """The trials that count, by the name of their condition."""
    shape, given = real["choice"].shape, design if isinstance(design, Mapping) else {}
    columns = {key: value for key, value in given.items() if np.shape(value) == shape}
    counted = ~np.isnan(real["choice"]) & (columns.pop("mask", True) != 0)
    if by is None:
        by = [k for k, v in columns.items() if 1 < len(np.unique(v[counted])) <= _NAMED]
    keys = [by] if isinstance(by, str) else list(by)
    for key in keys:
        if key not in columns:
            raise ValueError(
                f"by: the design has no entry {key!r} with a value for each trial. Choose from "
                f"{list(columns)}."
            )
    table = np.stack([np.zeros(shape), *(columns[key] for key in keys)], axis=-1)
    rows = np.unique(table[counted], axis=0)
    if len(rows) > _MOST_CONDITIONS:
        raise ValueError(
            f"by: {keys} make {len(rows)} conditions, and at most {_MOST_CONDITIONS} can be drawn. "
            "Name fewer keys, or add a column of bins to the design."
        )
    names = [", ".join(f"{k} {v:.10g}" for k, v in zip(keys, row[1:], strict=True)) for row in rows]
    return {
        name: counted & np.all(table == row, axis=-1) for name, row in zip(names, rows, strict=True)
    }
