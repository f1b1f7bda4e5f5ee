"""Drawing parameters and data sets for numbered replicates.

Each purpose, model and replicate has a key of its own. So a replicate draws the same
numbers whatever else is run, and in whatever order.
"""

import copy
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.compiling import FAST_CODE, compiled
from pbcm_jax.core.crossfit.priors import MOST_REJECTIONS, Prior, infeasible_prior, sampling_stamp
from pbcm_jax.core.crossfit.replicate import stream_number
from pbcm_jax.core.distributions.base import Distribution
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.coordinates import Coordinates
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.run.engine.blocks import block_size, in_blocks

PARAMETERS, DATA, RESAMPLE, SECOND_ROUND, LEFT_OUT = range(5)


class Stream(NamedTuple):
    """The random numbers of a run, or of its pilot."""

    key: np.ndarray  # Its bits, which belong to no device.
    pilot: bool = False
    participant: str = ""

    def keys(self, purpose: int, name: str, index: np.ndarray) -> np.ndarray:
        """The bits of one key per replicate, for `as_keys`.

        Threefry is a block cipher, so keys that differ by a counter are independent.
        """
        path = (int(self.pilot), purpose, stream_number(name), *map(ord, self.participant))
        high, low = np.random.SeedSequence(self.key.tolist(), spawn_key=path).generate_state(2)
        return np.column_stack([np.full(len(index), high), low + index.astype("uint32")])


def as_stream(key: Any) -> Stream:
    return Stream(np.asarray(jax.random.key_data(inputs.as_key(key))))


def as_keys(bits: Array) -> Array:
    return jax.random.wrap_key_data(bits, impl="threefry2x32")


class Drawn(NamedTuple):
    params: Params
    rejected: Any = 0
    status: Any = 0  # Of the fits that gave the parameters.


class Simulator:
    def __init__(self, model: Model, design: PyTree, backend: str, prior: Prior | None = None):
        self.model, self.design, self.prior = model, design, prior
        self.stamp = self.model_stamp = sampling_stamp(model, design)
        if prior and prior.function.value:
            self.stamp = sampling_stamp(model, design, prior)
        self.block = block_size(inputs.outline(model, design).n_cells, backend) // 8

    def under(self, design: PyTree) -> "Simulator":
        """This simulator for another design of the same shapes, without tracing anything."""
        other = copy.copy(self)
        other.design = design
        return other

    def draw(self, stream: Stream, index: np.ndarray) -> tuple[Params, np.ndarray]:
        """Parameters from the prior, and the number of infeasible draws before each."""
        kernel = functools.partial(_draw, self.model, self.design, self.prior, stamp=self.stamp)
        keys = stream.keys(PARAMETERS, self.model.name, index)
        params, rejected = in_blocks(kernel, self.block, keys)
        if np.any(rejected == MOST_REJECTIONS):
            raise infeasible_prior(self.model)
        return params, rejected

    def simulate(
        self, stream: Stream, index: np.ndarray, params: Params, purpose: int = DATA
    ) -> tuple[PyTree, np.ndarray]:
        """Data sets, and the coordinates of the parameters behind them."""

        def kernel(keys: np.ndarray, params: Params) -> PyTree:
            data, *rest = _simulate(self.model, self.design, keys, params, self.stamp)
            return sample_each(data, keys) if isinstance(data, Distribution) else data, *rest

        keys = stream.keys(purpose, self.model.name, index)
        data, x, outside = in_blocks(kernel, self.block, keys, params)
        for name, rows in outside.items():
            if rows.any():
                raise ValueError(
                    f"The prior for model {self.model.name!r} gives {name} = "
                    f"{params[name][rows][0]}, outside {self.model.params[name]}. "
                    "Narrow the prior, or widen the space."
                )
        if all(np.isnan(leaf).all() for leaf in jax.tree.leaves(data)):
            raise ValueError(
                f"Model {self.model.name!r} simulates only NaN. Check that the design's numbers of "
                "trials are whole numbers."
            )
        return data, x


@compiled(static_argnames="stamp")
def _draw(
    model: Model, design: PyTree, prior: Prior, keys: Array, stamp: str
) -> tuple[Params, Array]:
    return jax.vmap(lambda key: prior.sample(key, model, design))(as_keys(keys))


@compiled(static_argnames="stamp")
def _simulate(
    model: Model, design: PyTree, keys: Array, params: Params, stamp: str
) -> tuple[PyTree, Array, dict[str, Array]]:
    """Built-in distributions come back unsampled, so that models share one compiled sampler."""
    coordinates = Coordinates(model.params)

    def simulate(key: Array, params: Params) -> tuple[PyTree, Array, dict[str, Array]]:
        x = coordinates.encode(params)
        outside = {
            name: jnp.any(jnp.abs(value - params[name]) > 1e-5 * (1 + jnp.abs(value)))
            for name, value in coordinates.decode(x).items()
        }
        result = model.distribution(params, design)
        return result if isinstance(result, Distribution) else result.sample(key), x, outside

    return jax.vmap(simulate)(as_keys(keys), params)


@jax.jit(compiler_options=FAST_CODE)
def sample_each(distributions: Distribution, keys: Array) -> Array:
    return jax.vmap(lambda distribution, key: distribution.sample(key))(
        distributions, as_keys(keys)
    )
