"""The lines of `.eqn`, `.model`, restriction and `.mdt` files."""

import itertools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pbcm_jax.core.model.categories import as_label, naturally
from pbcm_jax.models.trees.expressions import MOST_TERMS, NUMBER, Term, names_in, parse, sums_to_one

_MOST_BYTES = 2**24
_FIELD = re.compile(r"""  "[^"]*" | '[^']*' | \S+  """, re.VERBOSE)  # R may quote them.
_ARITHMETIC = re.compile(r"[\w)]\s*\*\s*[\w(]|\b1\s*-\s*[^\W\d]")  # Which prose seldom has.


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


class _Row(NamedTuple):
    """A branch that is not parsed yet. A field that its line lacks is empty."""

    line: Line
    tree: str
    category: str
    text: str


def lines_of(text: str, source: str) -> list[Line]:
    lines = re.split(r"\r\n|\r|\n", text)
    return [Line(source, i, line.strip()) for i, line in enumerate(lines, 1)]


def read(path: Any, encoding: str) -> list[Line]:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Give the path of a file, not {path!r}.")
    path = Path(path).expanduser()
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path.name} is over the limit of {_MOST_BYTES // 2**20} MiB.")
    problem = (
        f"{path.name} is not text in the encoding {encoding}. Give its own, such as "
        "encoding='cp1252' or encoding='utf-16'."
    )
    try:
        text = path.read_text(encoding)
    except UnicodeError as error:
        raise ValueError(problem) from error
    if "\0" in text:
        raise ValueError(problem)
    # Editors may begin a file with a byte-order mark, and old ones end it with Ctrl-Z.
    return lines_of(text.lstrip("\ufeff").rstrip("\x1a"), path.name)


def without_comments(lines: Sequence[Line]) -> Iterator[Line]:
    """Those that still hold something."""
    kept = (line._replace(text=line.text.partition("#")[0].strip()) for line in lines)
    return (line for line in kept if line.text)


def branches_of(lines: list[Line], suffix: str) -> list[Branch]:
    """No line of an `.eqn` is one probability, so the lines can tell what the suffix does not."""
    if suffix not in (".eqn", ".model"):
        bare = [bool(_terms(line.text)) for line in without_comments(lines)]
        suffix = ".model" if 2 * sum(bare) > len(bare) else ".eqn"
    branches, count = [], 0
    for line, tree, category, text in (_model_rows if suffix == ".model" else _eqn_rows)(lines):
        if not text:
            raise line.error("give a tree, a category and a probability, with spaces between")
        try:
            branches.append(Branch(line, tree, category, parse(text)))
        except ValueError as error:
            raise line.error(str(error)) from None
        if (count := count + len(branches[-1].terms)) > MOST_TERMS:
            raise line.error(f"the model is over the limit of {MOST_TERMS:,} branches")
    return _labelled_apart(branches)


def _terms(text: str) -> list[Term]:
    """There are none in what is no probability."""
    try:
        return parse(text)
    except ValueError:
        return []


def _is_whole(texts: Sequence[str]) -> bool:
    """Whether these are all the branches of a tree."""
    each = list(map(_terms, texts))
    return all(each) and sums_to_one(itertools.chain(*each))


def _eqn_rows(lines: list[Line]) -> list[_Row]:
    """Each line is a tree, a category and a probability, after any title and before any notes."""
    rows = []
    for line in without_comments(lines):
        tree, category, *rest = *(f.strip("\"'") for f in _FIELD.findall(line.text)), "", ""
        rows.append(_Row(line, as_label(tree), as_label(category), " ".join(rest).strip()))
    if not rows or _is_branch(rows[0], rows[1:]):
        return rows
    title, *rows = rows
    # Some programs read as many lines as the first says. Others read all, so it may be stale.
    count = int(title.tree) if re.fullmatch("[0-9]{1,9}", title.tree) else len(rows)
    counted, notes = rows[:count], rows[count:]
    trees = [row.tree for row in rows]
    goes_on = any(
        _ARITHMETIC.search(row.text) and (_terms(row.text) or trees.count(row.tree) > 1)
        for row in notes
    )
    counted_trees = ([row.text for row in counted if row.tree == t] for t in set(trees[:count]))
    return counted if count and not goes_on and all(map(_is_whole, counted_trees)) else rows


def _is_branch(first: _Row, others: list[_Row]) -> bool:
    """Most programs skip the first line, so it is a branch only if its tree lacks one."""
    if own := [row.text for row in others if row.tree == first.tree]:
        return bool(first.text) and (not _is_whole(own) or _is_whole([first.text, *own]))
    if not (terms := _terms(first.text)):
        return False
    known = names_in(term for row in others for term in _terms(row.text))
    return (
        sums_to_one(terms)
        and len(terms) > 1
        or (bool(_ARITHMETIC.search(first.text)) and names_in(terms) <= known)
    )


def _model_rows(lines: list[Line]) -> list[_Row]:
    """Each line is a category. An empty one ends a tree, as does a comment after a whole one."""

    def whole(block: list[Line]) -> list[Line]:
        # MPTinR leaves out every line that has a comment anywhere.
        readings = [*without_comments(block)], [line for line in block if "#" not in line.text]
        return next((own for own in readings if _is_whole([line.text for line in own])), [])

    blocks: list[list[Line]] = [[]]
    for line in lines:
        if line.text and line.text[0] != "#":
            blocks[-1].append(line)
        elif blocks[-1] and (not line.text or whole(blocks[-1])):
            blocks.append([])
    trees = (whole(block) or without_comments(block) for block in blocks)
    numbered = ((str(i), line) for i, tree in enumerate(trees, 1) for line in tree)
    return [_Row(line, tree, str(i), line.text) for i, (tree, line) in enumerate(numbered, 1)]


def _labelled_apart(branches: list[Branch]) -> list[Branch]:
    """Where trees share labels, numbers run on from tree to tree, and words get their tree's."""
    cells = sorted({(b.tree, b.category) for b in branches}, key=lambda c: [*map(naturally, c)])
    if len({category for _, category in cells}) == len(cells):
        return branches
    labels = {cell: "_".join(cell) for cell in cells}
    trees = (
        [category for _, category in own] for _, own in itertools.groupby(cells, lambda c: c[0])
    )
    restart = all(own == [str(i + 1) for i in range(len(own))] for own in trees)
    if restart and all(tree.isdecimal() for tree, _ in cells):
        labels = {cell: str(i) for i, cell in enumerate(cells, 1)}
    return [branch._replace(category=labels[branch.tree, branch.category]) for branch in branches]


def mdt_sets(lines: list[Line], categories: Collection[str]) -> dict[str, dict[str, str]]:
    """Each data set has a title, lines of a category and its count, and then a row of "="."""
    filled = (line for line in lines if line.text)
    blocks = itertools.groupby(filled, lambda line: not line.text.strip("="))
    sets = [_mdt_set([*block], categories) for is_rule, block in blocks if not is_rule]
    sets = [(title, counts) for title, counts in sets if counts or not title.startswith("#")]
    titles = [title for title, _ in sets]
    if not all(titles) or len(set(titles)) < len(titles):
        titles = [f"{number} {title}".strip() for number, title in enumerate(titles, 1)]
    return {title: counts for title, (_, counts) in zip(titles, sets, strict=True)}


def _mdt_set(block: list[Line], categories: Collection[str]) -> tuple[str, dict[str, str]]:
    def category_of(line: Line) -> str | None:
        first, *rest = line.text.split()
        is_count = len(rest) == 1 and re.fullmatch(f"[-+]?{NUMBER}", rest[0])
        return as_label(first) if is_count and as_label(first) in categories else None

    rows = list(without_comments(block))
    found = list(map(category_of, rows))
    title = block[0].text if block[0].text[0] == "#" else ""
    # A title may look like a count, as "3 25" does.
    if rows and (not found[0] or found[1:] == sorted(categories, key=naturally)):
        title = next(line.text for line in block if line.number == rows[0].number)
        del rows[0], found[0]
    counts: dict[str, str] = {}
    for line, category in zip(rows, found, strict=True):
        if not category:
            raise line.error("expected one of the model's categories, and its count")
        if category in counts:
            raise line.error("that category has a count already. End each data set with ===")
        counts[category] = line.text.split()[1]
    return " ".join(title.split()), counts
