"""Parameters and data sets for a block of numbered replicates."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pbcm_jax.core.arrays import Numbers, PyTree
from pbcm_jax.core.closure import Closure
from pbcm_jax.core.compiling import FAST_CODE, FAST_COMPILE, ONE_THREAD, compiled
from pbcm_jax.core.crossfit.priors import Prior
from pbcm_jax.core.distributions.base import Distribution
from pbcm_jax.core.distributions.discrete import Binomial, Multinomial
from pbcm_jax.core.keys import replicate_keys
from pbcm_jax.core.model.coordinates import Coordinates
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.rows import PARTS, map_rows

_ROUNDING = 1e-5  # By how much, relatively, a parameter may lie outside its space.
# Counts redrawn at their own proportions have (n - 1) / n of the variance that they should. Below
# this n, a random trial is left out first, which undoes that (Hesterberg's bootknife).
FEW_TRIALS = 10


class Replicates(NamedTuple):
    numbers: Array
    real: Numbers  # How many are not padding.

    def map(self, fn: Callable[..., PyTree], *columns: PyTree) -> PyTree:
        """`fn(index, *columns)`, a part at a time."""
        width = len(self.numbers) // (PARTS if jax.default_backend() == "cpu" else 1)
        return map_rows(fn, self.real, width, self.numbers, *columns)


class Generated(NamedTuple):
    data: PyTree  # Or a built-in distribution, so that all models share one compiled sampler.
    x: Array  # The coordinates of the parameters.
    params: Params
    rejected: Array  # Infeasible draws from the prior, before each.
    outside: dict[str, Array]  # Which parameters lie outside their spaces.


# Optimising the unrolled random number generator takes a second, and gains nothing.
@functools.partial(
    compiled, options=FAST_COMPILE | ONE_THREAD | {"xla_backend_optimization_level": 1}
)
def generate(
    model: Model,
    design: PyTree,
    prior: Prior | None,
    params: Params | None,
    roots: tuple[Array, Array],
    replicates: Replicates,
) -> Generated:
    """From the prior or else the given parameters. `roots` are for parameters, then for data."""
    coordinates = Coordinates(model.params)

    def one(prior_key: Array, data_key: Array, params: Params) -> Generated:
        params, rejected = (
            prior.sample(prior_key, model, design) if prior else (params, jnp.int32(0))
        )
        x = coordinates.encode(params)
        outside = {
            name: jnp.any(jnp.abs(value - params[name]) > _ROUNDING * (1 + jnp.abs(value)))
            for name, value in coordinates.decode(x).items()
        }
        result = model.distribution(params, design)
        data = result if isinstance(result, Distribution) else result.sample(data_key)
        return Generated(data, x, params, rejected, outside)

    def part(index: Array, params: Params) -> Generated:
        return jax.vmap(one)(
            replicate_keys(roots[0], index), replicate_keys(roots[1], index), params
        )

    return replicates.map(part, params)


@functools.partial(compiled, options=FAST_CODE | ONE_THREAD)
def sample_each(distributions: Distribution, root: Array, replicates: Replicates) -> Array:
    def part(index: Array, some: Distribution) -> Array:
        return jax.vmap(type(some).sample)(some, replicate_keys(root, index))

    return replicates.map(part, distributions)


@compiled
def resample_each(
    resampler: Closure, design: PyTree, data: PyTree, root: Array, replicates: Replicates
) -> PyTree:
    each = jax.vmap(lambda key: resampler(key, design, data))
    return replicates.map(lambda index: each(replicate_keys(root, index)))


@compiled
def observed_counts(
    blank: Binomial | Multinomial, data: Array, left_out: Array | None, *, size: int, most: float
) -> Binomial | Multinomial:
    """A block of the data's own distribution, with at `most` so many trials in a cell.

    Each cell that has few trials is without the one that is `left_out`.
    """
    p, n = (
        blank.comparable(data)[0],
        blank.n[..., None] if isinstance(blank, Multinomial) else blank.n,
    )
    p = jnp.broadcast_to(p, (size, *p.shape))
    if left_out is not None:
        p = jnp.where((n > 1) & (n < FEW_TRIALS), (data - left_out) / jnp.maximum(n - 1, 1), p)
    return type(blank)(jnp.minimum(blank.n, most), p)
