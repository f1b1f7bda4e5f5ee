"""Checks that an external model's functions mean what they are taken to mean."""

import itertools
from typing import Any

import jax
import numpy as np

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.closure import digest
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.external import Code
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.run.external.jobs import Failure, Jobs

_POINTS, _AT_ONCE = 32, 8
# Pairs of points that pass a likelihood, and that refuse it. Coin flips would reach the second
# count first once in 200,000 times, and a true likelihood less often.
_RIGHT, _WRONG, _MOST_PAIRS = 8, 36, 256
_DOUBLE, _DOUBLED = (1.4, 2.8), 8  # What counts as twice a likelihood, and how often it must be.
_SIMULATED = 32  # Data sets, for an estimate of that likelihood.
_LEAST_NATS = 1.5  # Below which that estimate is unsure.


def require_noise_from_rng(model: Model, jobs: Jobs) -> None:
    """Raise if `simulate` gives the same data whatever the generator."""
    jobs, distinct, drew = jobs.under(jobs.design), set(), False  # Its errors are not the run's.
    for seed in range(_POINTS):
        (found,) = jobs.map(_twice, np.arange(1), [(inputs.example_params(model, seed), seed)])
        if found is None or isinstance(found, Failure):
            continue
        if found[0] != found[1]:
            return
        distinct.add(found[0])
        drew |= found[2]
    # Honest data can be all but certain, as at a floor, but then they take few values.
    if distinct and (not drew or len(distinct) > _POINTS // 2):
        raise ValueError(
            f"Model {model.name!r} simulates the same data whatever rng it is given, so its "
            "replicates would share their noise. Take any seed of its own out of simulate, as in "
            "default_rng(1), and draw from rng. Give another program rng.integers(2**31) as a seed."
        )


class _Watched(np.random.Generator):
    """Its state would not show a use, since a certain outcome takes no random number."""

    used = False

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith("_") and name != "used":
            self.used = True
        return super().__getattribute__(name)


def _twice(code: Code, design: PyTree, params: Params, seed: int) -> tuple[str, str, bool] | None:
    """Hashes of two data sets, and whether the first drew on its generator."""
    rng, other = _Watched(np.random.PCG64([seed, 0])), np.random.default_rng([seed, 1])
    one, two = (code.sample(each, params, design) for each in (rng, other))
    return None if one is None and two is None else (digest(one), digest(two), rng.used)


def require_log_likelihood(model: Model, jobs: Jobs) -> None:
    """Raise if `log_prob` is lower at the parameters that made the data than at others."""
    jobs, signs = jobs.under(jobs.design), []
    for first in range(0, _MOST_PAIRS * bool(model.n_params), _AT_ONCE):
        seeds = range(first, first + _AT_ONCE)
        tasks = [([inputs.example_params(model, 2 * s + i) for i in (0, 1)], s) for s in seeds]
        gains = [g for g in jobs.map(_gain, np.array(seeds), tasks) if not isinstance(g, Failure)]
        signs += np.sign(gains).tolist()
        if not gains or signs.count(1) >= _RIGHT:
            return
        if signs.count(-1) >= _WRONG:
            raise ValueError(
                f"The log_prob of model {model.name!r} is lower at the parameters that simulated "
                "the data than at others, as a negative log-likelihood or a deviance is. It must "
                "give the log-likelihood itself, where higher is better."
            )


def _gain(code: Code, design: PyTree, points: list[Params], seed: int) -> float:
    """By how much two data sets favour their own parameters over each other's, or NaN."""
    rng = np.random.default_rng(seed)
    datasets = [code.sample(rng, params, design) for params in points]
    if any(data is None for data in datasets):
        return np.nan
    pairs = itertools.product(points, datasets)
    own, swapped, other, others_own = (code.score(p, design, data) for p, data in pairs)
    return (own - other) + (others_own - swapped)


def require_nats(model: Model, jobs: Jobs) -> None:
    """Raise if the GOF that `fit` gives is about twice what its estimates allow."""
    jobs, doubled = jobs.under(jobs.design), []
    for seed in range(_POINTS):
        task = inputs.example_params(model, seed), seed
        (found,) = jobs.map(_gof_and_surprise, np.arange(1), [task])
        if isinstance(found, Failure):
            return
        if found[1] > _LEAST_NATS:
            doubled.append(_DOUBLE[0] < found[0] / found[1] < _DOUBLE[1])
        if doubled.count(False) > 1:
            return
        if doubled.count(True) >= _DOUBLED:
            raise ValueError(
                f"The fit of model {model.name!r} gives a GOF of about twice the negative "
                "log-likelihood. If it is a deviance, halve it. If it leaves out constants, such "
                "as binomial coefficients, add them."
            )


def _gof_and_surprise(code: Code, design: PyTree, params: Params, seed: int) -> tuple[float, float]:
    """A fit's GOF, and minus the log density of independent normals that match its simulations.

    No distribution has more entropy than those, so on average the GOF is the lower.
    """
    rng = np.random.default_rng(seed)
    if (data := code.sample(rng, params, design)) is None:
        return np.nan, np.nan
    estimates, gof = code.solve(design, data)
    estimates = {k: np.resize(estimates.get(k, value), value.shape) for k, value in params.items()}
    datasets = [data, *(code.sample(rng, estimates, design) for _ in range(_SIMULATED))]
    values = np.array(
        [np.concatenate(jax.tree.leaves(each), None, dtype=float) for each in datasets]
    )
    whole = np.all(values == values.round(), axis=0)
    variance = values[1:].var(axis=0) + whole / 12
    nats = (
        np.log(2 * np.pi * variance) + (values[0] - values[1:].mean(axis=0)) ** 2 / variance
    ) / 2
    return float(gof), np.where(whole, nats.clip(0), nats).sum()
