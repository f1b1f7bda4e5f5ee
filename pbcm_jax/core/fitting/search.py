"""The search for the best fits to a batch of data sets. Every fit of this package is found here.

Each data set asks for the most urgent `Stage` that it needs. A turn of the loop runs one stage for
all that ask for it, so that a stage costs what its own rows cost.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import Numbers, PyTree, epsilon
from pbcm_jax.core.compiling import FAST_CODE, FAST_COMPILE, ONE_THREAD, compiled, under_trace
from pbcm_jax.core.distributions.faults import has_fault
from pbcm_jax.core.fitting import probe
from pbcm_jax.core.fitting.descend import descend, lane_count
from pbcm_jax.core.fitting.endpoint import Endpoint, margin_of, passing_status
from pbcm_jax.core.fitting.objective import Objective
from pbcm_jax.core.fitting.plan import Effort, Origin, Policy, Stage
from pbcm_jax.core.fitting.problem import Problem
from pbcm_jax.core.fitting.rounds import search_rounds
from pbcm_jax.core.fitting.solvers import interior
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.fitting.sparsity import Sparsity
from pbcm_jax.core.fitting.stages import DONE, Rows, State, after, before, next_stage
from pbcm_jax.core.model.coordinates import Coordinates
from pbcm_jax.core.model.model import Params
from pbcm_jax.core.rows import map_chosen, where_rows
from pbcm_jax.outcome import Flag, Status

_MOST_NOISE = 10  # Margins of rounding error, beyond which the light solver's result is in doubt.
_LONG = 128  # Cells, from which vectorised loops repay their slower compilation.
_SHORT = 10_000  # Cells, up to which each loop is quicker on one thread.
_FEWEST_LANES = 16  # For the full solver, whose steps cost too much to leave more lanes idle.
_ULPS = 100  # By which a fitter's answer may miss the spaces.


class Fits(NamedTuple):
    gof: Numbers  # Less the problem's `baseline`.
    status: Numbers
    flags: Numbers
    params: Params


class Outcome(NamedTuple):
    fits: Fits
    state: State
    ends: Endpoint  # Of each descent in the last round, row by row.
    pending: Array  # Whether any data set waits for the full solver.
    extra: PyTree = None  # For a caller that compiles more than the search.


class Shape(NamedTuple):
    """What is static in a search: all that a compiled one is specific to, besides its problem."""

    solver: Solver
    light: bool  # Whether it holds the light solver.
    full: bool
    queue: int  # The most descents in one round.
    backend: str


def in_turns(
    fn: Callable[..., Outcome], problem: Problem, *args: PyTree, state: State, shape: Shape
) -> Outcome:
    """`search`, or a function like it, compiled: with the full solver only once that is needed."""
    long = problem.n_cells >= _LONG and not problem.sequential
    threads = ONE_THREAD if problem.n_cells <= _SHORT else {}
    run = compiled(fn, (FAST_CODE if long else FAST_COMPILE) | threads)
    if shape.light and not under_trace((problem, args)):
        outcome = run(problem, *args, state, shape=shape._replace(full=False))
        if not jax.device_get(outcome.pending):
            return outcome
        state, shape = outcome.state, shape._replace(light=False)
        if not problem.cellwise:  # Vectorising a Hessian takes longer than its few data sets do.
            run = compiled(fn, FAST_COMPILE | threads)
    return run(problem, *args, state, shape=shape)


def search(
    problem: Problem,
    sparsity: Sparsity | None,
    policy: Policy,
    rows: Rows,
    state: State,
    *,
    shape: Shape,
) -> Outcome:
    """Take the search from `state` as far as the solvers in `shape` can.

    Outside `Stage.SURVEY`, a fit depends only on the policy, its own data set and its own seed.
    """
    job = _Search(Objective(problem), sparsity, policy, rows, shape)
    ends = Endpoint.unreached(shape.queue, problem.size)
    if not problem.size:
        only = state.best._replace(status=jnp.zeros_like(state.visited))
        state = state._replace(best=job.verified(only, job.wanted, jnp.bool_(False)))
        return Outcome(job.fits(state), state, ends, jnp.bool_(False))
    allowed = jnp.append(shape.full | (job.efforts.full == 0), False)
    Carry = tuple[Array, Array, State, Endpoint]

    def with_needs(state: State, ends: Endpoint) -> Carry:
        needs = job.needs(state)
        return jnp.where(allowed[needs], needs, DONE).min(), needs, state, ends

    def turn(carry: Carry) -> Carry:
        stage, needs, state, ends = carry
        return with_needs(*job.run(stage, needs == stage, state, ends))

    _, needs, state, ends = lax.while_loop(lambda c: c[0] < DONE, turn, with_needs(state, ends))
    return Outcome(job.fits(state), state, ends, jnp.any(needs < DONE))


class _Search:
    def __init__(
        self,
        objective: Objective,
        sparsity: Sparsity | None,
        policy: Policy,
        rows: Rows,
        shape: Shape,
    ) -> None:
        self.objective, self.sparsity, self.policy, self.rows = objective, sparsity, policy, rows
        self.shape, self.efforts = shape, Effort(*policy.efforts.T)
        self.lanes = min(lane_count(objective, shape.backend), shape.queue)
        self.continuous = objective.problem.is_continuous(objective.program)
        self.probes = probe.is_needed(self.continuous, shape.solver)
        self.wanted = jnp.arange(len(rows.seeds)) < rows.real
        # A rival can give negative counts, which the solvers' loss does not stop to look for.
        self.unsupported = jnp.zeros_like(self.wanted)
        if objective.problem.has_baseline:
            blank = objective.problem.blank_distribution()
            faulty = jax.vmap(lambda data: has_fault(blank.faults(data)) & ~jnp.isnan(data).any())
            self.unsupported = faulty(rows.data)

    def needs(self, state: State) -> Array:
        on = (self.efforts.on > 0) & ((jnp.arange(DONE) != Stage.PROBE) | self.probes)
        suspect = self.policy.probing & (state.best.flat | (not self.continuous))
        valid = self.wanted & ~self.unsupported & (state.best.status != Status.INVALID_DATA)
        return jnp.where(valid, next_stage(state, self.rows, on, suspect), DONE)

    def run(
        self, stage: Array, chosen: Array, state: State, ends: Endpoint
    ) -> tuple[State, Endpoint]:
        """One stage, for the chosen data sets."""
        effort, rows = Effort(*self.policy.efforts[stage]), self.rows
        points, jumps = self.origins(effort.origin, chosen, state.best)
        # A survey covers the space between its data sets, so each has starts of its own.
        places = jnp.arange(len(chosen), dtype="uint32")
        tally, ends = search_rounds(
            self.objective,
            functools.partial(self.descend, effort, stage == Stage.FINISH),
            effort,
            self.policy.library,
            rows.data,
            jnp.where(stage == Stage.SURVEY, places, rows.seeds) + jnp.uint32(effort.seed),
            chosen,
            before(stage, effort, chosen, state.best, points),
            (stage <= Stage.FIRST) & (self.efforts.on[Stage.SECOND] > 0),
            ends,
            self.lanes,
        )
        found = self.verified(tally.best, chosen, (effort.wary > 0) & (effort.full == 0))
        new = after(self.objective, stage, state, tally._replace(best=found), jumps, rows.tolerance)
        return where_rows(chosen, new, state), ends

    def origins(self, origin: Array, chosen: Array, best: Endpoint) -> tuple[Array, Array]:
        """The points that a stage begins from, and where a probe has met a jump."""
        objective, data, guess = self.objective, self.rows.data, self.policy.guess
        points = jnp.where(origin == Origin.GIVEN, self.rows.points, best.x)
        jumps = jnp.zeros_like(chosen)
        if guess is not None:
            points = lax.cond(origin == Origin.GUESSED, lambda: guess(data), lambda: points)
        if objective.problem.solves_itself:
            answer, asked = functools.partial(_own_answer, objective), origin == Origin.FITTED
            answers = map_chosen(jax.vmap(answer), chosen & asked, self.lanes, data)
            points = jnp.where(asked, answers, points)
        if self.probes:
            asked = origin == Origin.PROBED
            lower, jumps = probe.probe(objective, chosen & asked, self.lanes, data, best)
            points = jnp.where(asked, lower, points)
        return points, jumps

    def descend(
        self, effort: Effort, to_the_end: Array, rows: Array, points: Array, count: Array
    ) -> Endpoint:
        solver, tasks = self.shape.solver, (self.rows.data, rows, points, count)

        def light() -> Endpoint:
            rule = interior.InteriorNewton(solver.tolerance, self.sparsity, effort.on_logits > 0)
            steps = jnp.minimum(effort.steps, min(interior.MAX_STEPS, solver.max_steps))
            return descend(self.objective, rule, *tasks, steps, self.lanes)

        def full() -> Endpoint:
            scouting = min(solver.scouting_steps, solver.max_steps)
            steps = jnp.minimum(effort.steps, jnp.where(to_the_end, solver.max_steps, scouting))
            lanes = lane_count(self.objective, self.shape.backend, light=False)
            most = max(_FEWEST_LANES, self.shape.queue // 8)
            return descend(self.objective, solver, *tasks, steps, min(lanes, most))

        if self.shape.light and self.shape.full:
            return lax.cond(effort.full > 0, full, light)
        return full() if self.shape.full else light()

    def verified(self, ends: Endpoint, chosen: Array, wary: Array) -> Endpoint:
        """`ends`, moved to their refined points unless those are worse."""

        def evaluate(x: Array, data: PyTree) -> tuple[Array, Array]:
            x, data = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), (x, data))
            losses, none = self.objective.losses(x, data), jnp.zeros(x.shape[1])
            if not self.shape.light:
                return losses, none
            return losses, lax.cond(wary, lambda: self.objective.noise(x, data), lambda: none)

        loss, noise = map_chosen(evaluate, chosen, self.lanes, ends.refined, self.rows.data)
        moved = (loss <= ends.loss + ends.margin) | jnp.isnan(ends.loss)
        x, noise = where_rows(moved, ends.refined, ends.x), jnp.where(moved, 2 * noise, 0)
        loss, tested = jnp.where(moved, loss, ends.loss), ends.converged & (ends.steps > 0)
        # The light solver does not look for cancellation, by which it may have seemed to gain.
        status = jnp.where(tested, passing_status(self.objective.gof, noise), ends.status)
        status = jnp.where(tested & (noise > _MOST_NOISE * ends.margin), Status.STALLED, status)
        status = jnp.where(jnp.isfinite(loss), status, Status.INFEASIBLE).astype("int32")
        # A fitter's answer has had no test, and so has no margin yet.
        untested = ends.converged & ~tested & jnp.isfinite(loss)
        rounding = jnp.where(untested, 4 * epsilon() * jnp.abs(loss), noise)
        margin = ends.margin + margin_of(self.shape.solver.tolerance, untested, rounding)
        return Endpoint(x, x, loss, margin, status, ends.steps, ends.flat)

    def fits(self, state: State) -> Fits:
        objective, loss = self.objective, state.best.loss
        impossible = self.unsupported | (loss == jnp.inf) & (objective.gof != "rmsd")
        gof = jnp.where(impossible, jnp.inf, objective.as_gof(loss))
        return fits_of(objective.coordinates, state, gof, impossible, self.rows.tolerance)


def fits_of(
    coordinates: Coordinates, state: State, gof: Array, impossible: Array, tolerance: Array
) -> Fits:
    """What a finished search reports."""
    best = state.best
    status = jnp.where(state.short_of_digits & best.unfinished, Status.ROUNDING, best.status)
    status = jnp.where(impossible, Status.IMPOSSIBLE, status).astype("uint8")
    x = where_rows(impossible & (best.steps > 0), jnp.nan, best.x)  # Given points stand.
    missed = gof < state.unaudited - tolerance
    missed |= (status == Status.ROUGH) & ~jnp.isnan(state.unaudited)
    flags = missed * Flag.MISSED + jax.vmap(coordinates.on_bound)(x) * Flag.ON_BOUND
    return Fits(gof, status, (state.flags + flags).astype("uint8"), jax.vmap(coordinates.decode)(x))


def _own_answer(objective: Objective, data: PyTree) -> Array:
    """The coordinates of the model's own fitter's answer, or NaN if it is outside the spaces."""
    answer = objective.model.start_for(objective.design, data)
    x = objective.coordinates.encode(answer)
    inside = jnp.bool_(True)
    for name, nearest in objective.coordinates.decode(x).items():
        inside &= jnp.all(jnp.abs(nearest - answer[name]) <= _ULPS * epsilon() * jnp.abs(nearest))
    return jnp.where(inside, x, jnp.nan)
