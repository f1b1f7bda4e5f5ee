"""One versioned file per result: a ZIP of .npy arrays and a JSON header, with no pickle."""

import contextlib
import json
import os
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pbcm_jax.analysis.records import participants
from pbcm_jax.analysis.records.record import DOUBLED, Observation, Record
from pbcm_jax.outcome import Fit, Status

FORMAT, VERSION = "pbcm_jax", 4
PathLike = str | os.PathLike[str]
Saved = Record | dict[Any, Record]  # One result, or a group's by participant.
_PLAIN = ("names", "tie_tolerance", "settings", "n_params", "n_trials", "bic_penalties")
_NAMED = ("replicates", "gof", "status", "flags")
_TREES = ("rejected", "generating", "fitted", "design", "deviance", *DOUBLED)


class DamagedFile(ValueError):
    """The file is truncated or corrupt, or is no saved result at all."""


def write(saved: Saved, path: PathLike) -> None:
    """Save to exactly this path."""
    header: dict[str, Any] = {"format": FORMAT, "version": VERSION}
    arrays: dict[str, Any] = {}
    if isinstance(saved, Record):
        header |= _header(saved, "", arrays)
    else:
        header["participants"] = [
            {"id": participants.encode(who)} | _header(record, f"p{i}_", arrays)
            for i, (who, record) in enumerate(saved.items())
        ]
    text = json.dumps(header, default=lambda value: np.asarray(value).item())
    with replacing(path) as file:
        np.savez(file, header=np.frombuffer(text.encode(), np.uint8), **arrays)


def _header(record: Record, prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    """A record's part of the header. Its arrays are added to `arrays`."""
    arrays |= {prefix + field: getattr(record, field) for field in _NAMED}
    first = len(arrays)

    def store(array: np.ndarray) -> str:
        member = f"array_{len(arrays) - first}"
        arrays[prefix + member] = array
        return member

    header = {field: getattr(record, field) for field in _PLAIN}
    header |= {field: _encode(getattr(record, field), store) for field in _TREES}
    return header | {"observation": _encode(_observation_as_tree(record.observation), store)}


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file to write. The path holds the old one or the new one, never a part of either."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"path: {path} is a folder. Name a file, such as 'result.npz'.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"path: there is no folder {target.parent}. Create it first.")
    temporary = target.with_name(f".pbcm-{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Not every system can sync a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def read(path: PathLike) -> Saved:
    """What one file holds. Raises `DamagedFile` if it is corrupt or no saved result."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if "header.npy" not in archive.namelist():
                    raise ValueError("it has no header")
                header = json.loads(_member(archive, "header").tobytes())
                if header["format"] != FORMAT:
                    raise ValueError("its header is another program's")
                if header["version"] <= VERSION and "participants" in header:
                    return {
                        participants.decode(entry["id"]): _record(entry, f"p{i}_", archive)
                        for i, entry in enumerate(header["participants"])
                    }
                if header["version"] <= VERSION:
                    return _record(header, "", archive)
        except MemoryError:
            raise
        except Exception as error:  # Damage surfaces as a dozen kinds of error.
            raise DamagedFile(
                f"{path} is damaged, or is not a result saved by pbcm_jax ({error}). "
                "Restore it from a copy, or run it again."
            ) from error
    raise ValueError(
        f"{path} has file format version {header['version']}, and this release reads up to "
        f"version {VERSION}. Upgrade pbcm_jax."
    )


def read_part(path: PathLike) -> Record:
    """One of a checkpoint's files."""
    if not isinstance(record := read(path), Record):
        raise DamagedFile(f"{path} holds a group, so it is no part of a checkpoint.")
    return record


def _member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as stream:
        array = np.lib.format.read_array(stream, allow_pickle=False)
        if stream.read(1):  # The checksum is verified only on reaching the end.
            raise ValueError(f"{name} is longer than it says")
    return array


def _record(header: dict[str, Any], prefix: str, archive: zipfile.ZipFile) -> Record:
    def fetch(name: str) -> np.ndarray:
        return _member(archive, prefix + name)

    values = {field: header[field] for field in _PLAIN}
    values = {k: tuple(value) if isinstance(value, list) else value for k, value in values.items()}
    values |= {field: fetch(field) for field in _NAMED}
    values |= {field: _decode(header.get(field), fetch) for field in _TREES}
    seen = _decode(header["observation"], fetch)
    if seen is not None:
        seen["fits"] = {
            name: Fit(fit["params"], fit["gof"][()], Status(fit["status"][()]))
            for name, fit in seen["fits"].items()
        }
        values["observation"] = Observation(**seen)
    record = Record(**values)
    shape = (len(record.names), len(record.replicates), len(record.names))
    if not record.gof.shape == record.status.shape == record.flags.shape == shape:
        raise ValueError("its arrays disagree in shape")
    return record


def _observation_as_tree(observation: Observation | None) -> Any:
    if observation is None:
        return None
    tree = {field.name: getattr(observation, field.name) for field in fields(observation)}
    return tree | {"fits": {name: fit._asdict() for name, fit in observation.fits.items()}}


def _encode(tree: Any, store: Callable[[np.ndarray], str]) -> Any:
    """JSON for nested arrays. Keys stay in the header, so they may be any text."""
    if tree is None:
        return None
    if hasattr(tree, "_asdict"):
        tree = tree._asdict()
    if isinstance(tree, Mapping):
        return {"dict": [[key, _encode(value, store)] for key, value in tree.items()]}
    if isinstance(tree, list | tuple):
        return {"list" if isinstance(tree, list) else "tuple": [_encode(x, store) for x in tree]}
    array = np.asarray(tree)
    if array.dtype.hasobject:
        raise TypeError(
            f"A {type(tree).__name__} cannot be saved without pickle. Build the design and the "
            "data from arrays, dicts, lists and tuples."
        )
    return {"array": store(array)}


def _decode(node: Any, fetch: Callable[[str], np.ndarray]) -> Any:
    if node is None:
        return None
    [(kind, content)] = node.items()
    if kind == "array":
        return fetch(content)
    if kind == "dict":
        return {tuple(k) if isinstance(k, list) else k: _decode(v, fetch) for k, v in content}
    return {"list": list, "tuple": tuple}[kind](_decode(item, fetch) for item in content)
