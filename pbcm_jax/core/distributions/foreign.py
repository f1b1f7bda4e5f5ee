"""NumPyro's distributions, held to this package's rules. NumPyro itself is never imported."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pbcm_jax.core.arrays import as_float, is_traced
from pbcm_jax.core.distributions.discrete import Binomial, Multinomial

_COUNTS_OUT_OF_N: dict[str, type[Binomial | Multinomial]] = {
    "BinomialProbs": Binomial,
    "BinomialLogits": Binomial,
    "MultinomialProbs": Multinomial,
    "MultinomialLogits": Multinomial,
}
_WRAPPERS = "Independent", "ExpandedDistribution", "MaskedDistribution"
_UNCENSORED = "samples without censoring, although its log_prob scores censored data"
# Those whose samples do not follow their own log_prob.
_MISMATCHED = {
    "LeftCensoredDistribution": _UNCENSORED,
    "RightCensoredDistribution": _UNCENSORED,
    "IntervalCensoredDistribution": _UNCENSORED,
    "ImproperUniform": "has no samples",
    "Unit": "has no samples",
}


def adapted(distribution: Any) -> Any:
    """The distribution itself, unless it is NumPyro's.

    Counts out of n become the built-in kind, for which resampling is defined.
    """
    if isinstance(distribution, Foreign) or not hasattr(distribution, "arg_constraints"):
        return distribution
    _refuse_mismatch(distribution)
    base = distribution
    while type(base).__name__ in ("Independent", "ExpandedDistribution"):
        base = base.base_dist
    if kind := _COUNTS_OUT_OF_N.get(type(base).__name__):
        if type(base).__name__.endswith("Logits"):
            logits = jnp.broadcast_to(base.logits, distribution.shape())
            return kind.from_logits(base.total_count, logits)
        return kind(base.total_count, jnp.broadcast_to(base.probs, distribution.shape()))
    return Foreign(distribution)


def _refuse_mismatch(distribution: Any) -> None:
    # A subclass with a `sample` of its own may have mended it.
    name = next(kind.__name__ for kind in type(distribution).__mro__ if "sample" in vars(kind))
    for kind in type(distribution).__name__, name:
        if kind in _MISMATCHED:
            raise TypeError(
                f"NumPyro's {kind} {_MISMATCHED[kind]}, so data simulated from the model would "
                "not follow its likelihood. Return an object of your own, whose sample(key) draws "
                "just what its log_prob(data) scores."
            )
    if type(distribution).sample.__module__.startswith("numpyro."):
        for part in _parts(distribution):
            _refuse_mismatch(part)


def _parts(distribution: Any) -> list[Any]:
    """The distributions that it is made of."""
    values = vars(distribution).values()
    lists = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [part for parts in lists for part in parts if hasattr(part, "arg_constraints")]


class Foreign:
    """A NumPyro distribution that clips no argument and scores no impossible data in silence."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def feasible(self) -> Array:
        return _in_domain(self.inner)

    def sample(self, key: Array) -> Array:
        draw = self.inner.sample(key)
        return jnp.where(self.feasible(), draw, jnp.nan if draw.dtype.kind == "f" else -1)

    def log_prob(self, data: Any) -> Array:
        data = as_float(data)
        kind = jax.eval_shape(self.inner.sample, jax.random.key(0)).dtype
        value = jnp.sum(self.inner.log_prob(data.astype(kind)))
        value = jnp.where(_outside(self.inner, data).any(), -jnp.inf, value)
        return jnp.where(self.feasible(), value, jnp.nan)

    def residuals(self, data: Array) -> tuple[Array, Array]:
        """The mean less the data, in proportions for counts out of n, and which of them count."""
        n, counted = _totals(self.inner), _scored(self.inner)
        residuals = jnp.where(counted, self.inner.mean - jnp.where(counted, data, 0), 0)
        if n is not None:
            residuals, counted = residuals / jnp.where(n > 0, n, 1), counted & (n > 0)
        return jnp.where(self.feasible(), residuals, jnp.nan), counted

    def faults(self, data: Array) -> dict[str, Array]:
        """Where the data are impossible whatever the parameters, by cause."""
        faults = {"is missing or infinite": ~jnp.isfinite(data) & _scored(self.inner)}
        support = self.inner.support
        if support.is_discrete or not is_traced(support):
            name = type(self.inner).__name__
            faults[f"is outside the support of {name}"] = _outside(self.inner, data)
        return faults

    def n_trials(self) -> Array:
        """BIC's N: a count out of n is n trials, and a masked cell is none."""
        n, base = _totals(self.inner), _unwrapped(self.inner)
        each = 1 if n is None else n / math.prod(base.event_shape)
        return jnp.round(jnp.where(_scored(self.inner), as_float(each), 0).sum())


def _unwrapped(distribution: Any) -> Any:
    """What it reshapes or masks."""
    while type(distribution).__name__ in _WRAPPERS:
        distribution = distribution.base_dist
    return distribution


def _outside(distribution: Any, data: Array) -> Array:
    """Which entries of the data belong to an event that counts and is outside the support."""
    base = _unwrapped(distribution)
    inside = jnp.reshape(base.support(data), (*data.shape[: data.ndim - base.event_dim], -1))
    inside = inside.all(axis=-1).reshape(*inside.shape[:-1], *[1] * base.event_dim)
    return ~inside & _scored(distribution)


def _in_domain(distribution: Any) -> Array:
    """Whether its arguments, and those of the distributions that it is made of, are valid."""
    valid = jnp.bool_(True)
    for name, value in vars(distribution).items():
        constraint = distribution.arg_constraints.get(name)
        if constraint is not None and "Dependent" not in type(constraint).__name__:
            valid &= jnp.all(constraint(value))
    for part in _parts(distribution):
        valid &= _in_domain(part)
    if {"low", "high"} <= set(distribution.arg_constraints):
        # Each depends on the other, so NumPyro checks neither.
        low, high = distribution.low, distribution.high
        valid &= jnp.all(low <= high if distribution.support.is_discrete else low < high)
    return valid


def _totals(distribution: Any) -> Array | None:
    """If the data are counts out of n, however mixed or inflated, each entry's n."""
    if not distribution.support.is_discrete:
        return None
    if hasattr(distribution, "total_count") and "Negative" not in type(distribution).__name__:
        n = jnp.broadcast_to(as_float(distribution.total_count), distribution.batch_shape)
        return _by_entry(n, distribution)
    parts = getattr(distribution, "component_distributions", None)
    for part in parts or [getattr(distribution, "base_dist", None)]:
        if part is not None and (found := _totals(part)) is not None:
            return jnp.broadcast_to(found, distribution.shape())
    return None


def _scored(distribution: Any) -> Array:
    """The entries that no `.mask()` has left out. NumPyro has no public name for them."""
    mask = jnp.broadcast_to(getattr(distribution, "_mask", True), distribution.batch_shape)
    wraps = type(distribution).__name__ in _WRAPPERS
    inner = _scored(distribution.base_dist) if wraps else True
    return _by_entry(mask, distribution) & jnp.broadcast_to(inner, distribution.shape())


def _by_entry(by_event: Array, distribution: Any) -> Array:
    spread = by_event.reshape(distribution.batch_shape + (1,) * distribution.event_dim)
    return jnp.broadcast_to(spread, distribution.shape())
