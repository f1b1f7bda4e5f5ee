"""A processing tree's data, from counts by category."""

import os
import re
import warnings
from typing import Any

import numpy as np

from pbcm_jax.core.model.categories import as_label, naturally
from pbcm_jax.core.model.model import Model
from pbcm_jax.core.model.varying import Varying
from pbcm_jax.models.trees import files
from pbcm_jax.models.trees.tree import Trees

_SUMMARY = re.compile(r"\s*((grand |sub)?totals?|sum|mean):?\s*", re.IGNORECASE)

Pair = tuple[dict[str, Any], np.ndarray]


def tree_data(model: Model, counts: Any, *, encoding: str = "utf-8") -> Any:
    """`(design, data)` for a `tree`, from a mapping of category labels to counts, in any order.

    Other labels, such as a participant's age, are ignored. A DataFrame, or the path of an `.mdt`
    file in this `encoding`, gives a dict of those pairs by index or title, as `fit_group` and
    `informed_group` take.
    """
    fn = getattr(model, "fn", None)
    trees = fn.fn if isinstance(fn, Varying) else fn
    if not isinstance(trees, Trees):
        raise TypeError(f"model must come from models.tree, not be {model!r}.")
    if is_file := isinstance(counts, str | os.PathLike):
        sets = files.mdt_sets(files.read(counts, encoding), trees.cells)
    elif hasattr(counts, "iterrows"):
        sets = _rows(counts)
    elif hasattr(counts, "items"):
        return _pair(trees, counts, "counts")
    else:
        raise TypeError(
            "counts must map category labels to counts, or be a DataFrame or the path of an .mdt "
            "file."
        )
    if not sets:
        raise ValueError("counts holds no data set.")
    pairs = {who: _pair(trees, own, f"Data set {who!r}") for who, own in sets.items()}
    total = sum(data for _, data in pairs.values())
    if sum(data.any() for _, data in pairs.values()) > 2:
        for who in [who for who, (_, data) in pairs.items() if np.array_equal(2 * data, total)]:
            problem = f"Data set {who!r} is the total of all the others"
            if not is_file:
                raise ValueError(f"{problem}, and would count as one more person. Drop that row.")
            warnings.warn(f"{problem}, so it is left out.", stacklevel=2)
            del pairs[who]
    return pairs


def _rows(table: Any) -> dict[Any, Any]:
    table = table.dropna(how="all")
    for label in table.index[table.index.duplicated()][:1]:
        raise ValueError(f"counts has two rows for {label!r}. Give each its own index.")
    rows = dict(table.iterrows())
    summaries = {
        who: cell
        for who, row in rows.items()
        for cell in (*(who if isinstance(who, tuple) else [who]), *row)
        if isinstance(cell, str) and _SUMMARY.fullmatch(cell)
    }
    if 0 < len(summaries) < len(rows):
        who, cell = summaries.popitem()
        raise ValueError(
            f"Row {who!r} of counts holds {cell!r}, which reads as a summary of other rows. Drop "
            "the row, or that label."
        )
    return rows


def _pair(trees: Trees, counts: Any, whose: str) -> Pair:
    data, labels = np.zeros(trees.shape, np.int64), [as_label(key) for key, _ in counts.items()]
    if labels == [str(i) for i in range(len(labels))] and set(labels) != set(trees.cells):
        raise ValueError(
            f"{whose} is labelled by position, from 0, as a table without a header is. Name the "
            f"columns that hold the categories {sorted(trees.cells, key=naturally)}, as with "
            "pandas.read_csv(..., names=[...])."
        )
    for label, (_, given) in zip(labels, counts.items(), strict=True):
        if label not in trees.cells:
            continue
        try:
            count = float(given)
        except (TypeError, ValueError):
            count = np.nan
        if not (0 <= count < 2**53 and count.is_integer()) or labels.count(label) > 1:
            raise ValueError(
                f"{whose} has {given!r} for {label!r}. Give one whole count of at least 0."
            )
        data[trees.cells[label]] = count
    if missing := [label for label in trees.cells if label not in labels]:
        raise ValueError(
            f"{whose} has no count for {missing}. Its labels are {labels}, and case matters. If a "
            "file was misread, give pandas its separator (sep=) or skiprows=."
        )
    return {"n": data.sum(axis=1), "categories": trees.layout}, data
