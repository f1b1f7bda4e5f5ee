"""Running a user's functions in joblib's workers, where they may raise errors or die."""

import copy
import functools
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from pbcm_jax.analysis.records.record import MOST_ERRORS
from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.callbacks import contents, is_library, is_own
from pbcm_jax.core.closure import digest
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.external import Code
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.run.external.backends import in_parallel, worker_count

_BATCHES = 4  # For each worker: enough to even out their loads.
_DEATHS = "TerminatedWorkerError", "KilledWorker"  # As loky and Dask name them.
_MOST_DEATHS = 8  # In a row.
_LONGEST = 300  # Characters of a message.


class Failure(NamedTuple):
    message: str


class _Parcel(NamedTuple):
    """The code, with an example by which a worker can tell that it runs as it did at home."""

    name: str
    code: Code
    design: PyTree
    params: Params
    data: PyTree

    def checked(self) -> Code:
        with np.errstate(all="ignore"):
            again = self.code.sample(np.random.default_rng(0), self.params, self.design)
        same = functools.partial(np.allclose, equal_nan=True)
        if again is None or inputs.shapes_of(again) != inputs.shapes_of(self.data):
            raise ValueError(f"Model {self.name!r} must always simulate data of the same shapes.")
        if not jax.tree.all(jax.tree.map(same, again, self.data)):
            raise ValueError(
                f"Model {self.name!r} simulates other data when it is given the same rng again. "
                "Draw every random number from rng. Where workers are processes, as by default, "
                "and not threads, np.random.seed(rng.integers(2**32)) will also do. If it does so, "
                "the workers have imported another version of its module: restart Python."
            )
        return self.code


class Jobs:
    """One external model under one design.

    Attributes:
        errors: The first few different messages of jobs that failed.
    """

    def __init__(self, model: Model, code: Code, design: PyTree) -> None:
        import joblib

        self.name, self.code, self.design = model.name, code, design
        self.errors: list[str] = []
        parcel = _Parcel(model.name, code, design, *inputs.example(model, code, design))
        self.example, self.shapes = parcel.data, inputs.shapes_of(parcel.data)
        self._workers, self._deaths = worker_count(), 0
        backend = joblib.parallel.get_active_backend()[0]
        at_home = self._workers == 1 or getattr(backend, "supports_sharedmem", False)
        self._parcel = parcel.checked() if at_home else _packed(parcel)

    def under(self, design: PyTree) -> "Jobs":
        other = copy.copy(self)
        other.design, other.errors = design, []
        return other

    def typed(self, data: PyTree) -> PyTree:
        """Data travel as floats. They arrive as the example's integers, if they are such."""

        def restored(values: np.ndarray, like: np.ndarray) -> np.ndarray:
            with np.errstate(invalid="ignore"):
                own = values.astype(like.dtype)
            return own if np.array_equal(own, values) else values

        return jax.tree.map(restored, data, self.example)

    def note(self, messages: Sequence[str]) -> None:
        self.errors[:] = list(dict.fromkeys([*self.errors, *messages]))[:MOST_ERRORS]

    def map(self, fn: Callable[..., Any], rows: np.ndarray, tasks: Sequence[PyTree]) -> list[Any]:
        """`fn(code, design, *task)` or a `Failure`, for tasks that each serve one of the `rows`."""
        answers: list[Any] = [Failure("The worker process died.")] * len(tasks)
        lethal: set[int] = set()

        def attempt(batches: list[np.ndarray]) -> None:
            work = functools.partial(_work, fn, self._parcel, self.design)
            try:
                found = in_parallel(work, [[tasks[i] for i in b] for b in batches], self._workers)
            except Exception as error:
                if type(error).__name__ not in _DEATHS:
                    raise
                isolate(batches, error)
                return
            self._deaths = 0
            for batch, values in zip(batches, found, strict=True):
                for i, value in zip(batch, values, strict=True):
                    answers[i] = value

        def isolate(batches: list[np.ndarray], error: Exception) -> None:
            """A death takes down all that was running, so the suspects are run one by one."""
            parts = batches if len(batches) > 1 else list(batches[0][:, None])
            if len(parts) > 1:
                for part in parts:
                    if (left := part[~np.isin(rows[part], list(lethal))]).size:
                        attempt([left])
                return
            lethal.add(rows[parts[0][0]])
            self._deaths += 1
            if self._deaths >= _MOST_DEATHS:
                raise RuntimeError(
                    f"Model {self.name!r} kills every worker that runs it."
                ) from error

        if tasks:
            attempt(
                np.array_split(np.arange(len(tasks)), min(len(tasks), _BATCHES * self._workers))
            )
        self.note([answer.message for answer in answers if isinstance(answer, Failure)])
        return answers


class _Shipment(NamedTuple):
    """What a worker opens once, and again after any edit."""

    parcel: bytes
    modules: tuple[str, ...]  # The user's own. A worker may have imported older versions.
    paths: tuple[str, ...]
    version: str
    sender: int


def _packed(parcel: _Parcel) -> _Shipment:
    """With the user's own modules as they are now, which a worker's import need not give."""
    import cloudpickle

    own = {
        name: module
        for name, module in [*sys.modules.items()]
        if is_own(module) and module.__name__ == name
    }
    by_value = [own[name] for name in own.keys() - cloudpickle.list_registry_pickle_by_value()]
    try:
        for module in by_value:
            cloudpickle.register_pickle_by_value(module)
        sent = cloudpickle.dumps(parcel)
    except Exception:
        sent = b""  # They hold something like a handle to a C library, which a worker must import.
    finally:
        for module in by_value:
            cloudpickle.unregister_pickle_by_value(module)
    try:
        sent = sent or cloudpickle.dumps(parcel)
    except Exception as error:
        raise TypeError(
            f"Model {parcel.name!r} cannot be sent to other processes: {error}. Define it in a "
            "module, or run it within `with joblib.parallel_config(n_jobs=1):`."
        ) from error
    modules, version = tuple(sorted(own.keys() - {"__main__"})), digest(contents(parcel.code))
    return _Shipment(sent, modules, tuple(sys.path), version, os.getpid())


@functools.lru_cache(16)
def _opened(shipment: _Shipment) -> Code:
    if os.getpid() != shipment.sender:
        own = [path for path in shipment.paths if not is_library(path)]
        sys.path[:] = dict.fromkeys([*own, *sys.path, *shipment.paths])
        for name in shipment.modules:
            sys.modules.pop(name, None)
    return pickle.loads(shipment.parcel).checked()


def _work(
    fn: Callable[..., Any], parcel: Code | _Shipment, design: PyTree, tasks: Sequence[PyTree]
) -> list[Any]:
    code, answers = _opened(parcel) if isinstance(parcel, _Shipment) else parcel, []
    for task in tasks:
        try:
            with np.errstate(all="ignore"):
                answers.append(fn(code, design, *task))
        except (Exception, SystemExit) as error:
            answers.append(Failure(_describe(error)))
    return answers


def _describe(error: BaseException) -> str:
    """With the last line of the user's own code that it came through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not is_library(f.filename)]
    place = "".join(f" ({Path(f.filename).name}, line {f.lineno})" for f in frames[-1:])
    return f"{type(error).__name__}: {error}"[:_LONGEST] + place
