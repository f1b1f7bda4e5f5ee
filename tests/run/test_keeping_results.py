"""Groups on disk, several writers, and Ctrl-C."""

import datetime
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from small_models import LAGS, RECALL, RETENTION, assert_identical, recall_run

import pbcm_jax as pbcm
from pbcm_jax.run.engine.study import Study


def group_run(ids, key=0, **options):
    people = dict.fromkeys(ids, (LAGS, RECALL))
    return pbcm.informed_group(key, RETENTION, people, **{"m": 40, "progress": False} | options)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


DAY = datetime.date(2020, 2, 29)


@pytest.mark.slow
@pytest.mark.parametrize(
    "ids",
    [[1, 10, 2], ["only"], [""], ["", "../x", ("b", 2), np.int64(7), 1.5, DAY, pd.Timestamp(DAY)]],
)
def test_a_group_comes_back_with_its_ids(ids, tmp_path):
    group = group_run(ids, checkpoint=tmp_path / "parts")
    group.save(tmp_path / "group.npz")
    for path in "parts", "group.npz":
        loaded = pbcm.load(tmp_path / path)
        assert isinstance(loaded, pbcm.GroupResult)
        assert [(type(who), who) for who in loaded] == [(type(who), who) for who in ids]
        assert str(loaded) == str(group)
        for who in ids:
            assert_identical(loaded[who], group[who])


def test_shards_of_a_group_join(tmp_path):
    for start in 0, 20:
        group_run("ab", m=range(start, start + 20)).save(tmp_path / str(start))
    assert str(pbcm.load(tmp_path / "20", tmp_path / "0")) == str(group_run("ab"))


def test_a_groups_checkpoint_refuses_another_run_and_takes_more_people(tmp_path):
    group_run([1, 2], checkpoint=tmp_path)
    before = contents(tmp_path)
    for ids, key in ([3, 4], 1), ([3, 4], 0), ([3, 1, 2], 1):
        with pytest.raises(ValueError, match="holds another run"):
            group_run(ids, key, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="holds another run"):
        recall_run(checkpoint=tmp_path)
    assert contents(tmp_path) == before
    group_run([3, 1, 2], checkpoint=tmp_path)
    assert list(pbcm.load(tmp_path)) == [3, 1, 2]


def test_a_version_1_group_opens_whole_and_claims_nothing_it_cannot_back(tmp_path):
    group = pbcm.load(Path(__file__).with_name("version_1_group"))
    assert list(group) == ["1", "10", "2"]
    assert group.total.gof.sum() == pytest.approx(5346.716640862172, abs=1e-9)
    assert group["1"].observed["power"].gof == pytest.approx(26.7261, abs=1e-4)
    assert np.isnan(group["1"].verdict().adequacy["power"])
    assert group["1"].parameter_table().identified.isna().all()
    assert "summed fits were not" in group.methods()
    assert "cannot be tested" in " ".join(str(group).split())
    assert "pbcm_jax 0.1.0" in group.methods()
    assert pbcm.resimulate(group["2"], RETENTION[0]).shape == (20, 6)
    group.save(tmp_path / "again")
    assert str(pbcm.load(tmp_path / "again")) == str(group)


def test_two_writers_leave_a_checkpoint_that_loads(tmp_path):
    whole = recall_run(checkpoint=tmp_path / "one", chunk_size=70)
    recall_run(m=150, checkpoint=tmp_path / "other", chunk_size=40)
    shutil.copytree(tmp_path / "other", tmp_path / "one", dirs_exist_ok=True)
    assert_identical(pbcm.load(tmp_path / "one"), whole)
    assert_identical(recall_run(checkpoint=tmp_path / "one"), whole)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    recall_run(checkpoint="~/parts").save("~/r.npz")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["parts", "r.npz"]
    assert_identical(pbcm.load("~/r.npz"), pbcm.load("~/parts"))


@pytest.fixture
def interrupt(monkeypatch):
    def when(condition):
        compute = Study.compute

        def interrupted(study, index):
            if condition(study, index):
                raise KeyboardInterrupt
            return compute(study, index)

        monkeypatch.setattr(Study, "compute", interrupted)

    return when


def test_ctrl_c_gives_the_finished_replicates(interrupt):
    expected = recall_run(m=150)
    interrupt(lambda study, index: index[0] == 150)
    with pytest.warns(UserWarning, match="150 replicates that had finished, of 600"):
        result = recall_run(m=600, chunk_size=50)
    assert_identical(result, expected)
    assert "interrupted before it reached 600" in " ".join(str(result).split())


def test_ctrl_c_keeps_a_first_pass_that_is_being_repeated(interrupt, monkeypatch):
    expected = recall_run()
    monkeypatch.setattr(Study, "effort_wanted", lambda study, flags: {"power": 16})
    interrupt(lambda study, index: study.starts["power"] == 16)
    with pytest.warns(UserWarning, match="Interrupted"):
        result = recall_run()
    assert_identical(result, expected)
    assert result.audit.starts == expected.audit.starts


def test_ctrl_c_keeps_a_groups_finished_people(interrupt):
    interrupt(lambda study, index: study.stream.participant == "c" and index[0] == 30)
    with pytest.warns(UserWarning, match="Interrupted"):
        group = group_run("abcd", chunk_size=30)
    assert {who: result.m for who, result in group.items()} == {"a": 40, "b": 40, "c": 30}
    assert "holds 3 of its 4 participants" in str(group)
    assert "interrupted" not in str(group["a"])
    assert group.total.m == 30


def test_ctrl_c_stops_a_larger_job_and_a_run_with_nothing_to_keep(interrupt):
    interrupt(lambda study, index: 50 in index)
    with pytest.raises(KeyboardInterrupt):
        pbcm.compare_designs(0, RETENTION, [LAGS], m=100, chunk_size=50, progress=False)
    with pytest.raises(KeyboardInterrupt):
        recall_run(m=range(50, 100))
