"""Whole studies of real data, from the file to the answer."""

import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import pbcm_jax as pbcm


@pytest.mark.slow
def test_five_listeners_from_the_file_to_verdicts_and_a_figure(shared, tmp_path):
    table = pd.read_csv(shared / "audiovisual_5x5_dtu" / "counts.csv")
    people = pbcm.from_table(
        table, ["auditory", "visual"], participant="subject", counts="k", n="n", absent=0
    )
    models = [pbcm.models.flmp(5, 5), pbcm.models.lim(5, 5)]
    group = pbcm.informed_group(0, models, people, m=200, progress=False)
    frame = group.to_frame()
    pbcm.plot.group(group).figure.savefig(tmp_path / "group.png")
    plt.close()

    np.testing.assert_allclose(frame["gof_FLMP"], [47.34, 32.99, 53.38, 46.91, 42.81], atol=0.006)
    np.testing.assert_allclose(frame["gof_LIM"], [60.35, 105.4, 78.62, 106.72, 121.81], atol=0.006)
    a = group[4].observed["FLMP"].params["a"]
    np.testing.assert_allclose(np.log(a / (1 - a)), [-4.12, -3.11, -2.04, 2.25, 4.62], atol=0.01)
    assert np.all(frame["p_LIM"] < 0.05)
    assert frame["decision"][1] == frame["decision"][3] == "neither"
    assert set(frame["decision"]) <= {"FLMP", "neither"}
    assert not frame["failed"].any()


SHAPES = {
    "exponential": lambda elapsed, scale: 1 - np.exp(-elapsed / scale),
    "diffusion": lambda elapsed, scale: np.sqrt(elapsed / (elapsed + scale)),
}


def least_rmsd(shape, t, dprime):
    """A fine grid with the asymptote solved exactly, then a simplex search."""

    def rmsd(point):
        curve = shape(
            np.maximum(t - np.asarray(point[0])[..., None], 0), np.asarray(point[1])[..., None]
        )
        top = np.clip((curve * dprime).sum(-1) / (curve**2).sum(-1), 0, 10)
        return np.sqrt(((top[..., None] * curve - dprime) ** 2).mean(-1))

    # Each lag puts a kink in the loss, so every stretch between two gets a search of its own.
    edges, found = [0, *t[(t > 0) & (t < 1000)], 1000], []
    for stretch in itertools.pairwise(edges):
        grid = np.meshgrid(np.linspace(*stretch, 40), np.geomspace(1, 5000, 60))
        start = np.reshape(grid, (2, -1))[:, rmsd(grid).argmin()]
        options = {"method": "Nelder-Mead", "bounds": [(0, 1000), (1, 5000)]}
        found.append(optimize.minimize(rmsd, start, **options).fun)
    return min(found)


@pytest.mark.slow
def test_both_speed_accuracy_curves_for_everyone_at_their_own_lags(shared):
    table = pd.read_csv(shared / "sat_logacev" / "dprime.csv")
    table = table.assign(t_ms=1000 * table["t"], sd=0.25)
    who = ["subject", "condition"]
    curves = pbcm.from_table(table, ["t_ms", "sd"], participant=who, values="dprime")
    assert len(curves) == len({design["t_ms"].tobytes() for design, _ in curves.values()}) == 54
    models = [pbcm.models.sat_exponential(), pbcm.models.sat_diffusion()]
    options = {"gof": "rmsd", "uncertainty": "none", "progress": False}
    group = pbcm.informed_group(0, models, curves, m=20, **options)
    for key, rows in table.groupby(who):
        for name, shape in SHAPES.items():
            best = least_rmsd(shape, rows["t_ms"].to_numpy(), rows["dprime"].to_numpy())
            assert group[key].observed[name].gof == pytest.approx(best, abs=1e-5)
    assert np.mean([result.failed for result in group.values()]) < 0.005


@pytest.mark.slow
def test_the_vignette_of_r_pbcm(shared):
    def curve(name, power):
        def fn(p, design):
            return pbcm.Normal(p["a"] * design["x"] ** power, 0.5)

        return pbcm.Model(fn, {"a": pbcm.Interval(-10, 10)}, name=name)

    def rss(distribution, data):
        return ((data - distribution.mean) ** 2).sum()

    table = pd.read_csv(shared / "r_pbcm_vignette" / "points.csv")
    design, data = pbcm.from_table(table, "x", values="y")
    models = [curve("linear", 1), curve("quadratic", 2)]
    options = {"gof": rss, "uncertainty": "parametric", "progress": False}
    result = pbcm.informed(0, models, design, data, **options)
    fits = list(result.observed.values())
    assert [fit.gof for fit in fits] == pytest.approx([25.86463, 26.55252], abs=5e-6)
    assert [fit.params["a"] for fit in fits] == pytest.approx([1.0202409, 1.2975549], abs=1e-5)
    verdict = result.verdict()
    assert verdict.delta == pytest.approx(-0.6878828, abs=1e-7)
    assert verdict.decision == "linear"
    assert verdict.delta < result.criterion().value

    as_r_writes_it = pd.DataFrame(
        {
            "rep": np.tile(np.arange(1, 1001), 2),
            "generator": np.repeat(["model1", "model2"], 1000),
            "GoF1": result.gof[:, :, 0].ravel(),
            "GoF2": result.gof[:, :, 1].ravel(),
        }
    ).sort_values("rep")
    again = pbcm.Result.from_gof(as_r_writes_it, result.names, observed=[fit.gof for fit in fits])
    assert again.verdict().p_values == pytest.approx(verdict.p_values)
