"""The one engine: generate from each model, and fit every model to each data set."""

import functools
import importlib.metadata
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from pbcm_jax.analysis.record import Flag, Observation, Record
from pbcm_jax.core.arrays import PyTree, epsilon, float_dtype
from pbcm_jax.core.gradient import ProjectedGradient
from pbcm_jax.core.model import Model
from pbcm_jax.core.replicate import stream_number
from pbcm_jax.core.stamp import digest, stamp
from pbcm_jax.outcome import Status
from pbcm_jax.run.batch import (
    MOST_HINTS,
    Fits,
    corrected,
    fit_batch,
    is_audited,
    miss_tolerance,
    needs_more_effort,
)
from pbcm_jax.run.blocks import length
from pbcm_jax.run.effort import Hints, Plan
from pbcm_jax.run.fitter import Fitter
from pbcm_jax.run.from_data import FromData
from pbcm_jax.run.from_priors import FromPriors
from pbcm_jax.run.simulator import Drawn, Stream
from pbcm_jax.version import __version__

_COARSEST_TIE = 1e-3  # In nats: as much of a tie as may be down to float32.


class Study:
    """Everything that decides a run's replicates. It can compute any of them, in any order."""

    def __init__(
        self,
        stream: Stream,
        fitters: Sequence[Fitter],
        source: FromPriors | FromData,
        batch: PyTree | None,
        keep_params: bool,
        group_size: int = 1,
    ) -> None:
        self.group_size, self.device = group_size, ""
        self.stream, self.source, self.batch = stream, source, batch
        self.fitters = {fitter.model.name: fitter for fitter in fitters}
        self.names, self.keep_params = tuple(self.fitters), keep_params
        self.design, self.gof, self.solver = fitters[0].design, fitters[0].gof, fitters[0].solver
        self.observation: Observation | None = None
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
                hints += self._cross_fits(source, index, [name])[1][name].x.tolist()
        return hints

    def _cross_fits(
        self, source: str, index: np.ndarray, names: Sequence[str]
    ) -> tuple[Drawn, dict[str, Fits]]:
        """These replicates of one model, and the fits of the named models to them."""
        drawn, generator = self.source.draw(source, self.stream, index), self.fitters[source]
        data, truth = self.source.simulators[source].simulate(self.stream, index, drawn.params)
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
                audited=is_audited(index, self.group_size),
                tolerance=self.miss_tolerance,
                truth=truth if name == source else None,
                baseline=baseline if alike else None,
            )
        return drawn, fits

    def compute(self, index: np.ndarray) -> list[np.ndarray]:
        """These replicates, as the `columns` of a record."""
        record = Record(**self._arrays(index), tie_tolerance=0, settings={})
        for g, source in enumerate(self.names):
            drawn, by_model = self._cross_fits(source, index, self.names)
            if record.rejected is not None:
                record.rejected[g] = drawn.rejected
            if record.generating:
                _fill(record.generating[source], drawn.params)
            spoilt = drawn.status != Status.CONVERGED
            for f, (name, fits) in enumerate(by_model.items()):
                record.gof[g, :, f] = fits.gof
                record.status[g, :, f] = np.where(spoilt, drawn.status, fits.status)
                record.flags[g, :, f] = fits.flags | (spoilt * np.uint8(Flag.SOURCE_FAILED))
                if record.fitted:
                    _fill(record.fitted[source][name], fits.params)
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
        if self.keep_params:
            arrays["generating"] = {g: params(g) for g in self.names}
            arrays["fitted"] = {g: {f: params(f) for f in self.names} for g in self.names}
        return arrays

    def bytes_per_replicate(self) -> int:
        one = Record(**self._arrays(np.arange(1)), tie_tolerance=0, settings={})
        return 8 + sum(column.nbytes for column in columns(one))

    def blank_record(self, index: np.ndarray) -> Record:
        models = [fitter.model for fitter in self.fitters.values()]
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
            "bounds": {model.name: _bounds(model) for model in models},
            "identity": self.identity,
        }
        if self.stream.participant:
            settings["participant"] = self.stream.participant
        return Record(
            **self._arrays(index),
            tie_tolerance=self.tie_tolerance,
            settings=settings,
            n_params=tuple(model.n_params for model in models),
            n_trials=self.fitters[self.names[0]].n_trials,
            design=jax.device_get(self.design),
            observation=self.observation,
        )


def columns(record: Record) -> list[np.ndarray]:
    """Writable views of all that a record holds per replicate, with that axis first."""
    by_model = jax.tree.leaves([record.gof, record.status, record.flags, record.rejected])
    params = jax.tree.leaves([record.generating, record.fitted])
    return [array.swapaxes(0, 1) for array in by_model] + params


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
