"""Figures over a model's parameters: their recovery, and where the model is mimicked."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pbcm_jax.analysis.checks import model_index
from pbcm_jax.analysis.decisions.rules import Rule, by_penalty, penalties_of
from pbcm_jax.analysis.display.frames import scalar_columns, stored_parameters
from pbcm_jax.analysis.estimate import proportion
from pbcm_jax.analysis.failures import check_rate
from pbcm_jax.analysis.parameter_recovery import ParameterRecovery
from pbcm_jax.analysis.result import Result
from pbcm_jax.plot import style
from pbcm_jax.plot.matrices import heat_map

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DOTS = 3000


def _recovery_of(result: Result | ParameterRecovery, model: str | None) -> ParameterRecovery:
    if isinstance(result, ParameterRecovery):
        return result
    style.require_result(result)
    return result.parameter_recovery(model)


def _require_label(label: str, known: Sequence[str], argument: str) -> None:
    if label not in known:
        raise ValueError(f"{argument}: there is no parameter {label!r}. Choose from {list(known)}.")


def recovery(
    result: Result | ParameterRecovery,
    model: str | None = None,
    *,
    parameters: str | Sequence[str] | None = None,
    ax: Any = None,
) -> Any:
    """Fitted against generating values, one panel per parameter. Returns the array of axes.

    Args:
        result: A result, or its `parameter_recovery()`.
        model: The model, unless it is the only one.
        parameters: The labels to draw, such as "a" or "w[0]". By default, all.
        ax: An array of axes, one per parameter.
    """
    found = _recovery_of(result, model)
    labels = [parameters] if isinstance(parameters, str) else list(parameters or found.fitted)
    for label in labels:
        _require_label(label, list(found.fitted), "parameters")
    ax, panels = style.many_axes(ax, len(labels), (2.9, 3.0))
    for panel, label in zip(map(style.one_axes, panels), labels, strict=True):
        true, fitted = found.generating[label][:_DOTS], found.fitted[label][:_DOTS]
        alpha = min(0.8, 12 / math.sqrt(len(true)))
        panel.plot(true, fitted, "o", c=style.colour(0), ms=2.5, mew=0, alpha=alpha)
        panel.axline((true[0], true[0]), slope=1, color="black", lw=0.9)
        r, title = found.correlation[label], f"RMSE {found.rmse[label].value:.2g}"
        title = title if math.isnan(r.value) else f"r = {r.value:.2f}, {title}"
        panel.set_title(title + style.failure_note(found.failed), fontsize="medium")
        panel.set(xlabel=style.plain(f"Generating {label}"), ylabel=style.plain(f"Fitted {label}"))
    return ax


def trade_offs(
    result: Result | ParameterRecovery, model: str | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """The correlations between the estimation errors of a model's parameters."""
    found = _recovery_of(result, model)
    side = min(2.6 + 0.5 * len(found.fitted), 9)
    ax = style.one_axes(ax, (side, side))
    values, errors = found.trade_offs, found.trade_off_errors
    heat_map(ax, values, errors, list(found.fitted), 2, cmap="RdBu_r", vmin=-1)
    title = f"Correlation of errors: {found.name}{style.failure_note(found.failed)}"
    ax.set_title(style.plain(title), fontsize="medium")
    return ax


def mimicry(
    result: Result,
    model: str,
    x: str | None = None,
    y: str | None = None,
    *,
    rule: Rule = "nominal",
    bins: int | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Where in a model's parameter space its data are given to a rival.

    Args:
        result: A result that kept its parameters, usually from `uninformed`.
        model: The generating model.
        x: A parameter's label, such as "a" or "w[0]". Alone, it gives a curve with error bars. If
            it is left out, x and y are the first two that vary.
        y: A second parameter, for a map. Cells with fewer than 5 data sets are blank.
        rule: "nominal", "aic", "bic" or penalties, as in `Result.confusion`.
        bins: The number of bins per parameter.
        ax: Where to draw.
    """
    style.require_result(result)
    record, g = result.record, model_index(result.names, model, "model")
    name = result.names[g]
    if isinstance(rule, str) and rule not in ("nominal", "aic", "bic"):
        raise ValueError(f"rule must be 'nominal', 'aic', 'bic' or penalties here; got {rule!r}.")
    columns = scalar_columns(stored_parameters(record, "plot.mimicry")[0][name])
    usable = ~result.failed[g].any(axis=1)
    failed = int((~usable).sum())
    check_rate(record, "mimicry plot", name, failed / result.m, 0.5 / math.sqrt(result.m))
    labels = _chosen_labels({k: values[usable] for k, values in columns.items()}, x, y, name)
    wins = by_penalty(record, penalties_of(record, rule)[0])(slice(None))
    lost, places = 1 - wins[g, g, usable], [columns[label][usable] for label in labels]
    rivals = [other for other in result.names if other != name]
    caption = style.plain(f"P({rivals[0] if len(rivals) == 1 else 'a rival'} chosen)")

    ax = style.one_axes(ax, (5.4, 4.0))
    if len(labels) == 1:
        _curve(ax, places[0], lost, bins or int(np.clip(len(lost) // 80, 2, 25)))
        ax.set_ylabel(caption)
    else:
        _map(ax, places, lost, bins or int(np.clip(math.sqrt(len(lost) / 25), 2, 30)), caption)
        ax.set_ylabel(style.plain(labels[1]))
    ax.set_xlabel(style.plain(labels[0]))
    ax.set_title(style.plain(f"Data from {name}{style.failure_note(failed)}"), fontsize="medium")
    return ax


def _chosen_labels(
    columns: dict[str, np.ndarray], x: str | None, y: str | None, name: str
) -> list[str]:
    varying = [label for label, values in columns.items() if np.ptp(values) > 0]
    if not varying:
        raise ValueError(f"model: no parameter of {name} varies in this run. Use a wider prior.")
    given = {argument: label for argument, label in (("x", x), ("y", y)) if label is not None}
    for argument, label in given.items():
        _require_label(label, varying, argument)
    return list(given.values()) or varying[:2]


def _curve(ax: "Axes", values: np.ndarray, lost: np.ndarray, bins: int) -> None:
    # Cutting at quantiles evens out the errors, and keeps equal values together.
    which = np.digitize(values, np.quantile(values, np.linspace(0, 1, bins + 1)[1:-1]))
    n, total, place = (np.bincount(which, weights) for weights in (None, lost, values))
    rates = [proportion(*cell) for cell in zip(total[n > 0], n[n > 0], strict=True)]
    means, errors = [rate.value for rate in rates], [rate.se for rate in rates]
    ax.errorbar(place[n > 0] / n[n > 0], means, errors, fmt="o-", c=style.colour(0), ms=4, lw=1.2)
    ax.set_ylim(-0.02, 1.02)


def _map(ax: "Axes", places: list[np.ndarray], lost: np.ndarray, bins: int, caption: str) -> None:
    n, across, up = np.histogram2d(places[0], places[1], bins)
    total = np.histogram2d(places[0], places[1], [across, up], weights=lost)[0]
    rate = np.ma.masked_where(n < 5, total / np.maximum(n, 1))
    mesh = ax.pcolormesh(across, up, rate.T, cmap="viridis", vmin=0, vmax=1)
    # An inset belongs to these axes, so the rest of the caller's figure is left alone.
    bar = ax.inset_axes((1.03, 0, 0.04, 1))
    ax.figure.colorbar(mesh, cax=bar, label=caption)
