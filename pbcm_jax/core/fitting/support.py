"""A support that moves with the parameters: getting into it, and staying there."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, as_float, epsilon, tiny
from pbcm_jax.core.batching import in_lanes
from pbcm_jax.core.fitting.objective import Objective
from pbcm_jax.core.fitting.program import HOPELESS
from pbcm_jax.core.lanewise import least_pivot, solve, total

_MOST_STEPS = 40
_SHARES = 2.0 ** np.arange(1, -7, -1)  # Of a step: those that are tried.
_INSET = 0.1  # A step aims this share of the worst excess inside, or it would only near an edge.
_LEAST_GAIN = 0.01
_CLEARANCE = 64  # Last digits that a step along an edge keeps from it, or rounding would cross.


class _State(NamedTuple):
    x: Array
    steps: Array
    going: Array


def entered(objective: Objective, data: PyTree, x: Array) -> Array:
    """`x` if it is within all the model's edges, or else a point that is, if one is found.

    The loss is infinite all round a narrow support, so Gauss-Newton steps shrink the squared
    distances past the edges instead.
    """
    coordinates = objective.coordinates
    lower, upper = coordinates.lower, coordinates.upper

    def slack_at(x: Array) -> Array:
        return objective.slack(x, data)

    def excess(slack: Array) -> Array:
        return jnp.sum(jnp.where(slack < 0, slack, 0) ** 2, axis=-1)

    def advance(state: _State) -> _State:
        x, slack, slopes = state.x, slack_at(state.x), jax.jacfwd(slack_at)(state.x)
        usable = jnp.isfinite(slack) & jnp.isfinite(slopes).all(axis=1)
        aim = -_INSET * jnp.min(jnp.where(usable, slack, 0))
        active = usable & (slack < aim)
        slopes, wanted = jnp.where(active[:, None], slopes, 0), jnp.where(active, aim - slack, 0)
        pull = wanted @ slopes
        slopes *= ~jnp.where(pull > 0, x >= upper, x <= lower)[None]
        scale = 1 / jnp.sqrt(jnp.sum(slopes**2, axis=0) + tiny())
        slopes *= scale[None]
        matrix = slopes.T @ slopes + least_pivot() * jnp.eye(len(x))
        step = scale * solve(matrix[..., None], (wanted @ slopes)[:, None], least_pivot())[0][:, 0]

        trials = jnp.clip(x[None] + as_float(_SHARES)[:, None] * step[None], lower, upper)
        trials = coordinates.normalise(trials.T).T
        slacks = jax.vmap(slack_at)(trials)
        left = jnp.where(jnp.any(jnp.isnan(slacks) & usable[None], axis=1), jnp.inf, excess(slacks))
        best, now = jnp.argmin(left), excess(slack)
        going = (left[best] > 0) & (left[best] < (1 - _LEAST_GAIN) * now)
        return _State(jnp.where(left[best] < now, trials[best], x), state.steps + 1, going)

    outside = ~(objective.loss(x, data) < HOPELESS)
    state = _State(x, jnp.int32(0), outside)
    return lax.while_loop(lambda s: s.going & (s.steps < _MOST_STEPS), advance, state).x


class Held(NamedTuple):
    step: Array
    borne: Array  # The part of the gradient that the edge bears.
    blocked: Array
    across: Array  # A point just beyond it.


def held_back(
    objective: Objective,
    x: Array,
    data: PyTree,
    step: Array,
    short: Array,
    inverse: Callable[[Array], Array],
) -> Held:
    """Newton's `step` down in each lane, bent along the first edge that it would cross.

    It then leaves the share `short` of the way there. `inverse` divides by the curvature.
    """

    def first_edge(x: Array, step: Array, data: PyTree) -> tuple[Array, Array]:
        slack, along = jax.linearize(lambda x: objective.slack(x, data), x)
        # An entry that is past its edge at a feasible point is masked.
        used = jnp.where(slack > 0, jnp.nan_to_num(along(step) / slack), 0)
        chosen = (used == used.max()) & (used > 0)
        weights = chosen / jnp.maximum(chosen.sum(), 1).astype(x.dtype)
        (normal,) = jax.linear_transpose(along, x)(weights)
        return jnp.where(chosen, weights * slack, 0).sum(), normal

    room, normal = in_lanes(first_edge, x, step, data)
    away = inverse(normal)
    left = jnp.maximum(short * room, _CLEARANCE * epsilon() * total(jnp.abs(normal * x)))
    force = (total(normal * step) - room + left) / total(normal * away)
    blocked = (force > 0) & (force < jnp.inf)
    across = x - 2 * (room + left) * away / total(normal * away)
    bent, borne = step - force * away, jnp.where(blocked, force * normal, 0)
    return Held(jnp.where(blocked, bent, step), borne, blocked, across)
