import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recomputed import assert_criterion
from scipy import stats

import pbcm_jax as pbcm
from pbcm_jax import Binomial, Interval, Model, Multinomial, Normal, Ordered, Simplex
from pbcm_jax.core.integration.unconstrained import Unconstrained
from pbcm_jax.models import factorial_design, fair_coin, flmp, lim, unfair_coin

DESIGN = {"n": 100.0}
KEYS = jax.random.split(jax.random.key(0), 4000)


def follows(sample, distribution):
    return stats.kstest(sample, distribution.cdf).pvalue > 1e-4


@pytest.mark.slow
def test_a_rate_is_arcsine_on_its_feasible_set_whatever_else_is_drawn():
    def run(m):
        model = unfair_coin(theta=Interval(0, 2))
        return pbcm.parameter_recovery(1, model, DESIGN, prior="jeffreys", m=m, progress=False)

    result = run(8000)
    theta = result.generating["unfair"]["theta"]
    assert follows(theta, stats.arcsine())
    assert len(np.unique(theta)) > 0.98 * len(theta)  # Not a resample of a small pool.
    some = run(range(3, 8000, 7996)).generating["unfair"]["theta"]
    np.testing.assert_array_equal(some, theta[[3, 7999]])
    found = result.settings["jeffreys"]["unfair"]
    assert found["infeasible"] == pytest.approx(0.5, abs=0.07)
    assert found["memory"] <= 0.1
    assert not found["caveat"]


@pytest.mark.slow
def test_ordered_and_simplex_spaces():
    def three_rows(p, design):
        binary = jnp.stack([p["o"], 1 - p["o"], jnp.zeros(2)], axis=1)
        return Multinomial(design["n"], jnp.vstack([binary, p["s"]]))

    model = Model(three_rows, {"o": Ordered(0, 1, 2), "s": Simplex(3)})
    drawn = jax.vmap(lambda key: pbcm.sample_prior(key, model, DESIGN, "jeffreys"))(KEYS)
    for i in range(2):
        assert follows(stats.arcsine.cdf(drawn["o"][:, i]), stats.beta(1 + i, 2 - i))
    for i in range(3):
        assert follows(drawn["s"][:, i], stats.beta(0.5, 1))


def test_the_chart_inverts_on_every_space():
    spaces = {
        "box": Interval([0, 2, -np.inf, -np.inf, 1], [5, 2, 3, np.inf, np.inf]),
        "fixed": Ordered(1, 1, 2),
        "ordered": Ordered(0, np.inf, 2),
        "simplex": Simplex(3),
    }
    values = [[4, 2, -7, -9, 30], [1, 1], [0.5, 8], [0.2, 0.7, 0.1]]
    params = {name: np.array(value, float) for name, value in zip(spaces, values, strict=True)}

    @jax.jit
    def round_trip(params):
        transform = Unconstrained(spaces)
        return transform.params(transform.logits(transform.near(params, 1e-9))[0])

    jax.tree.map(np.testing.assert_allclose, round_trip(params), params)


def test_a_model_without_free_parameters_gives_its_point():
    assert pbcm.sample_prior(0, fair_coin(), DESIGN, "jeffreys")["theta"] == 0.5


def test_a_gradient_through_a_draw_is_an_error():
    def draw(n):
        return pbcm.sample_prior(0, unfair_coin(), {"n": n}, "jeffreys")["theta"]

    with pytest.raises(TypeError, match="has no gradient"):
        jax.eval_shape(jax.grad(draw), 10.0)


@pytest.mark.parametrize(
    ("fn", "upper", "message"),
    [
        (lambda p, d: Normal(0.0, p["x"]), 5, "without limit towards the lower bound of 'x'"),
        (lambda p, d: pbcm.Poisson(p["x"]), np.inf, "without limit towards the upper bound of 'x'"),
        (lambda p, d: Binomial(5, 0.5 + jnp.sqrt(0 * p["x"])), 1, "derivatives are NaN"),
        (lambda p, d: Binomial(5, 2 + p["x"]), 1, "almost no parameters are both feasible"),
    ],
)
def test_priors_that_do_not_exist_are_refused(fn, upper, message):
    with pytest.raises(ValueError, match=message):
        pbcm.sample_prior(0, Model(fn, {"x": Interval(0, upper)}), {}, "jeffreys")


def test_singular_information_names_only_the_parameters_involved(precision):
    def redundant(p, design):
        return Binomial(10, p["a"] * p["b"] * jnp.exp(-p["c"] * design["t"]))

    model = Model(redundant, dict.fromkeys("abc", Interval(0, 1)))
    with pytest.raises(ValueError, match="singular everywhere, since 'a' and 'b' can change"):
        pbcm.sample_prior(0, model, {"t": [1, 2, 3, 4]}, "jeffreys")


@pytest.mark.slow
def test_under_jit_draws_are_right_or_nan():
    @jax.jit
    def draws(n):
        return jax.vmap(lambda key: pbcm.sample_prior(key, unfair_coin(), {"n": n}, "jeffreys"))(
            KEYS
        )

    assert follows(draws(10.0)["theta"], stats.arcsine())
    assert np.isnan(draws(0.0)["theta"]).all()  # No trials, no information.


def two_by_eight(prior, **form):
    design = factorial_design(2, 8, 24, unimodal=False)
    models = [model(2, 8, **form) for model in (flmp, lim)]
    return pbcm.uninformed(0, models, design, prior=prior, m=1500, progress=False)


def assert_lims_errors(result, rule, expected):
    """The expected rates come from 4,000 replicates of independent code."""
    se = np.sqrt(expected * (1 - expected) * (1 / 1500 + 1 / 4000))
    assert np.asarray(result.confusion(rule))[1, 0] == pytest.approx(expected, abs=4 * se)


@pytest.mark.slow
def test_error_rates_of_the_2_by_8_design():
    result = two_by_eight("jeffreys", ordered=True, identified=True)
    assert_lims_errors(result, "nominal", 0.28)
    assert_lims_errors(result, [1.88, 0], 0.029)
    assert_criterion(result, -4)
    assert "chain" in str(result)


@pytest.mark.long
def test_the_same_without_order_constraints():
    result = two_by_eight("jeffreys", identified=True)
    assert_lims_errors(result, "nominal", 0.33)
    assert_criterion(result, -5)


@pytest.mark.slow
def test_the_same_under_a_uniform_prior():
    assert_lims_errors(two_by_eight("uniform", ordered=True), "nominal", 0.43)
