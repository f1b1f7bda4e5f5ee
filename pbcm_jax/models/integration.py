"""Models of how two sources of evidence are combined."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import PyTree, as_array, is_whole
from pbcm_jax.core.distributions.discrete import Binomial
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.model.spaces import Interval, Ordered, Space


def factorial_design(i: int, j: int, n: Any, *, unimodal: bool = True) -> dict[str, np.ndarray]:
    """The i x j pairs of levels in row-major order, then `a`'s levels alone, then `b`'s.

    The keys are "auditory" and "visual", the levels of `a` and `b` from 1 with 0 for absent, and
    "n", the trials in each cell. `n` is one number, or one per cell.
    """
    _check_levels(i, j)
    auditory, visual = np.indices((i, j)).reshape(2, -1) + 1
    if unimodal:
        auditory = np.concatenate([auditory, np.arange(1, i + 1), np.zeros(j, int)])
        visual = np.concatenate([visual, np.zeros(i, int), np.arange(1, j + 1)])
    trials = as_array(n, "n")
    if trials.shape not in ((), auditory.shape):
        raise ValueError(f"n has shape {trials.shape}. Give one number, or {auditory.size}.")
    return {"auditory": auditory, "visual": visual, "n": trials + np.zeros_like(auditory)}


def flmp(i: int, j: int, *, ordered: bool = False, identified: bool = False) -> Model:
    """The fuzzy logical model of perception (Oden and Massaro, 1978), for `factorial_design`.

    p = ab / (ab + (1 - a)(1 - b)), and p = a or b where that source is alone.
    `a` has i levels and `b` has j, each in [0, 1] and, if `ordered`, non-decreasing.

    Without unimodal cells one parameter is redundant, and FIA and Jeffreys' prior need the
    `identified` form. It fixes the first level of `a` at 0.5, which loses no data pattern, so
    `a` holds levels 2 to i. It cannot predict a unimodal cell.
    """
    spaces = _supports(i, j, ordered, identified)
    if not identified:
        return Model(_flmp, spaces, name="FLMP", check=_check_cells)
    others = Ordered(0.5, 1, i - 1) if ordered else Interval(0, 1, i - 1)
    return Model(_identified_flmp, spaces | {"a": others}, name="FLMP", check=_check_identified)


def lim(i: int, j: int, *, ordered: bool = False, identified: bool = False) -> Model:
    """The linear integration model (Anderson, 1981), for `factorial_design`.

    p = (a + b) / 2, and p = a or b where that source is alone. The parameters are FLMP's.

    Without unimodal cells one parameter is redundant, but fixing any one would lose data patterns.
    In the `identified` form, `a` and `b` set levels 2 and up relative to level 1, and `u` in [0, 1]
    slides both sets from as low as they can lie to as high. If `ordered`, an entry is a level's
    rise above level 1. Otherwise it is the level's place, from 0 to 1, among the values within 1
    of every earlier level. This form cannot predict a unimodal cell.
    """
    spaces = _supports(i, j, ordered, identified)
    if not identified:
        return Model(_lim, spaces, name="LIM", check=_check_cells)
    spaces = _supports(i - 1, j - 1, ordered) | {"u": Interval(0, 1)}
    fn = _identified_ordered_lim if ordered else _identified_lim
    return Model(fn, spaces, name="LIM", check=_check_identified)


def weighted_average(i: int, j: int, *, ordered: bool = False) -> Model:
    """The weighted average model (Pitt, Kim and Myung, 2003), for `factorial_design`.

    p = wa + (1 - w)b, and p = a or b where that source is alone. `w` is in [0, 1], and the other
    parameters are FLMP's. It is LIM at w = 0.5. Only unimodal cells identify its parameters.
    """
    spaces = _supports(i, j, ordered) | {"w": Interval(0, 1)}
    return Model(_weighted_average, spaces, name="weighted average", check=_check_cells)


def _flmp(params: Params, design: PyTree, absent: float = 0.5) -> Binomial:
    a, b = _by_cell(params, design, absent)
    return Binomial(design["n"], a * b / (a * b + (1 - a) * (1 - b)))


def _lim(params: Params, design: PyTree) -> Binomial:
    a, b = _by_cell(params, design, 0.5)
    return Binomial(design["n"], _unless_alone((a + b) / 2, a, b, design))


def _weighted_average(params: Params, design: PyTree) -> Binomial:
    a, b = _by_cell(params, design, 0.5)
    return Binomial(
        design["n"], _unless_alone(params["w"] * a + (1 - params["w"]) * b, a, b, design)
    )


def _unless_alone(combined: Array, a: Array, b: Array, design: PyTree) -> Array:
    return jnp.where(design["visual"] == 0, a, jnp.where(design["auditory"] == 0, b, combined))


def _identified_flmp(params: Params, design: PyTree) -> Binomial:
    return _flmp(params | {"a": jnp.append(0.5, params["a"])}, design, absent=np.nan)


def _identified_ordered_lim(params: Params, design: PyTree) -> Binomial:
    rises = {name: jnp.append(0.0, params[name]) for name in "ab"}
    supports = {name: rise + params["u"] * (1 - rise[-1]) for name, rise in rises.items()}
    a, b = _by_cell(supports, design, np.nan)
    return Binomial(design["n"], (a + b) / 2)


def _identified_lim(params: Params, design: PyTree) -> Binomial:
    supports = {name: _placed(params[name], params["u"]) for name in "ab"}
    a, b = _by_cell(supports, design, np.nan)
    return Binomial(design["n"], (a + b) / 2)


def _placed(places: Array, u: Array) -> Array:
    """Levels in [0, 1] with these places. Each pattern of differences is reached exactly once."""
    lowest = highest = jnp.zeros_like(u)
    levels = [lowest]
    for place in places:
        levels.append((1 - place) * (highest - 1) + place * (lowest + 1))
        # At a tie `minimum` would average two slopes, and give one that no direction has.
        lowest = jnp.where(levels[-1] < lowest, levels[-1], lowest)
        highest = jnp.where(levels[-1] > highest, levels[-1], highest)
    return jnp.stack(levels) - lowest + u * (1 - (highest - lowest))


def _by_cell(params: Params, design: PyTree, absent: float) -> tuple[Array, Array]:
    """Each cell's supports: `absent` at level 0, and NaN for a level that the model lacks."""

    def look_up(values: Array, level: Array) -> Array:
        known = (level >= 0) & (level <= len(values)) & (level == jnp.round(level))
        table = jnp.concatenate([jnp.array([absent]), values, jnp.array([jnp.nan])])
        return table[jnp.where(known, level, len(values) + 1).astype("int32")]

    return look_up(params["a"], design["auditory"]), look_up(params["b"], design["visual"])


def _check_cells(model: Model, design: PyTree, implied: tuple[int, int] = (0, 0)) -> None:
    for key, name, extra in zip(("auditory", "visual"), "ab", implied, strict=True):
        count = model.params[name].shape[0] + extra
        unknown = np.setdiff1d(design[key], np.arange(count + 1))
        if unknown.size:
            raise ValueError(
                f"design[{key!r}] holds {unknown[-1]:g}, but model {model.name!r} has {count} "
                "levels of it. Number the levels from 1, with 0 for absent, and give the model "
                "the design's i and j."
            )


def _check_identified(model: Model, design: PyTree) -> None:
    # Level 1 of `a` has no parameter of its own, and in LIM, which has `u`, nor has that of `b`.
    _check_cells(model, design, implied=(1, int("u" in model.params)))
    if np.any(design["auditory"] == 0) or np.any(design["visual"] == 0):
        raise ValueError(
            f"design has unimodal cells, which the identified form of {model.name!r} cannot "
            "predict. They identify the plain form, so leave out identified=True."
        )


def _check_levels(i: int, j: int) -> None:
    if not (is_whole(i, 1) and is_whole(j, 1)):
        raise ValueError(f"i and j count levels, so must be at least 1, not {i!r} and {j!r}.")


def _supports(i: int, j: int, ordered: bool, identified: bool = False) -> dict[str, Space]:
    _check_levels(i, j)
    if identified and min(i, j) < 2:
        raise ValueError(f"identified=True needs i and j of at least 2, not {i} and {j}.")
    space = Ordered if ordered else Interval
    return {"a": space(0, 1, i), "b": space(0, 1, j)}
