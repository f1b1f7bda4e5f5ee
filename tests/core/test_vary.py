import jax
import numpy as np
import pytest
from scipy import special

import pbcm_jax as pbcm

RATE = pbcm.Model(
    lambda p, d: pbcm.Binomial(d["n"], p["p"]), {"p": pbcm.Interval(0, 1)}, name="rate"
)
SHARES = pbcm.Model(lambda p, d: pbcm.Multinomial(d["n"], p["p"]), {"p": pbcm.Simplex(3)})


def test_each_level_gets_its_own_estimate():
    model, design = RATE.vary("p", "group", 2), {"n": 10, "group": [1, 0, 1, 0]}
    assert (model.name, model.n_params) == ("rate(p by group)", 2)
    np.testing.assert_allclose(
        pbcm.fit(model, design, [9, 2, 6, 3]).params["p"], [0.25, 0.75], 1e-5
    )


@pytest.mark.parametrize("levels", [3, 7])
def test_a_second_factor_adds_an_axis(levels):
    model = RATE.vary("p", "a", 2).vary("p", "b", levels)
    p = np.random.default_rng(0).random((2, levels))
    a, b = np.array([1, 0, 1, 2, 0]), np.array([2, 1, 0, 0, -1])
    found = jax.jit(lambda design: model.fn({"p": p}, design).p)({"n": 1, "a": a, "b": b})
    np.testing.assert_array_equal(found, [*p[a[:3], b[:3]], np.nan, np.nan])


def test_each_level_has_a_simplex_of_its_own():
    model, design = SHARES.vary("p", "group", 2), {"n": 10, "group": [0, 1, 1]}
    fit = pbcm.fit(model, design, [[5, 3, 2], [1, 1, 8], [3, 1, 6]])
    assert model.n_params == 4
    np.testing.assert_allclose(fit.params["p_0"], [0.5, 0.3, 0.2], 1e-5)
    np.testing.assert_allclose(fit.params["p_1"], [0.2, 0.1, 0.7], 1e-5)


@pytest.mark.parametrize("start", [{"w": [1, 2]}, lambda design, data: {"w": [1, 2]}])
def test_bounds_and_starts_hold_at_every_level(start):
    space = {"w": pbcm.Interval([0, 2], [np.inf, 2])}
    model = pbcm.Model(lambda p, d: pbcm.Poisson(p["w"]), space, start=start).vary("w", "g", 3)
    assert model.n_params == 3
    np.testing.assert_array_equal(model.params["w"].lower, [[0, 2]] * 3)
    np.testing.assert_array_equal(model.start_for({}, None)["w"], [[1, 2]] * 3)


@pytest.mark.parametrize("name", ["alpha", "beta"])
def test_each_step_of_a_learner_gets_its_own_trials_value(name):
    late = np.arange(12) // 6
    model = pbcm.models.rescorla_wagner().vary(name, "late", 2)
    design = pbcm.models.bandit_design(12, [0.8, 0.3]) | {"late": late}
    params = {"alpha": 0.4, "beta": 3.0} | {name: np.array([0.2, 0.9])}
    data = jax.device_get(pbcm.simulate(0, model, params, design))
    values, wanted = np.full(2, 0.5), 0
    for level, arm, reward in zip(late, data["response"], data["feedback"], strict=True):
        now = params | {name: params[name][level]}
        wanted += special.log_softmax(now["beta"] * values)[arm]
        values[arm] += now["alpha"] * (reward - values[arm])
    assert jax.jit(lambda: model.fn(params, design).log_prob(data))() == pytest.approx(wanted)


def test_the_models_own_check_still_runs():
    model = pbcm.models.power().vary("b", "list", 2)
    with pytest.raises(ValueError, match=r"holds 0, where model 'power\(b by list\)' is inf"):
        pbcm.fit(model, {"t": [0, 1], "n": 5, "list": [0, 1]}, [5, 3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RATE.vary("q", "group", 2), "'q', which is not one of its parameters"),
        (lambda: RATE.vary("p", "group", ["a", "b"]), "levels must be the number of codes"),
        (lambda: RATE.vary("p", "group", 2).vary("p", "group", 2), "varies already"),
        (lambda: RATE.fix(p=0.5).vary("p", "group", 2), "is fixed"),
        (
            lambda: pbcm.fit(RATE.vary("p", "g", 2), {"n": 9, "g": [1, 2]}, [1, 2]),
            "holds 2, .* 0 to 1",
        ),
        (lambda: pbcm.fit(RATE.vary("p", "g", 2), {"n": 9, "h": [0, 1]}, [1, 2]), "asks for 'g'"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
