"""The optimal criterion, against brute force and closed forms."""

from fractions import Fraction

import numpy as np
import pytest
from records_for_tests import from_deltas, normal_result
from scipy import stats

from pbcm_jax.analysis.decisions import criterion as criterion_module


def brute_force(first, second, merit):
    values = np.unique(np.r_[first, second])
    gaps = list(zip(values[:-1], values[1:], strict=True))
    merits = [merit(int((first <= low).sum()), int((second > low).sum())) for low, _ in gaps]
    best = [gap for gap, score in zip(gaps, merits, strict=True) if score == max(merits)]
    return best[(len(best) - 1) // 2]


@pytest.mark.parametrize("kappa", ["1", "0.1", "2.5"])
@pytest.mark.parametrize("decimals", [0, 1, 6])
def test_it_is_the_midpoint_of_the_median_maximising_gap(kappa, decimals):
    for seed in range(5):
        first, second = np.random.default_rng(seed).normal([0, 1], 2, (70, 2)).round(decimals).T
        gap = brute_force(first, second, lambda a, b: a + Fraction(kappa) * b)
        found = from_deltas(first, second).criterion(float(kappa))
        assert found.gap == gap
        assert found.value == pytest.approx(sum(gap) / 2)


def test_equal_error_form():
    first, second = np.random.default_rng(0).normal([0, 2], [1, 3], (200, 2)).T
    found = from_deltas(first, second).criterion(equal_error=True)
    assert found.gap == brute_force(first, second, lambda a, b: -abs(a - b))


@pytest.mark.parametrize("options", [{}, {"kappa": 3}, {"equal_error": True}])
def test_scanning_in_blocks_changes_no_value(monkeypatch, options):
    whole = normal_result(0, 30_000).criterion(**options)
    monkeypatch.setattr(criterion_module, "_BLOCK", 2000)
    in_blocks = normal_result(0, 30_000).criterion(**options)
    assert in_blocks.gap == whole.gap
    assert in_blocks.se == pytest.approx(whole.se, rel=0.25)


def test_its_error_is_that_of_a_plain_bootstrap():
    result, rng = normal_result(1, 400), np.random.default_rng(2)
    criteria = []
    for _ in range(500):
        first, second = (np.sort(rng.choice(row, 400)) for row in result.delta)
        values = np.unique(np.r_[first, second])
        score = (first.searchsorted(values, "right") - second.searchsorted(values, "right"))[:-1]
        best = np.flatnonzero(score == score.max())
        criteria.append(values[best[(len(best) - 1) // 2] :][:2].mean())
    assert result.criterion().se == pytest.approx(np.std(criteria), rel=0.2)


def test_kappa_sets_the_density_ratio():
    # For N(-1, 1) and N(1, 1) the ratio of densities is exp(-2 c).
    found = normal_result(0, 100_000).criterion(kappa=3)
    assert abs(found.value + np.log(3) / 2) < 3.5 * found.se < 0.15


def test_the_coin_is_cut_between_60_and_61_heads():
    quantiles = (np.arange(10_100) + 0.5) / 10_100
    fair, free = stats.binom.ppf(quantiles, 100, 0.5), stats.randint.ppf(quantiles, 0, 101)

    def delta(heads):
        return stats.binom.logpmf(heads, 100, heads / 100) - stats.binom.logpmf(heads, 100, 0.5)

    result = from_deltas(delta(fair), delta(free))
    assert result.criterion().gap == pytest.approx((delta(60), delta(61)))
    assert result.confusion("optimal").accuracy.value == pytest.approx(0.8784, abs=3e-4)


def test_rounding_noise_opens_no_gap():
    first, second = np.r_[[1.0] * 50, [0.0] * 50], np.r_[[1.0 + 1e-7] * 50, [3.0] * 50]
    gap = from_deltas(first, second, tie_tolerance=1e-6).criterion().gap
    assert gap[1] - gap[0] > 0.9


def test_a_dense_sample_is_not_chained_into_one_tie():
    deltas = np.random.default_rng(0).normal([1, 3], 1, (50_000, 2)).T
    found = from_deltas(*deltas, tie_tolerance=0.01).criterion()
    assert abs(found.value - 2) < 3.5 * found.se < 0.2


def test_the_error_spans_the_gap_between_separate_samples():
    found = normal_result(0, 500, means=(-20, 20)).criterion()
    assert found.interval()[0] < found.gap[0] < 0 < found.gap[1] < found.interval()[1]


@pytest.mark.parametrize("kappa", [0, -1, np.nan, np.inf, "1"])
def test_bad_kappa(kappa):
    with pytest.raises(ValueError, match="kappa must be a positive"):
        normal_result(0, 10).criterion(kappa)
