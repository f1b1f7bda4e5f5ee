"""The informed and uninformed cross-fitting runs."""

from collections.abc import Sequence
from typing import Any

from pbcm_jax.analysis.result import Result
from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.crossfit.priors import PriorLike
from pbcm_jax.core.fitting.problem import Gof
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.keys import Key, Stream
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.model import Model
from pbcm_jax.run.engine.checkpoint import Folder, for_run
from pbcm_jax.run.engine.devices import Devices, on_its_devices
from pbcm_jax.run.engine.fitter import Fitter
from pbcm_jax.run.engine.from_data import FromData, Uncertainty
from pbcm_jax.run.engine.from_priors import FromPriors
from pbcm_jax.run.engine.progress import Progress
from pbcm_jax.run.engine.real_data import checked_data
from pbcm_jax.run.engine.schedule import Schedule
from pbcm_jax.run.engine.study import Study
from pbcm_jax.run.routes import fitters_for


@on_its_devices
def informed(
    key: Key,
    models: Sequence[Model],
    design: PyTree,
    data: PyTree,
    *,
    m: int | range = 1000,
    uncertainty: Uncertainty = None,
    gof: Gof = "nll",
    solver: Solver | None = None,
    keep_params: bool = True,
    progress: bool = True,
    chunk_size: int | None = None,
    devices: Devices = None,
    checkpoint: Folder | None = None,
) -> Result:
    """The data-informed PBCM (Wagenmakers et al., 2004): can these fits be told apart?

    Each model generates data from its own fit to `data`, and every model is fitted to each set.

    Args:
        key: A JAX key or an integer seed.
        m: Replicates per model, or a `range` of them for one job of an array.
        uncertainty: How the generating parameters vary. "nonparametric" refits redrawn counts, or
            response times redrawn within conditions. A function `(key, design, data) -> data`
            does the same for other data. "parametric" refits each model's own simulations.
            "none" uses the estimates. The default is "nonparametric" or, since nothing then says
            what could be redrawn, "parametric" if every model is external.
        gof: "nll", "rmsd", or a function `(distribution, data) -> scalar`. Lower is better.
        solver: `ProjectedNewton()` by default.
        keep_params: Whether to store every generating and fitted parameter.
        progress: Whether to show a bar.
        chunk_size: Replicates per job. It changes no result.
        devices: A list of JAX devices, or a number of them. All by default.
        checkpoint: A folder that keeps finished replicates, so that the same call resumes.
            Without one, Ctrl-C returns the finished replicates as the result, with a warning.
    """
    stream, models = Stream.of(key), inputs.as_models(models)
    schedule = Schedule(models, m, progress, chunk_size, devices)
    fitters = fitters_for(models, design, gof, solver, schedule.workers.backend)
    batch = checked_data(fitters, data, "data", many=False)
    simulators = [fitter.simulator() for fitter in fitters]
    source = FromData(fitters, simulators, batch, uncertainty)
    study = Study(stream, fitters, source, batch, keep_params)
    return Result(*schedule.run([study], for_run(checkpoint, study.identity)))


@on_its_devices
def uninformed(
    key: Key,
    models: Sequence[Model],
    design: PyTree,
    *,
    prior: PriorLike = "uniform",
    m: int | range = 1000,
    data: PyTree = None,
    gof: Gof = "nll",
    solver: Solver | None = None,
    keep_params: bool = True,
    progress: bool = True,
    chunk_size: int | None = None,
    devices: Devices = None,
    checkpoint: Folder | None = None,
) -> Result:
    """The data-uninformed PBCM, or landscaping: can this design tell the models apart?

    Each model generates data from its prior, and every model is fitted to each set.

    Args:
        prior: One prior, or a list with one per model. See `sample_prior` for its forms.
        data: A real data set, to be placed against the distributions.

    The other arguments are those of `informed`.
    """
    models = inputs.as_models(models)
    schedule = Schedule(models, m, progress, chunk_size, devices)
    fitters = fitters_for(models, design, gof, solver, schedule.workers.backend)
    batch = None if data is None else checked_data(fitters, data, "data", many=False)
    return _from_priors(key, fitters, prior, batch, keep_params, schedule, checkpoint)


@on_its_devices
def parameter_recovery(
    key: Key,
    model: Model,
    design: PyTree,
    *,
    prior: PriorLike = "uniform",
    m: int | range = 1000,
    gof: Gof = "nll",
    solver: Solver | None = None,
    progress: bool = True,
    chunk_size: int | None = None,
    devices: Devices = None,
    checkpoint: Folder | None = None,
) -> Result:
    """`uninformed` for one model alone: how well does this design recover its parameters?

    The result prints, and draws with `plot.recovery`. Its table is `.parameter_recovery()`.
    """
    models = [inputs.as_model(model)]
    schedule = Schedule(models, m, progress, chunk_size, devices)
    fitters = fitters_for(models, design, gof, solver, schedule.workers.backend)
    return _from_priors(key, fitters, prior, None, True, schedule, checkpoint)


def whole_run(
    key: Key,
    models: Sequence[Model],
    design: PyTree,
    *,
    prior: PriorLike,
    m: int,
    gof: Gof,
    solver: Solver | None,
    keep_params: bool = True,
    **options: Any,
) -> Result:
    """`uninformed` as one step of a larger job, which Ctrl-C must stop."""
    schedule = Schedule(models, m, **options)
    fitters = fitters_for(models, design, gof, solver, schedule.workers.backend)
    return _from_priors(key, fitters, prior, None, keep_params, schedule, None, whole=True)


def _from_priors(
    key: Key,
    fitters: Sequence[Fitter],
    prior: PriorLike,
    batch: PyTree | None,
    keep_params: bool,
    schedule: Schedule,
    checkpoint: Folder | None,
    whole: bool = False,
) -> Result:
    stream = Stream.of(key)
    with Progress(schedule.progress and schedule.workers.leads, "Preparing the priors"):
        source = FromPriors(fitters, prior)
    study = Study(stream, fitters, source, batch, keep_params)
    return Result(*schedule.run([study], for_run(checkpoint, study.identity), whole=whole))
