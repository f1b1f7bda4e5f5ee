"""Derivatives across lanes, by whichever mode of differentiation a model allows."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, epsilon
from pbcm_jax.core.batching import in_lanes
from pbcm_jax.core.lanewise import chain

Function = Callable[[Array, PyTree], Array]  # Of one lane's coordinates and data.
# From each cell's slope and weight, the gradient and the Gauss-Newton curvature of their sum.
PullBack = Callable[[Array, Array], tuple[Array, Array]]


def with_slopes(fn: Callable[[Array, PyTree], PyTree]) -> Callable[[Array, PyTree], PyTree]:
    """`fn`, and its derivatives with a last axis of coordinates."""

    def both(x: Array, data: PyTree) -> PyTree:
        along = functools.partial(jax.jvp, lambda x: fn(x, data), (x,))
        return jax.vmap(lambda axis: along((axis,)), out_axes=(None, -1))(jnp.eye(len(x)))

    return both


class Forward(NamedTuple):
    """Forward mode, at (coordinates, lanes) points `x`.

    It is immune to NaN in the unused branch of a `where`. It still gives 0 * inf for
    `sqrt(maximum(u, 0))` or `0 ** b`, so such entries come from differences instead.
    """

    x: Array
    data: PyTree
    length: Array  # Over which the loss changes by about a unit.
    upper: Array

    def cells(self, fn: Function) -> tuple[Array, PullBack]:
        """The (cells, lanes) values of `fn`, and the chain rule through them."""
        value, jacobian = self._jacobian(fn, self.x, 1 / 2)
        return value, lambda slope, weight: chain(jacobian, slope, weight)

    def twice(self, fn: Function) -> tuple[Array, Array, Array]:
        """A value, gradient and Hessian in one pass, which matters for a loop over trials."""
        (value, gradient), (_, hessian) = in_lanes(with_slopes(with_slopes(fn)), self.x, self.data)

        def mended() -> tuple[Array, Array]:
            slope, bend = _differences(
                self, lambda x: self._jacobian(lambda *a: fn(*a)[None], x, 1 / 3)[1][0]
            )
            return (
                jnp.where(jnp.isfinite(gradient), gradient, slope),
                jnp.where(jnp.isfinite(hessian), hessian, bend),
            )

        broken = ~jnp.isfinite(gradient.sum(axis=0) + hessian.sum(axis=(0, 1)))
        broken &= jnp.isfinite(value)
        gradient, hessian = lax.cond(broken.any(), mended, lambda: (gradient, hessian))
        return value, gradient, (hessian + hessian.swapaxes(0, 1)) / 2

    def _jacobian(self, fn: Function, x: Array, power: float) -> tuple[Array, Array]:
        """`fn(x)`, and its slopes as (outputs, coordinates, lanes)."""
        value, slopes = in_lanes(with_slopes(fn), x, self.data)
        broken = ~jnp.isfinite(slopes) & jnp.isfinite(value)[:, None]

        def mended() -> Array:
            return jnp.where(
                broken, _differences(self._replace(x=x), self._each(fn), power)[1], slopes
            )

        return value, lax.cond(broken.any(), mended, lambda: slopes)

    def _each(self, fn: Function) -> Callable[[Array], Array]:
        return lambda x: in_lanes(fn, x, self.data)


class Reverse(Forward):
    """For a function with only reverse-mode derivatives, as an ODE solver often is.

    A pass per cell would be too dear, so the cells' slopes come from differences. That also spares
    an ODE its adjoint, which is solved backwards in time and so is unstable where decay is fast.
    """

    def cells(self, fn: Function) -> tuple[Array, PullBack]:
        value, jacobian = _differences(self, self._each(fn), 0.4)
        jacobian = jnp.where(jnp.isfinite(value)[:, None], jacobian, 0)
        return value, lambda slope, weight: chain(jacobian, slope, weight)

    def twice(self, fn: Function) -> tuple[Array, Array, Array]:
        here, slopes = _differences(
            self, self._each(lambda *a: jnp.append(*jax.value_and_grad(fn)(*a)))
        )
        slopes = jnp.where(jnp.isfinite(slopes), slopes, 0)
        gradient = jnp.where(jnp.isfinite(here[1:]), here[1:], slopes[0])
        return here[0], gradient, (slopes[1:] + slopes[1:].swapaxes(0, 1)) / 2


def _differences(
    at: Forward, fn: Callable[[Array], Array], power: float = 1 / 3
) -> tuple[Array, Array]:
    """`fn` and its slopes, by steps that are short beside its features and long beside an ulp."""
    x = at.x
    step = epsilon() ** power * jnp.sqrt(at.length) * jnp.sqrt(jnp.maximum(jnp.abs(x), at.length))
    step = jnp.minimum(step, jnp.maximum(0.01 * at.length, 100 * epsilon() * jnp.abs(x)))
    step = jnp.where(x + step > at.upper, -step, step)
    points = x[None] + jnp.eye(len(x) + 1, len(x))[:, :, None] * step[None]
    values = jax.vmap(fn, out_axes=1)(points)
    return values[:, -1], (values[:, :-1] - values[:, -1:]) / step[None]
