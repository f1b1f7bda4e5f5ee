"""A table's columns as numbers, with errors that name the cell."""

import difflib
import math
import unicodedata
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

_TRUTH = {"true": 1, "false": 0, "yes": 1, "no": 0, "correct": 1, "incorrect": 0}
_SUMMARIES = {
    "total",
    "totals",
    "grand total",
    "subtotal",
    "all",
    "overall",
    "sum",
    "mean",
    "average",
}
_EMPTY_TO_PANDAS = {"None", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "NaN", "nan"}


class Columns:
    """The rows of a DataFrame that are not empty. A blank cell is NaN, or the label None."""

    def __init__(self, table: Any, labels: Mapping[Hashable, Any] | None) -> None:
        if not (hasattr(table, "columns") and hasattr(table, "iloc")):
            raise TypeError(
                f"table must be a pandas DataFrame, not {type(table).__name__}. "
                "Read a file with pandas.read_csv, or wrap a dict in pandas.DataFrame."
            )
        if not isinstance(labels, Mapping | None):
            raise TypeError(
                "labels must map columns to their labels, as in {'choice': ['left', 'right']}."
            )
        empty = np.arange(len(table))
        for i in range(table.shape[1]):
            empty = empty[_blank(table.iloc[empty, i])]
        # In a table of one column, an empty row is a missing response.
        kept = np.setdiff1d(np.arange(len(table)), empty if table.shape[1] > 1 else [])
        if not kept.size:
            raise ValueError("table has no rows. Check how it was read or filtered.")
        self.table = table.iloc[kept]
        self._labels: dict[int, dict[Any, float]] = {}
        for name, given in (labels or {}).items():
            if (position := self._position(name)) in self._labels:
                raise ValueError(f"labels has two entries for column {name!r}. Keep one.")
            self._labels[position] = _codes(name, given)

    def __len__(self) -> int:
        return len(self.table)

    def labels(self, name: Hashable) -> dict[Any, float] | None:
        """The number for each of a column's labels, however either spells the column."""
        return self._labels.get(self._position(name))

    def column(self, name: Hashable) -> Any:
        return self.table.iloc[:, self._position(name)]

    def _position(self, name: Hashable) -> int:
        names = [_tidy(entry) for entry in self.table.columns]
        if names.count(_tidy(name)) == 1:
            return names.index(_tidy(name))
        alike = [i for i, entry in enumerate(names) if _folded(entry) == _folded(_tidy(name))]
        if len(alike) == 1:
            return alike[0]
        if alike:
            raise ValueError(f"table has two columns named like {name!r}. Drop or rename one.")
        folded = {str(entry).casefold(): entry for entry in names}
        close = difflib.get_close_matches(str(name).casefold(), folded, n=1)
        remedy = f"Did you mean {folded[close[0]]!r}?" if close else "Correct the name."
        if len(names) == 1 or any(str(entry).startswith("Unnamed: 1") for entry in names):
            remedy = "If the file was misread, give pandas its separator (sep=) or skiprows=."
        raise ValueError(f"table has no column {name!r}. It has {names}. {remedy}")

    def row(self, position: int) -> str:
        label = self.table.index[position]
        if self.table.index.is_unique:
            return f"row {_tidy(label)!r}"
        return f"a row labelled {_tidy(label)!r}"

    def refuse(self, name: Hashable, bad: np.ndarray, cause: str) -> None:
        """Raise for the first bad cell of a column, if there is one."""
        if not bad.any():
            return
        first, others = int(np.argmax(bad)), int(bad.sum()) - 1
        cell = self.column(name).iloc[first : first + 1]
        content = "is empty" if _blank(cell)[0] else f"holds {_tidy(cell.iloc[0])!r}"
        more = f" (and {others:,} more)" if others else ""
        raise ValueError(f"table: column {name!r} {content} in {self.row(first)}{more}, {cause}")

    def numbers(self, name: Hashable, *, truth: bool = False) -> np.ndarray:
        """The column as floats, or as its labels' codes. With `truth`, 'yes' is 1 and so on."""
        column, codes = self.column(name), self.labels(name)
        index, distinct = column.factorize()
        read = [_number(_tidy(entry), codes, truth) for entry in distinct]
        stray = np.array([value is None for value in read] + [False])[index]
        if codes:
            cause = f"which is none of its labels, {list(codes)}. Correct it, or add the label."
        else:
            cause = (
                f"which is not a finite number. Correct it, give labels={{{name!r}: [...]}} for "
                "categories, or tell pandas.read_csv of it with na_values=, decimal= or thousands=."
            )
        self.refuse(name, stray, cause)
        for label in sorted(_EMPTY_TO_PANDAS.intersection(codes or ()) - set(distinct)):
            cause = (
                f"which may have been {label!r} until pandas read it. Label the empty cells as "
                "None, or read the file with keep_default_na=False."
            )
            self.refuse(name, (index < 0) & (None not in (codes or ())), cause)
        return np.array([*read, _number("", codes, truth)], float)[index]

    def ranks(self, name: Hashable) -> np.ndarray:
        """Numbers that sort as the column does, which may also hold times."""
        column = self.column(name)
        if column.dtype.kind in "mM":
            return column.rank(method="dense").to_numpy(float, na_value=math.nan)
        return self.numbers(name)

    def identities(self, name: Hashable) -> tuple[np.ndarray, list[Any]]:
        """Each row's place in a sorted list of the column's distinct entries, and that list."""
        self.refuse(name, _blank(self.column(name)), "so the row is nobody's. Fill it in.")
        index, distinct = self.column(name).factorize()
        entries = [_tidy(entry) for entry in distinct]
        alike: dict[Any, Any] = {}
        for entry in entries:
            if (twin := alike.setdefault(_identity(entry), entry)) != entry:
                raise ValueError(
                    f"table: column {name!r} holds both {twin!r} and {entry!r}. Spell one "
                    "participant in one way, or make the names of two differ by more."
                )
        names = [alike[key] for key in sorted(alike, key=_numbers_first)]
        places = {entry: place for place, entry in enumerate(names)}
        rows = np.array([places[entry] for entry in entries])[index]
        summary = np.array([str(entry).casefold().rstrip(":") in _SUMMARIES for entry in names])
        if len(names) > 1:
            cause = "which reads as a summary of other rows. Drop it, or rename the participant."
            self.refuse(name, summary[rows], cause)
        # Any text can name a participant, but one row of text among numbers is a slip or a total.
        sizes = np.bincount(rows)
        numeric = np.array([isinstance(_folded(str(entry)), int | float) for entry in names])
        if numeric.any() and sizes[numeric].max() > 1:
            cause = "and in no other, while the participants are numbered. Correct or drop the row."
            self.refuse(name, (~numeric & (sizes == 1))[rows], cause)
        return rows, names


def _blank(column: Any) -> np.ndarray:
    blank = column.isna().to_numpy(bool)
    if column.dtype.kind == "O":
        return blank | np.array([isinstance(x, str) and not x.strip() for x in column], bool)
    return blank


def _tidy(entry: Any) -> Any:
    """Text composed and unpadded, and a plain int for the 3.0 that empty rows turn a 3 into."""
    entry = entry.item() if isinstance(entry, np.generic) else entry
    if isinstance(entry, float) and entry.is_integer():
        return int(entry)
    return unicodedata.normalize("NFC", entry.strip()) if isinstance(entry, str) else entry


def _folded(entry: Any) -> Any:
    """What is left of an entry without its case, or its spelling as a number or a boolean."""
    if not isinstance(entry, str):
        return entry
    try:
        value = float(entry.replace("_", "?"))  # Python would read 1_2 as 12.
    except ValueError:
        return {"true": 1, "false": 0}.get(entry.casefold(), entry.casefold())
    if entry.isdecimal():
        return int(entry)  # A long identifier would lose digits as a float.
    return value if math.isfinite(value) else entry.casefold()


def _identity(entry: Any) -> Any:
    """As `_folded`, except that as text 1.1 and 1.10 are two people, such as of one family."""
    folded = _folded(entry)
    is_fraction = isinstance(folded, float) and not folded.is_integer()
    return str(entry) if is_fraction and isinstance(entry, str) else folded


def _numbers_first(entry: Any) -> tuple[bool, Any]:
    is_number = isinstance(entry, int | float)
    return not is_number, entry if is_number else str(entry)


def _codes(name: Hashable, given: Any) -> dict[Any, float]:
    import pandas as pd

    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        listed = isinstance(given, list | tuple | range | np.ndarray)
        pairs = [(label, code) for code, label in enumerate(given if listed else ())]
    blanks = _blank(pd.Series([label for label, _ in pairs], dtype=object))
    codes = {
        None if blank else _tidy(label): _tidy(code)
        for (label, code), blank in zip(pairs, blanks, strict=True)
    }
    numeric = all(isinstance(code, int | float) for code in codes.values())
    if not (codes and numeric and len(codes) == len(pairs)):
        raise ValueError(
            f"labels[{name!r}] must be a list of distinct labels, which are coded from 0, or a "
            f"dict from each label to its number, not {given!r}."
        )
    return codes


def _number(entry: Any, codes: dict[Any, float] | None, truth: bool) -> float | None:
    """NaN for a blank that has no label, and None for what cannot be read."""
    if isinstance(entry, str) and not entry:
        return (codes or {}).get(None, math.nan)
    if codes:
        matches = set()
        for label, code in codes.items():
            fold = _identity if isinstance(label, str) and isinstance(entry, str) else _folded
            if fold(label) == fold(entry):
                matches.add(code)
        return codes.get(entry, matches.pop() if len(matches) == 1 else None)
    if isinstance(entry, str):
        entry = _TRUTH.get(entry.casefold(), _folded(entry)) if truth else _folded(entry)
    try:
        value = math.nan if isinstance(entry, str) else float(entry)
    except TypeError:
        return None
    return value if math.isfinite(value) else None
