"""Fitting one model to many data sets."""

import warnings
from collections.abc import Iterable, Sequence

import numpy as np

from pbcm_jax.core.arrays import Numbers, PyTree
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
from pbcm_jax.run.engine.fitter import Fitted, Fitter, share_sparsity
from pbcm_jax.run.engine.observed import unfitted
from pbcm_jax.run.engine.pilot import PILOT_SIZE, Pilot, make_plans
from pbcm_jax.run.engine.progress import Progress
from pbcm_jax.run.engine.real_data import checked_data
from pbcm_jax.run.engine.schedule import check_chunk_size, chunked
from pbcm_jax.run.routes import fitters_for

_FEW = 32  # So few data sets cost less to search thoroughly than to pilot.
_TYPICAL = 16  # Data sets that show the size of a GOF other than the NLL.

Cases = Sequence[tuple[Fitter, PyTree]]  # Each has any number of data sets.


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
        found = fit_cases([(fitter, data)], workers, bar, chunk_size)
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
        params, value, status = fit_cases([(fitter, batch)], workers, bar)
    return Fit(rows_of(params, 0), value[0], status[0])


def fit_cases(cases: Cases, workers: Workers, bar: Progress, chunk_size: int | None = None) -> Fit:
    """The fits of one model under several designs, in order.

    A `Fit` has no place for an external model's messages, so they are raised or warned of.
    """
    fits, fitter = _fit_all(cases, workers, bar, chunk_size), cases[0][0]
    if raised := np.count_nonzero(fits.status == Status.NOT_REPORTED):
        fitter = next((each for each, _ in cases if each.errors), fitter)
        what = "any data set" if raised == len(fits.gof) else f"{raised:,} of the data sets"
        problem = unfitted(fitter, what, Status(Status.NOT_REPORTED))
        if raised == len(fits.gof):
            raise ValueError(problem)
        warnings.warn(problem, stacklevel=2)
    params = {name: np.array(fits.params[name]) for name in fitter.model.params}
    return Fit(params, fits.gof, Status(fits.reported_status))


def _fit_all(cases: Cases, workers: Workers, bar: Progress, chunk_size: int | None) -> Fitted:
    """Data sets are numbered in one sequence, and share one pilot and one audit."""
    (fitter, _), sizes = cases[0], np.array([length(data) for _, data in cases])
    n, firsts, owner = (
        sizes.sum(),
        np.cumsum(sizes) - sizes,
        np.repeat(np.arange(len(cases)), sizes),
    )
    # Users' data sets may be sorted or interleaved by kind, so samples are drawn at random.
    order = np.random.default_rng(0).permutation(n)
    rows = np.split(np.arange(n), firsts[1:])
    shuffled = np.split(order[np.argsort(owner[order], stable=True)], firsts[1:])

    def case_of(rows: np.ndarray) -> tuple[Fitter, PyTree]:
        own, data = cases[owner[rows[0]]]
        return own, rows_of(data, rows - firsts[owner[rows[0]]])

    samples = [case_of(own[: max(1, PILOT_SIZE * len(own) // n)]) for own in shuffled]
    if len(cases) > 1:
        share_sparsity([own for own, _ in cases])
    learn_for_data(samples, workers, bar)
    if n <= _FEW:
        bar.begin("Fitting", n, "fits")
        parts = [
            case_of(p) for own in rows for p in np.array_split(own, min(len(own), workers.threads))
        ]
        return _gathered(workers.map(lambda part: part[0].fit_thoroughly(part[1]), parts), bar)

    audited = np.zeros(n, bool)
    count = (FIRST_AUDITED + int(np.sqrt(n))) // min(fitter.thrift, MOST_THRIFT)
    audited[order[::-1][:count]] = True
    bar.begin("Piloting", unit="descents")
    plans = make_plans([Pilot(own, {"": data}) for own, data in samples], workers, bar.advance)

    def fit(rows: np.ndarray, **checks: Numbers) -> Fitted:
        own, data = case_of(rows)
        return own.fit(plans[owner[rows[0]]].policies[""], data, rows, **checks)

    gofs = np.ones(1) if fitter.gof == "nll" else fit(shuffled[0][:_TYPICAL]).gof
    tolerance = miss_tolerance(fitter.gof == "nll", np.nan_to_num(abs(gofs), posinf=0).mean())
    tolerance = max(tolerance, 2 * fitter.indifference)
    shares = -(-workers.least_threads * workers.hosts // len(cases))
    while True:
        bar.begin("Fitting and auditing", n, "fits")
        plan = plans[0]
        chunks = [
            chunk
            for own, (each, _) in zip(rows, cases, strict=True)
            for chunk in chunked(own, chunk_size, each.block, plan.starts, shares)
        ]
        answers = workers.share(lambda r: fit(r, audited=audited[r], tolerance=tolerance), chunks)
        fits = _gathered((part for _, part in answers), bar)
        hints = [*plan.hints, *fits.x[corrected(fits.flags)][:MOST_HINTS].tolist()]
        raised = [each.raised_to(plan.more_starts, hints) for each in plans]
        if fitter.solver.starts or raised[0] is plan or not needs_more_effort(fits.flags):
            return fits
        plans = raised


def _gathered(parts: Iterable[Fitted], bar: Progress) -> Fitted:
    done = []
    for part in parts:
        done.append(part)
        bar.advance(length(part))
    return stacked(done)
