"""A folder of finished replicates, from which the same call resumes."""

import json
import os
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pbcm_jax.analysis.records import participants, storage
from pbcm_jax.analysis.records.record import Record
from pbcm_jax.core.closure import digest
from pbcm_jax.core.fitting.plan import Hints

Folder = str | os.PathLike[str]


class Checkpoint:
    """Each part is written once, atomically, under a name of its own, and never changed."""

    def __init__(self, folder: Path, identity: dict[str, str]) -> None:
        self.folder = folder
        # By model: the most starts that an audit has called for, and the hints that came with them.
        self.effort: dict[str, tuple[int, Hints]] = {}
        for _, part in self.parts():
            for key, value in identity.items():
                if part.settings["identity"].get(key) != value:
                    raise _another_run(folder, key)
            for name, count in part.settings["starts"].items():
                saved = count, part.settings["hints"][name]
                self.effort[name] = max(saved, self.effort.get(name, saved))
        self._began = self._written = time.monotonic()

    def parts(self) -> Iterator[tuple[Path, Record]]:
        """The parts that can be read. The replicates of a damaged one are simply run again."""
        for path in sorted(self.folder.glob("part-*.npz")):
            try:
                yield path, storage.read_part(path)
            except (storage.DamagedFile, FileNotFoundError):  # Another host may have removed it.
                continue

    def is_due(self) -> bool:
        """Often at first, then up to a minute apart, so that little is lost and files stay few."""
        now = time.monotonic()
        return now - self._written >= min(60, (now - self._began) / 50)

    def write(self, part: Record) -> None:
        first = int(np.min(part.replicates))
        storage.write(part, self.folder / f"part-{first:010}-{uuid.uuid4().hex[:8]}.npz")
        self._written = time.monotonic()


def for_run(folder: Folder | None, identity: dict[str, str]) -> list[Checkpoint | None]:
    """The checkpoint of a single run, as a list of one."""
    if folder is None:
        return [None]
    root = _as_folder(folder)
    if any(root.glob("participant-*/part-*.npz")):
        raise _another_run(root, "being a group's")
    checkpoint = Checkpoint(root, identity)
    root.mkdir(parents=True, exist_ok=True)
    return [checkpoint]


def for_group(
    folder: Folder | None, identities: Mapping[Any, dict[str, str]]
) -> list[Checkpoint | None]:
    """One checkpoint per participant. A later call may add participants, but not drop any."""
    if folder is None:
        return [None] * len(identities)
    root, labels = _as_folder(folder), [participants.label(who) for who in identities]
    folders = [
        root / f"participant-{re.sub(r'[^A-Za-z0-9]', '', label)[:40]}-{digest(label)[:8]}"
        for label in labels
    ]
    used = {path.parent for path in root.glob("participant-*/part-*.npz")}
    if used - set(folders) or any(root.glob("part-*.npz")):
        raise _another_run(root, "participants")
    saved = [Checkpoint(*pair) for pair in zip(folders, identities.values(), strict=True)]
    for own in folders:
        own.mkdir(parents=True, exist_ok=True)
    roster = [[label, _saved_id(who)] for label, who in zip(labels, identities, strict=True)]
    with storage.replacing(root / participants.ROSTER) as file:
        file.write(json.dumps(roster).encode())
    return list(saved)


def _saved_id(who: Any) -> Any:
    try:
        return participants.encode(who)
    except TypeError:  # A checkpoint needs only the text, so such an id does not stop a run.
        return participants.label(who)


def _as_folder(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike) or Path(folder).expanduser().is_file():
        raise ValueError(f"checkpoint must be the path of a folder, not {folder!r}.")
    return Path(folder).expanduser()


def _another_run(folder: Path, difference: str) -> ValueError:
    return ValueError(
        f"checkpoint {str(folder)!r} holds another run: it differs in {difference}. "
        "Repeat the original call, or give another folder. Nothing was changed."
    )
