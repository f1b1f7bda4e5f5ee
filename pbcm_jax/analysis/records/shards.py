"""Cut records apart and put them together."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pbcm_jax.analysis.records.record import BY_GENERATOR, PARAMETERS, Record, merged_errors


def _map_leaves(function: Callable[..., np.ndarray], *trees: Any) -> Any:
    if any(tree is None for tree in trees):
        return None
    if isinstance(trees[0], dict):
        return {key: _map_leaves(function, *(tree[key] for tree in trees)) for key in trees[0]}
    return function(*trees)


def select(record: Record, which: Any) -> Record:
    """The replicates at these positions: a boolean mask, a slice or indices, kept in order."""
    if not isinstance(which, slice):
        which = np.asarray(which)
        which = np.unique(np.arange(len(record.replicates))[which if which.size else []])
    changes = {"replicates": record.replicates[which]}
    for field in BY_GENERATOR:
        changes[field] = _map_leaves(lambda array: array[:, which], getattr(record, field))
    for field in PARAMETERS:
        changes[field] = _map_leaves(lambda array: array[which], getattr(record, field))
    return replace(record, **changes)


def select_models(record: Record, indices: Sequence[int]) -> Record:
    """The record of these models alone, in this order."""
    names = tuple(record.names[i] for i in indices)

    def by_name(values: Any) -> Any:
        return values and {name: values[name] for name in names}

    def by_position(values: Any) -> Any:
        return values and tuple(values[i] for i in indices)

    def square(array: np.ndarray) -> np.ndarray:
        picked = np.empty((len(indices), array.shape[1], len(indices)), array.dtype)
        for row, g in zip(picked, indices, strict=True):
            np.take(array[g], indices, axis=1, out=row, mode="clip")  # "clip" needs no buffer.
        return picked

    def rows(array: np.ndarray | None) -> Any:
        return None if array is None else array[list(indices)]

    seen, double = record.observation, rows(record.double_gof)
    if seen is not None:
        tables = {
            field: {name: table[name] for name in names if name in table}
            for field, table in vars(seen).items()
            if field not in ("data", "scaled")
        }
        seen = replace(seen, **tables)  # type: ignore[arg-type]
    return replace(
        record,
        names=names,
        gof=square(record.gof),
        status=square(record.status),
        flags=square(record.flags),
        n_params=by_position(record.n_params),
        bic_penalties=by_position(record.bic_penalties),
        rejected=rows(record.rejected),
        deviance=rows(record.deviance),
        double_gof=None if double is None else double[..., list(indices)],
        double_deviance=rows(record.double_deviance),
        double_faces=rows(record.double_faces),
        generating=by_name(record.generating),
        fitted=record.fitted and {name: by_name(record.fitted[name]) for name in names},
        observation=seen,
    )


def join(records: Iterable[Record]) -> Record:
    """Shards of one run as one record, sorted by replicate.

    Parameters are kept if every shard has them.
    """
    shards = list(records)
    if not shards:
        raise ValueError("There is nothing to join. Give at least one result.")
    first = shards[0]
    if len(shards) == 1:
        return first
    for other in shards[1:]:
        _check_same_run(first, other)
    replicates = np.sort(np.concatenate([shard.replicates for shard in shards]))
    repeated = replicates[1:][replicates[1:] == replicates[:-1]]
    if len(repeated):
        raise ValueError(
            f"The shards overlap: {len(repeated):,} replicates, from number {repeated[0]} on, "
            "would count twice. Give each job its own range of m, and each file once."
        )
    places = [np.searchsorted(replicates, shard.replicates) for shard in shards]

    def weave(axis: int) -> Callable[..., np.ndarray]:
        def woven(*arrays: np.ndarray) -> np.ndarray:
            shape = list(arrays[0].shape)
            shape[axis] = len(replicates)
            whole = np.empty(shape, np.result_type(*{array.dtype for array in arrays}))
            for place, array in zip(places, arrays, strict=True):
                whole[(slice(None),) * axis + (place,)] = array
            return whole

        return woven

    changes = {
        field: _map_leaves(weave(axis), *(getattr(shard, field) for shard in shards))
        for axis, fields in enumerate((PARAMETERS, BY_GENERATOR))
        for field in fields
    }
    tolerance = max(shard.tie_tolerance for shard in shards)
    settings = {key: value for key, value in first.settings.items() if "interrupted" not in key}
    if "starts" in settings:  # A shard may have raised its effort; report what all of them had.
        starts = [shard.settings["starts"] for shard in shards]
        settings["starts"] = {name: min(each[name] for each in starts) for name in starts[0]}
    if "errors" in settings:
        settings["errors"] = merged_errors(shards)
    changes |= {"replicates": replicates, "tie_tolerance": tolerance, "settings": settings}
    return replace(first, **changes)


def without_repeats(parts: Sequence[Record]) -> list[Record]:
    """A checkpoint's parts with each replicate once, as several writers may have saved it."""
    for other in parts[1:]:
        _check_same_run(parts[0], other)
    ranked = sorted(parts, key=lambda part: -sum(part.settings.get("starts", {}).values()))
    numbers = np.concatenate([part.replicates for part in ranked])
    first = np.zeros(len(numbers), bool)
    first[np.unique(numbers, return_index=True)[1]] = True
    masks = np.split(first, np.cumsum([len(part.replicates) for part in ranked[:-1]]))
    return [
        part if mask.all() else select(part, mask)
        for part, mask in zip(ranked, masks, strict=True)
        if mask.any()
    ]


def _check_same_run(first: Record, other: Record) -> None:
    ours, theirs = first.settings.get("identity"), other.settings.get("identity")
    if not ours or not theirs:
        raise ValueError(
            "Only shards of a run of this package can be joined, and one of these is not. "
            "Concatenate the fits, and pass them to Result.from_gof()."
        )
    differing = {part for part in {*ours, *theirs} if ours.get(part) != theirs.get(part)}
    if first.names != other.names:
        differing.add("models")
    if differing:
        raise ValueError(
            f"These are parts of different runs: they differ in {', '.join(sorted(differing))}. "
            "Shards must come from the same call, with only m changed."
        )
