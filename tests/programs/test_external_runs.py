"""Runs with external models, in joblib's workers."""

import importlib
import json
import os
import subprocess
import sys

import joblib
import numpy as np
import pytest
from in_numpy import DATA, DESIGN, QUIET, SPACE, exponential, in_jax, in_numpy, power

import pbcm_jax as pbcm
from pbcm_jax import Interval

PRIOR = {"a": Interval(0.6, 1), "b": Interval(0.05, 0.8)}
ONE_START = {"solver": pbcm.ProjectedNewton(starts=1)}
HANDICAP = 0


def in_closed_form(design, data):
    """Not the best fit, but a quick one."""
    return {"a": data[0] / 100, "b": 0.5}, float(data[1]) + HANDICAP


def quick(**options):
    return [in_numpy(curve, fit=in_closed_form, **options) for curve in (power, exponential)]


def run(models, m=40, **options):
    return pbcm.uninformed(0, models, DESIGN, prior=PRIOR, m=m, **QUIET, **options)


def assert_fitted_as_in_jax(result, models):
    for g, model in enumerate(models):
        datasets = pbcm.resimulate(result, model)
        for f, curve in enumerate([power, exponential]):
            exact = pbcm.fit_many(in_jax(curve), DESIGN, datasets, **QUIET)
            np.testing.assert_allclose(result.gof[g, :, f], exact.gof, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("second", [in_jax, in_numpy])
def test_the_readmes_comparison_gives_the_same_answers(second, tmp_path):
    models, m = [in_numpy(power), second(exponential)], 300
    result = pbcm.informed(0, models, DESIGN, DATA, m=m, **QUIET)
    how = result.settings["uncertainty"]
    assert how == ("nonparametric" if second is in_jax else "parametric")
    twins = [in_jax(power), in_jax(exponential)]
    exact = pbcm.informed(1, twins, DESIGN, DATA, m=5000, uncertainty=how, **QUIET)

    assert not result.failed.any()
    assert_fitted_as_in_jax(result, models)
    assert result.verdict().decision == exact.verdict().decision == "exponential"
    assert result.verdict().delta == pytest.approx(exact.verdict().delta, abs=1e-6)
    gaps = result.delta.mean(axis=1) - exact.delta.mean(axis=1)
    assert np.all(np.abs(gaps) < 3.5 * exact.delta.std(axis=1) / np.sqrt(m))
    assert result.audit.audited["power"] > 0
    assert not result.audit.unnormalised

    scale = 1 if second is in_jax else 100
    curves = [line.get_ydata() / scale for line in pbcm.plot.fits(result).lines]
    expected = [line.get_ydata() for line in pbcm.plot.fits(exact).lines]
    np.testing.assert_allclose(curves, expected, atol=0.006)
    result.save(tmp_path / "result")
    assert str(pbcm.load(tmp_path / "result")) == str(result)
    assert "L-BFGS-B" in result.methods()


@pytest.mark.slow
def test_replicates_do_not_depend_on_workers_or_chunks():
    models = [in_numpy(power), in_numpy(exponential, fit=in_closed_form)]
    whole = run(models, 24, **ONE_START)
    with joblib.parallel_config(n_jobs=1):
        part = run(models, range(17, 24), chunk_size=3, **ONE_START)
    np.testing.assert_array_equal(part.gof, whole.gof[:, 17:])
    assert len(np.unique(whole.gof[:, :, 0])) == 48


def test_the_prior_is_renormalised_over_the_feasible_parameters():
    models = [
        in_numpy(c, SPACE | {"a": Interval(0, 2)}, fit=in_closed_form) for c in (power, exponential)
    ]
    with joblib.parallel_config(n_jobs=1):
        result = pbcm.uninformed(0, models, DESIGN, m=400, **QUIET)
        first = pbcm.resimulate(result, models[0])[:, 0]
    assert result.generating["power"]["a"].max() <= 1
    assert result.audit.rejected["power"].value == pytest.approx(0.5, abs=0.06)
    np.testing.assert_array_equal(first / 100, result.fitted["power"]["power"]["a"])


def test_errors_are_counted_with_their_messages_and_survive_a_resume(tmp_path):
    def choosy(design, data):
        if data[0] == 80:
            raise RuntimeError("<eighty>")
        return in_closed_form(design, data)

    def fragile(params):
        if params["b"] < 0.08:
            raise OSError("too slow a decay")

    models = [
        in_numpy(power, fit=choosy),
        in_numpy(exponential, fit=in_closed_form, before_simulating=fragile),
    ]
    result = run(models, 150, checkpoint=tmp_path)
    data = np.array([pbcm.resimulate(result, model) for model in models])
    lost = np.isnan(data[..., 0])
    np.testing.assert_array_equal(lost[1], result.generating["exponential"]["b"] < 0.08)
    np.testing.assert_array_equal(result.failed, np.stack([lost | (data[..., 0] == 80), lost], -1))
    assert result.audit.failed["power"] > result.audit.failed["exponential"] > 0
    for each in result, run(models, 150, checkpoint=tmp_path), pbcm.load(tmp_path):
        assert "RuntimeError: <eighty>" in each.audit.errors["power"][0]
        assert "too slow a decay" in str(each.audit)
        assert "<eighty>" not in each._repr_html_()


@pytest.mark.slow
def test_a_worker_that_dies_costs_only_the_fit_that_killed_it():
    expected = run(quick())
    lethal = pbcm.resimulate(expected, quick()[0], [30])[0]

    def crashing(design, data):
        if np.array_equal(data, lethal):
            os._exit(1)
        return in_closed_form(design, data)

    result = run([quick()[0], in_numpy(exponential, fit=crashing)])
    assert np.argwhere(result.failed).tolist() == [[0, 30, 1]]
    np.testing.assert_array_equal(result.gof[~result.failed], expected.gof[~result.failed])
    assert "worker process died" in str(result.audit)


def test_an_edit_reaches_the_workers_and_is_refused_by_the_checkpoint(tmp_path, monkeypatch):
    before = run(quick(), checkpoint=tmp_path)
    monkeypatch.setitem(globals(), "HANDICAP", 2)
    np.testing.assert_array_equal(run(quick()).gof, before.gof + 2)
    with pytest.raises(ValueError, match="differs in models"):
        run(quick(), checkpoint=tmp_path)
    monkeypatch.undo()
    with pytest.raises(ValueError, match="differs in models"):
        run(quick(before_simulating=len), checkpoint=tmp_path)
    np.testing.assert_array_equal(run(quick(), 50, checkpoint=tmp_path).gof[:, :40], before.gof)


@pytest.mark.slow
def test_a_likelihood_without_its_constants_is_noticed():
    def bare(design, data):
        p = np.clip(data / 100, 0.01, 0.99)
        return {"a": 0.5, "b": 0.5}, -np.sum(data * np.log(p) + (100 - data) * np.log1p(-p))

    result = run([in_numpy(power, fit=bare), in_jax(exponential)])
    assert result.audit.unnormalised == [("power", "exponential")]
    assert "constants" in str(result)


def test_a_fitter_that_is_another_process():
    script = "import sys, json; y = json.load(sys.stdin); print(y[0] / 100, y[1])"

    def elsewhere(design, data):
        command, text = [sys.executable, "-S", "-c", script], json.dumps(data.tolist())
        a, gof = subprocess.run(command, input=text, capture_output=True, text=True).stdout.split()
        return {"a": float(a), "b": 0.5}, float(gof)

    result = run([in_numpy(power, fit=elsewhere), quick()[1]], 10)
    np.testing.assert_array_equal(result.gof, run(quick(), 10).gof)


@pytest.mark.slow
def test_a_group():
    people = {"ann": (DESIGN, DATA), 7: (DESIGN | {"n": 50}, [45, 24, 20, 17, 12, 11])}
    models = [in_numpy(power), in_jax(exponential)]
    group = pbcm.informed_group(0, models, people, m=30, uncertainty="none", **QUIET)
    for who, pair in people.items():
        exact = pbcm.fit(in_jax(power), *pair)
        assert group[who].observed["power"].gof == pytest.approx(float(exact.gof))
        datasets = pbcm.resimulate(group[who], models[0])
        exact = pbcm.fit_many(in_jax(power), pair[0], datasets, **QUIET)
        np.testing.assert_allclose(group[who].gof[0, :, 0], exact.gof, atol=1e-5)
    assert "summed" in str(group)


@pytest.mark.slow
def test_a_dask_cluster():
    from distributed import Client, LocalCluster, get_worker

    def on_the_cluster(design, data):
        assert get_worker().address.startswith("tcp://127.0.0.1")
        return in_closed_form(design, data)

    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        LocalCluster(n_workers=2, **local) as cluster,
        Client(cluster),
        joblib.parallel_config("dask"),
    ):
        result = run([in_numpy(power, fit=on_the_cluster), quick()[1]])
    np.testing.assert_array_equal(result.gof, run(quick()).gof)


@pytest.mark.parametrize("call", ["lab.core.cost()", "lazily()"])
def test_an_edit_to_a_package_is_seen_however_it_is_reached(call, tmp_path, monkeypatch):
    (tmp_path / "lab").mkdir()
    source, folder = tmp_path / "lab" / "core.py", tmp_path / "progress"
    source.write_text("def cost(): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    notebook = {"__name__": "__main__"}
    cell = f"""
import lab.core
def lazily():
    from lab.core import cost
    return cost()
def fit(design, data):
    return dict(a=1, b=1), {call}
"""
    exec(cell, notebook)
    models = [in_numpy(curve, fit=notebook["fit"]) for curve in (power, exponential)]
    assert np.all(run(models, checkpoint=folder).gof == 1)
    source.write_text("def cost(): return 20")
    importlib.reload(sys.modules["lab.core"])
    assert np.all(run(models).gof == 20)
    with pytest.raises(ValueError, match="differs in models"):
        run(models, checkpoint=folder)
    del sys.modules["lab"], sys.modules["lab.core"]


def test_odd_simulations_cost_only_themselves():
    def whole(rng, params, design):
        return None if rng.random() < 0.1 else rng.poisson(3, 6 + (params["a"] > 0.99))

    def continuous(rng, params, design):
        return rng.normal(np.sqrt(params["a"] - [0, 0, 0, 0, 0, 0.7]))

    def only_counts(design, data):
        return {"a": 1, "b": 1}, 1 if data.dtype.kind == "i" else np.inf

    models = [
        pbcm.ExternalModel(whole, SPACE, fit=only_counts),
        pbcm.ExternalModel(continuous, SPACE, fit=lambda design, data: ({"a": 1, "b": 1}, 2)),
    ]
    with joblib.parallel_config(n_jobs=1):
        result = run(models, 200)
        assert np.all(pbcm.resimulate(result, models[1]) ** 2 >= 0)
    np.testing.assert_array_equal(result.failed[0, :, 0], result.generating["whole"]["a"] > 0.99)
    assert "shape [7]" in result.audit.errors["whole"][0]
    assert result.generating["continuous"]["a"].min() >= 0.7
    assert result.audit.impossible["whole"] == 200
