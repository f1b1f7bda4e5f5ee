"""NumPyro's distributions that cannot simulate their own likelihood, and its logits far out."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import optimize
from scipy.special import expit, gammaln, log_expit

import pbcm_jax as pbcm

CENSORED = np.array([True, False])


class Renamed(dist.RightCensoredDistribution):
    pass


class Mended(dist.RightCensoredDistribution):
    def sample(self, key, sample_shape=()):
        return jnp.minimum(super().sample(key, sample_shape), 1)


def survival(kind=dist.RightCensoredDistribution):
    return kind(dist.Exponential(jnp.ones(2)), CENSORED)


@pytest.mark.parametrize(
    "make",
    [
        survival,
        lambda: survival(dist.LeftCensoredDistribution),
        lambda: survival(Renamed),
        lambda: dist.IntervalCensoredDistribution(dist.Normal(jnp.ones(2)), CENSORED, ~CENSORED),
        lambda: survival().mask(CENSORED).expand([3, 2]).to_event(1),
        lambda: dist.TransformedDistribution(survival(), dist.transforms.ExpTransform()),
        lambda: dist.ImproperUniform(dist.constraints.real, (), (2,)),
        lambda: dist.Unit(0.0),
    ],
)
def test_samples_that_do_not_follow_the_likelihood_are_refused(make):
    with pytest.raises(TypeError, match="would not follow its likelihood"):
        pbcm.simulate(0, pbcm.Model(lambda p, design: make(), {}), {}, {})


def test_a_subclass_may_bring_its_own_samples():
    model = pbcm.Model(lambda p, design: survival(Mended), {})
    assert np.all(pbcm.simulate(0, model, {}, {}) <= 1)


def binomial(p, design):
    return dist.BinomialLogits(p["a"] + p["b"] * design["x"], design["n"])


def multinomial(p, design):
    logits = p["a"] + p["b"] * design["x"]
    return dist.MultinomialLogits(jnp.stack([logits, 0 * logits], -1), design["n"])


SPACE = {"a": pbcm.Interval(-10, 10), "b": pbcm.Interval(-20, 20)}
BOTH = pytest.mark.parametrize("fn", [binomial, multinomial])


def counts(fn, y, n):
    return y if fn is binomial else np.stack([y, n - y], -1)


def log_likelihood(logits, y, n):
    ways = gammaln(n + 1) - gammaln(y + 1) - gammaln(n - y + 1)
    return np.sum(ways + y * log_expit(logits) + (n - y) * log_expit(-logits))


@BOTH
def test_far_logits_keep_their_likelihood_and_its_slope(fn, precision):
    model, y = pbcm.Model(fn, SPACE), np.array([9.0])

    @jax.jit
    @jax.value_and_grad
    def score(a):
        design = {"x": jnp.zeros(1), "n": 10}
        return model.distribution({"a": a, "b": 0}, design).log_prob(counts(fn, y, 10))

    assert score(40.0)[0] == pytest.approx(-37.697, abs=1e-3)
    for a in 0.0, 3.0, 20.0, -40.0, 900.0, -900.0:
        expected = log_likelihood(a, y, 10), 9 - 10 * expit(a)
        np.testing.assert_allclose(score(a), expected, rtol=1e-5)


def test_a_category_that_is_ruled_out_stays_impossible():
    model = pbcm.Model(lambda p, d: dist.MultinomialLogits(jnp.array([0, 0, -jnp.inf]), 2), {})
    score = jax.jit(lambda data: model.distribution({}, {}).log_prob(data))
    assert score(np.array([1, 1, 0])) == pytest.approx(np.log(0.5))
    assert score(np.array([1, 0, 1])) == -np.inf


@pytest.mark.slow
@BOTH
def test_a_lapse_far_out_is_fitted(fn):
    n = np.array([10_000, 10_000, 10_000, 10])
    for far in 30, -30, 600:
        x, y = np.array([-1, 0, 1, far]), np.array([1800, 5000, 8200, 9 if far > 0 else 1])
        best = optimize.minimize(
            lambda t, x=x, y=y: -log_likelihood(t[0] + t[1] * x, y, n),
            [0, 1],
            method="Nelder-Mead",
            options={"xatol": 1e-8, "fatol": 1e-10},
        )
        fit = pbcm.fit(pbcm.Model(fn, SPACE), {"x": x, "n": n}, counts(fn, y, n))
        assert fit.ok
        assert fit.gof == pytest.approx(best.fun, abs=1e-6)
