"""Parameter spaces. Solvers see each through coordinates that lie in a box or on a simplex."""

from abc import ABC, abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pbcm_jax.core.arrays import as_array, as_float, is_traced, is_whole
from pbcm_jax.core.tree import Node

_DISTANT = 1e6


class Space(Node, ABC):
    """The set of values that one named parameter may take."""

    shape: tuple[int, ...]
    bounded: bool
    on_simplex: bool
    n_coordinates: int

    @property
    def n_free(self) -> int:
        return self.n_coordinates - self.on_simplex

    @abstractmethod
    def project(self, value: Any) -> Array:
        """The nearest point of the space."""

    @abstractmethod
    def contains(self, value: Any) -> bool:
        """Whether a concrete value lies in the space."""

    @abstractmethod
    def encode(self, value: Array) -> Array:
        """The coordinates of a point of the space."""

    @abstractmethod
    def decode(self, coordinates: Array) -> Array:
        """The point with these coordinates."""

    def box(self) -> tuple[Array, Array]:
        """The bounds on each coordinate."""
        return jnp.zeros(self.n_coordinates), jnp.ones(self.n_coordinates)

    def spread(self, shares: Array) -> Array:
        """A uniform draw from a bounded space, given one from [0, 1) for each coordinate."""
        # Normalised exponentials are uniform on a simplex, as the gaps of sorted uniforms are.
        return self.decode(-jnp.log1p(-shares))


def _bounds(kind: str, lower: Any, upper: Any) -> tuple[Any, Any]:
    lower, upper = as_array(lower, f"{kind}: lower") * 1.0, as_array(upper, f"{kind}: upper") * 1.0
    if is_traced((lower, upper)):
        return lower, upper
    if np.isnan(lower).any() or np.isnan(upper).any():
        raise ValueError(f"{kind}: a bound is NaN. Give numbers, or inf for no bound.")
    if np.any(lower > upper):
        raise ValueError(f"{kind}: lower ({lower}) is above upper ({upper}). Swap the bounds.")
    if np.any(lower == np.inf) or np.any(upper == -np.inf):
        raise ValueError(f"{kind}: no number lies between {lower} and {upper}. Widen the bounds.")
    return lower, upper


def _is_finite(bound: Any) -> bool:
    return is_traced(bound) or bool(np.isfinite(bound).all())


def _checked_size(kind: str, size: int) -> int:
    if not is_whole(size, 1):
        raise ValueError(f"{kind}: size must be a whole number of at least 1, not {size!r}.")
    return int(size)


def _show(bound: Any) -> str:
    if isinstance(bound, np.ndarray | np.floating):
        return f"{bound:g}" if bound.ndim == 0 else str(bound.tolist())
    return str(bound)


class Interval(Space):
    """A box: `lower <= value <= upper`, for a scalar or an array of the given `shape`.

    Bounds may be arrays. Equal bounds fix the value, which then is no free parameter.
    A bound may be infinite if the model has a `start`.
    """

    _leaves = ("lower", "upper")
    _static = ("shape", "bounded", "_free")
    on_simplex = False

    def __init__(self, lower: Any, upper: Any, shape: int | tuple[int, ...] = ()) -> None:
        self.lower, self.upper = _bounds("Interval", lower, upper)
        sizes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
        shapes = np.shape(self.lower), np.shape(self.upper)
        try:
            self.shape = np.broadcast_shapes(*shapes, sizes)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"Interval: shape={shape!r} must be whole numbers that agree with the shapes of "
                f"the bounds, {shapes[0]} and {shapes[1]}."
            ) from error
        self.bounded = _is_finite(self.lower) and _is_finite(self.upper)
        free = True if is_traced((self.lower, self.upper)) else self.lower < self.upper
        self._free = tuple(np.flatnonzero(np.broadcast_to(free, self.shape)).tolist())

    def __repr__(self) -> str:
        shape = f", shape={self.shape}" if self.shape else ""
        return f"Interval({_show(self.lower)}, {_show(self.upper)}{shape})"

    @property
    def n_coordinates(self) -> int:  # type: ignore[override]
        return len(self._free)

    def _flat(self, value: Any) -> Array:
        return jnp.broadcast_to(as_float(value), self.shape).ravel()

    def project(self, value: Any) -> Array:
        return jnp.clip(*(self._flat(x) for x in (value, self.lower, self.upper))).reshape(
            self.shape
        )

    def contains(self, value: Any) -> bool:
        return bool(np.all(np.isfinite(value) & (value >= self.lower) & (value <= self.upper)))

    def encode(self, value: Array) -> Array:
        flat = self._flat(value)
        return flat if len(self._free) == flat.size else flat[np.array(self._free, int)]

    def decode(self, coordinates: Array) -> Array:
        if len(self._free) < np.prod(self.shape):
            coordinates = self._flat(self.lower).at[np.array(self._free, int)].set(coordinates)
        return coordinates.reshape(self.shape)

    def box(self) -> tuple[Array, Array]:
        return self.encode(self.lower), self.encode(self.upper)

    def spread(self, shares: Array) -> Array:
        lower, upper = self.box()
        return self.decode(lower + (upper - lower) * shares)


class Ordered(Space):
    """A non-decreasing vector: `lower <= value[0] <= ... <= value[size - 1] <= upper`.

    Ties are reachable. A bound may be infinite if the model has a `start`.
    """

    # The coordinates are the gaps between neighbours, so a tie is a coordinate at zero.
    # Between finite bounds the size + 1 gaps are shares of the range, and lie on a simplex.
    # A gap from a very distant bound would leave values near zero no digits, so such a bound
    # anchors nothing, and values that pass it are clipped.
    _leaves = ("lower", "upper")
    _static = ("shape", "bounded", "on_simplex", "n_coordinates", "_from_lower", "_from_upper")

    def __init__(self, lower: Any, upper: Any, size: int) -> None:
        if np.ndim(lower) or np.ndim(upper):
            raise ValueError("Ordered: lower and upper must be single numbers, not arrays.")
        self.lower, self.upper = _bounds("Ordered", lower, upper)
        self.shape = (_checked_size("Ordered", size),)
        self.bounded = _is_finite(self.lower) and _is_finite(self.upper)
        self._from_lower = is_traced(self.lower) or bool(self.lower > -_DISTANT)
        near = self._from_lower or is_traced(self.upper) or bool(self.upper < _DISTANT)
        self._from_upper = near and _is_finite(self.upper)
        fixed = not is_traced((self.lower, self.upper)) and bool(self.lower == self.upper)
        self.on_simplex = self._from_lower and self._from_upper and not fixed
        self.n_coordinates = 0 if fixed else self.shape[0] + self.on_simplex

    def __repr__(self) -> str:
        return f"Ordered({_show(self.lower)}, {_show(self.upper)}, {self.shape[0]})"

    def project(self, value: Any) -> Array:
        # Isotonic regression by the max-min formula over the means of all runs of entries.
        value = jnp.broadcast_to(as_float(value), self.shape)
        first, last = np.indices(self.shape * 2)
        sums = jnp.cumsum(jnp.where(last >= first, value[None, :], 0), axis=1)
        means = sums / np.maximum(last - first + 1, 1)
        least = jax.lax.cummin(means, axis=1, reverse=True)
        isotonic = jnp.where(last >= first, least, -jnp.inf).max(axis=0)
        return jnp.clip(isotonic, self.lower, self.upper)

    def contains(self, value: Any) -> bool:
        value = np.broadcast_to(value, self.shape)
        return bool(
            np.isfinite(value).all() and np.all(np.diff([self.lower, *value, self.upper]) >= 0)
        )

    def encode(self, value: Array) -> Array:
        if not self.n_coordinates:
            return jnp.zeros(0)
        if self.on_simplex:
            gaps = jnp.diff(value, prepend=self.lower, append=self.upper)
            return gaps / gaps.sum()
        if self._from_upper:
            return jnp.diff(value, append=self.upper)
        return jnp.diff(value, prepend=self.lower if self._from_lower else 0.0)

    def decode(self, coordinates: Array) -> Array:
        if not self.n_coordinates:
            return jnp.full(self.shape, as_float(self.lower))
        if self._from_upper and not self._from_lower:
            value = self.upper - _running_sum(coordinates[::-1])[::-1]
            return jnp.where(value < self.lower, self.lower, value)
        sums = _running_sum(coordinates)
        if not self.on_simplex:
            value = sums + (self.lower if self._from_lower else 0.0)
            return jnp.where(value > self.upper, self.upper, value)
        value = self.lower + (self.upper - self.lower) * (sums[:-1] / sums[-1])
        # Rounding must not carry a value past the bound, nor leave it short when no gap is left.
        on_top = (value > self.upper) | (sums[:-1] == sums[-1])
        held = jax.lax.stop_gradient
        return jnp.where(on_top, held(self.upper) + (value - held(value)), value)

    def box(self) -> tuple[Array, Array]:
        if self.on_simplex or not self.n_coordinates:
            return super().box()
        lower, upper = jnp.zeros(self.shape), jnp.full(self.shape, self.upper - self.lower)
        if self._from_lower or self._from_upper:
            return lower, upper
        return lower.at[0].set(self.lower), upper.at[0].set(self.upper)

    def spread(self, shares: Array) -> Array:
        if self.on_simplex or not self.n_coordinates:
            return super().spread(shares)
        return self.lower + (self.upper - self.lower) * jnp.sort(shares)


def _running_sum(gaps: Array) -> Array:
    """`cumsum` strictly from left to right, so that rounding keeps ties and order exact."""
    sums = [gaps[0]]
    for i in range(1, len(gaps)):
        sums.append(sums[-1] + gaps[i])
    return jnp.stack(sums)


class Simplex(Space):
    """`size` non-negative numbers that sum to 1, and so `size - 1` free parameters."""

    _static = ("shape", "n_coordinates")
    bounded = True
    on_simplex = True

    def __init__(self, size: int) -> None:
        self.n_coordinates = _checked_size("Simplex", size)
        self.shape = (self.n_coordinates,)

    def __repr__(self) -> str:
        return f"Simplex({self.n_coordinates})"

    def project(self, value: Any) -> Array:
        return optax.projections.projection_simplex(jnp.broadcast_to(as_float(value), self.shape))

    def contains(self, value: Any) -> bool:
        value = np.broadcast_to(value, self.shape)
        return bool(np.all(value >= 0) and abs(value.sum() - 1) < 1e-6)

    def encode(self, value: Array) -> Array:
        return value

    def decode(self, coordinates: Array) -> Array:
        return coordinates / coordinates.sum()
