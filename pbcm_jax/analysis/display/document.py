"""Reports as a list of blocks, shown as plain text or as HTML."""

import html
import textwrap
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Heading(NamedTuple):
    text: str


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1  # How many leading columns hold words rather than figures.


Block = Heading | Table | str


class Printable:
    """Gives a class `print`, `repr` and notebook display from its `_blocks`."""

    def _blocks(self) -> list[Block]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n".join(_as_text(block) for block in self._blocks()).lstrip("\n")

    def _repr_html_(self) -> str:
        body = "\n".join(_as_html(block) for block in self._blocks())
        # These classes keep MathJax from reading a name with dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore" style="max-width:60em">\n{body}\n</div>'


def or_reason(section: Callable[[], list[Block]]) -> list[Block]:
    """A section, or the reason why it is refused: printing never raises."""
    try:
        return section()
    except ValueError as refusal:
        return [str(refusal)]


def _as_text(block: Block) -> str:
    if isinstance(block, Heading):
        return f"\n{block.text}"
    if isinstance(block, str):
        return textwrap.fill(
            block, 88, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
        )
    lines = [block.header, *block.rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    specs = [f"{'<' if i < block.labels else '>'}{width}" for i, width in enumerate(widths)]
    return "\n".join("    " + "   ".join(map(format, line, specs)).rstrip() for line in lines)


def _as_html(block: Block) -> str:
    if isinstance(block, Heading):
        return f"<h4>{html.escape(block.text)}</h4>"
    if isinstance(block, str):
        return f"<p>{html.escape(block)}</p>"

    def row(cells: Sequence[str], tag: str) -> str:
        sides = ["left" if i < block.labels else "right" for i in range(len(cells))]
        inner = (
            f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
            for side, cell in zip(sides, cells, strict=True)
        )
        return f"<tr>{''.join(inner)}</tr>"

    body = "".join(row(cells, "td") for cells in block.rows)
    return f"<table><thead>{row(block.header, 'th')}</thead><tbody>{body}</tbody></table>"
