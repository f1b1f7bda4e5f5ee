"""A model's named parameters as one vector of coordinates."""

from collections.abc import Mapping
from typing import Any, TypeGuard

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pbcm_jax.core.arrays import as_float, epsilon
from pbcm_jax.core.model.spaces import Ordered, Space


class Coordinates:
    """The product of a model's spaces: a box in which some runs of coordinates sum to 1."""

    def __init__(self, spaces: Mapping[str, Space]) -> None:
        self.spaces = spaces
        self.slices: dict[str, slice] = {}
        self.size = 0
        for name, space in spaces.items():
            self.slices[name] = slice(self.size, self.size + space.n_coordinates)
            self.size += space.n_coordinates
        self.simplices = [self.slices[name] for name in spaces if spaces[name].on_simplex]
        boxes = [space.box() for space in spaces.values()]
        self.lower = _join([lower for lower, _ in boxes])
        self.upper = _join([upper for _, upper in boxes])

    def decode(self, x: Array) -> dict[str, Array]:
        return {name: space.decode(x[self.slices[name]]) for name, space in self.spaces.items()}

    def encode(self, params: Mapping[str, Any]) -> Array:
        """The coordinates of the nearest point of the spaces."""
        return _join([s.encode(s.project(params[name])) for name, s in self.spaces.items()])

    @property
    def owners(self) -> list[str]:
        """The name behind each of the `values`."""
        return [name for name, space in self.spaces.items() for _ in range(_n_values(space))]

    def values(self, x: Array) -> Array:
        """The free parameters on their own scales, which the gaps of an `Ordered` are not."""
        parts = ((space, x[self.slices[name]]) for name, space in self.spaces.items())
        return _join([space.decode(part) if _by_gaps(space) else part for space, part in parts])

    def ranges(self) -> tuple[Array, Array]:
        """The bounds on the `values`."""
        boxes = [
            tuple(jnp.full(s.shape, bound) for bound in (s.lower, s.upper))
            if _by_gaps(s)
            else s.box()
            for s in self.spaces.values()
        ]
        return _join([lower for lower, _ in boxes]), _join([upper for _, upper in boxes])

    def from_values(self, values: Array) -> Array:
        """Coordinates from any `values` within their ranges."""
        ends = np.cumsum([_n_values(space) for space in self.spaces.values()])
        parts = zip(self.spaces.values(), jnp.split(values, ends[:-1]), strict=True)
        return self.normalise(
            _join([s.encode(jnp.sort(v)) if _by_gaps(s) else v for s, v in parts])
        )

    def project(self, x: Array) -> Array:
        """The nearest valid coordinates."""
        inside = jnp.where(x < self.lower, self.lower, jnp.where(x > self.upper, self.upper, x))
        for run in self.simplices:
            inside = inside.at[run].set(optax.projections.projection_simplex(x[run]))
        return inside

    def normalise(self, x: Array) -> Array:
        """Rescale each simplex to sum to 1, along the first axis."""
        for run in self.simplices:
            x = x.at[run].set(x[run] / x[run].sum(axis=0, keepdims=True))
        return x

    def largest(self, x: Array) -> Array:
        """Which of (coordinates, lanes) is the largest of its simplex."""
        chosen = jnp.zeros(x.shape, bool)
        for run in self.simplices:
            place = jnp.argmax(x[run], axis=0, keepdims=True)
            chosen = chosen.at[run].set(jnp.arange(run.stop - run.start)[:, None] == place)
        return chosen

    def ulp(self, x: Array) -> Array:
        """The least change that survives decoding, along the first axis."""
        for name, space in self.spaces.items():
            if isinstance(space, Ordered) and space.on_simplex:
                run = self.slices[name]
                x = x.at[run].set(jnp.cumsum(x[run], axis=0))
        return epsilon() * jnp.abs(x)

    def free_part(self, x: Array, gradient: Array) -> Array:
        """The gradient without what presses against a bound or off a simplex."""
        for run in self.simplices:
            gradient = gradient.at[run].add(-jnp.sum(x[run] * gradient[run]))
        blocked = jnp.where(gradient > 0, x <= self.lower, x >= self.upper)
        return jnp.where(blocked, 0, gradient)

    def on_bound(self, x: Array) -> Array:
        """Whether a free parameter lies on a bound, a tie or a face of a simplex."""
        return jnp.any((x <= self.lower) | (x >= self.upper))


def valid_points(space: Coordinates, points: np.ndarray) -> np.ndarray:
    """Rows of coordinates on the host, clipped to the box and rescaled to each simplex."""
    points = np.clip(points, np.asarray(space.lower), np.asarray(space.upper))
    for run in space.simplices:
        points[:, run] += points[:, run].sum(axis=1, keepdims=True) == 0
        points[:, run] /= points[:, run].sum(axis=1, keepdims=True)
    return points


def _by_gaps(space: Space) -> TypeGuard[Ordered]:
    return isinstance(space, Ordered) and space.n_coordinates > 0


def _n_values(space: Space) -> int:
    return space.shape[0] if _by_gaps(space) else space.n_coordinates


def _join(parts: list[Array]) -> Array:
    return as_float(jnp.concatenate([jnp.zeros(0), *parts]))
