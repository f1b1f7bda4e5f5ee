"""The one engine: generate from each model, and fit every model to each data set."""

import functools
import importlib.metadata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pbcm_jax.analysis.records.record import BY_GENERATOR, PARAMETERS, Flag, Observation, Record
from pbcm_jax.core.arrays import PyTree, epsilon, float_dtype
from pbcm_jax.core.closure import digest, stamp
from pbcm_jax.core.crossfit.replicate import stream_number
from pbcm_jax.core.fitting.solvers.gradient import ProjectedGradient
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.outcome import Status, is_answer
from pbcm_jax.run.engine.batch import (
    MOST_HINTS,
    Fits,
    corrected,
    fit_batch,
    is_audited,
    miss_tolerance,
    needs_more_effort,
)
from pbcm_jax.run.engine.blocks import length, repeated
from pbcm_jax.run.engine.fitter import Fitter
from pbcm_jax.run.engine.from_data import FromData
from pbcm_jax.run.engine.from_priors import FromPriors
from pbcm_jax.run.engine.observed import Observed, Saturated, observation_of
from pbcm_jax.run.engine.pilot import Hints, Plan
from pbcm_jax.run.engine.simulator import DATA, RESAMPLE, SECOND_ROUND, Stream
from pbcm_jax.version import __version__

_COARSEST_TIE = 1e-3  # In nats: as much of a tie as may be down to float32.
_FROM_ESTIMATES = 1000  # Data sets behind an adequacy, where the replicates come from a prior.


class Round(NamedTuple):
    """The fits to data sets from one model."""

    fits: dict[str, Fits]
    deviance: np.ndarray  # Of that model's own fits. NaN if it has none, or where they failed.


class Study:
    """Everything that decides a run's replicates. It can compute any of them, in any order."""

    def __init__(
        self,
        stream: Stream,
        fitters: Sequence[Fitter],
        source: FromPriors | FromData,
        batch: PyTree | None,
        keep_params: bool,
        group_size: int | None = None,
    ) -> None:
        self.in_group, self.group_size, self.device = group_size is not None, group_size or 1, ""
        self.stream, self.source, self.batch = stream, source, batch
        self.fitters = {fitter.model.name: fitter for fitter in fitters}
        self.names, self.keep_params = tuple(self.fitters), keep_params
        self.design, self.gof, self.solver = fitters[0].design, fitters[0].gof, fitters[0].solver
        self.observation: Observation | None = None
        self.saturated: dict[str, Saturated | str] = {}
        self.plans: dict[str, Plan] = {}
        self.pilot_starts: dict[str, int] = {}
        self.identity = {
            "precision": str(float_dtype()),
            "software": f"pbcm_jax {_version('pbcm_jax')}, jax {jax.__version__}",
            "key": digest(stream.key, stream.participant, jax.threefry_partitionable.value),
            "design": digest(self.design),
            "data": digest(batch),
            "gof": digest(self.gof_name),
            "models": digest(
                [(repr(f.model), f.model, f.solves_itself, f.recipe.stamp) for f in fitters]
            ),
            **source.identity,
            "solver": digest(_describe(self.solver)),
            "keep_params": str(keep_params),
        }

    @property
    def gof_name(self) -> str:
        return f"custom: {getattr(self.gof, '__name__', 'GOF')}" if callable(self.gof) else self.gof

    def adopt(self, observed: Mapping[str, Observed]) -> None:
        """Take each model's fit to the real data."""
        self.observation = observation_of(self.batch, observed)
        self.saturated = {name: each.saturated for name, each in observed.items()}

    def simulate_deviances(self, name: str) -> None:
        """A prior's data sets are no yardstick for a fit, so adequacy gets some of its own."""
        seen = self.observation
        if isinstance(self.source, FromPriors) and seen and name in seen.deviance:
            index, params = np.arange(_FROM_ESTIMATES), seen.fits[name].params
            found = self._round(name, index, repeated(params, len(index)), [name], RESAMPLE)
            seen.simulated_deviance[name] = found.deviance

    def set_tolerances(self, typical_gof: float) -> None:
        unit = 1 if self.gof == "nll" else typical_gof
        self.tie_tolerance = self.solver.resolution * unit + 8 * epsilon() * typical_gof
        self.miss_tolerance = max(
            miss_tolerance(self.gof == "nll", typical_gof), self.tie_tolerance
        )

    def raise_effort(self, wanted: Mapping[str, tuple[int, Hints]]) -> bool:
        """Give models at least these starts, with these hints. Say whether anything changed."""
        before = self.starts
        for name, (count, hints) in wanted.items():
            self.plans[name] = self.plans[name].raised_to(count, hints)
            if (
                isinstance(self.source, FromData)
                and name in self.source.plans
                and count > before[name]
            ):
                self.source.plans[name] = self.source.plans[name].raised_to(count, hints)
        return self.starts != before

    @property
    def starts(self) -> dict[str, int]:
        return {name: self.plans[name].starts for name in self.names}

    def effort_wanted(self, flags: np.ndarray) -> dict[str, int]:
        """More starts for each model whose audit shows that the pilot misjudged it."""
        return {
            name: self.plans[name].more_starts
            for f, name in enumerate(self.names)
            if not self.solver.starts and needs_more_effort(flags[:, :, f], own_data=flags[f, :, f])
        }

    def findings(self, record: Record, name: str) -> Hints:
        """Some of the optima of this model that the search missed and a check found."""
        found = corrected(record.flags[:, :, self.names.index(name)])
        hints: list[Sequence[float]] = []
        # They are fitted again, since a record need not keep parameters.
        for source, rows in sorted(zip(self.names, found, strict=True), key=lambda pair: pair[0]):
            if (index := record.replicates[rows][:MOST_HINTS]).size:
                params = self.source.draw(source, self.stream, index).params
                hints += self._round(source, index, params, [name]).fits[name].x.tolist()
        return hints

    def _round(
        self,
        source: str,
        index: np.ndarray,
        params: Params,
        names: Sequence[str],
        purpose: int = DATA,
    ) -> Round:
        """The fits of the named models to data from one model at these parameters."""
        generator, simulator = self.fitters[source], self.source.simulators[source]
        data, truth = simulator.simulate(self.stream, index, params, purpose)
        baseline, fits = generator.baseline(data), {}
        for name in names:
            fitter = self.fitters[name]
            alike = fitter.has_baseline_of(generator)
            fits[name] = fit_batch(
                fitter,
                self.plans[name],
                data,
                index + stream_number(source),
                source,
                audited=is_audited(index, self.group_size) if purpose == DATA else None,
                tolerance=self.miss_tolerance,
                truth=truth if name == source else None,
                baseline=baseline if alike else None,
            )
        saturated = self.saturated.get(source)
        if source in fits and isinstance(saturated, Saturated):
            return Round(fits, saturated.deviance(generator, _answers(fits[source]), baseline))
        return Round(fits, np.full(len(index), np.nan))

    def _double_bootstrap(self, source: str, index: np.ndarray, main: Round) -> list[Round]:
        """Fits to data from the estimates, and to data from the refits. `main` may be either."""
        assert isinstance(self.source, FromData)
        mode, estimates = self.source.mode, repeated(self.source.estimates[source], len(index))
        first = main
        if mode != "none":
            first = self._round(source, index, estimates, self.names, RESAMPLE)
        if mode == "parametric":
            return [first, main]
        refits, sound = first.fits[source].params, np.isfinite(_answers(first.fits[source]))
        # A replicate whose refit failed counts as failed, but its data must still be valid.
        params = {key: np.where(sound, refits[key].T, estimates[key].T).T for key in estimates}
        return [first, self._round(source, index, params, self.names, SECOND_ROUND)]

    def compute(self, index: np.ndarray) -> list[np.ndarray]:
        """These replicates, as the `columns` of a record."""
        record = Record(**self._arrays(index), tie_tolerance=0, settings={})
        for g, source in enumerate(self.names):
            drawn = self.source.draw(source, self.stream, index)
            main = self._round(source, index, drawn.params, self.names)
            if record.rejected is not None:
                record.rejected[g] = drawn.rejected
            if record.deviance is not None:
                record.deviance[g] = main.deviance
            if record.generating:
                _fill(record.generating[source], drawn.params)
            spoilt = drawn.status != Status.CONVERGED
            for f, (name, fits) in enumerate(main.fits.items()):
                record.gof[g, :, f] = fits.gof
                record.status[g, :, f] = np.where(spoilt, drawn.status, fits.status)
                record.flags[g, :, f] = fits.flags | (spoilt * np.uint8(Flag.SOURCE_FAILED))
                if record.fitted:
                    _fill(record.fitted[source][name], fits.params)
            if record.double_gof is not None and record.double_deviance is not None:
                for r, each in enumerate(self._double_bootstrap(source, index, main)):
                    record.double_gof[g, :, r] = np.transpose([*map(_answers, each.fits.values())])
                    record.double_deviance[g, :, r] = each.deviance
        if (
            self.gof == "nll"
            and self.tie_tolerance > self.solver.resolution + _COARSEST_TIE
            and epsilon() > 1e-10
        ):
            # Sharing a win over so wide a tie would credit a nested model with wins it cannot have.
            with np.errstate(invalid="ignore"):
                gaps = np.abs(record.gof[..., None] - record.gof[..., None, :])
            tied = np.count_nonzero(gaps <= self.tie_tolerance, axis=-1) > 1
            record.status[tied & (record.status == Status.CONVERGED)] = Status.PRECISION
        return columns(record)

    def _arrays(self, index: np.ndarray) -> dict[str, Any]:
        k, m = len(self.names), length(index)

        def params(name: str) -> dict[str, np.ndarray]:
            spaces = self.fitters[name].model.params
            return {key: np.zeros((m, *spaces[key].shape), float_dtype()) for key in spaces}

        arrays: dict[str, Any] = {
            "names": self.names,
            "replicates": index,
            "gof": np.zeros((k, m, k)),
            "status": np.zeros((k, m, k), np.uint8),
            "flags": np.zeros((k, m, k), np.uint8),
        }
        if isinstance(self.source, FromPriors):
            arrays["rejected"] = np.zeros((k, m), np.uint16)
        else:
            arrays["deviance"] = np.zeros((k, m))
        if self.in_group:
            arrays["double_gof"] = np.zeros((k, m, 2, k))
            arrays["double_deviance"] = np.zeros((k, m, 2))
        if self.keep_params:
            arrays["generating"] = {g: params(g) for g in self.names}
            arrays["fitted"] = {g: {f: params(f) for f in self.names} for g in self.names}
        return arrays

    def bytes_per_replicate(self) -> int:
        one = Record(**self._arrays(np.arange(1)), tie_tolerance=0, settings={})
        return 8 + sum(column.nbytes for column in columns(one))

    @property
    def settings(self) -> dict[str, Any]:
        settings = {
            **self.source.settings,
            "gof": self.gof_name,
            "key": self.stream.key.tolist(),
            "solver": _describe(self.solver),
            "precision": str(float_dtype()),
            "device": self.device,
            "versions": {name: _version(name) for name in ("pbcm_jax", "jax", "jaxlib", "numpy")},
            "starts": self.starts,
            "pilot_starts": self.pilot_starts,
            "hints": {name: list(self.plans[name].hints) for name in self.names},
            "audit_starts": {name: self.plans[name].audit_starts for name in self.names},
            "miss_tolerance": self.miss_tolerance,
            "bounds": {name: _bounds(fitter.model) for name, fitter in self.fitters.items()},
            "samplers": {name: s.model_stamp for name, s in self.source.simulators.items()},
            "no_deviance": {n: why for n, why in self.saturated.items() if isinstance(why, str)},
            "identity": self.identity,
        }
        return settings | ({"participant": self.stream.participant} if self.in_group else {})

    def blank_record(self, index: np.ndarray) -> Record:
        return Record(
            **self._arrays(index),
            tie_tolerance=self.tie_tolerance,
            settings=self.settings,
            n_params=tuple(fitter.model.n_params for fitter in self.fitters.values()),
            n_trials=self.fitters[self.names[0]].n_trials,
            design=jax.device_get(self.design),
            observation=self.observation,
        )


def columns(record: Record) -> list[np.ndarray]:
    """Writable views of all that a record holds per replicate, with that axis first."""
    by_model, params = (
        jax.tree.leaves([getattr(record, field) for field in fields])
        for fields in (BY_GENERATOR, PARAMETERS)
    )
    return [array.swapaxes(0, 1) for array in by_model] + params


def _answers(fits: Fits) -> np.ndarray:
    return np.where(is_answer(fits.status), fits.gof, np.nan)


def _fill(target: dict[str, np.ndarray], values: dict[str, np.ndarray]) -> None:
    for name, array in target.items():
        array[:] = values[name]


def _bounds(model: Model) -> dict[str, list[Any]]:
    def listed(bound: Any) -> Any:
        return np.where(np.isfinite(bound), np.asarray(bound, float), None).tolist()  # type: ignore[call-overload]

    return {
        name: [listed(getattr(space, "lower", 0)), listed(getattr(space, "upper", 1))]
        for name, space in model.params.items()
    }


def _describe(solver: Any) -> str:
    if not isinstance(solver, ProjectedGradient):
        return repr(solver)

    def one_step(x: jax.Array) -> PyTree:
        optimizer = solver.transformation
        return optimizer.update(x, optimizer.init(x), x, value=x.sum(), grad=x, value_fn=sum)

    return repr(solver).replace(repr(solver.optimizer), stamp(one_step, np.ones(2)), 1)


@functools.cache
def _version(package: str) -> str:
    return __version__ if package == "pbcm_jax" else importlib.metadata.version(package)
