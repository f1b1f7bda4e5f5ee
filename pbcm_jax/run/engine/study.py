"""A cross-fitting study: generate from each model, and fit every model to each data set."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pbcm_jax.analysis.approximation import Approximations
from pbcm_jax.analysis.records.record import BY_GENERATOR, DOUBLED, PARAMETERS, Observation, Record
from pbcm_jax.core.arrays import PyTree, epsilon, float_dtype
from pbcm_jax.core.closure import digest
from pbcm_jax.core.fitting.plan import Hints, Plan, miss_tolerance
from pbcm_jax.core.keys import DATA, RESAMPLE, SECOND_ROUND, Stream, stream_number
from pbcm_jax.core.model.external import code_of
from pbcm_jax.core.model.model import Params
from pbcm_jax.core.rows import download, length, pieces, repeated, rows_of, stacked, upload
from pbcm_jax.outcome import Flag, Status, is_answer
from pbcm_jax.run.emulation.fitter import EmulatedFitter
from pbcm_jax.run.engine import provenance
from pbcm_jax.run.engine.audit import (
    FIRST_AUDITED,
    MOST_HINTS,
    MOST_THRIFT,
    corrected,
    is_audited,
    needs_more_effort,
)
from pbcm_jax.run.engine.description import Description
from pbcm_jax.run.engine.fitter import Fitted, Fitter, fitted
from pbcm_jax.run.engine.from_data import FromData, or_else
from pbcm_jax.run.engine.from_priors import FromPriors
from pbcm_jax.run.engine.observed import Observed, Saturated, observation_of

_COARSEST_TIE = 1e-3  # In nats: as much of a tie as may be down to float32.
_FROM_ESTIMATES = 1000  # Data sets behind an adequacy, where the replicates come from a prior.


class Round(NamedTuple):
    """The fits to data sets from one model."""

    params: Params
    rejected: np.ndarray
    fits: dict[str, Fitted]
    deviance: np.ndarray  # Of that model's own fits. NaN if it has none, or where they failed.
    faces: np.ndarray | None  # In a group, of those fits too.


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
        self.gof, self.description = fitters[0].gof, Description(fitters)
        # The one that was given. An emulator's may be looser.
        self.solver = min((fitter.solver for fitter in fitters), key=lambda s: s.tolerance)
        # The lists are the fitters' own, so that the settings of a record that is filling keep up.
        self.errors = {f.model.name: f.errors for f in fitters if code_of(f.model)}
        self.thrift = min(max(fitter.thrift for fitter in fitters), MOST_THRIFT)
        self.resolution = max(fitter.resolution for fitter in fitters)
        self.observation: Observation | None = None
        self._observed: dict[str, Observed] = {}
        self._faces: dict[str, np.ndarray] = {}
        self.saturated: dict[str, Saturated | str] = {}
        self.plans: dict[str, Plan] = {}
        self.pilot_starts: dict[str, int] = {}
        self.ranks: dict[str, int] = {}  # The parameters that the design can identify.
        self.identity = {
            **provenance.identity(fitters, self.solver, self.group_size),
            "key": digest(stream.key, stream.participant, jax.threefry_partitionable.value),
            "design": digest(self.description.design),
            "data": digest(batch),
            "gof": digest(self.gof_name),
            **source.identity,
            "keep_params": str(keep_params),
        }

    @property
    def gof_name(self) -> str:
        return f"custom: {getattr(self.gof, '__name__', 'GOF')}" if callable(self.gof) else self.gof

    def adopt(self, observed: Mapping[str, Observed]) -> None:
        """Take these models' fits to the real data."""
        self._observed |= observed
        self.observation = observation_of(self.description, self.batch, self._observed)
        self.saturated = {name: each.saturated for name, each in self._observed.items()}

    def simulate_deviances(self, name: str) -> None:
        """A prior's data sets are no yardstick for a fit, so adequacy gets some of its own."""
        seen = self.observation
        if isinstance(self.source, FromPriors) and seen and name in seen.deviance:
            index, params, parts = np.arange(_FROM_ESTIMATES), seen.fits[name].params, []
            for some in pieces(index, self.fitters[name].block):
                found = self._round(name, some, repeated(params, len(some)), [name], RESAMPLE)
                parts.append(found.deviance)
            seen.simulated_deviance[name] = stacked(parts)

    def set_tolerances(self, typical_gof: float) -> None:
        unit = 1 if self.gof == "nll" else typical_gof
        self.tie_tolerance = self.resolution * unit + 8 * epsilon() * typical_gof
        self.miss_tolerance = max(
            miss_tolerance(self.gof == "nll", typical_gof),
            self.tie_tolerance,
            *(2 * fitter.indifference for fitter in self.fitters.values()),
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

    @property
    def approximations(self) -> Approximations:
        return {
            n: f.approximation for n, f in self.fitters.items() if isinstance(f, EmulatedFitter)
        }

    def is_audited(self, index: np.ndarray) -> np.ndarray:
        return is_audited(index, self.group_size * self.thrift)

    @property
    def first_audited(self) -> int:
        """How many replicates, from number 0 on, have the first say on the effort."""
        searches = any(fitter.searches for fitter in self.fitters.values())
        return searches * int(self.is_audited(np.arange(FIRST_AUDITED)).sum())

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
                params = self.draw(source, self.stream, index)[0]
                hints += self._round(source, index, params, [name], keep=True).fits[name].x.tolist()
        return hints

    def draw(
        self, name: str, stream: Stream, index: np.ndarray
    ) -> tuple[Params | None, np.ndarray]:
        """As `FromData.draw`. A prior's draws are made with their data sets."""
        if isinstance(self.source, FromData):
            return self.source.draw(name, stream, index)
        return None, np.zeros(len(index), "uint8")

    def _round(
        self,
        source: str,
        index: np.ndarray,
        params: Params | None,
        names: Sequence[str],
        purpose: int = DATA,
        *,
        keep: bool = False,
    ) -> Round:
        """The fits of the named models to a block of data from one, which never leaves the device.

        Fitted parameters come back if the record may need them, and with `keep` their coordinates.
        """
        generator, simulator = self.fitters[source], self.source.simulators[source]
        drawn = simulator.simulate(self.stream, simulator.replicates(index), params, purpose)
        audited = self.is_audited(index) & (purpose == DATA)
        rows = generator.rows(
            drawn.data, index + stream_number(source), audited, self.miss_tolerance
        )
        found, baseline, faces = {}, generator.baseline(rows), None
        for name in names:
            fitter, truth = self.fitters[name], drawn.x if name == source else None
            outcome = fitter.search(self.plans[name].policies[source], rows._replace(points=truth))
            wanted = self.keep_params and purpose == DATA or self.in_group and name == source
            if name == source and self.in_group and fitter.size:
                faces = fitter.faces(rows, outcome.fits.params)
            found[name] = (
                outcome.fits._replace(params=outcome.fits.params if wanted else {}),
                outcome.state.best.x if keep else None,
                None if fitter.has_baseline_of(generator) else fitter.baseline(rows),
            )
        found, baseline, faces = download((found, baseline, faces), len(index))
        fits = {}
        for name in names:
            own, x, other = found[name]
            if name == source:  # A model cannot lose on a data set for being unable to give it.
                lost = own.status == Status.IMPOSSIBLE
                own = own._replace(status=np.where(lost, Status.INFEASIBLE, own.status))
            if drawn.failed.any():
                own = own._replace(
                    gof=np.where(drawn.failed, np.nan, own.gof),
                    status=np.where(drawn.failed, Status.NOT_REPORTED, own.status),
                    flags=np.where(drawn.failed, Flag.SOURCE_FAILED, own.flags),
                )
            fits[name] = fitted(own, x, baseline if other is None else other)
        deviance, saturated = np.full(len(index), np.nan), self.saturated.get(source)
        if source in fits and isinstance(saturated, Saturated):
            deviance = saturated.deviance(generator, _answers(fits[source]), baseline)
        return Round(drawn.params, drawn.rejected, fits, deviance, faces)

    def _real_face(self, name: str) -> np.ndarray:
        if name not in self._faces:
            fitter, real = self.fitters[name], rows_of(self._observed[name].fit.params, None)
            data, params = upload((self.batch, real), fitter.block)
            rows = fitter.rows(data, np.zeros(1), tolerance=self.miss_tolerance)
            self._faces[name] = download(fitter.faces(rows, params), 1)
        return self._faces[name]

    def _double_bootstrap(self, source: str, index: np.ndarray, main: Round) -> list[Round]:
        """Fits to data from the estimates, and to data from the refits. `main` may be either."""
        assert isinstance(self.source, FromData)
        mode, estimates = self.source.mode, repeated(self.source.estimates[source], len(index))
        first = main
        if mode != "none":
            first = self._round(source, index, estimates, self.names, RESAMPLE)
        if mode == "parametric":
            return [first, main]
        refits = first.fits[source]
        params = or_else(np.isfinite(_answers(refits)), refits.params, estimates)
        return [first, self._round(source, index, params, self.names, SECOND_ROUND)]

    def _store_rounds(self, record: Record, g: int, rounds: Sequence[Round]) -> None:
        gof, deviance, faces = (getattr(record, field)[g] for field in DOUBLED)
        for r, each in enumerate(rounds):
            gof[:, r] = np.transpose([*map(_answers, each.fits.values())])
            deviance[:, r] = each.deviance
            if each.faces is not None:
                before = rounds[0].faces if r else self._real_face(self.names[g])
                faces[:, r] = np.sum([before > each.faces, before < each.faces], axis=2).T

    def compute(self, index: np.ndarray) -> list[np.ndarray]:
        """These replicates, at most a block of them, as the `columns` of a record."""
        record = Record(**self._arrays(index), tie_tolerance=0, settings={})
        for g, source in enumerate(self.names):
            params, status = self.draw(source, self.stream, index)
            main = self._round(source, index, params, self.names)
            if record.rejected is not None:
                record.rejected[g] = main.rejected
            if record.deviance is not None:
                record.deviance[g] = main.deviance
            if record.generating:
                _fill(record.generating[source], main.params)
            spoilt = status != Status.CONVERGED
            for f, (name, fits) in enumerate(main.fits.items()):
                record.gof[g, :, f] = fits.gof
                record.status[g, :, f] = np.where(spoilt, status, fits.status)
                record.flags[g, :, f] = fits.flags | (spoilt * np.uint8(Flag.SOURCE_FAILED))
                if record.fitted:
                    _fill(record.fitted[source][name], fits.params)
            if self.in_group:
                self._store_rounds(record, g, self._double_bootstrap(source, index, main))
        if (
            self.gof == "nll"
            and self.tie_tolerance > self.resolution + _COARSEST_TIE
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
            arrays["double_faces"] = np.zeros((k, m, 2, 2), np.uint16)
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
            **provenance.settings(self.fitters, self.solver),
            "device": self.device,
            "starts": self.starts,
            "light": [name for name in self.names if self.plans[name].light],
            "pilot_starts": self.pilot_starts,
            "hints": {name: list(self.plans[name].hints) for name in self.names},
            "audit_starts": {name: self.plans[name].audit_starts for name in self.names},
            "miss_tolerance": self.miss_tolerance,
            "samplers": {name: s.fingerprint for name, s in self.source.simulators.items()},
            "no_deviance": {n: why for n, why in self.saturated.items() if isinstance(why, str)},
            "identity": self.identity,
        }
        if self.description.n_trials is None:
            settings["no_trials"] = self.description.why_no_trials
        if self.errors:
            settings["errors"] = self.errors
            settings["external"] = {
                n: "log_prob" if self.fitters[n].searches else "fit" for n in self.errors
            }
        if curves := {name: each.roc for name, each in self._observed.items() if each.roc}:
            settings["roc"] = curves
        if self.approximations:
            settings["approximation"] = self.approximations
        return settings | ({"participant": self.stream.participant} if self.in_group else {})

    def blank_record(self, index: np.ndarray) -> Record:
        return Record(
            **self._arrays(index),
            tie_tolerance=self.tie_tolerance,
            settings=self.settings,
            n_params=tuple(self.ranks[name] for name in self.names),
            n_trials=self.description.n_trials,
            design=jax.device_get(self.description.design),
            observation=self.observation,
        )


def columns(record: Record) -> list[np.ndarray]:
    """Writable views of all that a record holds per replicate, with that axis first."""
    by_model, params = (
        jax.tree.leaves([getattr(record, field) for field in fields])
        for fields in (BY_GENERATOR, PARAMETERS)
    )
    return [array.swapaxes(0, 1) for array in by_model] + params


def _answers(fits: Fitted) -> np.ndarray:
    return np.where(is_answer(fits.status), fits.gof, np.nan)


def _fill(target: dict[str, np.ndarray], values: dict[str, np.ndarray]) -> None:
    for name, array in target.items():
        array[:] = values[name]
