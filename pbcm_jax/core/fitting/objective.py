"""What the solvers minimise: a model's lack of fit, as a function of its coordinates."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, as_float, epsilon, tiny
from pbcm_jax.core.batching import in_lanes
from pbcm_jax.core.distributions.base import Distribution, Normal, Terms
from pbcm_jax.core.fitting import jacobian
from pbcm_jax.core.fitting.problem import Problem
from pbcm_jax.core.fitting.program import HOPELESS
from pbcm_jax.core.lanewise import chain, stored
from pbcm_jax.core.model.coordinates import Coordinates

LEAST_UNIT = 1e-12  # In nats. A likelihood that can reach 1 would otherwise be chased for ever.


class Expansion(NamedTuple):
    """A quadratic picture of the loss around a point, per lane."""

    loss: Array  # NaN or inf where the point is infeasible.
    barrier: Array  # What keeps the point off the walls; the derivatives include it.
    gradient: Array
    curvature: Array
    unit: Array  # The size of loss that tolerances are relative to.
    noise: Array  # How far rounding alone can move the loss.
    beyond_wall: Array


class Objective:
    """A problem's loss and its derivatives. It is built inside compiled code.

    A cellwise loss gets Gauss-Newton curvature, which is positive and needs only first derivatives
    of the model. All else gets the Hessian from `expand`, or an estimate of it from `scores`.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.model, self.design = problem, problem.model, problem.design
        self.gof, self.cellwise = problem.gof, problem.cellwise
        self.coordinates, self.program = Coordinates(self.model.params), problem.program()
        self.terms = jax.jit(self._terms)  # A search asks for them in several places.
        self.walls = problem.kind.walls if problem.kind else ()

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
        return jnp.concatenate(self._to_walls(self.predictions(x)))

    def _to_walls(self, prediction: Array) -> list[Array]:
        return [prediction, *(top - prediction for top in self.walls[1:])]

    def distribution(self, x: Array) -> Any:
        return self.model.distribution(self.coordinates.decode(x), self.design)

    def predictions(self, x: Array, data: PyTree = None) -> Array:
        return self.distribution(x).prediction.ravel()

    def significant(self, cells: Array) -> Array:
        """The part of the predictions whose rounding reaches the loss."""
        return jnp.minimum(cells, 1 - cells) if self.problem.from_logits else cells

    def goodness(self, x: Array, data: PyTree) -> Array:
        return _at(x, self.problem.goodness(self.coordinates.decode(x), data))

    def as_gof(self, loss: Array) -> Array:
        """The GOF that goes with a `loss`, less the problem's `baseline`."""
        if not (self.cellwise and self.gof == "rmsd"):
            return loss
        blank = self.problem.blank_distribution()
        return jnp.sqrt(2 * loss / blank.comparable(jnp.zeros(blank.data_shape))[1].sum())

    def loss(self, x: Array, data: PyTree) -> Array:
        """A function with the GOF's minima that is kinder to solvers and to float32."""
        if self.cellwise:
            return _at(x, self._cells(self.distribution(x), data)[0].loss.sum())
        return self.goodness(x, data)

    def losses(self, x: Array, data: PyTree) -> Array:
        """`loss` in each lane."""
        return self.terms(x, data)[0].loss if self.cellwise else in_lanes(self.goodness, x, data)

    def noise(self, x: Array, data: PyTree, *, of_params: bool = False) -> Array:
        """The `cancellation` in each lane, and with `of_params` the steps between floats.

        Where 1 - p is tiny, neighbouring values of p make a staircase of a smooth loss.
        """
        terms = self.terms(x, data)[0] if self.cellwise else None
        return self.cancellation(x, data, terms, of_params=of_params)

    def cancellation(
        self, x: Array, data: PyTree, terms: Terms | None, *, of_params: bool = False
    ) -> Array:
        """How far rounding within the model can move each lane's loss, which may have `terms`."""
        sample = functools.partial(self.program.rounding_errors, of_params=of_params)
        errors = in_lanes(lambda x, data: sample(self.coordinates.decode(x), data), x, data)
        if terms is None:
            return jnp.abs(errors).max(axis=0)
        first, second = errors * terms.slope[None], errors**2 * terms.curvature[None]
        return jnp.nan_to_num(jnp.abs(first.sum(axis=1)) + second.sum(axis=1), nan=0).max(axis=0)

    def expand(self, x: Array, data: PyTree, length: Array, weights: Array) -> Expansion:
        """The expansion at `x`, where the loss changes by about a unit over each `length`.

        `weights` holds the barrier's weight in the value and gradient, then in the curvature.
        """
        rule = jacobian.Reverse if self.program.reverse_only else jacobian.Forward
        differentiate = rule(x, data, length, self.coordinates.upper[:, None])
        barrier, beyond_wall = jnp.zeros(x.shape[1]), jnp.zeros(x.shape[1], bool)
        if self.cellwise or self.walls:
            cells, pull_back = differentiate.cells(self.predictions)
        elif self.has_edges:
            cells, pull_back = differentiate.cells(self.slack)
        if self.cellwise:
            terms, unit = self.terms(x, data)
            loss, slope, weight, _ = terms
            noise = rounding(loss, self.significant(cells), slope, weight) + self.cancellation(
                x, data, terms
            )
            gradient = curvature = as_float(0)
        else:
            loss, gradient, curvature = differentiate.twice(self.goodness)
            unit = jnp.clip(jnp.abs(loss), LEAST_UNIT, 1) if self.gof == "nll" else jnp.abs(loss)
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

    def scores(self, x: Array, data: PyTree) -> tuple[Array, Array, Array]:
        """A sum over trials in each lane, its gradient, and the scatter of the trials' gradients.

        For a likelihood that fits, that estimates the Hessian (Berndt et al., 1974).
        """

        def summands(x: Array, data: PyTree) -> tuple[Array, Array]:
            return self.program.summands(self.coordinates.decode(x), data)

        (loss, _), (gradient, scores) = in_lanes(jacobian.with_slopes(summands), x, data)
        ones = jnp.ones_like(scores[:, 0])
        summed, products = chain(stored(scores), ones, ones)
        return _at(x, loss), gradient, products - summed[:, None] * summed[None] / len(scores)

    def _terms(self, x: Array, data: Array) -> tuple[Terms, Array]:
        """A cellwise loss in each lane, its derivatives as (cells, lanes), and its unit."""
        cells = in_lanes(lambda x, data: self._cells(self.distribution(x), data), x, data)
        terms, size = jax.tree.map(lambda a: a.reshape(-1, x.shape[1]), cells)
        # In reverse, the terms cannot overwrite an input, which would stop XLA from vectorising.
        loss = _at(x, terms.loss[::-1].sum(axis=0))
        if self.gof == "rmsd":
            # Data that are all zero have no scale of their own.
            unit = loss + 1e-20 * jnp.where(size.any(axis=0), size.sum(axis=0), 1)
        else:
            unit = (
                jnp.ones_like(loss) if size is None else jnp.clip(size.sum(axis=0), LEAST_UNIT, 1)
            )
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


def _at(x: Array, loss: Array) -> Array:
    """NaN coordinates stand for no point, to which a model's `where` may yet give a finite loss."""
    return loss + jnp.where(jnp.isnan(x).any(axis=0), jnp.nan, 0)


def rounding(loss: Array, prediction: Array, slope: Array, weight: Array) -> Array:
    """How far the loss moves when it and each prediction are rounded at random."""
    shift = jnp.abs(prediction * slope) + epsilon() * prediction**2 * weight
    return epsilon() * (jnp.abs(loss) + jnp.sqrt(jnp.sum(shift**2, axis=0)))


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
