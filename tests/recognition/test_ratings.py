"""The rating models: their formulas, 459 real ROCs, and the figure."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pbcm_jax as pbcm
from pbcm_jax import models

QUIET = {"progress": False}
DESIGN = {"n": [60, 40]}


def chances(model, **params):
    return np.asarray(model.distribution(params, {"n": np.ones(2)}).p)


def masses(criteria, mu=0, sigma=1):
    return -np.diff(stats.norm.sf([-np.inf, *criteria, np.inf], mu, sigma))


@pytest.mark.parametrize("criteria", [[0.0], [-1, 0.2, 0.2, 1.5], [-2, -1, 0, 1, 2, 9, 12]])
def test_the_formulas_hold_far_into_the_tails(criteria):
    k, shared = len(criteria) + 1, {"criteria": criteria}
    for model, params, old in [
        (models.equal_variance(k), {"mu": 1}, masses(criteria, 1)),
        (models.unequal_variance(k), {"mu": 1, "sigma": 2}, masses(criteria, 1, 2)),
        (
            models.dual_process(k),
            {"mu": 1, "recollection": 0.3},
            0.7 * masses(criteria, 1) + 0.3 * np.eye(k)[-1],
        ),
        (
            models.mixture_detection(k),
            {"mu": [0.5, 2], "attention": 0.7},
            0.3 * masses(criteria, 0.5) + 0.7 * masses(criteria, 2),
        ),
    ]:
        np.testing.assert_allclose(
            chances(model, **shared, **params), [old, masses(criteria)], rtol=1e-9
        )


def test_two_high_thresholds():
    states = {"Do": 0.6, "Dn": 0.5, "g": 0.3, "do": 0.2, "dn": 0.1, "go": 0.7, "gn": 0.4}
    guess = np.r_[
        0.7 * np.array([0.6 * 0.25, 0.6 * 0.75, 0.4]), 0.3 * np.array([0.7, 0.3 * 0.75, 0.3 * 0.25])
    ]
    old, new = [0, 0, 0, 0.8 * 0.1, 0.2, 0.8 * 0.9], [0.9 * 0.9, 0.1, 0.9 * 0.1, 0, 0, 0]
    found = chances(
        models.two_high_threshold(6), **states, detected=[0.1, 0.9], guessed=[0.75, 0.25]
    )
    np.testing.assert_allclose(
        found, [0.6 * np.array(old) + 0.4 * guess, 0.5 * np.array(new) + 0.5 * guess]
    )
    for k in 2, 3, 4, 5, 9:
        model = models.two_high_threshold(k)
        p = chances(model, **{name: space.project(0.4) for name, space in model.params.items()})
        assert p.shape == (2, k)
        assert p.min() > 0
        np.testing.assert_allclose(p.sum(axis=1), 1)


@pytest.mark.slow
def test_trials_and_counts_give_the_same_data_and_figure():
    counts = np.array([[4, 6, 15, 35], [20, 12, 7, 1]])
    wide = pd.DataFrame([counts.ravel()], columns=[*"abcdefgh"])
    design, data = pbcm.from_table(wide, counts=[[*"abcd"], [*"efgh"]])
    np.testing.assert_array_equal(data, counts)
    np.testing.assert_array_equal(design["n"], DESIGN["n"])
    trials = pd.DataFrame(
        np.argwhere(counts).repeat(counts.ravel(), axis=0), columns=["new", "rating"]
    )
    flipped = pbcm.from_table(
        trials.assign(studied=trials["new"] == 0),
        {"old": "studied"},
        response="rating",
        labels={"rating": [0, 1, 2, 3]},
    )
    rivals = [models.unequal_variance(4), models.dual_process(4)]
    result = pbcm.informed(0, rivals, *flipped, m=20, uncertainty="none", **QUIET)
    dots, normal, _, dual, *_ = pbcm.plot.roc(result).lines
    np.testing.assert_allclose(
        dots.get_xydata().T, [[1 / 40, 8 / 40, 20 / 40], [35 / 60, 50 / 60, 56 / 60]]
    )
    assert dual.get_ydata().min() == pytest.approx(
        result.observed["dual process"].params["recollection"], abs=1e-6
    )
    x, y = pbcm.plot.roc(result, z=True).lines[1].get_xydata().T
    fit, inside = result.observed["unequal variance"].params, np.abs(x) < 2
    assert fit["mu"] > 1
    np.testing.assert_allclose(y[inside], (x[inside] + fit["mu"]) / fit["sigma"], atol=1e-3)


@pytest.fixture
def real(shared):
    table = pd.read_csv(shared / "roc6_klauer_kellen2015" / "counts.csv")
    columns = [list(table.filter(like=kind)) for kind in ("OLD_", "NEW_")]
    return pbcm.from_table(table, participant="id", counts=columns)


@pytest.mark.long
def test_the_summed_fits_to_459_people(real):
    kinds = (
        models.unequal_variance,
        models.dual_process,
        models.mixture_detection,
        models.two_high_threshold,
    )
    fits = pbcm.fit_group([kind(6) for kind in kinds], real, **QUIET)
    rows = np.concatenate([data for _, data in real.values()])
    saturated = sum(stats.multinomial.logpmf(row, row.sum(), row / row.sum()) for row in rows)
    sums = 2 * (fits.groupby("model")["gof"].sum() + saturated)
    assert (fits["status"] == "converged").all()
    assert sums["unequal variance"] == pytest.approx(1820.568, abs=1)
    assert sums["dual process"] == pytest.approx(2074.188, abs=1)
    assert sums["mixture"] < 1345.595 + 1
    assert sums["two high thresholds"] <= 1991.709


def test_old_must_be_coded_as_0_and_1():
    with pytest.raises(ValueError, match="1 for rows of old"):
        pbcm.fit(models.equal_variance(2), DESIGN | {"old": [1, 2]}, [[10, 50], [30, 10]])
