"""The curvature of a sum over trials, from first derivatives alone.

The scatter of the trials' gradients estimates the Hessian where the model fits. Where it does not,
steps would crawl, so the estimate is corrected by how the gradient changed over the last steps.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pbcm_jax.core.arrays import tiny
from pbcm_jax.core.lanewise import choose, total

_RENEWAL = 0.1  # The share of each estimate that is new, so that no old error lasts.
_LEAST_SIZING = 0.01  # Far from the optimum the scatter is too large, by at most this in one step.
_LEAST_BEND = 0.2  # Of the expected one. It keeps the curvature positive (Powell, 1978).
_MOST_BEND = 1e3  # More comes from a step off a cliff, and says nothing of where it ended.


class Memory(NamedTuple):
    """What the last accepted point leaves to the next."""

    gradient: Array
    # In units of the scatter's diagonal, which follows a parameter whose effect fades or grows.
    curvature: Array


def corrected(
    scatter: Array, gradient: Array, step: Array, last: Memory, near: Array
) -> tuple[Array, Memory]:
    """The curvature after a `step`, by a BFGS update of the `last` if that is `near` enough."""
    change, root = gradient - last.gradient, jnp.sqrt(jnp.abs(jnp.diagonal(scatter).T) + tiny())
    units, bend = _outer(root), total(step * change)
    sizing = bend / total(step * total(scatter * step[:, None]))
    sized = scatter * jnp.where(sizing > 0, jnp.clip(sizing, _LEAST_SIZING, 1), 1)
    prior = choose(near, (1 - _RENEWAL) * last.curvature * units + _RENEWAL * scatter, sized)

    push = total(prior * step[:, None])
    expected = total(step * push)
    trust = (1 - _LEAST_BEND) * expected / (expected - bend)
    change = push + jnp.where(bend < _LEAST_BEND * expected, trust, 1) * (change - push)
    updated = prior - _outer(push) / expected + _outer(change) / total(step * change)
    sound = jnp.isfinite(updated).all(axis=(0, 1)) & (expected > 0) & (bend < _MOST_BEND * expected)
    curvature = choose(sound, updated, prior)
    return curvature, Memory(gradient, curvature / units)


def _outer(vector: Array) -> Array:
    return vector[:, None] * vector[None]
