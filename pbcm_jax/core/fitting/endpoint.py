"""Where a descent ended, and the margins by which ends are told apart."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import Numbers, epsilon, float_dtype
from pbcm_jax.outcome import Status

RUNNING = -1
_SAME_OPTIMUM = 2e-4  # In nats: a fifth of what counts as a miss.
_HANDICAP = 1e-4  # In nats: what a descent that did not converge must win by.
# How much of a likelihood rounding may hide in a converged fit: 0.4 of what counts as a miss.
_MOST_HIDDEN = {"float32": (4e-3, Status.PRECISION), "float64": (4e-4, Status.ROUNDING)}


class Endpoint(NamedTuple):
    """Descents, which lie along the last axis within a solver, and elsewhere along the first."""

    x: Numbers
    refined: Numbers  # A last move from `x` that was not evaluated, and may be onto a bound.
    loss: Numbers
    margin: Numbers  # Losses closer than this are the same optimum.
    status: Numbers
    steps: Numbers
    flat: Numbers  # Whether some coordinate may be on a plateau.

    @classmethod
    def unreached(cls, count: int, size: int) -> "Endpoint":
        """Ends that any descent's will beat."""
        x, loss = (np.full(shape, np.nan, float_dtype()) for shape in ((count, size), count))
        status, steps = np.full(count, Status.INFEASIBLE, "int32"), np.zeros(count, "int32")
        return cls(x, x, loss, np.zeros_like(loss), status, steps, np.ones(count, bool))

    @property
    def converged(self) -> Numbers:
        return self.status == Status.CONVERGED

    @property
    def unfinished(self) -> Numbers:
        """Whether going on might make the descent converge."""
        return (self.status == Status.STEP_LIMIT) | (self.status == Status.STALLED)

    @property
    def slack(self) -> Numbers:
        """Losses this close count as one optimum when effort is measured."""
        return (200 * self.margin).clip(max=_SAME_OPTIMUM).clip(min=5 * self.margin)

    def reaches(self, best: "Endpoint") -> Numbers:
        return self.loss <= best.loss + best.slack + self.margin * self.converged

    def is_beaten_by(self, best: "Endpoint") -> Numbers:
        return ~self.reaches(best) & (best.loss < np.inf)

    def rank(self) -> Array:
        """Lower is better. A descent must win by its margin and, unless it converged, clearly."""
        handicap = jnp.clip(_HANDICAP, 2 * self.margin, 100 * self.margin)
        ranks = self.loss + jnp.where(self.converged, self.margin, handicap)
        # Data that are impossible at a valid point say more than an infeasible point does.
        worst = jnp.where(self.loss == jnp.inf, jnp.finfo(ranks.dtype).max, jnp.inf)
        return jnp.where(jnp.isfinite(ranks), ranks, worst)


def resolution(tolerance: float) -> float:
    """How far apart, in units of the loss, two converged fits of one optimum can be."""
    return max(min(1e3 * tolerance, _HANDICAP), 10 * tolerance, 1e3 * epsilon())


def margin_of(tolerance: float, unit: Array, floor: Array) -> Array:
    """For a descent that stops when under `floor` of its loss remains to be gained."""
    return resolution(tolerance) * unit + 5 * floor


def passing_status(gof: str, hidden: Array) -> Array:
    """The status of fits that passed the test, in which rounding may hide this much loss."""
    limit, failure = _MOST_HIDDEN[hidden.dtype.name]
    return jnp.where((gof == "nll") & (hidden > limit), failure, Status.CONVERGED)
