"""Probabilities from logits, whose slopes neither round nor underflow to 0.

A loss's slope in a probability is about its inverse. Both take that probability from `floored`,
so their product is right however far out the logit is.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import tiny


def floored(log_p: Array) -> tuple[Array, Array]:
    """A probability whose inverse can be squared, and by how much its logarithm was raised."""
    least = 0.4 * math.log(tiny())
    raised = lax.stop_gradient(jnp.where((log_p < least) & (log_p > -jnp.inf), least - log_p, 0))
    return jnp.exp(log_p + raised), raised


def _slope(logits: Array) -> Array:
    return floored(jax.nn.log_sigmoid(logits))[0] * floored(jax.nn.log_sigmoid(-logits))[0]


@jax.custom_jvp
def sigmoid(logits: Array) -> Array:
    return jax.nn.sigmoid(logits)


@jax.custom_jvp
def remainder(logits: Array) -> Array:
    """The sigmoid less the nearer of 0 and 1."""
    return jnp.where(logits > 0, -1, 1) * jax.nn.sigmoid(-jnp.abs(logits))


sigmoid.defjvps(lambda tangent, _, logits: _slope(logits) * tangent)
remainder.defjvps(lambda tangent, _, logits: _slope(logits) * tangent)


@jax.custom_jvp
def softmax(logits: Array) -> Array:
    return jax.nn.softmax(logits)


@softmax.defjvp
def _softmax_slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    p, (tangent,) = floored(jax.nn.log_softmax(*primals))[0], tangents
    return softmax(*primals), p * (tangent - jnp.sum(p * tangent, axis=-1, keepdims=True))
