import itertools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems_for_planning import DESIGN, MODELS, PRIOR, exact_recovery

import pbcm_jax as pbcm
from pbcm_jax import Interval, Model, Ordered, Simplex

FREE = {"x": Interval([0, 0], [0, 8]), "share": Simplex(2)}


def optimize(design=DESIGN, free=FREE, **options):
    return pbcm.optimize_design(0, MODELS, design, free, prior=PRIOR, progress=False, **options)


@pytest.mark.slow
def test_finds_the_peak_and_neymans_allocation():
    start = DESIGN | {"x": [0, 3], "share": [0.7, 0.3]}
    plan = optimize(start)
    np.testing.assert_allclose(plan.design["x"], [0, 1], atol=0.1)
    np.testing.assert_allclose(plan.design["share"], [0.25, 0.75], atol=0.05)
    assert exact_recovery(plan.design) > exact_recovery(DESIGN) - 0.002
    for rate, design in (plan.before, start), (plan.after, plan.design):
        assert abs(rate.value - exact_recovery(design)) < 4 * rate.se
    assert abs(plan.gain.value - exact_recovery(DESIGN) + exact_recovery(start)) < 4 * plan.gain.se
    assert "Recovery rose" in str(plan)


@pytest.mark.slow
def test_returns_the_start_if_it_finds_nothing_better():
    plan = optimize(optimizer=optax.sgd(-1.0), steps=20)  # This one runs downhill.
    assert plan.gain.value < 0
    assert not plan.improved
    assert plan.after == plan.before
    assert all(np.array_equal(plan.design[name], DESIGN[name]) for name in DESIGN)
    assert "the starting design stands" in str(plan)


@pytest.mark.slow
def test_a_variable_without_a_gradient_is_an_error():
    with pytest.raises(ValueError, match="'unused', but no model changes smoothly"):
        optimize(free={"unused": Interval(0, 2)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"free": {}}, "free must map some"),
        ({"free": {"lag": Interval(0, 1)}}, "free names 'lag'"),
        ({"free": {"x": (0, 1)}}, "Give a Simplex, or an Interval"),
        ({"free": {"x": Interval(0, np.inf)}}, "with finite bounds"),
        ({"free": {"x": Ordered(0, 1, 3)}}, r"has shape \(3,\)"),
        ({"free": {"x": Interval(2, 3)}}, "starts at"),
        ({"rule": "optimal"}, "learnt anew"),
        ({"steps": 0}, "steps must be"),
        ({"optimizer": "adam"}, "one of optax's"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optimize(**options)


def power(p, design):
    return pbcm.Binomial(design["n"], p["a"] * design["t"] ** -p["b"])


def exponential(p, design):
    return pbcm.Binomial(design["n"], p["a"] * jnp.exp(-p["b"] * (design["t"] - 1)))


SPACE = {"a": Interval(0, 1), "b": Interval(0, 5)}
FORGETTING = [Model(power, SPACE), Model(exponential, SPACE)]
OPTIONS = {
    "prior": [
        {"a": Interval(0.7, 0.95), "b": Interval(0.2, 0.6)},
        {"a": Interval(0.7, 0.95), "b": Interval(0.03, 0.15)},
    ],
    "progress": False,
}


@pytest.mark.slow
def test_three_lags_are_as_good_as_the_best_of_a_grid():
    start, free = {"t": [2, 4, 6], "n": 20}, {"t": Interval(1, 100)}
    plan = pbcm.optimize_design(0, FORGETTING, start, free, **OPTIONS)
    lags = itertools.combinations([1, 2, 3, 5, 8, 13, 22, 36, 60, 100], 3)
    grid = pbcm.compare_designs(1, FORGETTING, {t: start | {"t": t} for t in lags}, **OPTIONS)
    best = max(grid, key=lambda t: grid[t].accuracy)
    # The grid's own score for its winner is biased upwards.
    both = [plan.design, start | {"t": best}]
    found, gridded = (
        matrix.accuracy
        for matrix in pbcm.compare_designs(2, FORGETTING, both, m=10_000, **OPTIONS).values()
    )
    assert found.value > gridded.value - 4 * np.hypot(found.se, gridded.se)
    assert plan.n_fits < 0.2 * 4 * 2000 * len(grid)


@pytest.mark.slow
def test_trials_move_between_lags_and_stay_whole(float32):
    start = {"t": [1, 8, 100], "n": [48, 6, 6]}
    plan = pbcm.optimize_design(0, FORGETTING, start, {"n": Simplex(3)}, **OPTIONS)
    n = plan.design["n"]
    assert plan.improved
    assert n.sum() == 60
    np.testing.assert_array_equal(n, n.round())
    moves = [n + 6 * (a - b) for a, b in itertools.permutations(np.eye(3), 2)]
    designs = [start | {"n": trials} for trials in [n, *moves] if trials.min() >= 0]
    found, *near = (
        matrix.accuracy
        for matrix in pbcm.compare_designs(1, FORGETTING, designs, m=10_000, **OPTIONS).values()
    )
    assert found.value > max(near).value - 4 * np.hypot(found.se, max(near).se)
