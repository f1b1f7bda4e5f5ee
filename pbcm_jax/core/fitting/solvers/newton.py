"""The default solver: a projected gradient, scaled by curvature.

Each step tries one point. Three things keep it going where Newton's method would stop:

- Damping (Levenberg-Marquardt) shortens steps where the quadratic is a poor guide.
- On meeting a wall such as p = 1, it adds a barrier to the loss, and then lets it fade.
- At a kink, each refused trial shows how the gradient jumps. That jump is added to the
  curvature, so that later steps run along the kink and not across it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.fitting.endpoint import RUNNING, Endpoint, margin_of, passing_status
from pbcm_jax.core.fitting.objective import Expansion, Objective
from pbcm_jax.core.fitting.solvers import quadratic
from pbcm_jax.core.fitting.solvers.base import Solver, magnitudes
from pbcm_jax.core.lanewise import choose, deepest_pivot
from pbcm_jax.outcome import Status

_FIRST_DAMPING = 1e-2  # Most starts are near enough for almost a whole Newton step.
_GOOD, _FAIR = 0.75, 0.25  # Shares of the expected gain: the usual bounds of a trust region.
_RELAXING = 10  # The damping's divisor after a good step.
_MOST_DOUBLINGS = 6  # Of what a refusal adds to the damping, so that one bad run can be undone.
_SETBACKS_BEFORE_LEARNING = 12  # A smooth loss seldom causes this many.
_FORGETTING = 3  # The learnt curvature's divisor after a good step, which has left the kink.
_FIRST_BARRIER = 0.1  # In units: too light to move the optimum to another basin.
_FADING = 30  # The barrier's divisor each time that a descent has settled behind it.
_CLEAR = 10  # Tolerances: a gain that is surely no rounding error.
_CRAWL, _CRAWLING_TOLERANCE = 500, 2e-5  # Steps, and nats: a fiftieth of what counts as a miss.


class _State(NamedTuple):
    x: Array
    at: Expansion
    size: Array
    trial: Array
    expected: Array  # The trial's expected gain. Zero asks for `x` to be evaluated afresh.
    stiffness: Array
    damping: Array
    refusals: Array  # Trials refused in a row.
    setbacks: Array  # Trials refused in all.
    pressure: Array  # Steps in a row that a bound has cut short, by coordinate.
    barrier: Array  # Its weight in the loss, then in the curvature.
    learning: Array
    learnt: Array  # The curvature learnt from refused trials.
    checkpoint: Array  # The loss when that was last forgotten.
    remaining: Array  # The last undamped Newton decrement.
    steps: Array


@dataclass(frozen=True, kw_only=True)
class ProjectedNewton(Solver):
    """A projected gradient scaled by curvature. The default solver.

    Args:
        starts: Descents per fit. By default a run measures how many its models need, and a
            single `fit` makes at least 128.
        tolerance: A fit has converged when the Newton decrement, the improvement still to be
            had, is below this: in nats for NLL, and as a share of the GOF otherwise.
        max_steps: The limit for one descent.
    """

    tolerance: float = 1e-9
    max_steps: int = 5000

    thorough_starts = 128
    scouting_steps = 150

    def init(self, objective: Objective, x: Array) -> _State:
        n, lanes = x.shape
        zero, inf = jnp.zeros(lanes, x.dtype), jnp.full(lanes, jnp.inf, x.dtype)
        no, count = jnp.zeros(lanes, bool), jnp.zeros(lanes, "int32")
        square = jnp.zeros((n, n, lanes), x.dtype)
        return _State(
            x=x,
            at=Expansion(inf, zero, jnp.zeros_like(x), square, zero, zero, no),
            size=magnitudes(objective.coordinates, x),
            trial=x,
            expected=zero,
            stiffness=zero,
            damping=zero + _FIRST_DAMPING,
            refusals=count,
            setbacks=count,
            pressure=jnp.zeros(x.shape, "int32"),
            barrier=jnp.stack([zero, zero]),
            learning=no,
            learnt=square,
            checkpoint=inf,
            remaining=inf,
            steps=count,
        )

    def step(self, objective: Objective, state: _State, data: PyTree) -> tuple[_State, Endpoint]:
        length = quadratic.lengths(state.at, state.size)
        length = jnp.where((state.steps == 0)[None] & (state.x != 0), jnp.abs(state.x), length)
        there = objective.expand(state.trial, data, length, state.barrier)
        s = _judge_trial(objective, state, there)

        floor = quadratic.tolerance(s.at, objective.coordinates.ulp(s.x), self.tolerance)
        if objective.gof == "nll":
            # A best fit that is only a limit can need more bits than the parameters have.
            floor = jnp.maximum(floor, (s.steps > _CRAWL) * _CRAWLING_TOLERANCE * s.at.unit)
        weight = s.barrier[0]
        faded = weight <= 2 * floor
        enough = jnp.where(faded, floor, jnp.maximum(floor, 0.1 * weight))
        at = s.at._replace(curvature=s.at.curvature + s.learnt)
        # Landing on a bound at the first overshoot would often give an infinite loss.
        step = quadratic.propose(
            objective.coordinates, s.x, at, s.size, s.damping, s.pressure > 0, enough
        )
        moved = state.at.loss - s.at.loss > _CLEAR * floor
        remaining = jnp.where(step.undamped, step.remaining, jnp.where(moved, jnp.inf, s.remaining))

        # A short step proves nothing if damping or learnt curvature made it short. Then both are
        # forgotten, and the point stands only if building them anew finds nothing better.
        merit = s.at.loss + s.at.barrier
        still = step.remaining <= enough
        smooth = step.undamped & ~step.singular & ~jnp.any(s.learnt != 0, axis=(0, 1))
        settled = still & (smooth | (s.checkpoint - merit <= _CLEAR * enough))
        forget = still & ~settled

        raised = there.beyond_wall & (weight == 0)
        lowered = settled & ~faded
        new_weight = jnp.where(lowered, jnp.maximum(weight / _FADING, floor), weight)
        new_weight = jnp.where(raised, _FIRST_BARRIER * s.at.unit, new_weight)
        again = raised | lowered | forget

        margin = margin_of(self.tolerance, s.at.unit, floor)
        status = jnp.where(
            remaining <= margin, passing_status(objective.gof, floor), Status.STALLED
        )
        status = jnp.where(settled & ~again, status, RUNNING)
        status = jnp.where(jnp.isfinite(s.at.loss), status, Status.INFEASIBLE)
        s = s._replace(
            trial=choose(again, s.x, step.point),
            expected=jnp.where(again, 0, jnp.maximum(step.expected, 1e-3 * floor)),
            stiffness=step.stiffness,
            damping=jnp.where(forget, deepest_pivot(), s.damping),
            pressure=jnp.where(step.cut_short, s.pressure + 1, jnp.minimum(s.pressure, 0)),
            # Keeping the old weight in the curvature stops the next step short of the wall.
            barrier=jnp.stack([new_weight, jnp.maximum(weight, new_weight)]),
            learning=s.learning | forget | (s.setbacks >= _SETBACKS_BEFORE_LEARNING),
            learnt=choose(again, 0, s.learnt),
            checkpoint=jnp.where(raised | lowered, jnp.inf, jnp.where(forget, merit, s.checkpoint)),
            remaining=remaining,
            steps=s.steps + 1,
        )
        return s, Endpoint(s.x, s.x, s.at.loss, margin, status, s.steps, jnp.ones_like(floor, bool))


def _judge_trial(objective: Objective, s: _State, there: Expansion) -> _State:
    """Accept or refuse the trial point, and adapt the damping and the learnt curvature."""
    valid = jnp.isfinite(there.loss + there.gradient.sum(axis=0) + jnp.trace(there.curvature))
    gain = (s.at.loss - there.loss) + (s.at.barrier - there.barrier)
    afresh = s.expected == 0
    # A gain must outweigh any rounding error that comes with it.
    accepted = valid & ((gain > jnp.maximum(there.noise - 2 * s.at.noise, 0)) | afresh)
    quality = jnp.where(afresh, 0.5, gain / s.expected)
    good, fair = accepted & (quality > _GOOD), accepted & (quality > _FAIR)

    def learn() -> tuple[Array, Array]:
        step = s.trial - s.x
        jump = there.gradient - s.at.gradient - jnp.sum(s.at.curvature * step[None], axis=1)
        bend = jnp.sum(jump * step, axis=0)
        taught = s.learning & valid & ~fair & (bend > s.expected)
        learnt = choose(taught, s.learnt + jump[:, None] * (jump / bend[None])[None], s.learnt)
        return choose(good, learnt / _FORGETTING, learnt), taught

    learnt, taught = lax.cond(s.learning.any(), learn, lambda: (s.learnt, s.learning))

    lower, upper = objective.coordinates.lower[:, None], objective.coordinates.upper[:, None]
    landed = ((s.trial <= lower) | (s.trial >= upper)) & (s.trial != s.x)
    bad_landing = ~valid & landed.any(axis=0)
    refusals = jnp.where(accepted | taught | bad_landing, 0, s.refusals + 1)
    firmer = s.damping + s.stiffness * jnp.where(
        accepted, 0.5, 1 << jnp.minimum(refusals, _MOST_DOUBLINGS)
    )
    damping = jnp.where(
        taught | good, s.damping / _RELAXING, jnp.where(fair | bad_landing, s.damping, firmer)
    )
    at = jax.tree.map(lambda new, old: choose(accepted, new, old), there, s.at)
    # A start without a slope is of no use, but an infinite loss there is worth reporting.
    unusable = (s.steps == 0) & ~valid & (there.loss != jnp.inf)
    return s._replace(
        x=choose(accepted, s.trial, s.x),
        at=at._replace(loss=jnp.where(unusable, jnp.nan, at.loss)),
        damping=jnp.clip(damping, deepest_pivot(), 1e30),
        refusals=refusals,
        setbacks=s.setbacks + ~accepted,
        pressure=jnp.where(landed & ~accepted[None], -2, s.pressure),
        learnt=learnt,
    )
