"""Code is compiled once for what a model computes, and not kept for ever."""

import gc
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from small_models import LAGS, RECALL, assert_identical, compilations

import pbcm_jax as pbcm
from pbcm_jax.core import compiling


def cell():
    """Every function is new each time, as when a notebook's cell is run again."""

    def power(p, design):
        return pbcm.Binomial(design["n"], p["a"] * design["t"] ** -p["b"])

    def prior(key):
        return dict(zip("ab", jax.random.uniform(key, (2,)), strict=True))

    model = pbcm.Model(power, {"a": pbcm.Interval(0, 1), "b": pbcm.Interval(0, 5)})
    return pbcm.parameter_recovery(0, model, LAGS, prior=prior, m=50, progress=False)


def cell_of_own_parts():
    class Waits:
        def __init__(self, mean):
            self.mean = mean

        def sample(self, key):
            return self.mean * jax.random.exponential(key, (20,))

        def log_prob(self, times):
            return -times / self.mean - jnp.log(self.mean)

    def resample(key, design, data):
        return jax.random.choice(key, data, data.shape)

    model = pbcm.Model(lambda p, _: Waits(p["mean"]), {"mean": pbcm.Interval(0.1, 10)})
    models, times = [model, model.fix(mean=1)], np.linspace(0.1, 3, 20)
    pbcm.log_evidence(0, model, {}, times, progress=False)
    pbcm.fit(model, {}, times, gof=lambda waits, times: (waits.mean - times.mean()) ** 2)
    return pbcm.informed(0, models, {}, times, uncertainty=resample, m=50, progress=False)


@pytest.mark.parametrize("run", [cell, pytest.param(cell_of_own_parts, marks=pytest.mark.slow)])
def test_functions_that_are_defined_again_compile_nothing(run):
    first = run()
    with compilations() as seen:
        assert_identical(run(), first)
    assert seen == []


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["MOST_PROGRAMS", "MOST_MAPPINGS"])
def test_the_programs_of_old_models_are_freed(monkeypatch, limit):
    if limit == "MOST_MAPPINGS" and sys.platform != "linux":
        pytest.skip("only Linux limits memory mappings")

    def programs_after(exponents):
        for exponent in exponents:
            model = pbcm.Model(lambda p, d, b=exponent: pbcm.Binomial(100, d["t"] ** -b), {})
            gof = pbcm.fit(model, LAGS, [100, *RECALL[1:]]).gof
            assert gof == pytest.approx(
                -model.fn({}, {"t": np.array(LAGS["t"])}).log_prob([100, *RECALL[1:]])
            )
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    monkeypatch.setattr(compiling, "_programs", type(compiling._programs)())
    monkeypatch.setattr(compiling, limit, 2)
    before = programs_after([0.1, 0.2, 0.3])
    assert programs_after([0.4, 0.5, 0.6, 0.7]) <= before
