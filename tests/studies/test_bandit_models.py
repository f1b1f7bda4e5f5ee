"""The bandit models, against the plain loops that the benchmark gives to SciPy."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pbcm_jax as pbcm
from pbcm_jax.models import bandits

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
LOOPS = runpy.run_path(str(BENCHMARKS / "bandits_scipy.py"))
MODELS = [
    bandits.random_choice(),
    bandits.win_stay_lose_shift(),
    bandits.rescorla_wagner(),
    bandits.choice_kernel(),
    bandits.rescorla_wagner_kernel(),
]
VALUES = {"b": 0.3, "epsilon": 0.2, "alpha": 0.4, "beta": 2.0, "alpha_c": 0.3, "beta_c": 1.5}
DESIGN = bandits.bandit_design(10, [0.4, 0.0], sd=[1.0, 0.5], blocks=3)


def log_prob(model, params, design, data):
    return jax.jit(lambda: model.distribution(params, design).log_prob(data))()


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_the_likelihood_is_the_loops_even_if_a_block_opens_with_a_missed_trial(model):
    params = {name: VALUES[name] for name in model.params}
    trials = np.array(LOOPS["simulate"](np.random.default_rng(0), params, DESIGN))
    mask = ~np.isin(np.arange(30), [0, 10, 14, 29])
    data = dict(zip(["response", "feedback"], np.where(mask, trials.T, np.nan), strict=True))
    played = [(int(choice), reward) for choice, reward in trials[mask]]
    exact = LOOPS["play"](params, DESIGN["block"][mask], lambda trial, _: played[trial])
    assert -log_prob(model, params, DESIGN | {"mask": mask}, data) == pytest.approx(exact, abs=1e-9)


def test_the_agent_learns_from_its_own_choices_as_the_loop_does():
    model, rng = MODELS[-1], np.random.default_rng(0)
    params = {name: VALUES[name] for name in model.params}
    keys = jax.random.split(jax.random.key(0), 2000)
    ours = jax.vmap(lambda key: pbcm.simulate(key, model, params, DESIGN))(keys)
    theirs = np.array([LOOPS["simulate"](rng, params, DESIGN) for _ in keys])

    def summaries(choices, rewards):
        stays = choices[:, 1:] == choices[:, :-1]
        return [choices.mean(1), stays.mean(1), (stays * rewards[:, :-1]).mean(1), rewards.std(1)]

    ours = summaries(np.asarray(ours["response"]), np.asarray(ours["feedback"]))
    assert stats.ttest_ind(ours, summaries(*np.moveaxis(theirs, 2, 0)), axis=1).pvalue.min() > 1e-4


def test_three_arms_with_rewards_of_zero_or_one():
    design = bandits.bandit_design(3, [0.2, 0.5, 0.8])
    data = {"response": np.array([2, 2, 0]), "feedback": np.array([1.0, 0.0, 1.0])}
    odds = np.exp(2 * np.array([[0.5, 0.5, 0.5], [0.5, 0.5, 0.75], [0.5, 0.5, 0.375]]))
    cases = [
        (bandits.random_choice(3), {"b": np.array([0.1, 0.3, 0.6])}, [0.6, 0.6, 0.1]),
        (MODELS[1], {"epsilon": 0.3}, [1 / 3, 0.8, 0.45]),
        (MODELS[2], {"alpha": 0.5, "beta": 2.0}, odds[range(3), [2, 2, 0]] / odds.sum(axis=1)),
    ]
    for model, params, p in cases:
        assert log_prob(model, params, design, data) == pytest.approx(np.log(p).sum())
    long = pbcm.simulate(0, *cases[0][:2], bandits.bandit_design(5000, [0.2, 0.5, 0.8]))
    assert stats.binomtest(int(long["feedback"].sum()), 5000, 0.65).pvalue > 1e-4


@pytest.mark.parametrize(
    ("design", "message"),
    [
        ({"trial": [1, 2]}, "reward probability"),
        ({"p0": [0.2], "p1": [0.8], "p2": [0.5]}, "reward probability"),
        ({"p1": 0.2, "p2": 0.8}, "one value per trial"),
        ({"mu1": [1, 2], "mu2": [0, 0]}, "'sd'"),
        ({"p1": [20, 20], "p2": [80, 80]}, "holds 20.*a probability"),
        ({"p1": 0.2, "p2": 0.8, "block": [1, np.nan]}, r"\['block'\] holds nan"),
        ({"p1": [0.2], "p2": [0.3], "p3": [0.5]}, r"random_choice\(arms=3\)"),
    ],
)
def test_a_wrong_design_is_explained(design, message):
    with pytest.raises(ValueError, match=message):
        pbcm.simulate(0, MODELS[0], {"b": 0.5}, design)


@pytest.fixture(scope="module")
def gershman(shared):
    table = pd.read_csv(shared / "bandit_gershman2018" / "exp1.csv").assign(sd1=1, sd2=0)
    people = pbcm.from_table(
        table,
        ["block", "mu1", "mu2", "sd1", "sd2"],
        participant="subject",
        response="choice",
        labels={"choice": [1, 2]},
        feedback="reward",
        order=["block", "trial"],
    )
    return table, people


def check_against_scipy(model, table, people, tolerance):
    """The likelihood needs no reward schedule, so one design serves for everyone's fit."""
    designs, datasets = zip(*people.values(), strict=True)
    stacked = jax.tree.map(lambda *rows: np.stack(rows), *datasets)
    fits = pbcm.fit_many(model, designs[0], stacked, progress=False)
    assert fits.ok.all()
    rng, best = np.random.default_rng(0), []
    for i, who in enumerate(people):
        rows = table[table["subject"] == who]
        blocks, trials = (
            rows["block"].tolist(),
            list(zip(rows["choice"] - 1, rows["reward"], strict=True)),
        )
        params = {name: float(values[i]) for name, values in fits.params.items()}
        at_ours = LOOPS["play"](params, blocks, lambda t, _, trials=trials: trials[t])
        assert fits.gof[i] == pytest.approx(at_ours, abs=tolerance)
        best.append(LOOPS["fit"](rng, model.name, blocks, trials, 10))
    assert np.all(fits.gof < np.array(best) + tolerance)
    assert np.median(np.abs(fits.gof - best)) < tolerance


@pytest.mark.slow
def test_real_learners_get_scipys_fits_in_float32(gershman, float32):
    table, people = gershman
    some = {who: people[who] for who in range(1, 6)}
    check_against_scipy(MODELS[2], table, some, 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_real_participants_get_scipys_fits(gershman, model):
    table, people = gershman
    assert len(people) == 45
    some = {who: people[who] for who in list(people)[:: 1 if model.n_params == 1 else 4]}
    check_against_scipy(model, table, some, 1e-3)


@pytest.mark.slow
def test_five_models_are_recovered_in_the_real_task(gershman):
    ranges = {"b": (0.6, 0.9), "epsilon": (0, 0.5), "beta": (1, 5), "beta_c": (1, 3)}
    prior = [{k: pbcm.Interval(*ranges.get(k, (0.3, 0.9))) for k in m.params} for m in MODELS]
    options = {"m": 20, "solver": pbcm.ProjectedNewton(starts=8), "progress": False}
    result = pbcm.uninformed(0, MODELS, gershman[1][1][0], prior=prior, **options)
    assert not result.failed.any()
    assert result.record.n_trials == 200
    assert np.mean(result.gof[:, :, 4] < result.gof[:, :, 2:4].min(axis=2) + 1e-3) > 0.95
    assert np.all(np.argmax(result.confusion("bic"), axis=1) == np.arange(5))
