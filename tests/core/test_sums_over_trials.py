"""A likelihood over trials is fitted from first derivatives, however its sum is written."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from scipy import optimize, stats

import pbcm_jax as pbcm
from pbcm_jax import Interval, Model

N = 60
SPACES = {"shape": Interval(0.1, 50), "scale": Interval(0.01, 50)}


def by_trial(k, scale, y):
    return (k - 1) * jnp.log(y) - y / scale - k * jnp.log(scale) - gammaln(k)


def from_statistics(k, scale, y):
    return jnp.sum((k - 1) * jnp.log(y) - y / scale) - N * (k * jnp.log(scale) + gammaln(k))


def in_a_loop(k, scale, y):
    return jax.lax.fori_loop(0, N, lambda i, total: total + by_trial(k, scale, y[i]), 0.0)


def in_two_parts(k, scale, y):
    return by_trial(k, scale, y[:25]).sum() + jnp.ones(N - 25) @ by_trial(k, scale, y[25:])


def gamma(log_prob):
    class Gamma:
        def __init__(self, p, design):
            self.k, self.scale = p["shape"], p["scale"]

        def sample(self, key):
            return self.scale * jax.random.gamma(key, self.k, (N,))

        def log_prob(self, y):
            return log_prob(self.k, self.scale, y)

    return Model(Gamma, SPACES)


@pytest.mark.slow
@pytest.mark.parametrize(
    "log_prob",
    [
        in_a_loop,
        *(
            pytest.param(f, marks=pytest.mark.slow)
            for f in (by_trial, from_statistics, in_two_parts)
        ),
    ],
)
def test_every_way_to_write_a_sum_reaches_the_optimum_without_a_hessian(log_prob):
    model, prior = gamma(log_prob), {"shape": Interval(1, 5), "scale": Interval(0.5, 2)}
    result = pbcm.parameter_recovery(0, model, {}, prior=prior, m=20, progress=False)
    assert result.settings["light"] == ["Gamma"]
    assert result.audit.retried == {"Gamma": 0}

    # Log-normal data make the model wrong, and with it the scatter of the trials' gradients.
    datasets = np.random.default_rng(0).lognormal(0, 1.2, (20, N))
    fits = pbcm.fit_many(model, {}, datasets, progress=False)
    best = [-stats.gamma.logpdf(y, *stats.gamma.fit(y, floc=0)).sum() for y in datasets]
    assert fits.ok.all()
    np.testing.assert_allclose(fits.gof, best, atol=1e-6)


@pytest.mark.slow
def test_pooled_counts_in_a_users_own_likelihood(precision):
    """Each term stands for thousands of trials, so the scatter is thousands of times too large."""
    k = np.arange(12.0)

    class Pooled:
        def __init__(self, p, design):
            self.logs = jax.nn.log_softmax(p["a"] * k + p["b"] * k**2)

        def sample(self, key):
            return jnp.zeros(12)

        def log_prob(self, counts):
            return counts * self.logs

    def nll(x, counts):
        logits = x[0] * k + x[1] * k**2
        return -counts @ (logits - np.logaddexp.reduce(logits))

    model = Model(Pooled, {"a": Interval(-2, 2), "b": Interval(-1, 1)})
    datasets = np.random.default_rng(0).multinomial(3000, stats.binom.pmf(k, 11, 0.4), 40)
    fits = pbcm.fit_many(model, {}, datasets, progress=False)
    for i in np.flatnonzero(fits.ok):
        best = optimize.minimize(nll, [1, -0.1], (datasets[i],), "Nelder-Mead", tol=1e-9).fun
        found = nll([float(fits.params[name][i]) for name in "ab"], datasets[i])
        assert found <= best + (1e-5 if precision == "float64" else 1e-2)
    assert fits.ok.all() or precision == "float32"


@pytest.mark.slow
def test_a_learner_that_indexes_its_state_is_scored_as_written():
    def learner(p, design):
        def respond(state, x):
            values, context = state
            return pbcm.Categorical(jax.nn.softmax(p["beta"] * values[context]))

        def update(state, x, choice, reward):
            values, context = state
            fading = values.at[:, choice - 1].set(0.9 * values[:, choice - 1])  # -1 is the last.
            error = reward - values[context, choice]
            row = fading[context].at[choice].add(p["rate"] * error)
            return fading.at[context].set(row), choice % 2

        def feedback(key, x, choice):
            return x[choice] + jax.random.normal(key)

        return pbcm.Sequential(respond, update, (jnp.zeros((2, 3)), 0), design, feedback=feedback)

    def nll(rate, beta):
        values, context, total = np.zeros((2, 3)), 0, 0
        for choice, reward in zip(data["response"], data["feedback"], strict=True):
            total += np.logaddexp.reduce(beta * values[context]) - beta * values[context, choice]
            values[context, choice] += rate * (reward - values[context, choice])
            values[:, choice - 1] *= 0.9
            context = choice % 2
        return total

    model, design = (
        Model(learner, {"rate": Interval(0, 1), "beta": Interval(0, 10)}),
        np.tile([0, 1, 0.5], (80, 1)),
    )
    data = jax.device_get(pbcm.simulate(0, model, {"rate": 0.3, "beta": 2}, design))
    fit = pbcm.fit(model, design, data)
    best = optimize.minimize(lambda x: nll(*x), [0.3, 2], bounds=[(0, 1), (0, 10)])
    assert fit.ok
    assert fit.gof == pytest.approx(nll(**jax.device_get(fit.params)), abs=1e-9)
    assert fit.gof <= best.fun + 1e-6


def own(log_prob, space, **settings):
    class Own:
        def __init__(self, p, design):
            self.log_prob = lambda y: log_prob(p["x"], y)

        def sample(self, key):
            return jnp.zeros(N)

    return Model(Own, {"x": space}, **settings)


def test_a_step_off_a_cliff_is_not_taken_for_the_curvature_below_it():
    model = own(lambda rate, y: jnp.log(rate) - rate * y, Interval(0, 10))
    times = np.random.default_rng(0).exponential(size=N)
    for start in 1e-30, 1e-10, 1e-6, 1e-3:
        fit = pbcm.fit(model, {}, times, start={"x": start}, solver=pbcm.ProjectedNewton(starts=1))
        assert fit.ok
        assert fit.params["x"] == pytest.approx(1 / times.mean(), rel=1e-4)


def test_data_that_are_certain_at_a_bound():
    def log_prob(p, y):
        def trial(state, y):  # The flag comes back as a constant.
            return (state[0] + y * jnp.log(p) + (1 - y) * jnp.log1p(-p), False), None

        return jax.lax.scan(trial, (0.0, True), y)[0][0]

    datasets = np.arange(N) < np.array([0, 1, 30, N])[:, None]
    fits = pbcm.fit_many(own(log_prob, Interval(0, 1)), {}, datasets, progress=False)
    assert fits.ok.all()
    np.testing.assert_allclose(fits.params["x"], datasets.mean(axis=1), atol=1e-5)


def test_a_masked_trials_edge_holds_no_descent():
    mask = np.arange(20) > 0

    class Shifted:
        def __init__(self, shift, scale):
            self.shift, self.scale = shift, scale

        def sample(self, key):
            return self.shift + self.scale * jax.random.exponential(key, mask.shape)

        def log_prob(self, y):
            inside = -(y - self.shift) / self.scale - jnp.log(self.scale)
            return jnp.where(mask, jnp.where(y >= self.shift, inside, -jnp.inf), 0)

    space, y = (
        dict.fromkeys(["shift", "scale"], pbcm.Interval(0, 10)),
        np.r_[1, 2 + np.arange(19) / 9],
    )
    model = pbcm.Model(lambda p, _: Shifted(**p), space, start={"shift": 0.5, "scale": 1})
    fit = pbcm.fit(model, {}, y, solver=pbcm.ProjectedNewton(starts=1))
    assert fit.ok
    np.testing.assert_allclose([fit.params["shift"], fit.params["scale"]], [2, 1], atol=1e-4)
