"""Opening saved results and checkpoints."""

import json
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pbcm_jax.analysis.group import GroupResult
from pbcm_jax.analysis.records import participants, storage
from pbcm_jax.analysis.records.record import Record
from pbcm_jax.analysis.records.shards import join, without_repeats
from pbcm_jax.analysis.result import Result


def load(*paths: storage.PathLike) -> Result | GroupResult:
    """Open a saved result, a checkpoint folder (finished or not), or shards of one run, joined.

    Shards may come in any order. Overlapping shards and parts of different runs are refused. A
    damaged part of a checkpoint is left out with a warning. A group's file or checkpoint gives a
    `GroupResult`.
    """
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise ValueError(
            f"paths must be one or more files or folders; got {paths!r}. For a list, write "
            "load(*paths)."
        )
    singles: list[Record] = []
    people: dict[Any, list[Record]] = {}
    for path in (Path(path).expanduser() for path in paths):
        saved = _read_checkpoint(path) if path.is_dir() else storage.read(path)
        if isinstance(saved, Record):
            singles.append(saved)
        else:
            for who, record in saved.items():
                people.setdefault(who, []).append(record)
    if people and singles:
        raise ValueError("paths hold both a group and a single result. Load them separately.")
    labels = {record.settings.get("participant") for record in singles}
    if len(labels) > 1 and None not in labels:  # Participants of one group, saved one by one.
        people = _by_label(singles)
    if not people:
        return Result(join(singles))
    return GroupResult({who: Result(join(records)) for who, records in people.items()})


def _by_label(records: Iterable[Record]) -> dict[str, list[Record]]:
    people: dict[str, list[Record]] = {}
    for record in records:
        people.setdefault(record.settings.get("participant", ""), []).append(record)
    return dict(sorted(people.items()))


def _read_checkpoint(folder: Path) -> storage.Saved:
    own, members = (_parts(folder.glob(f"{inner}part-*.npz")) for inner in ("", "participant-*/"))
    if not own and not members:
        raise ValueError(
            f"{folder} holds no readable part-*.npz file, so no replicate has been saved there. "
            "To open saved results, name the files."
        )
    if not members:
        return join(without_repeats(own))
    people = {name: join(without_repeats(parts)) for name, parts in _by_label(members).items()}
    if own:
        raise ValueError(f"{folder} holds parts of a single run and of a group. Move them apart.")
    if len({str(record.settings.get("key")) for record in people.values()}) > 1:
        warnings.warn(f"{folder} holds participants of runs with different keys.", stacklevel=3)
    if not (roster := folder / participants.ROSTER).exists():  # As in version 1.
        return people
    ids = {name: participants.decode(node) for name, node in json.loads(roster.read_bytes())}
    if absent := len(ids.keys() - people.keys()):
        message = f"The checkpoint holds nothing yet for {absent:,} of {len(ids):,} participants."
        warnings.warn(message, stacklevel=3)
    ids |= {name: name for name in people if name not in ids}
    return {who: people[name] for name, who in ids.items() if name in people}


def _parts(paths: Iterable[Path]) -> list[Record]:
    records = []
    for path in sorted(paths):
        try:
            records.append(storage.read_part(path))
        except storage.DamagedFile as damage:
            warnings.warn(f"Left out of the checkpoint: {damage}", stacklevel=5)
        except FileNotFoundError:  # The run has replaced it.
            continue
    return records
