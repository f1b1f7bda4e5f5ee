"""Running many descents through a fixed number of lanes.

A vmapped loop waits for its slowest lane. Here a finished lane takes the next task from a queue.
A descent sees nothing of the other lanes, so its result does not depend on the queue.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, for_backend
from pbcm_jax.core.fitting.endpoint import RUNNING, Endpoint
from pbcm_jax.core.fitting.objective import Objective
from pbcm_jax.core.fitting.solvers.base import StepRule
from pbcm_jax.core.lanewise import choose, take
from pbcm_jax.outcome import Status

_MOST_LANES = {"cpu": 64, "accelerator": 2**15}
_MOST_SLOPES = {"cpu": 2**17, "accelerator": 2**26}  # As many as stay in cache, or fill a card.
# On a CPU, XLA does not vectorise a loop over fewer lanes well, which costs more than the cache.
_VECTORS, _MOST_FOR_VECTORS = 32, 2**18
_WIDER_FOR_LOOPS = 2  # Each operation of each trial has a fixed cost, which more lanes share.


class _Queue(NamedTuple):
    """Data and reports wait here for a turn, or XLA would fuse their transposes into arithmetic."""

    task: Array
    state: PyTree
    data: PyTree  # Flat, since XLA is free to lay out more axes in any order.
    last: Array  # The last task that was handed out.
    reporter: Array  # The tasks that `report` is about.
    report: Array
    ends: Array


def lane_count(objective: Objective, backend: str, *, light: bool = True) -> int:
    n = objective.coordinates.size
    wider = _WIDER_FOR_LOOPS if light and objective.program.loops else 1
    slopes = max(1, n * max(objective.problem.n_cells, n))
    fitting = for_backend(_MOST_SLOPES, backend) // slopes
    lanes = wider * min(for_backend(_MOST_LANES, backend), 2 ** (max(fitting, 2).bit_length() - 1))
    vectorised = light and not objective.cellwise and slopes <= _MOST_FOR_VECTORS
    return max(lanes, _VECTORS) if vectorised else lanes


def descend(
    objective: Objective,
    rule: StepRule,
    datasets: PyTree,
    rows: Array,
    starts: Array,
    n_tasks: Array,
    max_steps: Array,
    lanes: int,
) -> Endpoint:
    """Descend from `starts[i]` on `datasets[rows[i]]`, for each i below `n_tasks`."""
    capacity, n = starts.shape  # As a task's number, the capacity marks an empty lane.

    def begin(task: Array) -> PyTree:
        return rule.init(objective, take(starts, jnp.minimum(task, capacity - 1)).T)

    def data_for(task: Array) -> PyTree:
        row = take(rows, jnp.minimum(task, capacity - 1))
        return jax.tree.map(lambda leaf: jnp.moveaxis(take(leaf, row), 0, -1).ravel(), datasets)

    def filed(queue: _Queue) -> Array:
        places = queue.ends.at[queue.reporter]
        return places.set(queue.report.T, mode="drop", wrap_negative_indices=False)

    def turn(queue: _Queue) -> _Queue:
        data = jax.tree.map(lambda a, like: a.reshape(*like.shape[1:], lanes), queue.data, datasets)
        state, end = rule.step(objective, queue.state, data)
        running = end.status == RUNNING
        end = end._replace(status=jnp.where(running, Status.STEP_LIMIT, end.status))
        report = jnp.concatenate([end.x, end.refined, jnp.stack(end[2:], dtype=starts.dtype)])

        free = ~running | (end.steps >= max_steps) | (queue.task == capacity)
        fresh = queue.last + jnp.cumsum(free, dtype="int32")
        task = jnp.where(free, jnp.where(fresh < n_tasks, fresh, capacity), queue.task)
        state = jax.tree.map(lambda new, old: choose(free, new, old), begin(task), state)
        last = jnp.minimum(fresh[-1], capacity)
        return _Queue(task, state, data_for(task), last, queue.task, report, filed(queue))

    task = jnp.arange(lanes, dtype="int32")
    task = jnp.where(task < n_tasks, task, capacity)
    ends = jnp.zeros((capacity, 2 * n + len(Endpoint._fields) - 2), starts.dtype)
    nobody, blank = jnp.full_like(task, capacity), jnp.zeros((ends.shape[1], lanes), ends.dtype)
    queue = _Queue(task, begin(task), data_for(task), jnp.int32(lanes - 1), nobody, blank, ends)
    ends = filed(lax.while_loop(lambda queue: queue.task.min() < capacity, turn, queue))
    x, refined, rest = jnp.split(ends, [n, 2 * n], axis=1)
    loss, margin, status, steps, flat = rest.T
    return Endpoint(
        x, refined, loss, margin, status.astype("int32"), steps.astype("int32"), flat > 0
    )
