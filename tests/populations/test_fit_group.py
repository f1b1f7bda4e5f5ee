"""One table of everyone's fits, and the steps that start from it."""

import io

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import pbcm_jax as pbcm
from pbcm_jax import Interval, models

QUIET = {"progress": False}


def rates(p, design):
    return pbcm.Binomial(design["n"], p["rates"][design["kind"]])


def curve(p, design):
    return pbcm.Binomial(design["n"], p["a"] * design["t"] ** -p["b"])


MODELS = [
    pbcm.Model(curve, {"a": Interval(0, 1), "b": Interval(0, 5)}),
    pbcm.Model(rates, {"rates": Interval(0, 1, 2)}),
]


def people_of(count):
    """Most have designs of their own, and a few have fewer cells."""
    rng, people = np.random.default_rng(0), {}
    for i in range(count):
        t = np.array([1, 2, 5, 9 + i % 7, 20][: 4 if i % 9 == 8 else 5])
        design = {"t": t, "n": 20 + 10 * (i % 3), "kind": (t > 3).astype(int)}
        people["lab", 100 - i] = (
            design,
            rng.binomial(design["n"], 0.9 * t ** -rng.uniform(0.2, 0.8)),
        )
    return people


@pytest.fixture(scope="module")
def table():
    return pbcm.fit_group(MODELS, people_of(40), **QUIET)


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 40])
def test_each_row_is_that_participants_best_fit(count, table):
    people = people_of(count)
    table = table if count == 40 else pbcm.fit_group(MODELS, people, **QUIET)
    assert [*table.columns] == [
        "participant",
        "model",
        "gof",
        "aic",
        "bic",
        "status",
        "on_bound",
        "identified",
        "note",
        "a",
        "b",
        "rates[0]",
        "rates[1]",
    ]
    assert [*table["participant"][::2]] == [*people]
    assert (table["status"] == "converged").all()
    for i, (design, y) in enumerate(people.values()):
        n, t, first, second = design["n"], design["t"], table.iloc[2 * i], table.iloc[2 * i + 1]
        best = optimize.minimize(
            lambda x, n=n, t=t, y=y: -stats.binom.logpmf(y, n, x[0] * t ** -x[1]).sum(),
            [0.8, 0.5],
            bounds=[(0.01, 1 - 1e-9), (0, 5)],
        )
        assert first["gof"] == pytest.approx(best.fun, abs=1e-5)
        assert (first["aic"], first["bic"]) == pytest.approx(
            2 * best.fun + 2 * np.array([2, np.log(n * len(t))])
        )
        assert second["rates[1]"] == pytest.approx(y[t > 3].mean() / n, abs=1e-6)


@pytest.mark.slow
def test_the_table_is_evidence_and_a_prior_also_after_saving(table):
    saved = pd.read_csv(io.StringIO(table.to_csv(index=False)))
    wide = pd.DataFrame(-table["aic"].to_numpy().reshape(-1, 2) / 2, columns=["curve", "rates"])
    found, expected = (
        pbcm.random_effects(0, *pair[:1], **pair[1])
        for pair in [(saved, {"evidence": "aic"}), (wide, {})]
    )
    np.testing.assert_allclose(found.posterior, expected.posterior, atol=1e-6)

    design, _ = people_of(1)["lab", 100]
    result = pbcm.uninformed(0, MODELS, design, prior=saved, m=400, **QUIET)
    for name, columns in ("curve", ["a", "b"]), ("rates", ["rates[0]", "rates[1]"]):
        drawn = np.column_stack([*result.generating[name].values()])
        assert {*map(tuple, drawn)} == {
            *map(tuple, saved.query("model == @name")[columns].to_numpy())
        }
    assert result.group_recovery(9).accuracy > result.confusion("bic").accuracy
    with pytest.raises(ValueError, match="ended 'stalled'"):
        pbcm.random_effects(0, saved.assign(status=["stalled", *saved["status"][1:]]))
    with pytest.raises(ValueError, match="no converged estimates"):
        pbcm.uninformed(0, [MODELS[0], models.power()], design, prior=saved)


@pytest.mark.slow
def test_a_groups_report_has_random_effects_beside_the_sums():
    people = people_of(3)
    group = pbcm.informed_group(0, MODELS, people, m=30, uncertainty="none", **QUIET)
    expected = pbcm.random_effects(0, pbcm.fit_group(MODELS, people, **QUIET))
    np.testing.assert_allclose(group.random_effects().posterior, expected.posterior, atol=1e-6)
    assert group.random_effects({"curve": 50, "rates": 0}).posterior["rates"].min() > 0.99
    assert str(group).index("Random effects") < str(group).index("summed")
    with pytest.raises(ValueError, match="uninformed run"):
        group["lab", 100].group_recovery(3)


@pytest.mark.slow
def test_an_external_model_beside_a_compiled_one():
    def log_prob(p, design, y):
        return stats.binom.logpmf(y, design["n"], p["a"] * design["t"] ** -p["b"])

    twin = pbcm.ExternalModel(
        lambda rng, p, d: rng.binomial(d["n"], 1 / d["t"]), MODELS[0].params, log_prob=log_prob
    )
    table = pbcm.fit_group(
        [twin, MODELS[0]], people_of(2), solver=pbcm.ProjectedNewton(starts=2), **QUIET
    )
    np.testing.assert_allclose(table["bic"][::2], table["bic"][1::2], atol=1e-5)


@pytest.mark.long
def test_gershmans_bandits_from_the_file_to_a_groups_recovery(shared):
    table = pd.read_csv(shared / "bandit_gershman2018" / "exp1.csv").assign(sd1=10**0.5, sd2=0)
    people = pbcm.from_table(
        table, ["block", "mu1", "mu2", "sd1", "sd2"], participant="subject",
        order=["block", "trial"], response="choice", labels={"choice": [1, 2]}, feedback="reward",
    )  # fmt: skip
    rivals = [models.random_choice(), models.win_stay_lose_shift(), models.rescorla_wagner()]
    fits = pbcm.fit_group(rivals, people, **QUIET)
    population = pbcm.random_effects(0, fits)
    pbcm.plot.frequencies(population)
    plan = pbcm.uninformed(0, rivals, people[1][0], prior=fits, m=200, **QUIET)
    matrix = plan.group_recovery(len(people))

    assert (fits["status"] == "converged").all()
    for who in list(people)[::9]:
        own = fits.query("participant == @who and model == 'RW'")["gof"].item()
        assert own == pytest.approx(float(pbcm.fit(rivals[2], *people[who]).gof), abs=1e-3)
    winners = fits.loc[fits.groupby("participant")["bic"].idxmin(), "model"].value_counts()
    for name, count in winners.items():  # The evidence of 200 trials is mostly clear.
        assert population.frequency[name].value == pytest.approx(count / len(people), abs=0.1)
    assert matrix.values.diagonal().min() >= plan.confusion("bic").values.diagonal().min()


@pytest.mark.slow
def test_trial_by_trial_designs_that_differ_share_a_search():
    model, rng, people = models.rescorla_wagner(), np.random.default_rng(0), {}
    for who in range(4):
        design = models.bandit_design(60, rng.random(2)) | {"mask": rng.random(60) > 0.2 * who}
        people[who] = design, pbcm.simulate(who, model, {"alpha": 0.3, "beta": 4}, design)
    table = pbcm.fit_group([model], people, **QUIET)
    for row, (design, data) in zip(table.itertuples(), people.values(), strict=True):
        assert row.gof == pytest.approx(float(pbcm.fit(model, design, data).gof), abs=1e-6)
        assert row.bic == pytest.approx(2 * row.gof + 2 * np.log(design["mask"].sum()))
