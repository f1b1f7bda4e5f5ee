"""The ways to search many data sets' spaces from the host. Each gives one end per data set."""

from collections.abc import Callable

import numpy as np

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.fitting import descend as lanes
from pbcm_jax.core.fitting.search import MOST_RESTARTS, ROUND, Progress, stands
from pbcm_jax.core.fitting.solvers.interior import InteriorNewton
from pbcm_jax.core.fitting.starts import Library
from pbcm_jax.outcome import Status
from pbcm_jax.run.engine.blocks import length, rows_of, stacked
from pbcm_jax.run.engine.fitter import Fitter
from pbcm_jax.run.engine.kernels import Score

# Seeds this far apart give an audit, a retry and a pilot starts that the first search did not have.
AUDIT, RETRY, PILOT = 2**30, 2**31, 3 * 2**30


def independent(
    fitter: Fitter,
    data: PyTree,
    seeds: np.ndarray,
    count: int,
    lean: InteriorNewton | None = None,
    library: Library | None = None,
    enough: int | None = None,
) -> np.ndarray:
    """From `count` starts that do not learn from each other, or until `enough` reach the best."""
    enough = min(enough or count, count)

    def search(data: PyTree, seeds: np.ndarray) -> np.ndarray:
        ends = fitter.descend(data, fitter.starts(data, seeds, 0, enough, library), lean)
        best, rows = lanes.best_of(ends), np.arange(length(data))
        while (done := ends.shape[1]) < count:
            hits = lanes.reaches(ends, best[rows]) & (lanes.unpack(ends).status == Status.CONVERGED)
            undecided = hits.sum(axis=1) < enough
            if not undecided.any():
                break
            rows, some = rows[undecided], rows_of(data, rows[undecided])
            more = min(max(2, done // 2), count - done)
            points = fitter.starts(some, seeds[rows], done, more, library)
            ends = np.concatenate([ends[undecided], fitter.descend(some, points, lean)], axis=1)
            best[rows] = lanes.best_of(ends)
        return best

    best = _in_batches(search, fitter.block // enough, data, seeds)
    return best if lean else finished(fitter, data, best)


def adaptive(
    fitter: Fitter,
    data: PyTree,
    seeds: np.ndarray,
    least: int,
    lean: InteriorNewton | None = None,
    library: Library | None = None,
    *,
    fixed: bool = True,
    patient: bool = True,
) -> Progress:
    """As `fit` searches: in rounds whose starts build on the best end so far."""
    size = min(ROUND, -(-least // 2))

    def search(data: PyTree, seeds: np.ndarray) -> Progress:
        progress = Progress(*map(np.array, Progress.at(lanes.unreached(len(seeds), fitter.size))))
        while (rows := np.flatnonzero(progress.wants_more(least, fixed))).size:
            some, before = rows_of((data, progress), rows)
            done = int(before.starts[0])
            count = min(size, least - done) if fixed else size
            points = fitter.starts(
                some, seeds[rows], done, count, library, before.best, patient=patient
            )
            after = before.after(fitter.descend(some, points, lean), count)
            for column, values in zip(progress, after, strict=True):
                column[rows] = values
        return progress

    progress = _in_batches(search, fitter.block // size, data, seeds)
    return progress if lean else progress._replace(best=finished(fitter, data, progress.best))


def _in_batches(search: Callable[..., PyTree], size: int, *rows: PyTree) -> PyTree:
    size = max(1, size)
    parts = (rows_of(rows, slice(first, first + size)) for first in range(0, length(rows), size))
    return stacked([search(*part) for part in parts])


def finished(fitter: Fitter, data: PyTree, ends: np.ndarray) -> np.ndarray:
    """`ends`, with the full solver taking unfinished descents on to its limit of steps."""
    rows = np.flatnonzero(lanes.unfinished(ends))
    if rows.size:
        ends, points = ends.copy(), lanes.unpack(ends[rows]).x[:, None]
        further = fitter.descend(rows_of(data, rows), points, None, long=True)[:, 0]
        valid = lanes.unpack(further).status != Status.INFEASIBLE
        ends[rows[valid]] = further[valid]
    return ends


def verified(fitter: Fitter, data: PyTree, ends: np.ndarray) -> tuple[np.ndarray, Score]:
    """`ends` with their true losses, and their scores. The lean solver's last move is blind."""
    ends = ends.copy()
    report = lanes.unpack(ends)
    score = fitter.score(data, report.x)
    worse = ~(score.loss <= report.loss + report.margin)
    report.status[worse & (report.status == Status.CONVERGED)] = Status.STALLED
    report.loss[:] = score.loss
    return ends, score


def probed(fitter: Fitter, data: PyTree, ends: np.ndarray) -> np.ndarray:
    """`ends`, moved on from wherever a probe finds a lower loss, and marked if it is rough."""
    ends, rows = ends.copy(), np.flatnonzero(np.isfinite(lanes.unpack(ends).loss))
    for restarts in range(MOST_RESTARTS + 1):
        if not (rows.size and fitter.needs_probes):
            break
        found = fitter.probe(rows_of(data, rows), ends[rows])
        beaten = ~np.isnan(found.lower[:, 0])
        again = beaten & (restarts < MOST_RESTARTS)
        ends[rows] = lanes.marked_rough(ends[rows], ~again & (beaten | found.jumps))
        if (rows := rows[again]).size:
            points = np.asarray(found.lower)[again, None]
            new = fitter.descend(rows_of(data, rows), points, None, long=True)
            ends[rows] = lanes.best_of(np.concatenate([ends[rows, None], new], axis=1))
    return ends


def thorough(fitter: Fitter, data: PyTree) -> np.ndarray:
    """For a few data sets, with no effort spared."""
    solver, n = fitter.solver, length(data)
    if not fitter.size:
        return fitter.descend(data, np.zeros((n, 1, 0)), None)[:, 0]
    count, seeds = solver.starts or solver.thorough_starts, np.zeros(n, int)
    ends, rows = lanes.unreached(n, fitter.size), np.arange(n)
    for lean in [*([] if solver.starts else fitter.lean_forms), None]:
        if rows.size:
            fixed = bool(lean or solver.starts)
            effort = count if fixed else 2 * count
            found = adaptive(fitter, rows_of(data, rows), seeds[rows], effort, lean, fixed=fixed)
            ends[rows] = lanes.best_of(np.stack([ends[rows], found.best], axis=1))
            # The lean solver's answer stands if most of its descents agree on it.
            converged = lanes.unpack(ends[rows]).status == Status.CONVERGED
            rows = rows[~(converged & (2 * found.hits > count))]
    if fitter.needs_probes:
        ends = probed(fitter, data, verified(fitter, data, ends)[0])
    if fitter.solves_itself:
        # A search that cannot improve on the model's own answer need not converge.
        own = fitter.own_ends(data)
        ends = np.where(stands(own, ends)[:, None], own, ends)
    return ends
