"""What all distributions of choices and times share: lapses, deadlines, masks and checks."""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, as_array, as_float, is_traced, is_whole
from pbcm_jax.core.distributions.faults import Faults

NO_RESPONSE = -1
_LAPSE_WINDOW = 5.0  # Seconds, within which a contaminant response falls if there is no deadline.
_SECONDS = 50  # If every time is over this, they are in milliseconds.
EARLY = 0.9  # A clock may record a deadline as a little early, but not as under this share of it.


def is_zero(value: Any) -> bool:
    """Whether an argument is known to be 0 before any tracing, so that its work can be left out."""
    return not is_traced(value) and not np.any(value)


class ResponseTimes(ABC):
    """Independent trials, as data `{"choice": ..., "rt": ...}`.

    A subclass describes the decision. Its methods get times from which the least non-decision
    time has been taken, and which are above 0.
    """

    def __init__(
        self,
        by_trial: Mapping[str, Any],
        by_accumulator: Mapping[str, Any],
        lapse: Any,
        deadline: Any,
        no_go: int | None,
        mask: Any,
    ) -> None:
        kind = type(self).__name__
        optional = {"lapse": None if is_zero(lapse) else lapse, "deadline": deadline, "mask": mask}
        given = {**by_accumulator, **by_trial} | {
            k: v for k, v in optional.items() if v is not None
        }
        arrays = {name: as_float(as_array(x, f"{kind}: {name}")) for name, x in given.items()}
        self._accumulated = set(by_accumulator)
        if by_accumulator:
            arrays = _by_accumulator(kind, arrays, self._accumulated)
        try:
            last = jnp.broadcast_shapes(*(arrays[name].shape[-1:] for name in by_accumulator))
            self.shape = jnp.broadcast_shapes(*map(self._trials_of, arrays.items()))
        except ValueError as error:
            shapes = ", ".join(f"{name} {x.shape}" for name, x in arrays.items() if x.ndim)
            axis = f", and in {' and '.join(by_accumulator)} keep the last axis for accumulators"
            raise ValueError(
                f"{kind}: these shapes do not agree: {shapes}. Give each argument one value, or "
                f"one per trial{axis * bool(by_accumulator)}."
            ) from error
        self.n_choices = last[0] if last else 2
        if no_go is not None and not (
            is_whole(no_go, 0) and no_go < self.n_choices and deadline is not None
        ):
            raise ValueError(
                f"{kind}: no_go must be one of the choices 0 to {self.n_choices - 1}, and needs "
                "the deadline at which a trial without a response ended."
            )
        self.no_go, self._mask = no_go, arrays.pop("mask", as_float(1))
        self.counted = jnp.broadcast_to(self._mask != 0, self.shape)
        self.arguments = {name: self._unmasked(name, x) for name, x in arrays.items()}

    def _trials_of(self, item: tuple[str, Array]) -> tuple[int, ...]:
        name, value = item
        return value.shape[:-1] if name in self._accumulated else value.shape

    def _unmasked(self, name: str, value: Array) -> Array:
        """A masked trial takes a counted one's values, so that no NaN reaches a gradient."""
        if not self._mask.ndim or not self._trials_of((name, value)):
            return value
        last = value.shape[-1:] if name in self._accumulated else ()
        value = jnp.broadcast_to(value, (*self.shape, *last))
        counted = self.counted.reshape(self.shape + (1,) * len(last))
        return jnp.where(counted, value, value.reshape(-1, *last)[self.counted.argmax()])

    @abstractmethod
    def _in_domain(self) -> Array: ...

    @abstractmethod
    def _log_density(self, choice: Array, time: Array) -> Array: ...

    @abstractmethod
    def _log_cdf(self, choice: Array, time: Array) -> Array: ...

    @abstractmethod
    def _log_survival(self, time: Array) -> Array: ...

    @abstractmethod
    def _draw(self, key: Array) -> tuple[Array, Array]:
        """Each trial's choice and time."""

    def log_density(self, choice: Any, rt: Any) -> Array:
        """Of each choice, jointly with its time. For choice -1, the log chance of no response."""
        choice, rt, arguments = as_float(choice), as_float(rt), self.arguments
        silent = choice == NO_RESPONSE
        rt = jnp.where(silent, _SECONDS, rt)  # Any time that is past the non-decision time.
        value = self._once_begun(functools.partial(self._log_density, choice), rt, -jnp.inf)
        if "lapse" in arguments:
            rate = jnp.where((rt > 0) & (rt <= self._window), 1 / self._window, 0) / self.n_choices
            value = self._with_lapses(value, rate)
        value = jnp.where(self._is_overt(choice) & (rt <= self._deadline), value, -jnp.inf)
        if "deadline" in arguments:
            value = jnp.where(silent, self._log_silence(), value)
        return self._if_feasible(value)

    def cdf(self, choice: Any, rt: Any) -> Array:
        """The chance of this choice by this time, which may be `inf`."""
        choice, rt = as_float(choice), jnp.minimum(as_float(rt), self._deadline)
        value = jnp.exp(self._log_share(choice, rt))
        return self._if_feasible(jnp.where(self._is_overt(choice), value, 0))

    def log_survival(self, rt: Any) -> Array:
        """The log chance that there has been no response by this time."""
        return self._if_feasible(self._log_silence(as_float(rt)))

    def log_prob(self, data: PyTree) -> Array:
        """The log probability of the whole data set."""
        choice, rt = self._given(data)
        values = self.log_density(self._unmasked("choice", choice), self._unmasked("rt", rt))
        missing = jnp.isnan(choice) | jnp.isnan(rt) & (choice != NO_RESPONSE)
        return jnp.where(self.counted, jnp.where(missing, jnp.nan, values), 0).sum()

    def sample(self, key: Array) -> dict[str, Array]:
        """One data set. A trial without a response has the deadline as its time."""
        own, lapsing = jax.random.split(key)
        held = copy.copy(self)
        held.arguments = lax.stop_gradient(self.arguments)
        choice, time = held._draw(own)
        rt = time + held.arguments["non_decision"]
        if "lapse" in self.arguments:
            whether, which, when = jax.random.uniform(lapsing, (3, *self.shape))
            lapsed = whether < self.arguments["lapse"]
            choice = jnp.where(lapsed, (which * self.n_choices).astype(int), choice)
            rt = jnp.where(lapsed, (1 - when) * held._window, rt)
        silent = (rt > self._deadline) | ~self._is_overt(choice)
        rt = jnp.where(self.feasible(), jnp.where(silent, held._deadline, rt), jnp.nan)
        return {"choice": jnp.where(silent, NO_RESPONSE, choice), "rt": rt}

    def feasible(self) -> Array:
        return ~jnp.any(jnp.isnan(self._if_feasible(as_float(0))) & self.counted)

    def faults(self, data: PyTree) -> Faults:
        """Where the data are impossible whatever the parameters."""
        choice, rt = self._given(data)
        silent = (choice == NO_RESPONSE) & ("deadline" in self.arguments)
        timed = self.counted & (choice != NO_RESPONSE)
        slow = (timed.sum() > 1) & jnp.all(~timed | (rt > _SECONDS))
        late = (self._deadline > _SECONDS) & (self._deadline < jnp.inf)
        codes = [code for code in range(self.n_choices) if code != self.no_go]
        stray = f"is none of the choices {codes}; no response is -1, and needs a deadline"
        early = silent & (rt > 0) & (rt < EARLY * self._deadline) & ~late
        signed = (
            "means no response, although the trial has a time before the deadline; code choices "
            "from 0, or leave that time NaN"
        )
        found = {
            ("['choice']", "is missing or infinite"): ~jnp.isfinite(choice),
            ("['choice']", stray): ~(self._is_overt(choice) | silent),
            ("['choice']", signed): early,
            ("['choice']", "has a mask that is neither True nor False"): self._mask != 1,
            ("['rt']", "is missing or infinite"): timed & ~jnp.isfinite(rt),
            ("['rt']", "is not above 0"): timed & (rt <= 0),
            ("['rt']", "is past the deadline"): timed & (rt > self._deadline) & ~slow,
            ("['rt']", "looks like milliseconds, where seconds are needed"): timed & slow,
            ("['rt']", "has a deadline that looks like milliseconds"): late & ~slow,
        }
        return {cause: bad & self.counted for cause, bad in found.items()}

    def n_trials(self) -> Array:
        """BIC's N."""
        return as_float(self.counted.sum())

    def conditions(self) -> Array:
        """A row for each trial: whether it counts, then all that its distribution depends on."""
        columns = [
            jnp.broadcast_to(x, (*self.shape, self.n_choices))
            if name in self._accumulated
            else jnp.broadcast_to(x, self.shape)[..., None]
            for name, x in self.arguments.items()
        ]
        return jnp.concatenate([self.counted[..., None], *columns], axis=-1)

    def of_trials(self, trials: Array) -> Self:
        """The distribution of some of a row of trials."""
        some = copy.copy(self)
        some.shape, some.counted = trials.shape, self.counted[trials]
        some.arguments = {
            name: x[trials % len(x)] if self._trials_of((name, x)) else x
            for name, x in self.arguments.items()
        }
        return some

    @property
    def mean(self) -> Array:
        raise TypeError(
            f"{type(self).__name__} describes choices and times together, which have no one mean. "
            "Use gof='nll', or gof=pbcm.QuantileG2(...)."
        )

    @property
    def _deadline(self) -> Array:
        return self.arguments.get("deadline", as_float(jnp.inf))

    @property
    def _window(self) -> Array:
        return jnp.where(self._deadline < jnp.inf, self._deadline, _LAPSE_WINDOW)

    def _is_overt(self, choice: Array) -> Array:
        known = (choice >= 0) & (choice < self.n_choices) & (choice == jnp.round(choice))
        return known if self.no_go is None else known & (choice != self.no_go)

    def _once_begun(self, fn: Callable[[Array], Array], rt: Array, before: float) -> Array:
        time = rt - self.arguments["non_decision"]
        begun = time > 0
        return jnp.where(begun, fn(jnp.where(begun, time, 1)), before)

    def _with_lapses(self, log_value: Array, contaminant: Array) -> Array:
        lapse = self.arguments["lapse"]
        # The lapse rate stays out of logarithms, for its slope to be finite at 0.
        top = jnp.maximum(log_value, jnp.log(lapse * contaminant))
        top = lax.stop_gradient(jnp.where(top > -jnp.inf, top, 0))
        boost = jnp.exp(jnp.minimum(-top, 0.9 * np.log(jnp.finfo(top.dtype).max)))
        return top + jnp.log((1 - lapse) * jnp.exp(log_value - top) + lapse * contaminant * boost)

    def _log_share(self, choice: Array, rt: Array) -> Array:
        value = self._once_begun(functools.partial(self._log_cdf, choice), rt, -jnp.inf)
        if "lapse" not in self.arguments:
            return value
        return self._with_lapses(value, jnp.clip(rt / self._window, 0, 1) / self.n_choices)

    def _log_silence(self, rt: Array | None = None) -> Array:
        rt = self._deadline if rt is None else jnp.minimum(rt, self._deadline)
        # Some trials of a design may have no deadline.
        endless, rt = rt == jnp.inf, jnp.where(rt == jnp.inf, 1, rt)
        value = self._once_begun(self._log_survival, rt, 0)
        if "lapse" in self.arguments:
            value = self._with_lapses(value, 1 - jnp.clip(rt / self._window, 0, 1))
        value = jnp.where(endless, -jnp.inf, value)
        if self.no_go is None:
            return value
        withheld = self._log_share(as_float(self.no_go), jnp.where(endless, jnp.inf, rt))
        return jnp.logaddexp(value, withheld)

    def _if_feasible(self, value: Array) -> Array:
        valid = self._in_domain() & (self.arguments["non_decision"] >= 0) & (self._deadline > 0)
        if "lapse" in self.arguments:
            valid &= (self.arguments["lapse"] >= 0) & (self.arguments["lapse"] <= 1)
        return jnp.where(valid, value, jnp.nan)

    def _given(self, data: PyTree) -> tuple[Array, Array]:
        if not isinstance(data, Mapping) or set(data) != {"choice", "rt"}:
            raise ValueError(
                f"{type(self).__name__} describes data {{'choice': ..., 'rt': ...}}, with one "
                "entry per trial. from_table(..., response=..., rt=...) makes them."
            )
        choice, rt = (as_float(as_array(data[k], f"data[{k!r}]")) for k in ("choice", "rt"))
        if not choice.shape == rt.shape == self.shape:
            raise ValueError(
                f"data have shapes {choice.shape} and {rt.shape}, but this {type(self).__name__} "
                f"describes {self.shape}. Give it a mask, with one entry per trial."
            )
        return choice, rt


def _by_accumulator(kind: str, arrays: dict[str, Array], names: set[str]) -> dict[str, Array]:
    """The named arrays with a last axis for accumulators, where they only had axes for trials."""
    if not arrays["drifts"].ndim:
        raise ValueError(f"{kind}: drifts needs a last axis, with one drift for each accumulator.")
    *trials, count = arrays["drifts"].shape
    rows = {tuple(trials), *(x.shape for name, x in arrays.items() if name not in names)}
    for name in sorted(names - {"drifts"}):
        shape = arrays[name].shape
        if shape[-1:] == (count,) and shape in rows and count > 1:
            raise ValueError(
                f"{kind}: with {count} trials and {count} accumulators, {name} could be for "
                "either. Give values[:, None] for trials, or values[None, :] for accumulators."
            )
        if shape[-1:] not in ((), (1,), (count,)):
            arrays[name] = arrays[name][..., None]
    return arrays
