"""The policy of the search: which stage each data set needs next, and what its result changes."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import Numbers, PyTree, float_dtype
from pbcm_jax.core.fitting.endpoint import Endpoint
from pbcm_jax.core.fitting.objective import Objective
from pbcm_jax.core.fitting.plan import (
    MOST_RESTARTS,
    MOST_STALLED,
    TRAILING,
    UNANIMOUS,
    Effort,
    Stage,
    thrift_of,
)
from pbcm_jax.core.fitting.rounds import Tally
from pbcm_jax.core.rows import where_rows
from pbcm_jax.outcome import Flag, Status

DONE = len(Stage)


class Rows(NamedTuple):
    data: PyTree
    seeds: Numbers
    audited: Numbers
    points: Numbers  # Coordinates for `Origin.GIVEN`, such as the generating ones, or NaN.
    real: Numbers  # One number: how many are not padding.
    tolerance: Numbers  # One number: by how much an audit must gain to count a miss.


class State(NamedTuple):
    """What the search knows of each data set."""

    best: Endpoint
    visited: Numbers  # A bit for each stage.
    flags: Numbers
    restarts: Numbers
    own: Numbers  # Whether the best is a valid answer of the model's own fitter.
    short_of_digits: Numbers  # Whether any stage has ended for that reason.
    unaudited: Numbers  # The GOF that the audit set out to beat, or NaN.

    @classmethod
    def fresh(cls, count: int, size: int) -> "State":
        none, no = np.zeros(count, "int32"), np.zeros(count, bool)
        unknown = np.full(count, np.nan, float_dtype())
        return cls(Endpoint.unreached(count, size), none, none, none, no, no, unknown)


def _bits(*stages: int | Array) -> Array:
    return sum((jnp.int32(1) << stage for stage in stages), jnp.int32(0))


def next_stage(state: State, rows: Rows, on: Array, suspect: Array) -> Array:
    """Of the stages that are `on`. The `suspect` fits are probed even if they are not audited."""
    best, audited = state.best, state.flags & Flag.AUDITED > 0
    failed, finite = ~best.converged & (best.status != Status.ROUGH), jnp.isfinite(best.loss)
    # More search rarely makes up for float32, and a whole run may be in that state.
    imprecise = best.status == Status.PRECISION
    searched = _bits(Stage.RETRY_OTHER, Stage.SECOND)
    impossible = (best.loss == jnp.inf) & (state.visited & searched > 0)
    needs = {
        Stage.FIRST: ~state.own,
        Stage.SECOND: ~state.own,
        Stage.RETRY: failed,
        Stage.RETRY_OTHER: failed & ~imprecise,
        Stage.FINISH: best.unfinished & finite,
        Stage.PROBE: (suspect | audited) & ~state.own & finite,
        Stage.WIDE: failed & ~imprecise & ~impossible,
        Stage.TRUTH: ~jnp.isnan(rows.points[:, 0]),
        Stage.REFIT: state.flags & Flag.TRAILED > 0,
        Stage.AUDIT: rows.audited,
    }
    first = jnp.full_like(state.visited, DONE)
    for stage in reversed(Stage):
        due = on[stage] & (state.visited & _bits(stage) == 0) & needs.get(stage, True)
        first = jnp.where(due, stage.value, first)
    return first


def before(stage: Array, effort: Effort, chosen: Array, best: Endpoint, points: Array) -> Endpoint:
    """What a stage's descents set out to beat, if it begins from these points."""
    status = jnp.where(chosen & (stage == Stage.FITTER), Status.CONVERGED, Status.STALLED)
    origin = Endpoint.unreached(*points.shape)
    origin = origin._replace(x=points, refined=points, status=status.astype("int32"))
    # A survey's best, or that of a pilot's earlier calls, is for the first starts to build on.
    resumed = (stage == Stage.FIRST) & jnp.isfinite(best.loss) & (effort.building > 0)
    return where_rows(resumed, best, origin)


def after(
    objective: Objective | None,
    stage: Array,
    state: State,
    tally: Tally,
    jumps: Array,
    tolerance: Array,
) -> State:
    """The state of each data set, if it has been through this stage.

    An external model has no `objective`. Its loss is its GOF.
    """
    old, new, probed, audit = state.best, tally.best, stage == Stage.PROBE, stage == Stage.AUDIT
    old_gof, new_gof = (objective.as_gof(end.loss) if objective else end.loss for end in (old, new))
    usable = new.status != Status.INFEASIBLE
    trailed = (stage == Stage.TRUTH) & (new_gof < old_gof - TRAILING * tolerance)
    better = (new.rank() < old.rank() - old.margin) & (~state.own | old.is_beaten_by(new))
    better = jnp.where(stage == Stage.FINISH, usable, better | jnp.isnan(old.loss))
    better = jnp.where(probed, usable & (state.restarts < MOST_RESTARTS), better)
    better = jnp.where(stage == Stage.TRUTH, trailed, better)
    rough = probed & ~better & (usable | jumps) & (old.converged | old.unfinished)

    # A new best may need finishing and probing in its turn.
    again = _bits(Stage.PROBE) | _bits(Stage.FINISH) * (stage != Stage.FINISH)
    visited = (state.visited | _bits(stage)) & ~(better * again)
    # A majority is not enough: the light solver can pass by an optimum on a kink or a wall.
    alike = tally.converged <= tally.hits
    agreed = new.converged & alike & (2 * tally.hits > tally.starts) & (tally.stalled == 0)
    unanimous = (tally.starts.sum() >= UNANIMOUS) & alike.all()
    thrift = thrift_of(objective.problem, objective.program) if objective else 1
    # Where the full solver needs no Hessian, its opinion is cheap enough to have anyway.
    smooth = new.converged & (tally.stalled <= MOST_STALLED * thrift * tally.starts)
    smooth &= not (objective and objective.cellwise)
    visited |= _bits(Stage.FIRST, Stage.SECOND) * ((stage == Stage.SURVEY) & unanimous & agreed)
    visited |= _bits(Stage.SECOND) * ((stage == Stage.FIRST) & (agreed | smooth))

    retried = _bits(stage) & _bits(Stage.RETRY, Stage.WIDE) > 0
    flags = audit * Flag.AUDITED + retried * Flag.RETRIED + trailed * Flag.TRAILED
    return State(
        where_rows(better, new, old._replace(status=jnp.where(rough, Status.ROUGH, old.status))),
        visited,
        state.flags | flags.astype("int32"),
        state.restarts + (probed & better),
        jnp.where(better, (stage == Stage.FITTER) & usable, state.own),
        state.short_of_digits | (new.status == Status.ROUNDING),
        jnp.where(audit & (old.converged | (old.loss == jnp.inf)), old_gof, state.unaudited),
    )
