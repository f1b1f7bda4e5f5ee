"""Log probabilities of counts, split into terms that stay small however large the counts are.

The Poisson log probability of k at a given mean is
`-half_deviance(k, mean, mean - k) - stirling_remainder(k)`; the binomial and the multinomial are
ratios of these. The textbook formula subtracts terms of size k ln k, which float32 cannot do.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.core.lanewise import fast_log

_SHIFT = 8  # From here up, five terms of Stirling's series are right to 1e-12.


def half_deviance(count: Array, mean: Array, excess: Array) -> Array:
    """`count ln(count / mean) + mean - count`, where `excess` is an accurate `mean - count`."""
    seen = count > 0
    inverse = 1 / jnp.where(seen, count, 1)
    ratio = jnp.where(seen, mean * inverse, 1)
    relative = excess * inverse
    # Near 1 the ratio has lost digits that `relative` still has.
    near = jnp.abs(relative) < 0.25
    if ratio.dtype == np.float32:
        # The correction below needs the ratio to be rounded alike twice, which a fused multiply-add
        # is not. That is lost in float64's digits, but here takes the series of ln(1 + relative).
        s = relative / (2 + relative)
        series = relative * s - 2 * s**3 * (1 / 3 + s**2 * (1 / 5 + s**2 * (1 / 7 + s**2 / 9)))
        return jnp.where(seen, count * jnp.where(near, series, relative - fast_log(ratio)), mean)
    lost = jnp.where(near, (relative - (ratio - 1)) * relative, 0)
    first_order = jnp.where(near, ratio - 1, relative)
    return jnp.where(seen, count * (first_order - fast_log(ratio) + lost), mean)


def stirling_remainder(count: Array) -> Array:
    """`ln(count!) - count ln(count) + count`, for any real count of at least 0."""
    positive = count > 0
    small = count < _SHIFT
    x = jnp.where(small & positive, count, 1)
    y = jnp.where(small, x + _SHIFT, count)
    log_y, r = fast_log(y), 1 / y
    r2 = r * r
    series = r * (1 / 12 - r2 * (1 / 360 - r2 * (1 / 1260 - r2 * (1 / 1680 - r2 / 1188))))
    rising = math.prod((x + i) * r for i in range(1, _SHIFT))
    shift = x * fast_log(y / x) - _SHIFT - fast_log(rising)
    remainder = 0.5 * (math.log(2 * math.pi) + log_y) + series + jnp.where(small, shift, 0)
    return jnp.where(positive, remainder, 0)
