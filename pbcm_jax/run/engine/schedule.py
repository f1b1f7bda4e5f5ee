"""Running a study's replicates in chunks, with progress, checkpoints and a memory check."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pbcm_jax.analysis.approximation import caution, doubts
from pbcm_jax.analysis.records import storage
from pbcm_jax.analysis.records.record import Record
from pbcm_jax.analysis.records.shards import select
from pbcm_jax.core.arrays import is_whole
from pbcm_jax.core.limits import require_memory
from pbcm_jax.core.model.model import Model
from pbcm_jax.core.rows import pieces
from pbcm_jax.run.engine.checkpoint import Checkpoint
from pbcm_jax.run.engine.devices import Devices, Workers
from pbcm_jax.run.engine.pilot import PILOT_SIZE
from pbcm_jax.run.engine.preparation import prepare
from pbcm_jax.run.engine.progress import Progress
from pbcm_jax.run.engine.study import Study, columns

_MOST_REPLICATES = 2**32
_LEAST_CHUNK = 32
_BLOCKS_OF_DESCENTS = 16  # In a chunk: enough to fill the lanes, and few enough to show progress.
_MOST_FINDINGS = 64  # Of one pass's audits. Every saved part holds them in its settings.


def as_replicates(m: Any) -> range:
    if isinstance(m, float) and m.is_integer():  # as in m=1e6
        m = int(m)
    replicates = range(m) if is_whole(m, 1) else m
    if not (
        isinstance(replicates, range) and replicates and replicates.step > 0 <= replicates.start
    ):
        raise ValueError(
            f"m must be a whole number of at least 1, or a rising range of replicates, not {m!r}."
        )
    return replicates


def check_chunk_size(chunk_size: Any) -> None:
    if chunk_size is not None and not is_whole(chunk_size, 1):
        raise ValueError(f"chunk_size must be None or at least 1, not {chunk_size!r}.")


def chunked(
    index: np.ndarray, chunk_size: int | None, block: int, starts: int, parts: int
) -> list[np.ndarray]:
    """`index` in chunks of at most a block: by default at least `parts`, of about equal work."""
    even = min(-(-len(index) // parts), _BLOCKS_OF_DESCENTS * block // starts)
    return pieces(index, min(block, chunk_size or max(_LEAST_CHUNK, even)))


class Schedule:
    """Which replicates to run, and how. Building one checks these arguments."""

    def __init__(
        self,
        models: Sequence[Model],
        m: Any,
        progress: bool,
        chunk_size: int | None,
        devices: Devices,
    ) -> None:
        check_chunk_size(chunk_size)
        self.replicates, self.workers = as_replicates(m), Workers(devices, models)
        self.progress, self.chunk_size = progress, chunk_size

    def run(
        self, studies: Sequence[Study], saved: Sequence[Checkpoint | None], *, whole: bool = False
    ) -> list[Record]:
        """Each study's record, kept in its checkpoint.

        After Ctrl-C with no checkpoint, and unless they must be `whole`, they hold the finished
        replicates, which for some of a group may be none.
        """
        self._require_memory(studies)
        index = np.arange(self.replicates.start, self.replicates.stop, self.replicates.step)
        shown = self.progress and self.workers.leads
        with Progress(shown) as bar:
            prepare(studies, self.workers, bar)
            for study, checkpoint in zip(studies, saved, strict=True):
                study.raise_effort(checkpoint.effort if checkpoint else {})
            ledgers = [_Ledger(*each, index) for each in zip(studies, saved, strict=True)]
            try:
                self._fill(ledgers, bar, "Fitting and auditing")
                while _raise_effort(ledgers, self.workers):
                    self._fill(ledgers, bar, "Refitting with more starts")
            except KeyboardInterrupt:
                done = sum(int(ledger.done.sum()) for ledger in ledgers)
                if whole or any(saved) or not done:
                    raise
                warnings.warn(
                    f"Interrupted. The result holds the {done:,} replicates that had finished, of "
                    f"{len(index) * len(studies):,}.",
                    stacklevel=2,
                )
                return [ledger.finished() for ledger in ledgers]
        records = [ledger.record for ledger in ledgers]
        if things := [thing for record in records for thing in doubts(record)]:
            warnings.warn(caution(things[: len(records[0].names) + 1]), stacklevel=2)
        return records

    def _require_memory(self, studies: Sequence[Study]) -> None:
        study, replicates = studies[0], self.replicates
        count = (replicates.stop - replicates.start - 1) // replicates.step + 1
        # Analysing a result takes about as much again as its GOFs.
        needed = count * len(studies) * (study.bytes_per_replicate() + 8 * len(study.names) ** 2)
        remedy = "Pass keep_params=False, lower m," if study.keep_params else "Lower m,"
        require_memory(needed, f"m = {count:,}", f"{remedy} or run shards with m=range(...)")
        cells = max(fitter.problem.n_cells for fitter in study.fitters.values())
        # The pilot's data sets from every model, and a chunk's for every thread, each with a copy.
        held = PILOT_SIZE * len(study.names) + min(count, _LEAST_CHUNK) * self.workers.threads
        remedy = "Pool the trials of each condition"
        require_memory(16 * cells * held, f"A run on data sets of {cells:,} values", remedy)
        if replicates[-1] >= _MOST_REPLICATES:
            raise ValueError(f"m reaches replicate {replicates[-1]:,}. Keep it below 2**32.")

    def _fill(self, ledgers: Sequence["_Ledger"], bar: Progress, phase: str) -> None:
        """One pass over the missing replicates, with the studies' present plans."""
        workers, jobs = self.workers, []
        parts = -(-workers.least_threads * workers.hosts // len(ledgers))
        for number, ledger in enumerate(ledgers):
            study = ledger.study
            work = study.fitters[study.names[0]].block, sum(study.starts.values())
            # A job's entries number the study as well as the replicate.
            jobs += chunked(
                ledger.restore() + number * _MOST_REPLICATES, self.chunk_size, *work, parts
            )
        total = sum(len(ledger.done) for ledger in ledgers)
        bar.begin(phase, total, "replicates", total - sum(map(len, jobs)))
        workers.wait_for_all()

        def compute(job: np.ndarray) -> list[np.ndarray]:
            return ledgers[job[0] // _MOST_REPLICATES].study.compute(job % _MOST_REPLICATES)

        try:
            for job, values in workers.share(compute, jobs):
                ledger = ledgers[job[0] // _MOST_REPLICATES]
                ledger.add(job % _MOST_REPLICATES, values, saving=workers.leads)
                bar.advance(len(job))
        finally:
            for ledger in ledgers:
                ledger.save()


def _raise_effort(ledgers: Sequence["_Ledger"], workers: Workers) -> bool:
    """Act on each study's audit and on the group's, and say whether any plan changed."""
    flags = [ledger.record.flags for ledger in ledgers]
    pooled = flags[0] if len(flags) == 1 else np.concatenate(flags, axis=1)
    shared = ledgers[0].study.effort_wanted(pooled)
    wanted = [shared | ledger.study.effort_wanted(ledger.record.flags) for ledger in ledgers]

    def findings(name: str) -> list[Sequence[float]]:
        optima = [x for ledger in ledgers for x in ledger.study.findings(ledger.record, name)]
        return optima[:: 1 + len(optima) // _MOST_FINDINGS]

    names = sorted({name for starts in wanted for name in starts})
    found = dict(zip(names, workers.map(findings, names), strict=True))
    changed = []
    for study, starts in zip((ledger.study for ledger in ledgers), wanted, strict=True):
        hints = {name: [*study.plans[name].hints, *found[name]] for name in starts}
        changed.append(study.raise_effort({name: (starts[name], hints[name]) for name in starts}))
    return any(changed)


class _Ledger:
    """A study's record as it fills, kept in step with its checkpoint."""

    def __init__(self, study: Study, checkpoint: Checkpoint | None, index: np.ndarray) -> None:
        self.study, self.checkpoint, self.record = study, checkpoint, study.blank_record(index)
        self.done = np.zeros(len(index), bool)  # By this pass or an earlier one.
        self._first_settings = self.record.settings
        self._unsaved: list[np.ndarray] = []

    def _store(self, replicates: np.ndarray, values: list[np.ndarray]) -> np.ndarray:
        rows = np.searchsorted(self.record.replicates, replicates)
        self.done[rows] = False
        unbroken = len(rows) and np.all(np.diff(rows) == 1)  # A slice is several times as quick.
        for target, value in zip(columns(self.record), values, strict=True):
            target[slice(rows[0], rows[-1] + 1) if unbroken else rows] = value
        self.done[rows] = True
        return rows

    def finished(self) -> Record:
        """The replicates so far, with the effort that all of them had at least."""
        settings, count = dict(self._first_settings), int(self.done.sum())
        if count < len(self.done):
            settings["interrupted"] = len(self.done)
        if self.study.in_group:
            settings["interrupted_group"] = self.study.group_size
        rows = slice(count) if self.done[:count].all() else self.done  # A slice copies nothing.
        return replace(select(self.record, rows), settings=settings)

    def restore(self) -> np.ndarray:
        """Take what the checkpoint holds, and give the replicates that are still missing."""
        self.record = replace(self.record, settings=self.study.settings)
        index = self.record.replicates
        missing = np.ones(len(index), bool)
        for path, part in self.checkpoint.parts() if self.checkpoint else ():
            nearest = index[np.searchsorted(index, part.replicates).clip(max=len(index) - 1)]
            wanted = nearest == part.replicates
            if part.settings["starts"] == self.study.starts:
                for name, messages in part.settings.get("errors", {}).items():
                    self.study.errors[name][:] = dict.fromkeys(
                        [*self.study.errors[name], *messages]
                    )
                values = [column[wanted] for column in columns(part)]
                missing[self._store(part.replicates[wanted], values)] = False
            elif wanted.all():  # The audit called for more starts, so these are run again.
                path.unlink(missing_ok=True)
            elif wanted.any():
                storage.write(select(part, ~wanted), path)
        return index[missing]

    def add(self, replicates: np.ndarray, values: list[np.ndarray], *, saving: bool) -> None:
        rows = self._store(replicates, values)
        if self.checkpoint and saving:
            self._unsaved.append(rows)
            if self.checkpoint.is_due() or rows[-1] + 1 == len(self.record.replicates):
                self.save()

    def save(self) -> None:
        if self.checkpoint and self._unsaved:
            rows, self._unsaved = np.concatenate(self._unsaved), []
            self.checkpoint.write(select(self.record, rows))
