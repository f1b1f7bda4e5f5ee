"""Over many seeds, about 95% of the reported intervals cover the true value."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from records_for_tests import from_deltas, full_record
from scipy import optimize, stats

from pbcm_jax.analysis import Estimate, Result


def coverage(figures, seeds):
    """`figures(rng)` maps names to (estimate, truth)."""
    hits = defaultdict(list)
    for seed in range(seeds):
        for name, (estimate, truth) in figures(np.random.default_rng(seed)).items():
            lower, upper = estimate.interval()
            hits[name].append(lower <= truth <= upper)
    return {name: np.mean(covered) for name, covered in hits.items()}


def assert_calibrated(shares, seeds):
    allowed = 3.5 * np.sqrt(0.95 * 0.05 / seeds)
    assert shares == pytest.approx(dict.fromkeys(shares, 0.95), abs=allowed)


def draw(rng, first, second, m):
    return first.rvs(m, random_state=rng), second.rvs(m, random_state=rng)


PAIRS = {
    "normal": (stats.norm(-1, 1), stats.norm(1, 1.5), 0.3),
    "skewed": (stats.gamma(2, -3), stats.gamma(3, -2.5, 1.5), -0.5),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_rates_and_verdict_figures(pair):
    first, second, observed = PAIRS[pair]
    a, b = first.cdf(0), second.sf(0)
    ratio, z = first.pdf(observed) / second.pdf(observed), (first.mean() - observed) / first.std()
    p = first.sf(observed)

    def figures(rng):
        result = from_deltas(*draw(rng, first, second, 1000), observed)
        matrix, verdict = result.confusion(), result.verdict()
        return {
            "rate": (matrix["A", "A"], a),
            "accuracy": (matrix.accuracy, (a + b) / 2),
            "asymmetry": (matrix.asymmetry(), a - b),
            "inverse": (matrix.inverse()["A", "A"], a / (a + 1 - b)),
            "p": (Estimate(verdict.p_values["A"], verdict.p_errors["A"]), p),
            "evidence": (verdict.evidence_ratio, ratio),
            "cox": (result.cox()["A"].z, z),
        }

    assert_calibrated(coverage(figures, 500), 500)


@pytest.mark.parametrize(
    ("first", "second", "observed", "m"),
    [
        (stats.expon(), stats.norm(0, 0.35), 0.02, 1000),
        (stats.norm(1, 2), stats.chi2(1), 0.3, 20_000),
        (stats.norm(), stats.uniform(-1, 2), 0.9, 1000),
        (stats.chi2(1), stats.chi2(3), 0.2, 1000),
        (stats.expon(), stats.norm(), -0.05, 1000),
    ],
)
def test_the_evidence_ratio_at_an_edge(first, second, observed, m):
    truth = first.pdf(observed) / second.pdf(observed)

    def figures(rng):
        ratio = from_deltas(*draw(rng, first, second, m), observed).verdict().evidence_ratio
        assert ratio.bound == (None if truth else "upper")
        return {"evidence": (ratio, truth)}

    assert_calibrated(coverage(figures, 150), 150)


def test_the_criterion_and_its_rates():
    first, second, _ = PAIRS["normal"]
    best = optimize.brentq(lambda x: first.pdf(x) - second.pdf(x), -1, 1)
    equal = optimize.brentq(lambda x: first.sf(x) - second.cdf(x), -1, 1)
    a, b = first.cdf(best), second.sf(best)

    def figures(rng):
        result = from_deltas(*draw(rng, first, second, 300))
        matrix = result.confusion("optimal")
        return {
            "criterion": (result.criterion(), best),
            "equal error": (result.criterion(equal_error=True), equal),
            "accuracy": (matrix.accuracy, (a + b) / 2),
            "asymmetry": (matrix.asymmetry(), a - b),
        }

    assert_calibrated(coverage(figures, 120), 120)


def test_parameter_recovery_figures():
    record, m = full_record(400, "A"), 400

    def figures(rng):
        true = rng.uniform(-1, 1, m) * np.sqrt(3)  # Neither is normal, and both have variance 1.
        fitted = true + 0.1 + rng.laplace(0, np.sqrt(0.5), m)
        found = Result(
            replace(
                record,
                generating={"A": {"x": true}},
                fitted={"A": {"A": {"x": fitted}}},
                settings={},
            )
        ).parameter_recovery()
        return {
            "bias": (found.bias["x"], 0.1),
            "rmse": (found.rmse["x"], np.sqrt(1.01)),
            "correlation": (found.correlation["x"], np.sqrt(0.5)),
        }

    assert_calibrated(coverage(figures, 500), 500)


@pytest.mark.slow
def test_landscape_densities():
    shape = stats.multivariate_normal([20, 22], [[4, 3.6], [3.6, 4]])
    point = np.array([21, 23.5])

    def figures(rng):
        gof = shape.rvs((2, 1000), random_state=rng)
        found = Result.from_gof(gof, ["A", "B"]).landscape().representativeness(point)
        density = Estimate(found.density["A"][0], found.density_errors["A"][0])
        return {"density": (density, shape.pdf(point))}

    assert_calibrated(coverage(figures, 80), 80)
