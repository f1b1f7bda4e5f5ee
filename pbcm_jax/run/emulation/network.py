"""A small neural network from a model's parameters to its outcomes' probabilities."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from pbcm_jax.core.arrays import Numbers
from pbcm_jax.core.compiling import FAST_CODE, ONE_THREAD, compiled
from pbcm_jax.core.model.model import Params
from pbcm_jax.core.rows import padded

# Measured on binned Wiener and LCA processes: wider or penalised networks were no more exact, and
# Adam left more error than Muon where simulations were many.
_WIDTH, _DEPTH, _RATE, _BATCH = 32, 4, 0.02, 256
_MANY_OUTPUTS = 64  # From which the width is doubled.
_WARM_UP, _LEAST_STEPS, _MOST_STEPS = 100, 1000, 24_000
_STEPS_PER_ROOT = 1, 4  # Times the root of the trials: for a draft, and otherwise.
MOST_ROWS, _DRAWS = 2**15, 2**19  # Fixed, so that training compiles once.

Layers = list[tuple[Numbers, Numbers]]  # Weights and biases.


class Network(NamedTuple):
    centre: Numbers
    scale: Numbers
    layers: Layers

    @classmethod
    def untrained(cls, inputs: int, outputs: int) -> "Network":
        rng = np.random.default_rng(0)
        sizes = [inputs, *[_WIDTH * (1 + (outputs >= _MANY_OUTPUTS))] * _DEPTH, outputs]
        layers = [
            (rng.standard_normal((a, b), "float32") / max(a, 1) ** 0.5, np.zeros(b, "float32"))
            for a, b in itertools.pairwise(sizes)
        ]
        return cls(np.zeros(inputs), np.ones(inputs), layers)

    def probabilities(self, params: Params, shape: tuple[int, ...]) -> Array:
        """Far from its centre a value counts by its logarithm, since bounds may be generous."""
        inputs = jnp.arcsinh((as_inputs(params) - self.centre) / self.scale)
        return jax.nn.softmax(_forward(self.layers, inputs).reshape(shape))


def as_inputs(params: Params) -> Array:
    return jnp.concatenate([jnp.zeros(0), *(jnp.ravel(params[name]) for name in sorted(params))])


def _forward(layers: Layers, hidden: Array) -> Array:
    for i, (weights, bias) in enumerate(layers):
        hidden = (
            jnp.matmul(jax.nn.silu(hidden) if i else hidden, weights, precision="highest") + bias
        )
    return hidden


def trained(values: np.ndarray, shares: np.ndarray, trials: np.ndarray, *, draft: bool) -> Network:
    """From rows of parameter values, each with the (cells, outcomes) shares of so many trials."""
    rng, weights = np.random.default_rng(0), np.cumsum(trials, dtype=float)
    order = rng.permutation(
        np.searchsorted(weights, (np.arange(_DRAWS) + 0.5) * weights[-1] / _DRAWS)
    )
    low, centre, high = np.quantile(values[order[:MOST_ROWS]], [0.1, 0.5, 0.9], axis=0)
    # Nearly all fits may lie on one bound.
    usual = 0.05 * np.minimum(np.ptp(values, axis=0), np.maximum(np.abs(centre), 1))
    scale = np.where(high - low > 1e-5 * usual, (high - low) / 2, np.where(usual > 0, usual, 1))
    rows = padded((np.arcsinh((values - centre) / scale).astype("float32"), shares), MOST_ROWS)
    steps = np.clip(_STEPS_PER_ROOT[not draft] * np.sqrt(weights[-1]), _LEAST_STEPS, _MOST_STEPS)
    first = Network.untrained(values.shape[1], shares[0].size).layers
    with jax.enable_x64(False):
        layers = _train(first, *rows, order.astype("int32").reshape(-1, _BATCH), np.int32(steps))
        return Network(centre, scale, jax.device_get(layers))


@functools.partial(compiled, options=FAST_CODE | ONE_THREAD)
def _train(layers: Layers, inputs: Array, shares: Array, batches: Array, steps: Array) -> Layers:
    def rate(step: Array) -> Array:
        return _RATE * jnp.minimum((step + 1) / _WARM_UP, 1 - step / steps)

    def loss(layers: Layers, rows: Array) -> Array:
        logits = _forward(layers, inputs[rows]).reshape(len(rows), *shares.shape[1:])
        return optax.softmax_cross_entropy(logits, shares[rows]).mean()

    optimizer = optax.contrib.muon(rate)

    def step(i: Array, state: tuple[Layers, optax.OptState]) -> tuple[Layers, optax.OptState]:
        slopes = jax.grad(loss)(state[0], batches[i % len(batches)])
        updates, moments = optimizer.update(slopes, state[1], state[0])
        return optax.apply_updates(state[0], updates), moments

    return lax.fori_loop(0, steps, step, (layers, optimizer.init(layers)))[0]
