"""Mistakes get an error that names the argument, the cause and the remedy."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from small_models import LAGS, RATE, RECALL, RETENTION, SPACE, assert_identical, recall_run

import pbcm_jax as pbcm
from pbcm_jax import Interval, Model


@pytest.fixture
def no_fitting(monkeypatch):
    for step in (
        "pbcm_jax.run.engine.preparation.make_plans",
        "pbcm_jax.run.engine.fitter.Fitter.fit_thoroughly",
    ):
        monkeypatch.setattr(step, lambda *args, **kwargs: pytest.fail("began to fit"))


def rival(fn, space=SPACE):
    return {"models": [RETENTION[0], Model(fn, space, name="rival")]}


@pytest.mark.usefixtures("no_fitting")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": np.divide(RECALL, 100)}, r"data\[0\] is 0.94.*multiply proportions by n"),
        ({"data": [94, 177, 40, 26, 24, 16]}, r"data\[1\] is 177.*more than that cell's n"),
        ({"data": [94, 77, -4, 26, 24, 16]}, r"data\[2\] is -4.*negative"),
        ({"data": [94, 77, 40, np.nan, 24, 16]}, r"data\[3\] is nan.*missing"),
        ({"data": RECALL[:5]}, r"data has shape \(5,\).*predicts shape \(6,\)"),
        ({"data": [*RECALL[:5], "n/a"]}, "data must hold numbers.*'n/a'"),
        ({"m": 0}, "m must be a whole number of at least 1"),
        ({"m": 10**12}, "GiB of memory.*keep_params=False"),
        ({"models": RETENTION[:1]}, "models must be a list of at least 2"),
        ({"models": RETENTION[:1] * 2}, "two named 'power'"),
        ({"design": {"time": LAGS["t"], "n": 100}}, "asks for 't'.*'time'"),
        ({"design": LAGS | {"n": [100, 100]}}, r"n has shape \(2,\) and p has shape \(6,\)"),
        ({"design": LAGS | {"n": 100.5}}, "trials.*whole number"),
        ({"design": LAGS | {"n": -100}}, "trials.*whole number"),
        ({"key": 0.5}, "key must be"),
        ({"gof": "likelihood"}, "gof must be 'nll', 'rmsd'"),
        ({"uncertainty": "bootstrap"}, "uncertainty must be"),
        ({"solver": "adam"}, "solver must be"),
        ({"chunk_size": 0}, "chunk_size must be"),
        ({"devices": 999}, "devices must be"),
        (rival(lambda p, d: pbcm.Binomial(d["n"], p["c"] / d["t"])), r"asks for 'c'.*\['a', 'b'\]"),
        (rival(lambda p, d: p["a"] / d["t"]), "not a distribution"),
        (rival(lambda p, d: pbcm.Binomial(p["a"] / d["t"], d["n"])), r"order .* is \(n, p\)"),
        (rival(lambda p, d: pbcm.Binomial(d["n"], p["a"])), "must describe the same data"),
        (rival(RETENTION[0].fn, SPACE | {"b": Interval(0, np.inf)}), "'b'.*infinite.*no start"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_run_is_refused_before_any_fit(change, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        recall_run(**change)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Interval(1, 0), "lower .* is above upper .* Swap"),
        (lambda: pbcm.Ordered(0, 1, 0), "size must be"),
        (lambda: Model(RATE.fn, {"p": (0, 1)}), "Write Interval"),
        (lambda: RATE.fix(q=0.5), r"names 'q'.*\['p'\]"),
        (lambda: RATE.fix(p=2), "outside Interval"),
        (lambda: pbcm.fit(RATE, {"n": 10}, 7, start={"q": 0.5}), "start .* names 'q'"),
        (lambda: pbcm.fit(RATE, {"n": 10}, 0.7), "multiply proportions by n"),
        (lambda: pbcm.simulate(0, RATE, {}, {"n": 10}), "no value for 'p'"),
        (lambda: pbcm.fit_many(RATE, {"n": 10}, [7, np.nan, 2]), "data set 1.*missing"),
        (lambda: pbcm.ProjectedNewton(starts=0), "starts must be"),
        (lambda: pbcm.ProjectedGradient("adam"), "optax optimiser"),
    ],
)
def test_other_mistakes(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize(
    ("curve", "remedy"),
    [
        (lambda a, t: np.exp(-a * t), "jnp.exp for np.exp"),
        (lambda a, t: math.exp(-a) / t, "Write jax.numpy"),
        (lambda a, t: (a if a > 0.5 else 0.5) / t, "jnp.where"),
    ],
)
def test_untraceable_models_are_told_what_to_write(curve, remedy):
    with pytest.raises(TypeError, match=f"'rival'.*{remedy}") as caught:
        recall_run(**rival(lambda p, d: pbcm.Binomial(d["n"], curve(p["a"], d["t"]))))
    assert isinstance(caught.value.__cause__, jax.errors.JAXTypeError)


@pytest.mark.slow
def test_a_likelihood_that_is_nan_everywhere_names_its_model():
    broken = rival(lambda p, d: pbcm.Binomial(d["n"], jnp.sqrt(-1 - p["a"]) / d["t"]))
    with pytest.raises(ValueError, match="'rival'"):
        recall_run(**broken)
    with pytest.raises(ValueError, match="'rival'"):
        pbcm.uninformed(0, broken["models"], LAGS, progress=False)


@pytest.mark.slow
def test_a_gap_in_the_design_is_named():
    with pytest.raises(ValueError, match=r"design\['t'\] has missing values"):
        recall_run(design=LAGS | {"t": [1, 3, np.nan, 9, 12, 18]})


def test_fractions_are_never_cut_to_a_rivals_whole_numbers():
    class Dice:
        def sample(self, key):
            return jax.random.randint(key, (6,), 1, 7)

        def log_prob(self, data):
            return jnp.where((data >= 1) & (data <= 6), -jnp.log(6), -jnp.inf)

    models = [
        Model(lambda p, d: Dice(), {}, name="dice"),
        Model(lambda p, d: pbcm.Normal(jnp.full(6, 3.5), 0.1), {}, name="bell"),
    ]
    with pytest.raises(ValueError, match="'dice' takes values of type int"):
        pbcm.uninformed(0, models, {}, m=10, progress=False)


def noisy_line(p, design):
    return pbcm.Normal(p["slope"] * design["t"], p["sd"])


@pytest.mark.slow
def test_normal_data_need_a_resampler_and_rmsd_cannot_see_an_sd():
    space = {"slope": Interval(-9, 9), "sd": Interval(0.1, 9)}
    models = [Model(noisy_line, space, name=name) for name in "ab"]
    with pytest.raises(ValueError, match="exchangeable.*uncertainty='parametric'"):
        recall_run(models=models)
    with pytest.raises(ValueError, match="'sd' of model 'a'.*cannot see it"):
        recall_run(models=models, gof="rmsd", uncertainty="none")


@pytest.mark.slow
def test_data_as_people_keep_them_give_the_same_result():
    table = pd.DataFrame({"t": LAGS["t"], "n": 100, "k": RECALL}, index=[5, 3, 9, 1, 0, 2])
    clean = recall_run()
    proportions = np.divide(RECALL, 100)
    for data in table["k"], table["k"].astype("Int64"), tuple(RECALL), proportions * 100:
        assert_identical(recall_run(design={"t": table["t"], "n": 100.0}, data=data), clean)


def test_integer_designs_do_not_overflow(float32):
    model = Model(lambda p, d: pbcm.Normal(d["t"] ** 3, 1e-9), {})
    assert pbcm.simulate(0, model, {}, {"t": [2000]}) == pytest.approx(8e9)
