"""Simulated data whose averages can be differentiated, whether the noise is continuous or not."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, as_float
from pbcm_jax.core.closure import Closure
from pbcm_jax.core.distributions.base import Normal
from pbcm_jax.core.distributions.discrete import Binomial, Multinomial
from pbcm_jax.core.distributions.sequential import Sequential
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.tangents import gated, with_slope_of, without_gradient
from pbcm_jax.core.tree import Static

_UNSCORED = (
    "Recovery has no gradient for a Sequential with feedback, since the feedback is simulated but "
    "not scored. Try a list of designs with pbcm.compare_designs instead."
)


class Draw(NamedTuple):
    data: PyTree  # With the gradient of whatever noise is continuous.
    log_prob: Array  # Whose gradient is the score of the rest.
    feasible: Array


def trials_of(distribution: Any) -> Array | None:
    return distribution.n if type(distribution) in (Binomial, Multinomial) else None


def with_whole_trials(model: Model) -> Model:
    """The model with its numbers of trials rounded, though they keep their gradients."""

    def rounded(params: Params, design: PyTree) -> Any:
        distribution = model.distribution(params, design)
        if (n := trials_of(distribution)) is None:
            return distribution
        # A cell that was rounded to no trials could not show what more of them would gain.
        whole = jnp.where(n > 0, jnp.maximum(jnp.round(n), 1), n)
        return type(distribution)(with_slope_of(whole, n), distribution.p)

    return model.with_code(Static(rounded))


def draw(key: Array, model: Model, params: Params, design: PyTree) -> Draw:
    """One data set. If the parameters are infeasible, it has no gradient."""

    def sample(key: Array, params: Params, design: PyTree) -> tuple[PyTree, Array]:
        distribution = model.distribution(params, design)
        data = distribution.sample(key)
        return data, jnp.isfinite(jnp.sum(distribution.log_prob(data)))

    def moving(key: Array, params: Params, design: PyTree, data: PyTree) -> tuple[PyTree, Array]:
        distribution = model.distribution(params, design)
        if isinstance(distribution, Normal) or getattr(distribution, "has_rsample", False):
            return distribution.sample(key), as_float(0)
        if trials_of(distribution) is not None:
            data = with_slope_of(data, _growth(distribution))
        log_prob = as_float(jnp.sum(distribution.log_prob(data)))
        if isinstance(distribution, Sequential) and data["feedback"] is not None:
            return data, without_gradient((log_prob, distribution.inputs), _UNSCORED)[0]
        return data, log_prob

    sampler, *still = lax.stop_gradient((Closure(sample, key, params, design), params, design))
    data, feasible = sampler(key, *still)
    mover, *live = gated(feasible, (Closure(moving, key, params, design, data), params, design))
    data, log_prob = gated(feasible, mover(key, *live, data))
    return Draw(data, jnp.where(feasible, log_prob, 0), feasible)


def _growth(distribution: Binomial | Multinomial) -> Array:
    """How counts follow a real n: the likeliest outcome takes it up, and the others stay whole.

    The score then gives the trend over whole n. It misses only the data sets that have none of
    the likeliest outcome, whose probability vanishes exponentially with n.
    """
    n, p = distribution.n, lax.stop_gradient(distribution.prediction)
    if isinstance(distribution, Binomial):
        return jnp.where(p > 0.5, n, 0)
    return n[..., None] * jax.nn.one_hot(p.argmax(axis=-1), p.shape[-1])


def draw_all(keys: Array, models: list[Model], params: list[Params], design: PyTree) -> Draw:
    """m data sets from each of K models, as K m rows, for (K, m) keys and m rows of parameters."""
    draws = [
        jax.vmap(lambda key, row, model=model: draw(key, model, row, design))(keys[g], params[g])
        for g, model in enumerate(models)
    ]
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *draws)
