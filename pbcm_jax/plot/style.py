"""What the figures share: colours, axes and safe text."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pbcm_jax.analysis.result import Result
from pbcm_jax.analysis.totals import is_biased

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.legend import Legend

# Okabe and Ito's colours. Line styles and markers repeat the distinction for print in grey.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")
_LINES = ("-", "--", "-.", ":")
_MARKERS = "os^Dv<>"


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def colours(count: int) -> list[Any]:
    """For areas, which have no line style to tell a repeated colour by."""
    from matplotlib import colormaps

    return (
        [*_COLOURS[:count]]
        if count <= len(_COLOURS)
        else [colormaps["tab20"](i % 20) for i in range(count)]
    )


def line(index: int) -> Any:
    return _LINES[index % len(_LINES)]


def marker(index: int) -> str:
    return _MARKERS[index % len(_MARKERS)]


def plain(text: object) -> str:
    """A user's text, escaped so that matplotlib does not read it as a formula."""
    return str(text).replace("$", r"\$")


def require_result(result: Any) -> None:
    if not isinstance(result, Result):
        raise TypeError(
            f"result must be a Result, not a {type(result).__name__}. From a group, take one "
            "participant or its .total."
        )


def as_tested(result: Result) -> tuple[Result, str]:
    """The replicates that a verdict uses, and a line for the axis if they are a group's total."""
    if not is_biased(result.record):
        return result, ""
    if result.record.double_gof is None:
        return result, "\n(biased sums: no basis for a verdict)"
    return result._reference, "\n(sums corrected for bias)"


def one_axes(ax: "Axes | None", size: tuple[float, float] = (6.0, 3.8)) -> "Axes":
    """The given axes, or those of a new figure."""
    if ax is None:
        import matplotlib.pyplot as plt

        _, ax = plt.subplots(figsize=size, layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def many_axes(ax: Any, count: int, size: tuple[float, float]) -> tuple[Any, list["Axes"]]:
    """What to return, and `count` panels: the given axes, or a new grid of panels of this size."""
    if ax is not None:
        panels = list(np.ravel(ax))
        if len(panels) < count:
            raise ValueError(
                f"ax: this figure has {count} panels, and {len(panels)} axes were given. Pass an "
                "array from plt.subplots(), or leave ax out."
            )
        return ax, panels[:count]
    import matplotlib.pyplot as plt

    columns = count if count <= 3 else math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    figure = plt.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    panels = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    return np.array(panels), panels


def legend(ax: "Axes", entries: Sequence[tuple[Any, str]], **options: Any) -> "Legend":
    """A legend of (artist, text). The texts go in last, as one that starts with _ is dropped."""
    options.setdefault("frameon", False)
    options.setdefault("fontsize", "small")
    box = ax.legend([artist for artist, _ in entries], ["-"] * len(entries), **options)
    for text, (_, label) in zip(box.get_texts(), entries, strict=True):
        text.set_text(plain(label))
    return box


def failure_note(failed: int, impossible: int = 0) -> str:
    """What a figure leaves out."""
    parts = [f"{failed:,} failed"] * bool(failed)
    parts += [f"{impossible:,} impossible for the rival"] * bool(impossible)
    return f" ({', '.join(parts)})" if parts else ""
