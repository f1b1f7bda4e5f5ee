"""Readying studies: the fits to the real data, then each model's effort and the tolerances."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.fitting.plan import Plan
from pbcm_jax.core.rows import download, pieces, rows_of, stacked
from pbcm_jax.outcome import Status
from pbcm_jax.run.emulation.learning import learn_for_studies, learn_roughly
from pbcm_jax.run.engine.devices import Workers
from pbcm_jax.run.engine.fitter import Fitter, share_sparsity
from pbcm_jax.run.engine.from_data import FromData
from pbcm_jax.run.engine.observed import observe, unfitted
from pbcm_jax.run.engine.pilot import PILOT_SIZE, Pilot, make_plans
from pbcm_jax.run.engine.plotted import simulate_means, simulate_trials
from pbcm_jax.run.engine.progress import Progress
from pbcm_jax.run.engine.structure import Structures
from pbcm_jax.run.engine.study import Study

_FEW = 16  # Data sets that show the size of a program's GOF.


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
    # Each data set may cost an external model a refit, and its pilot uses only a few.
    thrift = studies[0].thrift if studies[0].errors else 1
    index = np.arange(max(8, PILOT_SIZE // thrift // len(studies)))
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
    measure = functools.partial(make_plans, workers=workers, tick=progress.advance)

    def fit_real_data(changed: Sequence[str]) -> None:
        if has_data:
            progress.begin("Fitting the real data")
            for study, observed in for_all(
                lambda s, name: name in changed and observe(s.fitters[name], s.batch)
            ):
                study.adopt({name: observed[name] for name in changed})
        progress.begin("Piloting", unit="descents")
        list(workers.map(lambda name: _prepare_sources(studies, name, index, measure), changed))

    if has_data:
        cases = [(fitter, study.batch) for study in studies for fitter in study.fitters.values()]
        learn_roughly(cases, workers, progress)
    fit_real_data(names)
    compiling = [] if has_data else [fitter.compile for fitter in studies[0].fitters.values()]
    drawn = [each for _, each in for_all(lambda s, name: _pilot_data(s, name, index), compiling)]
    pilots = [{name: data for name, (data, _) in each.items()} for each in drawn]
    if not has_data:
        for study, own in zip(studies, pilots, strict=True):
            for name, fitter in study.fitters.items():
                fitter.count_trials(own[name])
    if emulated := list(studies[0].approximations):
        learn_for_studies(studies, pilots, workers, progress)
        fit_real_data(emulated)
    data_of = dict(zip(studies, drawn, strict=True))
    for study, sizes in for_all(lambda s, name: _typical_gof(s.fitters[name], *data_of[s][name])):
        study.set_tolerances(max(sizes.values()))
        study.device = workers.description

    def rank(study: Study, name: str) -> int:
        batch = rows_of(pilots[studies.index(study)][name], slice(1))
        return structures[name].of(study.fitters[name], study.fitters[name], batch).rank

    structures = {name: Structures() for name in names}
    for study, ranks in for_all(rank):
        study.ranks = ranks

    def plan(name: str) -> None:
        fitters = [study.fitters[name] for study in studies]
        plans = measure([Pilot(*pair) for pair in zip(fitters, pilots, strict=True)])
        for study, chosen in zip(studies, plans, strict=True):
            study.plans[name] = chosen

    list(workers.map(plan, names))
    for study in studies:
        study.pilot_starts = study.starts
    list(for_all(Study.simulate_deviances))
    list(for_all(simulate_trials))
    list(for_all(simulate_means))
    for errors in (each for study in studies for each in study.errors.values()):
        errors.clear()  # A result tells of its own replicates.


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
                data = [download(source.resample(name, stream, p)[0], int(p.real)) for p in parts]
                sources.append(source)
                pilots.append(Pilot(source.fitters[name], {"": stacked(data)}))
    for gof in dict.fromkeys(pilot.fitter.problem.gof for pilot in pilots):
        alike = [i for i, pilot in enumerate(pilots) if pilot.fitter.problem.gof == gof]
        for i, plan in zip(alike, measure([pilots[i] for i in alike]), strict=True):
            sources[i].plans[name] = plan


def _pilot_data(study: Study, name: str, index: np.ndarray) -> tuple[PyTree, np.ndarray]:
    """Data sets from one model, and the coordinates that generated them."""
    stream, simulator = study.stream._replace(pilot=True), study.source.simulators[name]
    params = [study.draw(name, stream, some)[0] for some in pieces(index, simulator.block)]
    data, truth, failed = simulator.fetch(stream, index, stacked(params))
    if failed.all():
        raise ValueError(" ".join([f"Model {name!r} simulates no data.", *study.errors[name]]))
    return rows_of((data, truth), ~failed)


def _typical_gof(fitter: Fitter, data: PyTree, truth: np.ndarray) -> float:
    """Its size on a model's own data, without the baseline."""
    # A model's own program can only fit them, which takes longer.
    gof = fitter.score(*rows_of((data, truth), slice(None if fitter.searches else _FEW))).gof
    if not np.isfinite(gof).any() and fitter.errors:
        raise ValueError(unfitted(fitter, "its own data", Status(Status.NOT_REPORTED)))
    if not np.isfinite(gof).any():
        raise ValueError(
            f"Model {fitter.model.name!r} has no finite GOF for its own data at the parameters "
            "that generated them. Check its log_prob, or the gof function."
        )
    return float(np.abs(gof[np.isfinite(gof)]).mean())
