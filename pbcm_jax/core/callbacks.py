"""What a Python callback would run and read, as text that is the same in every process."""

import contextlib
import functools
import hashlib
import importlib.metadata
import site
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

_DEPTH = 12  # How many references away a value still counts.
_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[1]),
)


def is_library(path: str) -> bool:
    """Whether a file is installed code, which nobody edits between two calls.

    Cluster modules and `pip --target` install elsewhere than this interpreter would.
    """
    return path.startswith(_LIBRARIES) or _is_installed_elsewhere(path)


@functools.cache
def _is_installed_elsewhere(path: str) -> bool:
    file = Path(path)
    if not {"site-packages", "dist-packages"}.isdisjoint(file.parts):
        return True
    return any(file.relative_to(f) in _installed_in(f) for f in file.parents if f.is_absolute())


@functools.cache
def _installed_in(folder: Path) -> set[Path]:
    """The files that an installer has recorded there. A project's own egg-info is no such list."""
    records = (importlib.metadata.PathDistribution(p) for p in folder.glob("*.dist-info"))
    return {Path(file) for record in records for file in record.files or ()}


def contents(callback: Any) -> list[str]:
    """Its code, and the functions and values that it reaches by closure, global or attribute."""
    seen: dict[int, Any] = {}

    def visit(value: Any, depth: int) -> Iterator[str]:
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        if isinstance(value, np.ndarray | jax.Array) and value.dtype != object:
            known = not isinstance(value, jax.core.Tracer)
            yield hashlib.sha256(np.asarray(value).tobytes() if known else b"").hexdigest()
        elif value is None or isinstance(value, int | float | complex | str | bytes | np.generic):
            yield repr(value)
        elif id(value) not in seen and depth < _DEPTH:
            seen[id(value)] = value
            yield str(getattr(value, "__name__", type(value).__name__))
            for part in _parts(value):
                yield from visit(part, depth + 1)

    return list(visit(callback, 0))


def _parts(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        parts = []
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # It has yet to be assigned.
                parts.append(cell.cell_contents)
        if is_library(value.__code__.co_filename):
            return parts
        read = _named(_names(value.__code__), value.__globals__)
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *parts, *read]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, *value.co_consts]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, Mapping):
        return [part for item in value.items() for part in item]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, types.ModuleType):
        return []
    if isinstance(value, type):
        members = (vars(base).items() for base in value.__mro__ if not _is_installed(base))
        return [
            member
            for items in members
            for name, member in items
            if callable(member) or not name.startswith("__")
        ]
    if isinstance(value, staticmethod | classmethod | property):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, np.ndarray):
        return [value.tolist()]
    if hasattr(value, "to_numpy"):  # A pandas table.
        return [value.to_numpy()]
    slots = [name for name in getattr(value, "__slots__", ()) if name != "__weakref__"]
    return [type(value), *(getattr(value, name, None) for name in ("__dict__", *slots))]


def _named(names: list[str], scope: Mapping[str, Any]) -> list[Any]:
    """What code with these names could reach: globals, its own imports, and modules' members."""
    imported = (sys.modules.get(name) for name in names)
    found = [*map(scope.get, names), *(module for module in imported if is_own(module))]
    direct, opened = len(found), set()
    for i, value in enumerate(found):  # It grows.
        if (
            isinstance(value, types.ModuleType)
            and value not in opened
            and (i < direct or is_own(value))
        ):
            opened.add(value)
            found += map(vars(value).get, names)
    return found


def is_own(module: Any) -> bool:
    """Whether it is a user's module or package, in Python."""
    members = getattr(module, "__dict__", {})
    path = members.get("__file__") or next(iter(members.get("__path__", ())), None)
    return (
        isinstance(path, str)
        and not is_library(path)
        and (path.endswith(".py") or Path(path).is_dir())
    )


def _is_installed(kind: type) -> bool:
    module = kind.__module__
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return module in sys.builtin_module_names or is_library(path)


def _names(code: types.CodeType) -> list[str]:
    inner = (c for c in code.co_consts if isinstance(c, types.CodeType))
    return [*code.co_names, *(name for c in inner for name in _names(c))]
