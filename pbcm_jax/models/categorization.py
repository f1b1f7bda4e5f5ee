"""Exemplar models of categorization."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import PyTree, is_whole
from pbcm_jax.core.distributions.discrete import Binomial, Multinomial
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.model.spaces import Interval, Simplex, Space


def gcm(
    dimensions: int,
    categories: int = 2,
    *,
    metric: str = "city-block",
    bias: bool = False,
    c: Space = Interval(0, 10),
) -> Model:
    """The generalized context model (Nosofsky, 1986).

    P(K | i) is proportional to b[K] S, where S sums exp(-c d) over category K's exemplars. The
    distance d from stimulus i is (sum of w[m] |difference on dimension m|^r)^(1/r), with the
    attention `w` on a simplex.

    The design has one row per stimulus: its coordinates "x1", "x2", ...; "trained", its relative
    frequency in training, or 0 if it is new; "category", from 1, which only counts if it was
    trained; and "n". With two categories the data count the choices of category 1. With more,
    they have a column for each.

    Args:
        metric: "city-block" (r = 1) for separable dimensions, "euclidean" (r = 2) for integral.
        bias: Whether `b` is free, on a simplex. Otherwise its entries are fixed and equal.
        c: The space of the sensitivity, per unit of the coordinates.
    """
    return _model("GCM", dimensions, categories, metric, bias, c, Interval(1, 1))


def gcm_gamma(
    dimensions: int,
    categories: int = 2,
    *,
    metric: str = "city-block",
    bias: bool = False,
    c: Space = Interval(0, 10),
    gamma: Space = Interval(0, 10),
) -> Model:
    """GCM with response scaling (Shin and Nosofsky, 1992).

    P(K | i) is proportional to b[K] S^gamma. The rest is as in `gcm`, which is gamma = 1.
    """
    return _model("GCM-gamma", dimensions, categories, metric, bias, c, gamma)


def _model(
    name: str, dimensions: int, categories: int, metric: str, bias: bool, c: Space, gamma: Space
) -> Model:
    for label, count, least in (("dimensions", dimensions, 1), ("categories", categories, 2)):
        if not is_whole(count, least):
            raise ValueError(f"{label} must be a whole number of at least {least}, not {count!r}.")
    if metric not in ("city-block", "euclidean"):
        raise ValueError(f"metric must be 'city-block' or 'euclidean', not {metric!r}.")
    b = Simplex(categories) if bias else Interval(1 / categories, 1 / categories, categories)
    spaces = {"c": c, "w": Simplex(dimensions), "gamma": gamma, "b": b}
    fn = _city_block if metric == "city-block" else _euclidean
    return Model(fn, spaces, name=name, check=_check_exemplars)


def _check_exemplars(model: Model, design: PyTree) -> None:
    category, trained = np.broadcast_arrays(design["category"], design["trained"])
    if not np.all(trained >= 0):
        raise ValueError(
            "design['trained'] has a negative or missing value. Give each stimulus's relative "
            "frequency in training, with 0 for a new one."
        )
    found, count = np.unique(category[trained > 0]), model.params["b"].shape[0]
    if not np.array_equal(found, np.arange(1, count + 1)):
        raise ValueError(
            f"design['category'] gives the trained stimuli the codes {found.tolist()}, but model "
            f"{model.name!r} needs each of 1 to {count}. Number them from 1, or set categories."
        )


def _city_block(params: Params, design: PyTree) -> Binomial | Multinomial:
    gaps = _gaps(design, len(params["w"]))
    return _choices(_attended(jnp.abs(gaps), params), params, design)


def _euclidean(params: Params, design: PyTree) -> Binomial | Multinomial:
    gaps = _gaps(design, len(params["w"]))
    squared = _attended(gaps**2, params)
    # The root's infinite slope would turn a stimulus's distance from itself into a NaN gradient.
    same = jnp.all(gaps == 0, axis=0)
    return _choices(jnp.where(same, 0, jnp.sqrt(jnp.where(same, 1, squared))), params, design)


def _attended(gaps: Array, params: Params) -> Array:
    return jnp.sum(params["w"][:, None, None] * gaps, axis=0)


def _gaps(design: PyTree, dimensions: int) -> Array:
    """The differences in coordinates, by dimension, stimulus and exemplar."""
    if f"x{dimensions + 1}" in design:
        raise ValueError(
            f"design has 'x{dimensions + 1}', which a GCM with dimensions={dimensions} would "
            "ignore. Raise dimensions, or remove that column."
        )
    x = jnp.stack([design[f"x{m + 1}"] for m in range(dimensions)])
    return x[:, :, None] - x[:, None, :]


def _choices(distance: Array, params: Params, design: PyTree) -> Binomial | Multinomial:
    member = design["category"][None, :] == jnp.arange(1, len(params["b"]) + 1)[:, None]
    trained = jnp.broadcast_to(design["trained"], member.shape[1:])
    stored = jnp.where(member, trained[None, :], 0)
    # In logs, since similarity underflows at a large c, and its power at a large gamma.
    log_summed = jax.nn.logsumexp(-params["c"] * distance[:, None, :], axis=2, b=stored[None] * 1.0)
    support = params["b"][None, :] * jax.nn.softmax(params["gamma"] * log_summed, axis=1)
    # An exemplar of no known category, as under codes from 0, must not just be forgotten.
    valid = jnp.all((trained == 0) | ((trained > 0) & member.any(axis=0)))
    p = jnp.where(valid, support / support.sum(axis=1, keepdims=True), jnp.nan)
    return Binomial(design["n"], p[:, 0]) if p.shape[1] == 2 else Multinomial(design["n"], p)
