"""Slips in a user's simulator or likelihood are named, and honest extremes pass."""

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pytest
from in_numpy import DATA, DESIGN, QUIET, SPACE, exponential, in_numpy, log_binomial, power
from scipy import stats

import pbcm_jax as pbcm

RATE = {"p": pbcm.Interval(0, 1)}


@pytest.fixture(autouse=True)
def in_this_process():
    with joblib.parallel_config(n_jobs=1):
        yield


def recover(simulate, space=RATE):
    model = pbcm.ExternalModel(simulate, space, fit=lambda design, data: ({"p": 0.5}, 1.0))
    return pbcm.parameter_recovery(0, model, {}, m=8, **QUIET)


def after_drawing_a_seed(rng, params, design):
    rng.integers(2**31)
    return np.random.default_rng(1).normal(params["p"], 1, 3)


@pytest.mark.parametrize(
    ("simulate", "space"),
    [
        (lambda rng, p, d: np.random.default_rng(1).binomial(100, p["p"], 4), RATE),
        (lambda rng, p, d: np.random.RandomState(1).binomial(100, 0.5), {}),
        (after_drawing_a_seed, RATE),
    ],
)
def test_a_simulator_that_seeds_itself(simulate, space):
    with pytest.raises(ValueError, match="same data whatever rng"):
        recover(simulate, space)


@pytest.mark.parametrize(
    "simulate",
    [
        lambda rng, p, d: rng.binomial(10, 0 * p["p"]),
        lambda rng, p, d: stats.bernoulli.rvs(1e-6 * p["p"], random_state=rng),
        lambda rng, p, d: rng.spawn(1)[0].normal(),
        lambda rng, p, d: np.random.default_rng(rng.integers(2**31)).normal(),
    ],
)
def test_certain_data_and_derived_generators_pass(simulate):
    assert not recover(simulate).failed.any()


@pytest.mark.parametrize(("n", "factor"), [(1, -1), (5, -2), (1000, -1)])
def test_a_negative_log_likelihood_is_refused(n, factor):
    def coin(factor):
        return pbcm.ExternalModel(
            lambda rng, p, d: rng.binomial(n, p["p"]),
            RATE,
            log_prob=lambda p, d, y: factor * log_binomial(y, n, p["p"]),
        )

    assert pbcm.fit(coin(1), {}, 1).params["p"] == pytest.approx(1 / n, rel=1e-3)
    with pytest.raises(ValueError, match="negative log-likelihood"):
        pbcm.fit(coin(factor), {}, 1)


def on_a_grid(curve, gof=lambda nll, saturated: nll):
    grid = np.meshgrid(np.linspace(0.02, 0.99, 40), np.geomspace(0.02, 5, 40))
    points = {name: values.reshape(-1, 1) for name, values in zip(SPACE, grid, strict=True)}

    def fit(design, y):
        nll = -log_binomial(y, design["n"], curve(points, design["t"])).sum(axis=1)
        saturated = -log_binomial(y, design["n"], y / design["n"]).sum()
        best = {name: values[nll.argmin(), 0] for name, values in points.items()}
        return best, gof(nll.min(), saturated)

    return in_numpy(curve, fit=fit)


@pytest.mark.parametrize("curves", [(power, exponential), (exponential, power)])
def test_twice_the_negative_log_likelihood_is_refused_at_once(curves):
    models = [on_a_grid(curves[0]), on_a_grid(curves[1], lambda nll, _: 2 * nll)]
    with pytest.raises(ValueError, match=f"{curves[1].__name__}.*deviance"):
        pbcm.fit_group(models, {"first": (DESIGN, DATA)}, **QUIET)


def test_a_deviance_against_a_likelihood_gives_no_rates():
    def run(first):
        models, data = [first, on_a_grid(exponential)], [19, 15, 8, 5, 5, 3]
        return pbcm.informed(0, models, DESIGN | {"n": 20}, data, m=200, **QUIET)

    assert run(on_a_grid(power)).confusion().accuracy.value > 0.75
    result = run(on_a_grid(power, lambda nll, saturated: 2 * (nll - saturated)))
    for figure in result.confusion, result.verdict, result.criterion:
        with pytest.raises(ValueError, match="deviance"):
            figure()
    assert result.audit.unnormalised == [("exponential", "power")]


def observer(noise):
    def fn(p, design):
        return pbcm.Simulated(lambda key: p["p"] * design["x"] + noise(key) > 0.5, design["n"], 2)

    return pbcm.Model(fn, RATE)


CELLS = {"x": [0, 1, 2], "n": 50}


def test_one_draw_of_noise_for_all_cells():
    model = observer(jax.random.normal)
    with pytest.raises(ValueError, match="one draw of noise serves both"):
        pbcm.simulate(0, model, {"p": 0.5}, CELLS)


@pytest.mark.slow
def test_a_run_refuses_noise_that_cells_share_in_part():
    def noise(key):
        return jax.random.normal(key, (4,)) @ jnp.vstack([jnp.eye(3), jnp.ones(3)])

    with pytest.raises(ValueError, match="one draw of noise serves both"):
        pbcm.parameter_recovery(0, observer(noise), CELLS, **QUIET)


@pytest.mark.parametrize(
    "noise",
    [
        lambda key: np.random.default_rng().normal(size=3),
        lambda key: np.random.default_rng(1).normal(size=3),
        lambda key: np.random.default_rng().normal() + jax.random.normal(key, (3,)),
    ],
)
def test_numpys_noise_in_a_trial(noise):
    def draw(key):
        return pbcm.simulate(key, observer(noise), {"p": 0.5}, CELLS)

    for call in draw, jax.jit(draw):
        with pytest.raises(ValueError, match="does not use its key"):
            call(jax.random.key(0))


@pytest.mark.slow
def test_a_simulated_model_is_fitted_by_rmsd_also_where_it_fits_perfectly():
    model = observer(lambda key: jax.random.normal(key, (1,)))
    fit = pbcm.fit(model, {"x": [1], "n": 20}, [[8, 12]], gof="rmsd")
    assert fit.ok
    assert fit.params["p"] == pytest.approx(0.5 + stats.norm.ppf(0.6), abs=0.02)
