"""When a model's emulator is exact enough: for given data sets, and for a study's answer."""

import functools
import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from pbcm_jax.analysis.approximation import REAL_DATA, sway, tips_a_verdict
from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.fitting.problem import Problem
from pbcm_jax.run.emulation.emulator import Emulator
from pbcm_jax.run.emulation.fitter import EmulatedFitter
from pbcm_jax.run.emulation.refinement import Refinement, Sources, quick_fits
from pbcm_jax.run.engine.devices import Workers
from pbcm_jax.run.engine.fitter import Fitter
from pbcm_jax.run.engine.progress import Progress
from pbcm_jax.run.engine.study import Study

_USUAL_M = 1000  # Whose Monte Carlo error the emulators' must not pass.


def _refinements(
    cases: Sequence[tuple[Fitter, Sources]], workers: Workers, progress: Progress
) -> list[Refinement]:
    """One for each emulator among these fitters."""
    shared: dict[Emulator, list[tuple[EmulatedFitter, Sources]]] = {}
    for fitter, sources in cases:
        if isinstance(fitter, EmulatedFitter):
            shared.setdefault(fitter.emulator, []).append((fitter, sources))
    if shared:
        progress.begin("Learning from simulations", unit="trials")
    return [Refinement(each, workers, progress.advance) for each in shared.values()]


def learn_roughly(
    cases: Sequence[tuple[Fitter, PyTree]], workers: Workers, progress: Progress
) -> None:
    """Well enough for a pilot to generate from the fits to these data sets."""
    sources = [(fitter, {REAL_DATA: data}) for fitter, data in cases]
    list(workers.map(Refinement.locate, _refinements(sources, workers, progress)))


def learn_for_data(
    cases: Sequence[tuple[Fitter, PyTree]], workers: Workers, progress: Progress
) -> None:
    """Ready the emulated ones among these fitters for their data sets."""
    for each in _refinements([(f, {REAL_DATA: data}) for f, data in cases], workers, progress):
        each.start()
        while not each.is_finished(not each.is_tolerable(REAL_DATA)):
            each.improve()
        if not each.is_tolerable(REAL_DATA):
            warnings.warn(
                f"Fits of {each.fitter.model.name} use probabilities that were learnt from "
                f"{each.emulator.trials:,} trials, and their GOFs are still off by about "
                f"{each.errors[REAL_DATA]:.2g}. Raise Simulated's effort.",
                stacklevel=2,
            )


def learn_for_studies(
    studies: Sequence[Study],
    pilots: Sequence[Mapping[str, PyTree]],
    workers: Workers,
    progress: Progress,
) -> None:
    """On the pilot's data sets, so that an emulator is the same whatever m."""
    names, cases = studies[0].names, []
    for study, sources in zip(studies, pilots, strict=True):
        real = {} if study.batch is None else {REAL_DATA: study.batch}
        cases += [(fitter, {**sources, **real}) for fitter in study.fitters.values()]
    refinements = _refinements(cases, workers, progress)
    list(workers.map(Refinement.start, refinements))

    m = _USUAL_M * max((each.emulator.trial.effort for each in refinements), default=1)

    @functools.cache
    def gofs(number: int, name: str, latest: Problem) -> list[np.ndarray]:
        fitter, sources = cases[number * len(names) + names.index(name)]
        optima = fitter.emulator.optima if isinstance(fitter, EmulatedFitter) else None
        return [quick_fits(fitter, data, workers, optima).gof for data in sources.values()]

    def could_change_answer() -> bool:
        excess = []
        for number, study in enumerate(studies):
            fitters, errors = study.fitters.values(), study.approximations
            columns = [gofs(number, f.model.name, f.problem) for f in fitters]
            fits = [np.column_stack(row) for row in zip(*columns, strict=True)]
            counts = [fitter.model.n_params for fitter in fitters]
            own, priced = fits[: len(names)], counts if study.gof == "nll" else None
            n_trials = study.description.n_trials
            excess.append(np.subtract(*sway(names, own, errors, priced, n_trials, m)))
            if (
                len(studies) == 1
                and study.batch is not None
                and tips_a_verdict(names, fits, fits[-1][0], errors)
            ):
                return True
        return bool(np.mean(excess, axis=0).max() > 0)

    while waiting := [each for each in refinements if not each.is_finished(True)]:
        due = [
            each
            for each in waiting
            if not each.is_finished(not each.is_tolerable(each.fitter.model.name))
        ]
        if not due and not could_change_answer():
            return
        list(workers.map(Refinement.improve, due or waiting))
