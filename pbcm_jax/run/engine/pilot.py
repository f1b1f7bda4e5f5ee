"""Measuring how hard a model is to fit, on a pilot sample that does not depend on m."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pbcm_jax.core.arrays import PyTree, float_dtype
from pbcm_jax.core.fitting.endpoint import Endpoint
from pbcm_jax.core.fitting.plan import MOST_STALLED, PILOT_SEED, Effort, Origin, Plan, Stage
from pbcm_jax.core.fitting.search import Outcome
from pbcm_jax.core.fitting.stages import Rows, State
from pbcm_jax.core.fitting.starts import Guess, Library, features
from pbcm_jax.core.model.coordinates import Coordinates
from pbcm_jax.core.rows import download, length, rows_of, stacked
from pbcm_jax.outcome import Status
from pbcm_jax.run.engine.audit import MOST_THRIFT
from pbcm_jax.run.engine.devices import Workers
from pbcm_jax.run.engine.fitter import Fitter

PILOT_SIZE, _LEAST_SIZE = 256, 32  # Data sets from each source.
_FIRST_LOOK = 1024  # Starts over all the pilot's data sets, in each of two rounds.
_WIDER_LOOKS = (4, 512), (1, 128)  # A divisor of a thorough search's starts, and for how many.
_MOST_SHARING_ROUNDS = 6
_PROBED = 32  # Data sets.
_SAMPLED = 128  # Data sets, if the user has set the number of starts.
_SAMPLED_STARTS = 16, 96  # For each of those, by the full solver and by the light one.
_MOST_PARTS = 64  # Of a group's sources of data: those on which the guesses are tried.
_MOST_JOBS = 4  # Whatever the cores, since every host must come to the same plan.
_LEAST_JOB = 1024  # Descents. Fewer would leave too many lanes idle at the end.
_JITTER = 0.03  # Of the optima's sizes, for their moved copies.
_INSET = 0.03  # Of the way from the outermost optima to their middle, where guesses are kept.
_ON_BOUND, _OFF_BOUND = 1e-3, 0.3  # Of the optima's usual distance from it.
_ACCEPTED_MISS_RATE = 2e-4
_LEAST_SETTLED, _MOST_UNSOLVED = 0.7, 0.02  # Shares of descents, and of data sets.
_LEAST_STARTS = 8  # Wherever there is more than one optimum.
_FAILURE_COST = 200  # In steps.
_EFFORTS = np.array([4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256])


class Pilot(NamedTuple):
    """Data sets to measure a fitter on, by source."""

    fitter: Fitter
    sources: Mapping[str, PyTree]

    def thinned(self) -> "Pilot":
        count = max(PILOT_SIZE // self.fitter.thrift, _LEAST_SIZE)
        return self._replace(sources=rows_of(self.sources, slice(count)))


class _Path(NamedTuple):
    """How descents go."""

    light: bool
    on_logits: bool = False


_LIGHT, _FULL = [_Path(True), _Path(True, True)], _Path(False)


class _Trials:
    """Descents on the data sets of several pilots, which are numbered in one sequence."""

    def __init__(
        self, pilots: Sequence[Pilot], workers: Workers, tick: Callable[[int], object]
    ) -> None:
        self.pilots, self.workers, self.tick, self.fitter = pilots, workers, tick, pilots[0].fitter
        self.batches = [stacked([p.sources[name] for name in sorted(p.sources)]) for p in pilots]
        self.sizes = [length(batch) for batch in self.batches]
        self.owner = np.repeat(np.arange(len(pilots)), self.sizes)
        coordinates = Coordinates(self.fitter.model.params)
        self.box = np.array([coordinates.lower, coordinates.upper])
        self.rows, self.used = np.arange(len(self.owner)), 0
        self.best = Endpoint(*map(np.array, Endpoint.unreached(len(self.rows), self.fitter.size)))

    def run(
        self,
        rows: np.ndarray,
        stage: Stage,
        effort: Effort,
        library: Library | None = None,
        guess: Guess | None = None,
        *,
        resumed: bool = True,
    ) -> tuple[State, Endpoint]:
        """What one stage makes of these rising rows, and its (rows, starts) descents."""
        starts = max(effort.most, 1)

        def read(outcome: Outcome, _: Rows, count: int) -> tuple[State, Endpoint]:
            ends = download(outcome.ends, count * starts)
            shaped = (a.reshape(count, starts, *a.shape[1:]) for a in ends)
            state, least = download(outcome.state, count), self.fitter.indifference / 5
            state = state._replace(best=state.best._replace(margin=state.best.margin.clip(least)))
            return state, Endpoint(*shaped)

        def job(own: np.ndarray) -> tuple[State, Endpoint]:
            number = self.owner[own[0]]
            fitter = self.pilots[number].fitter
            data = rows_of(self.batches[number], own - sum(self.sizes[:number]))
            policy, best = fitter.only(stage, effort, library, guess), rows_of(self.best, own)
            found = fitter.over(
                policy, data, read, own, best=best if resumed else None, size=fitter.block // starts
            )
            self.tick(len(own) * starts)
            return found

        parts = np.split(rows, 1 + np.flatnonzero(np.diff(self.owner[rows])))
        if len(parts) == 1:
            jobs = 1 + len(rows) * starts * self.fitter.thrift // _LEAST_JOB
            parts = np.array_split(rows, min(len(rows), _MOST_JOBS, jobs))
        return stacked(list(self.workers.map(job, parts)))

    @property
    def library(self) -> Library:
        optima = self.best.x[np.isfinite(self.best.loss)].astype(float)
        if len(optima) and not self.fitter.problem.cellwise:
            optima = _off_bounds(optima, self.box)
        if len(optima):
            # Each has a moved copy, since a symmetric optimum is a saddle for other data.
            scale = _JITTER * np.minimum(np.abs(optima), np.ptp(optima, axis=0))
            moved = optima + scale * np.random.default_rng(0).uniform(-1, 1, optima.shape)
            optima = np.concatenate([optima, moved.clip(optima.min(axis=0), optima.max(axis=0))])
        return Library.of(optima)

    def descend(
        self, rows: np.ndarray, count: int, path: _Path, library: Library | None, *, building: bool
    ) -> Endpoint:
        """From new starts, different for each row, which may be `building` on its best so far."""
        parts = []
        for done in range(0, count, self.fitter.block):
            some = min(count - done, self.fitter.block)
            effort = Effort(some, some, round=some, seed=PILOT_SEED, number=self.used)
            effort = effort._replace(building=building, patient=building)
            effort = effort._replace(full=not path.light, on_logits=path.on_logits)
            state, ends = self.run(rows, Stage.FIRST, effort, library)
            for column, values in zip(self.best, state.best, strict=True):
                column[rows] = values
            self.used += some
            parts.append(ends)
        return _joined(*parts)

    def reached(self, ends: Endpoint, rows: np.ndarray) -> np.ndarray:
        return ends.reaches(rows_of(self.best, (rows, None)))

    def share(self, rows: np.ndarray, count: int, path: _Path) -> None:
        """Let these data sets build on each other's optima, until that helps none of them."""
        for _ in range(_MOST_SHARING_ROUNDS):
            before = rows_of(self.best, rows)
            self.descend(rows, count, path, self.library, building=True)
            if not np.any(before.is_beaten_by(rows_of(self.best, rows))):
                return

    def needs_probing(self) -> bool:
        """Whether a probe has anything to say about a sample of the best ends."""
        rows = np.flatnonzero(np.isfinite(self.best.loss))
        if not rows.size:
            return False
        state, _ = self.run(
            rows[:: 1 + len(rows) * self.fitter.thrift // _PROBED],
            Stage.PROBE,
            Effort(origin=Origin.PROBED),
        )
        return bool(np.any((state.restarts > 0) | (state.best.status == Status.ROUGH)))

    def trusts_own_fitter(self) -> bool:
        """Whether the model's own fitter mostly has a valid answer, and no descent beat one."""
        if not self.fitter.problem.solves_itself:
            return False
        state, _ = self.run(self.rows, Stage.FITTER, Effort(origin=Origin.FITTED), resumed=False)
        return bool(
            state.own.mean() > 0.5 and not np.any(state.best.is_beaten_by(self.best) & state.own)
        )

    def plans(self, starts: int, path: _Path, **settings: PyTree) -> list[Plan]:
        usual = {"library": self.library, "thrift": self.fitter.thrift, **path._asdict()}
        settings = usual | settings
        guesses = (dict.fromkeys(p.sources, p.fitter.no_guess) for p in self.pilots)
        return [Plan(self.fitter.solver, starts, guesses=each, **settings) for each in guesses]


def _off_bounds(optima: np.ndarray, box: np.ndarray) -> np.ndarray:
    """A variance has no slope at 0, so a descent that began there would stay."""
    for bound in box:
        gaps = np.where(np.isfinite(bound), optima - bound, 0)
        usual = np.quantile(np.abs(gaps), 0.75, axis=0) * np.sign(gaps.sum(axis=0))
        on_bound = np.abs(gaps) < _ON_BOUND * np.abs(usual)
        optima = np.where(on_bound, optima + _OFF_BOUND * usual, optima)
    return optima


def _joined(*parts: Endpoint) -> Endpoint:
    return Endpoint(*(np.concatenate(columns, axis=1) for columns in zip(*parts, strict=True)))


@np.errstate(invalid="ignore", over="ignore")
def make_plans(
    pilots: Sequence[Pilot], workers: Workers, tick: Callable[[int], object]
) -> list[Plan]:
    """The least effort that finds all these optima. Pilots of one model pool their evidence."""
    thrift = pilots[0].fitter.thrift
    trials = _Trials([pilot.thinned() for pilot in pilots], workers, tick)
    rows, fitter, solver = trials.rows, trials.fitter, trials.fitter.solver
    if not (fitter.size and fitter.searches):
        return trials.plans(1, _FULL)
    if solver.starts:
        return _given_plans(trials, solver.starts)

    # Few data sets get more starts each, so that the evidence for an easy problem is no weaker.
    count = min(max(2, _FIRST_LOOK // thrift // len(rows)), solver.thorough_starts // 2)
    smooth: dict[_Path, Endpoint] = {}
    for path in [*_LIGHT * fitter.light, _FULL]:
        if smooth and not path.light:
            break
        fresh = trials.descend(rows, count, path, None, building=False)
        ends = _joined(fresh, trials.descend(rows, count, path, trials.library, building=True))
        if not trials.library.size:  # There is nothing to learn from. Retries will search harder.
            return trials.plans(1, _FULL)
        if trials.trusts_own_fitter():
            return trials.plans(1, path, own_fitter=True)
        easy = _has_one_optimum(ends, trials.best) and not trials.needs_probing()
        if easy and (plans := _guessing_plans(trials) if path.light else trials.plans(1, path)):
            return plans
        if path.light and _is_smooth(ends, trials.best, thrift):
            smooth[path] = ends

    def cost(path: _Path) -> float:
        return smooth[path].steps.sum() / (1 + trials.reached(smooth[path], rows).sum())

    return _many_starts(trials, count, min(smooth, key=cost, default=_FULL))


def _many_starts(trials: _Trials, count: int, path: _Path) -> list[Plan]:
    """Measures starts of the kind that a run makes.

    Each wider look goes to fewer data sets: those on which the starts agreed least.
    """
    rows = trials.rows
    trials.share(rows, max(count, 4), path)
    library, evidence = trials.library, []
    ends = trials.descend(rows, 2 * count, path, library, building=False)
    for divisor, kept in _WIDER_LOOKS:
        wider, done = trials.fitter.solver.thorough_starts // divisor, ends.loss.shape[1]
        if wider > done:
            agreement = trials.reached(ends, rows).mean(axis=1)
            order = np.lexsort((np.random.default_rng(0).random(len(rows)), agreement))
            hard, easy = np.split(order, [kept // trials.fitter.thrift])
            hard = np.sort(hard)
            evidence += [(rows[easy], rows_of(ends, easy))] * (done > 2 * count)
            more = trials.descend(rows[hard], wider - done, path, library, building=False)
            rows, ends = rows[hard], _joined(rows_of(ends, hard), more)
        starts, enough = _effort(trials, [*evidence, (rows, ends)])
        if starts <= ends.loss.shape[1] // 2:
            break
    return trials.plans(
        starts, path, library=library, enough=enough, probing=trials.needs_probing()
    )


def _given_plans(trials: _Trials, starts: int) -> list[Plan]:
    """The user has set the effort, so a smaller sample only finds parents and looks for jumps.

    It searches at least as widely as the audit, which can then try everywhere what one found.
    """
    rows, first = trials.rows[:: 1 + (len(trials.rows) - 1) // _SAMPLED], min(starts, _LEAST_STARTS)
    thrift = trials.fitter.thrift
    for path in [*_LIGHT * trials.fitter.light, _FULL]:
        ends = trials.descend(rows, first, path, None, building=False)
        if _is_smooth(ends, rows_of(trials.best, rows), thrift):
            break
    probing = trials.needs_probing()
    if (more := _SAMPLED_STARTS[path.light] // thrift - first) > 0:
        trials.descend(rows, more, path, None, building=True)
    trials.share(rows, _LEAST_STARTS, path)
    trusted = trials.trusts_own_fitter()
    return trials.plans(starts, path, own_fitter=trusted, probing=probing and not trusted)


def _settled(ends: Endpoint, best: Endpoint, leniency: int = 1) -> bool:
    """Whether most descents came to an end, and some on nearly every data set."""
    status = ends.status[(best.loss != np.inf) & (best.status != Status.NOT_REPORTED)]
    settled = np.isin(status, [Status.CONVERGED, Status.PRECISION, Status.ROUNDING])
    enough = settled.sum() > _LEAST_SETTLED * np.sum(status != Status.INFEASIBLE)
    return bool(enough and 1 - settled.any(axis=1).mean() < _MOST_UNSOLVED * leniency)


def _has_one_optimum(ends: Endpoint, best: Endpoint) -> bool:
    agree = ends.reaches(rows_of(best, (slice(None), None)))[ends.converged].all()
    return bool(agree and _settled(ends, best))


def _is_smooth(ends: Endpoint, best: Endpoint, thrift: int) -> bool:
    """Whether the light solver finds what the full one would."""
    stalled = max(np.mean(each.status == Status.STALLED) for each in (ends, best))
    return bool(stalled <= MOST_STALLED * thrift and _settled(ends, best, min(thrift, MOST_THRIFT)))


def _effort(trials: _Trials, evidence: Sequence[tuple[np.ndarray, Endpoint]]) -> tuple[int, int]:
    """The least starts, and agreeing starts, at which the expected misses are acceptable.

    The evidence is independent descents, for sets of rows.
    """
    all_miss, fooled = np.zeros((2, len(_EFFORTS)))
    for rows, descents in evidence:
        fitted = np.isfinite(trials.best.loss[rows])
        ends = rows_of(descents, fitted)
        right = trials.reached(ends, rows[fitted])
        all_miss += np.sum((1 - right.mean(axis=1)[:, None]) ** _EFFORTS, axis=0)
        # A search is fooled if `enough` starts end at one local optimum before any at the best.
        row, column = np.nonzero(~right & ends.converged)
        gaps = np.abs(ends.loss[row] - ends.loss[row, column, None])
        alike = np.sum(gaps <= ends.slack[row, column, None], axis=1, keepdims=True)
        odds = alike / (alike + right.sum(axis=1)[row, None])
        fooled += np.sum(odds**_EFFORTS / alike, axis=0)
    accepted = _ACCEPTED_MISS_RATE * sum(len(rows) for rows, _ in evidence)
    most = 2 * evidence[-1][1].loss.shape[1]
    starts, enough = (min(_EFFORTS[risk <= accepted], default=most) for risk in (all_miss, fooled))
    # Powers of two leave a margin for the hard data sets that the pilot did not hold.
    starts = min(max(_LEAST_STARTS, 2 ** int(starts - 1).bit_length()), most)
    return starts, int(max(enough * 3 // 2, starts // 16))


def _guessing_plans(trials: _Trials) -> list[Plan]:
    """One light descent, from a guess and along the quicker path, if that never misses."""
    library, first, parts = trials.library, 0, []
    guesses: list[dict[str, Guess]] = []
    guessing = not trials.fitter.model.start
    for pilot in trials.pilots:
        guesses.append({})
        for name, data in sorted(pilot.sources.items()):
            rows, first = first + np.arange(length(data)), first + length(data)
            guesses[-1][name] = _learn_guess(data, rows_of(trials.best, rows), library)
            parts.append((rows, guesses[-1][name]))

    parts = parts[:: 1 + len(parts) // _MOST_PARTS]
    best = rows_of(trials.best, np.concatenate([rows for rows, _ in parts]))

    def cost(path: _Path, wary: bool) -> float:
        effort = Effort(1, 1, origin=Origin.GUESSED if guessing else Origin.PROPOSED)
        effort = effort._replace(on_logits=path.on_logits, wary=wary)

        def one(part: tuple[np.ndarray, Guess]) -> Endpoint:
            return trials.run(part[0], Stage.FIRST, effort, library, part[1], resumed=False)[0].best

        ends = stacked(list(trials.workers.map(one, parts)))
        # A run can go without being wary if that changes no answer, and hides no rounding.
        wrong = ~ends.reaches(best) | (not wary) & (best.margin > 2 * ends.margin)
        return (
            np.inf
            if np.any(ends.converged & wrong)
            else np.sum(ends.steps + _FAILURE_COST * ~ends.converged)
        )

    for wary in False, True:
        costs = {path: cost(path, wary) for path in _LIGHT}
        if costs[path := min(costs, key=costs.__getitem__)] < np.inf:
            plans = trials.plans(1, path, guessing=guessing, wary=wary)
            return [replace(plan, guesses=each) for plan, each in zip(plans, guesses, strict=True)]
    return []


def _learn_guess(data: PyTree, ends: Endpoint, library: Library) -> Guess:
    middle = library.points[: library.size].mean(axis=0)
    columns = np.nan_to_num(features(data, np)[:, 1:], posinf=0, neginf=0)
    optima = np.where(np.isfinite(ends.loss)[:, None], ends.x, middle)
    centre, mean = columns.mean(axis=0), optima.mean(axis=0)
    weights = np.zeros((len(centre), len(mean)))
    if len(columns) >= 2 * len(centre):
        weights = np.linalg.lstsq(columns - centre, optima - mean, rcond=1e-6)[0]
    # A start on a bound could have an infinite loss.
    edges = (edge + _INSET * (middle - edge) for edge in (optima.min(0), optima.max(0)))
    return Guess(
        *(a.astype(float_dtype()) for a in (np.vstack([mean - centre @ weights, weights]), *edges))
    )
