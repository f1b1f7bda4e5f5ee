"""A first-order solver, driven by any optax optimiser."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.fitting.endpoint import RUNNING, Endpoint, margin_of, passing_status
from pbcm_jax.core.fitting.objective import Objective
from pbcm_jax.core.fitting.solvers import quadratic
from pbcm_jax.core.fitting.solvers.base import Solver, magnitudes
from pbcm_jax.core.lanewise import choose, lanewise, least_pivot
from pbcm_jax.outcome import Status

_STRETCH = 100  # Steps between convergence tests, which cost far more than a step.
_ADAM = optax.adam(0.02)  # Fifty steps can cross a range.
_SLOWING, _SLOWEST = 3, 1e-10  # The steps' divisor when a stretch gains nothing, and their limit.


class _State(NamedTuple):
    best: Array
    loss: Array
    x: Array
    size: Array
    memory: PyTree
    throttle: Array  # A factor on the optimiser's steps.
    steps: Array


@dataclass(frozen=True)
class ProjectedGradient(Solver):
    """Projected steps of an optax optimiser, under the same convergence test as the default.

    Args:
        optimizer: Any optax optimiser, Adam by default. It sees each parameter as a share of its
            range. Its steps shrink whenever they stop helping.
        starts: Descents per fit. By default a run measures how many its models need, and a
            single `fit` makes 8.
        tolerance: As for `ProjectedNewton`.
        max_steps: The limit for one descent.
    """

    optimizer: Any = None
    tolerance: float = field(default=1e-6, kw_only=True)
    max_steps: int = field(default=50_000, kw_only=True)

    thorough_starts = 8
    scouting_steps = 3000

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.optimizer or _ADAM, optax.GradientTransformation):
            raise TypeError(
                f"ProjectedGradient: optimizer is {self.optimizer!r}. Give an optax optimiser, "
                "such as optax.adam(0.02)."
            )

    @property
    def transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.with_extra_args_support(self.optimizer or _ADAM)

    def init(self, objective: Objective, x: Array) -> _State:
        size, one = magnitudes(objective.coordinates, x), jnp.ones_like(x[0])
        memory = lanewise(self.transformation.init)(x / size)
        return _State(x, one * jnp.inf, x, size, memory, one, jnp.zeros(len(one), "int32"))

    def step(self, objective: Objective, state: _State, data: PyTree) -> tuple[_State, Endpoint]:
        s = lanewise(lambda state, data: self._stretch(objective, state, data))(state, data)
        length = jnp.where(s.best == 0, 1e-3 * s.size, jnp.abs(s.best))
        at = objective.expand(s.best, data, length, jnp.zeros((2, len(s.loss))))
        floor = quadratic.tolerance(at, objective.coordinates.ulp(s.best), self.tolerance)
        damping, may_land = jnp.full_like(floor, least_pivot()), jnp.ones(s.x.shape, bool)
        remaining = quadratic.propose(
            objective.coordinates, s.best, at, s.size, damping, may_land, floor
        ).remaining

        stuck = ~(state.loss - s.loss > 0.01 * floor)
        anew = self.init(objective, s.best)._replace(
            loss=s.loss, size=s.size, throttle=s.throttle / _SLOWING, steps=s.steps
        )
        s = jax.tree.map(lambda new, old: choose(stuck, new, old), anew, s)
        margin = margin_of(self.tolerance, at.unit, floor)
        spent = s.throttle < _SLOWEST
        passed = remaining <= jnp.where(spent, margin, floor)
        status = jnp.where(spent, Status.STALLED, RUNNING)
        status = jnp.where(passed, passing_status(objective.gof, floor), status)
        status = jnp.where(jnp.isfinite(s.loss), status, Status.INFEASIBLE)
        return s, Endpoint(
            s.best, s.best, s.loss, margin, status, s.steps, jnp.ones_like(floor, bool)
        )

    def _stretch(self, objective: Objective, state: _State, data: PyTree) -> _State:
        coordinates, size = objective.coordinates, state.size

        def loss_at(share: Array) -> Array:
            return objective.loss(coordinates.project(share * size), data)

        def step(_: int, s: _State) -> _State:
            loss, gradient = jax.value_and_grad(objective.loss)(s.x, data)
            valid = jnp.isfinite(loss + gradient.sum())
            better = valid & (loss < s.loss)
            best = jnp.where(better, s.x, s.best)
            # This is zero at every optimum, so no optimiser's scaling or momentum can shift one.
            gradient = coordinates.free_part(s.x, jnp.where(valid, gradient, 0)) * size
            change, memory = self.transformation.update(
                gradient, s.memory, s.x / size, value=loss, grad=gradient, value_fn=loss_at
            )
            x = coordinates.project(s.x + s.throttle * change * size)
            return s._replace(
                best=best,
                loss=jnp.where(better, loss, s.loss),
                x=jnp.where(valid, x, (s.x + best) / 2),
                memory=jax.tree.map(lambda new, old: jnp.where(valid, new, old), memory, s.memory),
                steps=s.steps + 1,
            )

        return lax.fori_loop(0, min(_STRETCH, self.max_steps), step, state)
