"""How large a problem may be, and how much memory this process may still take."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import jax
import psutil

MOST_CELLS = 2_000_000
MOST_PARAMETERS = 2_000  # Curvature is a dense matrix, so a step costs the cube of this.
_BYTES_PER_CELL, _BYTES_PER_SLOPE = 800, 80  # What a search in float64 holds at once, as measured.
_TRIFLE = 2**27  # Bytes that are not worth reading the limits for.

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller: its folder, the files of its limit and its use, and the cache that it can give up.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def check_size(name: str, n_params: int, n_cells: int) -> None:
    for count, most, what, remedy in (
        (n_params, MOST_PARAMETERS, "free parameters", "Fit independent parts as separate models"),
        (n_cells, MOST_CELLS, "values in a data set", "Pool the trials of each condition"),
    ):
        if count > most:
            raise ValueError(
                f"Model {name!r} has {count:,} {what}, and the limit is {most:,}. {remedy}."
            )
    if jax.default_backend() == "cpu":
        needed = n_cells * _BYTES_PER_CELL + max(n_cells, n_params) * n_params * _BYTES_PER_SLOPE
        what = f"A fit of model {name!r}, with {n_params:,} parameters and {n_cells:,} values,"
        require_memory(needed, what, "Pool the trials of each condition, or split the model")


def require_memory(needed: float, what: str, remedy: str) -> None:
    if needed > _TRIFLE and needed > (found := _available_memory())[0]:
        raise MemoryError(
            f"{what} needs {needed / 2**30:,.1f} GiB of memory, and {found[0] / 2**30:,.1f} GiB is "
            f"available to this process, under the limit of {found[1]}. {remedy}."
        )


def _available_memory() -> tuple[int, str]:
    """The bytes left under the tightest limit, and whose limit that is."""
    limits = [(psutil.virtual_memory().available, "the machine")]
    limits += [(room, "its container or job (cgroup)") for room in _cgroup_room()]
    process = psutil.Process()
    if hasattr(process, "rlimit"):
        used = process.memory_info()
        for kind, taken in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
            if (most := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                limits.append((most - taken, "its ulimit"))
    room, whose = min(limits)
    return max(room, 0), whose


def _cgroup_room() -> Iterator[int]:
    """What is left in each control group above this process. A scheduler's limit is a parent's."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            mount, limit, use, cache = _CGROUP_FILES[controller]
            own = Path(path.lstrip("/"))
            for folder in (_CGROUPS / mount / level for level in (own, *own.parents)):
                with contextlib.suppress(OSError, ValueError):  # No such level, or "max".
                    room = int((folder / limit).read_text()) - int((folder / use).read_text())
                    counts = (folder / "memory.stat").read_text().split()
                    yield room + int(
                        dict(zip(counts[::2], counts[1::2], strict=True)).get(cache, 0)
                    )
