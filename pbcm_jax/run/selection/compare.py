"""The usual selection criteria, side by side."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pbcm_jax.analysis.comparison import Comparison
from pbcm_jax.analysis.estimate import Estimate
from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.crossfit.priors import Prior, PriorLike
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.keys import Key, as_key
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.model import Model
from pbcm_jax.run.emulation.learning import learn_for_data
from pbcm_jax.run.engine.description import Description
from pbcm_jax.run.engine.devices import Devices, Workers, on_its_devices
from pbcm_jax.run.engine.from_priors import one_per_model
from pbcm_jax.run.engine.observed import observed_fit
from pbcm_jax.run.engine.progress import Progress
from pbcm_jax.run.engine.real_data import checked_data
from pbcm_jax.run.engine.schedule import check_chunk_size
from pbcm_jax.run.engine.structure import rank_of
from pbcm_jax.run.routes import fitters_for
from pbcm_jax.run.selection.complexity import complexity
from pbcm_jax.run.selection.evidence import log_evidence


@on_its_devices
def compare(
    key: Key,
    models: Sequence[Model],
    design: PyTree,
    data: PyTree,
    *,
    prior: PriorLike = "uniform",
    nml: bool = False,
    solver: Solver | None = None,
    progress: bool = True,
    chunk_size: int | None = None,
    devices: Devices = None,
) -> Comparison:
    """One printable table of ML, AIC, BIC, FIA and log evidence, with each one's choice.

    A figure that does not exist for a model is left out, with the reason. Where FIA is unreliable
    the table says so, and ranks nothing by it.

    Args:
        key: A JAX key or an integer seed.
        prior: For the evidence: one prior, or a list with one per model.
        nml: Whether to add NML, which holds at any sample size but costs thousands of fits.
        solver: `ProjectedNewton()` by default.
        progress: Whether to show a bar.
        chunk_size, devices: As for `informed`.
    """
    check_chunk_size(chunk_size)
    key, models = as_key(key), inputs.as_models(models, least=1)
    workers = Workers(devices, models)
    fitters = fitters_for(models, design, "nll", solver, workers.backend)
    batch = checked_data(fitters, data, "data", many=False)
    # The default prior does not exist on an infinite range, which should cost only that figure.
    default = isinstance(prior, str) and prior == "uniform"
    priors = [prior] * len(models) if default else one_per_model(prior, models)
    penalties: dict[str, dict[str, Estimate]] = {"fia": {}, "nml": {}} if nml else {"fia": {}}
    evidence: dict[str, Estimate] = {}
    described, refusals = {}, []
    options: dict[str, Any] = {"solver": solver, "progress": False}
    options |= {"chunk_size": chunk_size, "devices": devices}

    def attempt(column: dict[str, Estimate], name: str, compute: Callable[[], Estimate]) -> None:
        try:
            column[name] = compute()
        except ValueError as refusal:
            refusals.append(str(refusal)[0].upper() + str(refusal)[1:])
        bar.advance()

    with Progress(progress, "Fitting") as bar:
        learn_for_data([(fitter, batch) for fitter in fitters], workers, bar)
        found = workers.map(lambda fitter: observed_fit(fitter, batch), fitters)
        fits = {model.name: fit for model, fit in zip(models, found, strict=True)}
        bar.begin("Integrating", len(models) * (len(penalties) + 1), "figures")
        for model, own in zip(models, priors, strict=True):
            for method, column in penalties.items():
                penalty = functools.partial(
                    complexity, key, model, design, method=method, **options
                )
                attempt(column, model.name, penalty)
            marginal = functools.partial(
                log_evidence, key, model, design, data, prior=own, **options
            )
            attempt(evidence, model.name, marginal)
            if model.name in evidence:
                described[model.name] = str(Prior(own, model))
    n_params = {fitter.model.name: rank_of(fitter, batch) for fitter in fitters}
    description, refusals = Description(fitters), list(dict.fromkeys(refusals))
    if (n_trials := description.n_trials) is None:
        refusals.insert(0, f"No BIC. {description.why_no_trials}")
    return Comparison(fits, n_params, n_trials, penalties, evidence, described, refusals)
