"""Speed-accuracy curves: how d' grows with processing time."""

import jax.numpy as jnp
from jax import Array

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.distributions.base import Normal
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.model.spaces import Interval, Space

_ASYMPTOTE, _RISE, _INTERCEPT = Interval(0, 10), Interval(1, 5000), Interval(0, 1000)


def sat_exponential(
    *,
    A: Space = _ASYMPTOTE,
    R: Space = _RISE,
    I: Space = _INTERCEPT,  # noqa: E741
    sd: Space | None = None,
) -> Model:
    """d' = A (1 - exp(-(t - I) / R)) after time I, and 0 before (Wagenmakers et al., 2004, Eq. 8).

    The design has "t_ms", each cell's time in milliseconds, and "sd", the standard deviation of
    the normal noise in d'. If `sd` is given a space, it is a parameter instead.
    """
    return Model(_exponential, {"A": A, "R": R, "I": I} | _noise(sd), name="exponential")


def sat_diffusion(
    *,
    A: Space = _ASYMPTOTE,
    V: Space = _RISE,
    I: Space = _INTERCEPT,  # noqa: E741
    sd: Space | None = None,
) -> Model:
    """d' = A / sqrt(1 + V / (t - I)) after time I, and 0 before (Ratcliff, 1978).

    Eq. 9 of Wagenmakers et al. (2004) squares V / (t - I), but their results come from this form.
    The design and `sd` are those of `sat_exponential`.
    """
    return Model(_diffusion, {"A": A, "V": V, "I": I} | _noise(sd), name="diffusion")


def _noise(sd: Space | None) -> dict[str, Space]:
    return {} if sd is None else {"sd": sd}


def _observed(curve: Array, params: Params, design: PyTree) -> Normal:
    return Normal(curve, params["sd"] if "sd" in params else design["sd"])


def _exponential(params: Params, design: PyTree) -> Normal:
    elapsed = design["t_ms"] - params["I"]
    rise = -jnp.expm1(-jnp.where(elapsed <= 0, 0, elapsed) / params["R"])
    return _observed(params["A"] * rise, params, design)


def _diffusion(params: Params, design: PyTree) -> Normal:
    elapsed = design["t_ms"] - params["I"]
    early = elapsed <= 0
    # The root's infinite slope at 0 would make the gradient of every early cell NaN.
    elapsed = jnp.where(early, 1, elapsed)
    rise = jnp.where(early, 0, jnp.sqrt(elapsed / (elapsed + params["V"])))
    return _observed(params["A"] * rise, params, design)
