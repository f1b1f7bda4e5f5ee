"""Groups drawn from one run's replicates, against whole studies that are simulated afresh."""

import numpy as np
import pytest
from scipy import stats

import pbcm_jax as pbcm

MEANS = np.array([0, 0.8])


def fits_of(rng, follows):
    """The NLLs of two models of one normal observation."""
    return (rng.normal(MEANS[follows])[..., None] - MEANS) ** 2 / 2


def result_of(seed, m=4000):
    gof = fits_of(np.random.default_rng(seed), np.repeat([[0], [1]], m, axis=1))
    return pbcm.Result.from_gof(gof, ["A", "B"], n_params=[0, 0], n_trials=1)


def afresh(size, share, studies=4000):
    """How often the exact posterior, on a grid, has A as the more frequent."""
    rng, r = np.random.default_rng(99), (np.arange(100) + 0.5) / 100
    likelihoods = np.exp(-fits_of(rng, (rng.random((studies, size)) > share).astype(int)))
    weights = np.prod(likelihoods @ [r, 1 - r], axis=1)
    return np.mean(weights @ (r > 0.5) > weights.sum(axis=1) / 2)


@pytest.mark.parametrize(("size", "share"), [(1, 1), (8, 1), (15, 0.8), (40, 0.7)])
def test_recovery_is_that_of_fresh_studies(size, share):
    matrix, expected = (
        result_of(0).group_recovery(size, shares=[1 - share, share]),
        afresh(size, share),
    )
    for name in "AB":
        rate = matrix[name, name]
        assert abs(rate.value - expected) < 3 * np.hypot(
            rate.se, np.sqrt(expected * (1 - expected) / 4000)
        )
    np.testing.assert_allclose(matrix.values.sum(axis=1), 1)


def test_the_errors_cover_the_luck_of_the_replicates():
    rates = [result_of(seed, 200).group_recovery(10, method="sum")["A", "A"] for seed in range(40)]
    exact, misses = stats.norm.cdf(0.4 * np.sqrt(10)), [rate.value for rate in rates]
    assert np.mean([abs(rate.value - exact) < 2 * rate.se for rate in rates]) >= 0.9
    assert np.mean([rate.se for rate in rates]) < 2.5 * np.std(misses)


def test_the_number_of_participants_for_a_target():
    needed = result_of(0).group_size(0.95, method="sum")
    assert abs(int(needed) - (stats.norm.ppf(0.95) / 0.4) ** 2) < 2 * needed.se + 1
    assert needed.confirmation.values.diagonal().min() >= 0.95
    assert needed.curve[int(needed) - 1].values.diagonal().min() < 0.95
    assert "participants" in str(needed)
    assert pbcm.plot.power(needed).get_xlabel() == "participants"
    with pytest.raises(pbcm.TargetNotReached, match="up to 20 participants"):
        result_of(0, 40).group_size(0.99, shares=0.55)


def test_one_extreme_participant_decides_a_sum_and_not_a_frequency():
    gof = np.tile([[[0.0, 5]], [[5, 0]]], (1, 1000, 1))
    gof[0, :100, 0] = np.inf
    result = pbcm.Result.from_gof(np.minimum(gof, 1000), ["A", "B"])
    options = {"participants": 15, "rule": "nominal"}
    assert result.group_recovery(**options)[0, 0] > 0.999
    assert result.group_recovery(**options, method="sum")[0, 0] == pytest.approx(0.9**15, abs=0.015)


def test_shares_by_name_and_several_sizes():
    result = result_of(0)
    curve = result.group_recovery([5, 2], shares={"B": 0.75, "A": 0.25})
    assert list(curve) == [2, 5]
    np.testing.assert_array_equal(curve[5], result.group_recovery(5, shares=0.75))
    assert "75%" in pbcm.plot.confusion(curve[5]).get_title()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"participants": 0}, "whole number"),
        ({"participants": 51}, "half of m"),
        ({"shares": [0.5, 0.5]}, "one is the greatest"),
        ({"shares": [70, 30]}, "sum to 1"),
        ({"shares": {"A": 1}}, "an entry for each"),
        ({"rule": "knn"}, "rule must be"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        result_of(0, 100).group_recovery(**{"participants": 5} | options)


@pytest.mark.parametrize("size", [5, 20])
def test_a_nested_pair_whose_evidence_is_lopsided(size):
    def gains(rng, shifts):
        """What an extra parameter gains, less its price under AIC."""
        return rng.normal(shifts) ** 2 / 2 - 1

    rng, r = np.random.default_rng(0), (np.arange(100) + 0.5) / 100
    gain = gains(rng, np.repeat([[0], [4]], 200_000, axis=1))
    result = pbcm.Result.from_gof(np.stack([0 * gain, -gain], -1), ["simple", "complex"])
    rate = result.group_recovery(size, shares=0.75, rule="nominal")["simple", "simple"]
    ratios = np.exp(gains(rng, 4 * (rng.random((20_000, size)) > 0.75)))
    weights = np.prod(r + (1 - r) * ratios[..., None], axis=1)
    exact = np.mean(weights @ r > weights.sum(axis=1) / 2)
    assert abs(rate.value - exact) < 3 * np.hypot(rate.se, 0.0035)
