"""Running many descents through a fixed number of lanes.

A vmapped loop waits for its slowest lane. Here a finished lane takes the next task from a queue.
A descent sees nothing of the other lanes, so its result does not depend on the queue.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, float_dtype
from pbcm_jax.core.fitting.objective import Objective
from pbcm_jax.core.fitting.solvers.base import RUNNING, Descent, Endpoint
from pbcm_jax.core.lanewise import choose, take
from pbcm_jax.outcome import Status


class _Queue(NamedTuple):
    """Data and reports wait here for a turn, or XLA would fuse their transposes into arithmetic."""

    task: Array
    state: PyTree
    data: PyTree
    last: Array  # The last task that was handed out.
    reporter: Array  # The tasks that `report` is about.
    report: Array
    ends: Array


def lane_count(n_cells: int, n_coordinates: int, backend: str) -> int:
    """As many lanes as keep their Jacobians in a CPU's cache, or as fill an accelerator."""
    most, room = (64, 2**17) if backend == "cpu" else (2**15, 2**26)
    fitting = room // max(1, n_coordinates * max(n_cells, n_coordinates))
    return min(most, 2 ** (max(fitting, 2).bit_length() - 1))


def descend(
    objective: Objective,
    descent: Descent,
    datasets: PyTree,
    rows: Array,
    starts: Array,
    n_tasks: Any,
    max_steps: Any,
    lanes: int,
) -> Array:
    """Descend from `starts[i]` on `datasets[rows[i]]`, for each i below `n_tasks`.

    Gives one row per task, which `unpack` reads.
    """
    capacity = len(starts)  # As a task's number, this marks an empty lane.

    def begin(task: Array) -> PyTree:
        return descent.init(objective, take(starts, jnp.minimum(task, capacity - 1)).T)

    def data_for(task: Array) -> PyTree:
        row = take(rows, jnp.minimum(task, capacity - 1))
        return jax.tree.map(lambda leaf: jnp.moveaxis(take(leaf, row), 0, -1), datasets)

    def filed(queue: _Queue) -> Array:
        return queue.ends.at[queue.reporter].set(
            queue.report.T, mode="drop", wrap_negative_indices=False
        )

    def turn(queue: _Queue) -> _Queue:
        state, report = descent.step(objective, queue.state, queue.data)
        running = report.status == RUNNING
        report = report._replace(status=jnp.where(running, Status.STEP_LIMIT, report.status))
        packed = jnp.concatenate([report.x, jnp.stack(report[1:], dtype=starts.dtype)])

        free = ~running | (report.steps >= max_steps) | (queue.task == capacity)
        fresh = queue.last + jnp.cumsum(free, dtype="int32")
        task = jnp.where(free, jnp.where(fresh < n_tasks, fresh, capacity), queue.task)
        state = jax.tree.map(lambda new, old: choose(free, new, old), begin(task), state)
        last = jnp.minimum(fresh[-1], capacity)
        return _Queue(task, state, data_for(task), last, queue.task, packed, filed(queue))

    task = jnp.arange(lanes, dtype="int32")
    task = jnp.where(task < n_tasks, task, capacity)
    ends = jnp.zeros((capacity, starts.shape[1] + 4), starts.dtype)
    nobody, blank = jnp.full_like(task, capacity), jnp.zeros((ends.shape[1], lanes), ends.dtype)
    queue = _Queue(task, begin(task), data_for(task), jnp.int32(lanes - 1), nobody, blank, ends)
    return filed(lax.while_loop(lambda queue: queue.task.min() < capacity, turn, queue))


def unpack(ends: Any) -> Endpoint:
    """The rows of `descend`, in NumPy or JAX, with any leading axes."""
    return Endpoint(ends[..., :-4], ends[..., -4], ends[..., -3], ends[..., -2], ends[..., -1])


def unreached(count: int, n_coordinates: int) -> np.ndarray:
    """Rows that any descent's end will beat."""
    row = [*[np.nan] * n_coordinates, np.nan, 0, Status.INFEASIBLE, 0]
    return np.tile(np.array(row, float_dtype()), (count, 1))


def parents(ends: Any) -> Any:
    """The coordinates of each end, or NaN if it has no finite loss."""
    report, xp = unpack(ends), ends.__array_namespace__()
    return xp.where(xp.isfinite(report.loss)[..., None], report.x, xp.nan)


def marked_rough(ends: Any, rough: Any) -> Any:
    """`ends`, with that status where `rough`, unless a want of digits already explains it."""
    xp = ends.__array_namespace__()
    rough &= unfinished(ends) | (unpack(ends).status == Status.CONVERGED)
    column = xp.arange(ends.shape[-1]) == ends.shape[-1] - 2
    return xp.where(rough[..., None] & column[None], Status.ROUGH, ends)


def rank(report: Endpoint) -> Any:
    """Lower is better. A descent must win by its own margin and, unless it converged, clearly."""
    xp = report.loss.__array_namespace__()
    handicap = xp.clip(1e-4, 2 * report.margin, 100 * report.margin)
    ranks = report.loss + xp.where(report.status == Status.CONVERGED, report.margin, handicap)
    # Data that are impossible at a valid point say more than an infeasible point does.
    worst = xp.where(report.loss == xp.inf, xp.finfo(ranks.dtype).max, xp.inf)
    return xp.where(xp.isfinite(ranks), ranks, worst)


def best_of(ends: Any) -> Any:
    """The best row along the second-last axis, in NumPy or JAX."""
    xp = ends.__array_namespace__()
    # Of ends that all lack a loss, the last is taken, since `unreached` rows come first.
    ranks = rank(unpack(ends))
    winner = xp.where(ranks.min(axis=-1) == xp.inf, ranks.shape[-1] - 1, ranks.argmin(axis=-1))
    return xp.take_along_axis(ends, winner[..., None, None], axis=-2)[..., 0, :]


def slack(report: Endpoint) -> Any:
    """Losses this close count as one optimum when effort is measured."""
    return report.loss.__array_namespace__().clip(2e-4, 5 * report.margin, 200 * report.margin)


def reaches(ends: Any, best: Any) -> Any:
    """Whether each of (data sets, starts) descents got as low as its data set's best."""
    report, target = unpack(ends), unpack(best[:, None])
    blur = ends.__array_namespace__().where(report.status == Status.CONVERGED, report.margin, 0)
    return report.loss <= target.loss + slack(target) + blur


def is_beaten(ends: Any, best: Any) -> Any:
    """Whether each data set's one end falls short of its `best`, if that has a finite loss."""
    return ~reaches(ends[:, None], best)[:, 0] & (unpack(best).loss < np.inf)


def unfinished(ends: Any) -> Any:
    """Whether going on from a descent's end might make it converge."""
    status = unpack(ends).status
    return (status == Status.STEP_LIMIT) | (status == Status.STALLED)
