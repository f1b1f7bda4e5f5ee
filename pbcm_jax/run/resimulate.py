"""A run's data sets, drawn again, and checks of any statistic on them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pbcm_jax.analysis.checks import model_index, observed_gof
from pbcm_jax.analysis.display.frames import stored_parameters
from pbcm_jax.analysis.failures import failed_fits
from pbcm_jax.analysis.predictive import PredictiveCheck, check_of
from pbcm_jax.analysis.records.record import Record
from pbcm_jax.analysis.result import Result
from pbcm_jax.core.arrays import PyTree, epsilon, float_dtype
from pbcm_jax.core.compiling import compiled, public
from pbcm_jax.core.distributions.response_times.quantiles import QuantileG2
from pbcm_jax.core.fitting.problem import Problem
from pbcm_jax.core.keys import Stream
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.external import code_of
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.rows import block_size, in_blocks, pieces, rows_of
from pbcm_jax.run.engine.simulator import Simulator
from pbcm_jax.run.external.jobs import Jobs
from pbcm_jax.run.external.simulator import ExternalSimulator

_CHECKED = 64  # Replicates whose stored fits must be reproduced.
_AT_ONCE = 10_000


@public
def resimulate(result: Result, model: Model, replicates: Any = None) -> PyTree:
    """The very data sets that the run drew from `model`, stacked along a first axis.

    One that an external model failed to simulate is NaN.

    Args:
        result: A run that kept its parameters. It may have been loaded from a file.
        model: One of the run's models. A model that computes something else is refused.
        replicates: Their numbers, as in `result.to_frame()`, or m booleans. All by default.
    """
    draw = _drawer(result, model)
    rows = _positions(result.record, replicates)
    return draw(rows) if rows.size else rows_of(draw(np.arange(1)), rows)


@public
def predictive_check(
    result: Result, model: Model, statistic: Callable[[PyTree, PyTree], Any] | QuantileG2
) -> PredictiveCheck:
    """A statistic of the real data, among its values on the run's data sets from `model`.

    Args:
        statistic: Any function `(design, data) -> number`, which gets NumPy arrays. It may give an
            array instead, whose entries are checked one by one. Or a `QuantileG2`, which sets each
            data set against the model's own fit to it.
    """
    draw, record = _drawer(result, model), result.record
    observed_gof(record, "predictive_check()")
    if not callable(statistic):
        raise TypeError(f"statistic must be a function (design, data), not {statistic!r}.")
    assert record.observation is not None
    from_prior = record.settings["kind"] == "uninformed"
    if isinstance(statistic, QuantileG2):
        return check_of(model.name, *_misfits(record, model, statistic, draw), from_prior)
    observed = np.asarray(statistic(record.design, record.observation.data), float)
    values = np.empty((result.m, *observed.shape))
    for rows in pieces(np.arange(result.m), _AT_ONCE):
        data = draw(rows)
        for i, row in enumerate(rows):
            values[row] = statistic(record.design, rows_of(data, i))
    return check_of(model.name, observed, values, from_prior)


def _misfits(
    record: Record, model: Model, gof: QuantileG2, draw: Callable[[np.ndarray], PyTree]
) -> tuple[np.ndarray, np.ndarray]:
    """The GOF of the fit to the real data, and of those to the model's own data sets."""
    assert record.observation is not None
    score = functools.partial(
        in_blocks, functools.partial(_gofs, Problem(model, record.design, gof))
    )
    real, g = record.observation.fits[model.name], record.names.index(model.name)
    observed = score(_CHECKED, *rows_of((real.params, record.observation.data), None))[0]
    own = stored_parameters(record, "This check")[1][model.name][model.name]
    parts = pieces((np.arange(len(record.replicates)), own), _AT_ONCE)
    values = np.concatenate([score(_CHECKED, params, draw(rows)) for rows, params in parts])
    failed = failed_fits(record)[g, :, g]
    return np.asarray(observed if real.ok else np.inf), np.where(failed, np.nan, values)


def _drawer(result: Any, model: Any) -> Callable[[np.ndarray], PyTree]:
    """A function from positions in the result to their data sets, once the model is vouched for."""
    if not isinstance(result, Result):
        raise TypeError(
            f"result must be a Result, not a {type(result).__name__}. From a group, take one "
            "participant."
        )
    record, settings, name = result.record, result.settings, inputs.as_model(model).name
    g = model_index(record.names, name, "model")
    generating, fitted = stored_parameters(record, "Drawing a run's data again")
    if settings["precision"] != str(float_dtype()):
        raise ValueError(
            f"This run was made in {settings['precision']}, and a key draws other data in "
            f"{float_dtype()}. Set JAX_ENABLE_X64={int(float_dtype() == np.float32)}."
        )
    another = ValueError(
        f"model: this {name!r} does not give the data that the run drew. Pass the model that it "
        f"ran, under jax {settings['versions']['jax']} if its random numbers have changed since."
    )
    shapes = {key: values.shape[1:] for key, values in generating[name].items()}
    if shapes != {key: space.shape for key, space in model.params.items()}:
        raise another
    # Only a run with an external model keeps its design as it was given.
    design = inputs.as_design(record.design, [model]) if "external" in settings else record.design
    outline = inputs.outline(model, design)
    block, code = block_size(outline.n_cells, jax.default_backend()), code_of(model)
    simulator = (
        ExternalSimulator(model, Jobs(model, code, design), block)
        if code
        else Simulator(model, design, block)
    )
    stream = Stream(
        np.array(settings["key"], "uint32"), participant=settings.get("participant", "")
    )

    def draw(rows: np.ndarray) -> PyTree:
        params = rows_of(generating[name], rows)
        data, _, failed = simulator.fetch(stream, record.replicates[rows], params)
        return (
            jax.tree.map(lambda a: np.where(failed, np.nan, a.T).T, data) if failed.any() else data
        )

    if simulator.fingerprint == settings.get("samplers", {}).get(name):
        return draw
    # The code reads differently, as under another JAX, so it must reproduce the stored fits.
    rows = np.flatnonzero(~failed_fits(record)[g, :, g])
    rows = rows[:: 1 + len(rows) // _CHECKED]
    if settings["gof"] not in ("nll", "rmsd") or not rows.size or "log_prob" not in outline.methods:
        raise another

    score = functools.partial(_gofs, Problem(model, design, settings["gof"]))
    arguments = rows_of(fitted[name][name], rows), draw(rows)
    gofs, stored = in_blocks(score, _CHECKED, *arguments), record.gof[g, rows, g]
    if not np.allclose(gofs, stored, 100 * epsilon(), 10 * record.tie_tolerance):
        raise another
    return draw


@compiled
def _gofs(problem: Problem, params: Params, data: PyTree) -> jax.Array:
    return jax.vmap(problem.goodness)(params, data)


def _positions(record: Record, replicates: Any) -> np.ndarray:
    known = record.replicates
    wanted = known if replicates is None else np.atleast_1d(replicates)
    if wanted.dtype == bool and wanted.shape == known.shape:
        wanted = known[wanted]
    if not wanted.size:
        return np.arange(0)
    if wanted.ndim != 1 or wanted.dtype.kind not in "iu" or not np.isin(wanted, known).all():
        raise ValueError(
            f"replicates must be numbers that this result holds, between {known[0]:,} and "
            f"{known[-1]:,}, or {len(known):,} booleans."
        )
    return np.searchsorted(known, wanted)
