"""Generating parameters that come from priors."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from pbcm_jax.core.closure import fingerprint
from pbcm_jax.core.crossfit.priors import Prior
from pbcm_jax.core.integration import jeffreys
from pbcm_jax.core.model.model import Model
from pbcm_jax.run.engine.fitter import Fitter


def one_per_model(prior: Any, models: Sequence[Model]) -> list[Prior]:
    """From one prior for all, a list of them, or a dict of them by model name."""
    names = [model.name for model in models]
    parameters = {name for model in models for name in model.params}
    if isinstance(prior, Mapping) and set(prior) & (set(names) - parameters):
        if set(prior) != set(names):
            raise ValueError(f"prior has entries for {list(prior)}. Give one for each of {names}.")
        prior = [prior[name] for name in names]
    priors = prior if isinstance(prior, list | tuple) else [prior] * len(models)
    if len(priors) != len(models):
        raise ValueError(
            f"prior has {len(priors)} entries for {len(models)} models. Give one for each "
            "model, or one for all."
        )
    return [Prior(prior, model) for model, prior in zip(models, priors, strict=True)]


class FromPriors:
    def __init__(self, fitters: Sequence[Fitter], prior: Any) -> None:
        models = [fitter.model for fitter in fitters]
        priors = one_per_model(prior, models)
        self.simulators = {
            fitter.model.name: fitter.simulator(prior.prepared(fitter.model, fitter.design))
            for fitter, prior in zip(fitters, priors, strict=True)
        }
        self.settings: dict[str, Any] = {
            "kind": "uninformed",
            "priors": {model.name: str(prior) for model, prior in zip(models, priors, strict=True)},
        }
        for name, simulator in self.simulators.items():
            if simulator.prior and simulator.prior.survey:
                found = jeffreys.diagnostics(simulator.prior.survey)
                self.settings.setdefault("jeffreys", {})[name] = found
                if found["caveat"]:
                    warnings.warn(f"Jeffreys' prior for {name}: {found['caveat']}.", stacklevel=3)
        samplers = [simulator.fingerprint for simulator in self.simulators.values()]
        kinds = [(prior.is_jeffreys, repr(sorted(prior.spaces.items()))) for prior in priors]
        self.identity = {"prior": fingerprint(priors, samplers, kinds)}
