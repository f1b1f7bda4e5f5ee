"""A million draws against each distribution's own CDF, which other tests tie to references."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pbcm_jax as pbcm

N = 1_000_000
LIMIT = np.sqrt(np.log(2 / 1e-5) / (2 * N))  # A right sampler passes with chance 1 - 1e-5 (DKW).
FULL = "drift_sd", "start_range", "non_decision_range"
KINDS = {
    "Wiener": lambda x, **rest: pbcm.Wiener(*x[:4], drift_sd=x[4], **rest),
    "full": lambda x, **rest: pbcm.Wiener(*x[:4], **dict(zip(FULL, x[4:], strict=True)), **rest),
    "LBA": lambda x, **rest: pbcm.LBA(x[:3], x[3], x[4], 0.2, drift_sd=x[5], **rest),
    "race": lambda x, **rest: pbcm.RacingDiffusion(x[:3], x[3], 0.2, **rest),
    "task": lambda x, **rest: pbcm.Wiener(*x[:4], lapse=x[4], deadline=x[5], no_go=0, **rest),
}
CASES = {
    "Wiener": [
        (1, 1.5, 0.5, 0.3, 0),
        (0, 1, 0.5, 0, 0),
        (0, 8, 0.001, 0, 0),
        (40, 0.05, 0.999, 0.1, 0),
        (-25, 15, 0.9, 0.1, 0),
        (2, 3, 0.3, 0.2, 10),
    ],
    "full": [(2, 1.4, 0.45, 0.3, 1.2, 0.3, 0.2), (-6, 0.5, 0.5, 0.1, 4, 0.98, 0.6)],
    "LBA": [
        (2.5, 1, 0, 0.5, 0.9, 1),
        (3, 2.8, 1, 1, 1, 0.2),
        (-4, -10, -0.4, 0, 0.3, 0.1),
        (-4, -4.5, -5.5, 0.3, 0.4, 1),
    ],
    "race": [(3, 1, 0.5, 1), (0, 0, 0, 0.3), (20, 19, -2, 5), (0.01, -1, -3, 0.2)],
    "task": [(0.5, 2, 0.5, 0.3, 0.1, 1.2)],
}


@functools.cache
def programs(kind):
    def cdf(x, rt):
        distribution = KINDS[kind](x)
        return distribution.cdf(jnp.arange(distribution.n_choices)[:, None], rt)

    return jax.jit(lambda key, x: KINDS[kind](x, mask=jnp.ones(N)).sample(key)), jax.jit(cdf)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "x"), [(kind, x) for kind in CASES for x in CASES[kind]], ids=str)
def test_draws_follow_the_cdf(kind, x):
    (sample, cdf), x = programs(kind), np.array(x, float)
    data = jax.device_get(sample(jax.random.key(0), x))
    times = np.append(np.quantile(data["rt"], np.linspace(0.001, 0.999, 60)), np.inf)
    for choice, wanted in enumerate(cdf(x, times)):
        own = np.sort(data["rt"][data["choice"] == choice])
        np.testing.assert_allclose(own.searchsorted(times, "right") / N, wanted, rtol=0, atol=LIMIT)


def test_the_mean_decision_time_has_no_bias():
    v, a = 1, 1.5
    data = programs("Wiener")[0](jax.random.key(1), np.array([v, a, 0.5, 0, 0.0]))
    assert abs(data["rt"].mean() - a / (2 * v) * np.tanh(a * v / 2)) < 4 * data["rt"].std() / N**0.5


def test_infeasible_arguments_give_no_data_and_do_not_hang():
    for x in (1, -1, 0.5, 0, 0), (np.nan, 1, 0.5, 0, 0), (np.inf, 1, 0.5, 0, 0):
        assert np.isnan(programs("Wiener")[0](jax.random.key(0), np.array(x, float))["rt"]).all()


def test_a_gradient_through_a_sample_is_an_error():
    model, design = pbcm.models.diffusion(), {"mask": np.ones(5, bool)}

    def mean_time(drift):
        params = {"drift": drift, "boundary": 1, "start": 0.5, "non_decision": 0.2}
        return pbcm.simulate(0, model, params, design)["rt"].mean()

    with pytest.raises(TypeError, match="discrete sample"):
        jax.grad(mean_time)(1.0)
