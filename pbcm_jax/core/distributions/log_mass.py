"""Log probabilities of counts, split into terms that stay small however large the counts are.

The Poisson log probability of k at a given mean is
`-half_deviance(k, mean, mean - k) - stirling_remainder(k)`; the binomial and the multinomial are
ratios of these. The textbook formula subtracts terms of size k ln k, which float32 cannot do.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_SHIFT = 8  # From here up, five terms of Stirling's series are right to 1e-12.


@jax.custom_jvp
def _log(x: Array) -> Array:
    """`log` as arithmetic that vectorises: on CPUs, XLA's can be a call per float64."""
    if x.dtype != np.float64:
        return jnp.log(x)
    # x = 2^exponent * m with m within a factor of sqrt(2) of 1, and ln m = 2 artanh(s).
    bits = lax.bitcast_convert_type(x, np.int64)
    exponent = (bits - np.float64(math.sqrt(0.5)).view(np.int64)) >> 52
    m = lax.bitcast_convert_type(bits - (exponent << 52), np.float64)
    s = (m - 1) / (m + 1)
    square, series = s * s, jnp.full_like(s, 2 / 21)
    for odd in range(19, 0, -2):
        series = series * square + 2 / odd
    special = jnp.where(x == 0, -jnp.inf, jnp.where(x > 0, x, jnp.nan))
    return jnp.where((x > 0) & (x < jnp.inf), s * series + exponent * math.log(2), special)


_log.defjvps(lambda tangent, _, x: tangent / x)


def half_deviance(count: Array, mean: Array, excess: Array) -> Array:
    """`count ln(count / mean) + mean - count`, where `excess` is an accurate `mean - count`."""
    seen = count > 0
    inverse = 1 / jnp.where(seen, count, 1)
    ratio = jnp.where(seen, mean * inverse, 1)
    relative = excess * inverse
    # Near 1 the ratio has lost digits that `relative` still has.
    near = jnp.abs(relative) < 0.25
    lost = jnp.where(near, (relative - (ratio - 1)) * relative, 0)
    first_order = jnp.where(near, ratio - 1, relative)
    return jnp.where(seen, count * (first_order - _log(ratio) + lost), mean)


def stirling_remainder(count: Array) -> Array:
    """`ln(count!) - count ln(count) + count`, for any real count of at least 0."""
    positive = count > 0
    small = count < _SHIFT
    x = jnp.where(small & positive, count, 1)
    y = jnp.where(small, x + _SHIFT, count)
    log_y, r = _log(y), 1 / y
    r2 = r * r
    series = r * (1 / 12 - r2 * (1 / 360 - r2 * (1 / 1260 - r2 * (1 / 1680 - r2 / 1188))))
    rising = math.prod((x + i) * r for i in range(1, _SHIFT))
    shift = x * _log(y / x) - _SHIFT - _log(rising)
    remainder = 0.5 * (math.log(2 * math.pi) + log_y) + series + jnp.where(small, shift, 0)
    return jnp.where(positive, remainder, 0)
