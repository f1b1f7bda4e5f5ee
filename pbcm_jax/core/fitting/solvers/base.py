"""What a local descent offers the search, and the settings that the public solvers share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Protocol

import jax.numpy as jnp
from jax import Array

from pbcm_jax.core.arrays import PyTree, is_whole
from pbcm_jax.core.fitting.endpoint import Endpoint, resolution
from pbcm_jax.core.fitting.objective import Objective
from pbcm_jax.core.model.coordinates import Coordinates

MOST_STARTS = 1024


class StepRule(Protocol):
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


def magnitudes(coordinates: Coordinates, start: Array) -> Array:
    """The size of each coordinate: its range or, without one, its start."""
    width = (coordinates.upper - coordinates.lower)[:, None]
    return jnp.where(jnp.isfinite(width), width, jnp.where(start == 0, 1, jnp.abs(start)))
