"""`fit`, `simulate` and `replicate` inside a user's own JAX code."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
import pytest
from slopes_for_tests import QUICK, SOLVER, differences

import pbcm_jax as pbcm
from pbcm_jax import Interval, Model


def scaled_by(weights):
    """A new function at every call, which closes over `weights`."""

    def scaled(p, design):
        return pbcm.Binomial(20, p["a"] * jax.nn.sigmoid(weights))

    return Model(scaled, {"a": Interval(0, 1)})


COUNTS = np.array([4.0, 9, 12])


def loss(weights, counts=COUNTS):
    fit = pbcm.fit(scaled_by(weights), {}, counts, solver=QUICK)
    return jnp.where(fit.ok, fit.gof + fit.params["a"] ** 2, 0)


@pytest.mark.slow
def test_an_eager_training_loop_compiles_once_and_keeps_nothing(float32, caplog):
    def step(weights):
        loss(weights)
        return weights - 0.1 * jax.grad(loss)(weights)

    weights = step(step(jnp.zeros(3)))
    first, watched = loss(weights), weakref.ref(weights)
    with jax.log_compiles():
        for _ in range(3):
            weights = step(weights)
    assert "Compiling" not in caplog.text
    assert loss(weights) < first
    gc.collect()
    assert watched() is None


@pytest.mark.slow
def test_failed_fits_can_be_masked(float32):
    batch = np.array([COUNTS, [3, np.nan, 5], [21, 0, 0], COUNTS + 2])
    weights = jnp.array([-0.5, 0.3, 1.0])

    def total(weights, batch):
        return jax.vmap(loss, (None, 0))(weights, batch).sum()

    expected = sum(jax.grad(loss)(weights, batch[i]) for i in (0, 3))
    for mode in jax.grad, jax.jacfwd:
        by_weights, by_data = jax.jit(mode(total, (0, 1)))(weights, batch)
        np.testing.assert_allclose(by_weights, expected, rtol=1e-2)
        assert np.all(by_data[1:3] == 0)
        assert np.all(np.abs(by_data[::3]) > 0)


def test_derivatives_hold_one_search_and_no_record_of_its_steps():
    def lowered(transform, steps):
        def gof(weights):
            solver = pbcm.ProjectedNewton(starts=2, max_steps=steps)
            return pbcm.fit(scaled_by(weights), {}, COUNTS, solver=solver).gof

        return jax.jit(transform(gof)).lower(jnp.zeros(3)).as_text()

    plain, gradient = lowered(lambda f: f, 7919), lowered(jax.grad, 7919)
    assert gradient.count("dense<7919>") == plain.count("dense<7919>") > 0
    assert "7919x" not in gradient
    assert "_differentiable_value" in gradient
    assert "_differentiable_value" not in plain
    assert "lapack" not in gradient  # Two batched calls at once can deadlock.


class Coin:
    """Its samples are floats, yet discrete."""

    def __init__(self, p):
        self.p = p

    def sample(self, key):
        return jax.random.binomial(key, 10, self.p)

    def log_prob(self, data):
        return jax.scipy.stats.binom.logpmf(data, 10, self.p)


DISCRETE = {
    "binomial": lambda p: pbcm.Binomial(10, p),
    "multinomial": lambda p: pbcm.Multinomial(10, jnp.stack([p, 1 - p])),
    "categorical": lambda p: pbcm.Categorical(jnp.stack([p, 1 - p])),
    "poisson": pbcm.Poisson,
    "numpyro": numpyro.Bernoulli,
    "own": Coin,
    "sequential": lambda p: pbcm.Sequential(
        lambda state, x: pbcm.Binomial(1, state), lambda state, *_: state, p, jnp.zeros(3)
    ),
}


@pytest.mark.parametrize("kind", DISCRETE)
def test_a_gradient_through_a_discrete_sample_is_an_error(kind):
    model = Model(lambda p, design: DISCRETE[kind](p["p"]), {"p": Interval(0, 1)})

    def total(p):
        return sum(1.0 * leaf.sum() for leaf in jax.tree.leaves(pbcm.simulate(0, model, p, {})))

    for mode in jax.grad, jax.jacfwd:
        with pytest.raises(TypeError, match="discrete sample.*smoothed_recovery"):
            jax.eval_shape(mode(total), {"p": 0.3})
    jax.eval_shape(jax.grad(lambda p: p["p"] * total(jax.lax.stop_gradient(p))), {"p": 0.3})


def test_a_continuous_sample_from_another_library_is_pathwise():
    model = Model(lambda p, design: numpyro.Laplace(0.0, p["b"]), {"b": Interval(0.1, 5)})
    value, slope = jax.value_and_grad(lambda b: pbcm.simulate(0, model, {"b": b}, {}))(2.0)
    assert slope == pytest.approx(value / 2)


@pytest.mark.slow
def test_replicate_is_pathwise_under_normal_noise():
    def line(p, design):
        return pbcm.Normal(p["a"] * design["x"], 0.3)

    def parabola(p, design):
        return pbcm.Normal(p["a"] * design["x"] ** 2, 0.3)

    models = [Model(fn, {"a": Interval(-5, 5)}) for fn in (line, parabola)]

    def gofs(x):
        def one(key):
            params = [{"a": x[3]}, {"a": 0.5}]
            return pbcm.replicate(key, models, {"x": x[:3]}, params, solver=SOLVER).gof

        return jax.vmap(one)(jax.random.split(jax.random.key(0), 2))

    x = np.array([0.5, 1, 2, 1.2])
    np.testing.assert_allclose(jax.jacrev(gofs)(x), differences(gofs, x), rtol=1e-3, atol=1e-4)


def test_replicate_refuses_a_gradient_through_counts():
    def rate(p, design):
        return pbcm.Poisson(p["a"] * design["t"])

    models = [Model(rate, {"a": Interval(0, top)}, name=str(top)) for top in (2, 3)]
    with pytest.raises(TypeError, match="discrete sample"):
        jax.grad(lambda t: pbcm.replicate(0, models, {"t": t}, [{"a": 1}] * 2).gof.sum())(1.0)


def test_trials_that_are_whole_but_for_rounding():
    assert 0.55 * 100 != 55
    assert pbcm.Binomial(0.55 * 100, 1.0).sample(jax.random.key(0)) == 55
