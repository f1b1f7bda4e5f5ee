"""Fisher information by automatic differentiation, and the volume that it measures."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, as_float
from pbcm_jax.core.compiling import compiled
from pbcm_jax.core.distributions.base import Distribution
from pbcm_jax.core.integration.proposal import product
from pbcm_jax.core.integration.target import Target, batch_size, is_feasible
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.model import Model

DEEPEST = 8  # The depth at which a volume is cut off, so that an infinite one can be explored.
_BASELINE = 0.25  # The range of depths that gives the slope of the extrapolation.


class Health(NamedTuple):
    feasible: Array
    finite: Array  # Whether the derivatives are.
    independence: Array  # The least sine between one parameter's effect and those before it.


class Volume(Target):
    """The square root of the determinant of the information in one whole data set.

    With `padded`, it is the number of distinguishable distributions per unit volume instead,
    where every parameter's range counts as at least one. That is never singular.
    """

    _leaves = ("model", "design")
    _static = ("simulations", "padded", "count", "width")

    def __init__(
        self, model: Model, design: PyTree, *, padded: bool = False, effort: int = 1
    ) -> None:
        self.model, self.design, self.padded = model, design, padded
        outline = inputs.outline(model, design)
        exact = outline.built_in
        self.simulations = 0 if exact else effort * max(64, 8 * model.n_params)
        self.count = 2048 if exact or model.n_params > 8 else 512
        self.width = outline.n_cells * model.n_params * max(self.simulations, 1)

    def root(self, logits: Array, key: Array) -> tuple[Array, Array]:
        """R with one row per logit, such that the information is R R', and feasibility."""
        transform = self.transform

        def distribution_at(logits: Array) -> Distribution:
            return self.model.distribution(transform.params(logits), self.design)

        here = distribution_at(logits)
        if self.simulations:
            data = jax.vmap(here.sample)(jax.random.split(key, self.simulations))

            def log_probs(logits: Array) -> Array:
                there = distribution_at(logits)
                return jax.vmap(lambda one: jnp.sum(there.log_prob(one)))(data)

            return jax.jacfwd(log_probs)(logits).T / self._norm(), is_feasible(key, here)
        slopes = jax.jacfwd(lambda logits: distribution_at(logits).prediction.ravel())(logits).T
        weights = jnp.sqrt(here.terms(jnp.zeros(here.data_shape)).information).ravel()[None]
        # A weight overflows where a probability has all but vanished, and its slope with it.
        return jnp.where(jnp.isfinite(weights), weights * slopes, 0), here.feasible()

    def _norm(self) -> float:
        """About the root of the number of simulations, but unbiased if scores are normal."""
        n, k = self.simulations, self.model.n_params
        chi = (math.lgamma((n - i + 1) / 2) - math.lgamma((n - i) / 2) for i in range(k))
        return math.sqrt(2) * math.exp(sum(chi) / k)

    def log_density(self, z: Array, key: Array) -> tuple[Array, Health]:
        """Closer to a bound than rounding resolves, the log density runs on in a straight line.

        That is how it behaves there if predictions are ratios of powers of the parameters. It
        matters in float32, which cannot resolve a quarter of the volume of FLMP.
        """
        transform = self.transform
        logits, stretch = transform.logits(z)
        depth = transform.depths(logits).max()

        def measure(state: tuple[Array, Array, Health]) -> tuple[Array, Array, Health]:
            i, values, _ = state
            value, health = self._at(transform.within(logits, 1 - _BASELINE * i), key)
            return i + 1, values.at[i].set(value), health

        # As a loop, the second point costs nothing in a batch that has no need of it.
        start = jnp.int32(0), jnp.zeros(2), Health(jnp.bool_(True), jnp.bool_(True), as_float(0))
        _, (edge, inner), health = lax.while_loop(lambda s: s[0] < 1 + (depth > 1), measure, start)
        value = edge + stretch + jnp.where(depth > 1, (edge - inner) * (depth - 1) / _BASELINE, 0)
        return jnp.where(jnp.isfinite(value) & (depth < DEEPEST), value, -jnp.inf), health

    def _at(self, logits: Array, key: Array) -> tuple[Array, Health]:
        root, feasible = self.root(logits, key)
        if self.padded:
            arcsine = 1 / (2 * math.pi * jnp.cosh(logits / 2))
            root = jnp.concatenate([root / math.sqrt(2 * math.pi), jnp.diag(arcsine)], axis=1)
        heights = orthogonalised(root)[1]
        sines = heights / jnp.linalg.norm(root, axis=1)
        health = Health(feasible, jnp.isfinite(root).all(), sines.min())
        return jnp.where(feasible, jnp.log(heights).sum(), -jnp.inf), health


@compiled
def roots_at(volume: Volume, z: Array, key: Array) -> tuple[Array, Array, Array]:
    """For each row of `z`: the nearest resolved logits, `Volume.root` there, and feasibility."""

    def one(z: Array) -> tuple[Array, Array, Array]:
        logits = volume.transform.within(volume.transform.logits(z)[0])
        return logits, *volume.root(logits, key)

    return lax.map(one, z, batch_size=batch_size(volume.width))


def orthogonalised(rows: Array) -> tuple[Array, Array]:
    """Modified Gram-Schmidt: each row's part at right angles to those before it, and its length.

    Forming the information matrix first would lose half the digits, and batches of LAPACK calls
    can deadlock XLA's thread pool on a machine with few cores.
    """

    def sweep(rows: Array, i: Array) -> tuple[Array, tuple[Array, Array]]:
        row = rows[i]
        products = product(rows, row)
        return rows - (products / products[i])[:, None] * row[None], (row, jnp.sqrt(products[i]))

    return lax.scan(sweep, rows, jnp.arange(len(rows)))[1]
