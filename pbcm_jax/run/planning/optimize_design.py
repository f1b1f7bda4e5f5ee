"""Moving a design up the gradient of smoothed recovery.

Each step simulates afresh, finds the fits with the host's quick search, and differentiates at them.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from pbcm_jax.analysis.decisions.rules import Rule, by_penalty, penalties_of
from pbcm_jax.analysis.estimate import Estimate, least_error
from pbcm_jax.analysis.failures import failed_fits
from pbcm_jax.analysis.planning import DesignComparison, OptimizedDesign
from pbcm_jax.analysis.records.record import Record
from pbcm_jax.core.arrays import PyTree, is_whole
from pbcm_jax.core.closure import Closure, run
from pbcm_jax.core.crossfit.draws import Draw, draw_all, with_whole_trials
from pbcm_jax.core.crossfit.priors import PriorLike
from pbcm_jax.core.crossfit.smoothed import soft_recovery
from pbcm_jax.core.fitting.fit import differentiable
from pbcm_jax.core.fitting.plan import Plan
from pbcm_jax.core.fitting.problem import Gof
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.keys import Key, as_key, as_keys
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.model.spaces import Space
from pbcm_jax.core.rows import length, rows_of
from pbcm_jax.outcome import Fit, Status, is_answer
from pbcm_jax.run.crossfit import whole_run
from pbcm_jax.run.engine.devices import Devices, Workers, on_its_devices
from pbcm_jax.run.engine.fitter import Fitter
from pbcm_jax.run.engine.progress import Progress
from pbcm_jax.run.planning.compare_designs import check_rule
from pbcm_jax.run.planning.free_variables import FreeVariables
from pbcm_jax.run.routes import fitters_for

_POOL = 2048  # Draws from each prior, which the steps resample.
_SOFTNESS = 0.25  # The temperature, as a share of the typical gap between two fits.


@on_its_devices
def optimize_design(
    key: Key,
    models: Sequence[Model],
    design: Mapping[str, Any],
    free: Mapping[str, Space],
    *,
    prior: PriorLike,
    rule: Rule = "nominal",
    m: int = 5000,
    steps: int = 120,
    batch_size: int = 256,
    optimizer: Any = None,
    gof: Gof = "nll",
    solver: Solver | None = None,
    progress: bool = True,
    chunk_size: int | None = None,
    devices: Devices = None,
) -> OptimizedDesign:
    """Move some of a design's variables so that the models are recovered more often, on average.

    The search is local. Its end is compared with its start on fresh replicates, and `.design` is
    the start unless the end is clearly better.

    Args:
        design: The starting design.
        free: A space for each variable that may move. One `Interval` serves a whole array. Under
            a `Simplex` the entries keep their total, so they may be shares or numbers of trials.
        rule: "nominal", "aic", "bic", or one penalty per model.
        m: Replicates per model for the comparison.
        steps: Steps of the optimiser.
        batch_size: Replicates per model in each step.
        optimizer: An optax optimiser, which sees every variable as running from 0 to 1. By
            default Adam, at a rate that decays from 0.06.

    The other arguments are those of `uninformed`.
    """
    key, models = as_key(key), inputs.as_models(models)
    _check(rule, m, steps, batch_size, optimizer)
    check_rule(rule, models, gof)
    variables = FreeVariables(design, free, models)
    for model in models:
        inputs.require_likelihood(model, variables.design)
    start = variables.finished(variables.values)
    options: dict[str, Any] = {"prior": prior, "gof": gof, "solver": solver, "progress": progress}
    options |= {"chunk_size": chunk_size, "devices": devices}
    pilot_key, search_key, fresh_key = jax.random.split(key, 3)

    pilot = whole_run(pilot_key, models, start, m=_POOL, **options)
    pilot.confusion(rule)  # This refuses models whose fits fail too often.
    ascent = _Ascent(models, variables, pilot.record, rule, gof, solver, Workers(devices))
    optimizer = optimizer or optax.adam(optax.cosine_decay_schedule(0.06, steps), b2=0.95)
    path = ascent.climb(search_key, optimizer, steps, batch_size, progress)
    end = variables.coordinates.project(path[-max(1, steps // 5) :].mean(axis=0))
    found = variables.finished(variables.at(end, inset=False))

    before, after = (
        whole_run(fresh_key, models, candidate, m=m, keep_params=False, **options)
        for candidate in (start, found)
    )
    matrices = {"start": before.confusion(rule), "found": after.confusion(rule)}
    gains = _wins(after.record, rule) - _wins(before.record, rule)
    error = max(gains.std(ddof=1) / np.sqrt(len(gains)), least_error(len(models) * len(gains)))
    return OptimizedDesign(
        start=start,
        found=found,
        gain=Estimate(float(gains.mean()), float(error)),
        comparison=DesignComparison(matrices, "design"),
        path=jax.device_get(run(Closure(jax.vmap(variables.at), path), path)),
        n_fits=len(models) ** 2 * (_POOL + steps * batch_size + 2 * len(gains)),
    )


def _check(rule: Rule, m: Any, steps: Any, batch_size: Any, optimizer: Any) -> None:
    if isinstance(rule, str) and rule in ("optimal", "knn"):
        raise ValueError(
            f"rule={rule!r} is learnt anew under each design, so it has no gradient. Use "
            "'nominal', 'aic', 'bic' or penalties."
        )
    for name, value, least in ("m", m, 2), ("steps", steps, 1), ("batch_size", batch_size, 2):
        if not is_whole(value, least):
            raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if not isinstance(optimizer, optax.GradientTransformation | None):
        raise TypeError(
            f"optimizer is {optimizer!r}. Give one of optax's, such as optax.adam(0.02)."
        )


def _wins(record: Record, rule: Rule) -> np.ndarray:
    """For each replicate, the share of the models that were recovered."""
    shares = by_penalty(record, penalties_of(record, rule)[0])(slice(None))
    return np.mean(np.diagonal(shares).T * ~failed_fits(record).any(axis=2), axis=0)


class _Ascent:
    def __init__(
        self,
        models: list[Model],
        variables: FreeVariables,
        pilot: Record,
        rule: Rule,
        gof: Gof,
        solver: Solver | None,
        workers: Workers,
    ) -> None:
        self.models = [with_whole_trials(m) for m in models] if variables.moves_trials else models
        self.variables, self.pilot, self.workers = variables, pilot, workers
        self.penalties = penalties_of(pilot, rule)[0]
        self.tie = jnp.asarray(pilot.tie_tolerance)  # As a plain number, it would compile anew.
        self.fitters = fitters_for(self.models, variables.design, gof, solver, workers.backend)

    def climb(self, key: Array, optimizer: Any, steps: int, size: int, progress: bool) -> Array:
        """The coordinates after each step."""
        coordinates, x = self.variables.coordinates, self.variables.start
        pool = [(self.pilot.generating or {})[model.name] for model in self.models]
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))

        def batch() -> tuple[np.ndarray, list[Params]]:
            bits = rng.integers(2**32, size=(len(pool), size, 2), dtype="uint32")
            return bits, [rows_of(draws, rng.integers(_POOL, size=size)) for draws in pool]

        def update(x: Array, gradient: Array, memory: PyTree) -> tuple[Array, PyTree]:
            change, memory = optimizer.update(coordinates.free_part(x, -gradient), memory, x)
            return coordinates.project(x + change), memory

        sample = batch()
        simulate = functools.partial(run, Closure(self.simulate, x, *sample))
        design, draws = jax.device_get(simulate(x, *sample))
        self.require_use(design, draws, sample[1])
        plans = [self.plan(fitter) for fitter in self.fitters]
        slope, memory, path = None, optimizer.init(x), []
        step = Closure(update, x, x, memory)
        with Progress(progress and self.workers.leads, "Climbing", steps, "steps") as bar:
            for _ in range(steps):
                sample = batch()
                design, draws = jax.device_get(simulate(x, *sample))
                optima = self.search(plans, design, draws.data)
                slope = slope or Closure(jax.grad(self.recovery), x, *sample, optima)
                gradient = run(slope, x, *sample, optima)
                self.require_finite(gradient, design)
                x, memory = run(step, x, gradient, memory)
                path.append(x)
                bar.advance()
        return jnp.asarray(np.stack(path))

    def simulate(self, x: Array, bits: Array, params: list[Params]) -> tuple[PyTree, Draw]:
        design = self.variables.design | self.variables.at(x)
        return design, draw_all(as_keys(bits), self.models, params, design)

    def plan(self, fitter: Fitter) -> Plan:
        """The pilot's effort, but never its single start, which was tuned to the first design."""
        starts, sources = self.pilot.settings["starts"][fitter.model.name], {"": fitter.no_guess}
        light = fitter.light and fitter.model.name in self.pilot.settings["light"]
        return Plan(fitter.solver, max(2, starts), fitter.no_library, sources, light=light)

    def search(self, plans: list[Plan], design: PyTree, data: PyTree) -> list[PyTree]:
        """Each model's best coordinates for each data set, their GOFs and their statuses."""

        def best(job: tuple[Fitter, Plan]) -> PyTree:
            fitter, plan = job
            fits = fitter.under(design).fit(plan.policies[""], data, np.arange(length(data)))
            return fits.x, fits.gof.astype(fits.x.dtype), fits.status

        return list(self.workers.map(best, zip(self.fitters, plans, strict=True)))

    def recovery(self, x: Array, bits: Array, params: list[Params], optima: PyTree) -> Array:
        design, draws = self.simulate(x, bits, params)
        gofs = []
        for fitter, (best, gof, status) in zip(self.fitters, optima, strict=True):
            attach = functools.partial(
                differentiable, fitter.problem.replace(design=design), fitter.solver
            )
            gofs.append(jax.vmap(attach)(draws.data, best, Fit({}, gof, Status(status))).gof)
        scores = jnp.stack(gofs, axis=1) + self.penalties[None]
        ok = jnp.stack([is_answer(status) for *_, status in optima], axis=1)
        first, second = jnp.sort(lax.stop_gradient(scores), axis=1).T[:2]
        decided = ok.all(axis=1) & (second - first > self.tie) & (second < jnp.inf)
        typical = jnp.nan_to_num(jnp.nanmedian(jnp.where(decided, second - first, jnp.nan)), nan=1)
        return soft_recovery(scores / (_SOFTNESS * typical), ok, draws).value

    def require_use(self, design: PyTree, draws: Draw, params: list[Params]) -> None:
        """A variable that the models round, or use as a label, would stand still in silence."""

        def log_prob(values: dict[str, Array], design: PyTree, params: PyTree, data: PyTree) -> Any:
            def one(model: Model, row: Params, data: PyTree) -> Array:
                return jnp.sum(model.distribution(row, design | values).log_prob(data))

            return sum(
                jax.vmap(functools.partial(one, model))(rows, data).sum()
                for model, rows in zip(self.models, params, strict=True)
            )

        values = {name: design[name] for name in self.variables.spaces}
        arguments = values, design, rows_of(params, slice(2)), rows_of(draws.data, slice(2))
        slopes = run(Closure(jax.grad(log_prob), *arguments), *arguments)
        for name, slope in slopes.items():
            if not np.any(slope):
                raise ValueError(
                    f"free names {name!r}, but no model changes smoothly with it. If the models "
                    "round it, let them use it as it is: numbers of trials are rounded for you. "
                    "If it is a label or a size, try its values with compare_designs."
                )

    def require_finite(self, gradient: Array, design: PyTree) -> None:
        for name, entries in self.variables.coordinates.slices.items():
            if not np.isfinite(np.asarray(gradient)[entries]).all():
                raise ValueError(
                    f"The gradient of recovery is not finite at {name} = {design[name]}. Narrow "
                    "its space if the models are infeasible there. If a model has a term like "
                    "sqrt(maximum(u, 0)), write where(u > 0, sqrt(where(u > 0, u, 1)), 0)."
                )
