"""Distributions written as a user would."""

import jax
import jax.numpy as jnp


class Density:
    def __init__(self, log_prob, sample):
        self.log_prob, self.sample = log_prob, sample


def shifted_exponential(p, design):
    """The shift is a straight line in the design, which is flat unless there is a slope."""
    shift = p["shift"] + p.get("slope", 0) * design

    def log_prob(y):
        return jnp.where(y >= shift, -(y - shift) / p["mean"] - jnp.log(p["mean"]), -jnp.inf)

    return Density(
        log_prob, lambda key: shift + p["mean"] * jax.random.exponential(key, design.shape)
    )
