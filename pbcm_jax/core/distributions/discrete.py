"""The built-in distributions of counts and choices."""

from abc import abstractmethod
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaln

from pbcm_jax.core.arrays import as_float, epsilon
from pbcm_jax.core.distributions import samplers
from pbcm_jax.core.distributions.base import Distribution, Terms, broadcast
from pbcm_jax.core.distributions.log_mass import half_deviance, stirling_remainder
from pbcm_jax.core.tangents import DISCRETE_SAMPLE, with_slope_of, without_gradient

_CODES = (
    "Categorical data are codes, which have no gradient. To differentiate with respect to the "
    "data, give them as one-hot counts of Multinomial(1, p)."
)


def _is_probability(p: Array) -> Array:
    # A sum such as w + (1 - w) can pass 1 by rounding alone.
    return (p >= -4 * epsilon()) & (p <= 1 + 4 * epsilon())


def _rounded(p: Array) -> Array:
    """`p` without that rounding. Unlike `clip`, this has slope 1 at both ends."""
    return jnp.where(p > 1, 1, jnp.where(p < 0, 0, p))


def _is_count(n: Array) -> Array:
    return (n >= 0) & jnp.isfinite(n)


def _count_terms(count: Array, p: Array, n: Array, excess: Array) -> Terms:
    """Poisson terms for counts with mean `n p`, as functions of `p`."""
    inverse = 1 / jnp.where(p > 0, p, 1)
    slope = jnp.where(count > 0, excess * inverse, n)
    observed = jnp.where(count > 0, count * inverse * inverse, 0)
    return Terms(half_deviance(count, n * p, excess), slope, observed, n * inverse)


def _log_mass(count: Array, p: Array) -> Array:
    """`ln(p ** count / count!)`, with finite derivatives where both are 0."""
    return count * jnp.log(jnp.where((count == 0) & (p < epsilon()), 1, p)) - gammaln(count + 1)


def whole_trials(n: Any) -> Array:
    """`n` without the rounding that keeps 0.55 * 100 from being whole."""
    n = as_float(n)
    whole = jnp.round(n)
    return with_slope_of(jnp.where(jnp.abs(n - whole) <= 4 * epsilon() * n, whole, n), n)


class Counts(Distribution):
    """A distribution of whole numbers. Differentiating a sample is an error."""

    walls: ClassVar[tuple[float, ...]] = (0.0,)

    def sample(self, key: Array) -> Array:
        return without_gradient(self, DISCRETE_SAMPLE)._draw(key)

    def log_prob(self, data: Any) -> Array:
        # The accurate formula branches at counts of 0, where it would lose the slope in the count.
        data = as_float(data)
        value = Distribution.log_prob(*lax.stop_gradient((self, data)))
        return with_slope_of(value, self.textbook_log_prob(data))

    @abstractmethod
    def _draw(self, key: Array) -> Array: ...

    @abstractmethod
    def textbook_log_prob(self, data: Array) -> Array:
        """A formula with the right derivatives, whose value float32 cannot be trusted with."""

    def faults(self, data: Array) -> dict[str, Array]:
        return super().faults(data) | {"is negative": data < 0}


class Binomial(Counts):
    """Successes out of `n` in each cell, with probability `p`. Cells with n = 0 are ignored."""

    _leaves = ("n", "p")
    walls = (0.0, 1.0)

    def __init__(self, n: Any, p: Any) -> None:
        self.n, self.p = broadcast("Binomial", n=whole_trials(n), p=p)

    @property
    def prediction(self) -> Array:
        return jnp.where(self.n == 0, 0.5, self.p)

    @property
    def mean(self) -> Array:
        return self.n * self.prediction

    def in_domain(self) -> Array:
        return _is_probability(self.prediction) & _is_count(self.n)

    def _draw(self, key: Array) -> Array:
        ok = self.feasible() & jnp.all(self.n == jnp.round(self.n))
        n, p = jnp.where(ok, self.n, 0), jnp.where(ok, _rounded(self.prediction), 0)
        return jnp.where(ok, samplers.binomial(key, n, p), jnp.nan)

    def textbook_log_prob(self, data: Array) -> Array:
        p = self.prediction
        return jnp.sum(_log_mass(data, p) + _log_mass(self.n - data, 1 - p) + gammaln(self.n + 1))

    def terms(self, data: Array) -> Terms:
        p, misses = _rounded(self.prediction), self.n - data
        excess = jnp.where(p < 0.5, self.n * p - data, misses - self.n * (1 - p))
        hit = _count_terms(data, p, self.n, excess)
        miss = _count_terms(misses, 1 - p, self.n, -excess)
        return Terms(
            hit.loss + miss.loss,
            hit.slope - miss.slope,
            hit.curvature + miss.curvature,
            hit.information + miss.information,
        )

    def saturated(self, data: Array) -> Array:
        misses = self.n - data
        cells = stirling_remainder(data) + stirling_remainder(misses) - stirling_remainder(self.n)
        return jnp.sum(jnp.where((data > 0) & (misses > 0), cells, 0))

    def comparable(self, data: Array) -> tuple[Array, Array]:
        return data / jnp.where(self.n > 0, self.n, 1), self.n > 0

    def faults(self, data: Array) -> dict[str, Array]:
        return super().faults(data) | {"is more than that cell's n": data > self.n}

    def n_trials(self) -> Array:
        return self.n.sum()


class Multinomial(Counts):
    """Counts of `n` trials over the last axis of `p`, which sums to 1.

    `n` has the shape of the other axes. Rows with n = 0 are ignored.
    """

    _leaves = ("n", "p")

    def __init__(self, n: Any, p: Any) -> None:
        kind, p = type(self).__name__, as_float(p)
        if p.ndim == 0:
            raise ValueError(f"{kind}: p is one number. Give one probability per category.")
        self.n, _ = broadcast(kind, n=whole_trials(n), **{"p without its last axis": p[..., 0]})
        self.p = jnp.broadcast_to(p, (*self.n.shape, p.shape[-1]))

    def _given(self) -> Array:
        return jnp.where(self.n[..., None] == 0, 1 / self.p.shape[-1], self.p)

    @property
    def prediction(self) -> Array:
        return self._given() / self._given().sum(axis=-1, keepdims=True)

    @property
    def mean(self) -> Array:
        return self.n[..., None] * self.prediction

    def in_domain(self) -> Array:
        sums_to_one = jnp.abs(self._given().sum(axis=-1) - 1) < 1e-5
        return _is_probability(self._given()) & (sums_to_one & _is_count(self.n))[..., None]

    def _draw(self, key: Array) -> Array:
        ok = self.feasible() & jnp.all(self.n == jnp.round(self.n))
        p = jnp.moveaxis(jnp.where(ok, _rounded(self.prediction), 0), -1, 0)
        remaining = lax.cumsum(p, reverse=True)
        shares = _rounded(p / jnp.where(remaining > 0, remaining, 1))

        def draw(left: Array, category: tuple[Array, Array]) -> tuple[Array, Array]:
            count = samplers.binomial(category[0], left, category[1])
            return left - count, count

        _, counts = lax.scan(
            draw, jnp.where(ok, self.n, 0), (jax.random.split(key, len(p)), shares)
        )
        return jnp.where(ok, jnp.moveaxis(counts, 0, -1), jnp.nan)

    def _counts(self, data: Array) -> Array:
        return data

    def textbook_log_prob(self, data: Array) -> Array:
        return _log_mass(self._counts(data), self.prediction).sum() + gammaln(self.n + 1).sum()

    def terms(self, data: Array) -> Terms:
        counts, p, n = self._counts(data), _rounded(self.prediction), self.n[..., None]
        return _count_terms(counts, p, n, n * p - counts)

    def saturated(self, data: Array) -> Array:
        counts = self._counts(data)
        rows = stirling_remainder(counts).sum(axis=-1) - stirling_remainder(self.n)
        return jnp.sum(jnp.where(counts.max(axis=-1) < self.n, rows, 0))

    def comparable(self, data: Array) -> tuple[Array, Array]:
        n = jnp.broadcast_to(self.n[..., None], self.p.shape)
        return self._counts(data) / jnp.where(n > 0, n, 1), n > 0

    def faults(self, data: Array) -> dict[str, Array]:
        off = jnp.abs(data.sum(axis=-1) - self.n) > 4 * epsilon() * self.n
        return super().faults(data) | {"does not sum to that row's n": off}

    def n_trials(self) -> Array:
        return self.n.sum()


class Categorical(Multinomial):
    """One choice per row of `p`, coded from 0 over its last axis. Infeasible samples are -1."""

    def __init__(self, p: Any) -> None:
        super().__init__(1, p)

    @property
    def data_shape(self) -> tuple[int, ...]:
        return self.n.shape

    def _draw(self, key: Array) -> Array:
        choice = jax.random.categorical(key, jnp.log(_rounded(self.prediction)))
        return jnp.where(self.feasible(), choice, -1)

    def _counts(self, data: Array) -> Array:
        data = without_gradient(data, _CODES)
        return as_float(
            data[..., None] == lax.broadcasted_iota(data.dtype, self.p.shape, data.ndim)
        )

    def faults(self, data: Array) -> dict[str, Array]:
        unknown = self._counts(data).sum(axis=-1) == 0
        cause = f"is not one of the category codes 0 to {self.p.shape[-1] - 1}"
        return Counts.faults(self, data) | {cause: unknown}


class Poisson(Counts):
    """A count in each cell, with mean `rate`."""

    _leaves = ("rate",)

    def __init__(self, rate: Any) -> None:
        self.rate = as_float(rate)

    @property
    def prediction(self) -> Array:
        return self.rate

    @property
    def mean(self) -> Array:
        return self.rate

    def in_domain(self) -> Array:
        return _is_count(self.rate)

    def _draw(self, key: Array) -> Array:
        ok = self.feasible()
        return jnp.where(ok, samplers.poisson(key, jnp.where(ok, self.rate, 0)), jnp.nan)

    def textbook_log_prob(self, data: Array) -> Array:
        return jnp.sum(_log_mass(data, self.rate) - self.rate)

    def terms(self, data: Array) -> Terms:
        return _count_terms(data, self.rate, as_float(1), self.rate - data)

    def saturated(self, data: Array) -> Array:
        return stirling_remainder(data).sum()

    def comparable(self, data: Array) -> tuple[Array, Array]:
        return data, jnp.ones(data.shape, bool)
