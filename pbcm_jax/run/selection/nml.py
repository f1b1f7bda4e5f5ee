"""Normalised maximum likelihood: the sum over all data sets of the best fit's likelihood."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from scipy.special import logsumexp

from pbcm_jax.analysis.estimate import Estimate
from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.closure import Closure, run
from pbcm_jax.core.crossfit.priors import volume_of
from pbcm_jax.core.distributions.discrete import Binomial, Categorical, Multinomial
from pbcm_jax.core.integration import jeffreys, smc
from pbcm_jax.core.integration.posterior import log_marginals, simulate_at
from pbcm_jax.core.integration.smc import Particles
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.model import Model
from pbcm_jax.core.rows import in_blocks, rows_of, stacked
from pbcm_jax.outcome import Fit, Status
from pbcm_jax.run.engine.progress import Progress
from pbcm_jax.run.fit_many import fit_many
from pbcm_jax.run.selection.integrals import annealing_steps, joined, log_mean

MOST_ENUMERATED = 50_000
_GOAL = 0.02  # In nats. Each draw costs a fit.
_MOST_FAILED = 0.01  # The share of the sum that may come from fits that did not converge.


def nml(keys: Iterator[Array], model: Model, design: PyTree, **options: Any) -> Estimate:
    datasets = all_datasets(model, design)
    if datasets is None:
        return simulated_nml(keys, model, design, **options)
    fits = fit_many(model, design, datasets, **options)
    terms = _log_likelihoods(fits)
    return Estimate(float(logsumexp(terms)), 0.0, caveat=_failures(terms, fits.status))


def all_datasets(model: Model, design: PyTree) -> np.ndarray | None:
    """Every possible data set, or None if there are too many."""
    outline = inputs.outline(model, design)
    if outline.kind not in (Binomial, Multinomial, Categorical):
        return None
    # Compiled, since a model may check its arguments, and these parameters mean nothing.
    arguments = inputs.blank_params(model), design
    blank = run(Closure(model.distribution, *arguments), *arguments)
    trials = np.asarray(blank.n, float).ravel()
    if not np.all(np.isfinite(trials) & (trials >= 0) & (trials == trials.round())):
        raise ValueError(
            f"NML sums over data sets, so model {model.name!r} needs whole numbers of trials, "
            f"not n = {trials}. Correct the design."
        )
    options = 2 if outline.kind is Binomial else blank.p.shape[-1]
    if math.prod(math.comb(int(n) + options - 1, int(n)) for n in trials) > MOST_ENUMERATED:
        return None
    cells = [_splits(int(n), options) for n in trials]
    counts = np.array(list(itertools.product(*cells)))
    if outline.kind is not Multinomial:
        counts = counts[..., 0] if outline.kind is Binomial else counts.argmax(axis=-1)
    return counts.reshape(-1, *outline.data.shape)


def _splits(n: int, options: int) -> np.ndarray:
    """Every way to share n trials among the options: the gaps between bars set among n stars."""
    bars = np.array(list(itertools.combinations(range(n + options - 1), options - 1)), int)
    return np.diff(bars, axis=1, prepend=-1, append=n + options - 1) - 1


def simulated_nml(keys: Iterator[Array], model: Model, design: PyTree, **options: Any) -> Estimate:
    """Importance sampling over data sets, which are simulated from a prior much like Jeffreys'.

    Under that prior a data set's probability is nearly proportional to its maximised likelihood,
    so the weights stay even at any number of parameters.
    """
    volume = volume_of(model, design, padded=True)
    with Progress(options["progress"], "Exploring the space"):
        survey = jeffreys.survey(volume)
        steps = annealing_steps(keys, volume, survey.pool, 0.5)

    def draw() -> tuple[np.ndarray, Particles, PyTree]:
        particles, weights = jax.device_get(
            smc.weighted_points(next(keys), volume, survey.pool, steps)
        )
        # Points without weight may be infeasible, so another stands in for them.
        alive = np.isfinite(weights)
        particles = rows_of(particles, np.where(alive, np.arange(len(alive)), alive.argmax()))
        return weights, particles, simulate_at(volume, particles.z, next(keys))

    def marginals(*rows: PyTree) -> Array:
        return log_marginals(volume, survey.pool.proposal, *rows, next(keys))

    def sample(batches: int) -> tuple[np.ndarray, np.ndarray]:
        weights, particles, data = stacked([draw() for _ in range(batches)])
        fits = fit_many(model, design, data, **options)
        chances = in_blocks(marginals, volume.count, particles, data, fits.params)
        return weights + _log_likelihoods(fits) - chances, fits.status.code

    # Each call to `fit_many` pays for a pilot, so the first sample sets the size of the only other.
    weights, codes = sample(2)
    more = min(2 * (log_mean(weights).se / _GOAL) ** 2 - 2, 2 if volume.simulations else 10)
    if more > 0:
        weights, codes = stacked([(weights, codes), sample(math.ceil(more))])
    mean, failures = log_mean(weights), _failures(weights, Status(codes))
    caveat = joined(mean.caveat, failures, jeffreys.caveat(survey))
    return Estimate(mean.value, mean.se, caveat=caveat)


def _log_likelihoods(fits: Fit) -> np.ndarray:
    """A data set that the model cannot produce has no fit, and adds nothing."""
    return np.where(np.isfinite(fits.gof), -np.asarray(fits.gof, float), -np.inf)


def _failures(log_terms: np.ndarray, status: Status) -> str:
    failed = (status != Status.CONVERGED) & np.isfinite(log_terms)
    share = np.exp(log_terms[failed] - logsumexp(log_terms)).sum()
    if share <= _MOST_FAILED:
        return ""
    return f"it may be too low, since {share:.0%} of it rests on failed fits: {status[failed]}"
