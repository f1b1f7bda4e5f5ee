"""What a built-in distribution of one whole data set offers, and the normal one.

A prediction outside the domain is infeasible: `log_prob` is NaN, and so are the samples.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pbcm_jax.core.arrays import as_float
from pbcm_jax.core.tree import Node


class Terms(NamedTuple):
    """Each cell's loss, with its slope and two positive curvatures in the prediction."""

    loss: Array
    slope: Array
    curvature: Array  # For these data.
    information: Array  # On average over data sets.


class Distribution(Node, ABC):
    """A built-in distribution, which also tells the solvers the shape of its likelihood."""

    # The values of `prediction` at which the domain ends although the likelihood may be finite.
    walls: ClassVar[tuple[float, ...]] = ()

    @abstractmethod
    def sample(self, key: Array) -> Array:
        """One data set."""

    def log_prob(self, data: Any) -> Array:
        """The log probability of the whole data set."""
        data = as_float(data)
        if data.shape != self.data_shape:
            raise ValueError(
                f"data have shape {data.shape}, but this {type(self).__name__} describes shape "
                f"{self.data_shape}. Give one value per cell."
            )
        value = -self.terms(data).loss.sum() - self.saturated(data)
        impossible = jnp.any(jnp.stack([bad.any() for bad in self.faults(data).values()]))
        value = jnp.where(impossible, -jnp.inf, value)
        return jnp.where(self.feasible() & ~jnp.isnan(data).any(), value, jnp.nan)

    @property
    @abstractmethod
    def mean(self) -> Array:
        """The expected data set."""

    @property
    def data_shape(self) -> tuple[int, ...]:
        return self.prediction.shape

    @property
    @abstractmethod
    def prediction(self) -> Array:
        """What the parameters determine."""

    @abstractmethod
    def in_domain(self) -> Array:
        """Which cells' predictions lie in the domain."""

    def feasible(self) -> Array:
        return self.in_domain().all()

    @abstractmethod
    def terms(self, data: Array) -> Terms:
        """The negative log-likelihood less `saturated(data)`."""

    @abstractmethod
    def saturated(self, data: Array) -> Array:
        """The part of the negative log-likelihood that no parameter changes."""

    @abstractmethod
    def comparable(self, data: Array) -> tuple[Array, Array]:
        """The data on the scale of `prediction`, and which of its entries they speak to."""

    def faults(self, data: Array) -> dict[str, Array]:
        """Where the data are impossible, by cause."""
        return {"is missing or infinite": ~jnp.isfinite(data)}

    def n_trials(self) -> Array:
        """BIC's N."""
        return as_float(math.prod(self.data_shape))


def broadcast(kind: str, **arrays: Any) -> list[Array]:
    values = [as_float(value) for value in arrays.values()]
    try:
        shape = jnp.broadcast_shapes(*(value.shape for value in values))
    except ValueError as error:
        shapes = " and ".join(
            f"{k} has shape {v.shape}" for k, v in zip(arrays, values, strict=True)
        )
        raise ValueError(
            f"{kind}: {shapes}. Give each one value per cell, or one value."
        ) from error
    return [jnp.broadcast_to(value, shape) for value in values]


class Normal(Distribution):
    """An independent normal observation in each cell."""

    _leaves = ("_mean", "sd")

    def __init__(self, mean: Any, sd: Any) -> None:
        self._mean, self.sd = broadcast("Normal", mean=mean, sd=sd)

    @property
    def mean(self) -> Array:
        return self._mean

    @property
    def data_shape(self) -> tuple[int, ...]:
        return self.sd.shape

    @property
    def prediction(self) -> Array:
        return jnp.stack([self.mean, self.sd])

    def in_domain(self) -> Array:
        return jnp.isfinite(self.mean) & jnp.isfinite(self.sd) & (self.sd > 0)

    def sample(self, key: Array) -> Array:
        draw = self.mean + self.sd * jax.random.normal(key, self.data_shape)
        return jnp.where(self.feasible(), draw, jnp.nan)

    def terms(self, data: Array) -> Terms:
        z = (self.mean - data) / self.sd
        slope = jnp.stack([z / self.sd, (1 - z * z) / self.sd])
        # The observed curvature in the sd can be negative, so the expected one serves for both.
        information = jnp.stack([1 / self.sd**2, 2 / self.sd**2])
        return Terms(z * z / 2 + jnp.log(self.sd), slope, information, information)

    def saturated(self, data: Array) -> Array:
        return as_float(data.size * math.log(2 * math.pi) / 2)

    def comparable(self, data: Array) -> tuple[Array, Array]:
        everywhere = jnp.ones(data.shape, bool)
        return jnp.stack([data, data]), jnp.stack([everywhere, ~everywhere])
