"""The global optimum by default, on problems with best-known fits."""

import jax
import nist
import numpy as np
import pytest
from hard_problems import PROBLEMS, read

import pbcm_jax as pbcm

QUICK = {"sat_diffusion", "ceiling", "lim_ordered"}
NAMES = [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in PROBLEMS]


def misses_and_failures(shared, name, slack=1, fitter=pbcm.fit_many):
    model, design, gof = PROBLEMS[name]
    datasets, best = read(shared, name)
    fits = fitter(model, design, datasets, gof=gof)
    tolerance = slack * (1e-4 if gof == "rmsd" else 1e-3)
    assert not np.any(fits.gof < best - tolerance), "no feasible fit is this good"
    return np.sum(fits.ok & (fits.gof > best + tolerance)), np.sum(~fits.ok)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_float64(shared, name):
    # One miss in each file of 200 is the overall limit of 0.5%.
    assert sum(misses_and_failures(shared, name)) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", PROBLEMS)
def test_float32(shared, name, float32):
    misses, failures = misses_and_failures(shared, name, slack=10)
    assert misses <= 1
    assert failures <= 4


@pytest.mark.slow
@pytest.mark.parametrize("name", PROBLEMS)
def test_a_single_fit_is_as_reliable(shared, name):
    def one_by_one(model, design, datasets, gof):
        return jax.lax.map(lambda data: pbcm.fit(model, design, data, gof=gof), datasets)

    assert sum(misses_and_failures(shared, name, fitter=one_by_one)) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", nist.CURVES)
def test_nist_problems_reach_the_certified_sum_of_squares(shared, name):
    model, x, y, starts, rss = nist.read(shared, name)
    for start in starts:
        fit = pbcm.fit(model, x, y, gof="rmsd", start={"b": start})
        assert fit.ok
        assert len(y) * float(fit.gof) ** 2 == pytest.approx(rss, rel=1e-6)
