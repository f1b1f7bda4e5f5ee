"""Likelihoods over trials, as a user writes them, and SciPy on their jitted gradients."""

import functools

import diffusion_hddm
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from scipy.optimize import minimize

import pbcm_jax as pbcm


def learner(p, design):
    """Two arms, with one learning rate for good news and another for bad."""

    def respond(values, x):
        return pbcm.Categorical(jax.nn.softmax(p["beta"] * values))

    def update(values, x, choice, reward):
        error = reward - values[choice]
        return values.at[choice].add(jnp.where(error > 0, p["gain"], p["loss"]) * error)

    def feedback(key, x, choice):
        return jax.random.bernoulli(key, x[choice]).astype(float)

    return pbcm.Sequential(respond, update, jnp.full(2, 0.5), design["pays"], feedback=feedback)


def learner_nll(x, data):
    def trial(values, row):
        choice, reward = row
        error = reward - values[choice]
        learnt = values.at[choice].add(jnp.where(error > 0, x[0], x[1]) * error)
        return learnt, jax.nn.log_softmax(x[2] * values)[choice]

    rows = data["response"], data["feedback"]
    return -jax.lax.scan(trial, jnp.full(2, 0.5), rows)[1].sum()


class ExGaussian:
    def __init__(self, mu, sigma, tau, shape):
        self.mu, self.sigma, self.tau, self.shape = mu, sigma, tau, shape

    def sample(self, key):
        one, other = jax.random.split(key)
        normal = self.mu + self.sigma * jax.random.normal(one, self.shape)
        return normal + self.tau * jax.random.exponential(other, self.shape)

    def log_prob(self, times):
        z, ratio = (times - self.mu) / self.sigma, self.sigma / self.tau
        return jnp.sum(ratio**2 / 2 - z * ratio + log_ndtr(z - ratio) - jnp.log(self.tau))


def ex_gaussian(p, design):
    return ExGaussian(p["mu"], p["sigma"], p["tau"], design["trial"].shape)


def ex_gaussian_nll(x, times):
    return -ExGaussian(*x, times.shape).log_prob(times)


_REVERSING = np.tile(np.repeat([[0.75, 0.25], [0.25, 0.75]], 30, axis=0), (3, 1))
# The function, its NLL, the design, and each parameter's bounds and generating range.
CASES = {
    "learner": (
        learner,
        learner_nll,
        {"pays": _REVERSING},
        {"gain": (0, 1, 0.1, 0.9), "loss": (0, 1, 0.1, 0.9), "beta": (0, 20, 1, 10)},
    ),
    "ex-Gaussian": (
        ex_gaussian,
        ex_gaussian_nll,
        {"trial": np.arange(400)},
        {"mu": (0, 2, 0.3, 0.6), "sigma": (0.005, 1, 0.03, 0.1), "tau": (0.005, 2, 0.05, 0.3)},
    ),
}


def diffusion(p, design):
    return pbcm.Wiener(**p, mask=design["mask"])


for _name, _ranges in ("Wiener", diffusion_hddm.SIMPLE), ("full diffusion", diffusion_hddm.FULL):
    CASES[_name] = diffusion, None, {"mask": np.ones(400, bool)}, _ranges


def simulated(name, count):
    """The model, its design and `count` data sets."""
    fn, _, design, ranges = CASES[name]
    model = pbcm.Model(fn, {key: pbcm.Interval(*row[:2]) for key, row in ranges.items()})
    rng = np.random.default_rng(0)
    params = {key: rng.uniform(*row[2:], count) for key, row in ranges.items()}
    keys = jax.random.split(jax.random.key(0), count)
    data = jax.vmap(lambda key, p: pbcm.simulate(key, model, p, design))(keys, params)
    return model, design, jax.device_get(data)


@functools.cache
def _slope(name):
    return jax.jit(jax.value_and_grad(CASES[name][1]))


def scipy_fit(name, data, starts, seed):
    """The lowest NLL from L-BFGS-B, whose starts are drawn from the generating ranges."""
    ranges, data = np.array([*CASES[name][3].values()], float), jax.device_put(data)

    def objective(x):
        value, gradient = _slope(name)(x, data)
        return float(value), np.asarray(gradient)

    points = np.random.default_rng(seed).uniform(*ranges[:, 2:].T, (starts, len(ranges)))
    options = {"jac": True, "method": "L-BFGS-B", "bounds": ranges[:, :2]}
    return min(minimize(objective, x, **options).fun for x in points)
