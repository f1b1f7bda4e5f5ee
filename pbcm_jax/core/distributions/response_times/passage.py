"""When a Wiener process of unit noise first meets the lower of two boundaries, or a single one.

As in the literature, `v` is the drift, `a` the separation, `w` the start as a share of it, `sv` the
drift's standard deviation and `sw` the start's range.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from pbcm_jax.core.arrays import epsilon
from pbcm_jax.core.distributions.response_times.numerics import (
    Rule,
    Slopes,
    folded,
    log_integral,
    sin_pi,
    with_slopes,
)
from pbcm_jax.core.lanewise import stored

_SWITCH = 0.4  # In t / a². With five terms below it and three above, the error is 2e-12.
_START_RULE, _START_DEPTH = Rule.of(7), 13  # Nodes, and the nats below its peak that they cover.
_LINEAR_BELOW = 0.1  # Of the start's range: the root of a time below which nodes crowd no more.


@with_slopes
def log_density(args: tuple[Array, ...], places: list[int]) -> tuple[Array, Slopes]:
    """Of `(t, v, a, w, sv)`, by the two series of Navarro and Fuss (2009).

    Each series is relative to its first term. The slopes are written out, which halves their cost.
    """
    t, v, a, w, sv = args
    u, rate, z = t / (a * a), a * a / t, a * w
    early, decay = u < _SWITCH, -(math.pi**2) / 2 * u
    q = stored(jnp.exp(jnp.where(early, -2 * (1 - w) * rate, decay)))
    r = stored(jnp.exp(-2 * (1 + w) * rate))
    images = {0: jnp.ones_like(q), -2: q, 2: r, -4: q * q * q * r, 4: q * r * r * r}
    sine, cosine = sin_pi(jnp.where(w < 0.5, w, 1 - w)), stored(sin_pi(0.5 - w))
    second = q * q * q
    third, square = second * second * q * q, 4 * cosine * cosine

    def series(power: int) -> Array:
        near = sum((w + k) ** power * image for k, image in images.items())
        far = 1 + 2**power * 2 * cosine * second + 3**power * (square - 1) * third
        return jnp.where(early, near, math.pi * sine * far)

    total, narrowing = stored(series(1)), 1 / (1 + sv * sv * t)
    scale = jnp.sqrt(narrowing * jnp.where(early, rate / (2 * math.pi), 1)) / jnp.where(
        early, t, a * a
    )
    # The drift's mean given this passage, and the distance that the plain drift leaves.
    mean, left = narrowing * (v - sv * sv * z), narrowing * (z + v * t)
    exponent = jnp.where(early, -w * w * rate / 2, decay) - (v * left + z * mean) / 2
    value = jnp.log(total * scale) + exponent
    if not places:
        return value, {}
    ratio = series(3) / total
    by_log_u = stored(jnp.where(early, (rate * ratio - 3) / 2, decay * ratio))
    near = sum((1 - (w + k) * (w + k) * rate) * image for k, image in images.items())
    far = cosine + 2 * second * (square - 2) + 9 * third * cosine * (square - 3)
    by_w = jnp.where(early, near, math.pi**2 * far) / total
    slopes = (
        by_log_u / t - (mean * mean + narrowing * sv * sv) / 2,
        -left,
        -2 * (1 + by_log_u) / a - mean * w,
        by_w - mean * a,
        sv * (left * left - narrowing * t),
    )
    return value, {place: slopes[place] for place in places}


def over_starts(
    t: Array, v: Array, a: Array, w: Array, sv: Array, sw: Array | None = None
) -> Array:
    """`log_density`, averaged over the starts. The nodes go where the passages come from."""
    if sw is None:
        return log_density(t, v, a, w, sv)
    # As a function of the start, the density is about normal.
    centre, variance = -v * t / a - w, t * (1 + sv * sv * t) / (a * a)
    gap = jnp.maximum(jnp.abs(centre) - sw / 2, 0)
    reach = 2 * _START_DEPTH * variance
    reach /= gap + jnp.sqrt(gap * gap + reach)
    peak = jnp.clip(centre, -sw / 2, sw / 2)
    below, above = (jnp.maximum(sw / 2 + side * peak - reach, 0) for side in (1, -1))
    width = sw - below - above

    def term(
        x: Array, first: Array, width: Array, t: Array, v: Array, a: Array, sv: Array
    ) -> Array:
        return log_density(t, v, a, first + x * width, sv)

    mean = log_integral(term, _START_RULE, w - sw / 2 + below, width, t, v, a, sv)
    return mean + jnp.log(_share(width, sw, below + above > 0))


def over_times(
    rule: Rule, depth: float, tilt: float, last: Array, span: Array, *process: Array
) -> Array:
    """`over_starts`, averaged over the times from `last - span` to `last`, which is above 0.

    With a `tilt` of 1 the weight rises from 0 to 2 over the span, and with -1 it falls.
    The nodes cover the times at which the density is within `depth` nats of its highest.
    """
    v, a, w, sv, *ranged = process
    first, half = jnp.maximum(last - span, 0), sum(ranged) / 2

    def bounds(z: Array, v: Array, variance: Array) -> tuple[Array, Array]:
        """Where the exponent of the density from the start `z` is `depth` below its peak."""
        drifting, escaping = (v - variance * z) ** 2, (math.pi / a) ** 2
        speed = drifting + escaping
        peak = jnp.clip(z / jnp.maximum(jnp.sqrt(speed) - variance * z, math.pi / a), first, last)
        level = z * z / peak + (drifting / (1 + variance * peak) + escaping) * peak + 2 * depth
        square, linear = speed - level * variance, level - z * z * variance
        outer = (linear + jnp.sqrt(linear * linear - 4 * square * z * z)) / 2
        ends = square * last > outer
        return z * z / outer, jnp.where(ends, outer / jnp.where(ends, square, 1), last)

    near, far, none = a * (w - half), a * (w + half), jnp.zeros(())
    earliest = bounds(near, v, sv * sv)[0]
    # Some of the varying drifts are slow, but no passage is later than with none.
    latest = jnp.minimum(bounds(far, v, sv * sv)[1], bounds(far, none, none)[1])
    whole = (earliest <= last - span) & (latest >= last)
    earliest = jnp.maximum(earliest, last - span)
    width = jnp.where(whole, span, latest - earliest)

    # Nodes are even in log(sqrt(t) + offset), since the density rises far faster than it falls.
    root, offset = jnp.sqrt(earliest), 2 * _LINEAR_BELOW * a * half
    per_second = 1 / ((jnp.sqrt(latest) + root) * (root + offset))
    rise = width * per_second
    growth, slight = jnp.log1p(rise), rise < epsilon() ** 0.25
    slowing = jnp.where(slight, 1 - rise * (1 / 2 - rise / 3), _share(growth, rise, ~slight))

    def term(x: Array, growth: Array, base: Array, offset: Array, *rest: Array) -> Array:
        middle, slope, *process = rest
        shifted = base * jnp.exp(growth * x)
        root = shifted - offset
        weight = 2 * root * shifted * (1 + slope * (root * root - middle) if tilt else 1)
        return over_starts(root * root, *process) + jnp.log(weight)

    slope = 2 * tilt / jnp.maximum(span, 1e-6 * last) if tilt else 0
    mean = log_integral(term, rule, growth, root + offset, offset, last - span / 2, slope, *process)
    return mean + jnp.log(_share(width, span, ~whole) * per_second * slowing)


def _share(part: Array, whole: Array, less: Array) -> Array:
    """Unless the part is `less`, 1: with no 0 / 0, and no slope that is made of rounding."""
    return jnp.where(less, part / jnp.where(less, whole, 1), 1)


def one_boundary(key: Array, drift: Array, distance: Array) -> Array:
    """Passage times, given that there is a passage (Michael, Schucany and Haas, 1976)."""
    one, other = jax.random.split(key)
    speed, square = folded(drift), jax.random.normal(one, drift.shape) ** 2
    pull = 2 * distance * speed
    early = 2 * distance**2 / (square + pull + jnp.sqrt(square * (square + 2 * pull)))
    kept = jax.random.uniform(other, drift.shape) * (distance + speed * early) <= distance
    return jnp.where(kept, early, (distance / speed) ** 2 / early)


def log_one_boundary(t: Array, distance: Array) -> Array:
    """The density of those times if there is no drift."""
    return jnp.log(distance / (t * jnp.sqrt(2 * math.pi * t))) - distance**2 / (2 * t)
