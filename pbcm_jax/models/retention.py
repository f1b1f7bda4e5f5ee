"""Retention functions: the probability of remembering after a delay.

The design has "t", each cell's delay, and "n", its trials. The data count items remembered.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.distributions.discrete import Binomial
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.model.spaces import Interval, Ordered, Simplex, Space

_UNIT, _RATE, _EXPONENT = Interval(0, 1), Interval(0, 100), Interval(0, 5)


def exponential(*, a: Space = _UNIT, b: Space = _RATE) -> Model:
    """p = a exp(-bt), for a design with "t" and "n" (Navarro, Pitt and Myung, 2004)."""
    return Model(_exponential, {"a": a, "b": b}, name="exponential", check=_check_delays)


def power(*, a: Space = _UNIT, b: Space = _EXPONENT) -> Model:
    """p = a t^-b, for a design with "t" above 0 and "n" (Myung, 2003). `a` is p at t = 1."""
    return Model(_power, {"a": a, "b": b}, name="power", check=_check_delays)


def hyperbolic(*, a: Space = Interval(0, 100), b: Space = _EXPONENT) -> Model:
    """p = a / (a + t^b), for a design with "t" and "n" (Navarro, Pitt and Myung, 2004).

    p is 1 at t = 0, and one half where t^b = a.
    """
    return Model(_hyperbolic, {"a": a, "b": b}, name="hyperbolic", check=_check_delays)


def power_exponent(*, a: Space = _UNIT, b: Space = _RATE, c: Space = _UNIT) -> Model:
    """p = a exp(-b t^c), for a design with "t" and "n" (Wickelgren, 1972)."""
    return Model(
        _power_exponent, {"a": a, "b": b, "c": c}, name="power-exponent", check=_check_delays
    )


def sum_of_exponentials(*, b: Space = Ordered(0, 100, 2)) -> Model:
    """p = a[0] exp(-b[0] t) + a[1] exp(-b[1] t) + a[2] (Rubin, Hinton and Wenzel, 1999).

    The design has "t" and "n". `a` lies on a simplex, and a[3] is the share that is never stored.
    The rates are ordered, slower first, since swapping the two stores would change nothing.
    """
    spaces = {"a": Simplex(4), "b": b}
    model = Model(_sum_of_exponentials, spaces, name="sum of exponentials", check=_check_delays)
    if b.shape != (2,):
        raise ValueError(f"b must hold two rates, but is {b}. Write Ordered(lower, upper, 2).")
    return model


def _check_delays(model: Model, design: PyTree) -> None:
    if not np.all(design["t"] >= 0):
        raise ValueError("design['t'] has a negative or missing delay. Give one for every cell.")
    if model.fn is _power and np.any(design["t"] == 0):
        raise ValueError(
            f"design['t'] holds 0, where model {model.name!r} is infinite. Shift the delays, as "
            "in t + 1."
        )


def _exponential(params: Params, design: PyTree) -> Binomial:
    return Binomial(design["n"], params["a"] * jnp.exp(-params["b"] * design["t"]))


def _power(params: Params, design: PyTree) -> Binomial:
    # Without the NaN, b = 0 alone would be feasible at t = 0, and would pass for the best fit.
    t = jnp.where(design["t"] > 0, design["t"], jnp.nan)
    return Binomial(design["n"], params["a"] * jnp.exp(-params["b"] * jnp.log(t)))


def _hyperbolic(params: Params, design: PyTree) -> Binomial:
    return Binomial(design["n"], params["a"] / (params["a"] + _raised(design["t"], params["b"])))


def _power_exponent(params: Params, design: PyTree) -> Binomial:
    decay = params["b"] * _raised(design["t"], params["c"])
    return Binomial(design["n"], params["a"] * jnp.exp(-decay))


def _sum_of_exponentials(params: Params, design: PyTree) -> Binomial:
    a, b, t = params["a"], params["b"], design["t"]
    kept = a[0] * jnp.exp(-b[0] * t) + a[1] * jnp.exp(-b[1] * t) + a[2]
    # The divisor is 1, but rounds as the sum does, so that p cannot pass 1 at t = 0.
    return Binomial(design["n"], kept / (a[0] + a[1] + a[2] + a[3]))


def _raised(t: Array, exponent: Array) -> Array:
    """t ** exponent, but with 0 ** 0 = 0, so that it is continuous in the exponent."""
    return jnp.where(t == 0, 0, jnp.exp(exponent * jnp.log(jnp.where(t == 0, 1, t))))
