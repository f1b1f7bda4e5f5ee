"""The lines of `.eqn`, `.model`, restriction and `.mdt` files."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pbcm_jax.models.trees.expressions import MOST_TERMS, NAME, Term, parse

_MOST_BYTES = 2**24


class Line(NamedTuple):
    source: str
    number: int
    text: str

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.source}, line {self.number}, {self.text[:80]!r}: {problem}.")


class Branch(NamedTuple):
    line: Line
    tree: str
    category: str
    terms: list[Term]


def lines_of(text: str, source: str) -> list[Line]:
    return [Line(source, i, line.strip()) for i, line in enumerate(text.splitlines(), 1)]


def read(path: Any) -> list[Line]:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Give the path of a file, not {path!r}.")
    path = Path(path).expanduser()
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path.name} is over the limit of {_MOST_BYTES // 2**20} MiB.")
    # Only a title is likely to be in another encoding. Old editors end a file with Ctrl-Z.
    return lines_of(path.read_text("utf-8-sig", "backslashreplace").rstrip("\x1a"), path.name)


def without_comments(lines: list[Line]) -> Iterator[Line]:
    """An empty line stays, since it ends a `.model`'s tree."""
    kept = (line for line in lines if not line.text.startswith("#"))
    return (line._replace(text=line.text.partition("#")[0].strip()) for line in kept)


def eqn_branches(lines: list[Line]) -> list[Branch]:
    """Each line is a tree, a category and a probability."""
    rows = [(line, line.text.split(maxsplit=2)) for line in without_comments(lines) if line.text]
    if rows and not _is_branch(rows[0][1], [fields for _, fields in rows[1:]]):
        del rows[0]
    for line, fields in rows:
        if len(fields) < 3:
            raise line.error("give a tree, a category and a probability, with spaces between")
    return _branches([(line, *fields) for line, fields in rows])


def _is_branch(first: list[str], others: list[list[str]]) -> bool:
    """Most programs skip the first line, so it may be a count or a title, or after all a branch."""
    if len(first) < 3:
        return False
    if any(first[0] == fields[0] for fields in others):
        return not re.fullmatch(rf"{NAME}(\s+\w+)+", first[2])
    names = {name for fields in others for name in re.findall(NAME, fields[-1])}
    return first[2] in names or bool(re.search(r"\*|\(\s*1\s*-", first[2]))


def model_branches(lines: list[Line]) -> list[Branch]:
    """Each line is a category, and an empty one ends a tree. Both are numbered from 1."""
    rows: list[tuple[Any, ...]] = []
    trees, within = 0, False
    for line in without_comments(lines):
        trees, within = trees + (bool(line.text) and not within), bool(line.text)
        rows += [(line, str(trees), str(len(rows) + 1), line.text)] * within
    return _branches(rows)


def _branches(rows: list[tuple[Any, ...]]) -> list[Branch]:
    branches, count = [], 0
    for line, tree, category, text in rows:
        try:
            branches.append(Branch(line, tree, category, parse(text)))
        except ValueError as error:
            raise line.error(str(error)) from None
        if (count := count + len(branches[-1].terms)) > MOST_TERMS:
            raise line.error(f"the model is over the limit of {MOST_TERMS:,} branches")
    return branches


def mdt_sets(lines: list[Line], categories: Collection[str]) -> dict[str, dict[str, str]]:
    """Each data set has a title, lines of a category and its count, and then a row of "="."""
    sets: list[tuple[str, dict[str, str]]] = []
    begun = False
    for line in (line for line in lines if line.text and not (begun and line.text[0] == "#")):
        fields = line.text.split()
        is_count = len(fields) == 2 and fields[0] in categories and not fields[1].isalpha()
        if re.fullmatch("=+", line.text):
            begun = False
        elif not begun:
            sets.append(("", {fields[0]: fields[1]}) if is_count else (line.text, {}))
            begun = True
        elif not is_count:
            raise line.error("expected one of the model's categories, and its count")
        elif fields[0] in sets[-1][1]:
            raise line.error("that category has a count already. End each data set with ===")
        else:
            sets[-1][1][fields[0]] = fields[1]
    titles = [title for title, _ in sets]
    if not all(titles) or len(set(titles)) < len(titles):
        titles = [f"{number} {title}".strip() for number, title in enumerate(titles, 1)]
    return {title: counts for title, (_, counts) in zip(titles, sets, strict=True)}
