"""The search of a model's whole space: its rules, and their traceable form for one data set."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, epsilon
from pbcm_jax.core.fitting import descend as lanes
from pbcm_jax.core.fitting import starts
from pbcm_jax.core.fitting.objective import Gof, Objective
from pbcm_jax.core.fitting.probe import Finding, is_needed, probe
from pbcm_jax.core.fitting.solvers.base import Solver, resolution
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.model import Model
from pbcm_jax.outcome import Status

ROUND = 32  # Starts between one choice of the parent and the next.
MOST_RESTARTS = 4  # From a lower point that the gradient did not lead to.
_LONG = 20_000  # Cells from which one start's candidates fill a device by themselves.
_LEAST_HITS = 4
_MOST_EXTENSION = 4


class Progress(NamedTuple):
    """How the search of each data set stands, in NumPy or JAX."""

    best: Any
    starts: Any
    improved: Any  # After how many starts the best last got clearly better.
    hits: Any  # How many descents have reached it.

    @classmethod
    def at(cls, best: Any) -> "Progress":
        none = np.zeros(len(best), "int32")
        return cls(best, none, none, none)

    def after(self, ends: Any, count: Any) -> "Progress":
        """With the first `count` of (data sets, starts) more descents."""
        xp = ends.__array_namespace__()
        best = lanes.best_of(xp.concatenate([self.best[:, None], ends], axis=1))
        same = ~lanes.is_beaten(self.best, best) | (self.starts == 0)
        finite = lanes.unpack(ends).loss < np.inf
        hits = (lanes.reaches(ends, best) & finite).sum(axis=1, dtype="int32")
        starts = self.starts + count
        return Progress(
            best, starts, xp.where(same, self.improved, starts), same * self.hits + hits
        )

    def wants_more(self, least: int, fixed: bool) -> Any:
        """Past the `least` starts, a search goes on while its best is new or seldom reached."""
        unsure = (2 * self.improved > self.starts) | (self.hits < _LEAST_HITS)
        return self.starts < least + (not fixed) * unsure * (_MOST_EXTENSION - 1) * least


def search(objective: Objective, solver: Solver, data: PyTree) -> tuple[Array, Array]:
    """The best coordinates from many starts, and their status."""
    model, n = objective.model, objective.coordinates.size
    if not n:
        return jnp.zeros(0), jnp.int32(Status.CONVERGED)

    least = solver.starts or solver.thorough_starts
    size = min(least, ROUND)
    n_cells = inputs.outline(model, objective.design).n_cells
    width = lanes.lane_count(n_cells, n, jax.default_backend())
    width = min(size, width, 16 if jax.default_backend() == "cpu" else size)
    datasets, rows = jax.tree.map(lambda leaf: leaf[None], data), jnp.zeros(size, "int32")
    known = own_end(objective, data)[None] if uses_fitter(model, objective.gof) else None

    def solved(progress: Progress) -> Array:
        return jnp.bool_(False) if known is None else stands(known, progress.best)[0]

    def wants_more(progress: Progress) -> Array:
        enough = (progress.starts[0] > 0) & solved(progress)
        return progress.wants_more(least, bool(solver.starts))[0] & ~enough

    def turn(state: _State) -> _State:
        # Starts scout in rounds, then the best goes on if it must. As a loop, this compiles once.
        progress, scouting = state.progress, jnp.isnan(state.restart[0])

        def scouts() -> Array:
            parent = lanes.parents(progress.best)[0]
            numbers = progress.starts + jnp.arange(size, dtype="int32")
            one = functools.partial(starts.propose, objective, data, 0, best=parent)
            return lax.map(one, numbers) if n_cells > _LONG else jax.vmap(one)(numbers)

        points = lax.cond(scouting, scouts, lambda: jnp.broadcast_to(state.restart, (size, n)))
        count = jnp.minimum(size, least - progress.starts[0]) if solver.starts else size
        count = jnp.where(scouting, count, 1)
        steps = jnp.where(scouting, min(solver.scouting_steps, solver.max_steps), solver.max_steps)
        ends = lanes.descend(objective, solver, datasets, rows, points, count, steps, width)
        ends = jnp.where(jnp.arange(size)[:, None] < count, ends, ends[:1])
        progress = progress.after(ends[None], (count * scouting).astype("int32"))

        best, more = lanes.unpack(progress.best[0]), wants_more(progress)
        go_on = scouting & ~more & lanes.unfinished(progress.best[0]) & ~solved(progress)
        nowhere = jnp.full(n, jnp.nan)
        lower, jumps = clean = Finding(nowhere, jnp.bool_(False))
        if is_needed(objective.program, solver):
            look = functools.partial(probe, objective, data, best.x, best.margin)
            lower, jumps = lax.cond(more | go_on, lambda: clean, look)
        beaten = ~jnp.isnan(lower[0])
        again = beaten & (state.restarts < MOST_RESTARTS)
        restart = jnp.where(go_on, best.x, jnp.where(again, lower, nowhere))
        done = ~(more | go_on | again)
        return _State(progress, restart, state.restarts + again, beaten | jumps, done)

    no = jnp.bool_(False)
    state = _State(Progress.at(lanes.unreached(1, n)), jnp.full(n, jnp.nan), jnp.int32(0), no, no)
    state = lax.while_loop(lambda state: ~state.done, turn, state)
    end = lanes.marked_rough(state.progress.best, state.rough)
    best = lanes.unpack(
        (end if known is None else jnp.where(solved(state.progress), known, end))[0]
    )
    return best.x, best.status.astype("int32")


class _State(NamedTuple):
    progress: Progress
    restart: Array  # Where the next descent begins, or NaN for a round of scouts.
    restarts: Array
    rough: Array
    done: Array


def final_status(status: Any, value: Any, gof: Gof) -> Any:
    """The status of a search whose best GOF is `value`, in NumPy or JAX."""
    xp = value.__array_namespace__()
    impossible = (value == xp.inf) & (gof != "rmsd")
    lacking = xp.where(impossible, Status.IMPOSSIBLE, Status.INFEASIBLE)
    return xp.where(xp.isfinite(value), status, lacking)


def uses_fitter(model: Model, gof: Gof) -> bool:
    return model.has_fitter and gof == "nll"


def stands(own: Any, best: Any) -> Any:
    """Whether each answer of the model's own fitter is valid, and the search has not beaten it."""
    valid = lanes.unpack(own).status == Status.CONVERGED
    return valid & ~lanes.is_beaten(own, best)


def own_end(objective: Objective, data: PyTree) -> Array:
    """The answer of the model's own fitter, as the end of a descent.

    It counts as converged if it is feasible and lies in the spaces.
    """
    answer = objective.model.start_for(objective.design, data)
    x = objective.coordinates.encode(answer)
    loss = objective.loss(x, data)
    valid = jnp.isfinite(loss)
    for name, nearest in objective.coordinates.decode(x).items():
        valid &= jnp.all(jnp.abs(nearest - answer[name]) <= 100 * epsilon() * jnp.abs(nearest))
    status = jnp.where(valid, Status.CONVERGED, Status.STALLED)
    margin = resolution(1e-9) + 16 * epsilon() * jnp.abs(loss)
    return jnp.concatenate([x, jnp.stack([loss, margin, status, 0], dtype=x.dtype)])
