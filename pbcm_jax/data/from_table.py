"""From a table of trials or of counts to each participant's design and data."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from pbcm_jax.data.columns import Columns
from pbcm_jax.data.response_times import checked_times

Names = str | Sequence[Hashable] | None
Arrays = dict[Any, np.ndarray]


def from_table(
    table: Any,
    conditions: Names | Mapping[Any, Hashable] = None,
    *,
    participant: Names = None,
    response: Hashable = None,
    rt: Hashable = None,
    counts: Names = None,
    values: Hashable = None,
    n: Hashable = None,
    order: Names = None,
    feedback: Hashable = None,
    labels: Mapping[Hashable, Any] | None = None,
    absent: float | None = None,
    missing: str = "error",
) -> Any:
    """`{participant: (design, data)}` from a DataFrame or, without `participant`, the one pair.

    Name the data's column by exactly one of `response`, `counts` and `values`. Cells are sorted by
    `order`, then by their conditions, so the order of the rows makes no difference.

    Args:
        conditions: The columns that become the design, or a dict from design key to column.
        participant: The column, or columns, that tell participants apart.
        response: One row per trial. The data count each condition's responses of 1 (True, "yes",
            "correct"), out of `design["n"]`, or have a column for each of three or more `labels`.
            With `order`, the trials stay apart, as data for `Sequential`.
        rt: The column of each trial's response time, in seconds. The trials then stay apart, as
            data `{"choice": ..., "rt": ...}`, which with `order` are a `Sequential`'s responses.
            Choices are coded from 0, and a trial without a response is -1.
        counts: One row per condition, with its successes out of `n`, or a list of columns with one
            count per category. Or a list of such lists, for several rows of counts side by side,
            such as the ratings of old items and of new.
        values: One row per condition, with a measurement or a count that has no n.
        n: The column of the numbers of trials, or one number for all.
        order: The columns that number a participant's rows, such as ["block", "trial"].
        feedback: The column of each trial's feedback.
        labels: For each column of categories, a list of its labels, which are coded from 0, or a
            dict from label to number. For choices 1 and 2, write `{"choice": [1, 2]}`. The label
            None stands for an empty cell.
        absent: The number that an empty condition stands for, such as 0 in `models.flmp`.
        missing: What an empty response, count or value is: an "error", or a row to "skip". A
            skipped trial adds nothing to `design["n"]`, or is False in `design["mask"]`.
    """
    n = np.asarray(n).item() if getattr(n, "shape", None) == () else n
    counts, blocks = _flattened(counts, n)
    _check_layout(response, rt, counts, values, n, order, feedback, missing)
    columns = Columns(table, labels)
    named = conditions if isinstance(conditions, Mapping) else {c: c for c in _listed(conditions)}
    design = {key: _condition(columns, name, absent) for key, name in named.items()}
    sequential, counted = response is not None and bool(_listed(order)), values is None
    added = "mask" if sequential or rt is not None else "n" if counted else None
    if added in design:
        raise ValueError(f"conditions may not hold {added!r}, which the design gets anyway.")

    ranks = {name: columns.ranks(name) for name in _listed(order)}
    for name, rank in ranks.items():
        columns.refuse(name, np.isnan(rank), "so the row has no place in the order. Fill it in.")
    keys = ranks or {named[key]: column for key, column in design.items()}
    measured = [*_listed(counts), *(name for name in (response, values) if name is not None)]
    data = np.column_stack([columns.numbers(name, truth=response is not None) for name in measured])
    present = ~np.isnan(data).all(axis=1)
    for name, column in zip(measured, data.T, strict=True):
        remedy = "Fill it in, or pass missing='skip' to leave out the rows that have no data."
        bad = np.isnan(column) & (present | (missing == "error"))
        columns.refuse(name, bad, f"so data are missing. {remedy}")

    responses: Any = data[:, 0]
    if rt is not None:
        choices, times = checked_times(columns, response, rt, responses, missing)
        responses, present = {"choice": choices, "rt": times}, ~np.isnan(choices)
        keys = ranks or {**keys, response: choices, rt: times}

    people = _people(columns, _listed(participant), keys)
    for who, rows in people.items():
        if not present[rows].any():
            whose = "" if participant is None else f" for participant {who!r}"
            raise ValueError(f"table has no data{whose}: {measured} is empty. Drop those rows.")
        if response is None or sequential:
            _refuse_twins(columns, keys, rows, who, sequential)

    pairs: dict[Any, tuple[Arrays, Any]]
    if sequential or rt is not None:
        trials = {"response": responses, "feedback": _feedback(columns, feedback, present)}
        trials, longest = trials if sequential else responses, max(map(len, people.values()))
        pairs = {
            who: _series(design, trials, present, rows, longest) for who, rows in people.items()
        }
    elif response is not None:
        tallies = _tallies(columns, response, data[:, 0])
        pairs = {who: _summed(design, *tallies, rows) for who, rows in people.items()}
    elif counted:
        design["n"], data = _checked_counts(columns, measured, data, n)
        if blocks > 1:
            data = data.reshape(len(data) * blocks, -1)
            design = {key: column.repeat(blocks) for key, column in design.items()} | {
                "n": data.sum(axis=1)
            }
            people = {
                who: np.add.outer(rows * blocks, range(blocks)).ravel()
                for who, rows in people.items()
            }
        pairs = {who: (_picked(design, rows), data[rows]) for who, rows in people.items()}
    else:
        kept = {who: rows[present[rows]] for who, rows in people.items()}
        pairs = {who: (_picked(design, rows), data[rows, 0]) for who, rows in kept.items()}
    return pairs if _listed(participant) else pairs[None]


def _listed(names: Any) -> list[Hashable]:
    if names is None:
        return []
    return [names] if isinstance(names, str | int) else list(names)


def _flattened(counts: Any, n: Any) -> tuple[Names, int]:
    """The columns of counts in one list, and how many rows of data each row of the table holds."""
    blocks: list[Any] = _listed(counts)
    if not any(np.ndim(block) and not isinstance(block, tuple) for block in blocks):
        return counts, 1
    if len({np.shape(block) for block in blocks}) > 1 or n is not None:
        raise ValueError("counts may be lists of columns of one length, which then take no n.")
    return [name for block in blocks for name in _listed(block)], len(blocks)


def _check_layout(
    response: Any,
    rt: Any,
    counts: Any,
    values: Any,
    n: Any,
    order: Any,
    feedback: Any,
    missing: Any,
) -> None:
    if (response is not None) + bool(_listed(counts)) + (values is not None) != 1:
        raise ValueError(
            "Name the data's column by exactly one of response= (a row per trial), counts= "
            "(successes per condition, with n=) and values= (a measurement per condition)."
        )
    if rt is not None and response is None:
        raise ValueError("rt goes with response=, the column of each trial's choice.")
    for label, name in {
        "response": response,
        "rt": rt,
        "values": values,
        "feedback": feedback,
    }.items():
        if not isinstance(name, Hashable):
            raise TypeError(f"{label} must be the name of one column, not a {type(name).__name__}.")
    if n is None and len(_listed(counts)) == 1:
        raise ValueError(
            "counts needs n=, a column or a number. For counts with no n, use values=."
        )
    if isinstance(n, Real) and not (float(n) >= 0 and round(float(n), 6).is_integer()):
        raise ValueError(f"n must name a column, or be a whole number of trials; got {n!r}.")
    if n is not None and counts is None:
        raise ValueError("n goes with counts=. If the rows hold counts, name their column so.")
    if feedback is not None and (response is None or not _listed(order)):
        raise ValueError("feedback is for trial-by-trial data, so give response= and order= too.")
    if missing not in ("error", "skip"):
        raise ValueError(f"missing must be 'error' or 'skip', not {missing!r}.")


def _condition(columns: Columns, name: Hashable, absent: float | None) -> np.ndarray:
    levels = columns.numbers(name)
    if absent is not None:
        levels = np.where(np.isnan(levels), float(absent), levels)
    remedy = "Fill it in or, if empty means that a stimulus was absent, pass absent=0."
    columns.refuse(name, np.isnan(levels), f"so the condition is unknown. {remedy}")
    # A model can use integers as indices.
    whole = np.all((levels == levels.round()) & (np.abs(levels) < 2**31))
    return levels.astype(np.int64) if whole else levels


def _people(columns: Columns, names: list[Hashable], keys: Arrays) -> dict[Any, np.ndarray]:
    """Each participant's rows, sorted by the keys."""
    identities = [columns.identities(name) for name in names]
    places = np.array([np.zeros(len(columns), int), *(place for place, _ in identities)])
    rows = np.lexsort([*places, *keys.values()][::-1])
    edges = np.flatnonzero(np.diff(places[:, rows]).any(axis=0)) + 1
    people = {}
    for own in np.split(rows, edges):
        who = tuple(entries[place[own[0]]] for place, entries in identities)
        people[who if len(who) > 1 else who[0] if who else None] = own
    return people


def _repeats(keys: Arrays, rows: np.ndarray) -> np.ndarray:
    """Whether each of the sorted rows, from the second on, has the keys of the one before."""
    same = np.ones(len(rows) - 1, bool)
    for key in keys.values():
        same &= np.diff(key[rows]) == 0
    return same


def _refuse_twins(
    columns: Columns, keys: Arrays, rows: np.ndarray, who: Any, sequential: bool
) -> None:
    for one, other in itertools.compress(itertools.pairwise(rows), _repeats(keys, rows)):
        shared = ", ".join(f"{name} = {columns.column(name).iloc[one]}" for name in keys)
        remedy = (
            "add the column that tells them apart to order, such as the block"
            if sequential
            else "add the column that tells them apart to conditions or order"
        )
        raise ValueError(
            f"table: {columns.row(one)} and {columns.row(other)} are duplicates"
            + ("" if who is None else f" for participant {who!r}")
            + (f", with {shared}" if shared else "")
            + f". Remove one, or {remedy}."
            + (" If they are different people's, pass participant=." if who is None else "")
        )


def _picked(arrays: Arrays, rows: np.ndarray) -> Arrays:
    return {key: column[rows] for key, column in arrays.items()}


def _checked_counts(
    columns: Columns, names: list[Hashable], counts: np.ndarray, n: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's n and counts, which are 0 where the row is skipped."""

    def whole(name: Hashable, column: np.ndarray) -> np.ndarray:
        column = np.where(present, column, 0)
        # A proportion times n can miss a whole number by rounding.
        fits = (np.abs(column - column.round()) <= 1e-9 * np.abs(column)) & (column >= 0)
        cause = "but a count must be a whole number of at least 0. Multiply proportions by n."
        columns.refuse(name, ~fits, cause)
        return column.round().astype(np.int64)

    present = ~np.isnan(counts[:, 0])
    counts = np.column_stack([whole(*pair) for pair in zip(names, counts.T, strict=True)])
    total = counts.sum(axis=1)
    if n is not None:
        trials = whole(n, np.full(len(total), n) if isinstance(n, Real) else columns.numbers(n))
        if len(names) == 1:
            columns.refuse(names[0], total > trials, "which is more than its n. Correct either.")
            return trials, total
        cause = f"where {names} do not add up to n. Give a column for every category."
        columns.refuse(names[0], total != trials, cause)
    return total, counts


def _tallies(columns: Columns, name: Hashable, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What each trial adds to n, and to the counts."""
    known = sorted(set((columns.labels(name) or {0: 0, 1: 1}).values()))
    if known != list(range(max(len(known), 2))):
        raise ValueError(
            f"labels[{name!r}] must give every possible response, coded from 0 with no gap. "
            "Of two, the second is counted."
        )
    chosen = codes[:, None] == known
    cause = (
        f"which is neither 0 nor 1. Give every response in labels={{{name!r}: [...]}}, of which "
        "the second is counted if there are two. For a column of counts, use counts=."
    )
    columns.refuse(name, ~chosen.any(axis=1) & ~np.isnan(codes), cause)
    return chosen.sum(axis=1), chosen[:, 1] if len(known) == 2 else chosen


def _summed(
    design: Arrays, trials: np.ndarray, chosen: np.ndarray, rows: np.ndarray
) -> tuple[Arrays, np.ndarray]:
    firsts = np.flatnonzero(np.append(True, ~_repeats(design, rows)))
    n, data = (np.add.reduceat(tally[rows].astype(np.int64), firsts) for tally in (trials, chosen))
    return _picked(design, rows[firsts]) | {"n": n}, data


def _feedback(columns: Columns, name: Hashable, present: np.ndarray) -> np.ndarray | None:
    if name is None:
        return None
    feedback = columns.numbers(name, truth=True)
    cause = "although the trial has a response. Fill it in, with 0 where there was none."
    columns.refuse(name, np.isnan(feedback) & present, cause)
    return feedback


def _series(
    design: Arrays, trials: dict[str, Any], present: np.ndarray, rows: np.ndarray, length: int
) -> tuple[Arrays, dict[str, Any]]:
    """One participant's trials, padded with masked ones so that everyone shares compiled code."""
    mask = np.arange(length) < len(rows)
    rows = np.pad(rows, (0, length - len(rows)), mode="edge")
    mask &= present[rows]

    def masked(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: masked(column) for key, column in part.items()}
        return None if part is None else np.where(mask, part[rows], np.nan)

    return _picked(design, rows) | {"mask": mask}, masked(trials)
