"""A run's own data sets, drawn again."""

import jax
import numpy as np
import pytest
from scipy import stats
from small_models import LAGS, RECALL, RETENTION, SPACE, exponential, recall_run

import pbcm_jax as pbcm

POWER = RETENTION[0]


def assert_are_the_runs(result, data, rows=slice(None)):
    a, b = (result.fitted["power"]["power"][name][rows, None] for name in "ab")
    nll = -stats.binom.logpmf(data, 100, a * np.array(LAGS["t"]) ** -b).sum(axis=1)
    np.testing.assert_allclose(nll, result.gof[0, rows, 0], atol=1e-9)


def test_from_every_kind_of_result(tmp_path):
    recall_run(2**40 + 3, m=range(100, 300, 2)).save(tmp_path / "shard")
    for result in (
        pbcm.load(tmp_path / "shard"),
        pbcm.uninformed(1, RETENTION, LAGS, m=100, progress=False),
        pbcm.informed_group(2, RETENTION, {"é": (LAGS, RECALL)}, m=100, progress=False)["é"],
    ):
        assert_are_the_runs(result, pbcm.resimulate(result, POWER))


def test_misclassified_data_sets_can_be_inspected():
    result = recall_run(m=range(1000, 3000))
    wrong = result.delta[0] > 0
    data = pbcm.resimulate(result, POWER, wrong)
    assert len(data) > 0
    assert_are_the_runs(result, data, wrong)
    assert_are_the_runs(result, pbcm.resimulate(result, POWER, [1005, 1002]), [5, 2])
    assert pbcm.resimulate(result, POWER, wrong & False).shape == (0, 6)
    with pytest.raises(ValueError, match="between 1,000 and 2,999"):
        pbcm.resimulate(result, POWER, [5])


def test_another_model_is_refused_and_a_respelt_one_is_not():
    def power(p, design):
        return pbcm.Binomial(design["n"], p["a"] / design["t"] ** p["b"])

    result = recall_run()
    assert_are_the_runs(result, pbcm.resimulate(result, pbcm.Model(power, SPACE)))
    with pytest.raises(ValueError, match="does not give the data that the run drew"):
        pbcm.resimulate(result, pbcm.Model(exponential, SPACE, name="power"))
    with pytest.raises(ValueError, match="no model is called"):
        pbcm.resimulate(result, POWER.fix(a=1))
    with pytest.raises(ValueError, match="keep_params=True"):
        pbcm.resimulate(recall_run(keep_params=False), POWER)
    with jax.enable_x64(False), pytest.raises(ValueError, match="JAX_ENABLE_X64=1"):
        pbcm.resimulate(result, POWER)


def test_a_predictive_check_is_two_sided_and_counts_ties():
    result = recall_run()
    data = pbcm.resimulate(result, POWER)
    check = pbcm.predictive_check(result, POWER, lambda design, counts: counts / design["n"])
    smaller = np.minimum((data <= RECALL).sum(axis=0), (data >= RECALL).sum(axis=0))
    np.testing.assert_array_equal(check.p, np.minimum(2 * (smaller + 1) / 201, 1))
    assert "statistic[5]" in str(check)
    assert pbcm.predictive_check(result, POWER, lambda design, counts: 1).p == 1
    survey = pbcm.uninformed(1, RETENTION, LAGS, data=RECALL, m=9)
    assert "Prior predictive" in str(pbcm.predictive_check(survey, POWER, lambda _, y: y[0]))
    with pytest.raises(ValueError, match="needs fits to real data"):
        pbcm.predictive_check(pbcm.uninformed(1, RETENTION, LAGS, m=9), POWER, len)
