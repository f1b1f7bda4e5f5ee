"""A study's record as it fills, kept in step with its checkpoint."""

from dataclasses import replace

import numpy as np

from pbcm_jax.analysis.audit import audit_counts
from pbcm_jax.analysis.records import storage
from pbcm_jax.analysis.records.record import Record
from pbcm_jax.analysis.records.shards import select
from pbcm_jax.outcome import Status
from pbcm_jax.run.engine.checkpoint import Checkpoint
from pbcm_jax.run.engine.study import Study, columns


class Ledger:
    """A shard's also holds the run's first replicates, whose audit it shares with the others.

    Attributes:
        own: Which of the record's replicates were asked for. Only those are saved or returned.
        done: Which have been run, by this pass or an earlier one.
        missing: Which have yet to be run with the study's present effort.
    """

    def __init__(
        self, study: Study, checkpoint: Checkpoint | None, replicates: range, is_shard: bool
    ) -> None:
        index = np.arange(replicates.start, replicates.stop, replicates.step)
        borrowed = [i for i in range(study.first_audited * is_shard) if i not in replicates]
        places = np.searchsorted(index, borrowed)
        self.study, self.checkpoint = study, checkpoint
        self.record = study.blank_record(np.insert(index, places, borrowed))
        self.own = np.insert(np.ones(len(index), bool), places, False)
        self.done, self.missing = np.zeros_like(self.own), np.ones_like(self.own)
        self._first_settings = self.record.settings
        self._starts: dict[str, int] = {}
        self._unsaved: list[np.ndarray] = []

    def _store(self, replicates: np.ndarray, values: list[np.ndarray]) -> np.ndarray:
        rows = np.searchsorted(self.record.replicates, replicates)
        self.done[rows] = False
        unbroken = len(rows) and np.all(np.diff(rows) == 1)  # A slice is several times as quick.
        for target, value in zip(columns(self.record), values, strict=True):
            target[slice(rows[0], rows[-1] + 1) if unbroken else rows] = value
        self.done[rows], self.missing[rows] = True, False
        return rows

    def _select(self, chosen: np.ndarray) -> Record:
        first = int(chosen.argmax())
        rows = slice(first, first + int(chosen.sum()))  # A slice copies nothing.
        return select(self.record, rows if chosen[rows].all() else chosen)

    def first(self) -> Record:
        """The replicates that every shard of the run has."""
        count = np.searchsorted(self.record.replicates, self.study.first_audited)
        return select(self.record, slice(count))

    def result(self) -> Record:
        if self.own.all():
            return self.record
        settings = self.record.settings | {"first_audit": audit_counts(self.first())}
        return replace(self._select(self.own), settings=settings)

    def finished(self) -> Record:
        """The replicates so far, with the effort that all of them had at least."""
        settings = dict(self._first_settings)
        if not self.done[self.own].all():
            settings["interrupted"] = int(self.own.sum())
        if self.study.in_group:
            settings["interrupted_group"] = self.study.group_size
        return replace(self._select(self.done & self.own), settings=settings)

    def restore(self) -> None:
        """Begin, or begin again if the effort has risen, from what the checkpoint holds."""
        if self._starts == self.study.starts:
            return
        self._starts, self.missing[:] = self.study.starts, True
        self.record = replace(self.record, settings=self.study.settings)
        index = self.record.replicates[self.own]
        for path, part in self.checkpoint.parts() if self.checkpoint else ():
            nearest = index[np.searchsorted(index, part.replicates).clip(max=len(index) - 1)]
            wanted = nearest == part.replicates
            again = wanted & ((part.settings["starts"] != self._starts) | _raised(part))
            if (kept := wanted & ~again).any():
                self._store(part.replicates[kept], [column[kept] for column in columns(part)])
            if again.all():
                path.unlink(missing_ok=True)
            elif again.any():
                storage.write(select(part, ~again), path)

    def add(self, replicates: np.ndarray, values: list[np.ndarray], *, saving: bool) -> None:
        rows = self._store(replicates, values)
        if self.checkpoint and saving and self.own[rows].any():
            self._unsaved.append(rows[self.own[rows]])
            if self.checkpoint.is_due() or rows[-1] + 1 == len(self.record.replicates):
                self.save()

    def save(self) -> None:
        if self.checkpoint and self._unsaved:
            rows, self._unsaved = np.concatenate(self._unsaved), []
            self.checkpoint.write(select(self.record, rows))


def _raised(part: Record) -> np.ndarray:
    """The replicates in which external code failed, as it may have only for a while."""
    raised = np.any(part.status == Status.NOT_REPORTED, axis=(0, 2))
    if part.double_gof is not None and any(part.settings.get("errors", {}).values()):
        raised |= np.isnan(part.double_gof).any(axis=(0, 2, 3))  # These keep no status.
    return raised
