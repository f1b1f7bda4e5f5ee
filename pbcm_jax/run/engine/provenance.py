"""What a result records of the models, the solver and the software that made it."""

import functools
import importlib.metadata
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from pbcm_jax.core.arrays import PyTree, float_dtype
from pbcm_jax.core.closure import Closure, digest, fingerprint
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.fitting.solvers.gradient import ProjectedGradient
from pbcm_jax.core.model.model import Model
from pbcm_jax.run.emulation.fitter import EmulatedFitter
from pbcm_jax.run.engine.fitter import Fitter
from pbcm_jax.version import __version__


def identity(fitters: Sequence[Fitter], solver: Solver, group_size: int) -> dict[str, str]:
    """Their part of what must be equal for two records to belong to one run."""
    models = [
        (repr(f.model), f.problem.solves_itself, f.problem.replace(design=None)) for f in fitters
    ]
    parts = {
        "precision": str(float_dtype()),
        "software": f"pbcm_jax {__version__}, jax {jax.__version__}",
        "models": fingerprint(models),
        "solver": digest(_describe(solver)),
    }
    if efforts := [f.emulator.trial.effort for f in fitters if isinstance(f, EmulatedFitter)]:
        # Both decide what an emulator learns from.
        parts["effort or participants"] = str((efforts, group_size))
    return parts


def settings(fitters: Mapping[str, Fitter], solver: Solver) -> dict[str, Any]:
    models = {name: fitter.model for name, fitter in fitters.items()}
    return {
        "solver": _describe(solver),
        "precision": str(float_dtype()),
        "versions": {name: _version(name) for name in ("pbcm_jax", "jax", "jaxlib", "numpy")},
        "bounds": {name: _bounds(model) for name, model in models.items()},
        "spaces": {
            name: {key: type(space).__name__ for key, space in model.params.items()}
            for name, model in models.items()
        },
        "n_free": {name: model.n_params for name, model in models.items()},
        "fitters": [name for name, fitter in fitters.items() if fitter.problem.solves_itself],
    }


def _bounds(model: Model) -> dict[str, list[Any]]:
    def listed(bound: Any) -> Any:
        return np.where(np.isfinite(bound), np.asarray(bound, float), None).tolist()  # type: ignore[call-overload]

    return {
        name: [listed(getattr(space, "lower", 0)), listed(getattr(space, "upper", 1))]
        for name, space in model.params.items()
    }


def _describe(solver: Solver) -> str:
    if not isinstance(solver, ProjectedGradient):
        return repr(solver)

    def one_step(x: jax.Array) -> PyTree:
        optimizer = solver.transformation
        return optimizer.update(x, optimizer.init(x), x, value=x.sum(), grad=x, value_fn=sum)

    return repr(solver).replace(
        repr(solver.optimizer), fingerprint(Closure(one_step, np.ones(2))), 1
    )


@functools.cache
def _version(package: str) -> str:
    return __version__ if package == "pbcm_jax" else importlib.metadata.version(package)
