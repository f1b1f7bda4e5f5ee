"""Choices crossed with bins of time, as the outcomes of a simulator."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import as_array, as_float, is_whole
from pbcm_jax.core.distributions.response_times.base import EARLY, NO_RESPONSE, ResponseTimes

_LONGEST = 60  # Seconds. Anything longer is taken for milliseconds.


class TimeBins:
    """Each choice in each bin of time is one outcome, and the last is no response in time.

    Args:
        edges: The time in seconds at which each bin ends, inclusively. The first begins at 0.
        choices: How many there are. They are coded from 0.

    Attributes:
        outcomes: `choices * len(edges) + 1`. Choice c in bin b is outcome `c * len(edges) + b`.
    """

    def __init__(self, edges: Any, choices: int = 2) -> None:
        self.edges, self.choices = as_array(edges, "TimeBins: edges") * 1.0, choices
        rising = self.edges.ndim == 1 and np.all(np.diff(self.edges, prepend=0) > 0)
        if not (rising and self.edges.size and self.edges[-1] <= _LONGEST):
            raise ValueError(
                f"TimeBins: edges must be rising times in seconds, above 0 and at most {_LONGEST}, "
                f"not {edges!r}. Give the end of each bin."
            )
        if not is_whole(choices, 1):
            raise ValueError(f"TimeBins: choices must be their number, not {choices!r}.")
        self.outcomes = choices * len(self.edges) + 1

    def __repr__(self) -> str:
        return f"TimeBins({self.edges.tolist()}, {self.choices})"

    def outcome(self, choice: Any, rt: Any) -> Array:
        """Each trial's outcome. Choice -1 is no response, and an invalid trial gives -1."""
        choice, rt = as_float(choice), as_float(rt)
        place = jnp.sum(rt[..., None] > as_float(self.edges), axis=-1)
        known = (choice >= 0) & (choice < self.choices) & (choice % 1 == 0) & (rt >= 0)
        code = jnp.where(
            place < len(self.edges), choice * len(self.edges) + place, self.outcomes - 1
        )
        silent = jnp.where(choice == NO_RESPONSE, self.outcomes - 1, -1)
        return jnp.where(known, code, silent).astype(int)

    def counts(self, choice: Any, rt: Any) -> np.ndarray:
        """How many of one cell's real trials had each outcome."""
        choice, rt = as_array(choice, "choice"), as_array(rt, "rt")
        if choice.shape != rt.shape or choice.ndim != 1:
            raise ValueError(
                f"choice and rt have shapes {choice.shape} and {rt.shape}. Give each one entry "
                "per trial of one cell."
            )
        codes = np.asarray(self.outcome(choice, rt))
        odd = (choice != NO_RESPONSE) & ((rt <= 0) | (rt > _LONGEST))
        for i in np.flatnonzero((codes < 0) | odd)[:1]:
            raise ValueError(
                f"Trial {i} has choice {choice[i]} and time {rt[i]}. Code choices from 0 to "
                f"{self.choices - 1}, or -1 for no response, and give times in seconds."
            )
        # A cell has one deadline, which is no sooner than its slowest time.
        end = min(self.edges[-1], np.max(rt, where=np.isfinite(rt), initial=0))
        for i in np.flatnonzero((choice == NO_RESPONSE) & (rt > 0) & (rt < EARLY * end))[:1]:
            raise ValueError(
                f"Trial {i} has choice -1, which means no response, and yet a time of {rt[i]}. "
                f"Code choices from 0 to {self.choices - 1}, or leave that time NaN."
            )
        return np.bincount(codes, minlength=self.outcomes)

    def probabilities(self, distribution: ResponseTimes) -> Array:
        """Of each outcome under a `Wiener`, an `LBA` or a race, whose trials stand for cells."""
        if distribution.n_choices != self.choices:
            raise ValueError(
                f"These bins are for {self.choices} choices, and the distribution has "
                f"{distribution.n_choices}."
            )
        by_edge = jax.vmap(distribution.cdf, (None, 0), -1)
        below = jax.vmap(by_edge, (0, None), -2)(jnp.arange(self.choices), as_float(self.edges))
        within = jnp.diff(below, prepend=0).reshape(*below.shape[:-2], -1)
        later = jnp.exp(distribution.log_survival(self.edges[-1]))[..., None]
        chances = jnp.concatenate([jnp.abs(within), later], axis=-1)  # Rounding can be negative.
        return chances / chances.sum(axis=-1, keepdims=True)
