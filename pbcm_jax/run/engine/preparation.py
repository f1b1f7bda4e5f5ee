"""Readying studies: the fits to the real data, then each model's effort and the tolerances."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.run.engine.devices import Workers
from pbcm_jax.run.engine.fitter import prepare_all
from pbcm_jax.run.engine.from_data import FromData
from pbcm_jax.run.engine.observed import observe
from pbcm_jax.run.engine.pilot import PILOT_SIZE, Pilot, make_plans
from pbcm_jax.run.engine.study import Study


@contextlib.contextmanager
def errors_naming(participant: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        if participant:
            error.args = (f"Participant {participant!r}: {error}",)
        raise


def prepare(studies: Sequence[Study], workers: Workers) -> None:
    """One study, or a group's, who share one pilot between them. Models run side by side."""
    names = studies[0].names
    index = np.arange(max(8, PILOT_SIZE // len(studies)))
    has_data = studies[0].batch is not None

    def for_all(fn: Callable[[Study, str], Any]) -> Iterator[tuple[Study, dict[str, Any]]]:
        def job(pair: tuple[Study, str]) -> Any:
            with errors_naming(pair[0].stream.participant):
                return fn(*pair)

        answers = iter(list(workers.map(job, itertools.product(studies, names))))
        return ((study, {name: next(answers) for name in names}) for study in studies)

    def survey(name: str) -> None:
        prepare_all([s.fitters[name] for s in studies], [s.batch for s in studies])

    if has_data:
        list(workers.map(survey, names))
        for study, observed in for_all(lambda s, name: observe(s.fitters[name], s.batch)):
            study.adopt(observed)

    list(workers.map(lambda name: _prepare_sources(studies, name, index), names))
    pilots = []
    for study, generated in for_all(lambda study, name: _pilot_data(study, name, index)):
        pilots.append({name: data for name, (data, _) in generated.items()})
        study.set_tolerances(max(size for _, size in generated.values()))
        study.device = workers.description

    def plan(name: str) -> None:
        fitters = [study.fitters[name] for study in studies]
        if not has_data:
            prepare_all(fitters, [sources[name] for sources in pilots])
        plans = make_plans([Pilot(*pair) for pair in zip(fitters, pilots, strict=True)])
        for study, chosen in zip(studies, plans, strict=True):
            study.plans[name] = chosen

    list(workers.map(plan, names))
    for study in studies:
        study.pilot_starts = study.starts
    list(for_all(Study.simulate_deviances))


def _prepare_sources(studies: Sequence[Study], name: str, index: np.ndarray) -> None:
    """Generating from fits to resamples takes a plan of its own."""
    sources, pilots = [], []
    for study in studies:
        source, stream = study.source, study.stream._replace(pilot=True)
        source.prepare(name, stream)
        if isinstance(source, FromData) and study.observation:
            source.adopt(name, study.observation.fits[name])
            if source.mode != "none":
                sources.append(source)
                pilots.append(
                    Pilot(source.fitters[name], {"": source.resample(name, stream, index)})
                )
    for gof in dict.fromkeys(pilot.fitter.recipe.gof for pilot in pilots):
        alike = [i for i, pilot in enumerate(pilots) if pilot.fitter.recipe.gof == gof]
        for i, plan in zip(alike, make_plans([pilots[i] for i in alike]), strict=True):
            sources[i].plans[name] = plan


def _pilot_data(study: Study, name: str, index: np.ndarray) -> tuple[PyTree, float]:
    """Data sets from one model, and the size of its GOF on them."""
    stream, fitter = study.stream._replace(pilot=True), study.fitters[name]
    params = study.source.draw(name, stream, index).params
    data, truth = study.source.simulators[name].simulate(stream, index, params)
    gof = fitter.score(data, truth).gof  # Without the baseline, which is added in float64.
    if not np.isfinite(gof).any():
        raise ValueError(
            f"Model {name!r} has no finite GOF for its own data at the parameters that "
            "generated them. Check its log_prob, or the gof function."
        )
    return data, float(np.abs(gof[np.isfinite(gof)]).mean())
