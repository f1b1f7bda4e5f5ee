"""Where evidence is weak, the posterior favours the model with the greatest sum of it."""

import numpy as np
import pytest
from scipy import stats

import pbcm_jax as pbcm

M = 20_000


def result_of(mean, sd, hopeless=0):
    """The true model's lead over its rival is normal. Any further models lose by far."""
    lead = mean + sd * stats.norm.ppf((np.arange(M) + 0.5) / M)
    k = 2 + hopeless
    gof = np.full((k, M, k), 30.0)
    gof[np.arange(k), :, np.arange(k)] = 10
    gof[0, :, 1] = gof[1, :, 0] = 10 + lead
    return pbcm.Result.from_gof(gof, [*"ABCD"[:k]])


@pytest.mark.parametrize(
    ("mean", "sd", "size", "hopeless"),
    [(0.05, 0.1, 1, 0), (0.015, 0.03, 20, 0), (1e-4, 1e-3, 30, 0), (0.002, 0.01, 10, 2)],
)
def test_recovery_is_that_of_the_summed_evidence(mean, sd, size, hopeless):
    matrix = result_of(mean, sd, hopeless).group_recovery(size, rule="nominal")
    exact = stats.norm.cdf(mean / sd * np.sqrt(size))
    # The replicates are exact quantiles, so only the 10,000 groups are random.
    error = np.sqrt(exact * (1 - exact) / 10_000)
    np.testing.assert_allclose(matrix.values.diagonal()[:2], exact, atol=4 * error)


def test_three_close_models():
    gof = np.random.default_rng(0).normal(0, 0.01, (3, M, 3)) - 0.004 * np.eye(3)[:, None]
    result = pbcm.Result.from_gof(gof, [*"ABC"])
    by_frequency, by_sum = (
        result.group_recovery(8, rule="nominal", method=method).values
        for method in ("random effects", "sum")
    )
    np.testing.assert_allclose(by_frequency, by_sum, atol=0.005)


def test_the_size_of_a_group():
    needed = result_of(0.015, 0.03).group_size(0.95, rule="nominal")
    assert abs(int(needed) - (2 * stats.norm.ppf(0.95)) ** 2) < 1.5
