"""Integrals over a model's parameters, run until their error is small."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from scipy.special import logsumexp

from pbcm_jax.analysis.estimate import Estimate
from pbcm_jax.core.integration import jeffreys, smc
from pbcm_jax.core.integration.information import Volume
from pbcm_jax.core.integration.smc import Particles, SMCState
from pbcm_jax.core.integration.target import Target, evaluate
from pbcm_jax.core.keys import Key, as_key, stream_number
from pbcm_jax.run.engine.progress import Progress

GOAL = 0.01  # The error that is aimed at, in nats.
_SIMULATED_GOAL = 0.03  # Simulated information costs a hundred times as much.
_MOST_STEPS = 512
_STEP_BUDGET = 4096
_FEW = 100  # With fewer effective draws than this, the error itself cannot be trusted.


def keys_for(key: Key, name: str, purpose: str) -> Iterator[Array]:
    """Endless keys. Each model and figure has its own, so that their errors are independent."""
    root = jax.random.fold_in(as_key(key), stream_number(f"{purpose} {name}"))
    return (jax.random.fold_in(root, i) for i in itertools.count())


def effective_draws(log_weights: np.ndarray) -> float:
    if not np.isfinite(log_weights).any():
        return 0.0
    return float(np.exp(2 * logsumexp(log_weights) - logsumexp(2 * log_weights)))


def log_mean(log_weights: np.ndarray) -> Estimate:
    """The log of the mean of independent weights."""
    count, effective = len(log_weights), effective_draws(log_weights)
    if not effective:
        return Estimate(-math.inf, math.inf, caveat=f"none of {count:,} draws had any weight")
    se = math.sqrt(max(count / effective - 1, 0) / max(count - 1, 1))
    caveat = (
        f"only about {effective:.0f} of {count:,} draws carry weight, so it may be too low by more "
        "than its error"
    )
    value = float(logsumexp(log_weights)) - math.log(count)
    return Estimate(value, se, caveat=caveat if effective < _FEW else "")


def until_precise(
    batch: Callable[[], Any], goal: float, least: int, most: int, progress: bool
) -> np.ndarray:
    """Log weights from between `least` and `most` batches."""
    weights = np.zeros(0)
    with Progress(progress, "Integrating", least, "batches") as shown:
        for done in range(1, most + 1):
            weights = np.append(weights, batch())
            needed = np.ceil(done * (log_mean(weights).se / goal) ** 2)
            shown.bar.total = int(np.clip(needed, max(least, done), most))
            shown.advance()
            if done == shown.bar.total:
                break
    return weights


def annealing_steps(
    keys: Iterator[Array], target: Target, pool: SMCState, efficiency: float
) -> int:
    """How long annealing must be for this share of its draws to be effective."""
    steps = min(int(pool.steps), _MOST_STEPS)
    while 2 * steps <= _MOST_STEPS:
        weights = np.asarray(smc.weighted_points(next(keys), target, pool, steps)[1], float)
        if effective_draws(weights) > efficiency * target.count:
            break
        steps *= 2
    return steps


def log_integral(
    keys: Iterator[Array], target: Target, pool: SMCState, volume: Volume | None, progress: bool
) -> Estimate:
    """Of a target that has `volume` as a factor, if that is given."""
    simulated = volume if volume and volume.simulations else None
    with Progress(progress, "Tuning the annealing"):
        steps = annealing_steps(keys, target, pool, 0.3 if simulated else 0.7)
    shifts = []

    def batch() -> np.ndarray:
        particles, found = smc.weighted_points(next(keys), target, pool, steps)
        weights = np.asarray(found, float)
        if simulated:
            finer = weights + _refinement(next(keys), target, simulated, particles)
            shifts.append(logsumexp(finer) - logsumexp(weights))
            return finer
        return weights

    most = _STEP_BUDGET // max(steps, 64)
    plan = (_SIMULATED_GOAL, 1, most // 8) if simulated else (GOAL, 4, most)
    mean = log_mean(until_precise(batch, *plan, progress))
    # If the shortfall of simulated information falls as the root of the effort, a third remains.
    se = math.hypot(mean.se, np.mean(shifts) / 3 if shifts else 0)
    return Estimate(mean.value, se, caveat=mean.caveat)


def _refinement(key: Array, target: Target, volume: Volume, particles: Particles) -> np.ndarray:
    """The change in each log weight when the information comes from many more simulations."""
    finer = jax.tree.map(
        lambda node: jeffreys.finer(volume) if node is volume else node,
        target,
        is_leaf=lambda node: node is volume,
    )
    with np.errstate(invalid="ignore"):
        gain = np.asarray(evaluate(finer, particles.z, key)[0], float) - np.asarray(
            particles.log_target
        )
    return np.where(np.isfinite(particles.log_target), gain, 0)


def log_volume(keys: Iterator[Array], volume: Volume, progress: bool) -> Estimate:
    """ln of the integral of the root of the information's determinant."""
    with Progress(progress, "Exploring the space"):
        survey = jeffreys.survey(volume)
    found = log_integral(keys, volume, survey.pool, volume, progress)
    # Against float64, extrapolating a share s of FLMP's volume was off by at most s² / 2.
    se = math.hypot(found.se, float(survey.unresolved) ** 2 / 2)
    return Estimate(found.value, se, caveat=joined(found.caveat, jeffreys.caveat(survey)))


def joined(*caveats: str) -> str:
    return "; ".join(filter(None, caveats))
