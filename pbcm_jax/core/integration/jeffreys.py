"""Jeffreys' prior: a pool that follows it, and the checks that it exists and was reached."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import epsilon, float_dtype, is_traced
from pbcm_jax.core.closure import digest
from pbcm_jax.core.compiling import compiled
from pbcm_jax.core.integration import smc
from pbcm_jax.core.integration.information import DEEPEST, Volume, roots_at
from pbcm_jax.core.integration.smc import SMCState
from pbcm_jax.core.integration.target import evaluate, first_points
from pbcm_jax.core.keys import as_key
from pbcm_jax.core.model.model import Params

_MOST_SHORTFALL = 0.1  # In nats: how much volume more simulations may uncover.


class Survey(NamedTuple):
    """What is known of a model's volume. It depends on the model and the design alone."""

    pool: SMCState
    usable: Array
    feasible_share: Array  # Of the reference distribution.
    unresolved: Array  # The share of the volume that lies within rounding of a bound.


@dataclass(frozen=True)
class _Request:
    identity: Any
    volume: Volume = field(compare=False)


def survey(volume: Volume) -> Survey:
    """Explore the volume. Faults are errors or, under `jit`, make the survey unusable."""
    if is_traced((volume, jnp.zeros(()))):
        return _survey(volume)
    identity = jax.tree.structure(volume), digest(volume), float_dtype()
    return _remembered(_Request(identity, volume))


@functools.lru_cache(maxsize=16)
def _remembered(request: _Request) -> Survey:
    return _survey(request.volume)


def _survey(volume: Volume) -> Survey:
    key, name = as_key(0), volume.model.name
    subject = "NML" if volume.padded else "Jeffreys' prior or FIA"
    usable: Any = True

    def require(condition: Array, fault: Any) -> None:
        nonlocal usable
        usable &= condition
        if not is_traced(condition) and not condition:
            raise ValueError(f"Model {name!r} has no {subject}: {fault()}")

    z, probe_key = first_points(volume, key, np.int32(0))
    probes = _probes(z, key)
    share, smooth, regular = _judge([evaluate(volume, points, probe_key) for points in probes])
    require(smooth, lambda: _NOT_SMOOTH)
    require(regular, lambda: _singular(volume, probes[0], probe_key))
    pool = smc.explore(key, volume)
    require(pool.inverse_temperature == 1, lambda: _NOT_REACHED)
    unresolved, diverging = _tails(volume, pool.particles.z)
    require(~diverging.any(), lambda: _infinite(volume, np.asarray(diverging)))
    if volume.simulations and not volume.padded:
        gain = evaluate(finer(volume), pool.particles.z, key)[0] - pool.particles.log_target
        require(jnp.log(jnp.exp(gain).mean()) < _MOST_SHORTFALL, lambda: _RARE_EVENTS)
    return Survey(pool, usable, share, unresolved)


def finer(volume: Volume) -> Volume:
    """The same volume from many more simulations, which shows what the usual number misses."""
    return Volume(volume.model, volume.design, effort=16)


_NOT_SMOOTH = (
    "its derivatives are NaN or infinite at feasible parameters. Look for 0 ** b, sqrt(0) or "
    "log(0), also in the unused branch of a jnp.where, and guard the argument."
)
_NOT_REACHED = (
    "almost no parameters are both feasible and informative. Check the model function and the "
    "design, or narrow the spaces."
)
_RARE_EVENTS = (
    "its information rests on events too rare to simulate. Return a built-in distribution, whose "
    "information is exact, or narrow the spaces to keep probabilities away from 0 and 1."
)


@jax.jit
def _probes(z: Array, key: Array) -> list[Array]:
    """Uniform points and points far nearer the bounds, and three slightly shifted copies."""
    z = z.at[len(z) // 2 :].multiply(3)
    return [z, *(z[None] + 3e-4 * jax.random.normal(key, (3, *z.shape)))]


@jax.jit
def _judge(probed: list[Any]) -> tuple[Array, Array, Array]:
    """The feasible share, and whether the information is finite, and regular somewhere.

    The determinant of a singular matrix is rounding error, which a slight shift changes utterly.
    """
    values, health = jnp.stack([value for value, _, _ in probed]), probed[0][2]
    uniform = jax.tree.map(lambda leaf: leaf[: len(leaf) // 2], health)
    smooth = (uniform.feasible & ~uniform.finite).sum() <= 0.01 * uniform.feasible.sum()
    sound = (jnp.ptp(values, axis=0) < 0.02) & (health.independence > epsilon() ** (2 / 3))
    return uniform.feasible.mean(), smooth, sound.sum() >= jnp.minimum(health.feasible.sum() / 4, 3)


def _singular(volume: Volume, z: Array, key: Array) -> str:
    """Name the parameters that take part in a direction that changes no prediction."""
    transform = volume.transform
    _, roots, feasible = jax.device_get(roots_at(volume, z[:256], key))
    roots = roots[feasible & np.isfinite(roots).all(axis=(1, 2))].astype(float)
    names = list(dict.fromkeys(transform.owners))
    if len(roots):
        lengths = np.linalg.norm(roots, axis=2, keepdims=True)
        seen = lengths > 100 * epsilon() * lengths.max(axis=1, keepdims=True)
        padding = np.zeros((len(roots), transform.size, transform.size))
        rows = np.concatenate([roots / np.where(seen, lengths, np.inf), padding], axis=2)
        directions, sizes, _ = np.linalg.svd(rows, full_matrices=False)
        null = sizes <= np.maximum(epsilon() ** (2 / 3), sizes[:, -1:])
        fewest = null.sum(axis=1) <= np.quantile(null.sum(axis=1), 0.1)
        parts = np.median((directions**2 * null[:, None]).sum(axis=2)[fewest], axis=0)
        names = list(dict.fromkeys(np.array(transform.owners)[parts > 1e-4].tolist()))
    return (
        f"its Fisher information is singular everywhere, since {_listed(names)} can change "
        "without changing any prediction. Fix a redundant parameter with model.fix, or add cells "
        f"that identify it{_or_float64()}. NML needs no identified parameters."
    )


@compiled
def _tails(volume: Volume, z: Array) -> tuple[Array, Array]:
    """The unresolved share, and for each end of each logit whether the volume fails to thin out."""
    transform = volume.transform
    logits = jax.vmap(transform.logits)(z)[0]
    depths = jax.vmap(transform.depths)(logits)
    far = (depths > 0.6 * DEEPEST) & (depths == depths.max(axis=1, keepdims=True))
    ends = jnp.stack([far & (logits < 0), far & (logits > 0)]).mean(axis=1)
    return (depths > 1).any(axis=1).mean(), (ends.sum() > 0.05) & (ends > ends.max() / 4)


def _infinite(volume: Volume, diverging: np.ndarray) -> str:
    ends = dict.fromkeys(
        f"the {('lower', 'upper')[end]} bound of {volume.transform.owners[i]!r}"
        for end, i in np.argwhere(diverging)
    )
    return (
        f"its volume grows without limit towards {' and '.join(ends)}, as it does for a mean on "
        f"an infinite range or an sd that reaches 0. Narrow that range{_or_float64()}."
    )


def _listed(names: list[str]) -> str:
    return " and ".join(map(repr, names))


def _or_float64() -> str:
    return "" if float_dtype() == np.float64 else ", or use float64 if rounding is to blame"


def draw(key: Array, volume: Volume, found: Survey) -> Params:
    """One draw from Jeffreys' prior, or NaN if the survey is unusable."""
    # The chain sees the model only through its yes-or-no choices, so its gradient would be zero.
    z, _ = _without_gradient((smc.run_chain(key, volume, found.pool), found.pool))
    transform = volume.transform
    params = transform.params(transform.within(transform.logits(z)[0]))
    return jax.tree.map(lambda value: jnp.where(found.usable, value, jnp.nan), params)


@jax.custom_jvp
def _without_gradient(values: Any) -> Any:
    return values


@_without_gradient.defjvp
def _refuse_gradient(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "A draw from Jeffreys' prior has no gradient, although the prior changes with the design. "
        "Draw outside the differentiated function, and pass the stacked draws as the prior."
    )


def caveat(found: Survey) -> str:
    """Why the draws may not follow the prior, if they may not."""
    if found.unresolved <= 0.5:
        return smc.caveat(found.pool)
    return (
        f"{float(found.unresolved):.0%} of the volume lies within rounding of a bound; narrow the "
        f"spaces{_or_float64()}"
    )


def diagnostics(found: Survey) -> dict[str, Any]:
    """How well the draws follow the prior, in values that JSON can hold."""
    return {
        "pool": len(found.pool.particles.z),
        "steps": int(found.pool.steps),
        "acceptance": float(found.pool.acceptance),
        "memory": float(found.pool.memory),
        "infeasible": 1 - float(found.feasible_share),
        "unresolved": float(found.unresolved),
        "caveat": caveat(found),
    }
