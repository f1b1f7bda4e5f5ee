"""What real runs say of their models, priors and parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit
from small_models import LAGS, RATE, RECALL, RETENTION, SPACE, recall_run

import pbcm_jax as pbcm

COINS = [pbcm.models.fair_coin(), pbcm.models.unfair_coin()]


def words(printable):
    return " ".join(str(printable).split())


@pytest.mark.parametrize(("heads", "n"), [(500, 1000), (5001, 10_000)])
def test_a_model_is_not_rejected_for_agreeing_with_the_one_it_contains(heads, n):
    verdict = pbcm.informed(0, COINS, {"n": n}, heads, progress=False).verdict()
    assert verdict.p_values["unfair"] < 0.05
    assert verdict.decision == "indistinguishable"
    assert "speaks against" not in words(verdict)
    assert "Despite its p, unfair is not rejected" in words(verdict)


def test_five_replicates_do_not_reject_a_fair_coin():
    for key in range(10):
        assert not pbcm.informed(key, COINS, {"n": 100}, 55, m=5, progress=False).verdict().rejected


@pytest.mark.slow
def test_nested_models_get_a_rule_that_can_choose_the_smaller_and_each_prior_is_named():
    power = RETENTION[0]
    models = [power, power.fix(a=0.9), power.fix(a=0.9, b=0.5)]
    priors = [lambda key, b=b: {"a": 0.9, "b": b} for b in (0.3, 0.4, 0.5)]
    result = pbcm.uninformed(0, models, LAGS, prior=priors, m=200, progress=False)
    smallest = result.confusion("bic")[models[2].name, models[2].name]
    assert smallest > 0.9
    assert words(result.confusion("bic")) in words(result)
    for model in models:
        assert f"Prior of {model.name}:" in words(result)


def logistic(p, design):
    return pbcm.Binomial(design["n"], jax.nn.sigmoid(p["slope"] * design["x"]))


def slope_run(n, **options):
    model = pbcm.Model(logistic, {"slope": pbcm.Interval(-9, 9)})
    design = {"x": np.linspace(-2, 2, 100), "n": n}
    data = pbcm.simulate(0, model, {"slope": 1}, design)
    models = [model, model.fix(slope=0)]
    return pbcm.informed(0, models, design, data, progress=False, **options), design


def test_cells_of_one_trial_are_not_resampled():
    with pytest.raises(ValueError, match="cells of one trial.*uncertainty='parametric'"):
        slope_run(np.r_[np.ones(99), 2])


@pytest.mark.slow
@pytest.mark.parametrize("n", [2, 3])
def test_cells_of_few_trials_give_the_whole_standard_error(n):
    result, design = slope_run(np.full(100, n))
    row = result.parameter_table().loc["logistic", "slope"]
    p, data = expit(row.point * design["x"]), result.record.observation.data
    variance = np.sum(design["x"] ** 2 * data * (n - data) / (n - 1))  # Unbiased in each cell.
    information = np.sum(n * p * (1 - p) * design["x"] ** 2)
    assert row.se == pytest.approx(np.sqrt(variance) / information, rel=0.1)


def redundant(p, design):
    return pbcm.Binomial(design["n"], p["a"] * design["t"] ** -(p["b"] * p["c"]))


def test_ignored_and_redundant_parameters_are_marked():
    space = SPACE | {"c": pbcm.Interval(0, 5), "unused": pbcm.Interval(0, 1)}
    result = recall_run(models=[pbcm.Model(redundant, space), RETENTION[1]], m=50)
    table = result.parameter_table()
    assert table.identified.tolist() == [True, False, False, False, True, True]
    assert table.se.isna().tolist() == (~table.identified).tolist()
    assert "fit equally well: b, c, unused." in words(result)
    assert "redundant 26.7261 4 26.12 4" in words(result)  # The power function's G² and df.


def test_a_plateau_is_marked_and_a_bound_is_not():
    wide = pbcm.Model(RETENTION[1].fn, SPACE | {"b": pbcm.Interval(0, 50)})
    table = recall_run(models=[wide, RETENTION[0]], data=[100, 0, 0, 0, 0, 0]).parameter_table()
    assert table.identified["exponential"].to_dict() == {"a": True, "b": False}


@pytest.mark.slow
def test_a_ridge_is_marked_whatever_its_offset():
    def added(p, design):
        return pbcm.Normal(jnp.full(9, p["a"] + p["b"]), 1)

    model = pbcm.Model(added, {"a": pbcm.Interval(1e6, 1e6 + 1), "b": pbcm.Interval(0, 1)})
    data, models = 1e6 + np.linspace(0, 2, 9), [model, model.fix(b=0.5)]
    result = pbcm.informed(0, models, {}, data, uncertainty="none", m=9, progress=False)
    assert result.parameter_table().identified.tolist() == [False, False, True, True]


@pytest.mark.slow
def test_strongly_correlated_parameters_are_identified():
    def trend(p, design):
        return pbcm.Normal(jnp.polyval(p["w"], design["year"]), 1)

    years = np.arange(1980.0, 2021, 2)
    data = np.random.default_rng(0).normal(0.01 * (years - 1990) ** 2)
    models = [pbcm.Model(trend, {"w": pbcm.Interval(-1e6, 1e6, k)}, name=str(k)) for k in (2, 3)]
    result = pbcm.informed(
        0, models, {"year": years}, data, uncertainty="none", m=9, progress=False
    )
    assert result.parameter_table().identified.all()


@pytest.mark.slow
def test_the_methods_paragraph():
    text = recall_run(7).methods()
    for part in (
        "power (2 free parameters: a in [0, 1], b in [0, 5])",
        "data-informed",
        "200 data sets of 600 observations",
        "resamples of the real data",
        "Wagenmakers, Ratcliff, Gomez & Iverson, 2004",
        f"pbcm_jax {pbcm.__version__} and JAX {jax.__version__}, in float64, with random seed 7",
    ):
        assert part in text
    assert "\n" not in text
    recovery = pbcm.parameter_recovery(0, RATE, {"n": 100}, m=20, progress=False).methods()
    assert "Prior of rate: p ~ uniform(0, 1)" in recovery
    assert "p-value" not in recovery
    group = pbcm.informed_group(0, RETENTION, dict.fromkeys("ab", (LAGS, RECALL)), m=20)
    assert "for each of 2 participants" in group.methods()
    assert "power (2 free" in group.methods()
    assert "another program" in pbcm.Result.from_gof(np.ones((2, 5, 2)), ["A", "B"]).methods()
