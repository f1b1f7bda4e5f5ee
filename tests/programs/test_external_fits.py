"""One external model: its fits against the compiled search, and what it refuses."""

import math
import threading

import jax
import joblib
import numpy as np
import pytest
from in_numpy import DATA, DESIGN, QUIET, SPACE, exponential, in_jax, in_numpy, log_binomial, power

import pbcm_jax as pbcm
from pbcm_jax import Interval, Ordered, Simplex, Status


@pytest.fixture(autouse=True)
def in_this_process():
    with joblib.parallel_config(n_jobs=1):
        yield


def scored_by(log_prob, space, shape=()):
    return pbcm.ExternalModel(lambda rng, p, d: rng.normal(size=shape), space, log_prob=log_prob)


@pytest.mark.parametrize(("unit", "top"), [(1, 5), (1000, 1e6), (1e-4, 1e7)])
def test_a_fit_does_not_depend_on_units_or_bounds(unit, top):
    def decay(p, t):
        return p["a"] * np.exp(-p["b"] * (t - unit))

    model = in_numpy(decay, {"a": Interval(0, 1), "b": Interval(0, top)})
    fit = pbcm.fit(model, {"t": np.array(DESIGN["t"]) * unit, "n": 100}, DATA)
    exact = pbcm.fit(in_jax(exponential), DESIGN, DATA)
    assert fit.ok
    assert fit.gof == pytest.approx(float(exact.gof), abs=1e-6)
    assert fit.params["b"] * unit == pytest.approx(float(exact.params["b"]), rel=1e-4)


@pytest.mark.long
def test_an_optimum_on_the_edge_of_the_feasible_set():
    design, space = {"t": [2, 3, 6, 9], "n": 20}, SPACE | {"a": Interval(0, 10)}
    datasets = [[20, 20, 9, 3], [20, 15, 2, 0], [20, 20, 20, 20], [0, 0, 0, 0]]
    found, exact = (
        pbcm.fit_many(kind(power, space), design, datasets, **QUIET) for kind in (in_numpy, in_jax)
    )
    assert found.ok.all()
    np.testing.assert_allclose(found.gof, exact.gof, atol=1e-4)


def test_ordered_values_tie_and_shares_sum_to_one():
    def log_prob(p, design, y):
        return -np.sum((p["steps"] - y[:4]) ** 2) / 2 + y[4:] @ np.log(p["shares"])

    model = scored_by(log_prob, {"steps": Ordered(-5, 5, 4), "shares": Simplex(3)}, 7)
    fit = pbcm.fit(model, {}, [1, 3, 2, 7, 10, 30, 60])
    assert fit.ok
    np.testing.assert_allclose(fit.params["steps"], [1, 2.5, 2.5, 5], atol=1e-4)
    np.testing.assert_allclose(fit.params["shares"], [0.1, 0.3, 0.6], atol=1e-5)


def test_a_kink_and_the_math_module():
    def laplace(p, design, y):
        return -np.abs(y - p["middle"]).sum() / float(p["scale"]) - 7 * math.log(2 * p["scale"])

    y = np.random.default_rng(0).normal(size=7)
    fit = pbcm.fit(
        scored_by(laplace, {"middle": Interval(-9, 9), "scale": Interval(0, 9)}, 7), {}, y
    )
    assert fit.ok
    assert fit.gof == pytest.approx(7 + 7 * np.log(2 * np.abs(y - np.median(y)).mean()), abs=1e-5)


@pytest.mark.slow
def test_the_pilot_gives_a_model_with_local_optima_more_starts():
    t, rng = np.linspace(0, 1, 12), np.random.default_rng(0)
    y = np.sin(rng.uniform(5, 30, (40, 1)) * t) + rng.normal(0, 0.3, (40, 12))
    model = scored_by(
        lambda p, d, y: -((y - np.sin(p["w"] * t)) ** 2) / 0.18, {"w": Interval(0, 32)}, 12
    )
    grid = np.sin(np.linspace(0, 32, 20_000)[:, None] * t)
    best = ((y[:, None] - grid) ** 2).sum(axis=-1).min(axis=1) / 0.18
    np.testing.assert_allclose(pbcm.fit_many(model, {}, y, **QUIET).gof, best, atol=1e-4)


@pytest.mark.parametrize(
    "spoil", [lambda x: np.round(x, 1), lambda x: x + np.random.default_rng().random()]
)
def test_a_stepped_or_random_likelihood_does_not_converge(spoil):
    model = scored_by(lambda p, d, y: -50 * (spoil(p["x"]) - y) ** 2, {"x": Interval(-2, 2)})
    assert pbcm.fit(model, {}, 0.33).status == Status.ROUGH


def test_impossible_data_and_no_free_parameter():
    model = in_numpy(power)
    assert pbcm.fit(model.fix(a=0), DESIGN, DATA).status == Status.IMPOSSIBLE
    fit = pbcm.fit(model.fix(a=0.9, b=0.5), DESIGN, DATA)
    p = 0.9 * np.array(DESIGN["t"]) ** -0.5
    assert fit.ok
    assert fit.gof == pytest.approx(-log_binomial(np.array(DATA), 100, p).sum())


def test_vary_and_simulate():
    design = DESIGN | {"list": [0, 1, 0, 1, 0, 1]}
    model, twin = (kind(power).vary("b", "list", 2) for kind in (in_numpy, in_jax))
    data = pbcm.simulate(0, model, {"a": 0.9, "b": [0, 5]}, design)
    assert data[::2].min() > 75
    assert data[1::2].max() < 5
    np.testing.assert_array_equal(pbcm.simulate(0, model, {"a": 0.9, "b": [0, 5]}, design), data)
    assert pbcm.fit(model, design, DATA).gof == pytest.approx(
        float(pbcm.fit(twin, design, DATA).gof)
    )


def test_code_that_overwrites_its_arguments_spoils_nothing():
    def log_prob(p, design, y):
        y -= p["mean"]
        design["sd"] *= 2
        return -((y / design["sd"]) ** 2) / 2

    fit = pbcm.fit(scored_by(log_prob, {"mean": Interval(-9, 9)}, 2), {"sd": [0.5, 0.5]}, [1, 3])
    assert (fit.params["mean"], fit.gof) == pytest.approx((2, 1), abs=1e-5)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (3.0, "must give"),
        (({"a": 0.5}, 1), "no value for 'b'"),
        (({"a": [0.5, 1], "b": 1}, 1), "shape"),
        (({"a": 1.5, "b": 1}, 1), "a = 1.5, outside"),
        (({"a": 0.5, "b": 1}, np.nan), "GOF of nan"),
    ],
)
def test_a_programs_bad_answer_is_explained(answer, message):
    with pytest.raises(ValueError, match=message):
        pbcm.fit(in_numpy(power, fit=lambda design, data: answer), DESIGN, DATA)


def test_fit_many_counts_errors_and_gives_their_message():
    def choosy(data):
        if data[0] == 0:
            raise KeyError("nothing recalled")

    with pytest.warns(UserWarning, match=r"1 of the data sets.*nothing recalled.*fits.py, line"):
        fits = pbcm.fit_many(in_numpy(power, before_scoring=choosy), DESIGN, [DATA, [0] * 6])
    assert list(fits.status.code) == [Status.CONVERGED, Status.NOT_REPORTED]


def test_what_needs_derivatives_refuses():
    model, rival = in_numpy(power), in_jax(exponential)
    params = [{"a": 0.9, "b": 0.5}] * 2
    for call in [
        lambda: pbcm.complexity(0, model, DESIGN),
        lambda: pbcm.log_evidence(0, model, DESIGN, DATA),
        lambda: pbcm.uninformed(0, [model, rival], DESIGN, prior="jeffreys"),
        lambda: pbcm.smoothed_recovery(0, [model, rival], DESIGN, params, m=4),
        lambda: pbcm.replicate(0, [model, rival], DESIGN, params),
        lambda: pbcm.optimize_design(
            0, [model, rival], DESIGN, {"t": Interval(1, 20, 6)}, prior="uniform"
        ),
        lambda: jax.grad(lambda y: pbcm.fit(model, DESIGN, y).gof)(np.array(DATA, float)),
        lambda: jax.jit(lambda key: pbcm.simulate(key, model, params[0], DESIGN))(
            jax.random.key(0)
        ),
    ]:
        with pytest.raises(ValueError, match="not written in JAX"):
            call()


def test_mistakes_are_named():
    def from_global(rng, params, design):
        return np.random.default_rng().normal(size=6)

    with pytest.raises(TypeError, match="either log_prob"):
        pbcm.ExternalModel(from_global, SPACE)
    with pytest.raises(ValueError, match="same rng"):
        pbcm.fit(pbcm.ExternalModel(from_global, SPACE, log_prob=np.add), DESIGN, DATA)
    with pytest.raises(ValueError, match="finite bounds"):
        pbcm.fit(in_numpy(power, SPACE | {"b": Interval(0, np.inf)}), DESIGN, DATA)
    with pytest.raises(ValueError, match="gof='nll'"):
        pbcm.fit(in_numpy(power), DESIGN, DATA, gof="rmsd")
    with pytest.raises(ValueError, match="shape"):
        pbcm.fit(in_numpy(power), DESIGN, DATA[1:])
    lock = threading.Lock()
    with joblib.parallel_config(n_jobs=2), pytest.raises(TypeError, match="cannot be sent"):
        pbcm.fit(in_numpy(power, before_scoring=lambda data: lock.locked()), DESIGN, DATA)
