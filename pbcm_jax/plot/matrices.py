"""Matrices drawn as annotated heat maps."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pbcm_jax.analysis.decisions.confusion import Confusion
from pbcm_jax.analysis.decisions.rules import Rule
from pbcm_jax.analysis.result import Result
from pbcm_jax.plot import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def confusion(
    result: Result | Confusion,
    rule: Rule = "nominal",
    *,
    inverse: bool = False,
    ax: "Axes | None" = None,
) -> "Axes":
    """The K x K confusion matrix, with the error of each rate.

    Args:
        result: A result of any number of models, or a matrix such as `group_recovery` gives.
        rule: As in `Result.confusion`.
        inverse: Show P(generating | chosen), whose columns sum to 1.
        ax: Where to draw.
    """
    if not isinstance(result, Confusion):
        style.require_result(result)
    matrix = result if isinstance(result, Confusion) else result.confusion(rule)
    rates = matrix.inverse() if inverse else matrix
    side = 2.4 + 0.65 * len(result.names)
    ax = style.one_axes(ax, (side + 0.6, side))
    heat_map(ax, rates.values, rates.errors, result.names, rates.decimals, cmap="Blues", vmin=0)
    failed = np.rint(matrix.failed * matrix.m).astype(int)
    labels = (name + style.failure_note(n) for name, n in zip(result.names, failed, strict=True))
    ax.set_yticks(range(len(failed)), map(style.plain, labels))
    ax.set(xlabel="Chosen model", ylabel="Generating model")
    shown = "P(generating | chosen)" if inverse else "P(chosen | generating)"
    ax.set_title(f"{shown}\n{textwrap.fill(matrix.rule, 45)}", fontsize="medium")
    return ax


def heat_map(
    ax: "Axes",
    values: np.ndarray,
    errors: np.ndarray,
    labels: Sequence[str],
    decimals: int,
    **colours: Any,
) -> None:
    ax.imshow(values, vmax=1, **colours)
    size = len(labels)
    for (row, column), value in np.ndenumerate(values if size <= 12 else np.empty((0, 0))):
        text = "–" if np.isnan(value) else f"{value:z.{decimals}f}"
        if size <= 8 and errors[row, column] > 0:
            text += f"\n± {errors[row, column]:.{decimals}f}"
        ink = "white" if abs(value) > 0.6 else "black"
        font = "medium" if size <= 3 else "small"
        ax.text(column, row, text, ha="center", va="center", color=ink, fontsize=font)
    names = [style.plain(label) for label in labels]
    crowded = size > 2 and max(map(len, names)) > 7
    slant: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(range(size), names, **(slant if crowded else {}))
    ax.set_yticks(range(size), names)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
