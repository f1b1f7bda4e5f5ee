"""A folder of finished replicates, from which the same call resumes."""

import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pbcm_jax.analysis import storage
from pbcm_jax.analysis.record import Record
from pbcm_jax.run.effort import Hints

Folder = str | os.PathLike[str]


class Checkpoint:
    """Each part is written once, atomically, under a name of its own, and never changed."""

    def __init__(self, folder: Folder, identity: dict[str, str]) -> None:
        if not isinstance(folder, str | os.PathLike) or Path(folder).is_file():
            raise ValueError(f"checkpoint must be the path of a folder, not {folder!r}.")
        self.folder = Path(folder)
        # By model: the most starts that an audit has called for, and the hints that came with them.
        self.effort: dict[str, tuple[int, Hints]] = {}
        for _, part in self.parts():
            changed = [
                key for key in identity if part.settings["identity"].get(key) != identity[key]
            ]
            if changed:
                raise ValueError(
                    f"checkpoint {str(folder)!r} holds another run: it differs in {changed[0]}. "
                    "Repeat the original call, or give another folder. Nothing was changed."
                )
            for name, count in part.settings["starts"].items():
                saved = count, part.settings["hints"][name]
                self.effort[name] = max(saved, self.effort.get(name, saved))
        self.folder.mkdir(parents=True, exist_ok=True)
        self._began = self._written = time.monotonic()

    def parts(self) -> Iterator[tuple[Path, Record]]:
        """The parts that can be read. The replicates of a damaged one are simply run again."""
        for path in sorted(self.folder.glob("part-*.npz")):
            try:
                yield path, storage.read(path)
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
