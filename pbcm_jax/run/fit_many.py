"""Fitting one model to many data sets."""

import functools
from typing import Any

import numpy as np

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.fitting.objective import Gof
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.model import Model
from pbcm_jax.outcome import Fit, Status
from pbcm_jax.run.crossfit import fitters_for
from pbcm_jax.run.engine.batch import (
    MOST_HINTS,
    Fits,
    corrected,
    fit_batch,
    miss_tolerance,
    needs_more_effort,
    thorough_fits,
)
from pbcm_jax.run.engine.blocks import length, rows_of, stacked
from pbcm_jax.run.engine.devices import Workers, on_its_devices, progress_bar
from pbcm_jax.run.engine.fitter import Fitter
from pbcm_jax.run.engine.observed import checked_data
from pbcm_jax.run.engine.pilot import PILOT_SIZE, make_plan
from pbcm_jax.run.engine.schedule import check_chunk_size, chunked

_FEW = 32  # So few data sets cost less to search thoroughly than to pilot.


@on_its_devices
def fit_many(
    model: Model,
    design: PyTree,
    datasets: PyTree,
    *,
    gof: Gof = "nll",
    solver: Solver | None = None,
    progress: bool = True,
    chunk_size: int | None = None,
    devices: Any = None,
) -> Fit:
    """`fit` over the leading axis of `datasets`, with as many starts as a pilot shows are needed.

    Gives a `Fit` of NumPy arrays with that axis. A fit that fails says so in `.ok` and `.status`.
    """
    model, workers = inputs.as_model(model), Workers(devices)
    check_chunk_size(chunk_size)
    (fitter,) = fitters_for([model], design, gof, solver, workers)
    data = checked_data([fitter], datasets, "datasets", many=True)
    with progress_bar(length(data), "fits", progress and workers.leads) as bar:
        (_,) = workers.map(fitter.prepare, [data])
        fits = _fit_all(fitter, data, workers, bar, chunk_size)
    status = Status(fits.status)
    if np.all(status == Status.INFEASIBLE):
        raise ValueError(f"Model {model.name!r} could not be fitted to any data set: {status[0]}.")
    return Fit({name: fits.params[name] for name in model.params}, fits.gof, status)


def _fit_all(
    fitter: Fitter, data: PyTree, workers: Workers, bar: Any, chunk_size: int | None
) -> Fits:
    n = length(data)
    if n <= _FEW:
        (fits,) = workers.map(functools.partial(thorough_fits, fitter), [data])
        return fits

    # Users' data sets may be sorted or interleaved by kind, so both samples are drawn at random.
    order = np.random.default_rng(0).permutation(n)
    audited = np.zeros(n, bool)
    audited[order[::-1][: 64 + int(np.sqrt(n))]] = True
    pilot = rows_of(data, order[:PILOT_SIZE])
    (plan,) = workers.map(lambda pilot: make_plan(fitter, {"": pilot}), [pilot])
    gofs = np.abs(fit_batch(fitter, plan, rows_of(pilot, slice(16)), order[:16]).gof)
    tolerance = miss_tolerance(fitter.gof == "nll", float(np.nan_to_num(gofs, posinf=0).mean()))

    def compute(rows: np.ndarray) -> Fits:
        some = rows_of(data, rows)
        return fit_batch(fitter, plan, some, rows, audited=audited[rows], tolerance=tolerance)

    while True:
        bar.reset()
        parts = []
        work = min(fitter.block, 8 * fitter.block // plan.starts)
        for rows, part in workers.share(compute, chunked(np.arange(n), chunk_size, work, workers)):
            parts.append(part)
            bar.update(len(rows))
        fits = stacked(parts)
        hints = fits.x[corrected(fits.flags)][:MOST_HINTS].tolist()
        raised = plan.raised_to(plan.more_starts, [*plan.hints, *hints])
        if fitter.solver.starts or raised is plan or not needs_more_effort(fits.flags):
            return fits
        plan = raised
