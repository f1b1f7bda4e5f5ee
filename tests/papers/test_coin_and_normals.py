"""Examples 2 and 3 of Wagenmakers et al. (2004), which have exact answers."""

import numpy as np
import pytest
from recomputed import assert_agrees, assert_criterion, mean
from scipy import stats

import pbcm_jax as pbcm
from pbcm_jax import models

COINS, TOSSES = [models.fair_coin(), models.unfair_coin()], {"n": 100}
# So many, as the counts either side of a criterion differ in accuracy by only 0.001.
M = 200_000


def coin_delta(heads):
    return stats.binom.logpmf(heads, 100, heads / 100) - stats.binom.logpmf(heads, 100, 0.5)


def test_under_the_uniform_prior_a_coin_is_unfair_from_61_heads():
    result = pbcm.uninformed(0, COINS, TOSSES, m=M, keep_params=False, progress=False)
    np.testing.assert_allclose(result.criterion().gap, coin_delta(np.array([60, 61])), atol=1e-5)
    assert_agrees(result.confusion("optimal").accuracy, "0.8784", None)


def test_informed_by_60_heads_a_coin_is_unfair_from_58():
    result = pbcm.informed(0, COINS, TOSSES, 60, m=M, keep_params=False, progress=False)
    np.testing.assert_allclose(result.criterion().gap, coin_delta(np.array([57, 58])), atol=1e-5)
    assert_agrees(result.confusion("optimal").accuracy, "0.7587", None)


@pytest.mark.slow
def test_nested_normals():
    noise = stats.zscore(np.random.default_rng(0).normal(size=100))
    pair, m = [models.unit_normal(), models.normal()], 20_000
    design, data = {"trial": np.arange(100)}, -0.066 + 0.95 * noise
    result = pbcm.informed(0, pair, design, data, m=m, uncertainty="none", progress=False)

    simple, full = result.observed.values()
    assert (full.params["mu"], full.params["sigma"]) == pytest.approx((-0.066, 0.95), abs=1e-5)
    assert simple.gof == pytest.approx(-stats.norm.logpdf(data, -0.066).sum(), abs=1e-6)
    # The paper's sigma is rounded, which moves these by up to 0.05. With n = 1000 they are -1370.
    assert (-simple.gof, -full.gof) == pytest.approx((-136.99, -136.73), abs=0.055)

    assert_agrees(mean(2 * result.delta[0]), "1.02", m)
    assert_agrees(mean(2 * result.delta[1]), "1.62", m)
    assert_criterion(result, 1.1 / 2)
    assert_agrees(result.confusion("optimal").accuracy, "0.569", m)
    assert_agrees(result.confusion([0, 0.50 / 2]).accuracy, "0.561", m)
    assert result.confusion()[pair[0].name, pair[0].name] < 0.01  # Only its share of ties.
