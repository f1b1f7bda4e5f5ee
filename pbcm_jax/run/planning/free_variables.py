"""The variables of a design that a search may move, and the scales that it moves them on."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import PyTree, as_arrays
from pbcm_jax.core.closure import Closure, run
from pbcm_jax.core.crossfit.draws import trials_of
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.coordinates import Coordinates
from pbcm_jax.core.model.model import Model
from pbcm_jax.core.model.spaces import Interval, Ordered, Simplex, Space

_INSET = 2e-3


class FreeVariables:
    """Sees each free variable through coordinates between 0 and 1."""

    def __init__(self, design: Any, free: Any, models: Sequence[Model]) -> None:
        self.given = as_arrays(design, "design")
        if not (isinstance(self.given, dict) and isinstance(free, Mapping) and free):
            raise TypeError(
                "design must be a dict, and free must map some of its keys to spaces, as in "
                "{'t': Interval(1, 100)}."
            )
        self.spaces = {name: _checked(name, space, self.given) for name, space in free.items()}
        self.values = {name: np.asarray(self.given[name], float) for name in free}
        self.design = inputs.as_design(self.given | self.values, models)
        self.coordinates = Coordinates({k: _unit_space(s) for k, s in self.spaces.items()})
        self.start = self.coordinates.encode({name: self._share(name) for name in free})
        self._trials_per_unit = _trials_per_unit(self.design, self.values, models[0])

    @property
    def moves_trials(self) -> bool:
        return any(scale.any() for scale in self._trials_per_unit.values())

    def _warp(self, name: str) -> tuple[Any, Any, Any]:
        """The scale is asinh(value / knee): linear below the knee, and logarithmic above it.

        Lags and intensities need steps in proportion to their size, down to the least in use.
        """
        space: Any = self.spaces[name]
        positive = self.values[name][self.values[name] > 0]
        knee = np.max(space.upper - space.lower)
        if np.all(space.lower >= 0) and positive.size:
            knee = positive.min()
        return knee, np.arcsinh(space.lower / knee), np.arcsinh(space.upper / knee)

    def _share(self, name: str) -> np.ndarray:
        value = self.values[name]
        if isinstance(self.spaces[name], Simplex):
            return value / value.sum()
        knee, low, high = self._warp(name)
        return (np.arcsinh(value / knee) - low) / np.where(high > low, high - low, 1)

    def at(self, x: Array, *, inset: bool = True) -> dict[str, Array]:
        """The free variables at these coordinates.

        The inset keeps them just off their bounds, where a slope may be infinite. A share is
        always kept off 0, where there would be no data.
        """
        values = {}
        for name, share in self.coordinates.decode(x).items():
            if isinstance(self.spaces[name], Simplex):
                total = float(self.values[name].sum())
                values[name] = total * (share + _INSET / share.size) / (1 + _INSET)
                continue
            knee, low, high = (np.broadcast_to(part, share.shape) for part in self._warp(name))
            share = (share + _INSET / 2) / (1 + _INSET) if inset else share
            values[name] = knee * jnp.sinh(low + (high - low) * share)
        return values

    def finished(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The user's design with these values, kept in their spaces and to whole trials."""
        design = dict(self.given)
        for name, space in self.spaces.items():
            value, scale = np.asarray(values[name], float), self._trials_per_unit[name]
            if isinstance(space, Simplex):
                value = value * (self.values[name].sum() / value.sum())
            else:
                value = np.clip(value, space.lower, space.upper)  # type: ignore[attr-defined]
            whole = _rounded(value * scale, space, scale)
            design[name] = np.where(scale > 0, whole / np.where(scale > 0, scale, 1), value)
        return design


def _checked(name: str, space: Any, design: dict[str, Any]) -> Space:
    label = f"free[{name!r}]"
    if not isinstance(design.get(name), np.ndarray):
        raise ValueError(
            f"free names {name!r}, which is no array among the design's {list(design)}."
        )
    value = design[name]
    if not isinstance(space, Space) or not space.bounded or not space.n_free:
        raise ValueError(
            f"{label} is {space!r}. Give a Simplex, or an Interval or Ordered with finite bounds "
            "and room to move."
        )
    if isinstance(space, Interval) and space.shape == ():
        space = Interval(space.lower, space.upper, value.shape)
    if space.shape != value.shape:
        raise ValueError(
            f"{label} has shape {space.shape}, but design[{name!r}] has shape {value.shape}. "
            "Give the design a starting value for each entry."
        )
    shares = isinstance(space, Simplex) and value.sum() > 0
    if not space.contains(value / value.sum() if shares else value):
        raise ValueError(
            f"design[{name!r}] starts at {value}, outside {space}. Change it, or widen {label}."
        )
    return space


def _unit_space(space: Any) -> Space:
    if isinstance(space, Interval):
        return Interval(0, space.lower < space.upper, space.shape)
    return Ordered(0, 1, space.shape[0]) if isinstance(space, Ordered) else space


def _trials_per_unit(
    design: PyTree, values: dict[str, np.ndarray], model: Model
) -> dict[str, np.ndarray]:
    """For each free entry, by how much a cell's n rises when it does by 1."""

    def trials(values: dict[str, Array]) -> Array:
        n = trials_of(model.distribution(inputs.blank_params(model), design | values))
        return jnp.zeros(1) if n is None else n.ravel()

    slopes = run(Closure(jax.jacfwd(trials), values), values)
    return {name: np.abs(np.asarray(slope, float)).max(axis=0) for name, slope in slopes.items()}


def _rounded(trials: np.ndarray, space: Any, scale: np.ndarray) -> np.ndarray:
    """Whole numbers of trials: within the bounds or, for shares, with the same total."""
    if not isinstance(space, Simplex):
        least, most = np.ceil(space.lower * scale - 1e-6), np.floor(space.upper * scale + 1e-6)
        return np.clip(np.round(trials), least, most)
    whole = np.floor(trials)
    largest_remainders = np.argsort(whole - trials, kind="stable")
    whole[largest_remainders[: round(trials.sum() - whole.sum())]] += 1
    return whole
