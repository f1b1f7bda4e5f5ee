"""Special functions and quadrature as plain arithmetic, which vectorises, with cheap derivatives.

Everything here works entry by entry. So one reverse pass gives each trial's slopes, however many
parameters the model has.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbcm_jax.core.arrays import Numbers, PyTree, as_float
from pbcm_jax.core.lanewise import polynomial, stored
from pbcm_jax.core.tangents import moving

_MILLS_SCALE, _MILLS_DEGREE = 5.0, 22  # For a relative error of 2e-14.
_SINE = [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(10)]

Slopes = dict[int, Array]  # By the argument's place.


class Rule(NamedTuple):
    """Gauss-Legendre quadrature over [0, 1]."""

    nodes: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, order: int, panels: int = 1) -> "Rule":
        nodes, weights = np.polynomial.legendre.leggauss(order)
        nodes = (np.arange(panels)[:, None] + (nodes + 1) / 2) / panels
        return cls(nodes.ravel(), np.tile(weights / (2 * panels), panels))


def sin_pi(x: Array) -> Array:
    """sin(pi x) for |x| <= 1/2."""
    return x * polynomial(_SINE, x * x)


@functools.cache
def _mills_series() -> list[float]:
    from scipy.special import erfcx

    def scaled(y: Numbers) -> Numbers:
        x = _MILLS_SCALE * (1 + y) / (1 - y)
        return (x + _MILLS_SCALE) * erfcx(x / math.sqrt(2)) * math.sqrt(math.pi / 2)

    chebyshev = np.polynomial.chebyshev
    return chebyshev.cheb2poly(chebyshev.chebinterpolate(scaled, _MILLS_DEGREE)).tolist()


@jax.custom_jvp
def mills(x: Array) -> Array:
    """The normal upper tail over the normal density, for x >= 0."""
    shifted = x + _MILLS_SCALE
    return polynomial(_mills_series(), 1 - 2 * _MILLS_SCALE / shifted) / shifted


@mills.defjvp
def _mills_slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), ratio = primals, mills(*primals)
    return ratio, -normal_excess(x, ratio) * tangents[0]


def normal_excess(x: Array, ratio: Array) -> Array:
    """The integral of the upper tail beyond x, over the density at x, given `mills(x)`."""
    far = x > jnp.finfo(x.dtype).eps ** (-1 / 6)  # Where the difference has lost too many digits.
    return jnp.where(far, ratio * ratio * (1 - ratio * ratio), 1 - x * ratio)


def folded(x: Array) -> Array:
    """|x|, with a slope of 1 at 0, for formulas that join smoothly there."""
    return jnp.where(x < 0, -x, x)


def _value_and_slopes(
    fn: Callable[..., Array], args: tuple[Array, ...], places: list[int]
) -> tuple[Array, Slopes]:
    shape = jnp.broadcast_shapes(*(arg.shape for arg in args))
    value, pull_back = jax.vjp(
        lambda chosen: fn(*(chosen.get(i, arg) for i, arg in enumerate(args))),
        {i: jnp.broadcast_to(args[i], shape) for i in places},
    )
    return jax.tree.map(stored, (value, pull_back(jnp.ones_like(value))[0]))


def with_slopes(fn: Callable[[tuple[Array, ...], list[int]], tuple[Array, Slopes]]) -> PyTree:
    """A function of arrays, from one that also gives its slopes in the arguments at some places."""
    function = jax.custom_jvp(lambda *args: fn(args, [])[0])

    def rule(args: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
        value, slopes = fn(args, np.flatnonzero(moving(tangents)).tolist())
        return value, sum((slopes[i] * tangents[i] for i in slopes), jnp.zeros_like(value))

    function.defjvp(rule, symbolic_zeros=True)
    return lambda *args: function(*map(as_float, args))


def elementwise(fn: Callable[..., Array]) -> Callable[..., Array]:
    """`fn`, whose arguments broadcast, with derivatives from one reverse pass."""
    return with_slopes(functools.partial(_value_and_slopes, fn))


def log_integral(log_term: Callable[..., Array], rule: Rule, *args: PyTree) -> Array:
    """The logarithm of the integral of `exp(log_term(x, *args))` over x in [0, 1]."""

    def summed(args: tuple[Array, ...], places: list[int]) -> tuple[Array, Slopes]:
        def add(state: PyTree, node: Array) -> tuple[PyTree, None]:
            top, sums = state
            term, slopes = _value_and_slopes(functools.partial(log_term, node[0]), args, places)
            higher, ratio = term > top, stored(jnp.exp(-folded(term - top)))
            old, new = jnp.where(higher, ratio, 1), node[1] * jnp.where(higher, 1, ratio)
            sums = jax.tree.map(lambda so_far, part: old * so_far + new * part, sums, (1.0, slopes))
            return (jnp.where(higher, term, top), sums), None

        zero = jnp.zeros(jnp.broadcast_shapes(*(arg.shape for arg in args)))
        nothing = zero + jnp.finfo(zero.dtype).min, (zero, dict.fromkeys(places, zero))
        top, (total, slopes) = lax.scan(add, nothing, as_float(np.stack(rule, axis=1)))[0]
        return top + jnp.log(total), {i: slope / total for i, slope in slopes.items()}

    return with_slopes(summed)(*args)
