"""Fitting one model to many data sets."""

import warnings
from collections.abc import Iterable

import numpy as np

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.compiling import public
from pbcm_jax.core.fitting.fit import with_start
from pbcm_jax.core.fitting.plan import miss_tolerance
from pbcm_jax.core.fitting.problem import Gof
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.external import code_of
from pbcm_jax.core.model.model import Model, Start
from pbcm_jax.core.rows import length, rows_of, stacked
from pbcm_jax.outcome import Fit, Status
from pbcm_jax.run.emulation.learning import learn_for_data
from pbcm_jax.run.engine.audit import (
    FIRST_AUDITED,
    MOST_HINTS,
    MOST_THRIFT,
    corrected,
    needs_more_effort,
)
from pbcm_jax.run.engine.devices import Devices, Workers, on_its_devices
from pbcm_jax.run.engine.fitter import Fitted, Fitter
from pbcm_jax.run.engine.observed import checked_data, unfitted
from pbcm_jax.run.engine.pilot import PILOT_SIZE, Pilot, make_plans
from pbcm_jax.run.engine.progress import Progress
from pbcm_jax.run.engine.schedule import check_chunk_size, chunked
from pbcm_jax.run.routes import fitters_for

_FEW = 32  # So few data sets cost less to search thoroughly than to pilot.
_TYPICAL = 16  # Data sets that show the size of a GOF other than the NLL.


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
    devices: Devices = None,
) -> Fit:
    """`fit` over the leading axis of `datasets`, with as many starts as a pilot shows are needed.

    Gives a `Fit` of NumPy arrays with that axis. A fit that fails says so in `.ok` and `.status`.
    """
    workers = Workers(devices, [inputs.as_model(model)])
    check_chunk_size(chunk_size)
    (fitter,) = fitters_for([model], design, gof, solver, workers.backend)
    data = checked_data([fitter], datasets, "datasets", many=True)
    with Progress(progress and workers.leads) as bar:
        found = _as_fit(fitter, _fit_all(fitter, data, workers, bar, chunk_size))
    if np.all(found.status == Status.INFEASIBLE):
        raise ValueError(unfitted(fitter, "any data set", found.status[0]))
    return found


@public
def fit_one(
    model: Model,
    design: PyTree,
    data: PyTree,
    *,
    gof: Gof = "nll",
    start: Start | None = None,
    solver: Solver | None = None,
) -> Fit:
    """`fit`, for a model that the host must drive."""
    if start is not None and code_of(model):
        raise TypeError(
            "An ExternalModel takes no start. Narrow its spaces, or give it a fit function."
        )
    workers = Workers(None, [model])
    (fitter,) = fitters_for([with_start(model, start)], design, gof, solver, workers.backend)
    batch = checked_data([fitter], data, "data", many=False)
    with Progress(True) as bar:
        params, value, status = _as_fit(fitter, _fit_all(fitter, batch, workers, bar, None))
    return Fit(rows_of(params, 0), value[0], status[0])


def _as_fit(fitter: Fitter, fits: Fitted) -> Fit:
    """A `Fit` has no place for an external model's messages, so they are raised or warned of."""
    status, raised = Status(fits.status), np.count_nonzero(fits.status == Status.NOT_REPORTED)
    if raised == len(fits.gof):
        raise ValueError(unfitted(fitter, "any data set", status[0]))
    if raised:
        warnings.warn(
            unfitted(fitter, f"{raised:,} of the data sets", Status(Status.NOT_REPORTED)),
            stacklevel=2,
        )
    return Fit(
        {name: np.array(fits.params[name]) for name in fitter.model.params}, fits.gof, status
    )


def _fit_all(
    fitter: Fitter, data: PyTree, workers: Workers, bar: Progress, chunk_size: int | None
) -> Fitted:
    n = length(data)
    # Users' data sets may be sorted or interleaved by kind, so samples are drawn at random.
    order = np.random.default_rng(0).permutation(n)
    pilot = rows_of(data, order[:PILOT_SIZE])
    learn_for_data([(fitter, pilot)], workers, bar)
    if n <= _FEW:
        bar.begin("Fitting", n, "fits")
        parts = np.array_split(np.arange(n), min(n, workers.threads))
        return _gathered(
            workers.map(lambda rows: fitter.fit_thoroughly(rows_of(data, rows)), parts), bar
        )

    audited = np.zeros(n, bool)
    count = (FIRST_AUDITED + int(np.sqrt(n))) // min(fitter.thrift, MOST_THRIFT)
    audited[order[::-1][:count]] = True
    bar.begin("Piloting", unit="descents")
    (plan,) = make_plans([Pilot(fitter, {"": pilot})], workers, bar.advance)
    gofs = np.ones(1)
    if fitter.gof != "nll":
        gofs = fitter.fit(plan.policies[""], rows_of(pilot, slice(_TYPICAL)), order[:_TYPICAL]).gof
    tolerance = miss_tolerance(fitter.gof == "nll", np.nan_to_num(abs(gofs), posinf=0).mean())
    tolerance = max(tolerance, 2 * fitter.indifference)

    def compute(rows: np.ndarray) -> Fitted:
        checks = {"audited": audited[rows], "tolerance": tolerance}
        return fitter.fit(plan.policies[""], rows_of(data, rows), rows, **checks)

    while True:
        bar.begin("Fitting and auditing", n, "fits")
        work = fitter.block, plan.starts, workers.least_threads * workers.hosts
        answers = workers.share(compute, chunked(np.arange(n), chunk_size, *work))
        fits = _gathered((part for _, part in answers), bar)
        hints = fits.x[corrected(fits.flags)][:MOST_HINTS].tolist()
        raised = plan.raised_to(plan.more_starts, [*plan.hints, *hints])
        if fitter.solver.starts or raised is plan or not needs_more_effort(fits.flags):
            return fits
        plan = raised


def _gathered(parts: Iterable[Fitted], bar: Progress) -> Fitted:
    done = []
    for part in parts:
        done.append(part)
        bar.advance(length(part))
    return stacked(done)
