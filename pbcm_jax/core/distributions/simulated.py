"""A distribution that is known only by its simulator."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import as_float, is_traced, is_whole
from pbcm_jax.core.closure import Closure, fingerprint
from pbcm_jax.core.distributions.discrete import whole_trials
from pbcm_jax.core.keys import key_shape
from pbcm_jax.core.tangents import DISCRETE_SAMPLE, without_gradient

MOST_PROBABILITIES = 2048  # Cells times outcomes.
_TOGETHER = 8  # Trials of one data set.


class NoLikelihood(ValueError):
    """A model was asked for a likelihood that JAX can differentiate, and has none."""


class Simulated:
    """Counts of `n` trials in each cell, from a JAX simulator with no known likelihood.

    Data are as for `Multinomial`, with outcomes on the last axis. They are always drawn from the
    simulator. Fits use probabilities that are learnt from it, and checked against it.

    Args:
        trial: A function of a key, which gives one trial's outcome for each cell.
        n: The trials in each cell.
        outcomes: How many there are. They are coded from 0.
        effort: Above 1, allows so many times more simulation, and aims at a smaller error.
    """

    def __init__(
        self, trial: Callable[[Array], Any], n: Any, outcomes: int, *, effort: int = 1
    ) -> None:
        if not callable(trial):
            raise TypeError("Simulated: trial must be a function key -> one outcome per cell.")
        for name, value, least in ("outcomes", outcomes, 2), ("effort", effort, 1):
            if not is_whole(value, least):
                raise TypeError(
                    f"Simulated: {name} must be a plain whole number of at least {least}, not "
                    f"{value!r}. It cannot come from the design's values, only from their shapes."
                )
        self.trial, self.n = trial, whole_trials(n)
        self.outcomes, self.effort = int(outcomes), int(effort)

    @functools.cached_property
    def _closure(self) -> Closure:
        traces = [Closure(self._one_hot, key_shape()) for _ in range(2)]
        known = jax.tree.map(lambda leaf: 0 if is_traced(leaf) else leaf, traces)
        (uses_key,) = inputs_read(jax.make_jaxpr(traces[0])(key_shape()).jaxpr)
        if not uses_key or fingerprint(known[0]) != fingerprint(known[1]):
            raise ValueError(
                "Simulated: trial does not use its key for all its random numbers. Draw them with "
                "jax.random, since JAX would run NumPy's only once."
            )
        return traces[0]

    def _one_hot(self, key: Array) -> Array:
        outcome = jnp.asarray(self.trial(key))
        sizes = zip(self.n.shape[::-1], outcome.shape[::-1], strict=False)
        if self.n.ndim > outcome.ndim or any(size not in (1, own) for size, own in sizes):
            raise ValueError(
                f"Simulated: trial gives shape {outcome.shape}, and n has shape {self.n.shape}. "
                "Give one outcome per cell, each from noise of its own."
            )
        if outcome.size * self.outcomes > MOST_PROBABILITIES:
            raise ValueError(
                f"Simulated: {outcome.size:,} cells of {self.outcomes:,} outcomes are over the "
                f"limit of {MOST_PROBABILITIES:,} probabilities. Pool the trials of each condition."
            )
        return outcome[..., None] == jnp.arange(self.outcomes, dtype="int32")

    def one_hot(self, key: Array) -> Array:
        """One trial in each cell. A cell whose code is none of the outcomes has no True."""
        return without_gradient(self._closure, DISCRETE_SAMPLE)(key)

    def sample(self, key: Array) -> Array:
        """One data set, which is NaN if any trial gives a code that is none of the outcomes."""
        shape = jax.eval_shape(self._closure, key).shape
        n = jnp.broadcast_to(without_gradient(self.n, DISCRETE_SAMPLE), shape[:-1])

        def add(batch: Array, counts: Array) -> Array:
            numbers = batch * _TOGETHER + jnp.arange(_TOGETHER)
            trials = jax.vmap(
                lambda i: self.one_hot(jax.random.fold_in(key, i)) & (i < n)[..., None]
            )
            return counts + trials(numbers).sum(axis=0, dtype=counts.dtype)

        batches = jnp.ceil(jnp.nan_to_num(n.max(), posinf=0) / _TOGETHER).astype(int)
        counts = lax.fori_loop(0, batches, add, jnp.zeros(shape, int))
        return jnp.where(jnp.all(counts.sum(axis=-1) == n), as_float(counts), jnp.nan)

    @property
    def mean(self) -> NoReturn:
        """It is learnt with the likelihood, so a fit by RMSD takes the same route."""
        self.log_prob(None)

    def log_prob(self, data: Any) -> NoReturn:
        raise NoLikelihood(
            "A Simulated distribution has no likelihood, and the one that is learnt for fits is "
            "not exact enough for derivatives, FIA or the evidence. It works in runs, fit_many and "
            "fit, outside jit, vmap and grad, as the whole of what a model returns."
        )


def inputs_read(jaxpr: Any) -> list[bool]:
    """Which inputs its outputs may depend on."""
    live = set(map(id, jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if not live.isdisjoint(map(id, equation.outvars)):
            live.update(map(id, equation.invars))
    return [id(atom) in live for atom in jaxpr.invars]
