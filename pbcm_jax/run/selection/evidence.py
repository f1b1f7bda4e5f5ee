"""The marginal likelihood of a data set."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from pbcm_jax.analysis.estimate import Estimate
from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.compiling import compiled
from pbcm_jax.core.crossfit.priors import Prior, PriorLike, sample_prior, volume_of
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.integration import smc
from pbcm_jax.core.integration.information import Volume
from pbcm_jax.core.integration.posterior import Posterior, log_likelihood
from pbcm_jax.core.integration.target import evaluate, first_points, is_feasible
from pbcm_jax.core.keys import Key
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.model.recorded import for_sampling
from pbcm_jax.core.rows import in_blocks, length, rows_of
from pbcm_jax.outcome import Status
from pbcm_jax.run.engine.devices import Devices, on_its_devices
from pbcm_jax.run.engine.progress import Progress
from pbcm_jax.run.engine.real_data import checked_data
from pbcm_jax.run.engine.schedule import check_chunk_size
from pbcm_jax.run.fit_many import fit_many
from pbcm_jax.run.routes import fitters_for
from pbcm_jax.run.selection.integrals import (
    GOAL,
    joined,
    keys_for,
    log_integral,
    log_mean,
    log_volume,
    until_precise,
)

_BLOCK = 2048


@on_its_devices
def log_evidence(
    key: Key,
    model: Model,
    design: PyTree,
    data: PyTree,
    *,
    prior: PriorLike = "uniform",
    solver: Solver | None = None,
    progress: bool = True,
    chunk_size: int | None = None,
    devices: Devices = None,
) -> Estimate:
    """The log marginal likelihood. The difference of two models' is their log Bayes factor.

    Args:
        key: A JAX key or an integer seed.
        prior: Any form that `sample_prior` takes, renormalised over the feasible set. Functions
            and stacked draws have no density, so their draws are simply averaged over. That
            fails, with a `.caveat`, where the data are far more precise than the prior.
        solver: For the best fit, which checks that the likelihood's peak was found.
        progress: Whether to show a bar.
        chunk_size: Changes nothing here, as the draws come in batches of a fixed size.
        devices: As for `informed`. The first of them does the work.
    """
    check_chunk_size(chunk_size)
    model = inputs.as_model(model)
    keys = keys_for(key, model.name, "evidence")
    prior = Prior(prior, model)
    inputs.require_likelihood(model, inputs.as_design(design, [model]))
    fitters = fitters_for([model], design, "nll", solver, jax.default_backend())
    design, data = fitters[0].design, rows_of(checked_data(fitters, data, "data", many=False), 0)
    if prior.is_jeffreys:
        volume = volume_of(model, design)
        total = log_volume(keys, volume, progress)
        part = _integrate(keys, model, design, data, volume, solver, progress)[0]
        return _ratio(part, total)
    _require_inside(next(keys), model, prior)
    if prior.function or prior.draws or not any(s.n_free for s in prior.spaces.values()):
        return _average(keys, model, design, data, prior, progress)
    if prior.fixed or prior.spaces != model.params:
        spaces = model.fix(**prior.fixed).params | prior.spaces
        model = Model(model.fn, spaces, name=model.name)
    part, posterior = _integrate(keys, model, design, data, None, solver, progress)

    def feasible() -> np.ndarray:
        _, _, (_, found) = evaluate(posterior, *first_points(posterior, next(keys), np.int32(0)))
        return np.where(found, 0, -np.inf)

    return _ratio(part, log_mean(until_precise(feasible, GOAL / 2, 8, 512, False)))


def _ratio(part: Estimate, total: Estimate) -> Estimate:
    caveat = joined(part.caveat, total.caveat)
    return Estimate(part.value - total.value, math.hypot(part.se, total.se), caveat=caveat)


def _integrate(
    keys: Iterator[Array],
    model: Model,
    design: PyTree,
    data: PyTree,
    volume: Volume | None,
    solver: Solver | None,
    progress: bool,
) -> tuple[Estimate, Posterior]:
    best = fit_many(model, design, rows_of(data, None), solver=solver, progress=progress)
    recorded = for_sampling(model, design)
    plain, anchored = (
        Posterior(recorded, design, data, volume, rows_of(best.params, 0), share)
        for share in (0, 0.5)
    )
    if best.status[0] == Status.IMPOSSIBLE:
        return Estimate(-math.inf, 0.0), plain
    for posterior in (plain, anchored):
        with Progress(progress, "Exploring the posterior"):
            pool = smc.explore(next(keys), posterior)
        _, _, (reached, _) = evaluate(posterior, pool.particles.z, next(keys))
        # A posterior's typical draw lies about k/2 nats below its peak.
        if (
            pool.inverse_temperature == 1
            and np.max(reached) > -best.gof[0] - model.n_params / 2 - 2
        ):
            break
    if pool.inverse_temperature < 1:
        raise ValueError(
            f"Model {model.name!r} has no evidence that can be computed: under almost all of the "
            "prior it is infeasible, or the data are impossible. Narrow the prior."
        )
    found = log_integral(keys, posterior, pool, volume, progress)
    caveat = joined(found.caveat, smc.caveat(pool))
    return Estimate(found.value, found.se, caveat=caveat), plain


def _require_inside(key: Array, model: Model, prior: Prior) -> None:
    """As in a run, a prior may not reach outside the model's spaces."""
    if prior.function or prior.draws or prior.spaces != model.params:
        drawn = jax.device_get(_proposals(prior, key))
        for row in range(_BLOCK if drawn else 0):
            params = rows_of(drawn, row)
            if all(np.isfinite(value).all() for value in params.values()):
                model.checked(params, "A draw from the prior")


@compiled
def _proposals(prior: Prior, key: Array) -> Params:
    return jax.vmap(prior.propose)(jax.random.split(key, _BLOCK))


def _average(
    keys: Iterator[Array], model: Model, design: PyTree, data: PyTree, prior: Prior, progress: bool
) -> Estimate:
    """The mean likelihood over the prior's feasible draws."""
    recorded = for_sampling(model, design)

    def scored(params: Params) -> tuple[Array, Array]:
        return _log_likelihoods(recorded, design, data, params, next(keys))

    def feasible_part(values: Any, feasible: Any) -> np.ndarray:
        return np.asarray(values, float)[np.asarray(feasible)]

    point = sample_prior(next(keys), model, design, prior)  # Refuses an infeasible prior.
    if prior.function or any(space.n_free for space in prior.spaces.values()):
        batch = lambda: feasible_part(*scored(_proposals(prior, next(keys))))  # noqa: E731
        return log_mean(until_precise(batch, GOAL, 8, 1024, progress))
    if not prior.draws:
        return Estimate(float(scored(rows_of(point, None))[0][0]), 0.0)
    count = length(prior.draws)
    rows = {name: np.broadcast_to(value, (count, *value.shape)) for name, value in point.items()}
    return log_mean(feasible_part(*in_blocks(scored, _BLOCK, rows | prior.draws)))


@compiled
def _log_likelihoods(
    model: Model, design: PyTree, data: PyTree, params: Params, key: Array
) -> tuple[Array, Array]:
    def one(params: Params) -> tuple[Array, Array]:
        feasible = is_feasible(key, model.distribution(params, design))
        return log_likelihood(model, design, data, params), feasible

    return jax.vmap(one)(params)
