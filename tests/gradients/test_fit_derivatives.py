"""The derivatives of a fit, against finite differences and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import digamma
from slopes_for_tests import QUICK, SOLVER, assert_matches_differences, differences, outputs

import pbcm_jax as pbcm
from pbcm_jax import Interval, Model, Ordered, Simplex

LAGS = np.array([1.0, 3, 6, 9, 12])


def retention_fit(x, data, top):
    """x holds shifts of a lag, two counts, n, a bound and a value that the model closes over."""

    def decay(p, d):
        return pbcm.Binomial(d["n"], p["a"] * jnp.exp(-p["b"] * d["t"] ** (1 + x[0])))

    model = Model(decay, {"a": Interval(0, top + x[1]), "b": Interval(0, 5)})
    design = {"t": LAGS + x[2] * np.array([1, 0, 2, 0, 0]), "n": 100 + x[3] * (data < 100)}
    return pbcm.fit(model, design, data + x[4] * np.array([0, 1, 0, 2, 0]), solver=SOLVER)


FACES = {
    "inside": (np.array([80.0, 60, 40, 26, 24]), 2.0),
    "bound": (np.array([94.0, 77, 40, 26, 24]), 0.9),
    "wall": (np.array([100.0, 77, 40, 16, 4]), 2.0),
}


@pytest.mark.slow
@pytest.mark.parametrize("face", FACES)
def test_binomial_in_a_box(face):
    fit = assert_matches_differences(lambda x: retention_fit(x, *FACES[face]), np.zeros(5))
    a, b = fit.params["a"], fit.params["b"]
    assert (a == 0.9) == (face == "bound")
    assert (a * np.exp(-b) > 1 - 1e-9) == (face == "wall")


@pytest.mark.slow
@pytest.mark.parametrize("face", FACES)
def test_second_derivatives(face):
    def values(x):
        return outputs(retention_fit(x, *FACES[face]))

    expected = differences(jax.jacrev(values), np.zeros(5), step=1e-2)
    np.testing.assert_allclose(jax.hessian(values)(np.zeros(5)), expected, rtol=1e-3, atol=1e-3)


def means(p, design):
    return pbcm.Normal(p["mu"], design["sd"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "slopes"),
    [
        # Columns: the four observations, then the lower and the upper bound.
        ([0.1, 0.3, 0.5, 0.7], np.eye(4, 6)),
        ([0.1, 0.6, 0.4, 0.7], [[1, 0, 0, 0, 0, 0], *[[0, 0.5, 0.5, 0, 0, 0]] * 2, np.eye(6)[3]]),
        ([-1, 0.3, 1.5, 1.2], np.eye(6)[[4, 1, 5, 5]]),
    ],
)
def test_ordered_means_follow_their_ties_and_bounds(data, slopes):
    def fit_at(x):
        model = Model(means, {"mu": Ordered(x[4], x[5], 4)})
        return pbcm.fit(model, {"sd": 0.5}, x[:4], solver=SOLVER)

    x = jnp.array([*data, 0.0, 1.0])
    assert_matches_differences(fit_at, x, jax.jacfwd)
    found = jax.jacfwd(lambda x: outputs(fit_at(x)))(x)
    np.testing.assert_allclose(found[1:], slopes, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("counts", [[30, 40, 30], [62, 36, 2]])
def test_multinomial_on_a_simplex(counts):
    def lapsing(p, design):
        return pbcm.Multinomial(100, (1 - design["lapse"]) * p["w"] + design["lapse"] / 3)

    def fit_at(x):
        data = np.array(counts) + x[1] * np.array([1, -1, 0]) + x[2] * np.array([0, 1, -1])
        model = Model(lapsing, {"w": Simplex(3)})
        return pbcm.fit(model, {"lapse": 0.2 + x[0]}, data, solver=SOLVER)

    fit = assert_matches_differences(fit_at, np.zeros(3))
    assert (fit.params["w"][2] == 0) == (counts[2] == 2)


@pytest.mark.slow
def test_poisson_with_infinite_bounds_and_a_fixed_value():
    def growth(p, design):
        return pbcm.Poisson(p["c"] + jnp.exp(p["b"][0] + p["b"][1] * design["x"]))

    def fit_at(x):
        spaces = {"b": Interval(-np.inf, np.inf, 2), "c": Interval(0, 5)}
        model = Model(growth, spaces, start={"b": 0.5}).fix(c=x[0])
        return pbcm.fit(model, {"x": x[1:4]}, x[4:], solver=SOLVER)

    assert_matches_differences(fit_at, [1, 0, 1, 2, 3, 9, 14])


@pytest.mark.slow
def test_categorical_and_its_codes():
    def choice(p, design):
        return pbcm.Categorical(jax.nn.softmax(p["beta"] * design["value"]))

    model, choices = Model(choice, {"beta": Interval(0, 10)}), jnp.array([0.0, 2, 1])
    values = np.array([[2.0, 1, 0], [0, 1, 2], [1.5, 1, 0]])

    def fit_at(x, choices=choices):
        return pbcm.fit(model, {"value": values + x[None]}, choices, solver=SOLVER)

    assert_matches_differences(fit_at, np.zeros(3))
    with pytest.raises(TypeError, match="codes, which have no gradient"):
        jax.grad(lambda choices: fit_at(jnp.zeros(3), choices).gof)(choices)


@pytest.mark.slow
def test_sequential():
    responses = {"response": [0, 0, 1, 1, 1, 0, 1, 1]}

    def learner(p, design):
        return pbcm.Sequential(
            lambda value, x: pbcm.Categorical(jax.nn.softmax(jnp.stack([0.0, p["beta"] * value]))),
            lambda value, x, response, _: value + design["rate"] * (x - value),
            0.0,
            design["cue"],
        )

    def fit_at(x):
        design = {"rate": x[0], "cue": x[1] + np.array([-1.0, 1, 1, 0, 1, 0, 1, 1])}
        model = Model(learner, {"beta": Interval(0, 20)})
        return pbcm.fit(model, design, responses, solver=SOLVER)

    assert_matches_differences(fit_at, [0.5, 0.1])


def ramp(p, design):
    return pbcm.Normal(p["slope"] * jnp.maximum(design["t"] - p["onset"], 0), 1.0)


@pytest.mark.slow
def test_rmsd_with_the_optimum_on_a_kink():
    model = Model(ramp, {"slope": Interval(0, 5), "onset": Interval(0, 4)})

    def fit_at(x):
        return pbcm.fit(model, {"t": x[:4]}, x[4:], gof="rmsd", solver=SOLVER)

    fit = assert_matches_differences(fit_at, [1, 2, 3, 4, 0.1, -0.8, 1.2, 1.9])
    assert fit.params["onset"] == pytest.approx(2, abs=1e-8)


@pytest.mark.slow
def test_least_absolute_deviations_with_weights_in_the_gof():
    def line(p, design):
        return pbcm.Normal(p["a"] + p["b"] * design["x"], 1.0)

    model = Model(line, {"a": Interval(-5, 5), "b": Interval(-5, 5)})

    def fit_at(x):
        def deviations(distribution, data):
            return x[10] * jnp.abs(distribution.mean - data).sum()

        solver = pbcm.ProjectedNewton(starts=4)
        return pbcm.fit(model, {"x": x[:5]}, x[5:10], gof=deviations, solver=solver)

    assert_matches_differences(fit_at, [0, 1, 2, 3, 4.5, 0.1, 1.4, 1.7, 3.9, 4.2, 1], step=1e-2)


@pytest.mark.slow
def test_gof_of_parameters_that_are_not_identified(precision):
    def product(p, design):
        return pbcm.Normal(p["a"] * p["b"] * design["x"], 1.0)

    model = Model(product, dict.fromkeys(["a", "b", "unused"], Interval(0, 3)))
    x, data = np.array([1.0, 2, 3]), jnp.array([1.5, 1.8, 3.9])

    @jax.jit
    def derivatives(data):
        def gradient(data):
            found = jax.grad(lambda y: pbcm.fit(model, {"x": x}, y, solver=QUICK).gof)(data)
            return found, found

        return jax.jacfwd(gradient, has_aux=True)(data)

    hessian, gradient = derivatives(data)
    residual_maker = np.eye(3) - np.outer(x, x) / (x @ x)
    tolerance = 1e-4 if precision == "float64" else 5e-3
    np.testing.assert_allclose(gradient, residual_maker @ data, atol=tolerance)
    np.testing.assert_allclose(hessian, residual_maker, atol=tolerance)


@pytest.mark.slow
def test_counts_of_zero_and_of_n_keep_their_slopes(float32):
    def rate(p, design):
        return pbcm.Binomial(jnp.full(3, 10), p["p"])

    model, k = Model(rate, {"p": Interval(0, 1)}), np.array([0.0, 10, 2])
    found = jax.jit(jax.jacrev(lambda k: outputs(pbcm.fit(model, {}, k, solver=QUICK))))(k)
    expected = -np.log(0.4 / 0.6) + digamma(k + 1) - digamma(10 - k + 1)
    np.testing.assert_allclose(found, [expected, np.full(3, 1 / 30)], rtol=2e-3)


@pytest.mark.slow
def test_an_infinite_slope_on_a_bound_spoils_nothing():
    def root(p, design):
        return pbcm.Binomial(20, jnp.stack([jnp.sqrt(p["theta"]), design["gain"] * p["q"]]))

    model = Model(root, dict.fromkeys(["q", "theta"], Interval(0, 1)))

    def fit_at(x):
        return pbcm.fit(model, {"gain": x[0]}, jnp.stack([0.0, x[1]]), solver=SOLVER)

    assert assert_matches_differences(fit_at, [0.8, 6], jax.jacfwd).params["theta"] == 0


def test_a_model_without_free_parameters():
    model = Model(lambda p, design: pbcm.Normal(design["mu"], 2.0), {})
    gof = jax.jit(jax.hessian(lambda mu: pbcm.fit(model, {"mu": mu}, 1.0).gof))
    assert gof(0.3) == pytest.approx(1 / 4)
