"""One stage of a search: rounds of starts for the data sets that want them, through one queue."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.fitting import starts
from pbcm_jax.core.fitting.endpoint import Endpoint
from pbcm_jax.core.fitting.objective import Objective
from pbcm_jax.core.fitting.plan import LEAST_HITS, Effort, Origin
from pbcm_jax.core.rows import gathered, map_rows, owners, where_rows
from pbcm_jax.outcome import Status

_WIDER = 4  # Values alone take less room than their slopes, so more of them fit in cache.
_HOPELESS = 0.3  # The share of stalled light descents at which the full solver takes over at once.


class Tally(NamedTuple):
    """How a stage stands for each data set."""

    best: Endpoint
    starts: Array
    improved: Array  # After how many starts the best last got clearly better.
    hits: Array  # How many descents have reached it.
    converged: Array
    stalled: Array

    def wanted(self, effort: Effort, may_give_up: Array) -> Array:
        """How many more starts each data set gets in the next round."""
        unsure = (2 * self.improved > self.starts) | (self.hits < LEAST_HITS)
        # Light descents are cheap enough to go on wherever there are several optima.
        unsure |= (effort.full == 0) & (2 * self.hits <= self.starts)
        left = jnp.where(unsure, effort.most, effort.least) - self.starts
        count = jnp.maximum(effort.enough - self.hits, self.starts // 2)
        stop = (self.hits >= effort.enough) | may_give_up & (self.stalled > _HOPELESS * self.starts)
        return jnp.where(stop, 0, jnp.clip(left, 0, jnp.minimum(count, effort.round)))

    def queued(self, effort: Effort, counts: Array, queue: int) -> tuple[Array, Array, Array]:
        """The `counts` that fit in one round, and each of its descents' `owner` and number."""
        stops = jnp.cumsum(counts, dtype="int32")
        counts *= stops <= queue  # What does not fit waits for the next round.
        tasks = jnp.arange(queue, dtype="int32")
        owner = jnp.where(tasks < counts.sum(dtype="int32"), owners(stops, queue), len(counts))
        firsts = effort.number + self.starts - stops + counts
        return counts, owner, tasks + gathered(firsts, jnp.minimum(owner, len(counts) - 1))

    def after(self, ends: Endpoint, owner: Array, counts: Array, building: Array) -> "Tally":
        """With more descents, each for the row `owner`, or for none if that is past the last."""
        n, tasks = len(counts), jnp.arange(len(owner), dtype="int32")
        row, ranks = jnp.minimum(owner, n - 1), ends.rank()
        lowest = jax.ops.segment_min(ranks, owner, n)
        winner = jax.ops.segment_min(jnp.where(ranks == lowest[row], tasks, tasks[-1]), owner, n)
        better = (counts > 0) & ((lowest < self.best.rank()) | jnp.isnan(self.best.loss))
        best = where_rows(better, gathered(ends, jnp.minimum(winner, tasks[-1])), self.best)

        # A long search also stops for descents that crawl towards a limit together.
        hit = ends.reaches(gathered(best, row)) & (
            ends.converged | building & (ends.loss < jnp.inf)
        )
        events = jnp.stack([hit, ends.converged, ends.status == Status.STALLED], 1, dtype="int32")
        hits, converged, stalled = jax.ops.segment_sum(events, owner, n).T
        same, total = ~self.best.is_beaten_by(best) | (self.starts == 0), self.starts + counts
        return Tally(
            best,
            total,
            jnp.where(same, self.improved, total),
            same * self.hits + hits,
            self.converged + converged,
            self.stalled + stalled,
        )


def search_rounds(
    objective: Objective,
    descend: Callable[[Array, Array, Array], Endpoint],
    effort: Effort,
    library: starts.Library | None,
    datasets: PyTree,
    seeds: Array,
    chosen: Array,
    best: Endpoint,
    may_give_up: Array,
    ends: Endpoint,
    lanes: int,
) -> tuple[Tally, Endpoint]:
    """The stage's tally, and the `ends` of its last round. `best.refined` is the stage's origin."""
    queue, origin, none = len(ends.loss), best.refined, jnp.zeros(len(chosen), "int32")
    building, has_origin = effort.building > 0, effort.origin != Origin.PROPOSED

    def wanted(tally: Tally) -> Array:
        return chosen * tally.wanted(effort, may_give_up)

    def turn(state: tuple[Tally, Array, Endpoint]) -> tuple[Tally, Array, Endpoint]:
        tally = state[0]
        counts, owner, numbers = tally.queued(effort, state[1], queue)
        n_tasks, rows = counts.sum(dtype="int32"), jnp.minimum(owner, len(chosen) - 1)

        def propose(rows: Array, numbers: Array) -> Array:
            data, seed, x, loss = gathered((datasets, seeds, tally.best.x, tally.best.loss), rows)
            parents = where_rows(building & jnp.isfinite(loss), x, jnp.full_like(x, jnp.nan))
            return starts.propose(objective, library, effort.patient, data, seed, numbers, parents)

        count = jnp.where(has_origin & (effort.most == 1), 0, n_tasks)
        width = max(1, _WIDER * lanes // starts.CANDIDATES)
        points = map_rows(propose, count, width, rows, numbers)
        points = where_rows(has_origin & (numbers == 0), gathered(origin, rows), points)
        ends = descend(rows, points, n_tasks)
        tally = tally.after(ends, owner, counts, building)
        return tally, wanted(tally), ends

    tally = Tally(best, none, none, none, none, none)
    tally, _, ends = lax.while_loop(lambda s: s[1].any(), turn, (tally, wanted(tally), ends))
    return tally, ends
