"""An external model's fits: by the usual stages with SciPy's descents, or by its own program."""

import collections
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import PyTree, epsilon, float_dtype
from pbcm_jax.core.callbacks import contents
from pbcm_jax.core.closure import digest
from pbcm_jax.core.compiling import compiled
from pbcm_jax.core.crossfit.priors import Prior
from pbcm_jax.core.fitting import plan, stages
from pbcm_jax.core.fitting.endpoint import Endpoint
from pbcm_jax.core.fitting.plan import Effort, Origin, Policy, Stage
from pbcm_jax.core.fitting.problem import Gof, Problem
from pbcm_jax.core.fitting.rounds import Tally
from pbcm_jax.core.fitting.search import Fits, Outcome, fits_of
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.fitting.stages import DONE, Rows, State
from pbcm_jax.core.fitting.starts import CANDIDATES
from pbcm_jax.core.model.coordinates import Coordinates
from pbcm_jax.core.model.external import Code
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.model.spaces import Ordered, Space
from pbcm_jax.core.rows import length, rows_of, where_rows
from pbcm_jax.core.tree import Static
from pbcm_jax.outcome import Status
from pbcm_jax.run.engine.fitter import Fitted, Fitter
from pbcm_jax.run.external.descent import LEAST_GAIN, Box, Start, descend
from pbcm_jax.run.external.jobs import Failure, Jobs
from pbcm_jax.run.external.simulator import ExternalSimulator
from pbcm_jax.run.external.slips import require_log_likelihood, require_noise_from_rng

_THRIFT, _THOROUGH_STARTS = 8, 32  # A descent costs a thousand compiled ones.
_USUAL_RESOLUTION = 1e-4  # Of another program's fits: about what SciPy's defaults reach.
_ON_BOUND = 1e-3  # Of a range: how far short of a bound that does not press a fit may stop.
_ROUNDING = 1e-6  # By how much, relatively, a program's estimate may lie outside its space.


class ExternalProblem(Problem):
    """What a run must know of a model that it cannot trace. The code is there as its hash."""

    _leaves = (*Problem._leaves, "code")
    cellwise = False

    def __init__(self, model: Model, jobs: Jobs, gof: Gof) -> None:
        self.model, self.design, self.data = model.with_code(Static(None)), jobs.design, None
        self.jobs, self.code, self._judge = jobs, digest(contents(jobs.code)), None
        self.gof, self.kind = "custom" if callable(gof) else str(gof), None
        self.sequential = self._smooth = False
        shapes, self._layout = jax.tree.flatten(jobs.shapes)
        self._shapes = tuple(shapes)


class ExternalFitter(Fitter):
    """The host takes the place of `core.fitting.search`, and workers run the descents."""

    def __init__(
        self,
        model: Model,
        problem: ExternalProblem,
        gof: Gof,
        solver: Solver,
        block: int,
        backend: str,
    ) -> None:
        # JAX would sort a plain dict, and the coordinates follow the model's own order.
        self.jobs, self._spaces = problem.jobs, collections.OrderedDict(model.params)
        coordinates = Coordinates(model.params)
        self._box = Box(self._spaces, *np.array([coordinates.lower, coordinates.upper], float))
        super().__init__(model, problem, gof, solver, block, backend)

    def _examine(self, problem: Problem) -> None:
        self.light, self.thrift = False, _THRIFT
        self.searches = self.jobs.code.fit is None
        self.resolution = max(
            self.solver.resolution, 10 * LEAST_GAIN if self.searches else _USUAL_RESOLUTION
        )
        if self.searches:
            _require_searchable(self.model, self.gof)
            require_log_likelihood(self.model, self.jobs)

    def _adopt(self, problem: Problem) -> None:
        self.design, self.problem, self.jobs = (
            problem.design,
            problem,
            self.jobs.under(problem.design),
        )
        self.blank, self.n_trials, self.values_are_trials = None, None, False

    def count_trials(self, datasets: PyTree) -> None:
        each = (self.jobs.typed(rows_of(datasets, row)) for row in range(length(datasets)))
        found = {self.jobs.code.count_trials(self.design, data) for data in each}
        self.n_trials = found.pop() if len(found) == 1 else None

    @property
    def errors(self) -> list[str]:
        return self.jobs.errors

    def simulator(self, prior: Prior | None = None) -> ExternalSimulator:
        require_noise_from_rng(self.model, self.jobs)
        return ExternalSimulator(self.model, self.jobs, self.block, prior)

    def compile(self) -> None:
        pass

    def check(self, data: PyTree, label: str, *, many: bool) -> None:
        if not many:
            self.count_trials(data)

    def faces(self, rows: Rows, params: Params) -> Array:
        """By distance, since the model may have no GOF but that of its own fits."""
        x, box = _encoded(self._spaces, params, self._zeros)[0], self._box
        width = np.where(np.isfinite(box.upper - box.lower), box.upper - box.lower, 1)
        return jnp.hstack([x - box.lower, box.upper - x]) <= _ON_BOUND * np.tile(width, 2)

    def fit_thoroughly(self, datasets: PyTree) -> Fitted:
        solver = replace(self.solver, starts=self.solver.starts or _THOROUGH_STARTS)
        efforts = plan.thorough(solver, False, False, self.thrift)
        return self.fit(Policy.of(efforts, self.no_library, self.no_guess), datasets)

    def search(self, policy: Policy, rows: Rows, best: Endpoint | None = None) -> Outcome:
        data = jax.tree.map(self._typed, jax.device_get(rows.data), self.problem.shapes)
        points = self._fresh.best.x if rows.points is None else rows.points
        rows, policy = jax.device_get((rows._replace(data=None, points=points), policy))
        state = jax.device_get(self._fresh._replace(best=best or self._fresh.best))
        job, ends = _Search(self.jobs, self._box, policy, rows, data), self._fresh.best
        if self.searches:
            state, ends = job.run(state)
        else:
            state = state._replace(best=job.ask_program())
        fits, state = _conclude(self._spaces, state, job.failed, rows.tolerance)
        return Outcome(fits, state, ends, jnp.bool_(False))


def _require_searchable(model: Model, gof: Gof) -> None:
    if gof != "nll":
        raise ValueError(
            f"Model {model.name!r} has only a log_prob, so it is fitted by gof='nll'. For another "
            "GOF, give the ExternalModel a fit function that minimises it."
        )
    for name, space in model.params.items():
        distant = isinstance(space, Ordered) and space.n_coordinates and not space.on_simplex
        if distant or not space.bounded:
            raise ValueError(
                f"Parameter {name!r} of model {model.name!r} needs finite bounds for the search "
                "to start within. They may be generous, though an Ordered's only up to a million."
            )


class _Search:
    """For one block of data sets. One whose code has raised an error has `failed` for good."""

    def __init__(self, jobs: Jobs, box: Box, policy: Policy, rows: Rows, data: PyTree) -> None:
        self.jobs, self.box, self.policy, self.rows, self.data = jobs, box, policy, rows, data
        self.failed = np.zeros(len(rows.seeds), bool)

    @property
    def wanted(self) -> np.ndarray:
        return ~self.failed & (np.arange(len(self.failed)) < self.rows.real)

    def _unreached(self) -> Endpoint:
        return Endpoint(*map(np.array, Endpoint.unreached(len(self.failed), len(self.box.lower))))

    def run(self, state: State) -> tuple[State, Endpoint]:
        rows, ends = self.rows, self._unreached()
        on = (Effort(*self.policy.efforts.T).on > 0) & (np.arange(DONE) != Stage.PROBE)
        if not self.box.lower.size:  # There is one point to score.
            on, rows = (
                np.arange(DONE) == Stage.FIRST,
                rows._replace(points=np.zeros((len(rows.seeds), 1))),
            )
        while (needs := np.where(self.wanted, _needs(state, rows, on), DONE)).min() < DONE:
            stage = np.int32(needs.min())
            chosen, effort = needs == stage, Effort(*self.policy.efforts[stage])
            if not effort.most:  # The origin itself is the stage's result.
                effort = effort._replace(least=np.int32(1), most=np.int32(1), steps=np.int32(0))
            origin = self.rows.points if effort.origin == Origin.GIVEN else np.asarray(state.best.x)
            tally = _begin(stage, effort, chosen, state.best, origin)
            while True:
                counts, owner, numbers = jax.device_get(
                    _queued(tally, effort, chosen & self.wanted)
                )
                if not counts.any():
                    break
                tasks = zip(owner, numbers[: counts.sum()], strict=False)
                ends = self._descend(effort, origin, jax.device_get(tally.best), list(tasks))
                tally = _tallied(tally, ends, owner, counts, effort.building > 0)
            state = _after(stage, chosen, state, tally, rows.tolerance)
        return state, ends

    def _descend(
        self, effort: Effort, origin: np.ndarray, best: Endpoint, tasks: list[tuple[int, int]]
    ) -> Endpoint:
        assert self.policy.library
        library = self.policy.library.points[: self.policy.library.size]

        def task(row: int, number: int) -> tuple[Box, PyTree, Start]:
            seed = int(self.rows.seeds[row]) + int(effort.seed)
            given = number == 0 and effort.origin != Origin.PROPOSED
            places = np.random.default_rng([seed, number]).integers(
                max(len(library), 1), size=CANDIDATES
            )
            parents = library[places] if len(library) else library
            if effort.building and np.isfinite(best.loss[row]) and (number % 4 or not len(library)):
                parents = best.x[row, None] if number % 4 else library
            point = origin[row].astype(float) if given else None
            start = Start(seed, int(number), point, parents.astype(float), bool(effort.steps > 1))
            return self.box, self.jobs.typed(rows_of(self.data, row)), start

        rows, ends = np.array([row for row, _ in tasks]), self._unreached()
        for i, end in enumerate(self.jobs.map(descend, rows, [task(*each) for each in tasks])):
            if isinstance(end, Failure):
                self.failed[rows[i]] = True
            else:
                ends.x[i], ends.loss[i], ends.status[i], ends.steps[i] = end
        rounding = 8 * epsilon() * np.nan_to_num(np.abs(ends.loss), posinf=0)
        return ends._replace(refined=ends.x, margin=LEAST_GAIN + rounding)

    def ask_program(self) -> Endpoint:
        rows, ends, spaces = np.flatnonzero(self.wanted), self._unreached(), self.box.spaces
        params = {
            name: np.zeros((len(ends.loss), *s.shape), float_dtype()) for name, s in spaces.items()
        }
        answers = self.jobs.map(
            _solve, rows, [(spaces, self.jobs.typed(rows_of(self.data, row))) for row in rows]
        )
        for row, answer in zip(rows, answers, strict=True):
            self.failed[row] = isinstance(answer, Failure)
            if not self.failed[row]:
                ends.loss[row] = answer[1]
                for name, values in params.items():
                    values[row] = answer[0][name]
        x, nearest = jax.device_get(_encoded(spaces, params, ends.loss))
        for name, values in params.items():
            off = ~np.isclose(nearest[name], values, _ROUNDING, _ROUNDING).reshape(len(x), -1).all(
                axis=1
            )
            if (stray := off & self.wanted & (ends.loss < np.inf)).any():
                self.jobs.note([f"fit gave {name} = {values[stray][0]}, outside {spaces[name]}"])
                self.failed |= stray
        return ends._replace(x=x, status=np.full_like(ends.status, Status.CONVERGED))


def _solve(code: Code, design: PyTree, spaces: Mapping[str, Space], data: PyTree) -> PyTree:
    answer: Any = code.solve(design, data)
    if not (isinstance(answer, tuple | list) and len(answer) == 2 and hasattr(answer[0], "keys")):
        raise TypeError(f"fit must give (a dict of parameters, a GOF), not {answer!r}")
    params, gof = {}, float(answer[1])
    if gof == np.inf:  # The data are impossible.
        return dict.fromkeys(spaces, np.nan), gof
    for name, space in spaces.items():
        fixed = {} if space.n_free else {name: getattr(space, "lower", 1)}
        if name not in (given := fixed | dict(answer[0])):
            raise ValueError(f"fit gave no value for {name!r}")
        params[name] = np.asarray(given[name], float)
        if space.n_free and params[name].size != np.prod(space.shape):
            raise ValueError(f"fit gave {name!r} the shape {params[name].shape}, not {space.shape}")
        params[name] = np.resize(params[name], space.shape)
    if not np.isfinite(gof):
        raise ValueError(f"fit gave a GOF of {gof}")
    return params, gof


@compiled
def _encoded(spaces: Mapping[str, Space], params: Params, rows: Array) -> tuple[Array, Params]:
    coordinates = Coordinates(spaces)
    x = jax.vmap(coordinates.encode, axis_size=len(rows))(params)
    return x, jax.vmap(coordinates.decode)(x)


@compiled
def _needs(state: State, rows: Rows, on: Array) -> Array:
    return stages.next_stage(state, rows, on, jnp.bool_(False))


@compiled
def _begin(stage: Array, effort: Effort, chosen: Array, best: Endpoint, points: Array) -> Tally:
    none = jnp.zeros(len(chosen), "int32")
    return Tally(stages.before(stage, effort, chosen, best, points), *[none] * 5)


@compiled
def _queued(tally: Tally, effort: Effort, chosen: Array) -> tuple[Array, Array, Array]:
    return tally.queued(effort, chosen * tally.wanted(effort, jnp.bool_(False)), len(chosen))


_tallied = compiled(Tally.after)


@compiled
def _after(stage: Array, chosen: Array, state: State, tally: Tally, tolerance: Array) -> State:
    new = stages.after(None, stage, state, tally, jnp.zeros_like(chosen), tolerance)
    return where_rows(chosen, new, state)


@compiled
def _conclude(
    spaces: Mapping[str, Space], state: State, failed: Array, tolerance: Array
) -> tuple[Fits, State]:
    nothing = Endpoint.unreached(*state.best.x.shape)
    nothing = nothing._replace(status=np.full_like(nothing.status, Status.NOT_REPORTED))
    state = state._replace(best=where_rows(failed, nothing, state.best))
    loss = state.best.loss
    return fits_of(Coordinates(spaces), state, loss, loss == jnp.inf, tolerance), state
