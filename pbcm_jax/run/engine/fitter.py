"""One model's search, driven from the host over any number of data sets."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import Numbers, PyTree, float_dtype
from pbcm_jax.core.compiling import FAST_CODE, ONE_THREAD, compiled
from pbcm_jax.core.crossfit.priors import Prior
from pbcm_jax.core.distributions.base import Distribution
from pbcm_jax.core.distributions.faults import Faults, data_faults, refuse_faults
from pbcm_jax.core.fitting import plan
from pbcm_jax.core.fitting.endpoint import Endpoint
from pbcm_jax.core.fitting.face import faces
from pbcm_jax.core.fitting.plan import Effort, Origin, Policy, Stage
from pbcm_jax.core.fitting.problem import Gof, Problem
from pbcm_jax.core.fitting.search import Fits, Outcome, Shape, in_turns, search
from pbcm_jax.core.fitting.solvers import interior
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.fitting.sparsity import Sparsity, compress, reach_of
from pbcm_jax.core.fitting.stages import Rows, State
from pbcm_jax.core.fitting.starts import Guess, Library, features
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.rows import (
    PARTS,
    download,
    in_blocks,
    length,
    map_rows,
    pieces,
    rows_of,
    stacked,
    upload,
)
from pbcm_jax.outcome import Flag, Status
from pbcm_jax.run.engine.simulator import Simulator

_NO_DESCENT = Effort(origin=Origin.GIVEN, wary=False)


class Fitted(NamedTuple):
    gof: np.ndarray
    status: np.ndarray
    flags: np.ndarray
    params: Params
    x: np.ndarray  # Their coordinates.
    baseline: np.ndarray  # The part of the GOF that no parameter changes.

    @property
    def reported_status(self) -> np.ndarray:
        """For a `Fit`, which has no flags."""
        return np.where(self.flags & Flag.RARE, Status.TOO_RARE, self.status)


class Fitter:
    """Fits one model under one design. Data have a leading axis of data sets."""

    searches = True  # Or the model's own program does, and so has no pilot or audit.
    indifference = 0.0  # In the loss: an optimum that is better by less is worth no effort.

    def __init__(
        self, model: Model, problem: Problem, gof: Gof, solver: Solver, block: int, backend: str
    ) -> None:
        self.model, self.gof, self.solver, self.size = model, gof, solver, problem.size
        self.block, self.backend = block, backend
        self._examine(problem)
        self.no_library = jax.device_put(Library.of(np.zeros((0, self.size))))
        one = jax.tree.map(lambda like: np.zeros((1, *like.shape)), problem.shapes)
        weights = np.zeros((features(one, np).shape[1], self.size), float_dtype())
        self.no_guess = jax.device_put(Guess(weights, weights[0], weights[0]))
        self.layout = object()  # Shared by its copies for other designs.
        self._fresh = jax.device_put(State.fresh(block, self.size))
        self._zeros = jax.device_put(np.zeros(block, float_dtype()))
        self._adopt(problem)

    def _examine(self, problem: Problem) -> None:
        if not callable(self.model.start):
            # An infinite range without a start is refused before any work.
            self.model.start_for(None, None)
        self.light, self.thrift = interior.applies(problem, self.solver), plan.thrift_of(problem)
        self.resolution = self.solver.resolution

    def _adopt(self, problem: Problem) -> None:
        self.design, self.problem = problem.design, jax.device_put(problem)
        # A built-in distribution at no particular parameters, for what depends on n alone.
        self._blank, trials = _describe(self.problem)
        self.blank = jax.device_get(self._blank)
        self.n_trials = None if trials is None else float(trials)  # BIC's N, if the model says.
        self.values_are_trials = False  # Whether, failing that, the data's values may be counted.
        n = np.ravel(getattr(self.blank, "n", 0))
        if np.any(odd := ~(n >= 0) | (n != np.round(n))):
            raise ValueError(
                f"design gives model {self.model.name!r} a cell with n = {n[odd][0]}. A number of "
                "trials must be a whole number of at least 0."
            )

    def count_trials(self, datasets: PyTree) -> None:
        """Learn what the real data, or else some simulated ones, show of BIC's N."""
        self.values_are_trials = not any(
            np.all((leaf == np.round(leaf)) & (leaf >= 0)) and np.any(leaf > 1)  # Perhaps counts.
            for leaf in map(np.asarray, jax.tree.leaves(datasets))
        )

    def under(self, design: PyTree) -> Self:
        """This fitter for another design of the same shapes, without tracing anything."""
        other = copy.copy(self)
        other._adopt(self.problem.replace(design=design))
        return other

    @property
    def errors(self) -> list[str]:
        """What an external model's code has raised."""
        return []

    def simulator(self, prior: Prior | None = None) -> Simulator:
        return Simulator(self.model, self.design, self.block, prior)

    def by_rmsd(self) -> "Fitter":
        problem = Problem(self.model, self.design, "rmsd")
        return Fitter(self.model, problem, "rmsd", self.solver, self.block, self.backend)

    @functools.cached_property
    def sparsity(self) -> Sparsity | None:
        return jax.device_put(compress(reach_of(self.problem) if self.light else None))

    def only(
        self,
        stage: Stage,
        effort: Effort,
        library: Library | None = None,
        guess: Guess | None = None,
    ) -> Policy:
        """A policy of one stage, which shares the compiled code of the others."""
        return Policy.of({stage: effort}, library or self.no_library, guess or self.no_guess, True)

    def rows(
        self, data: PyTree, seeds: np.ndarray, audited: Numbers = False, tolerance: float = 0
    ) -> Rows:
        """What goes with a block of data sets on the device. Only the real ones have `seeds`."""
        numbers, checked = upload(
            (seeds.astype("uint32"), np.broadcast_to(audited, len(seeds))), self.block
        )
        count, least = jax.device_put((np.int32(len(seeds)), np.asarray(tolerance, float_dtype())))
        return Rows(data, numbers, checked, None, count, least)

    def search(self, policy: Policy, rows: Rows, best: Endpoint | None = None) -> Outcome:
        """The search for a block that is on the device, from any `best` so far."""
        data = jax.tree.map(self._typed, rows.data, self.problem.shapes)
        rows = rows._replace(
            data=data, points=self._fresh.best.x if rows.points is None else rows.points
        )
        state = self._fresh._replace(best=best or self._fresh.best)
        shape = Shape(self.solver, self.light, True, self.block, self.backend)
        return in_turns(search, self.problem, self.sparsity, policy, rows, state=state, shape=shape)

    def _typed(self, values: Array, like: jax.ShapeDtypeStruct) -> Array:
        """Another model's samples, in the type of this one's."""
        if values.dtype == like.dtype:
            return values
        converted = values.astype(like.dtype)
        if converted.dtype.kind != "f" and (lost := converted != values).any():
            raise ValueError(
                f"models must describe the same data, but {self.model.name!r} takes values of "
                f"type {like.dtype}, and a rival simulates {values[lost][0]}."
            )
        return converted

    def over(
        self,
        policy: Policy,
        datasets: PyTree,
        read: Callable[[Outcome, Rows, int], PyTree],
        seeds: Numbers = 0,
        *,
        audited: Numbers = False,
        points: np.ndarray | None = None,
        best: Endpoint | None = None,
        tolerance: float = 0,
        size: int | None = None,
    ) -> PyTree:
        """`read(outcome, rows, count)` for data sets on the host, `size` at a time."""
        n, parts = length(datasets), []
        points = None if points is None else np.asarray(points, float_dtype())
        columns = np.broadcast_to(seeds, n), np.broadcast_to(audited, n), (datasets, points, best)
        for some, checked, arrays in pieces(columns, size or self.block):
            data, given, known = upload(arrays, self.block)
            rows = self.rows(data, some, checked, tolerance)._replace(points=given)
            parts.append(read(self.search(policy, rows, known), rows, len(some)))
        return stacked(parts)

    def fit(
        self, policy: Policy, datasets: PyTree, seeds: Numbers = 0, **options: Numbers
    ) -> Fitted:
        def read(outcome: Outcome, rows: Rows, count: int) -> Fitted:
            arrays = outcome.fits, outcome.state.best.x, self.baseline(rows)
            return fitted(*download(arrays, count))

        return self.over(policy, datasets, read, seeds, **options)

    def fit_thoroughly(self, datasets: PyTree) -> Fitted:
        """For a few data sets, with no effort spared."""
        efforts = plan.thorough(self.solver, self.light, self.problem.solves_itself, self.thrift)
        return self.fit(Policy.of(efforts, self.no_library, self.no_guess, True), datasets)

    def score(self, datasets: PyTree, points: np.ndarray, effort: Effort = _NO_DESCENT) -> Fits:
        """The fits that these coordinates would be, or that an `effort` makes of them."""
        policy = self.only(Stage.FIRST, effort)
        return self.over(
            policy, datasets, lambda o, _, count: download(o.fits, count), points=points
        )

    def compile(self) -> None:
        """What the first fit would, so that it can be done while the first data are made."""
        data = jax.tree.map(
            lambda like: np.zeros((1, *like.shape), like.dtype), self.problem.shapes
        )
        self.fit(self.only(Stage.FIRST, Effort(on=False)), data)

    def scattered(self, batch: PyTree, count: int) -> np.ndarray:
        """Points near the first starts for a batch of one data set, which are mostly feasible."""
        effort = Effort(
            count, count, round=count, number=1, patient=True, full=not self.light, steps=1
        )
        policy = self.only(Stage.FIRST, effort)
        return self.over(policy, batch, lambda outcome, *_: download(outcome.ends.x, count))

    def baseline(self, rows: Rows) -> Array:
        """The part of the GOF that no parameter changes, which a search leaves out."""
        if not self.problem.has_baseline:
            return self._zeros
        data = self._typed(rows.data, self.problem.shapes)
        return _saturated(self._blank, data, rows.real)

    def faces(self, rows: Rows, params: Params) -> Array:
        """Which lower and then upper bounds these fits to a block lie on."""
        data = jax.tree.map(self._typed, rows.data, self.problem.shapes)
        return faces(self.problem, data, params, rows.real, rows.tolerance)

    def has_baseline_of(self, other: "Fitter") -> bool:
        n, other_n = (getattr(fitter.blank, "n", 0) for fitter in (self, other))
        return self.problem.kind is other.problem.kind and np.array_equal(n, other_n)

    def check(self, data: PyTree, label: str, *, many: bool) -> None:
        """Take in a user's data, and raise if any data set is impossible."""
        if not many:
            self.count_trials(data)
        size, known = max(1, self.block // PARTS), self.blank or self.problem
        for places, batch in pieces((np.arange(length(data)), data), self.block):
            if not (faults := in_blocks(functools.partial(_faults, known), size, batch)):
                return
            bad = sum(mask.reshape(len(mask), -1).any(axis=1) for mask in faults.values())
            if np.any(bad):
                row = np.flatnonzero(bad)[0]
                name = f"In data set {places[row]}, {label}[{places[row]}]" if many else label
                refuse_faults(rows_of(faults, row), rows_of(batch, row), name)


def fitted(fits: Fits, x: np.ndarray, baseline: np.ndarray) -> Fitted:
    """The baseline is added in float64, where it costs a difference of GOFs no digits."""
    gof = np.where(np.isfinite(fits.gof), fits.gof + baseline.astype(float), fits.gof)
    return Fitted(gof, fits.status, fits.flags, fits.params, x, baseline)


def shared_trials(fitters: Sequence[Fitter]) -> float | None:
    """BIC's N, for all models of one data set. None if it is unknown, or they disagree on it."""
    said = {fitter.n_trials for fitter in fitters if fitter.n_trials is not None}
    if not said and all(fitter.values_are_trials for fitter in fitters):
        return float(fitters[0].problem.n_cells)
    return said.pop() if len(said) == 1 else None


def share_sparsity(fitters: Sequence[Fitter]) -> None:
    """One model's fitters of one shape take one pattern, since each is compiled separately."""
    for key in {fitter.layout for fitter in fitters if fitter.light}:
        alike = [fitter for fitter in fitters if fitter.layout == key]
        reaches = [r for fitter in alike if (r := reach_of(fitter.problem)) is not None]
        pattern = jax.device_put(compress(np.any(reaches, axis=0) if reaches else None))
        for fitter in alike:
            fitter.sparsity = pattern


@compiled
def _describe(problem: Problem) -> tuple[Distribution | None, Array | None]:
    blank = problem.blank_distribution()
    return blank if problem.kind else None, blank.n_trials() if hasattr(blank, "n_trials") else None


@functools.partial(compiled, options=FAST_CODE | ONE_THREAD)
def _saturated(distribution: Distribution, data: Array, count: Array) -> Array:
    return map_rows(jax.vmap(distribution.saturated), count, len(data) // PARTS, data)


@compiled
def _faults(known: Distribution | Problem, data: PyTree) -> Faults:
    blank = known.blank_distribution() if isinstance(known, Problem) else known
    return jax.vmap(lambda one: data_faults(blank, one, whole=True))(data)
