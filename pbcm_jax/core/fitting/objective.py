"""What the solvers minimise: a model's lack of fit, as a function of its coordinates."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, as_float, epsilon, tiny
from pbcm_jax.core.distributions.base import Distribution, Normal, Terms
from pbcm_jax.core.distributions.discrete import Categorical
from pbcm_jax.core.distributions.foreign import Foreign
from pbcm_jax.core.fitting import jacobian
from pbcm_jax.core.fitting.program import HOPELESS, Program
from pbcm_jax.core.lanewise import lanewise
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.coordinates import Coordinates
from pbcm_jax.core.model.model import Model, Params

Gof = str | Callable[[Any, PyTree], Array]


class Expansion(NamedTuple):
    """A quadratic picture of the loss around a point, per lane."""

    loss: Array  # NaN or inf where the point is infeasible.
    barrier: Array  # What keeps the point off the walls; the derivatives include it.
    gradient: Array
    curvature: Array
    unit: Array  # The size of loss that tolerances are relative to.
    noise: Array  # How far rounding alone can move the loss.
    beyond_wall: Array


def goodness(gof: Gof, distribution: Any, data: PyTree) -> Array:
    """The GOF as it is reported. NaN if the prediction is infeasible."""
    built_in = isinstance(distribution, Distribution)
    if callable(gof):
        codes = isinstance(distribution, Categorical)  # As they are sampled, they can index.
        value = as_float(gof(distribution, jnp.asarray(data, int) if codes else data))
        if value.shape:
            raise ValueError(f"gof returned shape {value.shape}. Sum or average it to one number.")
    elif gof == "nll":
        value = 0 - jnp.sum(distribution.log_prob(data))
    elif built_in:
        observed, counted = distribution.comparable(data)
        squares = jnp.where(counted, (distribution.prediction - observed) ** 2, 0)
        value = jnp.sqrt(squares.sum() / counted.sum())
    elif isinstance(distribution, Foreign):
        residuals, counted = distribution.residuals(data)
        value = jnp.sqrt(jnp.sum(residuals**2) / counted.sum())
    elif hasattr(distribution, "mean"):
        mean = distribution.mean() if callable(distribution.mean) else distribution.mean
        value = jnp.sqrt(jnp.mean((mean - data) ** 2))
    else:
        raise TypeError(
            f"gof='rmsd' needs a distribution with a mean, and {type(distribution).__name__} "
            "has none. Add one, or use gof='nll'."
        )
    return jnp.where(distribution.feasible(), value, jnp.nan) if built_in else as_float(value)


def is_cellwise(kind: type, gof: Gof) -> bool:
    return issubclass(kind, Distribution) and not callable(gof)


class Objective:
    """One model, design and GOF.

    NLL and RMSD of a built-in distribution are sums over cells. They get Gauss-Newton curvature,
    which is positive and needs only first derivatives of the model. All else gets the Hessian.
    """

    def __init__(self, model: Model, design: PyTree, gof: Gof) -> None:
        self.model, self.design, self.gof = model, design, gof
        self.coordinates = Coordinates(model.params)
        kind, self._shapes = inputs.outline(model, design)
        self.cellwise = is_cellwise(kind, gof)
        self.walls = kind.walls if issubclass(kind, Distribution) else ()

    @functools.cached_property
    def program(self) -> Program:
        """The operations that give a cellwise loss's predictions, or any other loss itself."""

        def fn(params: Params, data: PyTree) -> Array:
            distribution = self.model.distribution(params, self.design)
            if self.cellwise:
                return distribution.prediction.ravel()
            return goodness(self.gof, distribution, data)

        return Program(fn, inputs.blank_params(self.model), self._shapes)

    def require_forward_mode(self, purpose: str) -> None:
        if self.program.reverse_only:
            raise TypeError(
                f"{purpose} needs forward-mode derivatives, and model {self.model.name!r} has only "
                "reverse-mode ones, as most ODE solvers do. Use a solver with forward mode, such "
                "as diffrax with adjoint=ForwardMode()."
            )

    @property
    def has_edges(self) -> bool:
        """Whether the model's own comparisons end its domain, where no `walls` are declared."""
        return not (self.cellwise or self.walls) and bool(self.program.edges)

    def slack(self, x: Array, data: PyTree) -> Array:
        """How far each prediction is from each wall, or each comparison from its edge."""
        if self.has_edges:
            return self.program.slack(self.coordinates.decode(x), data)
        if not self.walls:
            return jnp.zeros(0)
        return jnp.concatenate(self._to_walls(self.distribution(x).prediction.ravel()))

    def _to_walls(self, prediction: Array) -> list[Array]:
        return [prediction, *(top - prediction for top in self.walls[1:])]

    def distribution(self, x: Array) -> Any:
        return self.model.distribution(self.coordinates.decode(x), self.design)

    def predictions(self, x: Array) -> Array:
        """(cells, lanes)."""
        return lanewise(lambda x: self.distribution(x).prediction)(x).reshape(-1, x.shape[1])

    def goodness(self, x: Array, data: PyTree) -> Array:
        return goodness(self.gof, self.distribution(x), data)

    def loss(self, x: Array, data: PyTree) -> Array:
        """A function with the GOF's minima that is kinder to solvers and to float32."""
        if self.cellwise:
            return self._cells(self.distribution(x), data)[0].loss.sum()
        return self.goodness(x, data)

    def losses(self, x: Array, data: PyTree) -> Array:
        """`loss` in each lane."""
        return self.terms(x, data)[0].loss if self.cellwise else lanewise(self.goodness)(x, data)

    def losses_on(self, x: Array, data: PyTree) -> Array:
        """`loss` in each lane, for one data set."""
        return self.losses(x, _in_every_lane(data, x))

    def noise_on(self, x: Array, data: PyTree) -> Array:
        """The `cancellation` in each lane, for one data set, and the steps between floats.

        Where 1 - p is tiny, neighbouring values of p make a staircase of a smooth loss.
        """
        data = _in_every_lane(data, x)
        terms = self.terms(x, data)[0] if self.cellwise else None
        return self.cancellation(x, data, terms, of_params=True)

    def cancellation(
        self, x: Array, data: PyTree, terms: Terms | None, *, of_params: bool = False
    ) -> Array:
        """How far rounding within the model can move each lane's loss, which may have `terms`."""
        sample = functools.partial(self.program.rounding_errors, of_params=of_params)
        errors = lanewise(sample)(lanewise(self.coordinates.decode)(x), data)
        if terms is None:
            return jnp.abs(errors).max(axis=0)
        first, second = errors * terms.slope[None], errors**2 * terms.curvature[None]
        return jnp.nan_to_num(jnp.abs(first.sum(axis=1)) + second.sum(axis=1), nan=0).max(axis=0)

    def expand(self, x: Array, data: PyTree, length: Array, weights: Array) -> Expansion:
        """The expansion at `x`, where the loss changes by about a unit over each `length`.

        `weights` holds the barrier's weight in the value and gradient, then in the curvature.
        """
        rule = jacobian.Reverse if self.program.reverse_only else jacobian.Forward
        differentiate = rule(x, length, self.coordinates.upper[:, None])
        barrier, beyond_wall = jnp.zeros(x.shape[1]), jnp.zeros(x.shape[1], bool)
        if self.cellwise or self.walls:
            cells, pull_back = differentiate.cells(self.predictions)
        elif self.has_edges:
            cells, pull_back = differentiate.cells(lambda x: lanewise(self.slack)(x, data))
        if self.cellwise:
            terms, unit = self.terms(x, data)
            loss, slope, weight, _ = terms
            noise = rounding(loss, cells, slope, weight) + self.cancellation(x, data, terms)
            gradient = curvature = as_float(0)
        else:
            loss, gradient, curvature = differentiate.twice(lambda x: self.losses(x, data))
            unit = jnp.minimum(jnp.abs(loss), 1) if self.gof == "nll" else jnp.abs(loss)
            # At a kink the slope stays finite, so rounding the parameters moves even a loss of 0.
            noise = epsilon() * (4 * jnp.abs(loss) + jnp.sum(jnp.abs(gradient * x), axis=0))
            noise, unit = noise + self.cancellation(x, data, None), unit + tiny()
            if not (self.walls or self.has_edges):
                return Expansion(loss, barrier, gradient, curvature, unit, noise, beyond_wall)
            slope = weight = jnp.zeros_like(cells)
        if self.walls or self.has_edges:
            slack = self._to_walls(cells) if self.walls else [cells]
            push = _behind_walls if self.walls else _behind_edges
            beyond_wall = jnp.any(
                jnp.concatenate(slack) < -4 * epsilon() * bool(self.walls), axis=0
            )
            beyond_wall &= bool(self.walls) | ~(loss < HOPELESS)
            barrier, slope, weight = lax.cond(
                jnp.any(weights > 0),
                lambda: push(slack, weights, slope, weight),
                lambda: (barrier, slope, weight),
            )
        pushed, stiffened = pull_back(slope, weight)
        gradient, curvature = gradient + pushed, curvature + stiffened
        return Expansion(loss, barrier, gradient, curvature, unit, noise, beyond_wall)

    def terms(self, x: Array, data: Array) -> tuple[Terms, Array]:
        """A cellwise loss in each lane, its derivatives as (cells, lanes), and its unit."""
        distribution = lanewise(self.distribution)(x)
        # `vmap` would move the lanes to the front, where they do not vectorise.
        cells = self._cells if distribution.elementwise else lanewise(self._cells)
        terms, size = jax.tree.map(lambda a: a.reshape(-1, x.shape[1]), cells(distribution, data))
        loss = terms.loss.sum(axis=0)
        if self.gof == "rmsd":
            # Data that are all zero have no scale of their own.
            unit = loss + 1e-20 * jnp.where(size.any(axis=0), size.sum(axis=0), 1)
        else:
            unit = jnp.ones_like(loss) if size is None else jnp.clip(size.sum(axis=0), 1e-12, 1)
        return terms._replace(loss=loss), unit

    def _cells(self, distribution: Distribution, data: Array) -> tuple[Terms, Array | None]:
        size = None
        if self.gof == "rmsd":
            observed, counted = distribution.comparable(data)
            residual = jnp.where(counted, distribution.prediction - observed, 0)
            terms = Terms(residual**2 / 2, residual, as_float(counted), as_float(counted))
            size = observed**2
        else:
            terms = distribution.terms(data)
            if isinstance(distribution, Normal):
                # With an sd far above the residuals, all that there is to gain is under a nat.
                size = ((distribution.mean - data) / distribution.sd) ** 2 / 2
        valid = jnp.broadcast_to(distribution.in_domain(), terms.loss.shape)
        return terms._replace(loss=jnp.where(valid, terms.loss, jnp.nan)), size


def rounding(loss: Array, prediction: Array, slope: Array, weight: Array) -> Array:
    """How far the loss moves when it and each prediction are rounded at random."""
    shift = jnp.abs(prediction * slope) + epsilon() * prediction**2 * weight
    return epsilon() * (jnp.abs(loss) + jnp.sqrt(jnp.sum(shift**2, axis=0)))


def _in_every_lane(data: PyTree, x: Array) -> PyTree:
    return jax.tree.map(lambda a: jnp.broadcast_to(a[..., None], (*a.shape, x.shape[1])), data)


def _behind_walls(
    slack: list[Array], weights: Array, slope: Array, weight: Array
) -> tuple[Array, Array, Array]:
    """Add a pseudo-count for each outcome, which holds predictions off the walls."""
    barrier = jnp.zeros(slope.shape[1])
    for sign, side in zip((1, -1), slack, strict=False):
        # A cell may be on a wall whatever the parameters, as recall is at a lag of zero.
        side = jnp.maximum(side, 0) + epsilon()
        barrier -= weights[0] * jnp.log(jnp.minimum(side, 1)).sum(axis=0)
        slope -= sign * weights[:1] / side * (side < 1)
        weight += weights[1:] / side**2 * (side < 1)
    return barrier, slope, weight


def _behind_edges(
    slack: list[Array], weights: Array, slope: Array, weight: Array
) -> tuple[Array, Array, Array]:
    """Add a logarithmic barrier, which needs no units, at each edge."""
    # An entry that is past its edge at a feasible point is masked, and one at infinity is none.
    active = (slack[0] > tiny() ** 0.5) & jnp.isfinite(slack[0])
    side = jnp.where(active, slack[0], 1)
    weights = weights / math.sqrt(len(side))  # Or many distant edges would outweigh the loss.
    barrier = -weights[0] * jnp.log(side).sum(axis=0)
    return barrier, slope - active * weights[:1] / side, weight + active * weights[1:] / side**2
