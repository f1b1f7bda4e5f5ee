"""What a local descent offers the search, and the settings that the public solvers share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from pbcm_jax.core.arrays import PyTree, epsilon, is_whole
from pbcm_jax.core.fitting.objective import Objective
from pbcm_jax.core.model.coordinates import Coordinates
from pbcm_jax.outcome import Status

RUNNING = -1
MOST_STARTS = 1024


class Endpoint(NamedTuple):
    """Where descents stand."""

    x: Any
    loss: Any
    margin: Any  # Losses closer than this are the same optimum.
    status: Any
    steps: Any


class Descent(Protocol):
    """A local search, run in lanes."""

    def init(self, objective: Objective, x: Array) -> PyTree:
        """The state of descents that start at `x`."""

    def step(self, objective: Objective, state: PyTree, data: PyTree) -> tuple[PyTree, Endpoint]:
        """The state a step or more later."""


@dataclass(frozen=True, kw_only=True)
class Solver(ABC):
    starts: int | None = None
    tolerance: float
    max_steps: int

    thorough_starts: ClassVar[int]  # For a fit whose difficulty has not been measured.
    scouting_steps: ClassVar[int]  # For each start. Only the best goes on to `max_steps`.

    def __post_init__(self) -> None:
        kind = type(self).__name__
        if self.starts is not None and not (
            is_whole(self.starts, 1) and self.starts <= MOST_STARTS
        ):
            raise ValueError(
                f"{kind}: starts must be None or from 1 to {MOST_STARTS}, not {self.starts!r}."
            )
        if not is_whole(self.max_steps, 1):
            raise ValueError(f"{kind}: max_steps must be at least 1, not {self.max_steps!r}.")
        if not 0 < self.tolerance < 1:
            raise ValueError(f"{kind}: tolerance must be between 0 and 1, not {self.tolerance!r}.")

    @property
    def resolution(self) -> float:
        return resolution(self.tolerance)

    @abstractmethod
    def init(self, objective: Objective, x: Array) -> PyTree: ...

    @abstractmethod
    def step(
        self, objective: Objective, state: PyTree, data: PyTree
    ) -> tuple[PyTree, Endpoint]: ...


def resolution(tolerance: float) -> float:
    """How far apart, in units of the loss, two converged fits of one optimum can be."""
    return max(min(1e3 * tolerance, 1e-4), 10 * tolerance, 1e3 * epsilon())


def magnitudes(coordinates: Coordinates, start: Array) -> Array:
    """The size of each coordinate: its range or, without one, its start."""
    width = (coordinates.upper - coordinates.lower)[:, None]
    return jnp.where(jnp.isfinite(width), width, jnp.where(start == 0, 1, jnp.abs(start)))


def passing_status(objective: Objective, hidden: Array) -> Array:
    """The status of fits that passed the test, in which rounding may hide this much loss."""
    single = hidden.dtype == jnp.float32
    limit, failure = (4e-3, Status.PRECISION) if single else (4e-4, Status.ROUNDING)
    return jnp.where((objective.gof == "nll") & (hidden > limit), failure, Status.CONVERGED)
