"""The nested normal models of Wagenmakers et al. (2004, Example 2)."""

import jax.numpy as jnp
import numpy as np

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.distributions.base import Normal
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.model.spaces import Interval, Space


def unit_normal(*, mu: Space = Interval(-np.inf, np.inf)) -> Model:
    """Independent observations from N(mu, 1) (Wagenmakers et al., 2004, Example 2).

    The design is `{"trial": np.arange(n)}`, of which only the length matters.
    """
    return Model(_normal, {"mu": mu, "sigma": Interval(1, 1)}, name="N(mu, 1)", start=_moments)


def normal(*, mu: Space = Interval(-np.inf, np.inf), sigma: Space = Interval(0, np.inf)) -> Model:
    """Independent observations from N(mu, sigma) (Wagenmakers et al., 2004, Example 2).

    `sigma` is the standard deviation. The design is that of `unit_normal`.
    """
    return Model(_normal, {"mu": mu, "sigma": sigma}, name="N(mu, sigma)", start=_moments)


def _normal(params: Params, design: PyTree) -> Normal:
    if not jnp.ndim(design["trial"]):
        raise ValueError(
            "design['trial'] is one number. Give one entry per observation, as in np.arange(100)."
        )
    return Normal(jnp.full(jnp.shape(design["trial"]), params["mu"]), params["sigma"])


def _moments(design: PyTree, data: PyTree) -> Params:
    return {"mu": jnp.mean(data), "sigma": jnp.std(data)}
