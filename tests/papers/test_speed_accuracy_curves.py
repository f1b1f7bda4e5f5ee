"""Example 4 of Wagenmakers et al. (2004)."""

import jax.numpy as jnp
import numpy as np
import pytest
from recomputed import assert_agrees, assert_criterion

import pbcm_jax as pbcm
from pbcm_jax import models

PAIR = [models.sat_exponential(), models.sat_diffusion()]
GENERATING = [{"A": 3, "R": 200, "I": 320}, {"A": 3.5, "V": 399, "I": 346}]
TIMES, M = np.array([350, 400, 500, 600, 800, 1000, 1500, 2000]), 4000


def as_users_write_them(after):
    """The paper's equations, where `after(t, I, value)` is 0 up to the time I."""

    def exponential(p, design):
        rise = 1 - jnp.exp(-(design["t_ms"] - p["I"]) / p["R"])
        return pbcm.Normal(after(design["t_ms"], p["I"], p["A"] * rise), design["sd"])

    def diffusion(p, design):
        curve = p["A"] / jnp.sqrt(1 + p["V"] / (design["t_ms"] - p["I"]))
        return pbcm.Normal(after(design["t_ms"], p["I"], curve), design["sd"])

    return [pbcm.Model(exponential, PAIR[0].params), pbcm.Model(diffusion, PAIR[1].params)]


SPELLINGS = {
    "built in": PAIR,
    "t > I": as_users_write_them(lambda t, delay, value: jnp.where(t > delay, value, 0)),
    "t <= I": as_users_write_them(lambda t, delay, value: jnp.where(t <= delay, 0, value)),
}


@pytest.mark.slow
def test_the_diffusion_curve_that_best_fits_the_exponential():
    curve = 3 * (1 - np.exp(-(TIMES - 320) / 200))
    fit = pbcm.fit_many(PAIR[1], {"t_ms": TIMES, "sd": 0.1}, [curve], gof="rmsd", progress=False)
    assert fit.ok.all()
    assert fit.params["A"] == pytest.approx(3.508, abs=0.0005)
    assert (*fit.params["V"], *fit.params["I"]) == pytest.approx((398.9, 345.6), abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("pair", SPELLINGS.values(), ids=SPELLINGS)
def test_table_3(pair):
    for sd, exponential, diffusion, criterion in (
        (0.10, "0.968", "0.958", -0.007),
        (0.15, "0.887", "0.866", -0.005),
        (0.25, "0.745", "0.745", -0.005),
    ):
        design = {"t_ms": TIMES, "sd": sd}
        result = pbcm.uninformed(0, pair, design, prior=GENERATING, m=M, gof="rmsd", progress=False)
        assert_agrees(result.confusion()["exponential", "exponential"], exponential, M)
        assert_agrees(result.confusion()["diffusion", "diffusion"], diffusion, M)
        assert_criterion(result, criterion)
