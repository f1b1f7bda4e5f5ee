"""Rating counts in the wrong order, honest ones that look odd, and yes/no trials."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pbcm_jax as pbcm
from pbcm_jax import models

QUIET = {"progress": False}
RIVALS = [models.unequal_variance(6), models.dual_process(6)]
CRITERIA = [-0.5, 0.1, 0.6, 1.1, 1.7]
ALPHABETICAL = [2, 3, 1, 4, 0, 5]  # Maybe new, maybe old, probably new, probably old, sure ...


def masses(mu, sigma=1, criteria=CRITERIA):
    cuts = [-np.inf, *criteria, np.inf]
    return np.diff([stats.norm.cdf(cuts, mu, sigma), stats.norm.cdf(cuts)])


def observers(count, n, p):
    return np.random.default_rng(0).multinomial(n, p, (count, 2))


def group_of(datasets):
    return {f"s{i}": ({"n": data.sum(axis=1)}, data) for i, data in enumerate(datasets)}


def look(model, datasets):
    """What a group's fits begin with, without their search."""
    model.check_data(model, {who: (d, data[None]) for who, (d, data) in group_of(datasets).items()})


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (np.s_[..., ::-1, :], "rows or the scale are reversed"),
        (np.s_[..., ::-1], "rows or the scale are reversed"),
        (np.s_[..., ALPHABETICAL], "out of order"),
        (np.s_[..., [1, 5, 0, 3, 2, 4]], "out of order"),
    ],
)
def test_every_route_refuses_the_wrong_order(slip, message):
    datasets = np.stack([(200 * masses(1.4, 1.25)).round()] * 3)[slip]
    design = {"n": datasets[0].sum(axis=1)}
    for call in (
        lambda: pbcm.fit(RIVALS[0], design, datasets[0]),
        lambda: pbcm.fit(models.two_high_threshold(6), design, datasets[0]),
        lambda: pbcm.fit_many(RIVALS[1], design, datasets, **QUIET),
        lambda: pbcm.fit_group(RIVALS, group_of(datasets), **QUIET),
        lambda: pbcm.informed(0, RIVALS, design, datasets[0], **QUIET),
        lambda: pbcm.uninformed(0, RIVALS, design, data=datasets[0], **QUIET),
        lambda: pbcm.informed_group(0, RIVALS, group_of(datasets), **QUIET),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_trials_whose_column_is_not_called_old_are_refused_also_by_derived_models():
    counts = observers(1, 200, masses(1.4))[0]
    rows = np.argwhere(counts).repeat(counts[counts > 0], axis=0)
    trials = pd.DataFrame({"studied": 1 - rows[:, 0], "rating": rows[:, 1]})
    pair = pbcm.from_table(trials, "studied", response="rating", labels={"rating": range(6)})
    derived = RIVALS[0].fix(sigma=1).vary("mu", "studied", 2).named("mine")
    with pytest.raises(ValueError, match="Model 'mine' needs old items first.*'old': 'studied'"):
        pbcm.fit(derived, *pair, start={"mu": 1})


def test_a_group_shows_what_no_one_person_does():
    for p in masses(0.25)[::-1], masses(1.4)[:, [0, 1, 2, 5, 4, 3]]:
        people = observers(40, 100, p)
        look(RIVALS[0], people[:1])
        with pytest.raises(ValueError, match="In the group's data"):
            pbcm.fit_group(RIVALS, group_of(people), **QUIET)


def test_one_reversed_person_is_named():
    people = observers(9, 150, masses(1.4))
    people[4] = people[4, :, ::-1]
    with pytest.raises(ValueError, match="participant 's4'.*reversed"):
        pbcm.fit_group(RIVALS, group_of(people), **QUIET)


@pytest.mark.parametrize(
    "p",
    [
        masses(0),
        masses(6),
        masses(0.3, 3),
        masses(0.3, 0.3),
        masses(0, 5, [-2, -1.5, -1, -0.5, 0]),  # The whole ROC is under the diagonal.
        np.array([[0.1, 0.05, 0.1, 0.1, 0.55, 0.1], [0.15, 0.5, 0.15, 0.1, 0.05, 0.05]]),
    ],
)
def test_honest_extremes_pass(p):
    for n in 10, 3000:
        for size in 1, 5:
            look(RIVALS[1], observers(size, n, p))


def test_a_negative_mu_may_be_allowed():
    look(models.equal_variance(6, mu=pbcm.Interval(-5, 5)), observers(3, 200, masses(-1.4)))


@pytest.mark.slow
def test_real_people_pass_and_their_slips_do_not(shared):
    table = pd.read_csv(shared / "roc6_klauer_kellen2015" / "counts.csv")
    for _, rows in table.groupby("exp"):
        people = rows.iloc[:, 2:].to_numpy().reshape(-1, 2, 6)
        for some in people, *people[:, None]:
            look(RIVALS[0], some)
        for wrong in people[:, ::-1], people[..., ::-1], people[..., ALPHABETICAL]:
            with pytest.raises(ValueError, match="the group's data"):
                look(RIVALS[0], wrong)


@pytest.mark.slow
def test_yes_no_trials_give_d_prime():
    trials = pd.DataFrame({"old": [1] * 50 + [0] * 40})
    trials["said"] = np.repeat(["yes", "no", "yes", "no"], [35, 15, 8, 32])
    design, data = pbcm.from_table(trials, "old", response="said")
    model, wanted = models.equal_variance(2), stats.norm.ppf(0.7) - stats.norm.ppf(0.2)
    assert float(pbcm.fit(model, design, data).params["mu"]) == pytest.approx(wanted, abs=1e-5)
    table = pbcm.fit_group([model], {"a": (design, data), "b": (design, [22, 24])}, **QUIET)
    assert table["mu"].tolist() == pytest.approx([wanted, 0], abs=1e-5)
    mu = jax.eval_shape(lambda yes: pbcm.fit(model, design, yes).params["mu"], data)
    assert mu.shape == ()


def test_other_models_do_not_guess_which_category_was_counted():
    tree = models.tree("old hit D+(1-D)*g\nold miss (1-D)*(1-g)\nnew fa g\nnew cr 1-g")
    with pytest.raises(ValueError, match="predicts shape"):
        pbcm.fit(tree, {"n": [100, 100]}, [30, 80])


@pytest.mark.slow
def test_the_roc_of_two_trees():
    equations = "old hit D+(1-D)*g\nold miss (1-D)*(1-g)\nnew fa (1-D)*g\nnew cr D+(1-D)*(1-g)"
    rivals = [models.tree(equations, rules) for rules in ((), "g = 0.5")]
    pair = models.tree_data(rivals[0], {"hit": 70, "miss": 30, "fa": 20, "cr": 80})
    result = pbcm.informed(0, rivals, *pair, m=20, uncertainty="none", **QUIET)
    for wrong in None, [["miss", "cr"], ["hit", "fa"]], ["miss", "hit"]:
        with pytest.raises(ValueError, match="categories have no order"):
            pbcm.plot.roc(result, ratings=wrong)
    ax = pbcm.plot.roc(result, ratings=[["miss", "hit"], ["cr", "fa"]])
    dots, _, free, _, unbiased, _ = (line.get_xydata() for line in ax.lines)
    wanted = [[0.2, 0.7], [0.2, 0.7], [0.25, 0.75]]
    np.testing.assert_allclose(np.r_[dots, free, unbiased], wanted, atol=1e-5)
