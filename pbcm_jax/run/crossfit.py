"""The informed and uninformed cross-fitting runs."""

from collections.abc import Sequence
from typing import Any

from pbcm_jax.analysis.result import Result
from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.crossfit.replicate import require_same_data
from pbcm_jax.core.fitting.fit import as_solver
from pbcm_jax.core.fitting.objective import Gof
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.model import Model
from pbcm_jax.run.engine.checkpoint import Folder, for_run
from pbcm_jax.run.engine.devices import Workers, on_its_devices
from pbcm_jax.run.engine.fitter import Fitter
from pbcm_jax.run.engine.from_data import FromData
from pbcm_jax.run.engine.from_priors import FromPriors
from pbcm_jax.run.engine.observed import checked_data
from pbcm_jax.run.engine.schedule import Schedule
from pbcm_jax.run.engine.simulator import Simulator, as_stream
from pbcm_jax.run.engine.study import Study


def fitters_for(
    models: Sequence[Model], design: PyTree, gof: Any, solver: Any, workers: Workers
) -> list[Fitter]:
    gof, solver = inputs.as_gof(gof), as_solver(solver)
    design = inputs.as_design(design, models)
    require_same_data(models, design)
    return [Fitter(model, design, gof, solver, workers.backend) for model in models]


@on_its_devices
def informed(
    key: Any,
    models: Sequence[Model],
    design: PyTree,
    data: PyTree,
    *,
    m: int | range = 1000,
    uncertainty: Any = "nonparametric",
    gof: Gof = "nll",
    solver: Solver | None = None,
    keep_params: bool = True,
    progress: bool = True,
    chunk_size: int | None = None,
    devices: Any = None,
    checkpoint: Folder | None = None,
) -> Result:
    """The data-informed PBCM (Wagenmakers et al., 2004): can these fits be told apart?

    Each model generates data from its own fit to `data`, and every model is fitted to each set.

    Args:
        key: A JAX key or an integer seed.
        m: Replicates per model, or a `range` of them for one job of an array.
        uncertainty: How the generating parameters vary. "nonparametric" refits redrawn counts,
            and a function `(key, design, data) -> data` does the same for other data.
            "parametric" refits each model's own simulations. "none" uses the estimates.
        gof: "nll", "rmsd", or a function `(distribution, data) -> scalar`. Lower is better.
        solver: `ProjectedNewton()` by default.
        keep_params: Whether to store every generating and fitted parameter.
        progress: Whether to show a bar.
        chunk_size: Replicates per job. It changes no result.
        devices: A list of JAX devices, or a number of them. All by default.
        checkpoint: A folder that keeps finished replicates, so that the same call resumes.
            Without one, Ctrl-C returns the finished replicates as the result, with a warning.
    """
    stream, models = as_stream(key), inputs.as_models(models)
    schedule = Schedule(m, progress, chunk_size, devices)
    fitters = fitters_for(models, design, gof, solver, schedule.workers)
    batch = checked_data(fitters, data, "data", many=False)
    simulators = [Simulator(model, fitters[0].design, schedule.workers.backend) for model in models]
    source = FromData(fitters, simulators, batch, uncertainty)
    study = Study(stream, fitters, source, batch, keep_params)
    return Result(*schedule.run([study], for_run(checkpoint, study.identity)))


@on_its_devices
def uninformed(
    key: Any,
    models: Sequence[Model],
    design: PyTree,
    *,
    prior: Any = "uniform",
    m: int | range = 1000,
    data: PyTree = None,
    gof: Gof = "nll",
    solver: Solver | None = None,
    keep_params: bool = True,
    progress: bool = True,
    chunk_size: int | None = None,
    devices: Any = None,
    checkpoint: Folder | None = None,
) -> Result:
    """The data-uninformed PBCM, or landscaping: can this design tell the models apart?

    Each model generates data from its prior, and every model is fitted to each set.

    Args:
        prior: One prior, or a list with one per model. See `sample_prior` for its forms.
        data: A real data set, to be placed against the distributions.

    The other arguments are those of `informed`.
    """
    schedule, models = Schedule(m, progress, chunk_size, devices), inputs.as_models(models)
    fitters = fitters_for(models, design, gof, solver, schedule.workers)
    batch = None if data is None else checked_data(fitters, data, "data", many=False)
    return _from_priors(key, fitters, prior, batch, keep_params, schedule, checkpoint)


@on_its_devices
def parameter_recovery(
    key: Any,
    model: Model,
    design: PyTree,
    *,
    prior: Any = "uniform",
    m: int | range = 1000,
    gof: Gof = "nll",
    solver: Solver | None = None,
    progress: bool = True,
    chunk_size: int | None = None,
    devices: Any = None,
    checkpoint: Folder | None = None,
) -> Result:
    """`uninformed` for one model alone: how well does this design recover its parameters?

    The result prints, and draws with `plot.recovery`. Its table is `.parameter_recovery()`.
    """
    schedule = Schedule(m, progress, chunk_size, devices)
    fitters = fitters_for([inputs.as_model(model)], design, gof, solver, schedule.workers)
    return _from_priors(key, fitters, prior, None, True, schedule, checkpoint)


def whole_run(
    key: Any,
    models: Sequence[Model],
    design: PyTree,
    *,
    prior: Any,
    m: int,
    gof: Gof,
    solver: Solver | None,
    keep_params: bool = True,
    **options: Any,
) -> Result:
    """`uninformed` as one step of a larger job, which Ctrl-C must stop."""
    schedule = Schedule(m, **options)
    fitters = fitters_for(models, design, gof, solver, schedule.workers)
    return _from_priors(key, fitters, prior, None, keep_params, schedule, None, whole=True)


def _from_priors(
    key: Any,
    fitters: Sequence[Fitter],
    prior: Any,
    batch: PyTree | None,
    keep_params: bool,
    schedule: Schedule,
    checkpoint: Folder | None,
    whole: bool = False,
) -> Result:
    stream, models = as_stream(key), [fitter.model for fitter in fitters]
    source = FromPriors(models, fitters[0].design, prior, schedule.workers.backend)
    study = Study(stream, fitters, source, batch, keep_params)
    return Result(*schedule.run([study], for_run(checkpoint, study.identity), whole=whole))
