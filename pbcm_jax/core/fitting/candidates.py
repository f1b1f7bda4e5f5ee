"""Values to try for each parameter, whatever its units and however generous its bounds.

They come from the bounds, from every decade between them, and from the scales of the problem's own
arrays, since most parameters are pure numbers or have the units of the design or the data.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, as_float, epsilon
from pbcm_jax.core.fitting.objective import Objective
from pbcm_jax.core.lanewise import take

_ENTRIES, _MOST_ARRAYS = 32, 12  # How many entries of how many arrays set the problem's scales.
_ADAPTIVE_DECADES = 2

# The chance of each way to draw a value, for candidates that trust the bounds, data or neither.
_STYLES = {
    "evenly in the range": (0.60, 0.10, 0.15),
    "within six decades of zero": (0.33, 0.00, 0.04),
    "within six decades of the top": (0.07, 0.00, 0.01),
    "in any decade": (0.00, 0.00, 0.45),
    "near 1": (0.00, 0.20, 0.10),
    "near its present value": (0.00, 0.10, 0.05),
    "near another parameter's": (0.00, 0.05, 0.05),
    "among an array's entries": (0.00, 0.20, 0.05),
    "a difference of entries": (0.00, 0.15, 0.04),
    "the reciprocal of one": (0.00, 0.14, 0.04),
    "a ratio of two": (0.00, 0.06, 0.02),
}
_WHEELS = np.array(
    [
        np.repeat(range(len(_STYLES)), np.rint(100 * row).astype(int))
        for row in np.transpose([*_STYLES.values()])
    ],
    "int32",
)


def hashed(seed: Array, *shape: int) -> Array:
    """Random 32-bit words that depend only on a seed. A hash compiles faster than a key."""
    return _mix(seed + _mix(np.arange(1, math.prod(shape) + 1, dtype="uint32")).reshape(shape))


def _mix(bits: Any) -> Any:
    """The finaliser of Appleby's MurmurHash3."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def below(limit: Any, bits: Array, byte: int = 0) -> Array:
    """A whole number under `limit`, which is at most 2 ** 16, from two bytes of a random word."""
    return (((bits >> 8 * byte) & 0xFFFF) * jnp.uint32(limit) >> 16).astype("int32")


def extent(objective: Objective, lower: Array, upper: Array, x: Array) -> tuple[Array, ...]:
    """Finite bounds for a search from `x`, and the least magnitude that it tells from zero.

    Where no bound says, that is 20 decades either side of 1 and of `x`, or 9 in float32. An
    adaptive solver can take for ever at absurd values, so it is kept near `x`.
    """
    span, size = epsilon() ** -1.3, jnp.where(x == 0, 1, jnp.abs(x))
    far = (
        10**_ADAPTIVE_DECADES * size if objective.program.adaptive else span * jnp.maximum(size, 1)
    )
    least = jnp.minimum(jnp.minimum(size, 1), upper - lower) / span
    return (
        jnp.where(lower > -jnp.inf, lower, x - far),
        jnp.where(upper < jnp.inf, upper, x + far),
        least,
    )


def draw(
    objective: Objective, data: PyTree, seed: Array, origin: Array, present: Array, count: int
) -> Array:
    """`count` values for each of `Coordinates.values`, within its range.

    `origin` is the model's own start, and `present` a point that has fitted well.
    """
    n, entries = len(origin), _entries(objective, data)
    bounds = objective.coordinates.ranges()
    lower, upper, least = extent(objective, *bounds, origin)
    # Without a bound, the range that is trusted reaches a few times as far as the start.
    zero = jnp.clip(0, lower, upper)
    reach = 4 * jnp.where(origin == zero, 1, jnp.abs(origin - zero))
    low = jnp.where(bounds[0] > -jnp.inf, lower, zero - reach)
    high = jnp.where(bounds[1] < jnp.inf, upper, zero + reach)
    logs = jnp.log10(jnp.abs(jnp.stack([jnp.where(zero == 0, least, zero), lower, upper])))
    table = jnp.concatenate([jnp.stack([lower, upper, zero, low, high, present]), logs])
    lower, upper, zero, low, high, own, inner, log_lower, log_upper = table[..., None]

    words = hashed(seed, 6, n, count)
    # The entries of an array often share a unit, so half of the candidates draw them alike.
    _, first, owner = np.unique(objective.coordinates.owners, True, True)
    alike = (np.arange(count) % 2 == 0)[None, None]
    how, where = jnp.where(alike, words[:2, first[owner]], words[:2])
    wheel = (np.arange(count, dtype="int32") % len(_WHEELS) * _WHEELS.shape[1])[None]
    style = take(jnp.asarray(_WHEELS.ravel()), wheel + below(_WHEELS.shape[1], how))
    decade, share, spare = ((as_float(w >> 9) + 0.5) / 2**23 for w in (how, words[2], words[3]))
    rows = jnp.stack([below(len(entries), where, byte) for byte in (0, 0, 2, 2)])
    places = jnp.stack([below(_ENTRIES, word, byte) for word in words[4:] for byte in (0, 2)])
    a, b, c, d = take(entries.ravel(), rows * _ENTRIES + places)
    gap, divisor = (jnp.abs(jnp.where(p == q, p, p - q)) for p, q in ((a, b), (c, d)))
    partner, heads = take(present, below(n, words[3])), words[2] % 2 == 0

    negative = (upper <= 0) | ((lower < 0) & heads)
    sign, outer = jnp.where(negative, -1, 1), jnp.where(negative, log_lower, log_upper)
    jitter, close = 2 * share - 1, -6 * share**2
    # In the order of `_STYLES`, each is `anchor + base * 10 ** exponent`.
    styles = [
        (low, (high - low) * share, 0),
        (zero, jnp.where(negative, low, high) - zero, close),
        (high, low - high, close),
        (0, sign, inner + decade * (outer - inner) + jitter / 2),
        (0, sign, jitter),
        (0, own, jitter / 2),
        (partner, jnp.where(heads, partner, -partner), -3 * share),
        (a, (b - a) * (2 * share - 0.5), 0),
        (0, sign * gap, jitter),
        (0, sign / gap, jitter),
        (0, sign * gap / divisor, jitter),
    ]
    anchor, base, exponent = (
        lax.select_n(style, *(jnp.broadcast_to(as_float(x), style.shape) for x in column))
        for column in zip(*styles, strict=True)
    )
    values = anchor + base * jnp.exp(math.log(10) * exponent)
    # The problem's own scales may lie beyond the `extent`.
    inside = (values > bounds[0][:, None]) & (values < bounds[1][:, None])
    return jnp.where(inside, values, low + (high - low) * spare)


def _entries(objective: Objective, data: PyTree) -> Array:
    """Evenly spaced entries of the data, the design and the arrays that the model reads."""
    arrays = [*jax.tree.leaves((data, objective.design)), *objective.program.arrays]
    usable = {id(a): a for a in arrays if np.size(a) > 1 and jnp.isdtype(a.dtype, "numeric")}
    rows = [
        take(
            as_float(array).ravel(),
            np.linspace(0, array.size - 1, _ENTRIES).round().astype("int32"),
        )
        for array in list(usable.values())[:_MOST_ARRAYS]
    ]
    return jnp.stack(rows or [jnp.ones(_ENTRIES)])
