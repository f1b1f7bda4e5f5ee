"""Adequacy ranks the deviance, and gives no number where a fit has no power."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import rel_entr
from small_models import LAGS, RATE, RECALL, RETENTION, recall_run

import pbcm_jax as pbcm

X = np.linspace(-1, 1, 40)
WAVE = 3 * np.sin(9 * X) + np.random.default_rng(0).normal(0, 0.1, 40)


def words(printable):
    return " ".join(str(printable).split())


def g_squared(counts, expected, n=100):
    cells = rel_entr(counts, expected) + rel_entr(n - counts, n - expected)
    return 2 * cells.sum(axis=-1)


def test_it_is_the_rank_of_the_deviance():
    result, model, t = recall_run(m=500), RETENTION[1], np.array(LAGS["t"])

    def expected(p):
        return 100 * np.expand_dims(p["a"], -1) * np.exp(-np.expand_dims(p["b"], -1) * (t - 1))

    real = g_squared(np.array(RECALL), expected(result.observed[model.name].params))
    own = g_squared(pbcm.resimulate(result, model), expected(result.fitted[model.name][model.name]))
    assert result.verdict().adequacy[model.name] == ((own >= real).sum() + 1) / 501
    assert f"exponential 18.6665 2 {real:.2f} 4" in words(result)


def test_a_wide_prior_does_not_change_it():
    def adequacy(counts):
        result = pbcm.uninformed(0, RETENTION, LAGS, data=counts, m=100, progress=False)
        return result.verdict().adequacy

    assert adequacy([62, 54, 50, 48, 46, 44])["exponential"] == pytest.approx(0.84, abs=0.04)
    assert adequacy([99, 2, 0, 0, 0, 3])["power"] < 0.005


def line(p, design):
    return pbcm.Normal(p["a"] + p["b"] * design["x"], p["sd"])


LINE = pbcm.Model(
    line, {"a": pbcm.Interval(-9, 9), "b": pbcm.Interval(-9, 9), "sd": pbcm.Interval(0.01, 9)}
)


@pytest.mark.slow
def test_a_free_noise_scale_gives_no_number_and_a_known_one_is_chi_squared():
    models = [LINE, LINE.fix(sd=2)]
    result = pbcm.informed(
        0, models, {"x": X}, WAVE, uncertainty="parametric", m=2000, progress=False
    )
    free, known = result.verdict().adequacy.values()
    residuals = WAVE - np.polyval(np.polyfit(X, WAVE, 1), X)
    assert np.isnan(free)
    assert known == pytest.approx(stats.chi2.sf(np.sum(residuals**2) / 4, 38), abs=0.04)
    assert "No adequacy for line: a fitted noise scale" in words(result)
    assert "predictive_check" in words(result)

    def roughness(design, data):
        return np.corrcoef(data[1:], data[:-1])[0, 1]

    assert pbcm.predictive_check(result, LINE, roughness).p == 2 / 2001


@pytest.mark.slow
def test_single_trials_give_no_number():
    models, data = [RATE, RATE.fix(p=0.6)], np.repeat([0, 1], [60, 140])
    design = {"n": np.ones(200)}
    result = pbcm.informed(0, models, design, data, uncertainty="none", m=100, progress=False)
    assert np.isnan(list(result.verdict().adequacy.values())).all()
    assert "G²" not in str(result)
    switches = pbcm.predictive_check(result, RATE, lambda _, y: jnp.abs(jnp.diff(y)).sum())
    assert (switches.observed, switches.p) == (1, 2 / 101)


@pytest.mark.slow
def test_some_single_trials_do_not_hide_a_misfit_in_large_cells():
    design, data = {"n": np.tile([1, 500], 100)}, np.tile([1, 200, 0, 300], 50)
    result = pbcm.informed(0, [RATE, RATE.fix(p=0.6)], design, data, m=100, progress=False)
    assert result.verdict().adequacy["rate"] == 1 / 101


def test_a_saturated_model_gives_no_number():
    models = [RATE, RATE.fix(p=0.5)]
    result = pbcm.informed(0, models, {"n": 100}, 59, m=2000, progress=False)
    saturated, fair = result.verdict().adequacy.values()
    assert np.isnan(saturated)
    assert fair == pytest.approx(stats.binomtest(59, 100).pvalue, abs=0.025)


@pytest.mark.slow
def test_degrees_of_freedom_count_only_free_cells():
    def choices(p, design):
        shares = jax.nn.softmax(p["beta"] * design["value"], where=design["offered"] > 0)
        return pbcm.Multinomial(design["n"], shares)

    model = pbcm.Model(choices, {"beta": pbcm.Interval(-5, 5)})
    design = {"value": np.arange(9.0).reshape(3, 3), "offered": 1 - np.diag([1, 0, 0])}
    design["n"], data = [30, 30, 0], [[0, 12, 18], [5, 9, 16], [0, 0, 0]]
    result = pbcm.informed(0, [model, model.fix(beta=0)], design, data, m=50, progress=False)
    even = stats.power_divergence([12, 18], lambda_=0)[0]
    even += stats.power_divergence([5, 9, 16], lambda_=0)[0]
    assert f" 0 {even:.2f} 3 choices:" in words(result)
