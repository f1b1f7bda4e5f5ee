"""Random-effects selection, against published figures, quadrature and its own prior."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import gammaln, logsumexp

import pbcm_jax as pbcm


def values(figures):
    return np.array([figure.value for figure in figures.values()])


def errors(figures):
    return np.array([figure.se for figure in figures.values()])


def by_quadrature(table, prior, size=400):
    """Frequencies, exceedance, the omnibus risk and memberships, on a grid of prior quantiles."""
    k, points = table.shape[1], (np.arange(size) + 0.5) / size
    if k == 2:
        first = stats.beta.ppf((np.arange(size**2) + 0.5) / size**2, prior, prior)
        r = np.column_stack([first, 1 - first])
    else:
        first, second = np.meshgrid(*(stats.beta.ppf(points, prior, b * prior) for b in (2, 1)))
        r = np.stack([first, (1 - first) * second, (1 - first) * (1 - second)], -1).reshape(-1, 3)
    likelihoods = np.exp(table - table.max(axis=1, keepdims=True))
    each = r @ likelihoods.T
    weights = np.prod(each / likelihoods.mean(axis=1), axis=1)
    risk, weights = 1 / (1 + weights.mean()), weights / weights.sum()
    members = likelihoods * ((weights[:, None] / each).T @ r)
    return weights @ r, weights @ (r == r.max(axis=1, keepdims=True)), risk, members


@pytest.mark.parametrize("name", ["bmsr", "cbm_rl", "cbm_twostep"])
def test_the_variational_figures_are_the_toolboxes(shared, name):
    table = pd.read_csv(shared / "group_bms" / f"logev_{name}.csv")
    listed = pd.read_csv(shared / "group_bms" / "expected.csv").query("table == @name")
    assert listed["alpha0"].nunique() == 2
    for prior, rows in listed.groupby("alpha0"):
        found = pbcm.random_effects(0, table, prior_count=prior, method="variational")
        np.testing.assert_allclose(
            values(found.frequency), rows.alpha / rows.alpha.sum(), atol=1e-6
        )
        np.testing.assert_allclose(values(found.exceedance), rows.xp, atol=1e-6)
        np.testing.assert_allclose(values(found.protected_exceedance), rows.pxp, atol=1e-6)
        assert found.omnibus_risk.value == pytest.approx(rows.bor.iloc[0], abs=1e-6)


def test_the_exact_figures_are_less_confident(shared):
    found = pbcm.random_effects(0, pd.read_csv(shared / "group_bms" / "logev_cbm_rl.csv"))
    figures = found.frequency["RL"], found.exceedance["RL"], found.omnibus_risk
    for figure, listed in zip(figures, [0.65351, 0.81020, 0.57702], strict=True):
        assert abs(figure.value - listed) < 4 * figure.se < 0.02


@pytest.mark.parametrize(
    ("n", "k", "spread", "prior"),
    [(1, 2, 1, 1), (1, 3, 2, 1), (40, 2, 0.3, 0.5), (25, 3, 1, 1), (12, 3, 5, 1 / 3)],
)
def test_the_exact_figures_agree_with_quadrature(n, k, spread, prior):
    table = np.random.default_rng(n + k).normal(np.arange(k) * spread / 5, spread, (n, k)) - 1e5
    table[1:3, 0] = -np.inf
    found = pbcm.random_effects(1, table, prior_count=prior)
    frequency, exceedance, risk, members = by_quadrature(table, prior)
    protected = (1 - risk) * exceedance + risk / k
    for figures, expected in [
        (found.frequency, frequency),
        (found.exceedance, exceedance),
        (found.protected_exceedance, protected),
        ({"risk": found.omnibus_risk}, risk),
    ]:
        assert np.all(
            np.abs(values(figures) - expected) < 4 * errors(figures) + 3e-4
        )  # The grid's.
        assert errors(figures).max() < 0.005
    assert np.all(np.abs(found.posterior - members) <= 5 * found.posterior_error + 1e-4)


def assert_as_if_everyone_were_known(n, k, prior):
    """Then the posterior is a Dirichlet, with a known evidence."""
    follows = np.random.default_rng(0).integers(k, size=n)
    found = pbcm.random_effects(
        0, np.where(follows[:, None] == np.arange(k), -1e5, -np.inf), prior_count=prior
    )
    counts = np.bincount(follows, minlength=k) + prior
    assert np.all(
        np.abs(values(found.frequency) - counts / counts.sum()) < 5 * errors(found.frequency)
    )
    leaders = np.random.default_rng(0).dirichlet(counts, 10**5).argmax(axis=1)
    chances = np.bincount(leaders, minlength=k) / 10**5
    assert np.all(np.abs(values(found.exceedance) - chances) < 5 * errors(found.exceedance) + 0.003)
    evidence = (
        gammaln(counts).sum() - gammaln(counts.sum()) - k * gammaln(prior) + gammaln(k * prior)
    )
    risk = np.exp(-n * np.log(k) - logsumexp([evidence, -n * np.log(k)]))
    assert abs(found.omnibus_risk.value - risk) <= 5 * found.omnibus_risk.se
    assert not found.omnibus_risk.caveat


@pytest.mark.long
@pytest.mark.parametrize(("n", "k", "prior"), [(10_000, 20, 1), (8, 20, 0.05)])
def test_many_participants_and_many_models(n, k, prior):
    assert_as_if_everyone_were_known(n, k, prior)


def test_many_participants_with_next_to_no_evidence():
    table = np.random.default_rng(0).normal(0, 0.02, (10_000, 2))
    found, (frequency, exceedance, risk, _) = (
        pbcm.random_effects(0, table),
        by_quadrature(table, 1, 30),
    )
    assert abs(found.frequency[0].value - frequency[0]) < 4 * found.frequency[0].se
    assert abs(found.exceedance[0].value - exceedance[0]) < 4 * found.exceedance[0].se
    assert abs(found.omnibus_risk.value - risk) < 4 * found.omnibus_risk.se


@pytest.mark.slow
def test_intervals_cover_frequencies_that_are_drawn_from_the_prior():
    rng, ranks = np.random.default_rng(0), {"exact": [], "variational": []}
    for study in range(60):
        truth = rng.dirichlet([1, 1])
        seen = rng.normal(0.5 * rng.choice(2, 12, p=truth), 1)
        table = stats.norm.logpdf(seen[:, None], [0, 0.5])
        for method, covered in ranks.items():
            found = pbcm.random_effects(study, table, method=method)
            covered.append(
                [low < truth[0] < high for low, high in (found.interval(a)[0] for a in (0.5, 0.1))]
            )
    for hits, chance in zip(np.sum(ranks["exact"], axis=0), [0.5, 0.9], strict=True):
        assert stats.binomtest(hits, 60, chance).pvalue > 0.01
    assert stats.binomtest(np.sum(ranks["variational"], axis=0)[1], 60, 0.9).pvalue < 0.01


TABLE = pd.DataFrame({"$a$": [-3.0, -1, -2], "<b>": [-1.0, -2, -5]}, ["x", "y", "z"])


def test_tables_of_estimates_and_the_figure():
    estimates = {
        name: {who: pbcm.Estimate(x, 0.01) for who, x in own.items()} for name, own in TABLE.items()
    }
    found = pbcm.random_effects(0, estimates)
    assert found.frequency == pbcm.random_effects(0, TABLE).frequency
    assert "<b>" not in found._repr_html_()
    left, right = pbcm.plot.frequencies(found)
    right.figure.canvas.draw()
    assert [label.get_text() for label in right.get_xticklabels()] == ["z", "y", "x"]
    assert tuple(left.lines[0].get_xdata()) == found.interval()["$a$"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.replace(-5, np.nan), "participant 'z' and model '<b>'"),
        (TABLE.replace(-5, np.inf), "participant 'z'"),
        (TABLE.replace([-3, -1], -np.inf), "'x' are impossible under every model"),
        (TABLE.assign(Subject=[11, 12, 14]), "set_index"),
        (TABLE.assign(note="fine"), "holds 'fine'"),
        ((TABLE + 0.5).assign(vp=[101, 104, 107]), "set_index"),
        (-TABLE.add_prefix("BIC_"), "lower is better"),
        (TABLE[["<b>"]], "2 to 100 models"),
        (pd.concat([TABLE, TABLE]), "twice"),
    ],
)
def test_a_bad_table_is_explained(table, message):
    with pytest.raises(ValueError, match=message):
        pbcm.random_effects(0, table)
