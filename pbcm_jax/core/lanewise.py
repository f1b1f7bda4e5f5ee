"""Small linear algebra across *lanes*: independent problems that lie along the last axis.

With that axis last every operation is a plain vector loop, which at these sizes beats LAPACK and
XLA's own reductions many times over.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbcm_jax.core.arrays import epsilon

_WRITTEN_OUT = 12  # Terms of a sum. More would take too long to compile.
_FEW_COORDINATES = 4  # Up to here, products and sums beat a matrix product and its transposes.
_MOST_SWEPT = 32  # Unknowns, beyond which LAPACK is quicker.


def lanewise(fn: Callable[..., Any]) -> Callable[..., Any]:
    return jax.vmap(fn, in_axes=-1, out_axes=-1)


def choose(mask: Array, new: Any, old: Array) -> Array:
    """`where`, by lane."""
    return jnp.where(jnp.expand_dims(mask, range(jnp.ndim(old) - 1)), new, old)


def take(array: Array, rows: Array | np.ndarray) -> Array:
    """Rows that are known to exist."""
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def total(terms: Array) -> Array:
    """The sum over the first axis. Written out, a short sum fuses with what makes its terms."""
    if len(terms) > _WRITTEN_OUT:
        return terms.sum(axis=0)
    return functools.reduce(operator.add, jnp.unstack(terms))


def stored(x: Array) -> Array:
    """`x`, computed once. On CPUs, XLA repeats cheap arithmetic for each use, but no division."""
    if jax.default_backend() != "cpu":
        return x
    return x / jnp.where(jnp.isnan(x), 2, 1).astype(x.dtype)


def polynomial(coefficients: list[float], x: Array) -> Array:
    """By Horner's rule. The constant term comes first."""
    value = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value


def fast_erf(x: Array) -> Array:
    """`erf` as arithmetic that vectorises: on CPUs, XLA's is a call per float64."""
    if x.dtype != np.float64:
        return lax.erf(x)
    terms = [
        (-1) ** k * 2 / (math.sqrt(math.pi) * math.factorial(k) * (2 * k + 1)) for k in range(12)
    ]
    series = polynomial(terms, x * x)
    return jnp.where(jnp.abs(x) < 0.5, x * series, jnp.sign(x) * (1 - lax.erfc(jnp.abs(x))))


@jax.custom_jvp
def fast_log(x: Array) -> Array:
    """`log` as arithmetic that vectorises: on CPUs, XLA's can be a call per float64."""
    if x.dtype != np.float64:
        return jnp.log(x)
    # x = 2^exponent * m with m within a factor of sqrt(2) of 1, and ln m = 2 artanh(s).
    bits = lax.bitcast_convert_type(x, np.int64)
    exponent = (bits - np.float64(math.sqrt(0.5)).view(np.int64)) >> 52
    m = lax.bitcast_convert_type(bits - (exponent << 52), np.float64)
    s = (m - 1) / (m + 1)
    series = polynomial([2 / odd for odd in range(1, 22, 2)], s * s)
    special = jnp.where(x == 0, -jnp.inf, jnp.where(x > 0, x, jnp.nan))
    return jnp.where((x > 0) & (x < jnp.inf), s * series + exponent * math.log(2), special)


fast_log.defjvps(lambda tangent, _, x: tangent / x)


def chain(jacobian: Array, slope: Array, weight: Array) -> tuple[Array, Array]:
    """The gradient and Gauss-Newton curvature of a sum over cells, the Jacobian's first axis."""
    gradient = total(jacobian * slope[:, None])
    weighted = jacobian * weight[:, None]
    if len(jacobian) > _WRITTEN_OUT and jacobian.shape[1] > _FEW_COORDINATES:
        return gradient, jnp.einsum("cil,cjl->ijl", weighted, jacobian, precision="highest")
    return gradient, total(weighted[:, :, None] * jacobian[:, None])


def least_pivot() -> float:
    """Enough added curvature to solve for parameters that are not identified."""
    return max(1e-13, 8 * epsilon())


def deepest_pivot() -> float:
    """The least curvature at which a step is not made of the gradient's rounding alone."""
    return epsilon() ** 1.25


def solve(matrix: Array, vector: Array, least: Any) -> tuple[Array, Array]:
    """Solve symmetric systems with diagonals near 1, and give a guide to their least pivots.

    Taking each pivot's magnitude keeps a Newton step downhill where the curvature is negative.
    No pivot is below `least`, which also stands in for those that are lost in rounding.
    """
    n = len(vector)
    if n > _MOST_SWEPT:
        matrix += least_pivot() * jnp.eye(n)[:, :, None]
        # On a CPU, two batched LAPACK calls at once can wait for each other's threads for ever.
        solution = lax.platform_dependent(
            (jnp.moveaxis(matrix, -1, 0), vector.T),
            cpu=lambda systems: lax.map(lambda system: jnp.linalg.solve(*system), systems),
            default=lambda systems: jax.vmap(jnp.linalg.solve)(*systems),
        )
        return solution.T, jnp.zeros_like(vector[0])
    pick = functools.partial(lax.dynamic_index_in_dim, allow_negative_indices=False)

    def sweep(k: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        system, weakest = state
        row = pick(system, k, 0)
        pivot = jnp.abs(pick(row, k, 1))
        pivot = jnp.maximum(jnp.where(pivot > 8 * epsilon(), pivot, 0), least)
        row = row * (1 / pivot)
        system = jnp.where(
            jnp.arange(n)[:, None, None] == k, row, system - pick(system, k, 1) * row
        )
        return system, jnp.minimum(weakest, pivot[0, 0])

    system = jnp.concatenate([matrix, vector[:, None]], axis=1)
    system, weakest = lax.fori_loop(0, n, sweep, (system, jnp.ones_like(vector[0])))
    return system[:, -1], weakest
