"""An inverse for matrices of any rank.

It is plain elimination because two batched LAPACK calls in one program can deadlock XLA on a CPU.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

times = functools.partial(jnp.matmul, precision="highest")


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def inverse(matrix: Array, cutoff: float) -> Array:
    """G with `matrix @ G @ matrix == matrix`: the inverse of a block of full rank, among zeros.

    The block grows by the largest entry that it leaves unexplained, while that is over `cutoff`.
    """
    rows, columns = matrix.shape

    def grow(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        found, rest = state
        i, j = jnp.unravel_index(jnp.argmax(jnp.abs(rest)), rest.shape)
        weight = jnp.where(jnp.abs(rest[i, j]) <= cutoff, 0, 1 / rest[i, j])
        column = (jnp.arange(columns) == j) - times(found, matrix[:, j])
        row = (jnp.arange(rows) == i) - times(matrix[i], found)
        rest -= jnp.outer(rest[:, j] * weight, rest[i])
        return found + jnp.outer(column * weight, row), rest.at[i].set(0).at[:, j].set(0)

    start = jnp.zeros_like(matrix.T), matrix
    return lax.fori_loop(0, min(rows, columns), grow, start)[0] if matrix.size else start[0]


@inverse.defjvp
def _inverse_slope(
    cutoff: float, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    found = inverse(primals[0], cutoff)
    return found, -times(times(found, tangents[0]), found)
