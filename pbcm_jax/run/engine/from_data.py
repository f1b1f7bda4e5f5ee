"""Generating parameters that come from fits to the real data."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.closure import digest, stamp
from pbcm_jax.core.compiling import compiled
from pbcm_jax.core.distributions.discrete import Binomial, Multinomial
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.coordinates import Coordinates
from pbcm_jax.core.model.model import Params
from pbcm_jax.core.tree import Static
from pbcm_jax.outcome import Fit, Status
from pbcm_jax.run.engine.batch import fit_batch
from pbcm_jax.run.engine.blocks import in_blocks, repeated, rows_of
from pbcm_jax.run.engine.fitter import Fitter
from pbcm_jax.run.engine.observed import observed_fit, rests_on_single_trials
from pbcm_jax.run.engine.pilot import Plan
from pbcm_jax.run.engine.simulator import (
    LEFT_OUT,
    RESAMPLE,
    Drawn,
    Simulator,
    Stream,
    as_keys,
    sample_each,
)

# Counts redrawn at their own proportions have (n - 1) / n of the variance that they should. Below
# this n, a random trial is left out first, which undoes that (Hesterberg's bootknife).
_FEW_TRIALS = 10


class FromData:
    def __init__(
        self,
        fitters: Sequence[Fitter],
        simulators: Sequence[Simulator],
        batch: PyTree,
        uncertainty: Any,
    ) -> None:
        self.fitters = {fitter.model.name: fitter for fitter in fitters}
        self.simulators = {simulator.model.name: simulator for simulator in simulators}
        self.design, self.data = fitters[0].design, rows_of(batch, 0)
        self.mode = "nonparametric" if callable(uncertainty) else uncertainty
        if not isinstance(self.mode, str) or self.mode not in (
            "nonparametric",
            "parametric",
            "none",
        ):
            raise ValueError(
                "uncertainty must be 'nonparametric', 'parametric', 'none' or a function "
                f"(key, design, data) -> data, not {uncertainty!r}."
            )
        self.resampler, self.resampler_stamp = self._resampler(uncertainty)
        self.settings = {"kind": "informed", "uncertainty": self.mode}
        self.identity = {
            "uncertainty": digest(self.mode, self.resampler_stamp),
            "prior": digest([simulator.stamp for simulator in self.simulators.values()]),
        }
        self.plans: dict[str, Plan] = {}
        self.estimates: dict[str, Params] = {}

    def _resampler(self, uncertainty: Any) -> tuple[Any, str]:
        """The user's function, or the counts' observed distribution."""
        fitter = self.fitters[min(self.fitters)]
        if callable(uncertainty):

            def checked(data: PyTree, design: PyTree) -> PyTree:
                sample = uncertainty(jax.random.key(0), design, data)
                return inputs.as_data(sample, fitter.model, fitter.outline.data, "A resample")

            return uncertainty, stamp(checked, self.data, self.design)
        if self.mode != "nonparametric":
            return None, ""
        # Redrawing single trials would only copy them.
        if fitter.outline.kind in (Binomial, Multinomial) and not any(
            rests_on_single_trials(each, 0.1) for each in self.fitters.values()
        ):
            return jax.device_get(_observed_counts(fitter.blank, self.data)), ""
        raise ValueError(
            "uncertainty='nonparametric' redraws counts out of several trials. It would only copy "
            "cells of one trial, and for other data it cannot know which observations are "
            "exchangeable. Use uncertainty='parametric', or pbcm.resample_iid if all are "
            "exchangeable, or a function (key, design, data) -> data."
        )

    def prepare(self, name: str, stream: Stream) -> None:
        fitter = self.fitters[name]
        if fitter.gof != "nll" and fitter.size:
            _refuse_unseen(fitter, self.simulators[name], self.data, stream)

    def adopt(self, name: str, fit: Fit) -> None:
        """Generate from this fit to the real data or, if they are impossible, the closest one."""
        if fit.status == Status.IMPOSSIBLE:
            fitter, batch = self.fitters[name], rows_of(self.data, None)
            if fitter.size and fitter.blank is None:
                raise ValueError(
                    f"The data are impossible under model {name!r}, so it loses outright, and has "
                    "no fit to generate from. Use uninformed(..., data=data)."
                )
            if fitter.size:
                fitter = Fitter(fitter.model, fitter.design, "rmsd", fitter.solver, fitter.backend)
                fitter.prepare(batch)
                self.fitters[name], fit = fitter, observed_fit(fitter, batch)
        self.estimates[name] = fit.params

    def resample(self, name: str, stream: Stream, index: np.ndarray) -> PyTree:
        simulator = self.simulators[name]
        if self.mode == "parametric":
            return simulator.simulate(
                stream, index, repeated(self.estimates[name], len(index)), RESAMPLE
            )[0]
        keys = stream.keys(RESAMPLE, "", index)
        if callable(self.resampler):
            static = Static(self.resampler), self.resampler_stamp
            kernel = functools.partial(_resample, *static, self.design, self.data)
            return in_blocks(kernel, simulator.block, keys)
        counts = repeated(self.resampler, len(index))
        if np.any((self.resampler.n > 1) & (self.resampler.n < _FEW_TRIALS)):
            counts = _less_one_trial(counts, simulator.block, stream.keys(LEFT_OUT, "", index))
        return in_blocks(sample_each, simulator.block, counts, keys)

    def draw(self, name: str, stream: Stream, index: np.ndarray) -> Drawn:
        fitter, estimate = self.fitters[name], repeated(self.estimates[name], len(index))
        if self.mode == "none" or not fitter.size:
            return Drawn(estimate)
        fits = fit_batch(fitter, self.plans[name], self.resample(name, stream, index), index)
        for key, values in fits.params.items():
            # The replicate counts as failed, but its data must still be valid.
            values[~np.isfinite(fits.gof)] = estimate[key][0]
        fits.status[fits.status == Status.IMPOSSIBLE] = Status.INFEASIBLE
        return Drawn(fits.params, status=fits.status)


def _less_one_trial(counts: Any, block: int, keys: np.ndarray) -> Any:
    """The observed distributions, with a random trial taken out of each cell that has few."""
    layout: Any = jax.tree.structure(counts)
    trial = in_blocks(
        sample_each, block, layout.unflatten([np.minimum(counts.n, 1), counts.p]), keys
    )
    n = counts.n[..., None] if isinstance(counts, Multinomial) else counts.n
    rest = (np.round(n * counts.p) - trial) / np.maximum(n - 1, 1)
    return layout.unflatten([counts.n, np.where((n > 1) & (n < _FEW_TRIALS), rest, counts.p)])


def resample_iid(key: Array, design: PyTree, data: PyTree) -> PyTree:
    """Resample along the data's first axis, with replacement. Pass it as `uncertainty`.

    This is right only if all observations share one distribution, so not for a curve's points.
    """
    count = len(jax.tree.leaves(data)[0])
    rows = jax.random.randint(key, (count,), 0, count)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[rows], data)


@jax.jit
def _observed_counts(distribution: Any, data: Array) -> Any:
    return type(distribution)(distribution.n, distribution.comparable(data)[0])


@compiled(static_argnums=(0, 1))
def _resample(function: Static, stamp: str, design: PyTree, data: PyTree, keys: Array) -> PyTree:
    return jax.vmap(lambda key: function.value(key, design, data))(as_keys(keys))


def _refuse_unseen(fitter: Fitter, simulator: Simulator, data: PyTree, stream: Stream) -> None:
    """Raise for a free parameter that changes the simulated data but never the GOF."""
    points = fitter.starts(rows_of(data, None), np.zeros(1, int), 0, 17)[0]
    base, n = points[:-1], len(points) - 1
    batch, same_draws = repeated(data, n), np.zeros(n, int)
    before = fitter.score(batch, base)
    for name, columns in Coordinates(fitter.model.params).slices.items():
        for column in range(columns.start, columns.stop):
            moved = base.copy()
            moved[:, column] = points[1:, column]
            after = fitter.score(batch, moved)
            both = np.isfinite(before.loss + after.loss)
            if not both.any() or np.any(before.loss[both] != after.loss[both]):
                continue
            one, other = (
                simulator.simulate(stream, same_draws[both], rows_of(score.params, both))[0]
                for score in (before, after)
            )
            if digest(one) != digest(other):
                raise ValueError(
                    f"Parameter {name!r} of model {fitter.model.name!r} shapes the simulated data, "
                    "but this gof cannot see it, so a fit does not estimate it. Fix it with "
                    f"model.fix({name}=...), or use gof='nll'."
                )
