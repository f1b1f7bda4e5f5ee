"""Unnormalised densities over a model's parameters."""

from abc import ABC, abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.compiling import compiled
from pbcm_jax.core.distributions.base import Distribution
from pbcm_jax.core.distributions.simulated import Simulated
from pbcm_jax.core.integration.unconstrained import Unconstrained
from pbcm_jax.core.model.model import Model
from pbcm_jax.core.tree import Node


class Target(Node, ABC):
    """A density on the model's `Unconstrained` that is zero where the model is infeasible."""

    model: Model
    design: PyTree
    count: int  # How many points are evaluated at once.
    width: int  # How many numbers one evaluation holds.

    @property
    def transform(self) -> Unconstrained:
        return Unconstrained(self.model.params)

    @abstractmethod
    def log_density(self, z: Array, key: Array) -> tuple[Array, Any]:
        """The log density or, if it is simulated, the log of an estimate; and any by-product."""

    def draw_reference(self, key: Array) -> Array:
        """A point of the distribution that exploration starts from."""
        return self.transform.draw(key)

    def log_reference(self, z: Array) -> Array:
        return self.transform.log_reference(z)


def is_feasible(key: Array, distribution: Any) -> Array:
    """Whether a prediction lies in its domain. Other libraries' are judged by a sample."""
    if isinstance(distribution, Distribution):
        return distribution.feasible()
    if isinstance(distribution, Simulated) or not hasattr(distribution, "log_prob"):
        return jnp.bool_(True)  # A simulator must work throughout its spaces.
    return jnp.isfinite(jnp.sum(distribution.log_prob(distribution.sample(key))))


def batch_size(width: int) -> int:
    """How many evaluations of this width stay in a processor's cache. A power of two."""
    return min(256, 2 ** (max(2**15 // width, 4).bit_length() - 1))


@compiled
def evaluate(target: Target, z: Array, key: Array) -> tuple[Array, Array, Any]:
    """For each row: the log densities of the target and of the reference, and the by-product."""

    def one(row: tuple[Array, Array]) -> tuple[Array, Array, Any]:
        value, extra = target.log_density(*row)
        return value, target.log_reference(row[0]), extra

    return lax.map(one, (z, jax.random.split(key, len(z))), batch_size=batch_size(target.width))


@compiled
def first_points(target: Target, key: Array, attempt: Array) -> tuple[Array, Array]:
    """Points from the reference distribution, and a key to evaluate them with."""
    keys = jax.random.split(jax.random.fold_in(key, attempt), target.count + 1)
    return jax.vmap(target.draw_reference)(keys[1:]), keys[0]
