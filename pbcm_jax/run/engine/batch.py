"""Fitting a batch of data sets by a plan, checking the fits, and mending what the checks find."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from pbcm_jax.analysis.records.record import Flag
from pbcm_jax.core.arrays import PyTree, epsilon
from pbcm_jax.core.fitting import descend as lanes
from pbcm_jax.core.fitting.search import final_status
from pbcm_jax.core.fitting.solvers.base import MOST_STARTS
from pbcm_jax.core.fitting.solvers.interior import InteriorNewton
from pbcm_jax.core.model.model import Params
from pbcm_jax.outcome import Status, is_answer
from pbcm_jax.run.engine import searches
from pbcm_jax.run.engine.blocks import length, rows_of
from pbcm_jax.run.engine.fitter import Fitter
from pbcm_jax.run.engine.kernels import Score
from pbcm_jax.run.engine.pilot import Plan, first_points

MOST_HINTS = 16  # The better optima from an audit that a repeated run builds on.
_MOST_MISSED = 1e-3
_SEEDS_APART = 2**19


class Fits(NamedTuple):
    gof: np.ndarray
    status: np.ndarray
    flags: np.ndarray
    params: Params
    x: np.ndarray  # Their coordinates.


def is_audited(index: np.ndarray, participants: int = 1) -> np.ndarray:
    """The first 64, and 8 from each square of a multiple of 16: a subsample of about sqrt(m) / 2.

    Neighbours are audited together, which fills the lanes. Participants share the work, so that
    a group's audit is about as large as one long run's.
    """
    stride = 16 * int(np.sqrt(participants))
    root = stride * (np.sqrt(index) // stride).astype(np.int64)
    return np.where(root > 0, index - root**2 < 8, index < max(4, 64 // participants))


def miss_tolerance(nll: bool, typical_gof: float) -> float:
    """By how much a better optimum must differ to count as a miss."""
    return (1e-3 if epsilon() < 1e-10 else 1e-2) * (1 if nll else typical_gof / 2)


def needs_more_effort(flags: np.ndarray, *, own_data: np.ndarray | None = None) -> bool:
    """Whether a model's checks found misses at a rate above one in a thousand."""
    missed, audited = (np.count_nonzero(flags & bit) for bit in (Flag.MISSED, Flag.AUDITED))
    own = flags[:0] if own_data is None else own_data
    trailed = np.count_nonzero(own & Flag.TRAILED)
    return bool(missed > _MOST_MISSED * audited or trailed > max(1, _MOST_MISSED * own.size))


def corrected(flags: np.ndarray) -> np.ndarray:
    """Where a check found a better optimum than the search had."""
    return (flags & (Flag.MISSED | Flag.TRAILED)) > 0


def fit_batch(
    fitter: Fitter,
    plan: Plan,
    data: PyTree,
    seeds: np.ndarray,
    source: str = "",
    *,
    audited: np.ndarray | None = None,
    tolerance: float = 0,
    truth: np.ndarray | None = None,
    baseline: np.ndarray | None = None,
) -> Fits:
    """Fit `data`, which came from `source` and perhaps from this model at coordinates `truth`.

    A fit depends only on the plan, its own data set and its own seed.
    """
    library = plan.parents
    if plan.own_fitter:
        ends = fitter.own_ends(data)
    elif plan.starts == 1:
        points = first_points(fitter, plan, data, seeds, source)
        ends = fitter.descend(data, points, plan.lean)[:, 0]
    elif plan.starts > fitter.solver.thorough_starts:
        # Independent starts are not enough here, so they build on each other.
        ends = searches.adaptive(fitter, data, seeds, plan.starts, None, library).best
    else:
        ends = searches.independent(fitter, data, seeds, plan.starts, None, library, plan.enough)
    batch = _Batch(fitter, data, seeds, ends)
    batch.retry(plan)

    def refit(rows: np.ndarray) -> np.ndarray:
        # A run that is repeated is audited from new starts.
        fresh, count = seeds[rows] + searches.AUDIT + plan.starts * _SEEDS_APART, plan.audit_starts
        some = rows_of(data, rows)
        lean = plan.wary_lean
        return searches.adaptive(fitter, some, fresh, count, lean, library, patient=False).best

    if fitter.size and truth is not None:
        rows = np.flatnonzero(fitter.score(data, truth).gof < batch.score.gof - tolerance / 100)
        if rows.size:
            batch.flags[rows] |= Flag.TRAILED
            some = rows_of(data, rows)
            ends = fitter.descend(some, truth[rows, None], None)[:, 0]
            batch.offer(rows, searches.finished(fitter, some, ends))
            batch.offer(rows, refit(rows))
    if plan.probing:
        batch.probe(np.arange(len(seeds)))
    if fitter.size and audited is not None and (rows := np.flatnonzero(audited)).size:
        trusted, before = is_answer(batch.status[rows]), batch.score.gof[rows]
        batch.offer(rows, refit(rows))
        batch.retry(plan)
        batch.probe(rows[(batch.score.gof[rows] < before) | (not plan.own_fitter)])
        better = batch.score.gof[rows] < before - tolerance
        batch.flags[rows] |= Flag.AUDITED
        batch.flags[rows[trusted & (better | (batch.status[rows] == Status.ROUGH))]] |= Flag.MISSED
    batch.retry(plan)
    if truth is not None:  # A model cannot lose on a data set for being unable to give it.
        batch.status[batch.status == Status.IMPOSSIBLE] = Status.INFEASIBLE
    return batch.fits(baseline)


def thorough_fits(fitter: Fitter, data: PyTree) -> Fits:
    """The fits to a few data sets, with no effort spared."""
    batch = _Batch(fitter, data, np.zeros(length(data), int), searches.thorough(fitter, data))
    batch.retry(Plan(fitter.solver.thorough_starts))
    return batch.fits()


class _Batch:
    """The best end so far for each data set, with its score."""

    def __init__(self, fitter: Fitter, data: PyTree, seeds: np.ndarray, ends: np.ndarray) -> None:
        self.fitter, self.data, self.seeds = fitter, data, seeds
        self.ends, score = self._scored(data, ends)
        self.score = jax.tree.map(np.array, score)
        self.flags = np.zeros(length(data), np.uint8)
        self._exhausted = (self.status == Status.ROUGH) | self.score.unsupported
        self._out_of_digits = self.status == Status.ROUNDING

    @property
    def status(self) -> np.ndarray:
        return lanes.unpack(self.ends).status

    def _scored(self, data: PyTree, ends: np.ndarray) -> tuple[np.ndarray, Score]:
        ends, score = searches.verified(self.fitter, data, ends)
        status = lanes.unpack(ends).status
        status[:] = final_status(status, score.gof, self.fitter.gof)
        return ends, score

    def offer(self, rows: np.ndarray, ends: np.ndarray) -> None:
        """Keep those of these ends that are clearly better."""
        ends, score = self._scored(rows_of(self.data, rows), ends)
        old, new = lanes.unpack(self.ends[rows]), lanes.unpack(ends)
        self._out_of_digits[rows] |= new.status == Status.ROUNDING
        better = lanes.rank(new) < lanes.rank(old) - np.nan_to_num(old.margin, posinf=0)
        self._keep(rows[better], ends[better], rows_of(score, better))

    def _keep(self, rows: np.ndarray, ends: np.ndarray, score: Score) -> None:
        self.ends[rows] = ends
        for kept, found in zip(jax.tree.leaves(self.score), jax.tree.leaves(score), strict=True):
            kept[rows] = found

    def probe(self, rows: np.ndarray) -> None:
        """Check these fits by values alone. No further search would help one that is rough."""
        if self.fitter.needs_probes and (rows := rows[self.status[rows] != Status.ROUGH]).size:
            some = rows_of(self.data, rows)
            ends = searches.probed(self.fitter, some, self.ends[rows])
            self._keep(rows, *self._scored(some, ends))
            self._exhausted |= self.status == Status.ROUGH

    def retry(self, plan: Plan) -> None:
        """Search ever harder for the fits that failed."""
        fitter, library = self.fitter, plan.parents
        wide = min(max(fitter.solver.thorough_starts, 2 * plan.starts), MOST_STARTS)

        def attempt(search: Callable[[PyTree, np.ndarray], np.ndarray], which: Any = True) -> None:
            rows = np.flatnonzero((self.status != Status.CONVERGED) & ~self._exhausted & which)
            if rows.size:
                self.flags[rows] |= Flag.RETRIED
                self.offer(rows, search(rows_of(self.data, rows), rows))
                # More search rarely makes up for float32, and a whole run may be in that state.
                self._exhausted |= self.status == Status.PRECISION

        def widely(lean: InteriorNewton | None, data: PyTree, rows: np.ndarray) -> np.ndarray:
            seeds = self.seeds[rows] + searches.RETRY
            return searches.adaptive(fitter, data, seeds, wide, lean, library).best

        def carefully(
            lean: InteriorNewton, count: int, data: PyTree, rows: np.ndarray
        ) -> np.ndarray:
            return searches.independent(fitter, data, self.seeds[rows], count, lean, library)

        def onwards(data: PyTree, rows: np.ndarray) -> np.ndarray:
            return searches.finished(fitter, data, self.ends[rows])

        if not fitter.size:
            return
        attempt(functools.partial(widely, plan.wary_lean), self.status == Status.IMPOSSIBLE)
        self._exhausted |= self.status == Status.IMPOSSIBLE
        for count, lean in itertools.product((4, 32), fitter.lean_forms[::-1] if plan.lean else []):
            attempt(functools.partial(carefully, lean._replace(blind=False), count))
        for search in onwards, functools.partial(widely, None), onwards:
            attempt(search)
        self._exhausted |= self.status != Status.CONVERGED

    def fits(self, baseline: np.ndarray | None = None) -> Fits:
        impossible = self.status == Status.IMPOSSIBLE
        flags = self.flags | ((self.score.on_bound & ~impossible) * np.uint8(Flag.ON_BOUND))
        params = {name: self.score.params[name] for name in self.fitter.model.params}
        for name, values in params.items():
            if self.fitter.model.params[name].n_free:
                values[impossible] = np.nan
        baseline = self.fitter.baseline(self.data) if baseline is None else baseline
        gof = np.where(impossible, np.inf, self.score.gof + baseline.astype(float))
        status = self.status.astype(np.uint8)
        status[self._out_of_digits & lanes.unfinished(self.ends)] = Status.ROUNDING
        return Fits(gof, status, flags, params, lanes.unpack(self.ends).x)
