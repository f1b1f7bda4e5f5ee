"""The built-in distributions of counts and choices."""

from abc import abstractmethod
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaln

from pbcm_jax.core.arrays import as_float, epsilon
from pbcm_jax.core.distributions import samplers
from pbcm_jax.core.distributions.base import Distribution, Terms, broadcast
from pbcm_jax.core.distributions.log_mass import half_deviance, stirling_remainder
from pbcm_jax.core.distributions.logits import floored, remainder, sigmoid, softmax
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


def _log_mass_of_log(count: Array, log_p: Array) -> Array:
    return count * jnp.where((count == 0) & (log_p == -jnp.inf), 0, log_p) - gammaln(count + 1)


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


class OutOfN(Counts):
    """Counts out of `n`. Those that are made from logits keep them, since `p` rounds to 0 or 1."""

    _leaves = ("n", "p")
    logits: Array | None = None

    # Saved results know a model by the layout of its distribution, so most must have no third leaf.
    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        leaves, static = super().tree_flatten()
        return leaves + [self.logits] * ("logits" in vars(self)), static

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], leaves: list[Any]) -> Self:
        node = object.__new__(cls)
        vars(node).update(zip((*cls._leaves, "logits"), leaves, strict=False))
        return node


class Binomial(OutOfN):
    """Successes out of `n` in each cell, with probability `p`. Cells with n = 0 are ignored."""

    walls = (0.0, 1.0)

    def __init__(self, n: Any, p: Any) -> None:
        self.n, self.p = broadcast("Binomial", n=whole_trials(n), p=p)

    @classmethod
    def from_logits(cls, n: Any, logits: Array) -> Self:
        self = cls(n, sigmoid(logits))
        self.logits = logits
        return self

    def _logs(self) -> tuple[Array, Array]:
        logits = jnp.where(self.n == 0, 0, as_float(self.logits))
        return jax.nn.log_sigmoid(logits), jax.nn.log_sigmoid(-logits)

    @property
    def prediction(self) -> Array:
        return jnp.where(self.n == 0, 0.5, self.p)

    @property
    def significant(self) -> Array:
        """The part of `prediction` whose rounding reaches the likelihood, with the same slopes."""
        if self.logits is None:
            return self.prediction
        return jnp.where(self.n == 0, 0.5, remainder(self.logits))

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
        if self.logits is not None:
            hit, miss = map(_log_mass_of_log, (data, self.n - data), self._logs())
            return jnp.sum(hit + miss + gammaln(self.n + 1))
        p = self.prediction
        return jnp.sum(_log_mass(data, p) + _log_mass(self.n - data, 1 - p) + gammaln(self.n + 1))

    def terms(self, data: Array) -> Terms:
        p, misses = _rounded(self.prediction), self.n - data
        q, lost = 1 - p, as_float(0)
        if self.logits is not None:
            (p, below), (q, above) = map(floored, self._logs())
            lost = data * below + misses * above
        excess = jnp.where(p < 0.5, self.n * p - data, misses - self.n * q)
        hit = _count_terms(data, p, self.n, excess)
        miss = _count_terms(misses, q, self.n, -excess)
        return Terms(
            hit.loss + miss.loss + lost,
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


class Multinomial(OutOfN):
    """Counts of `n` trials over the last axis of `p`, which sums to 1.

    `n` has the shape of the other axes. Rows with n = 0 are ignored.
    """

    def __init__(self, n: Any, p: Any) -> None:
        kind, p = type(self).__name__, as_float(p)
        if p.ndim == 0:
            raise ValueError(f"{kind}: p is one number. Give one probability per category.")
        self.n, _ = broadcast(kind, n=whole_trials(n), **{"p without its last axis": p[..., 0]})
        self.p = jnp.broadcast_to(p, (*self.n.shape, p.shape[-1]))

    @classmethod
    def from_logits(cls, n: Any, logits: Array) -> Self:
        self = cls(n, softmax(logits))
        self.logits = logits
        return self

    def _logs(self) -> Array:
        return jax.nn.log_softmax(jnp.where(self.n[..., None] == 0, 0, as_float(self.logits)))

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
        if self.logits is not None:
            return _log_mass_of_log(data, self._logs()).sum() + gammaln(self.n + 1).sum()
        return _log_mass(self._counts(data), self.prediction).sum() + gammaln(self.n + 1).sum()

    def terms(self, data: Array) -> Terms:
        counts, p, n = self._counts(data), _rounded(self.prediction), self.n[..., None]
        if self.logits is None:
            return _count_terms(counts, p, n, n * p - counts)
        p, raised = floored(self._logs())
        terms = _count_terms(counts, p, n, n * p - counts)
        return terms._replace(loss=terms.loss + counts * raised)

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
