"""What is simulated at the real data's fits, for the sake of figures."""

from dataclasses import replace

import numpy as np

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.keys import PLOTTED
from pbcm_jax.core.rows import repeated, rows_of
from pbcm_jax.run.engine.study import Study

_AVERAGED = 1024
_PLOTTED_TRIALS = 50_000  # From each model. Even a rare choice's quantiles are then steady.


def simulate_trials(study: Study, name: str) -> None:
    """A result holds no models, so it keeps what `plot.quantiles` needs of their fits."""
    seen, simulator = study.observation, study.source.simulators[name]
    if seen and seen.fits[name].ok and (real := _timed_choices(seen.data)):
        index = np.arange(-(-_PLOTTED_TRIALS // real["rt"].size))
        params = repeated(seen.fits[name].params, len(index))
        data, _, failed = simulator.fetch(study.stream, index, params, PLOTTED)
        trials = _timed_choices(rows_of(data, ~failed))
        seen.simulated_trials[name] = {
            "choice": trials["choice"].astype("int16"),
            "rt": trials["rt"].astype("float32"),
        }


def simulate_means(study: Study, name: str) -> None:
    """An external model has no expectation but that of its data sets, for `plot.fits`."""
    seen, simulator = study.observation, study.source.simulators[name]
    if seen and name in study.errors and seen.fits[name].ok and isinstance(seen.data, np.ndarray):
        params = repeated(seen.fits[name].params, _AVERAGED)
        data, _, failed = simulator.fetch(study.stream, np.arange(_AVERAGED), params, PLOTTED)
        if not failed.all():
            mean = {name: data[~failed].mean(axis=0)}
            known = seen.predicted | study.description.predicted(seen.data, mean)
            study.observation = replace(
                seen,
                scaled=study.description.scaled(seen.data),
                predicted={each: known[each] for each in seen.fits if each in known},
            )


def _timed_choices(data: PyTree) -> dict[str, np.ndarray]:
    """The data's choices and times, which may be a `Sequential`'s responses, or nothing."""
    trials = data.get("response", data) if isinstance(data, dict) else None
    return trials if isinstance(trials, dict) and {"choice", "rt"} <= trials.keys() else {}
