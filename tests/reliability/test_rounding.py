"""No gain that comes from rounding is taken, also where a 0/0 hides it from derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import stats
from users_own import Density

import pbcm_jax as pbcm

I = pbcm.Interval  # noqa: E741
SKEWED = np.array([1.2, 3.4, 0.7, 2.2, 5.9, 1.6, 9.3, 2.8, 1.1, 4.1])


def plainly(y, k):
    return (y**k - 1) / k


def in_a_branch(y, k):
    return lax.cond(k == 0, lambda: jnp.log(y), lambda: plainly(y, k))


def in_a_loop(y, k):
    return lax.map(lambda one: jax.checkpoint(plainly)(one, k), y)


@pytest.mark.slow
@pytest.mark.parametrize("transform", [plainly, in_a_branch, in_a_loop])
def test_box_cox(transform):
    def box_cox(p, like):
        def log_prob(y):
            normal = jax.scipy.stats.norm.logpdf(transform(y, p["k"]), p["mean"], p["sd"])
            return normal + (p["k"] - 1) * jnp.log(y)

        return Density(log_prob, lambda key: like)

    model = pbcm.Model(box_cox, {"mean": I(-10, 10), "sd": I(0.01, 10), "k": I(-2, 2)})
    fit = pbcm.fit(model, np.ones(10), SKEWED)
    assert fit.ok
    assert fit.gof == pytest.approx(20.34423, abs=1e-5)
    assert fit.params["k"] == pytest.approx(stats.boxcox(SKEWED)[1], abs=1e-4)


@pytest.mark.slow
def test_extreme_values():
    def extremes(p, like):
        def log_prob(y):
            t = 1 + p["xi"] * (y - p["mu"]) / p["sigma"]
            inside = -jnp.log(p["sigma"]) - (1 + 1 / p["xi"]) * jnp.log(t) - t ** (-1 / p["xi"])
            return jnp.where(t > 0, inside, -jnp.inf)

        return Density(log_prob, lambda key: like)

    model = pbcm.Model(extremes, {"mu": I(500, 1500), "sigma": I(10, 500), "xi": I(-0.5, 0.5)})
    truth = stats.genextreme(-0.192, 764.4, 108.1)
    floods = truth.rvs((40, 10), random_state=0)
    floods[0] = 712, 845, 930, 655, 1210, 790, 1015, 760, 880, 690
    fits = pbcm.fit_many(model, np.ones(10), floods, progress=False)
    mu, sigma, xi = (fits.params[name][:, None] for name in model.params)
    assert fits.ok.all()
    assert fits.gof[0] == pytest.approx(63.73007, abs=1e-5)
    np.testing.assert_allclose(fits.gof, -stats.genextreme.logpdf(floods, -xi, mu, sigma).sum(1))
    assert np.all(fits.gof <= -truth.logpdf(floods).sum(axis=1))
