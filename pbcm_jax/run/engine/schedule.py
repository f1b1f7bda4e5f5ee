"""Running a study's replicates in chunks, with progress, checkpoints and a memory check."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from pbcm_jax.analysis.approximation import caution, doubts
from pbcm_jax.analysis.failures import refusal, rules_out_figures
from pbcm_jax.analysis.records.record import Record
from pbcm_jax.analysis.records.shards import select
from pbcm_jax.core.arrays import is_whole
from pbcm_jax.core.limits import require_memory
from pbcm_jax.core.model.model import Model
from pbcm_jax.core.rows import pieces
from pbcm_jax.run.engine.checkpoint import Checkpoint
from pbcm_jax.run.engine.devices import Devices, Workers
from pbcm_jax.run.engine.ledger import Ledger
from pbcm_jax.run.engine.pilot import PILOT_SIZE
from pbcm_jax.run.engine.preparation import prepare
from pbcm_jax.run.engine.progress import Progress
from pbcm_jax.run.engine.study import Study

_MOST_REPLICATES = 2**32
_LEAST_CHUNK = 32
_BLOCKS_OF_DESCENTS = 16  # In a chunk: enough to fill the lanes, and few enough to show progress.
_FIRST_LOOK = 128  # Replicates whose failures show whether a longer run is worth going on with.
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
        self.progress, self.chunk_size, self.is_shard = progress, chunk_size, isinstance(m, range)

    def run(
        self, studies: Sequence[Study], saved: Sequence[Checkpoint | None], *, whole: bool = False
    ) -> list[Record]:
        """Each study's record, kept in its checkpoint.

        After Ctrl-C with no checkpoint, and unless they must be `whole`, they hold the finished
        replicates, which for some of a group may be none.
        """
        self._require_memory(studies)
        shown = self.progress and self.workers.leads
        with Progress(shown) as bar:
            prepare(studies, self.workers, bar)
            for study, checkpoint in zip(studies, saved, strict=True):
                study.raise_effort(checkpoint.effort if checkpoint else {})
            pairs = zip(studies, saved, strict=True)
            ledgers = [Ledger(*pair, self.replicates, self.is_shard) for pair in pairs]
            try:
                self._fill(ledgers, bar, "Fitting and auditing")
                while self._raise_effort(ledgers):
                    self._fill(ledgers, bar, "Refitting with more starts")
            except KeyboardInterrupt:
                done = sum(int(ledger.done[ledger.own].sum()) for ledger in ledgers)
                if whole or any(saved) or not done:
                    raise
                warnings.warn(
                    f"Interrupted. The result holds the {done:,} replicates that had finished, of "
                    f"{len(self.replicates) * len(studies):,}.",
                    stacklevel=2,
                )
                return [ledger.finished() for ledger in ledgers]
        records = [ledger.result() for ledger in ledgers]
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

    def _fill(self, ledgers: Sequence[Ledger], bar: Progress, phase: str) -> None:
        """One pass over the missing replicates, with the studies' present plans."""
        for ledger in ledgers:
            ledger.restore()
        total = sum(len(ledger.done) for ledger in ledgers)
        bar.begin(phase, total, "replicates", total - sum(int(e.missing.sum()) for e in ledgers))
        self.workers.wait_for_all()
        try:
            self._stop_if_hopeless(ledgers, bar)
            self._compute(ledgers, total, bar)
        finally:
            for ledger in ledgers:
                ledger.save()

    def _stop_if_hopeless(self, ledgers: Sequence[Ledger], bar: Progress) -> None:
        """Go on in doubling steps while so many fits fail that no figure would be left."""
        m, count, watched = len(self.replicates), _FIRST_LOOK, ledgers[:1]
        while 2 * count <= m:
            self._compute(watched, count, bar)
            parts = [select(ledger.record, slice(count)) for ledger in watched]
            if not all(rules_out_figures(part, m, so_far=True) for part in parts):
                return
            if len(watched) < len(ledgers):
                watched = ledgers
            elif all(rules_out_figures(part, m) for part in parts):
                problem = (
                    f"The run stopped after {count:,} of its {m:,} replicates, as failed fits "
                    "already rule out its figures."
                )
                errors = [text for each in ledgers[0].study.errors.values() for text in each]
                raise refusal(parts[0], problem, *errors)
            else:
                count *= 2

    def _compute(self, ledgers: Sequence[Ledger], count: int, bar: Progress) -> None:
        """What is missing of each ledger's first so many replicates, in whole chunks."""
        workers, jobs = self.workers, []
        count += -count % (self.chunk_size or 1)
        parts = -(-workers.least_threads * workers.hosts // len(ledgers))
        for number, ledger in enumerate(ledgers):
            study, index = ledger.study, ledger.record.replicates[:count][ledger.missing[:count]]
            work = study.fitters[study.names[0]].block, sum(study.starts.values())
            # A job's entries number the study as well as the replicate.
            jobs += chunked(index + number * _MOST_REPLICATES, self.chunk_size, *work, parts)

        def compute(job: np.ndarray) -> list[np.ndarray]:
            return ledgers[job[0] // _MOST_REPLICATES].study.compute(job % _MOST_REPLICATES)

        for job, values in workers.share(compute, jobs):
            ledger = ledgers[job[0] // _MOST_REPLICATES]
            ledger.add(job % _MOST_REPLICATES, values, saving=workers.leads)
            bar.advance(len(job))

    def _raise_effort(self, ledgers: Sequence[Ledger]) -> bool:
        """The first replicates have the first say, since every shard of a run has those."""
        studies = [ledger.study for ledger in ledgers]
        return any(
            _raise_effort(studies, records, self.workers)
            for records in ([e.first() for e in ledgers], [e.record for e in ledgers])
        )


def _raise_effort(studies: Sequence[Study], records: Sequence[Record], workers: Workers) -> bool:
    """Act on each study's audit and on the group's, and say whether any plan changed."""
    flags, pairs = [record.flags for record in records], list(zip(studies, records, strict=True))
    pooled = flags[0] if len(flags) == 1 else np.concatenate(flags, axis=1)
    shared = studies[0].effort_wanted(pooled)
    wanted = [shared | study.effort_wanted(record.flags) for study, record in pairs]

    def findings(name: str) -> list[Sequence[float]]:
        optima = [x for study, record in pairs for x in study.findings(record, name)]
        return optima[:: 1 + len(optima) // _MOST_FINDINGS]

    names = sorted({name for starts in wanted for name in starts})
    found = dict(zip(names, workers.map(findings, names), strict=True))
    changed = []
    for study, starts in zip(studies, wanted, strict=True):
        hints = {name: [*study.plans[name].hints, *found[name]] for name in starts}
        changed.append(study.raise_effort({name: (starts[name], hints[name]) for name in starts}))
    return any(changed)
