"""Races of independent accumulators, of which the first to finish gives the choice."""

import math
from abc import abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from pbcm_jax.core.arrays import epsilon, tiny
from pbcm_jax.core.distributions.response_times import passage
from pbcm_jax.core.distributions.response_times.base import ResponseTimes
from pbcm_jax.core.distributions.response_times.numerics import (
    Rule,
    elementwise,
    folded,
    log_integral,
    mills,
    normal_excess,
)
from pbcm_jax.core.lanewise import stored, total

_PEAK = 1 / math.sqrt(2 * math.pi)
# A CDF's nodes are even in arcsinh(log(t / typical time) / _CORE), to `_REACH` in that logarithm.
_CDF_RULE, _CORE, _REACH = Rule.of(16, panels=12), 0.5, 36
_FAR_TAIL = 5  # Standard deviations, beyond which a truncated normal is drawn by Newton's method.


class _Race(ResponseTimes):
    _names: tuple[str, ...]  # Of the arguments of `_finish`.

    @staticmethod
    @abstractmethod
    def _finish(wins: Array, time: Array, *arguments: Array) -> Array:
        """One accumulator's log density where it `wins`, and elsewhere its log survival."""

    @abstractmethod
    def _times(self, key: Array, *arguments: Array) -> Array:
        """A draw of when each accumulator finishes."""

    @abstractmethod
    def _typical_times(self) -> Array: ...

    @abstractmethod
    def _each_in_domain(self) -> Array: ...

    def _accumulators(self) -> list[Array]:
        arrays = (self.arguments[name] for name in self._names)
        return [jnp.broadcast_to(x, (*x.shape[:-1], self.n_choices)) for x in arrays]

    def _in_domain(self) -> Array:
        finite = jnp.isfinite(sum(self._accumulators()))
        return jnp.all(self._each_in_domain() & finite, axis=-1)

    def _joint(self, choice: Array, time: Array, *arguments: Array) -> Array:
        """With the accumulators along the first axis, which leaves long loops to vectorise."""
        axes = max(choice.ndim, time.ndim, *(x.ndim - 1 for x in arguments))
        wins = jnp.arange(self.n_choices).reshape(-1, *[1] * axes) == choice
        leading = (
            jnp.moveaxis(x.reshape((1,) * (axes + 1 - x.ndim) + x.shape), -1, 0) for x in arguments
        )
        return total(elementwise(self._finish)(wins, time, *leading))

    def _log_density(self, choice: Array, time: Array) -> Array:
        return self._joint(choice, time, *self._accumulators())

    def _log_survival(self, time: Array) -> Array:
        return self._log_density(jnp.asarray(-1), time)

    def _log_cdf(self, choice: Array, time: Array) -> Array:
        typical = jnp.minimum(time, lax.stop_gradient(self._typical_times().min(axis=-1)))
        first = -math.asinh(_REACH / _CORE)
        last = jnp.arcsinh(jnp.log(jnp.minimum(time, typical * math.exp(_REACH)) / typical) / _CORE)

        def term(x: Array, last: Array, typical: Array, choice: Array, *flat: Array) -> Array:
            place = first + x * (last - first)
            stretch, flat = _CORE * jnp.sinh(place), tuple(jnp.broadcast_arrays(*flat))
            count = self.n_choices
            arguments = (jnp.stack(flat[i : i + count], -1) for i in range(0, len(flat), count))
            density = self._joint(choice, typical * jnp.exp(stretch), *arguments)
            return density + stretch + jnp.log(typical * _CORE * jnp.cosh(place) * (last - first))

        flat = [one for each in self._accumulators() for one in jnp.unstack(each, axis=-1)]
        return log_integral(term, _CDF_RULE, last, typical, choice, *flat)

    def _draw(self, key: Array) -> tuple[Array, Array]:
        shape = (*self.shape, self.n_choices)
        times = self._times(key, *(jnp.broadcast_to(x, shape) for x in self._accumulators()))
        return times.argmin(axis=-1), times.min(axis=-1)


class LBA(_Race):
    """The linear ballistic accumulator (Brown and Heathcote, 2008).

    Each accumulator rises at a steady rate, from a start that is uniform on [0, `start_range`].
    The rates are normal, truncated at 0.

    Args:
        drifts: The rates' means before truncation, with accumulators on the last axis.
        start_range: This, `threshold` and `drift_sd` may vary by trial, by accumulator or by both.
        threshold: Measured from 0, so at least `start_range`.

    The other arguments, and the data, are those of `Wiener`.
    """

    _names = "drifts", "start_range", "threshold", "drift_sd"

    def __init__(
        self,
        drifts: Any,
        start_range: Any,
        threshold: Any,
        non_decision: Any = 0,
        *,
        drift_sd: Any = 1,
        lapse: Any = 0,
        deadline: Any = None,
        no_go: int | None = None,
        mask: Any = None,
    ) -> None:
        given = dict(zip(self._names, (drifts, start_range, threshold, drift_sd), strict=True))
        super().__init__({"non_decision": non_decision}, given, lapse, deadline, no_go, mask)

    def _each_in_domain(self) -> Array:
        _, start_range, threshold, sd = self._accumulators()
        return (start_range >= 0) & (threshold >= start_range) & (threshold > 0) & (sd > 0)

    def _typical_times(self) -> Array:
        v, start_range, threshold, sd = self._accumulators()
        return (threshold - start_range / 2) / ((v + jnp.sqrt(v * v + 4 * sd * sd)) / 2)

    @staticmethod
    def _finish(wins: Array, time: Array, *arguments: Array) -> Array:
        """Means over the start, of normal tails on their small side and in units of the nearest."""
        v, start_range, threshold, sd = arguments
        per_distance, lowest = 1 / (time * sd), -v / sd
        # The rates that finish now lie between these standard scores, mirrored if they are slow.
        width, top = start_range * per_distance, lowest + threshold * per_distance
        slow = 2 * top < width
        near = stored(jnp.where(slow, -top, top - width))
        far, inside = near + width, near < 0
        unit = jnp.where(inside, 0, near)
        at_near = jnp.exp(jnp.where(inside, -near * near / 2, 0)) * _PEAK
        at_far = jnp.exp(-jnp.where(inside, far, width) * (far + unit) / 2) * _PEAK

        near_ratio, far_ratio = mills(folded(near)), mills(far)
        near_tail = jnp.where(inside, 1 - at_near * near_ratio, at_near * near_ratio)
        excess = at_near * normal_excess(folded(near), near_ratio) - jnp.where(inside, near, 0)
        excess -= at_far * normal_excess(far, far_ratio)
        far_tail = at_far * far_ratio
        # Over a narrow range the differences cancel, and a corrected trapezium is exact enough.
        narrow = width * (1 + far) < 5 * epsilon() ** 0.2
        inverse = 1 / jnp.where(narrow, 1, width)
        density = jnp.where(
            narrow,
            (at_near + at_far) / 2 + width * (far * at_far - near * at_near) / 12,
            (near_tail - far_tail) * inverse,
        )
        moment = jnp.where(
            narrow,
            width * (at_near + at_far * (5 + width * far)) / 12,
            excess * inverse - far_tail,
        )
        density, moment = stored(density), stored(moment)
        speed = jnp.where(slow, threshold, threshold - start_range) * per_distance
        passing = (speed * density + jnp.where(slow, -moment, moment)) / time

        # The chance of a rate above 0 is `positive * exp(-scale)`, and of one below, `cut`.
        cut, scale = mills(folded(lowest)) * _PEAK, lowest * lowest / 2
        positive = jnp.where(lowest > 0, cut, 1 - cut * jnp.exp(-scale))
        relative = jnp.where(lowest > 0, scale, 0) - unit * unit / 2
        tail, other = far_tail + moment, jnp.exp(jnp.where(slow, -relative - scale, relative))
        waiting = jnp.where(slow, tail - cut * other, positive - tail * other)
        value = jnp.maximum(jnp.where(wins > 0, passing, waiting), tiny()) / positive
        return jnp.log(value) + jnp.where((wins > 0) | slow, relative, 0)

    def _times(self, key: Array, *arguments: Array) -> Array:
        v, start_range, threshold, sd = arguments
        start, share = jax.random.uniform(key, (2, *v.shape))
        lowest, share = -v / sd, jnp.maximum(share, epsilon() / 4)
        excess = -ndtri(share * jax.scipy.special.ndtr(-lowest)) - lowest
        # Far out the tail underflows, but the excess is nearly exponential.
        far, depth = jnp.maximum(lowest, _FAR_TAIL), -jnp.log(share)

        def refine(_: int, y: Array) -> Array:
            ratio = mills(far + y)
            return y - ratio * (y * (far + y / 2) + jnp.log(mills(far) / ratio) - depth)

        guess = 2 * depth / (far + jnp.sqrt(far * far + 2 * depth))
        excess = jnp.where(lowest > _FAR_TAIL, lax.fori_loop(0, 3, refine, guess), excess)
        return (threshold - start * start_range) / (sd * jnp.maximum(excess, epsilon()))


class RacingDiffusion(_Race):
    """Accumulators that each diffuse, with noise 1, from 0 to a threshold (Tillman et al., 2020).

    Args:
        drifts: With accumulators on the last axis. One with a negative drift may never finish, so
            at least one must be 0 or more.
        threshold: It may vary by trial, by accumulator or by both.

    The other arguments, and the data, are those of `Wiener`.
    """

    _names = "drifts", "threshold"

    def __init__(
        self,
        drifts: Any,
        threshold: Any,
        non_decision: Any = 0,
        *,
        lapse: Any = 0,
        deadline: Any = None,
        no_go: int | None = None,
        mask: Any = None,
    ) -> None:
        given = {"drifts": drifts, "threshold": threshold}
        super().__init__({"non_decision": non_decision}, given, lapse, deadline, no_go, mask)

    def _each_in_domain(self) -> Array:
        v, threshold = self._accumulators()
        return (threshold > 0) & (v.max(axis=-1, keepdims=True) >= 0)

    def _typical_times(self) -> Array:
        v, threshold = self._accumulators()
        return threshold / (jnp.maximum(v, 0) + 1 / threshold)

    @staticmethod
    def _finish(wins: Array, time: Array, *arguments: Array) -> Array:
        v, threshold = arguments
        inverse = lax.rsqrt(time)
        beyond, mirrored = (v * time - threshold) * inverse, (v * time + threshold) * inverse
        late, height = beyond > 0, -beyond * beyond / 2
        one, other = mills(folded(beyond)) * _PEAK, mills(folded(mirrored)) * _PEAK
        never = -jnp.expm1(2 * jnp.minimum(v, 0) * threshold)
        early = jnp.where(mirrored < 0, never, 1)
        early -= jnp.exp(height) * (one + jnp.where(mirrored < 0, -other, other))
        waiting = jnp.maximum(jnp.where(late, one - other, early), tiny())
        value = jnp.where(wins > 0, _PEAK * threshold * inverse**3, waiting)
        return jnp.log(value) + jnp.where((wins > 0) | late, height, 0)

    def _times(self, key: Array, *arguments: Array) -> Array:
        (v, threshold), (one, other) = arguments, jax.random.split(key)
        finishes = jax.random.uniform(one, v.shape) < jnp.exp(2 * v * threshold)
        return jnp.where(finishes, passage.one_boundary(other, v, threshold), jnp.inf)
