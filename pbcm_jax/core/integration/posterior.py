"""The likelihood of a data set, weighted by a prior and integrated over the parameters."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, as_float, epsilon
from pbcm_jax.core.compiling import compiled
from pbcm_jax.core.integration.information import Volume, orthogonalised
from pbcm_jax.core.integration.proposal import Proposal, fresh_normals, log_normal, product
from pbcm_jax.core.integration.smc import Particles
from pbcm_jax.core.integration.target import Target, batch_size, is_feasible
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.model import Model, Params

_ANCHOR_SDS = 4.0 ** np.arange(-5, 2)
_SCORING_STEPS = 10
_LOCAL_DRAWS, _WIDE_DRAWS = 28, 4


def log_likelihood(model: Model, design: PyTree, data: PyTree, params: Params) -> Array:
    """-inf where it is not finite, as at infeasible parameters."""
    value = as_float(jnp.sum(model.distribution(params, design).log_prob(data)))
    return jnp.where(jnp.isfinite(value), value, -jnp.inf)


class Posterior(Target):
    """The likelihood times the volume, or else times the uniform density on the model's spaces.

    A share `anchored` of the exploration starts around `best`, so that a narrow peak is not lost.
    """

    _leaves = ("model", "design", "data", "volume", "best", "anchored")
    _static = ("count", "width")

    def __init__(
        self,
        model: Model,
        design: PyTree,
        data: PyTree,
        volume: Volume | None,
        best: Params,
        anchored: float,
    ) -> None:
        self.model, self.design, self.data, self.volume = model, design, data, volume
        self.best, self.anchored = best, as_float(anchored)
        self.count = volume.count if volume else 2048
        self.width = volume.width if volume else inputs.outline(model, design).n_cells

    def log_density(self, z: Array, key: Array) -> tuple[Array, tuple[Array, Array]]:
        """The by-products are the log-likelihood and feasibility."""
        transform = self.transform
        logits = transform.logits(z)[0]
        params = transform.params(transform.within(logits) if self.volume else logits)
        fit = log_likelihood(self.model, self.design, self.data, params)
        prior = self.volume.log_density(z, key)[0] if self.volume else transform.log_reference(z)
        return fit + prior, (fit, is_feasible(key, self.model.distribution(params, self.design)))

    def _anchor(self) -> Array:
        return self.transform.near(self.best, math.sqrt(epsilon()) / 100)

    def draw_reference(self, key: Array) -> Array:
        keys = jax.random.split(key, 4)
        sd = jax.random.choice(keys[0], as_float(_ANCHOR_SDS))
        close = self._anchor() + sd * jax.random.normal(keys[1], (self.transform.size,))
        anchored = jax.random.uniform(keys[2]) < self.anchored
        return jnp.where(anchored, close, self.transform.draw(keys[3]))

    def log_reference(self, z: Array) -> Array:
        sds = as_float(_ANCHOR_SDS)[:, None]
        close = jax.scipy.stats.norm.logpdf((z - self._anchor())[None], 0, sds).sum(axis=1)
        return jnp.logaddexp(
            jnp.log(self.anchored / len(sds)) + jax.nn.logsumexp(close),
            jnp.log1p(-self.anchored) + self.transform.log_reference(z),
        )


def _params_at(volume: Volume, z: Array) -> Params:
    transform = volume.transform
    return transform.params(transform.within(transform.logits(z)[0]))


@compiled
def simulate_at(volume: Volume, z: Array, key: Array) -> PyTree:
    """One data set for each row of `z`."""

    def one(z: Array, key: Array) -> PyTree:
        return volume.model.distribution(_params_at(volume, z), volume.design).sample(key)

    return jax.vmap(one)(z, jax.random.split(key, len(z)))


@compiled
def log_marginals(
    volume: Volume, wide: Proposal, sources: Particles, data: PyTree, fits: Params, key: Array
) -> Array:
    """For each data set, the log integral of volume times likelihood, by importance sampling.

    The point that generated a data set joins its sample. That makes the reciprocal of the
    estimate unbiased, which is what NML needs, however rough the normal approximation is.
    """

    def one(row: tuple[Particles, PyTree, Params, Array]) -> Array:
        source, data, fit, key = row

        def fit_at(z: Array) -> Array:
            return log_likelihood(volume.model, volume.design, data, _params_at(volume, z))

        fit_key, draw_key, choice_key, volume_key = jax.random.split(key, 4)
        local = _laplace(volume, wide, fit_at, fit, fit_key)
        count = _LOCAL_DRAWS + _WIDE_DRAWS
        normals = fresh_normals(draw_key, count, len(source.z))
        volume_keys = jax.random.split(volume_key, count)
        near, far = jax.vmap(local.point)(normals), jax.vmap(wide.point)(normals)[0]
        share = _WIDE_DRAWS / count
        drawn = jnp.where(jax.random.uniform(choice_key, (count, 1)) < share, far, near)
        sizes = lax.map(lambda row: volume.log_density(*row)[0], (drawn, volume_keys))
        z = jnp.concatenate([drawn, source.z[None]])
        log_proposal = jnp.logaddexp(
            math.log(1 - share) + jax.vmap(local.log_density)(z),
            math.log(share) + jax.vmap(wide.log_density)(z),
        )
        weights = jnp.append(sizes, source.log_target) + lax.map(fit_at, z) - log_proposal
        return jax.nn.logsumexp(weights) - math.log(count + 1)

    rows = sources, data, fits, jax.random.split(key, len(sources.z))
    return lax.map(one, rows, batch_size=batch_size(volume.width))


class _Ellipse(NamedTuple):
    centre: Array
    mixing: Array
    unmixing: Array
    log_volume: Array

    def point(self, normals: Array) -> Array:
        return self.centre + product(self.mixing, normals)

    def log_density(self, z: Array) -> Array:
        return log_normal(product(self.unmixing, z - self.centre)) - self.log_volume


def _laplace(
    volume: Volume, prior: Proposal, fit_at: Callable[[Array], Array], fit: Params, key: Array
) -> _Ellipse:
    """A normal approximation to the posterior, by Fisher scoring from the best fit."""
    transform, size = volume.transform, volume.transform.size

    def height(z: Array) -> Array:
        return fit_at(z) - (product(prior.unmixing, z - prior.centre) ** 2).sum() / 2

    def step(_: int, state: tuple[Array, _Ellipse]) -> tuple[Array, _Ellipse]:
        z = state[0][jnp.argmax(lax.map(height, state[0]))]
        slopes = product(jax.jacfwd(lambda z: transform.logits(z)[0])(z), prior.mixing)
        root = product(slopes.T, volume.root(transform.within(transform.logits(z)[0]), key)[0])
        # Where the prior is standard normal, the posterior's precision is rows rows' = L L'.
        rows = jnp.concatenate([jnp.nan_to_num(root), jnp.eye(size)], axis=1)
        parts, lengths = orthogonalised(rows)
        basis = parts / lengths[:, None]  # The inverse of L, times rows.
        mixing = product(prior.mixing, basis[:, -size:].T)
        unmixing = product(product(basis, rows.T), prior.unmixing)
        log_volume = jnp.log(jnp.abs(jnp.diagonal(prior.mixing)) / lengths).sum()
        move = jnp.nan_to_num(product(mixing, product(mixing.T, jax.grad(height)(z))))
        candidates = z[None] + as_float([0, 0.1, 0.4, 1])[:, None] * move[None]
        return candidates, _Ellipse(z, mixing, unmixing, log_volume)

    offset = jnp.nan_to_num(transform.near(fit, 1e-4) - prior.centre)
    starts = prior.centre[None] + as_float([0, 0.7, 0.95, 1])[:, None] * offset[None]
    blank = _Ellipse(prior.centre, prior.mixing, prior.unmixing, as_float(0))
    return lax.fori_loop(0, _SCORING_STEPS, step, (starts, blank))[1]
