"""The older tests that the PBCM grew from: Williams' rule, Cox's statistic, the bootstrap LRT."""

import math
from dataclasses import dataclass

import numpy as np

from pbcm_jax.analysis.checks import model_index, observed_gof, require_nats
from pbcm_jax.analysis.decisions.differences import Differences, finite
from pbcm_jax.analysis.decisions.tails import tail_error
from pbcm_jax.analysis.decisions.verdict import decide, tail_bounds
from pbcm_jax.analysis.estimate import Estimate
from pbcm_jax.analysis.failures import check_rate


@dataclass(frozen=True)
class Williams:
    """The decision of Williams' (1970) rule, whose two standard deviations are normal theory.

    Attributes:
        decision: A model's name, "neither" or "indistinguishable".
        delta: The observed delta.
        boundaries: By model: max(mean + 2 sd, largest delta) for the first, which is rejected
            above it, and min(mean - 2 sd, smallest delta) for the second, rejected below it.
    """

    decision: str
    delta: float
    boundaries: dict[str, Estimate]


@dataclass(frozen=True)
class Cox:
    """Cox's (1962) test with one model as the null hypothesis.

    Attributes:
        statistic: Its observed advantage in log-likelihood, minus that expected if it is true.
        z: The statistic over the standard deviation of the advantage. Negative counts against it.
        p_value: The lower tail of z by Cox's normal theory, which a skewed delta can belie.
    """

    statistic: Estimate
    z: Estimate
    p_value: Estimate


@dataclass(frozen=True)
class LikelihoodRatioTest:
    """The parametric bootstrap likelihood-ratio test (McLachlan, 1987).

    Attributes:
        null: The name of the null model.
        statistic: Twice the log-likelihood that the other model gains on the real data.
        p_value: (c + 1) / (m + 1), where c of the null model's replicates gain as much or failed.
    """

    null: str
    statistic: float
    p_value: Estimate


def _observed(differences: Differences, figure: str, models: tuple[int, ...]) -> float:
    """The observed delta, once these models' samples are known to be good enough."""
    record, m = differences.record, differences.m
    observed_gof(record, figure)
    if m < 2:
        raise ValueError(f"{figure} needs the spread of the replicates. Raise m above 1.")
    for i in models:
        n = len(differences.samples[i])
        check_rate(record, "test", record.names[i], 1 if n < 2 else (m - n) / m, 0)
    assert differences.observed is not None
    return differences.observed


def _shifted_mean_error(sample: np.ndarray, sds: float) -> float:
    """The error of mean + sds * sd, by the delta method, for a sample of any shape."""
    deviation, sd = sample - sample.mean(), sample.std()
    if sd == 0:
        return 0.0
    return float((deviation * (1 + sds * deviation / (2 * sd))).std() / math.sqrt(len(sample)))


def williams(differences: Differences) -> Williams:
    """See `Result.williams`."""
    observed, record = _observed(differences, "Williams' rule", (0, 1)), differences.record
    boundaries, rejected = {}, []
    for name, sample, side in zip(record.names, differences.samples, (1, -1), strict=True):
        # From the extreme that faces the rival. Data that are impossible under it face away.
        inward = side * finite(sample)[::-side]
        if len(inward) < 2:
            raise ValueError(f"Williams' rule needs data from {name} that its rival can fit.")
        limit = float(inward.mean() + 2 * inward.std(ddof=1))
        if limit >= inward[0]:
            se = _shifted_mean_error(inward, 2)
        else:  # The exact bootstrap distribution of a maximum.
            limit, n, top = float(inward[0]), len(inward), inward[:40]
            weights = -np.diff((1 - np.arange(len(top) + 1) / n) ** n)
            se = math.sqrt(np.cov(top, aweights=weights, ddof=0))
        boundaries[name] = Estimate(side * limit, se)
        rejected.append(not side * observed <= limit + record.tie_tolerance)
    return Williams(decide(record.names, rejected), observed, boundaries)


def cox(differences: Differences) -> dict[str, Cox]:
    """See `Result.cox`."""
    require_nats(differences.record, "Cox's statistic")
    observed, tests = _observed(differences, "Cox's statistic", (0, 1)), {}
    for name, sample, side in zip(
        differences.record.names, differences.samples, (1, -1), strict=True
    ):
        if not (math.isfinite(observed) and np.isfinite(sample).all()):
            undefined = Estimate(math.nan, math.nan, caveat="delta can be infinite")
            tests[name] = Cox(undefined, undefined, undefined)
            continue
        excess, sd = float(observed - sample.mean()), float(sample.std(ddof=1))
        statistic = Estimate(-side * excess, sd / math.sqrt(len(sample)))
        if sd <= differences.record.tie_tolerance:
            undefined = Estimate(math.nan, math.nan, caveat="delta does not vary")
            tests[name] = Cox(statistic, undefined, undefined)
            continue
        z = Estimate(statistic.value / sd, _shifted_mean_error(sample, excess / sd) / sd)
        slope = math.exp(-(z.value**2) / 2) / math.sqrt(2 * math.pi)
        tests[name] = Cox(statistic, z, Estimate(math.erfc(-z.value / 2**0.5) / 2, slope * z.se))
    return tests


def likelihood_ratio_test(differences: Differences, null: str | None) -> LikelihoodRatioTest:
    """See `Result.likelihood_ratio_test`."""
    record, m = differences.record, differences.m
    require_nats(record, "The likelihood-ratio test")
    if null is None:
        if record.n_params is None or len(set(record.n_params)) == 1:
            raise ValueError(
                f"null: neither model is known to be the smaller. Name one of {list(record.names)}."
            )
        null = record.names[int(np.argmin(record.n_params))]
    i = model_index(record.names, null, "null")
    observed = _observed(differences, "The likelihood-ratio test", (i,))
    _, p = tail_bounds(differences, i, observed)
    statistic = 2 * (-observed if i else observed) + 0.0
    return LikelihoodRatioTest(record.names[i], statistic, Estimate(p, tail_error(record, p, m)))
