import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from small_models import LAGS, RETENTION, SPACE, assert_identical, exponential, recall_run

import pbcm_jax as pbcm
from pbcm_jax.run.engine.study import Study


@pytest.fixture(scope="module")
def whole():
    return recall_run(m=600)


@pytest.fixture
def computed(monkeypatch):
    """The replicates that are worked out, and not read from a checkpoint."""
    seen, compute = [], Study.compute

    def watched(study, index):
        seen.extend(index)
        return compute(study, index)

    monkeypatch.setattr(Study, "compute", watched)
    return seen


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_raising_m_extends_a_run(whole, tmp_path, computed):
    recall_run(m=250, checkpoint=tmp_path)
    computed.clear()
    assert_identical(recall_run(m=600, checkpoint=tmp_path), whole)
    assert sorted(computed) == list(range(250, 600))
    assert_identical(pbcm.load(tmp_path), whole)


def test_a_truncated_part_is_run_again(whole, tmp_path):
    recall_run(m=300, checkpoint=tmp_path)
    recall_run(m=600, checkpoint=tmp_path)
    part = sorted(tmp_path.iterdir())[0]
    part.write_bytes(part.read_bytes()[:-100])
    assert_identical(recall_run(m=600, checkpoint=tmp_path), whole)


def test_a_full_disk_stops_the_run_and_spoils_nothing(whole, tmp_path, monkeypatch):
    recall_run(m=100, checkpoint=tmp_path)
    before = contents(tmp_path)

    def full(file, **arrays):
        file.write(b"PK half a file")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", full)
        with pytest.raises(OSError, match="No space"):
            recall_run(m=600, checkpoint=tmp_path)
    assert contents(tmp_path) == before
    assert_identical(recall_run(m=600, checkpoint=tmp_path), whole)


def test_ctrl_c_keeps_the_finished_replicates(whole, tmp_path, monkeypatch):
    compute = Study.compute

    def interrupted(study, index):
        if index[0] == 300:
            raise KeyboardInterrupt
        return compute(study, index)

    with monkeypatch.context() as patch:
        patch.setattr(Study, "compute", interrupted)
        with pytest.raises(KeyboardInterrupt):
            recall_run(m=600, checkpoint=tmp_path, chunk_size=50)
    assert pbcm.load(tmp_path).m == 300
    assert_identical(recall_run(m=600, checkpoint=tmp_path), whole)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_run_resumes(tmp_path):
    script = f"""
import small_models
small_models.recall_run(m=10**6, chunk_size=50, checkpoint={str(tmp_path)!r})
"""
    env = os.environ | {"JAX_ENABLE_X64": "1"}
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[1], env=env
    ) as job:
        while job.poll() is None and len(list(tmp_path.glob("part-*"))) < 3:
            time.sleep(0.003)
        job.kill()
    assert job.returncode == -signal.SIGKILL
    m = pbcm.load(tmp_path).m + 500
    assert_identical(recall_run(m=m, checkpoint=tmp_path), recall_run(m=m))


def power(p, design):
    return exponential(p, design)


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"key": 1}, "key"),
        ({"design": LAGS | {"n": 101}}, "design"),
        ({"data": [94, 77, 40, 26, 24, 17]}, "data"),
        ({"models": [pbcm.Model(power, SPACE), RETENTION[1]]}, "models"),
        ({"models": RETENTION[::-1]}, "models"),
        ({"uncertainty": "none"}, "uncertainty"),
        ({"solver": pbcm.ProjectedNewton(tolerance=1e-6)}, "solver"),
    ],
)
def test_another_run_is_refused_and_nothing_is_overwritten(tmp_path, change, part):
    recall_run(m=40, checkpoint=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"differs in {part}"):
        recall_run(m=40, checkpoint=tmp_path, **change)
    assert contents(tmp_path) == before


def test_another_prior_or_precision_is_refused(tmp_path):
    def run(top):
        prior = {"a": 0.9, "b": pbcm.Interval(0.1, top)}
        pbcm.uninformed(0, RETENTION, LAGS, prior=prior, m=40, checkpoint=tmp_path, progress=False)

    run(0.5)
    with pytest.raises(ValueError, match="differs in prior"):
        run(0.6)
    with jax.enable_x64(False), pytest.raises(ValueError, match="differs in precision"):
        run(0.5)


def test_shards_join_to_the_whole_run(whole, tmp_path):
    for name, m in {"a": range(0, 600, 2), "b": range(1, 600, 2), "c": range(599, 700)}.items():
        recall_run(m=m).save(tmp_path / name)
    recall_run(1, m=range(600, 700)).save(tmp_path / "other")
    assert_identical(pbcm.load(tmp_path / "b", tmp_path / "a"), whole)
    with pytest.raises(ValueError, match="overlap"):
        pbcm.load(tmp_path / "b", tmp_path / "c")
    with pytest.raises(ValueError, match="differ in key"):
        pbcm.load(tmp_path / "a", tmp_path / "other")


def test_a_saved_run_prints_the_same_report(whole, tmp_path):
    whole.save(tmp_path / "run.npz")
    assert str(pbcm.load(tmp_path / "run.npz")) == str(whole)


@pytest.mark.slow
def test_priors_with_the_same_bounds_are_told_apart(tmp_path):
    def rates(p, design):
        return pbcm.Binomial(10, p["p"])

    def run(prior):
        model = pbcm.Model(rates, {"p": pbcm.Interval(0, 1, 3)})
        pbcm.parameter_recovery(0, model, {}, prior=prior, m=9, checkpoint=tmp_path, progress=False)

    run("uniform")
    with pytest.raises(ValueError, match="differs in prior"):
        run({"p": pbcm.Ordered(0, 1, 3)})


@pytest.mark.slow
def test_more_starts_replace_only_the_replicates_that_are_run_again(whole, tmp_path, monkeypatch):
    recall_run(m=600, checkpoint=tmp_path)
    monkeypatch.setattr(Study, "effort_wanted", lambda study, flags: {"power": 16})
    assert recall_run(m=range(100, 120), checkpoint=tmp_path).settings["starts"]["power"] == 16
    kept = pbcm.load(tmp_path)
    assert kept.m == 600
    np.testing.assert_array_equal(kept.gof[:, 120:], whole.gof[:, 120:])
