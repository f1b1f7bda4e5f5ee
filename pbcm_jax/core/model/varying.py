"""Parameters that take one value for each level of a factor in the design."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import PyTree, is_whole
from pbcm_jax.core.distributions.sequential import with_values_by_trial
from pbcm_jax.core.model.spaces import Interval, Space

_FEW = 8  # Up to so many levels, choosing among them is quicker than indexing.


class Factor(NamedTuple):
    by: Hashable
    levels: int

    @classmethod
    def checked(cls, by: Hashable, levels: Any, label: str) -> "Factor":
        if not isinstance(by, str):
            raise TypeError(f"{label}: by must be one key of the design, not {by!r}.")
        if not is_whole(levels, 1):
            raise ValueError(
                f"{label}: levels must be the number of codes in design[{by!r}], not {levels!r}."
            )
        return cls(by, int(levels))

    def check(self, design: PyTree, owner: str) -> None:
        """Raise unless the design has a code wherever its mask, if any, is True."""
        codes = np.asarray(design[self.by])
        counted = np.shape(design.get("mask")) != codes.shape or design.get("mask", 1) != 0
        if (stray := codes[counted & ~np.isin(codes, range(self.levels))]).size:
            raise ValueError(
                f"design[{self.by!r}] holds {stray[0]:g}, but {owner} takes the codes 0 to "
                f"{self.levels - 1}. Recode it, as from_table does with "
                f"labels={{{self.by!r}: [...]}}, or change levels."
            )


@dataclass(frozen=True)
class Varying:
    """A model's function, which sees each varied parameter at the design's levels."""

    fn: Callable[[dict[str, Array], PyTree], Any]
    factors: Mapping[str, tuple[Factor, ...]] = field(default_factory=dict)
    # A simplex or an ordered vector is one space, so each level's is a parameter of its own.
    parts: Mapping[str, list[str]] = field(default_factory=dict)

    def __call__(self, params: dict[str, Array], design: PyTree) -> Any:
        params = dict(params)
        for name, parts in self.parts.items():
            params[name] = jnp.stack([params.pop(part) for part in parts])
        for name, factors in self.factors.items():
            params[name] = _at_levels(params[name], factors, design)
        by_trial = {
            name: params[name]
            for name, factors in self.factors.items()
            if any(jnp.ndim(design[by]) == 1 for by, _ in factors)
        }
        return with_values_by_trial(lambda values: self.fn(params | values, design), by_trial)

    def by_cell(self, params: dict[str, np.ndarray], design: PyTree) -> dict[str, np.ndarray]:
        """What the function sees, in NumPy. A masked trial's code may be anything."""
        params = dict(params)
        for name, parts in self.parts.items():
            params[name] = np.stack([params.pop(part) for part in parts])
        for name, factors in self.factors.items():
            codes = (np.nan_to_num(design[by]).clip(0, levels - 1) for by, levels in factors)
            params[name] = params[name][tuple(code.astype(int) for code in codes)]
        return params

    def with_factor(
        self, spaces: Mapping[str, Space], name: str, factor: Factor
    ) -> tuple["Varying", dict[str, Space]]:
        """The function and the spaces, with one more factor for a parameter."""
        space, known = spaces[name], self.factors.get(name, ())
        if not space.n_free:
            raise ValueError(f"vary: {name!r} is fixed. Vary it in the model in which it is free.")
        if factor.by in dict(known) or any(name in parts for parts in self.parts.values()):
            raise ValueError(f"vary: {name!r} varies already. Give each combination one code.")
        varying = replace(self, factors={**self.factors, name: (*known, factor)})
        if isinstance(space, Interval):
            bounds = space.lower, space.upper
            lower, upper = (_spread(bound, space.shape, len(known), factor) for bound in bounds)
            shape = (*space.shape[: len(known)], factor.levels, *space.shape[len(known) :])
            return varying, {**spaces, name: Interval(lower, upper, shape)}
        parts = [f"{name}_{level}" for level in range(factor.levels)]
        if clash := set(parts) & set(spaces):
            raise ValueError(f"vary: the model has a parameter {min(clash)!r} already. Rename it.")
        split = {new: spaces[old] for old in spaces for new in (parts if old == name else [old])}
        return replace(varying, parts={**self.parts, name: parts}), split

    def widened(self, values: Mapping[str, Any], name: str, old: Space) -> dict[str, Any]:
        """Values for the model before its last factor for `name`, as the same at each level."""
        values = dict(values)
        if name in values and name in self.parts:
            values |= dict.fromkeys(self.parts[name], values.pop(name))
        elif name in values:
            *known, factor = self.factors[name]
            values[name] = _spread(values[name], old.shape, len(known), factor)
        return values


def _spread(value: Any, shape: tuple[int, ...], axis: int, factor: Factor) -> Any:
    """A number as it is, or an array with a new axis of levels."""
    if not np.ndim(value):
        return value
    xp = jnp if isinstance(value, Array) else np
    return xp.stack([xp.broadcast_to(value, shape)] * factor.levels, axis)


def _at_levels(values: Array, factors: tuple[Factor, ...], design: PyTree) -> Array:
    """NaN where a code is none of the levels."""
    code, known = jnp.zeros(()), jnp.bool_(True)
    for by, levels in factors:
        if not isinstance(design, Mapping):
            raise KeyError(by)
        known &= (design[by] >= 0) & (design[by] < levels) & (design[by] % 1 == 0)
        code = code * levels + design[by]
    values = jnp.asarray(values).reshape(-1, *values.shape[len(factors) :])
    code = jnp.where(known, code, -1).astype(int)
    if len(values) > _FEW:
        return values.at[code].get(mode="fill", wrap_negative_indices=False)
    chosen = jnp.full((*code.shape, *values.shape[1:]), jnp.nan)
    for level, value in enumerate(jnp.unstack(values)):
        chosen = jnp.where((code == level).reshape(code.shape + (1,) * value.ndim), value, chosen)
    return chosen
