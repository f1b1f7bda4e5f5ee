"""A distribution fitted to a sample, which can be drawn from and whose density is known."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import ndtr

from pbcm_jax.core.arrays import as_float, epsilon

_SPACING = 0.6
_SCORES = _SPACING * np.arange(-7, 8)  # The normal scores of the knots.
_GUESSED = 3  # Knots in each tail that lie beyond what a sample shows.
_TAIL_GROWTH = 1.25  # As in an exponential tail.
# The normals share an sd, which is sometimes large: groups of parameters can stray far together.
_SPREADS, _SHARES = np.array([0.9, 1.15, 1.5, 2.2]), np.array([0.5, 0.27, 0.15, 0.08])


class Proposal(NamedTuple):
    """Normals, each bent to a marginal's shape by a broken line, and then mixed."""

    centre: Array
    mixing: Array  # (d, d), lower triangular.
    unmixing: Array  # Its inverse.
    knots: Array  # (knots, d).

    def point(self, normals: Array) -> tuple[Array, Array]:
        """The point that these normals give, and the log density there."""
        bent, log_slope = _broken_line(normals, as_float(_SCORES)[:, None], self.knots)
        log_volume = log_slope + jnp.log(jnp.abs(jnp.diagonal(self.mixing))).sum()
        return self.centre + product(self.mixing, bent), log_normal(normals) - log_volume

    def normals(self, z: Array) -> Array:
        """The inverse of `point`."""
        white = product(self.unmixing, z - self.centre)
        return _broken_line(white, self.knots, as_float(_SCORES)[:, None])[0]

    def log_density(self, z: Array) -> Array:
        return self.point(self.normals(z))[1]


def product(a: Array, b: Array) -> Array:
    """A matrix product that keeps all its digits on a GPU too."""
    return jnp.matmul(a, b, precision="highest")


def log_normal(normals: Array) -> Array:
    """The log density of `fresh_normals`."""
    return jax.nn.logsumexp(_by_spread(normals))


def _by_spread(normals: Array) -> Array:
    """The joint log density of the normals and each spread."""
    scale = np.log(_SHARES) - len(normals) * np.log(_SPREADS * math.sqrt(2 * math.pi))
    return as_float(scale) - (normals**2).sum() / as_float(2 * _SPREADS**2)


def stepped(key: Array, normals: Array, lengths: Array) -> Array:
    """An autoregressive step from each row, which leaves their distribution as it is.

    A step of length 0 stays, and one of length 1 is a fresh draw.
    """
    noise, lengths = jax.random.normal(key, (len(normals), normals.shape[1] + 1)), lengths[:, None]
    likely = jax.nn.softmax(jax.vmap(_by_spread)(normals))
    shares = jnp.where(lengths < 1, likely, as_float(_SHARES)[None])
    chosen = (ndtr(noise[:, :1]) > jnp.cumsum(shares, axis=1)[:, :-1]).sum(axis=1, keepdims=True)
    return jnp.sqrt(1 - lengths**2) * normals + lengths * as_float(_SPREADS)[chosen] * noise[:, 1:]


def fresh_normals(key: Array, count: int, size: int) -> Array:
    return stepped(key, jnp.zeros((count, size)), jnp.ones(count))


def fit_proposal(z: Array) -> Proposal:
    count, size = z.shape
    centre = z.mean(axis=0)
    centred = z - centre[None]
    # Unlike a Cholesky factor of the covariance, this keeps the width of a narrow ridge.
    floor = jnp.diag(8 * epsilon() * (1 + jnp.abs(centre)))
    mixing = jnp.linalg.qr(jnp.concatenate([centred / math.sqrt(count), floor]), mode="r").T
    unmixing = solve_triangular(mixing, jnp.eye(size), lower=True)
    white = jnp.sort(product(unmixing, centred.T), axis=1)
    shares = [math.erfc(-score / math.sqrt(2)) / 2 for score in _SCORES[_GUESSED:-_GUESSED]]
    quantiles = white[:, (np.array(shares) * count).astype(int)].T
    widths = jnp.maximum(jnp.diff(quantiles, axis=0), 0.01)
    growth = as_float(_TAIL_GROWTH ** np.arange(1, _GUESSED + 1))[:, None]
    below, above = growth[::-1] * widths[:1], growth * widths[-1:]
    first = quantiles[:1] - below.sum(axis=0, keepdims=True)
    knots = jnp.cumsum(jnp.concatenate([first, below, widths, above]), axis=0)
    return Proposal(centre, mixing, unmixing, knots)


def _broken_line(x: Array, xs: Array, ys: Array) -> tuple[Array, Array]:
    """Each entry of `x` through its own line, whose ends run on, and the summed log slopes."""
    xs, ys = jnp.broadcast_arrays(xs, ys)
    piece, column = (x[None] > xs[1:-1]).sum(axis=0), np.arange(len(x))
    slope = (jnp.diff(ys, axis=0) / jnp.diff(xs, axis=0))[piece, column]
    return ys[piece, column] + slope * (x - xs[piece, column]), jnp.log(slope).sum()
