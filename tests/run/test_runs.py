"""What every run promises, on the first program of the README."""

import io

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import optimize, stats
from small_models import (
    LAGS,
    RECALL,
    RETENTION,
    SPACE,
    assert_identical,
    compilations,
    power,
    recall_run,
)

import pbcm_jax as pbcm
from pbcm_jax.analysis.records.shards import select

T = np.array(LAGS["t"], float)
CURVES = {"power": lambda a, b: a * T**-b, "exponential": lambda a, b: a * np.exp(-b * (T - 1))}


@pytest.fixture(scope="module")
def result():
    return recall_run()


@pytest.mark.parametrize("name", CURVES)
def test_observed_fits_match_scipy(result, name):
    best = optimize.minimize(
        lambda x: -stats.binom.logpmf(RECALL, 100, CURVES[name](*x)).sum(),
        [0.9, 0.3],
        method="Nelder-Mead",
        bounds=[(0, 1), (0, 5)],
        options={"xatol": 1e-9, "fatol": 1e-11},
    )
    assert result.observed[name].gof == pytest.approx(best.fun, abs=1e-7)
    assert list(result.observed[name].params.values()) == pytest.approx(best.x, abs=1e-4)


def test_the_report_has_a_verdict_and_an_audit(result):
    assert result.verdict().decision == "exponential"
    assert not result.failed.any()
    for part in "Fits to the real data", "Model recovery", "Verdict", "Fit audit":
        assert part in str(result)


@pytest.mark.slow
def test_float32_gives_the_same_fits_and_verdict(result, float32):
    single = recall_run()
    assert single.settings["precision"] == "float32"
    assert not single.failed.any()
    assert single.verdict().decision == "exponential"
    for name in CURVES:
        assert single.observed[name].gof == pytest.approx(result.observed[name].gof, abs=1e-3)


def test_replicates_do_not_depend_on_m_or_the_chunk_size(result):
    longer = recall_run(m=333, chunk_size=37)
    assert_identical(result, pbcm.Result(select(longer.record, slice(200))))


def test_the_key_decides_the_replicates(result):
    assert_identical(result, recall_run(jax.random.key(0)))
    assert_identical(result, recall_run(jax.random.PRNGKey(0)))
    assert np.mean(recall_run(1).gof == result.gof) < 0.01


def test_reordering_the_models_mirrors_the_result(result):
    mirrored = recall_run(models=RETENTION[::-1])
    np.testing.assert_array_equal(mirrored.delta, -result.delta[::-1])
    assert mirrored.verdict().p_values == result.verdict().p_values
    assert mirrored.criterion().value == pytest.approx(-result.criterion().value)


def test_a_renamed_copy_cannot_be_told_from_its_original():
    twins = recall_run(models=[RETENTION[0], pbcm.Model(power, SPACE, name="<copy> $1$")])
    np.testing.assert_array_equal(twins.confusion(), 0.5)
    assert twins.verdict().decision == "indistinguishable"
    for draw in pbcm.plot.differences, pbcm.plot.confusion, pbcm.plot.landscape:
        ax = draw(twins)
        ax.figure.savefig(io.BytesIO())
        assert ax.has_data()
        plt.close(ax.figure)


def test_without_uncertainty_the_estimates_generate():
    result = recall_run(uncertainty="none")
    for name in CURVES:
        for key, values in result.generating[name].items():
            np.testing.assert_array_equal(values, result.observed[name].params[key])


def test_the_parametric_bootstrap_spreads_as_the_fisher_information_says():
    result = recall_run(uncertainty="parametric", m=2000)
    a, b = result.observed["exponential"].params.values()
    p = CURVES["exponential"](a, b)
    slopes = np.stack([p / a, -p * (T - 1)])
    se = np.sqrt(np.diag(np.linalg.inv(slopes * (100 / (p * (1 - p))) @ slopes.T)))
    drawn = result.generating["exponential"]
    assert [drawn["a"].std(), drawn["b"].std()] == pytest.approx(se, rel=0.08)


def test_one_resample_per_replicate_is_shared_by_all_models():
    twins = recall_run(models=[RETENTION[0], pbcm.Model(power, SPACE, name="copy")], m=2000)
    np.testing.assert_allclose(*(twins.generating[name]["b"] for name in twins.names), atol=1e-4)
    rng = np.random.default_rng(0)
    resamples = rng.binomial(100, np.divide(RECALL, 100), (2000, 6))
    expected = pbcm.fit_many(RETENTION[0], LAGS, resamples, progress=False).params["b"]
    assert stats.ks_2samp(twins.generating["power"]["b"], expected).pvalue > 1e-4


def test_a_function_can_resample(result):
    unchanged = recall_run(uncertainty=lambda key, design, data: data)
    estimate = result.observed["power"].params["b"]
    np.testing.assert_allclose(unchanged.generating["power"]["b"], estimate, atol=1e-4)


def test_new_data_designs_and_keys_compile_nothing(result):
    with compilations() as control:
        jax.jit(lambda x: x + 1)(1.0)
    with compilations() as seen:
        recall_run(7, design={"t": [1, 2, 4, 8, 12, 16], "n": 120}, data=[108, 95, 70, 44, 30, 19])
        recall_run(8, m=700)
    assert control
    assert seen == []


def test_a_changed_global_is_noticed():
    settings = {"floor": 0.0}

    def floored(p, design):
        return pbcm.Normal(jnp.full(1, p["x"] + settings["floor"]), 1e-9)

    model = pbcm.Model(floored, {"x": pbcm.Interval(0, 1)})
    point, fitted = model.fix(x=0.5), {"datasets": [[2.5]], "gof": "rmsd", "progress": False}
    before = pbcm.simulate(0, model, {"x": 0.5}, {})
    assert pbcm.fit_many(point, {}, **fitted).gof == pytest.approx([2])
    settings["floor"] = 2.0
    assert pbcm.fit_many(point, {}, **fitted).gof == pytest.approx([0])
    assert pbcm.simulate(0, model, {"x": 0.5}, {}) - before == pytest.approx(2)


def test_parameters_can_be_left_out(result):
    lean = recall_run(keep_params=False)
    assert lean.generating is None
    assert lean.fitted is None
    np.testing.assert_array_equal(lean.gof, result.gof)


def test_the_bar_names_each_phase_and_counts_replicates(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    recall_run(progress=True)
    shown = capsys.readouterr().err
    for words in "Fitting the real data", "Piloting", "auditing", "/200", "replicates/s":
        assert words in shown


def test_a_nested_model_never_beats_its_parent():
    parent = RETENTION[0]
    prior = [{"a": pbcm.Interval(0.5, 1), "b": pbcm.Interval(0, 1)}, {"a": pbcm.Interval(0.5, 1)}]
    result = pbcm.uninformed(0, [parent, parent.fix(b=0.5)], LAGS, prior=prior, progress=False)
    assert result.names == ("power", "power(b=0.5)")
    assert result.delta.max() <= result.record.tie_tolerance
    # Wilks: under the nested model, twice the gain has mean 1 and variance 2.
    assert -2 * result.delta[1].mean() == pytest.approx(1, abs=4 * np.sqrt(2 / result.m))


def test_one_model_can_be_recovered_alone():
    prior = {"a": pbcm.Interval(0.5, 0.9), "b": pbcm.Interval(0.2, 1)}
    design = LAGS | {"n": 10**6}
    result = pbcm.parameter_recovery(0, RETENTION[0], design, prior=prior, progress=False)
    np.testing.assert_allclose(
        result.fitted["power"]["power"]["b"], result.generating["power"]["b"], atol=0.01
    )
    assert "correlation" in str(result)
