"""Who gets more effort, from which starts, and on how many threads."""

import joblib
import numpy as np
import pytest
from small_models import assert_identical, recall_run
from test_audit import run

import pbcm_jax as pbcm
from pbcm_jax.core.fitting.plan import Effort, Plan, Stage
from pbcm_jax.core.fitting.starts import Library
from pbcm_jax.run.engine.devices import Workers


@pytest.mark.parametrize("light", [False, True])
@pytest.mark.parametrize("starts", [1, 16, 256, 1024])
def test_each_stage_has_new_starts_and_the_audit_has_more(starts, light):
    plan = Plan(pbcm.ProjectedNewton(), starts, Library.of(np.zeros((0, 1))), {"": 0}, light=light)
    efforts = Effort(*np.asarray(plan.policies[""].efforts).T)
    searching = (efforts.on > 0) & (efforts.most > 1) | (np.arange(len(Stage)) == Stage.FIRST)
    assert len(set(efforts.seed[searching])) == searching.sum() >= 5
    assert efforts.least[Stage.AUDIT] >= 4 * starts


@pytest.mark.slow
def test_shards_raise_their_effort_as_the_whole_run_does(tmp_path):
    needle = {"centre": 0.3712, "width": 1e-10}
    needle["prior"] = pbcm.Interval(0.3712 - 1e-10, 0.3712 + 1e-10)
    whole = run(**needle, m=200)
    assert whole.audit.raised
    for name, m in {"a": range(30), "b": range(30, 199), "c": range(199, 200)}.items():
        shard = run(**needle, m=m, checkpoint=tmp_path / name)
        assert shard.record.replicates.tolist() == list(m)
        assert shard.audit.audited["bump"] > 0
        assert shard.settings["hints"] == whole.settings["hints"]
    joined = pbcm.load(*(tmp_path / name for name in "cab"))
    assert_identical(joined, whole)
    assert str(joined) == str(whole)


@pytest.mark.slow
def test_a_shard_without_an_audited_replicate_has_the_runs_first_audit(tmp_path):
    recall_run(m=range(500, 520)).save(tmp_path / "shard")
    assert pbcm.load(tmp_path / "shard").audit.audited == recall_run(m=64).audit.audited


def test_threads_follow_the_cores_that_joblib_finds_under_a_quota(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 3)
    assert Workers().threads == (6 if Workers().backend == "cpu" else 2 * len(Workers().devices))
