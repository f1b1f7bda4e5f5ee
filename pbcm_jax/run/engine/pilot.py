"""Measuring how hard a model is to fit, on a pilot sample that does not depend on m."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import numpy as np

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.fitting import descend as lanes
from pbcm_jax.core.fitting.search import stands
from pbcm_jax.core.fitting.solvers.base import MOST_STARTS
from pbcm_jax.core.fitting.solvers.interior import InteriorNewton
from pbcm_jax.core.fitting.starts import Library
from pbcm_jax.outcome import Status
from pbcm_jax.run.engine import searches
from pbcm_jax.run.engine.blocks import length, rows_of, stacked
from pbcm_jax.run.engine.fitter import Fitter

Hints = Sequence[Sequence[float]]  # Coordinates, in a form that a checkpoint's settings can hold.

PILOT_SIZE = 256
_FIRST_LOOK = 1024  # Starts over all the pilot's data sets, in each of two rounds.
_MOST_SHARING_ROUNDS = 6
_PROBED = 64
_SAMPLED = 128  # Of the pilot's data sets, if the user has set the number of starts.
_JITTER = 0.03
_ACCEPTED_MISS_RATE = 2e-4


class Guess(NamedTuple):
    """A linear prediction of the optimum from the data, which saves about half of the steps."""

    intercept: np.ndarray
    weights: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    def __call__(self, data: PyTree) -> np.ndarray:
        # Unlike BLAS, einsum gives a row the same bits whatever rows surround it.
        x = self.intercept + np.einsum("nc,pc->np", _features(data), self.weights)
        return np.clip(x, self.lower, self.upper)[:, None]


@dataclass(frozen=True)
class Plan:
    """How to fit one model. `guesses` holds a first start for each source of data."""

    starts: int
    library: Library | None = None
    lean: InteriorNewton | None = None
    guesses: Mapping[str, Guess] = field(default_factory=dict)
    own_fitter: bool = False
    enough: int | None = None  # A search may stop once this many starts agree on its best.
    probing: bool = False  # Whether every fit is probed, and not only those that are audited.
    hints: Hints = ()  # Optima that an audit found and the search had missed.

    @property
    def wary_lean(self) -> InteriorNewton | None:
        """For searches that stray from where the pilot's optima lie."""
        return self.lean and self.lean._replace(wary=True)

    @property
    def audit_starts(self) -> int:
        return max(self.starts, min(self.more_starts, 256))

    @property
    def more_starts(self) -> int:
        """What a failed audit raises the effort to."""
        return min(max(16, 4 * self.starts), MOST_STARTS)

    def raised_to(self, starts: int, hints: Hints) -> "Plan":
        """With more starts, of which many are near the `hints`."""
        starts = min(starts, MOST_STARTS)
        if starts <= self.starts:
            return self
        enough = self.enough and self.enough * starts // self.starts
        return Plan(starts, self.library, enough=enough, probing=True, hints=hints)

    @property
    def parents(self) -> Library | None:
        """The pilot's optima, with the hints in a quarter of the places."""
        if not (self.hints and self.library):
            return self.library
        known = self.library.points[: self.library.count]
        hints = np.resize(self.hints, (1 + len(known) // 3, known.shape[1]))
        return Library.of(np.concatenate([hints, known]))


class Pilot(NamedTuple):
    """Data sets to measure a fitter on, by source."""

    fitter: Fitter
    sources: Mapping[str, PyTree]

    @property
    def data(self) -> PyTree:
        return stacked([self.sources[name] for name in sorted(self.sources)])


def make_plan(fitter: Fitter, pilots: Mapping[str, PyTree]) -> Plan:
    return make_plans([Pilot(fitter, pilots)])[0]


class _Trials:
    """Descents on the data sets of several pilots, which are numbered in one sequence."""

    def __init__(self, pilots: Sequence[Pilot]) -> None:
        self.fitters, self.batches = zip(*((p.fitter, p.data) for p in pilots), strict=True)
        self.sizes = [length(batch) for batch in self.batches]
        self.owner = np.repeat(np.arange(len(pilots)), self.sizes)
        self.rows, self.used = np.arange(len(self.owner)), 0
        self.best = lanes.unreached(len(self.rows), self.fitters[0].size)

    def each(self, fn: Callable[[Fitter, PyTree, np.ndarray], PyTree], rows: np.ndarray) -> PyTree:
        """`fn(fitter, data, rows)` for these rising rows, pilot by pilot."""
        parts = []
        for number in np.unique(self.owner[rows]):
            own = rows[self.owner[rows] == number]
            data = rows_of(self.batches[number], own - sum(self.sizes[:number]))
            parts.append(fn(self.fitters[number], data, own))
        return stacked(parts)

    @property
    def library(self) -> Library:
        report = lanes.unpack(self.best)
        optima = report.x[np.isfinite(report.loss)].astype(float)
        if len(optima):
            # Each has a moved copy, since a symmetric optimum is a saddle for other data.
            scale = _JITTER * np.minimum(np.abs(optima), np.ptp(optima, axis=0))
            moved = optima + scale * np.random.default_rng(0).uniform(-1, 1, optima.shape)
            optima = np.concatenate([optima, moved.clip(optima.min(axis=0), optima.max(axis=0))])
        return Library.of(optima)

    def descend(
        self, rows: np.ndarray, count: int, form: int, library: Library | None, *, building: bool
    ) -> np.ndarray:
        """From new starts, different for each row, which may be `building` on its best so far."""

        def ends_of(fitter: Fitter, data: PyTree, rows: np.ndarray) -> np.ndarray:
            best = self.best[rows] if building else None
            seeds = searches.PILOT + rows
            points = fitter.starts(data, seeds, self.used, count, library, best, patient=building)
            return fitter.descend(data, points, [*fitter.lean_forms, None][form])

        ends = self.each(ends_of, rows)
        self.best[rows] = lanes.best_of(np.concatenate([self.best[rows, None], ends], axis=1))
        self.used += count
        return ends

    def share(self, rows: np.ndarray, count: int) -> None:
        """Let these data sets build on each other's optima, until that helps none of them."""
        for _ in range(_MOST_SHARING_ROUNDS):
            before = self.best[rows]
            self.descend(rows, count, -1, self.library, building=True)
            if not np.any(lanes.is_beaten(before, self.best[rows])):
                return

    def needs_probing(self, ends: np.ndarray) -> bool:
        """Whether a probe has anything to say about a sample of these ends."""
        rows = np.flatnonzero(np.isfinite(lanes.unpack(ends).loss))
        rows = rows[:: 1 + len(rows) // _PROBED]
        if not (rows.size and self.fitters[0].needs_probes):
            return False
        found = self.each(lambda fitter, data, rows: fitter.probe(data, ends[rows]), rows)
        return bool(np.any(found.jumps | ~np.isnan(found.lower[:, 0])))


def make_plans(pilots: Sequence[Pilot]) -> list[Plan]:
    """The least effort that finds all these optima. Pilots of one model pool their evidence."""
    fitter, solver = pilots[0].fitter, pilots[0].fitter.solver
    if not fitter.size:
        return [Plan(1)] * len(pilots)
    trials = _Trials(pilots)
    rows = trials.rows
    if solver.starts:
        return [_given_plan(trials)] * len(pilots)

    # Few data sets get more starts each, so that the evidence for an easy problem is no weaker.
    count = min(max(2, _FIRST_LOOK // len(rows)), solver.thorough_starts // 2)
    for form, lean in enumerate([*fitter.lean_forms, None]):
        fresh = trials.descend(rows, count, form, None, building=False)
        shared = trials.descend(rows, count, form, trials.library, building=True)
        if not trials.library.count:  # There is nothing to learn from. Retries will search harder.
            return [Plan(1)] * len(pilots)
        if fitter.solves_itself and _is_trusted(trials):
            return [Plan(1, trials.library, p.fitter.sprint, own_fitter=True) for p in pilots]
        if has_one_optimum(np.concatenate([fresh, shared], axis=1), trials.best):
            if trials.needs_probing(trials.best):
                continue
            if not lean:
                return [Plan(1, trials.library)] * len(pilots)
            if plans := _lean_plans(pilots, trials):
                return plans

    trials.share(rows, max(count, 4))
    # What follows measures starts of the kind that a run makes. Each wider look goes to fewer
    # data sets: those on which the starts agreed least.
    library, evidence = trials.library, []
    ends = trials.descend(rows, 2 * count, -1, library, building=False)
    for wider, kept in (solver.thorough_starts // 4, 512), (solver.thorough_starts, 128):
        if wider > (done := ends.shape[1]):
            agreement = lanes.reaches(ends, trials.best[rows]).mean(axis=1)
            order = np.lexsort((np.random.default_rng(0).random(len(rows)), agreement))
            hard, easy = np.sort(order[:kept]), order[kept:]
            evidence += [(rows[easy], ends[easy])] * (done > 2 * count)
            more = trials.descend(rows[hard], wider - done, -1, library, building=False)
            rows, ends = rows[hard], np.concatenate([ends[hard], more], axis=1)
        starts, enough = _effort([(e, trials.best[r]) for r, e in [*evidence, (rows, ends)]])
        if starts <= ends.shape[1] // 2:
            break
    probing = trials.needs_probing(trials.best)
    return [Plan(starts, library, enough=enough, probing=probing)] * len(pilots)


def _given_plan(trials: _Trials) -> Plan:
    """The user has set the effort, so a smaller sample only finds parents and looks for jumps.

    It searches as widely as the audit will, which can then try on every data set what one found.
    """
    fitter, rows = trials.fitters[0], trials.rows[:: 1 + (len(trials.rows) - 1) // _SAMPLED]
    starts = fitter.solver.starts or 1
    trials.descend(rows, min(starts, 8), -1, None, building=False)
    probing = trials.needs_probing(trials.best)
    trials.descend(rows, 16 - min(starts, 8), -1, None, building=True)
    trials.share(rows, 8)
    trusted = fitter.solves_itself and _is_trusted(trials)
    return Plan(starts, trials.library, own_fitter=trusted, probing=probing and not trusted)


def _is_trusted(trials: _Trials) -> bool:
    """Whether the model's own fitter mostly has a valid answer, and no descent beat one."""
    own = trials.each(lambda fitter, data, _: fitter.own_ends(data), trials.rows)
    valid = lanes.unpack(own).status == Status.CONVERGED
    return bool(valid.mean() > 0.5 and stands(own, trials.best)[valid].all())


def has_one_optimum(ends: np.ndarray, best: np.ndarray) -> bool:
    """Whether most descents converged, and all of those on a data set to its `best` value."""
    possible = lanes.unpack(best).loss != np.inf
    ends, best = ends[possible], best[possible]
    status = lanes.unpack(ends).status
    settled = np.isin(status, [Status.CONVERGED, Status.PRECISION, Status.ROUNDING])
    return bool(
        settled.sum() > 0.7 * np.sum(status != Status.INFEASIBLE)
        and settled.any(axis=1).mean() > 0.98
        and np.all(lanes.reaches(ends, best)[status == Status.CONVERGED])
    )


def _effort(evidence: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[int, int]:
    """The least starts, and agreeing starts, at which the expected misses are acceptable.

    The evidence is independent descents, and the best end known, for sets of data sets.
    """
    counts = np.array([4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256])
    all_miss, fooled = np.zeros((2, len(counts)))
    for ends, best in evidence:
        fitted = np.isfinite(lanes.unpack(best).loss)
        report, right = lanes.unpack(ends[fitted]), lanes.reaches(ends[fitted], best[fitted])
        all_miss += np.sum((1 - right.mean(axis=1)[:, None]) ** counts, axis=0)
        # A search is fooled if `enough` starts end at one local optimum before any at the best.
        row, column = np.nonzero(~right & (report.status == Status.CONVERGED))
        gaps = np.abs(report.loss[row] - report.loss[row, column, None])
        alike = np.sum(gaps <= lanes.slack(report)[row, column, None], axis=1, keepdims=True)
        odds = alike / (alike + right.sum(axis=1)[row, None])
        fooled += np.sum(odds**counts / alike, axis=0)
    accepted = _ACCEPTED_MISS_RATE * sum(len(ends) for ends, _ in evidence)
    most = 2 * evidence[-1][0].shape[1]
    starts, enough = (min(counts[risk <= accepted], default=most) for risk in (all_miss, fooled))
    # Powers of two leave a margin for the hard data sets that the pilot did not hold.
    starts = min(max(8, 2 ** int(starts - 1).bit_length()), most)
    return starts, int(max(enough * 3 // 2, starts // 16))


def _lean_plans(pilots: Sequence[Pilot], trials: _Trials) -> list[Plan]:
    """One start, from the quickest place and with the quickest curvature, if that never misses."""
    plans, costs, library, wary = [], np.zeros(2), trials.library, False
    for number, (pilot, data) in enumerate(zip(pilots, trials.batches, strict=True)):
        (fitter, sources), best = pilot, trials.best[trials.owner == number]
        names = sorted(sources)
        plan = Plan(1, library)
        if not fitter.model.start and np.isfinite(_features(data)).all():
            edges = np.cumsum([length(sources[name]) for name in names])[:-1]
            guesses = zip(names, np.split(best, edges), strict=True)
            plan = replace(
                plan, guesses={g: _learn_guess(sources[g], e, library) for g, e in guesses}
            )
        points = stacked(
            [
                first_points(fitter, plan, sources[g], np.arange(length(sources[g])), g)
                for g in names
            ]
        )
        for option, lean in enumerate(fitter.lean_forms):
            ends = fitter.descend(data, points, lean)
            report = lanes.unpack(ends)
            converged = report.status == Status.CONVERGED
            missed = np.any(converged & ~lanes.reaches(ends, best))
            # The run can go without being wary if that changes no answer, and hides no rounding.
            unwary = fitter.descend(data, points, lean._replace(wary=False))
            _, _, margin, status, _ = lanes.unpack(unwary)
            differs = ~lanes.reaches(unwary, best) | (report.margin > 2 * margin)
            wary |= bool(np.any(differs & (status == Status.CONVERGED)))
            costs[option] += np.inf if missed else np.sum(report.steps + 200 * ~converged)
        plans.append(plan)
    return [
        replace(plan, lean=pilot.fitter.lean_forms[np.argmin(costs)]._replace(wary=wary))
        for plan, pilot in zip(plans, pilots, strict=True)
        if costs.min() < np.inf
    ]


def first_points(
    fitter: Fitter, plan: Plan, data: PyTree, seeds: np.ndarray, source: str
) -> np.ndarray:
    if source in plan.guesses:
        return plan.guesses[source](data)
    return fitter.starts(data, seeds, 0, 1, plan.library)


def _features(data: PyTree) -> np.ndarray:
    (leaf,) = jax.tree.leaves(data)
    return np.asarray(leaf, float).reshape(len(leaf), -1)


def _learn_guess(data: PyTree, ends: np.ndarray, library: Library) -> Guess:
    known, report = library.points[: library.count], lanes.unpack(ends)
    middle, fitted = known.mean(axis=0), np.isfinite(report.loss)
    features, optima = _features(data), np.where(fitted[:, None], report.x, middle)
    centre, mean = features.mean(axis=0), optima.mean(axis=0)
    weights = np.zeros((len(centre), len(mean)))
    if len(features) >= 2 * len(centre):
        weights = np.linalg.lstsq(features - centre, optima - mean, rcond=1e-6)[0]
    # A start on a bound could have an infinite loss, so guesses keep a little towards the middle.
    lower, upper = (0.97 * edge + 0.03 * middle for edge in (optima.min(0), optima.max(0)))
    return Guess(mean - centre @ weights, np.ascontiguousarray(weights.T), lower, upper)
