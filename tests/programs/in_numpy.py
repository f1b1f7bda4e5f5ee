"""The README's comparison, in JAX and in NumPy."""

import jax.numpy as jnp
import numpy as np
from scipy.special import gammaln, xlogy

import pbcm_jax as pbcm

SPACE = {"a": pbcm.Interval(0, 1), "b": pbcm.Interval(0, 5)}
DESIGN, DATA = {"t": [1, 3, 6, 9, 12, 18], "n": 100}, [94, 77, 40, 26, 24, 16]
QUIET = {"progress": False}


def power(p, t, xp=np):
    return p["a"] * t ** -p["b"]


def exponential(p, t, xp=np):
    return p["a"] * xp.exp(-p["b"] * (t - 1))


def log_binomial(y, n, p):
    ways = gammaln(n + 1) - gammaln(y + 1) - gammaln(n - y + 1)
    return np.where((p >= 0) & (p <= 1), ways + xlogy(y, p) + xlogy(n - y, 1 - p), np.nan)


def in_jax(curve, space=SPACE):
    def fn(p, design):
        return pbcm.Binomial(design["n"], curve(p, design["t"], jnp))

    return pbcm.Model(fn, space, name=curve.__name__)


def in_numpy(curve, space=SPACE, *, before_scoring=None, before_simulating=None, fit=None):
    def simulate(rng, params, design):
        if before_simulating:
            before_simulating(params)
        p = curve(params, design["t"])
        return None if np.any(p > 1) else rng.binomial(design["n"], p)

    def log_prob(params, design, data):
        if before_scoring:
            before_scoring(data)
        return log_binomial(data, design["n"], curve(params, design["t"]))

    how = {"fit": fit} if fit else {"log_prob": log_prob}
    return pbcm.ExternalModel(simulate, space, name=curve.__name__, **how)
