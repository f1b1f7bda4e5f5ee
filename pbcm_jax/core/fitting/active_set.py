"""The face on which an optimum lies: the bounds, walls and kinks that hold it in place.

When the inputs move a little, the optimum stays on its face, and there the loss is smooth.
Lengths here are in units over which the curvature changes the loss by about one of its units.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, epsilon
from pbcm_jax.core.distributions.discrete import Counts
from pbcm_jax.core.fitting.inverse import inverse, times
from pbcm_jax.core.fitting.objective import Objective
from pbcm_jax.core.model.coordinates import Coordinates
from pbcm_jax.core.tangents import with_slope_of

_MOST_KINKS = 8


class ActiveSet(NamedTuple):
    x: Array
    at_lower: Array
    at_upper: Array
    scale: Array  # Each coordinate's unit of length, or 0 if it is held.
    unit: Array  # That of the loss.
    probes: Array  # (kinks, coordinates): short steps across the kinks, or zeros.
    mixture: Array  # Makes independent constraints of the `_restraints` that are active.
    multipliers: Array

    def place(self, coordinates: Coordinates, shift: Array) -> Array:
        """The point `shift` from the optimum. Coordinates on a bound move with that bound."""
        bound = jnp.where(self.at_upper, coordinates.upper, 0)
        held = with_slope_of(self.x, jnp.where(self.at_lower, coordinates.lower, bound))
        return jnp.where(self.scale > 0, self.x + self.scale * shift, held)

    def lagrangian(self, objective: Objective, data: PyTree, point: Array) -> Array:
        """In the loss's units. `point` holds a shift, then the multipliers."""
        shift, multipliers = jnp.split(point, 2)
        x = self.place(objective.coordinates, shift)
        loss, restraints = _restraints(objective, data, x, self.probes)
        return loss / self.unit + jnp.sum(multipliers * times(self.mixture, restraints))


def smooth_loss(objective: Objective, data: PyTree, x: Array) -> Array:
    """The GOF, except that a built-in RMSD is a sum of squares, which is smooth at 0 too."""
    if is_squared(objective):
        return objective.loss(x, data)
    if objective.cellwise and isinstance(distribution := objective.distribution(x), Counts):
        return -distribution.textbook_log_prob(data)  # Far less to trace, with the same slopes.
    return objective.goodness(x, data)


def is_squared(objective: Objective) -> bool:
    return objective.cellwise and objective.gof == "rmsd"


def _restraints(objective: Objective, data: PyTree, x: Array, probes: Array) -> tuple[Array, Array]:
    """The loss, and all that could have to stay constant.

    On a wall or an edge, the slack does. On a kink, so does the change in the loss across it.
    """
    points = x + jnp.concatenate([jnp.zeros_like(x)[None], probes])
    losses = jax.vmap(lambda x: smooth_loss(objective, data, x))(points)
    return losses[0], jnp.concatenate([objective.slack(x, data), losses[1:] - losses[0]])


def active_set_of(objective: Objective, data: PyTree, x: Array, resolution: float) -> ActiveSet:
    """The face of `x`, which is within `resolution` units of loss of an optimum."""
    coordinates, eps = objective.coordinates, epsilon()
    lower, upper = coordinates.lower, coordinates.upper
    below, above = x - lower, upper - x
    # Just inside a bound, a slope such as a square root's is finite.
    nudge = jnp.minimum(eps * jnp.abs(x) + eps**2, (upper - lower) / 2)
    x = x + jnp.where(below <= 0, nudge, jnp.where(above <= 0, -nudge, 0))

    def slopes(x: Array) -> tuple[Array, tuple[Array, Array]]:
        loss, gradient = jax.value_and_grad(smooth_loss, 2)(objective, data, x)
        return gradient, (loss, gradient)

    hessian, (loss, gradient) = jax.jacfwd(slopes, has_aux=True)(x)
    unit = jnp.ones_like(loss) if objective.gof == "nll" else jnp.abs(loss) + 1e-20
    gradient, curvature = _finite(gradient / unit), _finite(jnp.abs(jnp.diagonal(hessian)) / unit)
    stiffness = curvature + math.sqrt(eps) * gradient**2  # The loss may be straight.
    scale = jnp.where(stiffness > eps**4, lax.rsqrt(stiffness), 1)

    def holds(distance: Array, force: Array) -> Array:
        """A solver may stop short of what blocks it, but only where the rest gains nothing."""
        return (distance <= force) & (distance * force <= 100 * resolution)

    held = (jnp.minimum(below, above) <= 0) | holds(
        jnp.minimum(below, above) / scale, jnp.abs(gradient) * scale
    )
    at_lower = held & jnp.where(below == above, gradient > 0, below < above)
    at_upper = held & ~at_lower
    for run in coordinates.simplices:
        # Decoding divides a simplex by its sum, so one of its coordinates can stand still.
        held = held.at[run.start + jnp.argmax(x[run])].set(True)
    scale = jnp.where(held, 0, scale)
    force = gradient * scale

    # A prediction is known only to its last digit, so that much is left between it and a wall.
    slack = jnp.abs(objective.slack(x, data)) + eps * bool(objective.walls)
    normals = _finite(jax.jacfwd(objective.slack)(x, data) * scale[None])
    lengths = jnp.linalg.norm(normals, axis=1)
    on_wall = (lengths > 0) & holds(slack / lengths, jnp.linalg.norm(force))
    normals = jnp.where(on_wall[:, None], normals, 0)

    def probe(i: int, found: tuple[Array, Array]) -> tuple[Array, Array]:
        """A force that nothing balances yet must press against a kink, just downhill."""
        probes, jumps = found
        known = jnp.concatenate([normals, jumps])
        along_face = jnp.eye(len(x)) - times(_inverse(known), known)
        rest = times(along_face, times(force, along_face))
        size = jnp.sum(rest * force)
        step = jnp.where(size > 10 * resolution, -3 * resolution * scale * rest / size, 0)
        jump = jax.grad(smooth_loss, 2)(objective, data, x + step) * scale / unit - force
        is_kink = (size > 10 * resolution) & (jnp.sum(jump * rest) < -size / 2)
        return (
            probes.at[i].set(jnp.where(is_kink, step, 0)),
            jumps.at[i].set(jnp.where(is_kink, jump, 0)),
        )

    blank = jnp.zeros((min(len(x), _MOST_KINKS), len(x)), x.dtype)
    probes, jumps = lax.fori_loop(0, len(blank), probe, (blank, blank)) if len(x) else (blank,) * 2
    normals = jnp.concatenate([normals, jumps])
    mixture = _inverse(normals)
    mixture = mixture.at[:, len(slack) :].divide(unit)
    return ActiveSet(x, at_lower, at_upper, scale, unit, probes, mixture, -force)


def _inverse(normals: Array) -> Array:
    """An inverse for rows of any lengths that may repeat each other or be zero."""
    lengths = jnp.linalg.norm(normals, axis=1)
    weights = jnp.where(lengths > 0, 1 / lengths, 0)
    directions = _finite(normals * weights[:, None])
    return inverse(directions, math.sqrt(epsilon())) * weights[None]


def _finite(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0)
