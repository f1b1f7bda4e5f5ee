"""Sampling an unnormalised density over a model's parameters, and finding its integral.

`explore` is sequential Monte Carlo: it carries particles from the uniform distribution to the
target, and fits a proposal to them. Whatever is reported comes from fresh, independent chains that
use that proposal unchanged, so that adaptation biases nothing and errors are those of a plain mean.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbcm_jax.core.arrays import as_float, is_traced
from pbcm_jax.core.integration.proposal import Proposal, fit_proposal, stepped
from pbcm_jax.core.integration.target import Target, evaluate, first_points

_FORGOTTEN = 0.1  # A chain is long enough when its end correlates less than this with its start.
_MOST_STAGES = 300
_MOST_REDRAWS = 200
_FINAL_STAGES = 2  # Those at the target itself.
_ACCEPTANCE = 0.25  # Near the best rate for a random walk.
_LEAPS = 0.25  # The share of steps that ignore where the chain is.


class Particles(NamedTuple):
    normals: Array
    z: Array
    log_proposal: Array
    log_target: Array
    log_reference: Array


class SMCState(NamedTuple):
    """A sample of the target, and a tuned way to move within it."""

    particles: Particles
    proposal: Proposal
    step_size: Array
    steps: Array  # The length of the last chains.
    memory: Array  # The largest correlation of their ends with their starts.
    acceptance: Array
    inverse_temperature: Array  # From 0 at the reference distribution to 1 at the target.
    stage: Array
    final_stages: Array


def explore(key: Array, target: Target) -> SMCState:
    """A pool that follows the target, unless its `inverse_temperature` stays below 1."""

    def redraw(state: tuple[Any, ...]) -> tuple[Any, ...]:
        z, fresh_key = first_points(target, key, state[0])
        return _keep_feasible(state, z, *evaluate(target, z, fresh_key)[:2])

    z, first_key = first_points(target, key, np.int32(0))
    state = _keep_feasible(None, z, *evaluate(target, z, first_key)[:2])
    state = _repeat(lambda state: state[1], redraw, state)

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        _, pool, start, key = state
        offer, (key, target_key, accept_key) = _offer(key, pool, _LEAPS)
        values = evaluate(target, offer.z, target_key)
        return *_adapt(accept_key, pool, start, offer, *values[:2]), start, key

    def stage(state: tuple[Any, ...]) -> tuple[Any, ...]:
        pool, key = _temper(*state)
        _, pool, _, key = _repeat(
            lambda s: s[0], step, (np.True_, pool, pool.particles.normals, key)
        )
        return pool, key

    return _repeat(_unfinished, stage, _first_pool(key, *state[2:]))[0]


def caveat(pool: SMCState) -> str:
    """Why the pool may not follow its target, if it may not."""
    if pool.memory <= 2 * _FORGOTTEN:
        return ""
    return (
        "the chains mix slowly, so separate regions of the parameter space may be weighted "
        "wrongly; narrow the spaces, or order parameters that can swap"
    )


def run_chain(key: Array, target: Target, pool: SMCState) -> Array:
    """One point of the target: the end of a chain from a random member of the pool."""
    member = jax.random.randint(key, (), 0, len(pool.particles.z), "int32")

    def step(i: Array, particles: Particles) -> Particles:
        here = pool._replace(particles=particles)
        offer, (_, target_key, accept_key) = _offer(jax.random.fold_in(key, i + 2), here, _LEAPS)
        offer = offer._replace(log_target=target.log_density(offer.z[0], target_key)[0][None])
        return _choose(accept_key, particles, offer, _log_weight)[0]

    start = jax.tree.map(lambda leaf: leaf[member][None], pool.particles)
    return lax.fori_loop(0, pool.steps, step, start).z[0]


def weighted_points(
    key: Array, target: Target, pool: SMCState, steps: int
) -> tuple[Particles, Array]:
    """Annealed importance sampling from the proposal, with this many steps between.

    The weights are independent, and their expectation is the target's integral.
    """
    particles, (key, target_key, _) = _offer(key, pool, 1.0)
    particles = particles._replace(log_target=evaluate(target, particles.z, target_key)[0])
    total = _log_weight(particles)
    for i in range(1, steps + 1):
        offer, (key, target_key, accept_key) = _offer(
            key, pool._replace(particles=particles), _LEAPS
        )
        offer = offer._replace(log_target=evaluate(target, offer.z, target_key)[0])
        particles, total = _anneal(accept_key, particles, offer, total, i / (steps + 1))
    return particles, total / (steps + 1)


def _repeat(going: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    """`while_loop`, in Python where values are known: then the model is compiled only once."""
    while not is_traced(state):
        if not going(state):
            return state
        state = body(state)
    return lax.while_loop(going, body, state)


@jax.jit
def _keep_feasible(state: tuple[Any, ...] | None, *drawn: Array) -> tuple[Any, ...]:
    """The round, whether another is needed, and the points with their two densities."""
    if state is not None:
        drawn = _where(jnp.isfinite(state[3]), state[2:], drawn)
    rounds = jnp.int32(1) + (0 if state is None else state[0])
    return rounds, (jnp.isfinite(drawn[1]).mean() < 0.5) & (rounds < _MOST_REDRAWS), *drawn


@jax.jit
def _first_pool(
    key: Array, z: Array, log_target: Array, log_reference: Array
) -> tuple[SMCState, Array]:
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(fit_proposal, z))
    particles = Particles(z, z, log_reference, log_target, log_reference)
    zero, none = as_float(0), jnp.int32(0)
    pool = SMCState(particles, blank, as_float(1), none, as_float(1), zero, zero, none, none)
    return pool, jax.random.fold_in(key, _MOST_REDRAWS)


@jax.jit
def _unfinished(state: tuple[SMCState, Array]) -> Array:
    pool = state[0]
    alive = jnp.isfinite(pool.particles.log_target).sum() > pool.particles.z.shape[1]
    return alive & (pool.final_stages < _FINAL_STAGES) & (pool.stage < _MOST_STAGES)


@jax.jit
def _temper(pool: SMCState, key: Array) -> tuple[SMCState, Array]:
    """Temper as far as halves the effective sample, resample, and refit the proposal."""
    gain, room = (
        pool.particles.log_target - pool.particles.log_reference,
        1 - pool.inverse_temperature,
    )
    alive = jnp.isfinite(gain)

    def weights(rise: Array) -> Array:
        return jax.nn.softmax(jnp.where(alive, rise * gain, -jnp.inf))

    def narrow(i: Array, log_rise: Array) -> Array:
        trial = log_rise + 64 * as_float(0.5) ** (i + 1)
        return jnp.where((weights(jnp.exp(trial)) ** 2).sum() * alive.sum() < 2, trial, log_rise)

    rise = jnp.minimum(jnp.exp(lax.fori_loop(0, 12, narrow, as_float(-63))), room)
    key, resample_key = jax.random.split(key)
    marks = (jnp.arange(len(gain)) + jax.random.uniform(resample_key)) / len(gain)
    totals = jnp.cumsum(weights(rise))
    rows = jnp.searchsorted(totals / totals[-1], marks)
    rows = jnp.where(alive[rows], rows, jnp.argmax(alive))  # Rounding can pick a weight of 0.
    particles = jax.tree.map(lambda leaf: leaf[rows], pool.particles)
    proposal = fit_proposal(particles.z)
    normals = jax.vmap(proposal.normals)(particles.z)
    particles = particles._replace(
        normals=normals, log_proposal=jax.vmap(proposal.point)(normals)[1]
    )
    return pool._replace(
        particles=particles,
        proposal=proposal,
        steps=jnp.int32(0),
        inverse_temperature=jnp.where(rise == room, 1, pool.inverse_temperature + rise),
        stage=pool.stage + 1,
        final_stages=pool.final_stages + (rise == room),
    ), key


@jax.jit
def _offer(key: Array, pool: SMCState, leaps: float) -> tuple[Particles, list[Array]]:
    """A step of random length from each particle, and three more keys."""
    length_key, step_key, *keys = jax.random.split(key, 5)
    shares = jax.random.uniform(length_key, (len(pool.particles.z),))
    lengths = jnp.where(shares < leaps, 1, pool.step_size * 3 ** (shares - 1))
    normals = stepped(step_key, pool.particles.normals, lengths)
    z, log_proposal = jax.vmap(pool.proposal.point)(normals)
    unknown = jnp.full_like(log_proposal, jnp.nan)
    return Particles(normals, z, log_proposal, unknown, unknown), keys


def _log_weight(particles: Particles) -> Array:
    return particles.log_target - particles.log_proposal


def _where(chosen: Array, first: Any, second: Any) -> Any:
    return jax.tree.map(lambda a, b: jax.vmap(jnp.where)(chosen, a, b), first, second)


def _choose(
    key: Array, particles: Particles, offer: Particles, score: Callable[[Particles], Array]
) -> tuple[Particles, Array]:
    """The Metropolis rule, where `score` is a log density relative to the proposal."""
    accepted = score(offer) - score(particles) > -jax.random.exponential(key, (len(particles.z),))
    return _where(accepted, offer, particles), accepted


@jax.jit
def _anneal(
    key: Array, particles: Particles, offer: Particles, total: Array, power: Array
) -> tuple[Any, Array]:
    particles = _choose(key, particles, offer, lambda particles: power * _log_weight(particles))[0]
    return particles, total + _log_weight(particles)


@jax.jit
def _adapt(
    key: Array,
    pool: SMCState,
    start: Array,
    offer: Particles,
    log_target: Array,
    log_reference: Array,
) -> tuple[Array, SMCState]:
    """Take one step, tune its length, and say whether the chains must go on."""

    def score(particles: Particles) -> Array:
        gain = particles.log_target - particles.log_reference
        return particles.log_reference + pool.inverse_temperature * gain - particles.log_proposal

    offer = offer._replace(log_target=log_target, log_reference=log_reference)
    particles, accepted = _choose(key, pool.particles, offer, score)
    acceptance = as_float(accepted).mean()
    stuck = as_float(jnp.all(particles.normals == start, axis=1)).mean()
    before, after = (jax.nn.standardize(x, axis=0) for x in (start, particles.normals))
    memory = jnp.maximum((before * after).mean(axis=0).max(), 10 * stuck)
    step_size = jnp.minimum(pool.step_size * jnp.exp(2 * (acceptance - _ACCEPTANCE)), 1)
    last, size = pool.final_stages == _FINAL_STAGES, start.shape[1]
    going = jnp.where(
        last,
        (memory > _FORGOTTEN) & (pool.steps < 200 + 20 * size),
        (memory > 0.6) & (pool.steps < 20 + 2 * size),
    )
    return going, pool._replace(
        particles=particles,
        step_size=step_size,
        steps=pool.steps + 1,
        memory=memory,
        acceptance=acceptance,
    )
