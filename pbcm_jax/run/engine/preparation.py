"""Readying studies: the fits to the real data, then each model's effort and the tolerances."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.fitting.plan import Plan
from pbcm_jax.core.rows import download, pieces, stacked
from pbcm_jax.run.engine.devices import Workers
from pbcm_jax.run.engine.fitter import share_sparsity
from pbcm_jax.run.engine.from_data import FromData
from pbcm_jax.run.engine.observed import observe
from pbcm_jax.run.engine.pilot import PILOT_SIZE, Pilot, make_plans
from pbcm_jax.run.engine.progress import Progress
from pbcm_jax.run.engine.study import Study


@contextlib.contextmanager
def errors_naming(participant: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        if participant:
            error.args = (f"Participant {participant!r}: {error}",)
        raise


def prepare(studies: Sequence[Study], workers: Workers, progress: Progress) -> None:
    """One study, or a group's, who share one pilot between them. Models run side by side."""
    names = studies[0].names
    index = np.arange(max(8, PILOT_SIZE // len(studies)))
    has_data = studies[0].batch is not None

    def for_all(
        fn: Callable[[Study, str], PyTree], beside: Sequence[Callable[[], None]] = ()
    ) -> Iterator[tuple[Study, dict[str, PyTree]]]:
        def job(study: Study, name: str) -> PyTree:
            with errors_naming(study.stream.participant):
                return fn(study, name)

        jobs: list[Callable[[], PyTree]] = [*beside]
        jobs += [functools.partial(job, *pair) for pair in itertools.product(studies, names)]
        answers = iter(list(workers.map(lambda job: job(), jobs))[len(beside) :])
        return ((study, {name: next(answers) for name in names}) for study in studies)

    if len(studies) > 1:
        list(workers.map(lambda name: share_sparsity([s.fitters[name] for s in studies]), names))
    if has_data:
        progress.begin("Fitting the real data")
        for study, observed in for_all(lambda s, name: observe(s.fitters[name], s.batch)):
            study.adopt(observed)

    progress.begin("Piloting", unit="descents")
    measure = functools.partial(make_plans, workers=workers, tick=progress.advance)
    list(workers.map(lambda name: _prepare_sources(studies, name, index, measure), names))
    pilots = []
    compiling = [] if has_data else [fitter.compile for fitter in studies[0].fitters.values()]
    for study, generated in for_all(lambda study, name: _pilot_data(study, name, index), compiling):
        pilots.append({name: data for name, (data, _) in generated.items()})
        study.set_tolerances(max(size for _, size in generated.values()))
        study.device = workers.description

    def plan(name: str) -> None:
        fitters = [study.fitters[name] for study in studies]
        plans = measure([Pilot(*pair) for pair in zip(fitters, pilots, strict=True)])
        for study, chosen in zip(studies, plans, strict=True):
            study.plans[name] = chosen

    list(workers.map(plan, names))
    for study in studies:
        study.pilot_starts = study.starts
    list(for_all(Study.simulate_deviances))
    list(for_all(Study.simulate_trials))


def _prepare_sources(
    studies: Sequence[Study], name: str, index: np.ndarray, measure: Callable[..., list[Plan]]
) -> None:
    """Generating from fits to resamples takes a plan of its own."""
    sources, pilots = [], []
    for study in studies:
        source, stream = study.source, study.stream._replace(pilot=True)
        if isinstance(source, FromData) and study.observation:
            source.prepare(name, stream)
            source.adopt(name, study.observation.fits[name])
            if source.mode != "none":
                simulator = source.simulators[name]
                parts = map(simulator.replicates, pieces(index, simulator.block))
                data = [download(source.resample(name, stream, p), int(p.real)) for p in parts]
                sources.append(source)
                pilots.append(Pilot(source.fitters[name], {"": stacked(data)}))
    for gof in dict.fromkeys(pilot.fitter.problem.gof for pilot in pilots):
        alike = [i for i, pilot in enumerate(pilots) if pilot.fitter.problem.gof == gof]
        for i, plan in zip(alike, measure([pilots[i] for i in alike]), strict=True):
            sources[i].plans[name] = plan


def _pilot_data(study: Study, name: str, index: np.ndarray) -> tuple[PyTree, float]:
    """Data sets from one model, and the size of its GOF on them."""
    stream, simulator = study.stream._replace(pilot=True), study.source.simulators[name]
    params = [study.draw(name, stream, some)[0] for some in pieces(index, simulator.block)]
    data, truth = simulator.fetch(stream, index, stacked(params))
    gof = study.fitters[name].score(data, truth).gof  # Without the baseline.
    if not np.isfinite(gof).any():
        raise ValueError(
            f"Model {name!r} has no finite GOF for its own data at the parameters that "
            "generated them. Check its log_prob, or the gof function."
        )
    return data, float(np.abs(gof[np.isfinite(gof)]).mean())
