"""Estimates on a bound, parameters that no data could identify, and what AIC and BIC count."""

import io

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from small_models import LAGS, RECALL, RETENTION

import pbcm_jax as pbcm
from pbcm_jax import Interval, models

QUIET = {"progress": False}
RATINGS = {"n": [60, 60]}, [[6, 7, 12, 35], [30, 17, 8, 5]]


def counted(table):
    return ((table["aic"] - 2 * table["gof"]) / 2).round(9).tolist()


@pytest.mark.slow
def test_bounds_plateaus_and_each_ones_own_design():
    people = {
        "Murdock": (LAGS, RECALL),
        "inside": (LAGS, [70, 57, 42, 31, 23, 13]),
        "one lag": (LAGS | {"n": [0, 0, 100, 0, 0, 0]}, [0, 0, 40, 0, 0, 0]),
        "forgetful": (LAGS, [0] * 6),
    }
    table = pbcm.fit_group([models.exponential()], people, **QUIET)
    assert table["on_bound"].tolist()[:2] == [True, False]
    assert table["identified"].tolist() == [True, True, False, False]
    assert table["note"].tolist()[:2] == ["On a bound: a.", ""]
    assert table["note"][2].endswith("Not identified: a, b.")
    assert counted(table) == [2, 2, 1, 2]  # Other data would have identified the last one's.


@pytest.mark.slow
def test_seven_parameters_for_six_free_cells():
    model = models.two_high_threshold(4)
    table = pbcm.fit_group([model], {0: RATINGS, 1: (RATINGS[0], [[0, 0, 0, 60]] * 2)}, **QUIET)
    assert model.n_params == 7
    assert not table["identified"].any()
    np.testing.assert_allclose(table["bic"], 2 * table["gof"] + 6 * np.log(120))

    saved = pd.read_csv(io.StringIO(table.to_csv(index=False)))
    assert pbcm.sample_prior(0, model, RATINGS[0], saved)["g"] in saved["g"].to_numpy()


@pytest.mark.slow
def test_a_tree_that_vary_leaves_open():
    lines = ["old hit D", "old hit (1-D)*g", "old miss (1-D)*(1-g)", "new fa g", "new cr 1-g"]
    tree = models.tree("\n".join(["title", *lines]))
    varied = tree.vary("D", "list", 2).vary("g", "list", 2)
    counts = [40, 10, 15, 35], [30, 20, 0, 0]  # The second list has no new items.
    data = np.array(
        [
            models.tree_data(tree, dict(zip(["hit", "miss", "fa", "cr"], own, strict=True)))[1]
            for own in counts
        ]
    )
    design = {"list": [0, 1], "n": data.sum(axis=-1)}
    table = pbcm.fit_group([varied], {0: (design, data)}, **QUIET)
    assert table["note"][0].endswith("Not identified: D[1], g[1].")
    assert counted(table) == [3]


@pytest.mark.slow
def test_a_likelihood_that_is_not_built_in():
    def shifted(p, design):
        times = dist.Exponential(p["a"] * p["b"]).expand([12])
        return dist.TransformedDistribution(times, dist.transforms.AffineTransform(p["shift"], 1))

    space = {"a": Interval(0.1, 5), "b": Interval(0.1, 5), "shift": Interval(-1, 0)}
    data = np.random.default_rng(0).exponential(size=12)
    table = pbcm.fit_group([pbcm.Model(shifted, space)], {0: ({}, data)}, **QUIET)
    assert table["note"][0].endswith("Not identified: a, b.")
    assert counted(table) == [2]


@pytest.mark.slow
def test_an_edge_that_shares_its_slope_still_counts():
    def shifted(p, design):
        times = dist.Exponential(1 / (p["mean"] - p["shift"])).expand([12])
        return dist.TransformedDistribution(times, dist.transforms.AffineTransform(p["shift"], 1))

    model = pbcm.Model(shifted, {"shift": Interval(-1, 0.4), "mean": Interval(0.5, 5)})
    data = np.random.default_rng(0).exponential(size=12)
    table = pbcm.fit_group([model], {0: ({}, data)}, **QUIET)
    assert table["identified"].all()
    assert counted(table) == [2]


@pytest.mark.slow
def test_a_threshold_has_no_slope_and_still_counts():
    def step(p, x):
        return pbcm.Binomial(20, jnp.where(x > p["c"], p["high"], 0.5))

    space, answer = {"c": Interval(0, 6), "high": Interval(0, 1)}, {"c": 3.5, "high": 0.9}
    model = pbcm.Model(step, space, fitter=lambda x, y: answer)
    table = pbcm.fit_group([model], {0: (np.arange(1, 7), [10, 10, 10, 18, 18, 18])}, **QUIET)
    assert counted(table) == [2]


@pytest.mark.slow
def test_runs_and_compare_count_the_same():
    def redundant(p, design):
        return pbcm.Binomial(design["n"], p["a"] * design["t"] ** -(p["b"] * p["c"]))

    power = RETENTION[0]
    both = [pbcm.Model(redundant, power.params | {"c": Interval(0, 1)}), power]
    group = pbcm.informed_group(0, both, dict.fromkeys("ab", (LAGS, RECALL)), m=20, **QUIET)
    # The two make the same predictions, so the evidence cannot tell them apart.
    np.testing.assert_allclose(group.random_effects(method="variational").posterior, 0.5, atol=1e-5)
    assert "redundant (3 free" in group["a"].methods()
    assert "so AIC and BIC count 2." in group["a"].methods()
    assert "Of the 6 free parameters of redundant over all participants" in group.methods()
    criteria = pbcm.compare(0, both, LAGS, RECALL, **QUIET).to_frame()
    assert criteria["bic"]["redundant"] == pytest.approx(criteria["bic"]["power"], abs=1e-5)
