import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats
from test_complexity import assert_calibrated, assert_near

import pbcm_jax as pbcm
from pbcm_jax import Interval, Model
from pbcm_jax.analysis.penalties import Penalty
from pbcm_jax.models import fair_coin, unfair_coin

log_evidence = functools.partial(pbcm.log_evidence, progress=False)
compare = functools.partial(pbcm.compare, progress=False)
DESIGN = {"n": 100}


@pytest.mark.parametrize(("heads", "factor"), [(59, 1.602776), (60, 1.095231), (61, 0.718184)])
def test_the_coins_bayes_factors(heads, factor):
    fair = log_evidence(0, fair_coin(), DESIGN, heads)
    assert (fair.value, fair.se) == (pytest.approx(stats.binom.logpmf(heads, 100, 0.5)), 0)
    unfair = log_evidence(heads, unfair_coin(), DESIGN, heads)
    assert_near(unfair, fair.value - math.log(factor), most_se=0.005)


@pytest.mark.slow
def test_errors_are_calibrated_where_half_the_prior_is_infeasible():
    wide = unfair_coin(theta=Interval(0, 2))
    assert_calibrated([log_evidence(s, wide, DESIGN, 100) for s in range(25)], -math.log(101))


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        ("jeffreys", stats.betabinom.pmf(60, 100, 0.5, 0.5)),
        (
            lambda key: {"theta": jnp.sqrt(jax.random.uniform(key))},
            stats.betabinom.pmf(60, 100, 2, 1),
        ),
        ({"theta": Interval(0.5, 1)}, stats.beta.sf(0.5, 61, 41) * 2 / 101),
    ],
    ids=["jeffreys", "function", "space"],
)
def test_other_priors(prior, expected):
    assert_near(log_evidence(0, unfair_coin(), DESIGN, 60, prior=prior), math.log(expected))


def test_stacked_draws_are_each_used_once_and_too_few_are_flagged():
    theta = np.linspace(0.05, 0.95, 10)
    found = log_evidence(0, unfair_coin(), DESIGN, 60, prior={"theta": theta})
    assert found.value == pytest.approx(math.log(stats.binom.pmf(60, 100, theta).mean()))
    assert "draws carry weight" in found.caveat


@pytest.mark.slow
def test_a_narrow_peak_on_a_plateau_is_found():
    def rate(x):
        return 0.3 + 0.4 * jnp.exp(-((x / 1e-5) ** 2))

    space = {"x": Interval(0, 1)}
    needle = Model(lambda p, d: pbcm.Binomial(100, rate(p["x"] - 0.37)), space, start={"x": 0.37})
    x = np.linspace(-1e-4, 1e-4, 2001)
    expected = integrate.trapezoid(stats.binom.pmf(70, 100, np.asarray(rate(x))), x)
    assert_near(log_evidence(0, needle, {}, 70), math.log(expected))


@pytest.mark.parametrize(
    ("data", "prior", "message"),
    [(101, "uniform", "more than that cell's n"), (60, {"theta": Interval(0, 2)}, "outside")],
)
def test_bad_arguments(data, prior, message):
    with pytest.raises(ValueError, match=message):
        log_evidence(0, unfair_coin(), DESIGN, data, prior=prior)


def test_the_table_of_two_coins():
    table = compare(0, [fair_coin(), unfair_coin()], DESIGN, 61)
    nll = -stats.binom.logpmf(61, 100, [0.5, 0.61])
    frame = table.to_frame()
    np.testing.assert_allclose(frame["aic"], 2 * nll + [0, 2])
    np.testing.assert_allclose(frame["bic"], 2 * nll + [0, math.log(100)])
    assert_near(table.criteria["fia"]["unfair"], nll[1] + 2.528376)
    unfair = dict.fromkeys(["nll", "aic", "bic", "log_evidence"], "unfair")
    assert table.best == unfair | {"fia": "fair"}
    assert "unreliable" not in str(table)


def test_no_ranking_by_an_unreliable_fia():
    models = [fair_coin(), unfair_coin(theta=Interval(0.45, 0.55))]
    table = compare(0, models, {"n": 20}, 11)
    assert table.best["fia"] is None
    assert "FIA is unreliable" in str(table)
    assert "nml=True" in str(table)
    assert compare(0, models, {"n": 20}, 11, nml=True).best["nml"] == "fair"


def test_a_refused_figure_costs_only_itself_and_names_stay_text():
    coin = unfair_coin()
    copy = Model(coin.fn, {"theta": Interval(0, np.inf)}, name="<b>", start={"theta": 0.5})
    table = compare(0, [coin, copy], DESIGN, 61)
    assert set(table.best.values()) == {None}
    assert_near(table.penalties["fia"]["<b>"], 2.528376)
    assert list(table.log_evidence) == ["unfair"]
    assert np.isnan(table.to_frame().loc["<b>", "log_evidence"])
    assert "infinite range" in table.refusals[0]
    assert "<b>" not in table._repr_html_()


def test_confusion_warns_of_reversed_fia_penalties_but_not_of_nml():
    result = pbcm.Result.from_gof(np.random.default_rng(0).normal(size=(2, 50, 2)), ["a", "b"])

    def penalties(method):
        return [Penalty(value, 0.01, method=method, n_params=k) for value, k in [(5, 1), (4, 2)]]

    with pytest.warns(UserWarning, match="a has fewer parameters than b.*7.39 times"):
        result.confusion(penalties("fia"))
    result.confusion(penalties("nml"))
