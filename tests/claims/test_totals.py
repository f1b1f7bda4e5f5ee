"""A group's total holds its level, or gives no verdict."""

from dataclasses import replace

import calibration
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from small_models import LAGS, RETENTION, recall_run

import pbcm_jax as pbcm

COINS = [pbcm.models.fair_coin(), pbcm.models.unfair_coin()]


@pytest.fixture(scope="module")
def tossers():
    heads = np.random.default_rng(0).binomial(100, 0.57, 60)
    people = {i: ({"n": 100}, count) for i, count in enumerate(heads)}
    return pbcm.informed_group(0, COINS, people, m=400, progress=False)


@pytest.mark.slow
def test_sixty_unfair_coins_are_unfair(tossers):
    verdict = tossers.total.verdict()
    assert verdict.decision == "unfair"
    assert abs(verdict.p_values["unfair"] - 0.5) < 3.5 * verdict.p_errors["unfair"]
    assert tossers.total.cox()["unfair"].p_value > 0.2
    assert "corrected for the bias" in " ".join(str(tossers).split())
    assert "corrected" in pbcm.plot.differences(tossers.total).get_xlabel()
    plt.close()


@pytest.mark.slow
def test_any_part_of_a_group_is_corrected_too(tossers, tmp_path):
    total = pbcm.GroupResult({i: tossers[i] for i in range(40)}).total
    total.save(tmp_path / "total")
    assert total.verdict().decision == "unfair"
    assert str(pbcm.load(tmp_path / "total")) == str(total)
    assert total.pair("unfair", "fair").verdict().p_values == total.verdict().p_values


def test_a_hand_built_total_gives_no_verdict():
    group = pbcm.GroupResult({key: recall_run(key) for key in range(3)})
    for test in "verdict", "williams", "cox", "landscape":
        with pytest.raises(ValueError, match="cannot be tested.*informed_group"):
            getattr(group.total, test)()
    assert "Verdict:" not in str(group)
    assert "Choose" not in str(group)
    assert "exponential for 3" in str(group)


def test_sums_over_a_prior_need_no_correction():
    def run(key):
        return pbcm.uninformed(key, RETENTION, LAGS, data=[62, 54, 50, 48, 46, 44], progress=False)

    total = pbcm.GroupResult({key: run(key) for key in range(3)}).total
    verdict = total.verdict()
    assert verdict.p_values["power"] == ((total.delta[0] >= verdict.delta).sum() + 1) / 1001
    assert np.isnan(verdict.adequacy["power"])


def test_runs_that_share_a_key_are_refused():
    runs = {who: recall_run(data=[94, 77, 40, 26, 24, who]) for who in (15, 16)}
    with pytest.raises(ValueError, match="15 and 16 were run with the same key"):
        pbcm.GroupResult(runs)


@pytest.mark.slow
@pytest.mark.parametrize("uncertainty", ["nonparametric", "parametric", "none"])
def test_the_correction_does_not_depend_on_the_uncertainty(uncertainty):
    people = {i: ({"n": 100}, 50 + i % 12) for i in range(24)}
    group = pbcm.informed_group(0, COINS, people, uncertainty=uncertainty, progress=False)
    verdict = group.total.verdict()
    # Each round adds 1/2 per person to delta, so the corrected mean is the observed delta.
    assert abs(verdict.p_values["unfair"] - 0.5) < 3.5 * verdict.p_errors["unfair"]


@pytest.mark.slow
def test_tied_fits_stay_tied():
    pair = calibration.PAIRS["counts, nested at a bound"]
    people = {0: (pair.design, [0, 8, 10, 11]), 1: (pair.design, [0, 2, 11, 16])}
    for key in range(6):
        total = pbcm.informed_group(key, pair.models, people, m=300, progress=False).total
        assert (total.verdict().delta, total.verdict().p_values["proportional"]) == (0, 1)
        assert total.landscape().representativeness().tail["proportional"] > 0.05


@pytest.mark.slow
def test_a_quick_calibration_study():
    results = calibration.pool(0, calibration.PAIRS["counts, non-nested"], 0, 200, 99)
    alone, together = (calibration.rejections(results, size, 200) for size in (1, 40))
    assert (alone[:, :, 0].mean(axis=0) <= 0.08).all()
    assert (together[:, :, 0].mean(axis=0) <= 0.08).all()
    assert together[:, 0, 1].mean() > 0.95


@pytest.mark.slow
def test_a_model_that_fits_real_recognition_data_is_not_doubted(shared):
    models = [pbcm.models.unequal_variance(6), pbcm.models.dual_process(6)]
    table = pd.read_csv(shared / "roc6_klauer_kellen2015" / "counts.csv")
    counts = table[table.exp == "Jang_2009"].iloc[:, 2:].to_numpy().reshape(-1, 2, 6)
    people = {i: ({"n": rows.sum(axis=1)}, rows) for i, rows in enumerate(counts)}
    total = pbcm.informed_group(0, models, people, m=100, progress=False).total
    seen, verdict = total.record.observation, total.verdict()
    name = "unequal variance"
    assert stats.chi2.sf(seen.deviance[name], seen.df[name]) == pytest.approx(0.18, abs=0.02)
    assert name not in verdict.rejected + verdict.misfits


@pytest.mark.slow
@pytest.mark.parametrize("as_a_fold", [False, True])
def test_a_truth_on_a_bound_is_kept_and_one_beyond_it_rejected(as_a_fold):
    def agreement(p, design):
        return pbcm.Binomial(design["n"], p["p"] ** 2 + (1 - p["p"]) ** 2)

    pair, name = calibration.PAIRS["an inequality"], "at least chance"
    if as_a_fold:
        free = pair.models[1]
        pair = pair._replace(models=[pbcm.Model(agreement, free.params, name=name), free])
    # Chance itself, in its exact proportions. Its summed G² is then at the middle of its law.
    typical = stats.binom.ppf((np.arange(150) + 0.5) / 150, 50, 0.5)
    people = {i: (pair.design, count) for i, count in enumerate([*typical, *typical[::5] - 3])}
    group = pbcm.informed_group(0, pair.models, people, m=199, keep_params=False, progress=False)
    true, false = (
        pbcm.GroupResult({i: group[i] for i in part}).total.verdict()
        for part in (range(150), range(150, 180))
    )
    for p in true.p_values[name], true.adequacy[name]:
        assert p == pytest.approx(0.5, abs=0.2)
    assert false.rejected == [name]
    assert false.adequacy[name] < 0.05


@pytest.mark.slow
def test_tied_rates_are_not_taken_for_disorder():
    spaces = {"ordered": pbcm.Ordered(0, 1, 2), "free": pbcm.Interval(0, 1, 2)}
    models = [pbcm.Model(calibration.rate, {"p": spaces[name]}, name=name) for name in spaces]
    # Equal rates, whose differences are in their exact proportions.
    many = np.random.default_rng(0).binomial(40, 0.6, (150 * 200, 2))
    typical = many[np.argsort(many[:, 0] - many[:, 1], stable=True)[100::200]]
    people = {i: ({"n": 40}, counts) for i, counts in enumerate(typical)}
    group = pbcm.informed_group(0, models, people, m=199, keep_params=False, progress=False)
    verdict = group.total.verdict()
    for p in verdict.p_values["ordered"], verdict.adequacy["ordered"]:
        assert p == pytest.approx(0.5, abs=0.2)


def test_winning_every_sum_is_not_containing():
    rng, results = np.random.default_rng(0), {}
    for who in range(40):
        gof = 10 + rng.normal([[[0, -0.4]], [[3, 0]]], [0, 0.5], (2, 200, 2))
        result = pbcm.Result.from_gof(gof, ["power", "floored"], observed=[10, 9.6], measure="nll")
        rounds = np.stack([gof, gof], axis=2)
        doubled = {"double_gof": rounds, "double_deviance": np.full((2, 200, 2), np.nan)}
        settings = result.settings | {"kind": "informed"}
        results[who] = pbcm.Result(replace(result.record, settings=settings, **doubled))
    total = pbcm.GroupResult(results).total
    assert (total.delta > 0).all()
    assert total.verdict().decision == "power"
    assert "fits whatever" not in " ".join(str(total.verdict()).split())


@pytest.mark.slow
def test_a_floor_does_not_make_an_exponential_contain_a_power_curve():
    pair = calibration.PAIRS["counts, non-nested"]
    pair = pair._replace(models=[pair.models[0], calibration.PAIRS["counts, nested"].models[1]])
    total = pbcm.GroupResult(dict(enumerate(calibration.pool(0, pair, 0, 40, 99)))).total
    assert total.verdict().decision == "power"
    assert "fits whatever" not in " ".join(str(total.verdict()).split())


@pytest.mark.long
def test_dual_process_is_kept_under_equal_variance():
    models = [pbcm.models.dual_process(6), pbcm.models.unequal_variance(6)]
    truth = {"criteria": np.linspace(-0.5, 1.7, 5), "mu": 1.2, "recollection": 0}
    pair = calibration.Pair(models, [truth], {"n": np.array([100, 100])}, "parametric")
    total = pbcm.GroupResult(dict(enumerate(calibration.pool(0, pair, 0, 150, 199)))).total
    verdict = total.verdict()  # The sample is stratified, so it is typical of the truth.
    for p in verdict.p_values["dual process"], verdict.adequacy["dual process"]:
        assert 0.2 < p < 0.8
