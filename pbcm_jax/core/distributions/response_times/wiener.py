"""The diffusion model of two choices (Ratcliff, 1978)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.distributions.response_times import passage
from pbcm_jax.core.distributions.response_times.base import ResponseTimes, is_zero
from pbcm_jax.core.distributions.response_times.numerics import Rule, elementwise

# Nodes in time, and the nats below the density's peak that they cover.
_FOR_DENSITIES, _FOR_CHANCES = (Rule.of(10), 13), (Rule.of(40), 18)
_EVER = 1e3  # In units of the squared boundary: a time by which every passage has happened.


class Wiener(ResponseTimes):
    """Evidence drifts, with noise 1, until it meets one of two boundaries. Choice 1 is the upper.

    Data are `{"choice": ..., "rt": ...}`, with times in seconds. Each argument is one value, or one
    per trial.

    Args:
        boundary: The full separation.
        start: As a share of the separation, from the lower boundary.
        non_decision: The least time that a response takes beyond its decision.
        drift_sd: The drift is normal across trials.
        start_range: The start is uniform over this share of the separation, centred on `start`.
        non_decision_range: That time is uniform over this range, from `non_decision` upwards.
        lapse: The share of contaminant responses. Their choice is uniform, and so is their time,
            up to the deadline or else to 5 s.
        deadline: A trial without a response by this time has choice -1.
        no_go: The choice that is made by not responding, and so is also recorded as -1.
        mask: True for each trial that counts. It also sets the number of trials.
    """

    def __init__(
        self,
        drift: Any,
        boundary: Any,
        start: Any = 0.5,
        non_decision: Any = 0,
        *,
        drift_sd: Any = 0,
        start_range: Any = 0,
        non_decision_range: Any = 0,
        lapse: Any = 0,
        deadline: Any = None,
        no_go: int | None = None,
        mask: Any = None,
    ) -> None:
        given = {"drift": drift, "boundary": boundary, "start": start, "drift_sd": drift_sd}
        ranges = {"start_range": start_range, "non_decision_range": non_decision_range}
        given |= {name: value for name, value in ranges.items() if not is_zero(value)}
        super().__init__(given | {"non_decision": non_decision}, {}, lapse, deadline, no_go, mask)

    def _in_domain(self) -> Array:
        x = self.arguments
        half = x.get("start_range", 0) / 2
        valid = (x["boundary"] > 0) & (x["start"] > half) & (x["start"] < 1 - half)
        for name in "drift_sd", "start_range", "non_decision_range":
            valid &= x.get(name, 0) >= 0
        return valid & jnp.isfinite(sum(x[name] for name in x if name != "deadline"))

    def _towards(self, choice: Array) -> list[Array]:
        """The process, mirrored so that the choice is at its lower boundary."""
        x, upper = self.arguments, choice == 1
        drift = jnp.where(upper, -x["drift"], x["drift"])
        start = jnp.where(upper, 1 - x["start"], x["start"])
        ranged = [x["start_range"]] if "start_range" in x else []
        return [drift, x["boundary"], start, x["drift_sd"], *ranged]

    def _log_density(self, choice: Array, time: Array) -> Array:
        if (span := self.arguments.get("non_decision_range")) is None:
            return passage.over_starts(time, *self._towards(choice))
        mean = elementwise(functools.partial(passage.over_times, *_FOR_DENSITIES, 0))
        return mean(time, span, *self._towards(choice))

    def _log_cdf(self, choice: Array, time: Array) -> Array:
        process, span = self._towards(choice), self.arguments.get("non_decision_range")
        ever = _EVER * self.arguments["boundary"] ** 2
        if span is None:
            return _mass(jnp.minimum(time, ever), jnp.minimum(time, ever), *process)
        time = jnp.minimum(time, ever + span)
        sure = time > span
        by = jnp.where(sure, time - span, 1)
        surely = jnp.where(sure, _mass(by, by, *process), -jnp.inf)
        return _plus_ramp(surely, -1, time, span, process)

    def _log_survival(self, time: Array) -> Array:
        axes = max(time.ndim, *(x.ndim for x in self.arguments.values()))
        process = self._towards(jnp.arange(2).reshape(2, *[1] * axes))
        ever = _EVER * self.arguments["boundary"] ** 2
        value = _mass(time + ever, ever, *process)
        if (span := self.arguments.get("non_decision_range")) is not None:
            value = _plus_ramp(value, 1, time, span, process)
        return jnp.logaddexp(*value)

    def _draw(self, key: Array) -> tuple[Array, Array]:
        x, (*keys, own) = self.arguments, jax.random.split(key, 4)
        drift = x["drift"] + x["drift_sd"] * jax.random.normal(keys[0], self.shape)
        start, delay = x["start"], jnp.zeros(())
        if "start_range" in x:
            start += x["start_range"] * (jax.random.uniform(keys[1], self.shape) - 0.5)
        if "non_decision_range" in x:
            delay = x["non_decision_range"] * jax.random.uniform(keys[2], self.shape)
        upper, time = _exits(own, drift, x["boundary"], start, self._in_domain())
        return upper.astype(int), time + delay


def _mean(tilt: float, *arguments: Array) -> Array:
    return elementwise(functools.partial(passage.over_times, *_FOR_CHANCES, tilt))(*arguments)


def _mass(last: Array, span: Array, *process: Array) -> Array:
    """The log chance of a passage in the span that ends at `last`."""
    return _mean(0, last, span, *process) + jnp.log(span)


def _plus_ramp(value: Array, tilt: float, time: Array, span: Array, process: list[Array]) -> Array:
    """Add the passages that only some non-decision times put on the same side of `time`."""
    mean = _mean(tilt, time, span, *process)  # As a factor, the span keeps a finite slope at 0.
    top = lax.stop_gradient(jnp.maximum(value, mean))
    return top + jnp.log(jnp.exp(value - top) + span / 2 * jnp.exp(mean - top))


def _exits(key: Array, v: Array, a: Array, w: Array, valid: Array) -> tuple[Array, Array]:
    """Exact draws of the boundary and the time, by rejection.

    A proposal is a passage through one boundary as if the other were not there. Those two
    distributions have a mass of at most 2, so at least half of the proposals are accepted.
    """
    # The boundary that the drift leads away from is met with this chance, and the other surely.
    against = jnp.exp(-2 * a * jnp.abs(v) * jnp.where(v > 0, w, 1 - w))

    def propose(state: PyTree) -> PyTree:
        key, waiting, upper, time = state
        key, one, other = jax.random.split(key, 3)
        side, test = jax.random.uniform(one, (2, *v.shape))
        up = (v > 0) != (side * (1 + against) > 1)
        share = jnp.where(up, 1 - w, w)
        t = passage.one_boundary(other, v, a * share)
        odds = passage.log_density(t, 0, a, share, 0) - passage.log_one_boundary(t, a * share)
        choose = functools.partial(jnp.where, waiting)
        # NaN ends the loop too.
        rejected = (test >= jnp.exp(odds)) | (t == jnp.inf)
        return key, waiting & rejected, choose(up, upper), choose(t, time)

    waiting = jnp.broadcast_to(valid, v.shape)
    return lax.while_loop(lambda s: s[1].any(), propose, (key, waiting, waiting, 0 * v))[2:]
