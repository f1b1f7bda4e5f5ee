"""Calls on joblib's active back end, with the deaths that it does not handle itself."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil

_WATCH = 0.5  # Seconds between a worker's looks at the process that it serves.


def worker_count() -> int:
    """All cores, unless `joblib.parallel_config` says otherwise."""
    import joblib

    return joblib.effective_n_jobs(joblib.parallel.get_active_backend()[1] or -1)


def in_parallel(fn: Callable[[Any], Any], batches: Sequence[Any], workers: int) -> list[Any]:
    """`fn` of each batch. A worker's death is raised."""
    import joblib

    backend = joblib.parallel.get_active_backend()[0]
    if workers > 1 and type(backend).__name__ == "DaskDistributedBackend":
        # joblib would wait for ever for a task that has killed its worker.
        futures = [
            backend.client.submit(fn, batch, pure=False, **backend.submit_kwargs)
            for batch in batches
        ]
        try:
            with backend.retrieval_context():
                return backend.client.gather(futures)
        finally:
            backend.client.cancel(futures)
    options: dict[str, Any] = {"batch_size": 1, "max_nbytes": None}
    if isinstance(backend, joblib.parallel.LokyBackend):
        own = {"initializer": None, "initargs": ()} | backend.backend_kwargs
        watched = os.getpid(), own["initializer"], own["initargs"]
        options |= {"initializer": _end_with, "initargs": watched}
    return joblib.Parallel(workers, **options)(map(joblib.delayed(fn), batches))


def _end_with(pid: int, initializer: Callable[..., Any] | None, arguments: tuple[Any, ...]) -> None:
    """Ends this worker and its programs with that process, which a signal leaves no time to."""

    def watch() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            served = psutil.Process(pid)
            while served.is_running() and served.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_WATCH)
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    if initializer:
        initializer(*arguments)
