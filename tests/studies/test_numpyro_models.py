"""Models that return NumPyro's distributions."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import pbcm_jax as pbcm

DESIGN = {"x": np.zeros(40)}
TOTALS = np.array([5, 7])


def exponential(p, design):
    return dist.Exponential(p["rate"]).expand(design["x"].shape)


def coin(p, design):
    return dist.Bernoulli(p["p"] + design["x"])


def centred(name, sd):
    def fn(p, design):
        return dist.Normal(p["mean"] + design["x"], sd)

    return pbcm.Model(fn, {"mean": pbcm.Interval(-5, 5)}, name=name)


RATE = pbcm.Model(exponential, {"rate": pbcm.Interval(0, 10)})
COIN = pbcm.Model(coin, {"p": pbcm.Interval(0, 2)})


@pytest.mark.slow
def test_it_simulates_and_fits(precision):
    data = np.asarray(pbcm.simulate(0, RATE, {"rate": 2.0}, DESIGN), float)
    assert stats.kstest(data, stats.expon(scale=0.5).cdf).pvalue > 1e-4
    fit = pbcm.fit(RATE, DESIGN, data)
    assert fit.ok
    assert fit.params["rate"] == pytest.approx(1 / data.mean(), rel=2e-3)
    assert fit.gof == pytest.approx(-stats.expon.logpdf(data, scale=data.mean()).sum(), abs=1e-4)


@pytest.mark.slow
def test_a_whole_run_recovers_models_at_the_exact_rate():
    # Both fit the sample mean, so the choice rests on a chi-squared sum of squares.
    models, n = [centred("narrow", 1.0), centred("wide", 1.25)], 40
    data = np.random.default_rng(0).normal(size=n)
    result = pbcm.informed(0, models, DESIGN, data, uncertainty="parametric", progress=False)
    assert not result.failed.any()
    assert result.observed["narrow"].gof == pytest.approx(
        -stats.norm.logpdf(data, data.mean()).sum()
    )
    edge = 2 * n * np.log(1.25) / (1 - 1.25**-2)
    exact = [stats.chi2.cdf(edge, n - 1), stats.chi2.sf(edge / 1.25**2, n - 1)]
    matrix = result.confusion()
    assert np.all(np.abs(np.diag(matrix) - exact) < 4 * np.diag(matrix.errors))
    assert result.record.n_trials == n


def test_an_argument_outside_its_domain_is_infeasible_and_not_clipped():
    assert np.isnan(
        jax.jit(lambda p: COIN.distribution(p, DESIGN).log_prob(np.ones(40)))({"p": 1.2})
    )
    with pytest.raises(ValueError, match="infeasible"):
        pbcm.simulate(0, COIN, {"p": 1.2}, DESIGN)
    keys = jax.random.split(jax.random.key(0), 500)
    draws = jax.vmap(lambda key: pbcm.sample_prior(key, COIN, DESIGN)["p"])(keys)
    assert stats.kstest(draws, "uniform").pvalue > 1e-4


@pytest.mark.parametrize(
    ("model", "value", "cause"),
    [
        (COIN, 2, "support"),
        (COIN, 0.5, "support"),
        (COIN, np.nan, "missing"),
        (RATE, -1, "support"),
    ],
)
def test_impossible_data_are_named(model, value, cause):
    data = np.ones((2, 40))
    data[1, 7] = value
    with pytest.raises(ValueError, match=rf"datasets\[1\]\[7\] is .*{cause}"):
        pbcm.fit_many(model, DESIGN, data, progress=False)


def test_counts_out_of_n_are_the_built_in_kind():
    def recall(p, design):
        return dist.Binomial(design["n"], p["a"] * design["t"] ** -p["b"])

    model = pbcm.Model(recall, {"a": pbcm.Interval(0, 2), "b": pbcm.Interval(0, 5)})
    design = {"t": [1, 3, 6, 9, 12, 18], "n": 100}
    data = [94, 77, 40, 26, 24, 16]
    exact = stats.binom.logpmf(data, 100, 0.95 * np.array(design["t"]) ** -0.5).sum()
    assert pbcm.fit(model.fix(a=0.95, b=0.5), design, data).gof == pytest.approx(-exact)
    assert type(model.distribution({"a": 1, "b": 1}, {"t": jnp.ones(2), "n": 9})) is pbcm.Binomial


@pytest.mark.parametrize(
    ("make", "trials"),
    [
        (lambda: dist.BetaBinomial(2.0, 3.0, jnp.array([5, 7])), 12),
        (lambda: dist.BetaBinomial(2.0, 3.0, jnp.array([5, 7])).to_event(1), 12),
        (lambda: dist.NegativeBinomialProbs(9.0, jnp.full(3, 0.5)), 3),
        (lambda: dist.Normal().expand([4]).mask(jnp.array([True, False, True, True])), 3),
        (lambda: dist.ZeroInflatedDistribution(dist.Binomial(TOTALS, 0.5), gate=0.1), 12),
        (lambda: dist.DirichletMultinomial(jnp.ones(3), TOTALS), 12),
        (lambda: dist.Binomial(TOTALS, 0.5).mask(np.array([False, True])).to_event(1), 7),
        (lambda: dist.MultivariateNormal(jnp.zeros((5, 2)), jnp.eye(2)), 10),
    ],
)
def test_bic_counts_trials(make, trials):
    model = pbcm.Model(lambda p, design: make(), {})
    assert jax.jit(lambda: model.distribution({}, {}).n_trials())() == trials


def test_a_masked_cell_may_be_missing():
    def partly_seen(p, design):
        return dist.Normal(p["mean"], 1.0).expand([3]).mask(design["seen"])

    model = pbcm.Model(partly_seen, {"mean": pbcm.Interval(-5, 5)})
    fit = pbcm.fit(model, {"seen": [True, False, True]}, [1.0, np.nan, 2.0])
    assert fit.ok
    assert fit.params["mean"] == pytest.approx(1.5, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dimensions", [0, 1])
def test_rmsd_leaves_out_masked_cells(dimensions):
    def partly_seen(p, seen):
        return dist.Normal(p["mean"], 1.0).expand([4]).mask(seen).to_event(dimensions)

    model = pbcm.Model(partly_seen, {"mean": pbcm.Interval(-50, 50)})
    fit = pbcm.fit(model, [True, True, True, False], [1, 2, 3, -99], gof="rmsd")
    assert fit.ok
    assert (fit.params["mean"], fit.gof) == pytest.approx((2, np.sqrt(2 / 3)), abs=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: dist.Binomial(TOTALS, 0.5).to_event(1),
        lambda: dist.Binomial(TOTALS, 0.5).mask(np.array([True, True])),
        lambda: dist.BetaBinomial(2.0, 2.0, TOTALS),
    ],
)
def test_rmsd_of_counts_out_of_n_is_in_proportions(make):
    fit = pbcm.fit(pbcm.Model(lambda p, design: make(), {}), {}, [4, 7], gof="rmsd")
    assert fit.gof == pytest.approx(np.sqrt((0.3**2 + 0.5**2) / 2))


@pytest.mark.parametrize("make", [dist.Uniform, lambda a, b: dist.TruncatedNormal(low=a, high=b)])
def test_bounds_in_the_wrong_order_are_infeasible(make):
    space = dict.fromkeys("ab", pbcm.Interval(0, 3))
    model = pbcm.Model(lambda p, design: make(p["a"], p["b"]).expand([3]), space)
    with pytest.raises(ValueError, match="infeasible"):
        pbcm.simulate(0, model, {"a": 2, "b": 1}, {})


@pytest.mark.slow
def test_nml_of_a_model_that_is_undefined_outside_its_spaces():
    space = dict.fromkeys("ab", pbcm.Interval(0.1, 1))
    model = pbcm.Model(lambda p, n: dist.Binomial(n, p["a"] / (p["a"] + p["b"])), space)
    k = np.arange(11)
    exact = np.log(stats.binom.pmf(k, 10, np.clip(k / 10, 1 / 11, 10 / 11)).sum())
    found = pbcm.complexity(0, model, 10, method="nml", progress=False)
    assert found.value == pytest.approx(exact, abs=1e-6)
