"""Example 1 of Wagenmakers et al. (2004), and real data of the same design."""

import numpy as np
import pandas as pd
import pytest
from recomputed import assert_agrees, assert_criterion, mean, sd

import pbcm_jax as pbcm
from pbcm_jax import models

PAIR, DESIGN, M = [models.flmp(5, 5), models.lim(5, 5)], models.factorial_design(5, 5, 24), 5000
# Tables 1 and 2: the estimates of FLMP and of LIM.
PARTICIPANT_24 = [
    {"a": [0.01, 0.09, 0.51, 0.99, 1.00], "b": [0.13, 0.29, 0.43, 0.65, 0.79]},
    {"a": [0.00, 0.03, 0.49, 1.00, 0.99], "b": [0.11, 0.34, 0.46, 0.68, 0.85]},
]
PARTICIPANT_15 = [
    {"a": [0.09, 0.13, 0.59, 0.88, 0.90], "b": [0.21, 0.58, 0.88, 0.91, 0.94]},
    {"a": [0.00, 0.07, 0.72, 1.00, 0.97], "b": [0.15, 0.58, 0.96, 0.96, 0.99]},
]


def run(prior):
    return pbcm.uninformed(0, PAIR, DESIGN, prior=prior, m=M, progress=False)


def assert_advantage_of_flmp(result, *moments):
    for sample, (centre, spread) in zip(-result.delta, moments, strict=True):
        assert_agrees(mean(sample), centre, M)
        assert_agrees(sd(sample), spread, M)


@pytest.mark.slow
def test_participant_24_follows_flmp():
    result = run(PARTICIPANT_24)
    verdict = pbcm.Result.from_gof(result.gof, result.names, observed=[38.0, 141.6]).verdict()
    assert (verdict.decision, list(verdict.misfits)) == ("FLMP", [])


@pytest.mark.slow
def test_the_distributions_of_participant_24():
    # The recomputed figures are those of estimates kept 0.001 inside the bounds. FLMP's printed
    # 1.00, taken as exactly 1, leaves six cells with no noise, and moves the mean fits by 0.6.
    inside = [{k: np.clip(v, 0.001, 0.999) for k, v in own.items()} for own in PARTICIPANT_24]
    result = run(inside)
    assert_agrees(mean(-result.gof[0, :, 0]), "-37.5", M)
    assert_agrees(mean(-result.gof[0, :, 1]), "-145.5", M)
    assert_advantage_of_flmp(result, ("108", "8.4"), ("-21.8", "4.4"))


@pytest.mark.slow
def test_participant_15_follows_neither_model():
    result = run(PARTICIPANT_15)
    assert_advantage_of_flmp(result, ("25.9", "7.2"), ("-23.3", "5.7"))
    verdict = pbcm.Result.from_gof(result.gof, result.names, observed=[56.7, 59.5]).verdict()
    assert verdict.decision == "neither"


def test_uninformed():
    result = run({"a": pbcm.Ordered(0, 1, 5), "b": pbcm.Ordered(0, 1, 5)})
    assert_advantage_of_flmp(result, ("36.6", "17.6"), ("-10.5", "5.4"))
    assert_agrees(result.confusion()["FLMP", "FLMP"], "0.999", M)
    assert_agrees(result.confusion()["LIM", "LIM"], "0.985", M)
    assert_criterion(result.pair("LIM", "FLMP"), 3)
    assert_agrees(result.confusion("optimal").accuracy, "0.998", M)


def test_five_real_participants(shared):
    table = pd.read_csv(shared / "audiovisual_5x5_dtu" / "counts.csv").fillna(0)
    counts = table.pivot(index="subject", columns=["auditory", "visual"], values="k")
    data = counts[list(zip(DESIGN["auditory"], DESIGN["visual"], strict=True))].to_numpy()
    flmp, lim = (pbcm.fit_many(model, DESIGN, data, progress=False) for model in PAIR)
    assert flmp.ok.all()
    assert lim.ok.all()
    assert flmp.gof == pytest.approx([47.34, 32.99, 53.38, 46.91, 42.81], abs=0.005)
    assert lim.gof == pytest.approx([60.35, 105.40, 78.62, 106.72, 121.81], abs=0.005)
    first = np.r_[flmp.params["a"][0], flmp.params["b"][0]]
    logits = [-3.31, -2.29, -1.52, 2.46, 3.21, -2.97, 0.84, 2.91, 3.58, 3.83]
    assert np.log(first / (1 - first)) == pytest.approx(logits, abs=0.006)
