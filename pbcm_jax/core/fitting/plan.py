"""How much effort each stage of a search gets, and the constants that decide it."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import jax
import numpy as np

from pbcm_jax.core.arrays import Numbers, epsilon
from pbcm_jax.core.fitting.problem import Problem
from pbcm_jax.core.fitting.program import Program
from pbcm_jax.core.fitting.solvers.base import MOST_STARTS, Solver
from pbcm_jax.core.fitting.starts import Guess, Library

ROUND = 32  # Starts between one choice of their parent and the next.
LEAST_HITS = 4  # A best that fewer descents have reached may not be the last.
MOST_RESTARTS = 4  # From lower points that probes find, before the loss counts as rough.
UNANIMOUS = 2048  # Descents over many data sets that, if none disagrees, show one optimum each.
MOST_STALLED = 0.02  # The share of light descents that kinks, walls or edges may stop.
TRAILING = 0.01  # Of a miss: by how much the generating parameters must beat a fit.
_LEAST_SURVEY = 8  # Starts for each of those data sets.
_EXTENSION = 4  # How many times longer a search may go on while its best is new or seldom reached.
_AUDIT_FACTOR, _LEAST_AUDIT = 4, 16
_RETRY_STARTS, _RETRY_HITS = 64, 2
_BRIEF_RETRY = 4  # By the full solver. It is all that a fit gets if float32 cannot resolve it.
_MOST_WORK, _MOST_THRIFT = 50_000, 16  # In one evaluation, for the usual efforts.
# Seeds this far apart give each purpose starts that the first search did not have.
AUDIT_SEED, RETRY_SEED, PILOT_SEED, _SEEDS_APART = 2**29, 2**30, 3 * 2**29, 2**18

Hints = Sequence[Sequence[float]]  # Coordinates, in a form that a checkpoint's settings can hold.


class Stage(IntEnum):
    """What a data set may need, most urgent first."""

    FITTER = 0  # The answer of the model's own fitter.
    SURVEY = 1  # A few starts, which may confirm that answer or show that all data sets are easy.
    FIRST = 2
    SECOND = 3  # The same by the full solver, if the light one's starts stalled or disagree.
    RETRY = 4  # For a failed fit: a few more descents.
    RETRY_OTHER = 5  # The same along the light solver's other path.
    FINISH = 6  # The full solver, from where it stopped and to its limit of steps.
    PROBE = 7
    WIDE = 8  # For a fit that still fails: a thorough search by the full solver.
    TRUTH = 9  # The generating parameters, if they score better.
    REFIT = 10  # If they did.
    AUDIT = 11


class Origin(IntEnum):
    """Where a stage's first start is. With no starts, the point itself is the stage's result."""

    PROPOSED, GUESSED, GIVEN, BEST, PROBED, FITTED = range(6)


class Effort(NamedTuple):
    """One stage's settings, or every stage's. On the device they are all whole numbers."""

    least: Numbers = 0  # Starts.
    most: Numbers = 0  # Starts, if the best is new or seldom reached.
    enough: Numbers = MOST_STARTS * _EXTENSION  # Descents that end the stage by reaching the best.
    round: Numbers = ROUND
    origin: Numbers = Origin.PROPOSED
    seed: Numbers = 0
    number: Numbers = 0  # Of the first start in each data set's sequence.
    building: Numbers = False  # Whether starts are variations on the best so far.
    patient: Numbers = False  # As for `starts.propose`.
    full: Numbers = False  # Whether it takes the full solver.
    on_logits: Numbers = False  # As for `InteriorNewton`.
    wary: Numbers = True  # Whether a light result is checked for cancellation, which takes time.
    steps: Numbers = 2**30  # For each descent, if fewer than the solver gives it.
    on: Numbers = True


class Policy(NamedTuple):
    """A plan as arrays, so that no change of plan compiles anything."""

    efforts: Numbers  # (stages, fields of `Effort`).
    probing: Numbers
    library: Library | None
    guess: Guess | None

    @classmethod
    def of(
        cls,
        efforts: Mapping[Stage, Effort],
        library: Library | None = None,
        guess: Guess | None = None,
        probing: bool = False,
    ) -> "Policy":
        table = np.array([efforts.get(stage, Effort(on=False)) for stage in Stage], "int32")
        return cls(table, np.bool_(probing), library, guess)


def thrift_of(problem: Problem, program: Program | None = None) -> int:
    """By how much to divide pilots and fallbacks, which take hours for a costly likelihood."""
    if problem.cellwise:
        return 1
    excess = ((program or problem.program()).work - 1) // _MOST_WORK
    return min(2 ** max(excess, 0).bit_length(), _MOST_THRIFT)


def _building(starts: int, **settings: int) -> Effort:
    """In at least two rounds, of which the later build on the best so far."""
    defaults = {"most": starts, "round": min(ROUND, -(-starts // 2)), "patient": True}
    return Effort(starts, building=True, **defaults | settings)


def _mending(solver: Solver, starts: int, thrift: int) -> dict[Stage, Effort]:
    wide = max(min(max(solver.thorough_starts, 2 * starts), MOST_STARTS) // thrift, 1)
    return {
        Stage.FINISH: Effort(1, 1, origin=Origin.BEST, full=True),
        Stage.PROBE: Effort(origin=Origin.PROBED),
        Stage.WIDE: _building(wide, seed=RETRY_SEED, full=True),
    }


def thorough(
    solver: Solver, light: bool, own_fitter: bool, thrift: int, n_rows: int = 1
) -> dict[Stage, Effort]:
    """For data sets whose difficulty has not been measured."""
    starts = solver.starts or solver.thorough_starts
    most = solver.starts or max(starts, _EXTENSION * starts // thrift)
    first = _building(starts, most=most, round=min(starts, ROUND), full=not light)
    survey = min(starts, ROUND) if own_fitter else max(_LEAST_SURVEY, -(-UNANIMOUS // n_rows))
    second = -(-starts // thrift)
    return _mending(solver, 1, thrift) | {
        Stage.FITTER: Effort(origin=Origin.FITTED, on=own_fitter),
        Stage.SURVEY: _building(
            survey, full=not light, on=own_fitter or (survey < starts and not solver.starts)
        ),
        Stage.FIRST: first,
        Stage.SECOND: first._replace(
            least=second, most=max(second, most // thrift), full=True, on=light
        ),
    }


@dataclass(frozen=True)
class Plan:
    """How to fit one model, as a pilot has measured. `guesses` has one for each source of data."""

    solver: Solver
    starts: int
    library: Library
    guesses: Mapping[str, Guess]
    guessing: bool = False  # Whether the one start is the guess.
    light: bool = False
    on_logits: bool = False
    wary: bool = True
    own_fitter: bool = False
    enough: int | None = None  # A search may stop once this many starts agree on its best.
    probing: bool = False  # Whether every fit is probed, and not only those that are audited.
    hints: Hints = ()  # Optima that an audit found and the search had missed.
    thrift: int = 1

    @property
    def audit_starts(self) -> int:
        return max(_LEAST_AUDIT, _AUDIT_FACTOR * self.starts)

    @property
    def more_starts(self) -> int:
        """What a failed audit raises the effort to."""
        return min(self.audit_starts, MOST_STARTS)

    def raised_to(self, starts: int, hints: Hints) -> "Plan":
        """With more starts, of which many are near the `hints`."""
        if (starts := min(starts, MOST_STARTS)) <= self.starts:
            return self
        enough = self.enough and self.enough * starts // self.starts
        # With one start, the light solver was only measured where all optima are alike.
        return Plan(
            *(self.solver, starts, self.library, self.guesses),
            light=self.light and self.starts > 1,
            on_logits=self.on_logits,
            enough=enough,
            probing=True,
            hints=hints,
            thrift=self.thrift,
        )

    @functools.cached_property
    def policies(self) -> dict[str, Policy]:
        """For each source of data, on the device."""
        path = {"full": not self.light, "on_logits": self.on_logits}
        origin = Origin.GUESSED if self.guessing else Origin.PROPOSED
        first = Effort(self.starts, self.starts, self.enough or self.starts, origin=origin, **path)
        if self.starts > self.solver.thorough_starts:  # Independent starts are not enough here.
            first = _building(self.starts, patient=not self.light, **path)
        # A run that is repeated is audited from new starts.
        seed = AUDIT_SEED + self.starts * _SEEDS_APART
        audit = _building(self.audit_starts, seed=seed, patient=False, **path)
        tries = _RETRY_STARTS // self.thrift
        retry = Effort(tries, tries, _RETRY_HITS, origin=Origin.BEST, on=self.light)
        brief = Effort(_BRIEF_RETRY, _BRIEF_RETRY, _RETRY_HITS, full=True)
        mending = retry._replace(on_logits=True) if self.light else brief
        efforts = _mending(self.solver, self.starts, self.thrift) | {
            Stage.FITTER: Effort(origin=Origin.FITTED, on=self.own_fitter),
            Stage.FIRST: first._replace(wary=self.wary),
            Stage.RETRY: mending._replace(seed=RETRY_SEED + _SEEDS_APART),
            Stage.RETRY_OTHER: retry._replace(seed=RETRY_SEED + 2 * _SEEDS_APART),
            Stage.TRUTH: Effort(origin=Origin.GIVEN, wary=self.wary),
            Stage.REFIT: audit._replace(seed=seed + _SEEDS_APART // 2),
            Stage.AUDIT: audit,
        }
        policy = jax.device_put(
            Policy.of(efforts, self.library.hinted(self.hints), None, self.probing)
        )
        return {name: policy._replace(guess=jax.device_put(g)) for name, g in self.guesses.items()}


def miss_tolerance(nll: bool, typical_gof: float) -> float:
    """By how much a better optimum must differ to count as a miss."""
    return (1e-3 if epsilon() < 1e-10 else 1e-2) * (1 if nll else typical_gof / 2)
