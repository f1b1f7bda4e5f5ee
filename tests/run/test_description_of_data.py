"""The data are described once, whatever the models' order, and BIC's N is right or refused."""

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pytest
from scipy import stats
from small_models import LAGS, RECALL, RETENTION, SPACE, power

import pbcm_jax as pbcm

QUIET = {"progress": False}
HEADS = np.random.default_rng(0).binomial(400, 0.5, 30)
FLIPPERS = {who: ({"n": 400}, heads) for who, heads in enumerate(HEADS)}


@pytest.fixture(autouse=True)
def in_this_process():
    with joblib.parallel_config(n_jobs=1):
        yield


def coins(n_trials=None, of_fair=None):
    def simulate(rng, params, design):
        return rng.binomial(design["n"], params.get("p", 0.5))

    def fair(design, heads):
        return {}, -stats.binom.logpmf(heads, design["n"], 0.5)

    def bent(design, heads):
        p = heads / design["n"]
        return {"p": p}, -stats.binom.logpmf(heads, design["n"], p)

    space = {"p": pbcm.Interval(0, 1)}
    return [
        pbcm.ExternalModel(simulate, {}, fit=fair, n_trials=of_fair, name="fair"),
        pbcm.ExternalModel(simulate, space, fit=bent, n_trials=n_trials, name="bent"),
    ]


def flips(models, **options):
    return pbcm.uninformed(0, models, {"n": 400}, m=20, **QUIET, **options)


@pytest.mark.parametrize("n_trials", [400, lambda design, data: design["n"]])
def test_external_models_give_their_n(n_trials):
    fits = pbcm.fit_group(coins(n_trials), FLIPPERS, **QUIET)
    exact = np.log(400) - 2 * stats.binom.logpmf(HEADS, 400, HEADS / 400)
    np.testing.assert_allclose(fits["bic"][fits["model"] == "bent"], exact)
    assert "400 observations" in flips(coins(n_trials)[::-1]).methods()


def test_n_may_depend_on_the_real_data_but_not_vary_between_replicates():
    models = coins(lambda design, data: data)
    assert flips(models, data=190).record.n_trials == 190
    assert flips(models).record.n_trials is None


@pytest.mark.parametrize(
    ("models", "cause"), [(coins(), "n_trials="), (coins(400, 40), "400 for bent, 40 for fair")]
)
def test_without_one_n_only_bic_is_refused(models, cause, tmp_path):
    people = dict(list(FLIPPERS.items())[:2])
    pbcm.informed_group(0, models, people, m=20, **QUIET).save(tmp_path / "group")
    group = pbcm.load(tmp_path / "group")
    for needs_n in group.random_effects, lambda: group[0].confusion("bic"):
        with pytest.raises(ValueError, match=cause):
            needs_n()
    assert "No BIC" in str(group)
    assert "observations" not in group[0].methods()
    assert "bent" in str(group.random_effects("aic"))
    table = pbcm.compare(0, models, {"n": 400}, 260, **QUIET)
    assert (table.best["bic"], table.best["aic"]) == (None, "bent")
    assert cause in " ".join(str(table).split())
    assert table.to_frame()["bic"].isna().all()


@pytest.mark.parametrize("wrong", [0, 2.5, [100, 100], "400", np.inf, True])
def test_n_trials_must_be_a_count(wrong):
    with pytest.raises(ValueError, match="n_trials must be one whole number"):
        coins(wrong)


@pytest.mark.slow
def test_binomial_and_poisson_rivals_in_either_order():
    rates = pbcm.Model(lambda p, d: pbcm.Poisson(power(p, d).mean), SPACE, name="a rate")
    one, other = (
        pbcm.informed(0, models, LAGS, RECALL, m=20, **QUIET)
        for models in ([RETENTION[0], rates], [rates, RETENTION[0]])
    )
    np.testing.assert_array_equal(one.gof, other.gof[::-1, :, ::-1])
    for result in one, other:
        with pytest.raises(ValueError, match="6 for a rate, 600 for power"):
            result.confusion("bic")
        seen = result.record.observation
        np.testing.assert_allclose(seen.scaled, np.array(RECALL) / 100)
        for name, fit in result.observed.items():
            curve = fit.params["a"] * np.array(LAGS["t"]) ** -fit.params["b"]
            np.testing.assert_allclose(seen.predicted[name], curve)


class Silent:
    """A user's distribution that does not say how many trials it describes."""

    def __init__(self, inner):
        self.sample, self.log_prob = inner.sample, inner.log_prob


@pytest.mark.slow
def test_a_users_class_takes_its_rivals_n_and_counts_values_only_if_they_are_no_counts():
    def fixed(inner, name):
        return pbcm.Model(lambda p, design: inner(), {}, name=name)

    def counts():
        return pbcm.Binomial(100, jnp.full(4, 0.5))

    built_in, own = fixed(counts, "built in"), fixed(lambda: Silent(counts()), "own")
    for models, n in ([built_in, own], 400), ([own, built_in], 400), ([own], None):
        assert pbcm.compare(0, models, {}, [50, 41, 62, 55], **QUIET).n_trials == n
    normal = fixed(lambda: Silent(pbcm.Normal(jnp.zeros(4), 1)), "normal")
    assert pbcm.parameter_recovery(jax.random.key(0), normal, {}, m=2, **QUIET).record.n_trials == 4
