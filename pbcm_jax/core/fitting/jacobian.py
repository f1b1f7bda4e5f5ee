"""Derivatives across lanes, by whichever mode of differentiation a model allows."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, epsilon
from pbcm_jax.core.lanewise import chain

Function = Callable[[Array], Array]
# From each cell's slope and weight, the gradient and the Gauss-Newton curvature of their sum.
PullBack = Callable[[Array, Array], tuple[Array, Array]]


class Forward(NamedTuple):
    """Forward mode, at (coordinates, lanes) points `x`.

    It is immune to NaN in the unused branch of a `where`. It still gives 0 * inf for
    `sqrt(maximum(u, 0))` or `0 ** b`, so such entries come from differences instead.
    """

    x: Array
    length: Array  # Over which the loss changes by about a unit.
    upper: Array

    def cells(self, fn: Function) -> tuple[Array, PullBack]:
        """The (cells, lanes) values of `fn`, and the chain rule through them."""
        value, jacobian = self._jacobian(fn, self.x, 1 / 2)
        return value, lambda slope, weight: chain(jacobian, slope, weight)

    def twice(self, fn: Function) -> tuple[Array, Array, Array]:
        """A value, gradient and Hessian in one pass, which matters for a loop over trials."""

        def loss(x: Array) -> Array:
            return fn(x)[None]

        (value, gradient), (_, hessian) = _forward(lambda x: _forward(loss, x), self.x)
        value, gradient, hessian = value[0], gradient[0], hessian[0]

        def mended() -> tuple[Array, Array]:
            slope, bend = _differences(self, lambda x: self._jacobian(loss, x, 1 / 3)[1][0])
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
        value, slopes = _forward(fn, x)
        broken = ~jnp.isfinite(slopes) & jnp.isfinite(value)[:, None]

        def mended() -> Array:
            return jnp.where(broken, _differences(self._replace(x=x), fn, power)[1], slopes)

        return value, lax.cond(broken.any(), mended, lambda: slopes)


class Reverse(Forward):
    """For a function with only reverse-mode derivatives, as an ODE solver often is.

    A pass per cell would be too dear, so the cells' slopes come from differences. That also spares
    an ODE its adjoint, which is solved backwards in time and so is unstable where decay is fast.
    """

    def cells(self, fn: Function) -> tuple[Array, PullBack]:
        value, jacobian = _differences(self, fn, 0.4)
        jacobian = jnp.where(jnp.isfinite(value)[:, None], jacobian, 0)
        return value, lambda slope, weight: chain(jacobian, slope, weight)

    def twice(self, fn: Function) -> tuple[Array, Array, Array]:
        def value_and_gradient(x: Array) -> Array:
            value, pull = jax.vjp(fn, x)
            return jnp.concatenate([value[None], *pull(jnp.ones_like(value))])

        here, slopes = _differences(self, value_and_gradient)
        slopes = jnp.where(jnp.isfinite(slopes), slopes, 0)
        gradient = jnp.where(jnp.isfinite(here[1:]), here[1:], slopes[0])
        return here[0], gradient, (slopes[1:] + slopes[1:].swapaxes(0, 1)) / 2


def _forward(fn: Callable[[Array], PyTree], x: Array) -> tuple[PyTree, PyTree]:
    """`fn(x)`, and its derivatives with an axis of coordinates before the lanes."""
    axes = jnp.broadcast_to(jnp.eye(len(x))[:, :, None], (len(x), *x.shape))
    return jax.vmap(lambda axis: jax.jvp(fn, (x,), (axis,)), out_axes=(None, -2))(axes)


def _differences(at: Forward, fn: Function, power: float = 1 / 3) -> tuple[Array, Array]:
    """As `_forward`, by steps that are short beside the loss's features and long beside an ulp."""
    x = at.x
    step = epsilon() ** power * jnp.sqrt(at.length) * jnp.sqrt(jnp.maximum(jnp.abs(x), at.length))
    step = jnp.minimum(step, jnp.maximum(0.01 * at.length, 100 * epsilon() * jnp.abs(x)))
    step = lax.stop_gradient(jnp.where(x + step > at.upper, -step, step))
    points = x[None] + jnp.eye(len(x) + 1, len(x))[:, :, None] * step[None]
    values = jax.vmap(fn, out_axes=1)(points)
    return values[:, -1], (values[:, :-1] - values[:, -1:]) / step[None]
