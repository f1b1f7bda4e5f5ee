import numpy as np
import pytest
from small_models import LAGS, RECALL, RETENTION, assert_identical, compilations, recall_run

import pbcm_jax as pbcm

PEOPLE = {
    "first": (LAGS, RECALL),
    "../same data": (LAGS, RECALL),
    3: ({"t": [1, 2, 4, 8, 16, 32], "n": 400}, [350, 249, 181, 120, 90, 61]),
}


def group_run(people=PEOPLE, **settings):
    return pbcm.informed_group(0, RETENTION, people, **{"m": 500, "progress": False} | settings)


@pytest.fixture(scope="module")
def group():
    return group_run()


def test_each_participant_gets_the_answer_of_a_run_of_their_own(group):
    for name, (design, data) in PEOPLE.items():
        alone, ours = recall_run(1, design=design, data=data, m=500), group[name]
        assert ours.verdict().decision == alone.verdict().decision
        assert ours.record.n_trials == 6 * design["n"]
        for model in ours.names:
            assert ours.observed[model].gof == pytest.approx(alone.observed[model].gof, abs=1e-6)
        error = np.sqrt((ours.delta.var(axis=1) + alone.delta.var(axis=1)) / 500)
        assert np.all(np.abs(ours.delta.mean(axis=1) - alone.delta.mean(axis=1)) < 4 * error)


def test_streams_are_independent_and_go_by_name(group):
    one, other = group["first"].delta[0], group["../same data"].delta[0]
    assert abs(np.corrcoef(one, other)[0, 1]) < 4 / np.sqrt(500)
    alone = group_run({np.int64(3): PEOPLE[3]})
    # Resamples are fitted to the solver's tolerance, which can move a rare simulated count.
    assert np.mean(np.abs(alone[3].gof - group[3].gof) < 1e-6) > 0.98


def test_the_total_sums_the_fits(group):
    np.testing.assert_allclose(group.total.gof, sum(result.gof for result in group.values()))


def test_more_participants_compile_nothing(group):
    rng = np.random.default_rng(0)
    people = {
        n: (LAGS | {"n": n}, rng.binomial(n, 0.8 * np.array(LAGS["t"]) ** -0.4))
        for n in range(200, 240)
    }
    with compilations() as seen:
        many = group_run(people, m=50)
    assert len(many) == 40
    assert not many.total.failed.any()
    assert len(seen) <= len(RETENTION)  # A rare hard fit may call for a model's full solver.


def test_a_checkpoint_keeps_each_participant_inside_its_folder(group, tmp_path):
    group_run(m=200, checkpoint=tmp_path / "study")
    resumed = group_run(checkpoint=tmp_path / "study")
    assert [path.name for path in tmp_path.iterdir()] == ["study"]
    assert len(list((tmp_path / "study").glob("participant-*"))) == 3
    for name in PEOPLE:
        assert_identical(resumed[name], group[name])
        assert_identical(pbcm.load(tmp_path / "study")[name], group[name])


def test_every_participants_design_is_checked():
    def check(model, design):
        if design["n"] > 100:
            raise ValueError("too many trials")

    careful = pbcm.Model(RETENTION[0].fn, RETENTION[0].params, check=check)
    with pytest.raises(ValueError, match="Participant '3': too many trials"):
        pbcm.informed_group(0, [careful, RETENTION[1]], PEOPLE)


@pytest.mark.parametrize(
    ("people", "message"),
    [
        (PEOPLE | {"p4": (LAGS, [101, 0, 0, 0, 0, 0])}, r"Participant 'p4': data\[0\] is 101"),
        ({"p1": RECALL}, "'p1' must be a pair"),
        ({1: PEOPLE[3], "1": PEOPLE[3]}, "two names that read '1'"),
        ({}, "one or more names"),
    ],
)
def test_errors_name_the_participant(people, message):
    with pytest.raises(ValueError, match=message):
        group_run(people)
