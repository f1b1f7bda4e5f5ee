"""Spreading independent jobs over cores, devices and hosts.

Chunks share nothing, so each runs whole on one device, driven by a thread of its own. One XLA
call keeps little more than one core busy, so each core counts as a device.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar, cast

import jax
import numpy as np
from jax.experimental import multihost_utils

from pbcm_jax.core.arrays import PyTree, is_whole
from pbcm_jax.core.compiling import public
from pbcm_jax.core.model.external import code_of
from pbcm_jax.core.model.model import Model
from pbcm_jax.core.rows import padded, rows_of

Devices = int | Sequence[Any] | None  # `jax.Device` is no type that a checker can read.
Job = TypeVar("Job")
Answer = TypeVar("Answer")
Arguments = ParamSpec("Arguments")

# A `with` block sets these for its own thread alone.
_INHERITED = (
    "enable_x64",
    "threefry_partitionable",
    "default_matmul_precision",
    "default_prng_impl",
    "numpy_rank_promotion",
    "numpy_dtype_promotion",
    "debug_nans",
    "debug_infs",
    "log_compiles",
)


class Workers:
    """The devices that a call may use: a list, a number of them, or None for all.

    With an external model among `models`, joblib has the cores. Jobs then run in the caller's own
    thread, which alone sees joblib's settings.
    """

    def __init__(self, devices: Devices = None, models: Sequence[Model] = ()) -> None:
        import joblib

        chosen = _chosen(devices)
        self.devices = [d for d in chosen if d.process_index == jax.process_index()]
        hosts = {device.process_index for device in chosen}
        if not self.devices or len(hosts) not in (1, jax.process_count()):
            raise ValueError("devices must be this host's own, or include some from every host.")
        self.hosts = len(hosts)
        # joblib's count heeds this process's affinity, and a container's or a job's quota.
        cores = joblib.cpu_count() if self.backend == "cpu" else len(self.devices)
        self.threads = 2 * cores  # A second keeps a device busy while the host handles results.
        if any(map(code_of, models)):
            self.threads = 1
        kind = self.devices[0].device_kind
        self.description = kind if len(chosen) == 1 else f"{len(chosen)} x {kind}"

    @property
    def backend(self) -> str:
        return self.devices[0].platform

    @functools.cached_property
    def least_threads(self) -> int:
        """Of any host. They may differ in cores, and must all cut the same chunks."""
        if self.hosts == 1:
            return self.threads
        return int(multihost_utils.process_allgather(np.int32(self.threads)).min())

    @property
    def leads(self) -> bool:
        """Whether this host does what only one should, such as writing files."""
        return self.hosts == 1 or jax.process_index() == 0

    def map(self, fn: Callable[[Job], Answer], jobs: Iterable[Job]) -> Iterator[Answer]:
        """`fn` of each job, in order, on this host."""
        if self.threads == 1:
            yield from map(fn, jobs)
            return
        settings = [(state, state.value) for state in (getattr(jax, name) for name in _INHERITED)]

        def work(job: Job, device: Any) -> Answer:
            with jax.default_device(device), contextlib.ExitStack() as stack:
                for state, value in settings:
                    stack.enter_context(state(value))
                return fn(job)

        pending: collections.deque[Future[Answer]] = collections.deque()
        pool = ThreadPoolExecutor(self.threads)
        try:
            for job, device in zip(jobs, itertools.cycle(self.devices)):
                pending.append(pool.submit(work, job, device))
                if len(pending) > 2 * self.threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def wait_for_all(self) -> None:
        if self.hosts > 1:
            multihost_utils.sync_global_devices("pbcm_jax")

    def share(
        self, fn: Callable[[np.ndarray], PyTree], chunks: Sequence[np.ndarray]
    ) -> Iterator[tuple[np.ndarray, PyTree]]:
        """Each chunk with `fn` of it, which has a row per entry. Hosts take turns."""
        if self.hosts == 1:
            yield from zip(chunks, self.map(fn, chunks), strict=True)
            return
        turns = [chunks[i : i + self.hosts] for i in range(0, len(chunks), self.hosts)]
        mine = [turn[jax.process_index() % len(turn)] for turn in turns]
        for turn, answer in zip(turns, self.map(fn, mine), strict=True):
            answers = jax.tree.map(_gathered, padded(answer, max(map(len, turn))))
            for host, chunk in enumerate(turn):
                yield chunk, rows_of(answers, (host, slice(len(chunk))))


def _gathered(values: np.ndarray) -> np.ndarray:
    """Every host's array, sent as bytes, since JAX in float32 mode would round a float64."""
    sent = np.ascontiguousarray(values).view(np.uint8)
    return np.ascontiguousarray(multihost_utils.process_allgather(sent)).view(values.dtype)


def on_its_devices(verb: Callable[Arguments, Answer]) -> Callable[Arguments, Answer]:
    """Makes the work that a verb does in the caller's own thread obey `devices=` too."""

    @functools.wraps(verb)
    def placed(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Answer:
        if (devices := kwargs.get("devices")) is None:
            return verb(*args, **kwargs)
        with jax.default_device(Workers(cast(Devices, devices)).devices[0]):
            return verb(*args, **kwargs)

    return public(placed)


def _chosen(devices: Any) -> list[Any]:
    default = jax.default_device.value
    if devices is None:
        return [default] if isinstance(default, jax.Device) else jax.devices(default)
    if is_whole(devices, 1) and devices <= jax.device_count():
        return jax.devices()[:devices]
    if isinstance(devices, jax.Device):
        return [devices]
    if isinstance(devices, Sequence) and {type(device) for device in devices} == {jax.Device}:
        return list(devices)
    raise ValueError(
        f"devices must be a list from jax.devices(), or a number from 1 to {jax.device_count()}, "
        f"not {devices!r}."
    )
