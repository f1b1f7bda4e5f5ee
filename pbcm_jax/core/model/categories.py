"""Where labelled categories go in an array of counts."""

import re
import zlib
from collections.abc import Iterable


def as_label(key: object) -> str:
    """The same text for 1, 1.0 and "01"."""
    text = str(key).strip()
    return number[1] if (number := re.fullmatch(r"0*([0-9]+)(\.0+)?", text)) else text


def naturally(label: str) -> tuple[list[tuple[int, str] | str], str]:
    """So that 10 comes after 9."""
    parts = re.split(r"([0-9]+)", label)
    return [(len(p.lstrip("0")), p.lstrip("0")) if i % 2 else p for i, p in enumerate(parts)], label


def laid_out(trees: Iterable[Iterable[str]]) -> tuple[dict[str, tuple[int, int]], int]:
    """Each category's row and column, and a checksum of them that a design can hold.

    Categories are sorted by label and trees by their first, so rival files need share no order.
    """
    rows = sorted((sorted(own, key=naturally) for own in trees), key=lambda row: naturally(row[0]))
    cells = {label: (i, j) for i, row in enumerate(rows) for j, label in enumerate(row)}
    return cells, zlib.crc32(repr(rows).encode()) % 2**24  # Exact in float32.
