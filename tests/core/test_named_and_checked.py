"""`named`, a model's look at real data, and data that several models share."""

import numpy as np
import pytest
from scipy import stats
from small_models import RATE, rate

import pbcm_jax as pbcm


def toss(rng, params, design):
    return rng.binomial(design["n"], params["p"])


def log_prob(params, design, data):
    return stats.binom.logpmf(data, design["n"], params["p"])


EXTERNAL = pbcm.ExternalModel(toss, RATE.params, log_prob=log_prob)


def refuse(model, given):
    raise ValueError(f"{model.name} saw {[data.tolist() for _, data in given.values()]}")


def test_named_keeps_everything_else():
    def check(model, design):
        if design["n"].min() < 10:
            raise ValueError(f"{model.name} needs more trials")

    model = pbcm.Model(rate, RATE.params, fitter=lambda d, k: {"p": k / d["n"]}, check=check)
    other = model.named("coin")
    assert (model.name, other.name, other.has_fitter) == ("rate", "coin", True)
    assert other.start_for({"n": 10}, 3) == {"p": 0.3}
    assert pbcm.Model(rate, RATE.params, start={"p": 0.2}).named("coin").start == {"p": 0.2}
    with pytest.raises(ValueError, match="^two coins needs more"):
        pbcm.fit(model.vary("p", "k", 2).named("two coins"), {"n": 5, "k": [0, 1]}, [1, 2])
    with pytest.raises(TypeError, match="name must be some text"):
        model.named(" ")


def test_an_external_model_can_be_named():
    assert isinstance(EXTERNAL.named("coin"), pbcm.ExternalModel)
    sure = EXTERNAL.named("coin").fix(p=1).named("heads")
    assert (sure.name, pbcm.simulate(0, sure, {}, {"n": 7})) == ("heads", 7)


def test_check_data_survives_and_sees_whole_counts_in_any_order_of_models():
    model = pbcm.Model(rate, RATE.params, check_data=refuse)
    design, data = {"n": [100, 100], "k": [0, 1]}, np.array([0.29, 0.57]) * 100
    derived = model.vary("p", "k", 2).fix(p=[0.2, 0.4]).named("mine")
    for models in [derived, EXTERNAL], [EXTERNAL, derived]:
        with pytest.raises(ValueError, match=r"mine saw \[\[\[29.0, 57.0\]\]\]"):
            pbcm.informed(0, models, design, data, progress=False)


@pytest.mark.slow
def test_an_external_rival_gets_whole_counts():
    table = pbcm.fit_group([RATE, EXTERNAL], {"a": ({"n": 100}, 0.29 * 100)}, progress=False)
    np.testing.assert_allclose(table["gof"], -stats.binom.logpmf(29, 100, 0.29), atol=1e-5)
