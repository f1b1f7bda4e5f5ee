"""The usual search, on the probabilities that an emulator has learnt."""

from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.compiling import compiled
from pbcm_jax.core.crossfit.independence import require_independent_cells
from pbcm_jax.core.crossfit.priors import Prior
from pbcm_jax.core.fitting.endpoint import Endpoint
from pbcm_jax.core.fitting.plan import Policy
from pbcm_jax.core.fitting.problem import Gof, Problem
from pbcm_jax.core.fitting.search import Fits, Outcome
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.fitting.stages import Rows
from pbcm_jax.core.model.inputs import example_params
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.outcome import Flag
from pbcm_jax.run.emulation.emulator import Emulator
from pbcm_jax.run.engine.fitter import Fitter
from pbcm_jax.run.engine.simulator import Simulator

# In nats. Optima that are closer than this differ by far less than the emulator's error.
_TOLERANCE, _RESOLUTION = 8e-5, 0.01
_POINTS = 16  # At which the cells are checked for independence.
_RARE = 1e-5  # No affordable simulation tells a lesser probability from 0.


class EmulatedFitter(Fitter):
    """Its `model` is the simulator, and its `problem` has the emulator's surrogate.

    Attributes:
        approximation: The emulator's measured errors, as a result's settings hold them.
    """

    def __init__(
        self,
        emulator: Emulator,
        model: Model,
        problem: Problem,
        gof: Gof,
        solver: Solver,
        block: int,
        backend: str,
    ) -> None:
        solver = replace(solver, tolerance=max(solver.tolerance, _TOLERANCE))
        super().__init__(model, problem, gof, solver, block, backend)
        self.resolution = _RESOLUTION if gof == "nll" else solver.resolution
        self.emulator = emulator
        self.approximation: dict[str, Any] = {}
        self._emulators: dict[str, Emulator] = {}  # Shared by its copies.

    def under(self, design: PyTree) -> Self:
        other, trial = super().under(design), self.emulator.trial
        other.emulator = self._emulators.setdefault(
            trial.conditions(design), Emulator(trial, design)
        )
        return other

    def simulator(self, prior: Prior | None = None) -> Simulator:
        """A fit needs only each cell's own probabilities, but data sets need independent cells."""
        points = (example_params(self.model, seed) for seed in range(_POINTS))
        require_independent_cells(self.model, self.design, points)
        return super().simulator(prior)

    def search(self, policy: Policy, rows: Rows, best: Endpoint | None = None) -> Outcome:
        outcome = super().search(policy, rows, best)
        return outcome._replace(fits=_flagged(self.problem, outcome.fits, rows.data))

    def update(self) -> None:
        """Take the emulator's latest network. Its weights are traced, so this compiles nothing."""
        self._adopt(Problem(self.emulator.surrogate(), self.design, self.gof))

    @property
    def indifference(self) -> float:  # type: ignore[override]
        error = min(self.approximation.get("errors", {}).values(), default=1)
        return max(error / 4, _RESOLUTION) if self.gof == "nll" else 0

    @property
    def n(self) -> np.ndarray:
        assert self.blank
        return np.asarray(self.blank.n)


@compiled
def _flagged(problem: Problem, fits: Fits, data: Array) -> Fits:
    def is_rare(params: Params, counts: Array) -> Array:
        p = problem.model.distribution(params, problem.design).p
        return jnp.any((counts > 0) & (p < _RARE))

    rare = jax.vmap(is_rare)(fits.params, data)
    return fits._replace(flags=jnp.where(rare, fits.flags | Flag.RARE, fits.flags))
