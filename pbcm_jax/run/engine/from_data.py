"""Generating parameters that come from fits to the real data."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.closure import Closure, digest, fingerprint
from pbcm_jax.core.crossfit import generate
from pbcm_jax.core.crossfit.generate import FEW_TRIALS, Replicates
from pbcm_jax.core.fitting.plan import Plan
from pbcm_jax.core.keys import LEFT_OUT, RESAMPLE, Stream, key_shape
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.coordinates import Coordinates
from pbcm_jax.core.model.external import code_of
from pbcm_jax.core.model.model import Params
from pbcm_jax.core.rows import download, repeated, rows_of
from pbcm_jax.outcome import Fit, Status
from pbcm_jax.run.engine.description import Description
from pbcm_jax.run.engine.fitter import Fitter
from pbcm_jax.run.engine.observed import observed_fit, rests_on_single_trials
from pbcm_jax.run.engine.simulator import Simulator
from pbcm_jax.run.engine.within_conditions import within_conditions

Uncertainty = str | Callable[[Array, PyTree, PyTree], PyTree] | None
_MOST_SINGLE = 0.1  # The share of trials, in cells of their own, that a resample may merely copy.
_POINTS = 16  # At which each parameter is moved, to learn whether the GOF sees it.


class FromData:
    def __init__(
        self,
        fitters: Sequence[Fitter],
        simulators: Sequence[Simulator],
        batch: PyTree,
        uncertainty: Uncertainty,
    ) -> None:
        self.fitters = {fitter.model.name: fitter for fitter in fitters}
        self.simulators = {simulator.model.name: simulator for simulator in simulators}
        self.counts, self.data = Description(fitters).counts, rows_of(batch, 0)
        # Only these can say what may be redrawn, and a resampler takes the design as they do.
        self._in_jax = [f for _, f in sorted(self.fitters.items()) if not code_of(f.model)]
        self.design = (self._in_jax or fitters)[0].design
        if uncertainty is None:
            uncertainty = "nonparametric" if self._in_jax else "parametric"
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
        self.resampler = self._resampler(uncertainty)
        self.settings = {"kind": "informed", "uncertainty": self.mode}
        self.identity = {
            "uncertainty": fingerprint(self.mode, self.resampler),
            "prior": digest([simulator.fingerprint for simulator in self.simulators.values()]),
        }
        self.plans: dict[str, Plan] = {}
        self.estimates: dict[str, Params] = {}

    def _resampler(self, uncertainty: Uncertainty) -> Closure | None:
        """The user's function, if there is one."""
        if callable(uncertainty):
            model = next(iter(self.fitters.values())).model
            shapes = jax.eval_shape(lambda data: data, self.data)

            def checked(key: Array, design: PyTree, data: PyTree) -> PyTree:
                return inputs.as_data(uncertainty(key, design, data), model, shapes, "A resample")

            return Closure(checked, key_shape(), self.design, self.data)
        models = [fitter.model for fitter in self._in_jax]
        if (
            self.mode == "nonparametric"
            and models
            and all("conditions" in inputs.outline(model, self.design).methods for model in models)
            and (resampler := within_conditions(models, self.design, self.data, _MOST_SINGLE))
        ):
            return resampler
        # Redrawing single trials would only copy them.
        if self.mode != "nonparametric" or (
            self.counts is not None
            and not any(rests_on_single_trials(f, _MOST_SINGLE) for f in self.fitters.values())
        ):
            return None
        raise ValueError(
            "uncertainty='nonparametric' redraws the trials of each condition. It would only copy "
            "cells of one trial, as under a regression, and for other data it cannot know which "
            "observations are exchangeable. Use uncertainty='parametric', or pbcm.resample_iid if "
            "all are exchangeable, or a function (key, design, data) -> data."
        )

    def prepare(self, name: str, stream: Stream) -> None:
        fitter = self.fitters[name]
        if fitter.gof != "nll" and fitter.size and fitter.searches:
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
                fitter = fitter.by_rmsd()
                self.fitters[name], fit = fitter, observed_fit(fitter, batch)
        self.estimates[name] = fit.params

    def resample(
        self, name: str, stream: Stream, replicates: Replicates
    ) -> tuple[PyTree, np.ndarray]:
        """A block of data sets like the real one, on the device, and which could not be made."""
        if self.mode != "parametric":
            return self._redrawn(stream, replicates), np.zeros(int(replicates.real), bool)
        estimates = repeated(self.estimates[name], int(replicates.real))
        drawn = self.simulators[name].simulate(stream, replicates, estimates, RESAMPLE)
        return drawn.data, drawn.failed

    def _redrawn(self, stream: Stream, replicates: Replicates) -> PyTree:
        root, size = stream.root(RESAMPLE, ""), len(replicates.numbers)
        if self.resampler:
            return generate.resample_each(self.resampler, self.design, self.data, root, replicates)
        assert self.counts
        known, left_out = (self.counts, self.data), None
        if np.any((known[0].n > 1) & (known[0].n < FEW_TRIALS)):
            one = generate.observed_counts(*known, None, size=size, most=1)
            left_out = generate.sample_each(one, stream.root(LEFT_OUT, ""), replicates)
        counts = generate.observed_counts(*known, left_out, size=size, most=np.inf)
        return generate.sample_each(counts, root, replicates)

    def draw(self, name: str, stream: Stream, index: np.ndarray) -> tuple[Params, np.ndarray]:
        """A block's generating parameters, and the statuses of the fits that gave them."""
        fitter, estimates = self.fitters[name], repeated(self.estimates[name], len(index))
        if self.mode == "none" or not fitter.size:
            return estimates, np.zeros(len(index), "uint8")
        data, failed = self.resample(name, stream, self.simulators[name].replicates(index))
        outcome = fitter.search(self.plans[name].policies[""], fitter.rows(data, index))
        fits = download(outcome.fits, len(index))
        status = np.where(fits.status == Status.IMPOSSIBLE, Status.INFEASIBLE, fits.status)
        params = or_else(np.isfinite(fits.gof) & ~failed, fits.params, estimates)
        return params, np.where(failed, Status.NOT_REPORTED, status)


def or_else(sound: np.ndarray, refits: Params, estimates: Params) -> Params:
    """A replicate whose refit failed counts as failed, but its data must still be valid."""
    return {key: np.where(sound, refits[key].T, estimates[key].T).T for key in estimates}


def resample_iid(key: Array, design: PyTree, data: PyTree) -> PyTree:
    """Resample along the data's first axis, with replacement. Pass it as `uncertainty`.

    This is right only if all observations share one distribution, so not for a curve's points.
    """
    count = len(jax.tree.leaves(data)[0])
    rows = jax.random.randint(key, (count,), 0, count)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[rows], data)


def _refuse_unseen(fitter: Fitter, simulator: Simulator, data: PyTree, stream: Stream) -> None:
    """Raise for a free parameter that changes the simulated data but never the GOF."""
    points = fitter.scattered(rows_of(data, None), _POINTS + 1)
    base, n = points[:-1], len(points) - 1
    batch, same_draws = repeated(data, n), np.zeros(n, int)
    before = fitter.score(batch, base)
    for name, columns in Coordinates(fitter.model.params).slices.items():
        for column in range(columns.start, columns.stop):
            moved = base.copy()
            moved[:, column] = points[1:, column]
            after = fitter.score(batch, moved)
            both = np.isfinite(before.gof + after.gof)
            if not both.any() or np.any(before.gof[both] != after.gof[both]):
                continue
            one, other = (
                simulator.fetch(stream, same_draws[both], rows_of(score.params, both))[0]
                for score in (before, after)
            )
            if digest(one) != digest(other):
                raise ValueError(
                    f"Parameter {name!r} of model {fitter.model.name!r} shapes the simulated data, "
                    "but this gof cannot see it, so a fit does not estimate it. Fix it with "
                    f"model.fix({name}=...), or use gof='nll'."
                )
