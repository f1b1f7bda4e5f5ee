"""The search for a sample size.

The probit of recovery is close to linear in the root of n, so the search interpolates on that
scale. Every n that it tries uses the same key, which keeps the curve smooth.
"""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from statistics import NormalDist
from typing import Any

import jax
import numpy as np

from pbcm_jax.analysis.decisions.confusion import Confusion
from pbcm_jax.analysis.decisions.rules import Rule
from pbcm_jax.analysis.failures import TooManyFailures
from pbcm_jax.analysis.planning import (
    DesignComparison,
    SampleSize,
    TargetNotReached,
    worst_recovery,
)
from pbcm_jax.core.arrays import PyTree, is_whole
from pbcm_jax.core.crossfit.priors import PriorLike
from pbcm_jax.core.fitting.problem import Gof
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.keys import Key, as_key
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.model import Model
from pbcm_jax.run.crossfit import whole_run
from pbcm_jax.run.engine.devices import Devices, on_its_devices
from pbcm_jax.run.engine.progress import Progress
from pbcm_jax.run.planning.compare_designs import check_rule

_FIRST_N = 32
_GLANCE = 400  # Replicates that suffice to see that an n is far too small.
_CONFIRMATIONS = 6
_TOOTH, _MOST_TEETH = 6, 60  # Clear shortfalls in a row that end a scan down n, and its limit.
_NORMAL = NormalDist()


@on_its_devices
def sample_size(
    key: Key,
    models: Sequence[Model],
    design_for: Callable[[int], PyTree],
    *,
    prior: PriorLike,
    target: float,
    rule: Rule = "nominal",
    m: int = 4000,
    n_min: int = 1,
    n_max: int | None = None,
    gof: Gof = "nll",
    solver: Solver | None = None,
    progress: bool = True,
    chunk_size: int | None = None,
    devices: Devices = None,
) -> SampleSize:
    """The smallest n at which `design_for(n)` recovers every model with probability `target`.

    The answer is confirmed on fresh replicates. If no n will do, this raises `TargetNotReached`.

    Args:
        design_for: A function from a whole number n to a design.
        rule: As for `Result.confusion`.
        m: Replicates per model at each n. Four times as many halve the error.
        n_min: The least n to try.
        n_max: The most: by default 1,000,000, or 10,000 if the data sets grow with n.

    The other arguments are those of `uninformed`.
    """
    key, models = as_key(key), inputs.as_models(models)
    _check(design_for, target, m, n_min, n_max)
    check_rule(rule, models, gof)
    first = max(n_min, min(_FIRST_N, n_max or _FIRST_N))
    if n_max is None:
        designs = (inputs.as_design(design_for(n), models) for n in (first, 4 * first))
        fewer, more = (inputs.outline(models[0], design).n_cells for design in designs)
        n_max = max(n_min, 10**4 if more > fewer else 10**6)
    options: dict[str, Any] = {"prior": prior, "gof": gof, "solver": solver, "keep_params": False}
    options |= {"progress": progress, "chunk_size": chunk_size, "devices": devices}

    lumpy: dict[int, bool] = {}  # Whether the same few data sets keep recurring.
    with Progress(progress) as bar:

        def measure(n: int, stream: int, m: int) -> Confusion:
            bar.begin(f"Trying n = {n:,}", unit="runs")
            try:
                result = whole_run(
                    jax.random.fold_in(key, stream), models, design_for(n), m=m, **options
                )
                patterns = np.unique(result.gof.round(3).reshape(-1, len(models)), axis=0)
                lumpy[n] = 4 * len(patterns) < m
                return result.confusion(rule)
            except ValueError as error:
                error.add_note(f"This was at n = {n:,}. n_min and n_max limit the search.")
                raise
            finally:
                bar.advance()

        search = _Search(measure, float(target), m, n_min, n_max)
        found = search.run(first)
        return search.earliest_tooth(found) if lumpy[int(found)] else found


def _check(design_for: Any, target: Any, m: Any, n_min: Any, n_max: Any) -> None:
    if not callable(design_for):
        raise TypeError(
            "design_for must be a function of n, such as lambda n: {'t': lags, 'n': n}, "
            f"not a {type(design_for).__name__}."
        )
    if not (isinstance(target, Real) and 0 < float(target) < 1):
        raise ValueError(f"target must be a probability between 0 and 1, not {target!r}.")
    least = math.ceil(round(10 / min(float(target), 1 - float(target)), 6))
    if not is_whole(m, least):
        raise ValueError(
            f"m must be a whole number of at least {least:,} to measure a recovery of {target}, "
            f"not {m!r}."
        )
    if not is_whole(n_min, 1) or not (n_max is None or is_whole(n_max, n_min)):
        raise ValueError(
            f"n_min and n_max must be whole numbers with 1 <= n_min <= n_max, not {n_min!r} and "
            f"{n_max!r}."
        )


class _Search:
    def __init__(
        self,
        measure: Callable[[int, int, int], Confusion],
        target: float,
        m: int,
        n_min: int,
        n_max: int,
    ) -> None:
        self.measure, self.target, self.m, self.n_min, self.n_max = measure, target, m, n_min, n_max
        self.tried: dict[int, Confusion] = {}
        self.noise = math.sqrt(target * (1 - target) / m) / _NORMAL.pdf(_NORMAL.inv_cdf(target))

    def excess(self, matrix: Confusion) -> float:
        """By how many probits the least recovery passes the target."""
        rate = min(max(worst_recovery(matrix)[1].value, 0.5 / matrix.m), 1 - 0.5 / matrix.m)
        return _NORMAL.inv_cdf(rate) - _NORMAL.inv_cdf(self.target)

    def at(self, n: int) -> float:
        if n not in self.tried or self.tried[n].m < min(self.m, _GLANCE + 1):
            self.tried[n] = self.measure(n, 0, self.m)
        return self.excess(self.tried[n])

    def falls_short(self, n: int) -> bool:
        self.tried[n] = self.measure(n, 0, min(self.m, _GLANCE))
        rate = worst_recovery(self.tried[n])[1]
        return rate.value + 4 * rate.se < self.target or self.at(n) < 0

    def bracket(self, first: int) -> tuple[int, int]:
        """An n that falls short and a larger one that does not, or `n_min` twice."""
        low = high = first
        try:
            while self.falls_short(high):
                if high == self.n_max:
                    raise self.refusal("Raise n_max if recovery is still rising.")
                low, high = high, min(4 * high, self.n_max)
        except TooManyFailures as error:
            if low == high:
                raise
            self.tried.pop(high, None)
            raise self.refusal(f"At n = {high:,} too many fits failed. {error}") from error
        while low > self.n_min and self.at(low) >= 0:
            low, high = max(low // 2, self.n_min), low
        return (low, low) if self.at(low) >= 0 else (low, high)

    def run(self, first: int) -> SampleSize:
        low, high = self.bracket(first)
        if low == high:
            return self.confirmed(low, math.inf)
        slope = 0.0
        while True:
            rise, width = self.at(high) - self.at(low), math.sqrt(high) - math.sqrt(low)
            if not slope or rise > 10 * self.noise:  # The narrowest span that noise does not rule.
                slope = rise / width
            if high - low == 1 or rise < 6 * self.noise:
                break
            middle = min(max(round(math.sqrt(low * high)), low + 1), high - 1)
            low, high = (middle, high) if self.at(middle) < 0 else (low, middle)
        crossing = (math.sqrt(low) - self.at(low) * width / rise) ** 2
        return self.confirmed(min(max(math.ceil(crossing), low + 1), high), slope)

    def confirmed(self, n: int, slope: float) -> SampleSize:
        """The first n from here that fresh replicates do not contradict."""
        for attempt in range(1, _CONFIRMATIONS + 1):
            fresh = self.measure(n, attempt, self.m)
            rate = worst_recovery(fresh)[1]
            if rate.value + 2 * rate.se >= self.target:
                se = 2 * math.sqrt(n) * self.noise / slope
                caveat = "Recovery hardly rises with n here, so this n is rough." * (se > n / 4)
                return SampleSize(n, se, self.target, fresh, self.curve, caveat=caveat)
            if n == self.n_max:
                break
            # The search said that this n was right, so at first the two share the difference.
            step = -self.excess(fresh) / slope / (2 if attempt == 1 else 1)
            n = min(max(math.ceil((math.sqrt(n) + step) ** 2), n + 1), 2 * n, self.n_max)
        raise self.refusal(f"Fresh replicates gave only {rate} near n = {n:,}. Try a larger m.")

    def earliest_tooth(self, found: SampleSize) -> SampleSize:
        """With few possible data sets recovery is a sawtooth in n, so every n below is tried."""
        best = doubtful = int(found)
        confirmation = found.confirmation
        for n in range(best - 1, max(self.n_min, best - _MOST_TEETH) - 1, -1):
            if doubtful - n > _TOOTH:
                break
            excess = self.at(n)
            doubtful = n if excess > -2 * self.noise else doubtful
            if excess >= 0 and self.excess(fresh := self.measure(n, 1, self.m)) >= 0:
                best, confirmation = n, fresh
        se = max(found.se, (best - doubtful) / 2)
        caveat = "Recovery is a sawtooth in n here, so a slightly larger n can fall short."
        return SampleSize(best, se, self.target, confirmation, self.curve, caveat=caveat)

    @property
    def curve(self) -> DesignComparison:
        return DesignComparison(dict(sorted(self.tried.items())), "n")

    def refusal(self, advice: str) -> TargetNotReached:
        largest = max(self.tried)
        name, rate = worst_recovery(self.tried[largest])
        error = TargetNotReached(
            f"The target of {self.target:g} cannot be reached with n up to {largest:,}, where "
            f"{name} is recovered with probability {rate}. {advice} If {name} is nested in a "
            "rival, no n helps under the nominal rule and AIC levels off: use rule='bic' or "
            "'optimal'. Otherwise keep the prior away from where the models agree, or change the "
            "design."
        )
        error.curve = self.curve
        return error
