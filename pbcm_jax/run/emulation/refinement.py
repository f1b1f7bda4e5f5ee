"""Simulating where the fits are, until fresh simulation shows the emulator to be exact enough."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import Numbers, PyTree, as_float, float_dtype
from pbcm_jax.core.closure import Closure, run
from pbcm_jax.core.distributions.discrete import Multinomial
from pbcm_jax.core.fitting.plan import Effort, Stage
from pbcm_jax.core.fitting.problem import Gof, goodness
from pbcm_jax.core.fitting.starts import Library
from pbcm_jax.core.model.coordinates import Coordinates, valid_points
from pbcm_jax.core.model.model import Params
from pbcm_jax.core.rows import pieces, rows_of, stacked
from pbcm_jax.outcome import Flag
from pbcm_jax.run.emulation.fitter import EmulatedFitter
from pbcm_jax.run.emulation.network import Network
from pbcm_jax.run.engine.devices import Workers
from pbcm_jax.run.engine.fitter import Fitted, Fitter

NEGLIGIBLE, TOLERABLE = 0.04, 0.25  # Errors in nats, as root mean squares.
_POINTS, _FIRST_TRIALS = 4096, 2**17  # Of a round of simulation.
_ZOOM, _MOST_ZOOMS = 4, 8  # While the fits' spread shrinks so much, they have yet to be located.
_LEAST_GROWTH, _MOST_GROWTH = 2, 4  # Of the trials, from one check to the next.
_PROGRESS, _PATIENCE = 0.8, 7  # An error that falls less, with so many times the trials, is stuck.
# In estimated seconds of one core, and then the least and most trials that those may come to.
_USUAL_BUDGET, _WHOLE_BUDGET = (20, 2**22, 2**26), (400, 2**24, 2**29)
_LEAST_FITS, _STARTS = 256, 8  # That show where to simulate.
_CHECKING = 0.25  # The share of all trials that a check takes.
_CHECKED, _ROWS = (4, 32), 1024  # Data sets from a small source and a large; rows for all of them.
_ANYWHERE, _ONE_ANYWHERE = 0.05, 0.1  # Shares of points: far from the fits, and so in one value.

Sources = Mapping[str, PyTree]  # Data sets.
Errors = dict[str, float]  # By source, in the GOF's units.


class _Fits(NamedTuple):
    data: np.ndarray
    n: np.ndarray
    x: np.ndarray
    params: Params


def quick_fits(
    fitter: Fitter, datasets: PyTree, workers: Workers, optima: np.ndarray | None = None
) -> Fitted:
    """From a few starts, which are near any known `optima`, and with no retries."""
    starts = _STARTS // min(fitter.thrift, _STARTS // 2)
    library = None if optima is None else Library.of(optima)
    policy = fitter.only(Stage.FIRST, Effort(starts, starts, full=not fitter.light), library)
    parts = pieces((datasets, np.arange(len(datasets))), _LEAST_FITS // 2)
    return stacked(list(workers.map(lambda part: fitter.fit(policy, *part), parts)))


class Refinement:
    """Of the one emulator that these fitters share, for fits to their data sets."""

    def __init__(
        self,
        cases: Sequence[tuple[EmulatedFitter, Sources]],
        workers: Workers,
        tick: Callable[[int], object],
    ) -> None:
        self.cases, self.workers, self.tick, self.fitter = cases, workers, tick, cases[0][0]
        self.emulator, self.rng = self.fitter.emulator, np.random.default_rng(0)
        self.coordinates, trial = Coordinates(self.fitter.model.params), self.emulator.trial
        self.usual, self.most = (
            trial.effort * int(np.clip(seconds / trial.seconds, least, most))
            for seconds, least, most in (_USUAL_BUDGET, _WHOLE_BUDGET)
        )
        self.box = np.array([self.coordinates.lower, self.coordinates.upper], float)
        self.strictness = np.sqrt(trial.effort)
        self.best = np.inf, 0  # The last error that was clearly lower, and the trials then.
        self.errors: Errors = {}
        self.nats: Errors = {}  # The same, or about what they would be under the likelihood.

    def locate(self) -> None:
        """Close in on where the fits lie, with few trials."""
        if not self.emulator.trials:
            self._learn(self._anywhere(_POINTS), _FIRST_TRIALS)
        before = np.ptp(self.box, axis=0)
        for _ in range(_MOST_ZOOMS):
            self._fit()
            self._learn(self._near_fits(), max(_FIRST_TRIALS, min(self.usual // 32, 2**20)))
            spread = np.ptp(np.quantile(self.emulator.optima, [0.1, 0.9], axis=0), axis=0)
            if np.all(spread * _ZOOM >= before * (spread > 0)):
                return
            before = spread

    def start(self) -> None:
        self.locate()
        self._grow(max(min(self.usual // 2, 2**22), self.emulator.trials))

    @property
    def worst(self) -> float:
        return max(self.nats.values(), default=0) * self.strictness

    def is_finished(self, matters: bool) -> bool:
        """Cheap simulation goes on to a negligible error, and dear only while that matters."""
        exact = self.worst <= NEGLIGIBLE
        stuck = self.emulator.trials > _PATIENCE * self.strictness * self.best[1]
        budget = self.most if matters else self.usual
        return exact or stuck or _LEAST_GROWTH * self.emulator.trials > budget

    def is_tolerable(self, source: str) -> bool:
        return self.nats.get(source, 0) <= TOLERABLE / self.strictness

    def improve(self) -> None:
        """The squared error falls as one over the trials, if the network keeps up."""
        spent, worst = self.emulator.trials, self.worst
        wanted = max(min((worst / NEGLIGIBLE) ** 2, self.usual / spent), (worst / TOLERABLE) ** 2)
        growth = min(np.clip(wanted, _LEAST_GROWTH, _MOST_GROWTH), self.most / spent)
        self._grow(int(spent * (growth - 1)))

    def _grow(self, trials: int) -> None:
        """In two halves, since fits seek out a network's errors, and the second then mends them."""
        checking = int(_CHECKING * (self.emulator.trials + trials))
        for draft in True, False:
            self._fit()
            self._learn(self._near_fits(), (trials - checking) // 2, draft=draft)
        self._check(checking)
        if self.worst < _PROGRESS * self.best[0]:
            self.best = self.worst, self.emulator.trials

    def _learn(self, points: np.ndarray, trials: int, *, draft: bool = True) -> None:
        self._simulate(points, trials)
        self.emulator.train(draft=draft)
        for fitter, _ in self.cases:
            fitter.update()

    def _simulate(self, points: np.ndarray, trials: int) -> np.ndarray:
        repeats = -(-trials // len(points))
        counts = self.emulator.simulate(points, repeats, self.workers)
        self.tick(repeats * len(points))
        return counts

    def _fit(self) -> dict[str, _Fits]:
        """Fits by source. A few data sets are joined by resamples, whose fits surround theirs."""
        found: dict[str, list[_Fits]] = {}
        optima, count = [], sum(len(data) for _, each in self.cases for data in each.values())
        for fitter, sources in self.cases:
            given = np.concatenate([sources[name] for name in sorted(sources)])
            # A rival's data need not be counts of these n, and then show nothing.
            whole = (given.min(axis=-1) >= 0) & (given.sum(axis=-1) == fitter.n)
            sound = whole.reshape(len(given), -1).all(axis=1)
            more = _resampled(self.rng, fitter.n, given[sound].repeat(_LEAST_FITS // count, axis=0))
            datasets = np.concatenate([given, more])
            fits = quick_fits(fitter, datasets, self.workers, self.emulator.optima)
            optima.append(fits.x[np.isfinite(fits.gof)])
            # No check can vouch for the others, and a run counts them.
            sound &= (np.isfinite(fits.gof) & (fits.flags & Flag.RARE == 0))[: len(given)]
            owners = np.repeat(sorted(sources), [len(sources[name]) for name in sorted(sources)])
            for name in sources:
                rows = np.flatnonzero((owners == name) & sound)
                n = np.broadcast_to(fitter.n, (len(rows), *fitter.n.shape))
                found.setdefault(name, []).append(
                    _Fits(given[rows], n, *rows_of((fits.x, fits.params), rows))
                )
        self.emulator.optima = np.concatenate(optima)
        if not len(self.emulator.optima):
            name = self.fitter.model.name
            raise ValueError(f"Model {name!r} has no finite GOF. Check the gof function.")
        return {name: stacked(found[name]) for name in sorted(found)}

    def _check(self, trials: int) -> None:
        """Against fresh trials at the fitted parameters of a few data sets from each source."""
        found = {name: fits for name, fits in self._fit().items() if len(fits.x)}
        self.errors, self.nats = {}, {}
        sizes = {name: _CHECKED[len(fits.x) > _CHECKED[0]] for name, fits in found.items()}
        for name, fits in found.items():
            # Equal precision takes trials in proportion to the root of the data sets.
            size, share = sizes[name], np.sqrt(sizes[name]) / np.sqrt([*sizes.values()]).sum()
            fits = rows_of(fits, np.resize(self.rng.permutation(len(fits.x)), size))
            counts = self._simulate(fits.x.repeat(_ROWS // size, axis=0), int(share * trials))
            halves = counts.reshape(size, 2, -1, *counts.shape[1:]).sum(axis=2, dtype=float_dtype())
            learnt, *fresh = self._scores(fits, halves)
            self.errors[name] = self.nats[name] = _root_mean_square(*(learnt - fresh))
            if self.fitter.gof != "nll":  # A typical fit is worth about a nat per free cell.
                free = np.count_nonzero(fits.n) / size * (counts.shape[-1] - 1)
                # Data that happen to be fitted perfectly need no more exactness than others.
                redrawn = _resampled(np.random.default_rng(0), fits.n, fits.data)
                usual = self._scores(fits._replace(data=redrawn.astype(fits.data.dtype)), halves)[0]
                self.nats[name] *= free / max(np.abs(learnt).mean(), np.abs(usual).mean())
        for fitter, _ in self.cases:
            fitter.approximation = {"trials": self.emulator.trials, "errors": dict(self.errors)}

    def _scores(self, fits: _Fits, halves: np.ndarray) -> np.ndarray:
        arguments = self.emulator.network, fits, halves
        return np.asarray(run(Closure(self._score, *arguments), *arguments), float).T

    def _score(self, network: Network, fits: _Fits, halves: Array) -> Array:
        def one(fit: _Fits, halves: Array) -> Array:
            p = network.probabilities(fit.params, fit.data.shape)
            return _gofs(self.fitter.gof, p, fit.n, as_float(fit.data), halves)

        return jax.vmap(one)(fits, halves)

    def _anywhere(self, count: int) -> np.ndarray:
        """Half of the points lean towards zero, since bounds may be generous."""
        lower, upper = self.box
        even, zero = self.rng.uniform(lower, upper, (count, len(lower))), np.clip(0, lower, upper)
        depths = self.rng.choice([0, 0, 0.5, 1], (count, 1)) * np.log(3 + upper - lower)
        return valid_points(
            self.coordinates, zero + (even - zero) * np.exp(-depths * self.rng.random(even.shape))
        )

    def _near_fits(self) -> np.ndarray:
        """Each is a fit, moved along the difference of two others, and so along any ridge."""
        optima, far = self.emulator.optima.astype(float), self._anywhere(_POINTS)
        fit, one, other = optima[self.rng.integers(len(optima), size=(3, _POINTS))]
        near = fit + self.rng.uniform(0, 0.4, (_POINTS, 1)) * (one - other)
        coins, size = self.rng.random((_POINTS, 1)), optima.shape[1]
        lone = np.arange(size) == self.rng.integers(max(size, 1), size=(_POINTS, 1))
        fresh = (coins < _ANYWHERE) | lone & (coins > 1 - _ONE_ANYWHERE)
        return valid_points(self.coordinates, np.where(fresh, far, near))


def _resampled(rng: np.random.Generator, n: np.ndarray, counts: np.ndarray) -> np.ndarray:
    p = counts.astype(float) + 1e-9
    return rng.multinomial(n.astype(int), p / p.sum(axis=-1, keepdims=True))


def _root_mean_square(one: np.ndarray, other: np.ndarray) -> float:
    """Of errors that were each measured twice, with independent noise, which so drops out.

    It is no less than its own standard error, so that a noisy check does not pass by luck.
    """
    square, noise = np.mean(one * other), np.mean((one - other) ** 2) / 4
    return float(np.sqrt(max(square, np.sqrt(2 / len(one)) * noise)))


def _gofs(gof: Gof, p: Array, n: Numbers, data: Array, halves: Array) -> Array:
    """A data set's GOF by the learnt probabilities `p`, and by each half of the fresh counts."""
    # An outcome that is too rare to turn up keeps about its learnt probability.
    fresh = (halves + 0.5) / (halves.sum(axis=-1, keepdims=True) + 0.5 / p)
    each = jnp.concatenate([p[None], fresh / fresh.sum(axis=-1, keepdims=True)])
    return jax.vmap(lambda p: goodness(gof, Multinomial(n, p), data))(each)
