"""Models of choices and their times that have no likelihood, and so are `Simulated`.

Data are counts of the outcomes of `bins`, with a row for each entry of `design["n"]`. Each
parameter is the same in every row until `vary` ties it to the design's conditions. Noise is 1.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.distributions.response_times.bins import TimeBins
from pbcm_jax.core.distributions.simulated import Simulated
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.model.spaces import Interval, Space

_NON_DECISION = Interval(0, 1)
_MOST_STEPS = 10_000
# A walk that is seen only between steps passes a boundary by this many of a step's standard
# deviations, on average (Broadie, Glasserman and Kou, 1997).
_OVERSHOOT = 0.5826

Advance = Callable[[Array, Array, Array], tuple[Array, Array]]


def leaky_accumulator(
    bins: TimeBins,
    *,
    inputs: Space = Interval(0, 10),
    leak: Space = Interval(0, 10),
    inhibition: Space = Interval(0, 10),
    threshold: Space = Interval(0.2, 4),
    non_decision: Space = _NON_DECISION,
    step: float = 0.01,
    effort: int = 1,
) -> Model:
    """The leaky competing accumulator (Usher and McClelland, 2001), with an input for each choice.

    From 0, each gains `(input - leak * x - inhibition * sum of the others) * step` and noise in a
    step, and never falls below 0. As in the literature, the step is part of the model.
    """
    steps = _steps(bins, step)

    def lca(p: Params, design: PyTree) -> Simulated:
        cells = _cells(design)
        drives = jnp.moveaxis(jnp.broadcast_to(p["inputs"], (*cells, bins.choices)), -1, 0)

        def advance(x: Array, noise: Array, time: Array) -> tuple[Array, Array]:
            drift = drives - p["leak"] * x - p["inhibition"] * (x.sum(axis=0) - x)
            x = jnp.maximum(x + drift * step + noise, 0)
            return x, x - p["threshold"]

        trial = _first_passage(
            advance, jnp.zeros(drives.shape), p["non_decision"], bins, step, steps
        )
        return Simulated(trial, design["n"], bins.outcomes, effort=effort)

    if isinstance(inputs, Interval):
        inputs = Interval(inputs.lower, inputs.upper, bins.choices)
    spaces = {"inputs": inputs, "leak": leak, "inhibition": inhibition, "threshold": threshold}
    return Model(lca, spaces | {"non_decision": non_decision}, name="LCA")


def collapsing_diffusion(
    bins: TimeBins,
    *,
    drift: Space = Interval(-8, 8),
    boundary: Space = Interval(0.4, 5),
    start: Space = Interval(0.2, 0.8),
    collapse: Space = Interval(0, 5),
    non_decision: Space = _NON_DECISION,
    step: float = 0.005,
    effort: int = 1,
) -> Model:
    """`Wiener`, with boundaries whose separation is `boundary * exp(-collapse * t)`.

    They close on their middle (Milosavljevic et al., 2010), and are drawn in to allow for the
    passages that happen within a step.
    """
    steps = _steps(bins, step)
    if bins.choices != 2:
        raise ValueError(f"A diffusion has 2 choices, and these bins have {bins.choices}.")

    def collapsing(p: Params, design: PyTree) -> Simulated:
        def advance(x: Array, noise: Array, time: Array) -> tuple[Array, Array]:
            x += p["drift"] * step + noise
            edge = p["boundary"] / 2 * jnp.exp(-p["collapse"] * time) - _OVERSHOOT * step**0.5
            return x, jnp.stack([-x - edge, x - edge])

        origin = jnp.broadcast_to((p["start"] - 0.5) * p["boundary"], _cells(design))
        trial = _first_passage(advance, origin, p["non_decision"], bins, step, steps)
        return Simulated(trial, design["n"], bins.outcomes, effort=effort)

    spaces = {"drift": drift, "boundary": boundary, "start": start, "collapse": collapse}
    return Model(collapsing, spaces | {"non_decision": non_decision}, name="collapsing diffusion")


def _steps(bins: Any, step: Any) -> int:
    if not isinstance(bins, TimeBins):
        raise TypeError(
            f"bins must be a TimeBins, such as TimeBins([0.4, 0.6, 1, 2]), not {bins!r}."
        )
    if not bins.edges[-1] / _MOST_STEPS <= step <= bins.edges[-1]:
        raise ValueError(
            f"step must be in seconds, and give from 1 to {_MOST_STEPS:,} steps up to the last "
            f"edge, {bins.edges[-1]:g}. It is {step!r}."
        )
    return math.ceil(bins.edges[-1] / step)


def _cells(design: PyTree) -> tuple[int, ...]:
    """Any column of the design has a value for each, and n may be one number for all."""
    if not isinstance(design, Mapping) or "n" not in design:
        raise ValueError("This model needs design['n'], the number of trials in each cell.")
    return jnp.broadcast_shapes(*map(jnp.shape, design.values()))


def _first_passage(
    advance: Advance, origin: Array, non_decision: Array, bins: TimeBins, step: float, steps: int
) -> Callable[[Array], Array]:
    """`advance(state, noise, time)` gives the next state, and each choice's lead on its end."""

    def trial(key: Array) -> Array:
        def turn(state: PyTree, row: PyTree) -> PyTree:
            x, choice, waited = state
            x, past = advance(x, row[0] * step**0.5, row[1])
            leader, best = jnp.zeros_like(choice), past[0]
            for i in range(1, len(past)):
                leader, best = jnp.where(past[i] > best, i, leader), jnp.maximum(past[i], best)
            choice = jnp.where((choice < 0) & (best >= 0), leader, choice)
            return (x, choice, waited + (choice < 0)), None

        one, other = jax.random.split(key)
        noise = jax.random.normal(one, (steps, *origin.shape), "float32")  # Twice as quick.
        cells = jax.eval_shape(advance, origin, noise[0], jnp.zeros(()))[1].shape[1:]
        start = origin, jnp.full(cells, -1, "int32"), jnp.zeros(cells, "int32")
        _, choice, waited = lax.scan(turn, start, (noise, step * jnp.arange(1, steps + 1)))[0]
        # Spread over its step, a time moves smoothly through the bins with the non-decision time.
        return bins.outcome(
            choice, non_decision + step * (waited + jax.random.uniform(other, cells))
        )

    return trial
