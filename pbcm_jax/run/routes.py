"""Which kind of fitter each model takes: compiled, emulated or external."""

import functools
from collections.abc import Callable, Sequence

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.distributions.simulated import Simulated
from pbcm_jax.core.fitting.fit import as_solver
from pbcm_jax.core.fitting.problem import Gof, Problem
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.external import code_of
from pbcm_jax.core.model.model import Model
from pbcm_jax.core.rows import block_size
from pbcm_jax.run.emulation.emulator import Emulator, Trial
from pbcm_jax.run.emulation.fitter import EmulatedFitter
from pbcm_jax.run.engine.fitter import Fitter
from pbcm_jax.run.external.backends import worker_count
from pbcm_jax.run.external.fitter import ExternalFitter, ExternalProblem
from pbcm_jax.run.external.jobs import Jobs
from pbcm_jax.run.external.slips import require_nats

_FOR_EACH_WORKER, _LEAST_ROWS = 64, 128  # Of a block. The least holds a round of any stage.


def fitters_for(
    models: Sequence[Model],
    design: PyTree,
    gof: Gof,
    solver: Solver | None,
    backend: str,
    share: int = 1,
) -> list[Fitter]:
    """They take blocks of one size, so that one model's data sets can go to all."""
    gof, solver, given = inputs.as_gof(gof), as_solver(solver), inputs.as_design(design, models)
    compiled = [model for model in models if not code_of(model)]
    external = len(compiled) < len(models)
    design = inputs.as_design(given, compiled) if external and compiled else given

    def route(model: Model) -> tuple[Callable[..., Fitter], Problem]:
        if code := code_of(model):
            problem: Problem = ExternalProblem(model, jobs := Jobs(model, code, given), gof)
            if code.fit and gof == "nll" and len(models) > 1:
                require_nats(model, jobs)
            return ExternalFitter, problem
        if inputs.outline(model, design).kind is Simulated:
            emulator = Emulator(Trial(model, design), design)
            problem = Problem(emulator.surrogate(), design, gof)
            return functools.partial(EmulatedFitter, emulator), problem
        return Fitter, Problem(model, design, gof)

    routes = list(map(route, models))
    block = block_size(max(max(p.n_cells, 8 * p.size) for _, p in routes), backend, share)
    if external:  # Results come back a block at a time, which should not take long.
        wanted = 2 ** (_FOR_EACH_WORKER * worker_count() - 1).bit_length()
        block = max(min(block, wanted), _LEAST_ROWS)
    return [
        kind(model, problem, gof, solver, block, backend)
        for model, (kind, problem) in zip(models, routes, strict=True)
    ]
