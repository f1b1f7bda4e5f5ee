"""A model's parameters as one unconstrained vector, for integrating over them.

A point `z` gives logits, and those give the parameters. On the logit scale a volume that sits hard
against a bound is spread out, and easy to sample.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import log_sigmoid, sigmoid, softplus

from pbcm_jax.core.arrays import as_float, epsilon
from pbcm_jax.core.model.model import Params
from pbcm_jax.core.model.spaces import Interval, Ordered, Simplex, Space

_CENTRE = 4.0  # Logits up to this size have depth 0 or less.


class Unconstrained:
    """One logit per free parameter: its place in its range, or its share of a simplex's rest."""

    def __init__(self, spaces: Mapping[str, Space]) -> None:
        self.spaces = spaces
        self.owners = [name for name, space in spaces.items() for _ in range(space.n_free)]
        self.size = len(self.owners)
        ends = np.cumsum([0, *(space.n_free for space in spaces.values())]).tolist()
        self.slices = {name: slice(*ends[i : i + 2]) for i, name in enumerate(spaces)}
        free = {name: space for name, space in spaces.items() if space.n_free}
        self.ordered = [self.slices[name] for name in free if isinstance(free[name], Ordered)]
        self.lower, self.upper, self.rivals = (
            jnp.concatenate([as_float(part) for part in parts])
            for parts in zip(([], [], []), *map(_ranges, free.values()), strict=True)
        )

    def logits(self, z: Array) -> tuple[Array, Array]:
        """The logits at `z`, and the log determinant of that map."""
        stretch = as_float(0)
        for run in self.ordered:
            first, rises = z[run][:1], z[run][1:]
            stretch += log_sigmoid(rises).sum()
            z = z.at[run].set(jnp.cumsum(jnp.concatenate([first, softplus(rises)])))
        return z, stretch

    def depths(self, logits: Array) -> Array:
        """How far out each logit lies: 1 where rounding begins to merge it with a bound."""
        reach = jnp.maximum(jnp.abs(self.lower), jnp.abs(self.upper)) / (self.upper - self.lower)
        limits = -jnp.log(2 * epsilon() * jnp.where(reach > 1, reach, 1))
        return (jnp.abs(logits) - _CENTRE) / jnp.maximum(limits - _CENTRE, _CENTRE)

    def within(self, logits: Array, depth: Array | float = 1) -> Array:
        """The logits, drawn in together as far as needed for none to lie beyond this depth."""
        centre = jnp.clip(logits, -_CENTRE, _CENTRE)
        return centre + (logits - centre) / jnp.maximum(self.depths(logits).max() / depth, 1)

    def params(self, logits: Array) -> Params:
        has_lower, has_upper = jnp.isfinite(self.lower), jnp.isfinite(self.upper)
        lower, upper = jnp.where(has_lower, self.lower, 0), jnp.where(has_upper, self.upper, 0)
        # Measuring from the nearer bound keeps the digits of the value and of its slope.
        inset = (upper - lower) * sigmoid(jnp.where(logits < 0, logits, -logits))
        between = jnp.where(logits < 0, lower + inset, upper - inset)
        open_ended = lower + upper + has_lower * jnp.exp(logits) - has_upper * jnp.exp(-logits)
        values = jnp.where(has_lower | has_upper, open_ended, jnp.sinh(logits))
        values = jnp.where(has_lower & has_upper, between, values)
        params = {}
        for name, space in self.spaces.items():
            run = self.slices[name]
            if isinstance(space, Simplex):
                rest = jnp.append(0, jnp.cumsum(log_sigmoid(-logits[run])))
                params[name] = jnp.exp(rest + jnp.append(log_sigmoid(logits[run]), 0))
            else:
                ordered = isinstance(space, Ordered) and space.n_free
                params[name] = values[run] if ordered else space.decode(values[run])
        return params

    def near(self, params: Params, margin: float) -> Array:
        """A point at these parameters, but a share `margin` of each range from bounds and ties."""
        values, rests = [jnp.zeros(0)], [jnp.zeros(0)]
        for name, space in self.spaces.items():
            if space.n_free:
                value = space.encode(params[name]) if isinstance(space, Interval) else params[name]
                values.append(value[: space.n_free])
                rest = jnp.cumsum(value[::-1])[::-1][1:]
                rests.append(
                    rest if isinstance(space, Simplex) else jnp.full(space.n_free, jnp.nan)
                )
        value, rest = as_float(jnp.concatenate(values)), as_float(jnp.concatenate(rests))
        floor = margin * jnp.nan_to_num(self.upper - self.lower, posinf=1)
        gaps = jnp.stack([value - self.lower, jnp.where(jnp.isnan(rest), self.upper - value, rest)])
        below, above = jnp.where(jnp.isfinite(gaps), jnp.log(jnp.maximum(gaps, floor[None])), 0)
        logits = jnp.where(jnp.isfinite(gaps).any(axis=0), below - above, jnp.arcsinh(value))
        return self._point(logits, margin)

    def _point(self, logits: Array, least_rise: float) -> Array:
        for run in self.ordered:
            rising = jnp.sort(logits[run])
            rises = _inverse_softplus(jnp.maximum(jnp.diff(rising), least_rise))
            logits = logits.at[run].set(jnp.append(rising[0], rises))
        return logits

    def draw(self, key: Array) -> Array:
        """A point from the reference distribution, which is uniform on bounded spaces."""
        logits = _inverse_softplus(jax.random.exponential(key, (self.size,)) / self.rivals)
        return self._point(logits, epsilon())

    def log_reference(self, z: Array) -> Array:
        """The log density of `draw`."""
        logits, stretch = self.logits(z)
        each = jnp.log(self.rivals) + log_sigmoid(logits) + self.rivals * log_sigmoid(-logits)
        orders = sum(math.lgamma(run.stop - run.start + 1) for run in self.ordered)
        return each.sum() + stretch + orders


def _ranges(space: Any) -> tuple[Any, ...]:
    """Each free parameter's bounds, and how many others compete for its range."""
    ones = np.ones(space.n_free)
    if isinstance(space, Simplex):
        return 0 * ones, ones, np.arange(space.n_free, 0, -1)
    if isinstance(space, Ordered):
        return space.lower * ones, space.upper * ones, ones
    return *space.box(), ones


def _inverse_softplus(x: Array) -> Array:
    x = jnp.maximum(x, epsilon())
    return x + jnp.log(-jnp.expm1(-x))
