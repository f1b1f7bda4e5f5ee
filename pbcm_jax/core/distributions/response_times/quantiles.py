"""The G² of response times in bins between their quantiles (Ratcliff and Smith, 2004)."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, as_float, is_traced
from pbcm_jax.core.distributions.response_times.base import NO_RESPONSE, ResponseTimes
from pbcm_jax.core.model.varying import Factor

_PER_QUANTILE = 2  # A choice that was made less often than this in a condition has one bin.


class QuantileG2:
    """A `gof`, and a statistic for `predictive_check`: 2 Σ observed ln(observed / expected).

    In each condition, each choice's times are binned at their own quantiles. A choice with fewer
    than two responses per quantile has one bin, and so have the trials without a response.

    Args:
        by: The design's key for the conditions, or several keys. The trials of a condition must
            have one distribution.
        levels: The number of codes, from 0, that each key has.
    """

    __name__ = "quantile G²"

    def __init__(
        self,
        by: str | Sequence[str] = (),
        levels: int | Sequence[int] = (),
        quantiles: Sequence[float] = (0.1, 0.3, 0.5, 0.7, 0.9),
    ) -> None:
        keys, counts = [by] if isinstance(by, str) else list(by), np.atleast_1d(levels).tolist()
        if len(keys) != len(counts):
            raise ValueError(
                "QuantileG2 needs each key's number of levels, as in QuantileG2('stimulus', 2)."
            )
        self.factors = [
            Factor.checked(*pair, "QuantileG2") for pair in zip(keys, counts, strict=True)
        ]
        self.quantiles = np.asarray(quantiles, float)
        if self.quantiles.ndim != 1 or not np.all(np.diff([0, *self.quantiles, 1]) > 0):
            raise ValueError(f"quantiles must rise from above 0 to below 1, not {quantiles!r}.")

    def __call__(self, distribution: Any, data: PyTree, design: PyTree) -> Array:
        """NaN if the distribution is infeasible, or differs within a condition."""
        members, typical = self._conditions(distribution, design)
        choices = jnp.arange(distribution.n_choices)[:, None]
        cells = members & (data["choice"] == choices[..., None])  # Choice, condition, trial.
        times = lax.stop_gradient(as_float(data["rt"]))
        edges, observed = _binned(cells, times, as_float(self.quantiles))
        chances = jnp.diff(typical.cdf(choices, edges), axis=0, prepend=0)
        total = _deviance(observed, chances * members.sum(axis=1))
        if "deadline" in typical.arguments:
            silent = jnp.sum(members & (data["choice"] == NO_RESPONSE), axis=1)
            chance = jnp.exp(typical.log_density(NO_RESPONSE, 0))
            total += _deviance(silent, chance * members.sum(axis=1))
        return jnp.where(
            self.is_alike(distribution, design) & distribution.feasible(), total, jnp.nan
        )

    def is_alike(self, distribution: Any, design: PyTree) -> Array:
        """Whether each trial that counts is in a condition, and like the others there."""
        members, _ = self._conditions(distribution, design)
        rows = distribution.conditions()
        first = members.argmax(axis=1)[members.argmax(axis=0)]
        same = ~jnp.any((rows < rows[first]) | (rows > rows[first]), axis=1)
        return jnp.all(same & members.any(axis=0) | ~distribution.counted)

    def check(self, design: PyTree) -> None:
        for factor in self.factors:
            if not isinstance(design, Mapping) or factor.by not in design:
                raise ValueError(f"QuantileG2 names {factor.by!r}, which is no key of the design.")
            if not is_traced(design):
                factor.check(design, "QuantileG2")

    def _conditions(self, distribution: Any, design: PyTree) -> tuple[Array, ResponseTimes]:
        """(conditions, trials): which belong together. And the distribution of one of each."""
        if not isinstance(distribution, ResponseTimes) or len(distribution.shape) != 1:
            raise TypeError(
                "QuantileG2 needs a Wiener, LBA or RacingDiffusion over one row of trials. For a "
                "Sequential, give predictive_check a statistic of your own."
            )
        members = distribution.counted[None]
        for by, levels in self.factors:
            members = members[:, None] & (design[by] == jnp.arange(levels)[:, None])
            members = members.reshape(-1, *distribution.shape)
        first = jnp.where(
            members.any(axis=1), members.argmax(axis=1), distribution.counted.argmax()
        )
        return members, distribution.of_trials(first)


def _binned(cells: Array, times: Array, quantiles: Array) -> tuple[Array, Array]:
    """Each cell's upper edges and counts, with bins along a new first axis."""
    flat = cells.reshape(-1, len(times))
    sizes, cell = flat.sum(axis=1), jnp.where(flat.any(axis=0), flat.argmax(axis=0), len(flat))
    ordered = lax.sort((cell, times), num_keys=2)[1]
    places = jnp.cumsum(sizes) - sizes + quantiles[:, None] * (sizes - 1)
    low, high = (ordered[jnp.clip(f(places), 0).astype(int)] for f in (jnp.floor, jnp.ceil))
    enough = sizes >= _PER_QUANTILE * len(quantiles)
    edges = jnp.where(enough, low + (high - low) * (places % 1), jnp.inf)
    edges = jnp.concatenate([edges, jnp.full((1, len(flat)), jnp.inf)])
    observed = jnp.diff(jnp.sum(flat & (times <= edges[..., None]), axis=-1), axis=0, prepend=0)
    return edges.reshape(-1, *cells.shape[:2]), observed.reshape(-1, *cells.shape[:2])


def _deviance(observed: Array, expected: Array) -> Array:
    ratio = jnp.where(observed > 0, expected / jnp.maximum(observed, 1), 1)
    possible = ratio > 0
    return (
        2 * jnp.where(possible, -observed * jnp.log(jnp.where(possible, ratio, 1)), jnp.inf).sum()
    )
