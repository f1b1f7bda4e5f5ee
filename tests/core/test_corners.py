"""Data at floor and ceiling, on which FLMP's best fit is a limit of the form 0/0."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy.optimize import minimize
from scipy.special import expit, gammaln

import pbcm_jax as pbcm


def best_in_logits(counts, matrix, bounds):
    """FLMP is a logistic regression, which is convex."""

    def nll(x):
        logits = matrix @ x
        value = np.sum(24 * np.logaddexp(0, logits) - counts * logits)
        return value, (24 * expit(logits) - counts) @ matrix

    options = {"ftol": 0, "gtol": 1e-10}
    best = minimize(nll, np.zeros(len(bounds)), jac=True, bounds=bounds, options=options).fun
    return best - np.sum(gammaln(25) - gammaln(counts + 1) - gammaln(25 - counts))


def check(model, design, datasets, matrix, bounds, solver=None):
    fits = pbcm.fit_many(model, design, datasets, solver=solver, progress=False)
    best = [best_in_logits(counts, matrix, bounds) for counts in datasets]
    assert fits.ok.all()
    np.testing.assert_allclose(fits.gof, best, rtol=0, atol=1e-3)


def test_in_the_box():
    rng, design = np.random.default_rng(0), pbcm.models.factorial_design(5, 5, 24)
    matrix = np.hstack([design[key][:, None] == np.arange(1, 6) for key in ("auditory", "visual")])
    datasets = rng.binomial(24, expit(rng.normal(0, 4, (500, 10)) @ matrix.T))
    check(pbcm.models.flmp(5, 5), design, datasets, matrix, [(None, None)] * 10)


@pytest.mark.slow
def test_ordered():
    rng, design = np.random.default_rng(0), pbcm.models.factorial_design(2, 8, 24, unimodal=False)
    matrix = np.column_stack([design["auditory"] == 2, design["visual"][:, None] > np.arange(8)])
    a = rng.exponential(4, (300, 1))
    b = np.sort(rng.normal(-a / 2, 4, (300, 8)))
    datasets = rng.binomial(24, expit(np.hstack([b, a + b])))
    model = pbcm.models.flmp(2, 8, ordered=True, identified=True)
    bounds = [(0, None), (None, None)] + [(0, None)] * 7
    check(model, design, datasets, matrix, bounds)
    # Given starts call for a probe, which must not take neighbouring floats near 1 for a jump.
    corners = np.array([[0, 0, 0, 0, 0, 1, 16, 24, 0, 0, 12, 15, 24, 24, 24, 24],
                        [0, 0, 0, 0, 8, 12, 12, 13, 19, 22, 23, 24, 24, 24, 24, 24]])  # fmt: skip
    check(model, design, corners, matrix, bounds, pbcm.ProjectedNewton(starts=16))


@pytest.mark.slow
def test_a_last_criterion_that_may_lie_anywhere():
    """The dual-process model gives any top rating of old items by r alone, so c[-1] is adrift."""

    def dual_process(p, design):
        below = jnp.stack([(1 - p["r"]) * norm.cdf(p["c"], p["mu"]), norm.cdf(p["c"])])
        return pbcm.Multinomial(design["n"], jnp.diff(below, prepend=0, append=1))

    space = {"c": pbcm.Ordered(-6, 8, 5), "mu": pbcm.Interval(0, 10), "r": pbcm.Interval(0, 1)}
    model, design = pbcm.Model(dual_process, space), {"n": [70, 70]}
    truth = {"c": [-2.2, -0.4, 0.5, 1.7, 7], "mu": 1.2, "r": 0.35}
    datasets = np.stack([pbcm.simulate(seed, model, truth, design) for seed in range(32)])
    fits = pbcm.fit_many(model, design, datasets, progress=False)
    assert fits.ok.all()
    alone = [pbcm.fit(model, design, counts).gof for counts in datasets]
    np.testing.assert_allclose(fits.gof, alone, atol=1e-3)
