"""Every form of prior but Jeffreys'."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pbcm_jax as pbcm
from pbcm_jax import Binomial, Interval, Model, Ordered, Simplex

DESIGN = {"n": 10.0}
COUNT = 4000


def product(p, design):
    return Binomial(design["n"], p["a"] * p["b"])


def ignores(p, design):
    return Binomial(design["n"], 0.5)


PAIR = Model(product, {"a": Interval(0, 1), "b": Interval(0, 1)})
SHAPED = Model(ignores, {"v": Interval(-1, 3, 3), "o": Ordered(0, 2, 3), "s": Simplex(3)})


def draws(model, prior):
    keys = jax.random.split(jax.random.key(0), COUNT)
    return jax.device_get(jax.vmap(lambda key: pbcm.sample_prior(key, model, DESIGN, prior))(keys))


def follows(sample, distribution):
    return stats.kstest(sample, distribution.cdf).pvalue > 1e-4


def test_uniform_on_every_space(precision):
    drawn = draws(SHAPED, "uniform")
    assert drawn["o"].dtype == precision
    for i in range(3):
        assert follows(drawn["v"][:, i], stats.uniform(-1, 4))
        assert follows(drawn["o"][:, i], stats.beta(i + 1, 3 - i, scale=2))
        assert follows(drawn["s"][:, i], stats.beta(1, 2))
    np.testing.assert_allclose(drawn["s"].sum(axis=1), 1, atol=1e-6)


def test_spaces_fixed_values_and_vector_draws_mix():
    rows = np.array([[0.1, 0.2, 0.7], [0.5, 0.5, 0.0]])
    drawn = draws(SHAPED, {"v": Ordered(0, 1, 3), "o": [0, 1, 1], "s": rows})
    assert follows(drawn["v"][:, 2], stats.beta(3, 1))
    assert (drawn["o"] == [0, 1, 1]).all()
    np.testing.assert_array_equal(np.unique(drawn["s"], axis=0), rows)


def test_a_scalar_space_serves_a_vector_and_the_rest_are_uniform():
    drawn = draws(SHAPED, {"v": Interval(0, 0.5)})
    assert follows(drawn["v"].ravel(), stats.uniform(0, 0.5))
    assert follows(drawn["s"][:, 0], stats.beta(1, 2))


@pytest.mark.parametrize("form", [dict, pd.DataFrame])
def test_stacked_draws_keep_their_rows_whole(form):
    a = [0.1, 0.2, 0.3, 0.4]
    table = form({"b": [0.9, 0.8, 0.7, 0.6], "a": a})
    drawn = draws(PAIR, table.set_axis([7, 5, 3, 1]) if form is pd.DataFrame else table)
    np.testing.assert_allclose(drawn["a"] + drawn["b"], 1)
    assert stats.chisquare([(drawn["a"] == value).sum() for value in a]).pvalue > 1e-4


def test_a_function_is_renormalised_over_the_feasible_set():
    wide = Model(product, {"a": Interval(0, 4), "b": Interval(0.5, 0.5)})
    drawn = draws(wide, lambda key: {"a": 4 * jnp.sqrt(jax.random.uniform(key))})
    assert follows(drawn["a"], stats.beta(2, 1, scale=2))
    assert (drawn["b"] == 0.5).all()


@pytest.mark.slow
def test_the_infeasible_share_is_counted_and_replicates_do_not_depend_on_each_other():
    wide = Model(product, {"a": Interval(0, 4), "b": Interval(1, 1)})
    result = pbcm.parameter_recovery(0, wide, DESIGN, m=COUNT, progress=False)
    drawn = result.generating["product"]["a"]
    assert follows(drawn, stats.uniform())
    assert result.record.rejected.mean() == pytest.approx(3, abs=4 * np.sqrt(12 / COUNT))
    some = pbcm.parameter_recovery(0, wide, DESIGN, m=range(7, 4000, 3992), progress=False)
    np.testing.assert_array_equal(some.generating["product"]["a"], drawn[[7, 3999]])


@pytest.mark.slow
@pytest.mark.parametrize("by_name", [False, True])
def test_each_model_gets_its_own_prior(by_name):
    models = [PAIR, Model(product, PAIR.params, name="copy")]
    priors = [{"a": 0.25, "b": 1}, {"a": 0.75, "b": 1}]
    given = {"copy": priors[1], "product": priors[0]} if by_name else priors
    result = pbcm.uninformed(0, models, DESIGN, prior=given, m=1, progress=False)
    assert result.settings["priors"] == {
        "product": "a = 0.25, b = 1.0",
        "copy": "a = 0.75, b = 1.0",
    }
    assert result.generating["copy"]["a"] == 0.75


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ("flat", "'uniform', 'jeffreys'"),
        ({"c": 1}, "names 'c'"),
        ({"a": 2}, "outside Interval"),
        ({"a": Interval(0, np.inf)}, "infinite range"),
        ({"a": Ordered(0, 1, 2)}, "has shape"),
        ({"a": [0.1, 0.2], "b": [0.1, 0.2, 0.3]}, "different lengths"),
        ({"a": [0.1, np.nan]}, "missing or infinite in draw 1"),
        ({"a": np.full((4, 100), 0.5)}, "stacked along one first axis"),
        ({"a": []}, "has shape"),
        ({"a": ["0.1", "x"]}, "must hold numbers"),
        (lambda key: {"a": 0.5}, "no value for 'b'"),
        (lambda key: 0.5, "must be a dict"),
        ({"a": Interval(2, 3), "b": 1}, "no feasible parameters"),
    ],
)
def test_bad_priors_are_explained(prior, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pbcm.sample_prior(0, PAIR, DESIGN, prior)


@pytest.mark.parametrize(
    ("prior", "message"),
    [(["uniform"] * 3, "3 entries for 2 models"), ({"copy": "uniform"}, "one for each of")],
)
def test_a_run_needs_one_prior_or_one_for_each(prior, message):
    with pytest.raises(ValueError, match=message):
        pbcm.uninformed(0, [PAIR, Model(product, PAIR.params, name="copy")], DESIGN, prior=prior)
