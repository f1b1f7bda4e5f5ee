"""Binomial and Poisson samplers that end on any input and stay accurate in float32.

Small means invert the distribution function. Large ones use transformed rejection, with the
constants of Hörmann (1993). Arguments must be valid and of one shape.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

_INVERT_BELOW = 16.0  # The hats below hold for means of at least 10.


def binomial(key: Array, n: Array, p: Array) -> Array:
    rare = jnp.minimum(p, 1 - p)
    small = n * rare < _INVERT_BELOW
    odds = rare / (1 - rare)
    at_zero = jnp.where(small, jnp.exp(n * jnp.log1p(-rare)), 1)
    inverted = _invert(jax.random.uniform(key, p.shape), at_zero, odds * n, odds)

    mean = n * rare
    sd = jnp.sqrt(mean * (1 - rare))
    b = 1.15 + 2.53 * sd
    a = -0.0873 + 0.0248 * b + 0.01 * rare

    def log_ratio(k: Array, shortfall: Array) -> Array:
        # Binomial masses are proportional to products of two Poisson masses.
        mode = jnp.floor(mean + rare)
        mass = _log_poisson(
            jnp.stack([k, n - k, mode, n - mode]),
            jnp.stack([mean, n - mean] * 2),
            jnp.stack([shortfall, -shortfall, mean - mode, mode - mean]),
        )
        return mass[0] + mass[1] - mass[2] - mass[3] - jnp.log((2.83 + 5.1 / b) * sd)

    count = _reject(key, small, inverted, mean, (a, b, 0.5), log_ratio)
    return jnp.where(p > 0.5, n - count, count)


def poisson(key: Array, rate: Array) -> Array:
    small = rate < _INVERT_BELOW
    at_zero = jnp.where(small, jnp.exp(-rate), 1)
    inverted = _invert(jax.random.uniform(key, rate.shape), at_zero, rate, jnp.zeros_like(rate))
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    a = -0.059 + 0.02483 * b

    def log_ratio(k: Array, shortfall: Array) -> Array:
        return _log_poisson(k, rate, shortfall) - jnp.log(1.1239 + 1.1328 / (b - 3.4))

    return _reject(key, small, inverted, rate, (a, b, 0.43), log_ratio)


def _log_poisson(k: Array, mean: Array, shortfall: Array) -> Array:
    """By Stirling's series in k + 1, where `shortfall` is an accurate `mean - k`."""
    x, excess = k + 1, 1 - shortfall
    series = (1 / 12 - (1 / 360 - 1 / (1260 * x * x)) / (x * x)) / x
    value = excess - (x - 0.5) * jnp.log1p(excess / mean) - jnp.log(2 * math.pi * mean) / 2 - series
    return jnp.where(k >= 0, value, -jnp.inf)


@jax.custom_batching.custom_vmap
def _invert(draw: Array, at_zero: Array, base: Array, decline: Array) -> Array:
    """Count the masses that a uniform draw outlasts.

    The ratio P(k + 1) / P(k) is `(base - decline * k) / (k + 1)`.
    """
    State = tuple[Array, Array, Array]
    vanishing = float(jnp.finfo(draw.dtype).eps) ** 2

    def advance(state: State) -> State:
        # `left` is what remains of the draw or, once that is spent, -1 less the count.
        k, left, mass = state
        following = mass * (base - decline * k) * (1 / (k + 1))
        # Rounding can leave a sliver that the masses never use up, so stop where they vanish.
        further = (left >= mass) & (following > vanishing)
        return k + 1, jnp.where(left < 0, left, jnp.where(further, left - mass, -1 - k)), following

    def stride(state: State) -> State:
        """Several counts per pass over memory."""
        for _ in range(4):
            state = advance(state)
        return state

    start = jnp.zeros((), draw.dtype), draw, at_zero
    return -1 - lax.while_loop(lambda state: state[1].max() >= 0, stride, start)[1]


@_invert.def_vmap
def _invert_batch(size: int, batched: list[bool], *arrays: Array) -> tuple[Array, bool]:
    """One loop over all cells of all data sets, which is cheaper than a vmapped loop."""
    whole = [
        array if has_axis else jnp.broadcast_to(array, (size, *array.shape))
        for array, has_axis in zip(arrays, batched, strict=True)
    ]
    return _invert(*(array.ravel() for array in whole)).reshape(whole[0].shape), True


def _reject(
    key: Array,
    done: Array,
    count: Array,
    mean: Array,
    hat: tuple[Array, Array, float],
    log_ratio: Callable[[Array, Array], Array],
) -> Array:
    """Fill in the counts that are not `done`."""
    State = tuple[Array, Array]
    a, b, shift = hat
    # Drawing the offset from the mean's whole part keeps it exact where the count is not.
    whole = jnp.floor(mean)
    fraction = mean - whole

    def propose(state: State) -> State:
        attempt, count = state
        u, v = jax.random.uniform(jax.random.fold_in(key, attempt), (2, *mean.shape))
        margin = 0.5 - jnp.abs(u - 0.5)
        offset = jnp.floor((2 * a / margin + b) * (u - 0.5) + fraction + shift)
        height = jnp.log((1 - v) / (a / margin**2 + b))
        accepted = (height <= log_ratio(whole + offset, fraction - offset)) & (margin > 0)
        return attempt + 1, jnp.where(jnp.isnan(count) & accepted, whole + offset, count)

    # Each attempt is accepted at least 70% of the time, so the limit only guards against hangs.
    start = jnp.int32(0), jnp.where(done, count, jnp.nan)
    loop = functools.partial(
        lax.while_loop, lambda s: jnp.isnan(s[1]).any() & (s[0] < 200), propose
    )
    # XLA would do much of a loop's work ahead of it, even if the loop makes no turn.
    return lax.cond(_throughout(done), lambda state: state, loop, start)[1]


@jax.custom_batching.custom_vmap
def _throughout(mask: Array) -> Array:
    """Whether all of it is true, in all of a batch. A `cond` on that skips its other branch."""
    return mask.all()


_throughout.def_vmap(lambda size, batched, mask: (_throughout(mask), False))
