"""External models under a cluster's conditions: libraries, deaths, signals and outages."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import joblib
import numpy as np
import psutil
import pytest
from in_numpy import DATA, DESIGN, QUIET, exponential, in_numpy, power

import pbcm_jax as pbcm
from pbcm_jax.run.engine.study import Study


def quickly(design, data):
    return {"a": data[0] / 100, "b": 0.5}, float(data[1])


def run(fit=quickly, m=20, **options):
    models = [in_numpy(power, fit=fit), in_numpy(exponential, fit=quickly)]
    return pbcm.uninformed(0, models, DESIGN, m=m, **QUIET, **options)


def during(outage):
    """A fit that fails for some data sets while this file exists."""

    def fit(design, data):
        if data[0] % 2 and os.path.exists(outage):
            raise OSError("the licence server is down")
        return quickly(design, data)

    return fit


def test_the_same_call_retries_what_an_outage_cost(tmp_path):
    outage, folder = tmp_path / "outage", tmp_path / "progress"
    outage.touch()
    fit = during(str(outage))
    with joblib.parallel_config(n_jobs=1):
        assert run(fit, 100, checkpoint=folder, chunk_size=2).failed.any()
        outage.unlink()
        for result in run(fit, 100, checkpoint=folder), pbcm.load(folder):
            np.testing.assert_array_equal(result.gof, run(m=100).gof)
            assert not result.audit.errors


def test_a_run_without_hope_of_a_figure_stops_early(tmp_path):
    (tmp_path / "outage").touch()
    fit, folder = during(str(tmp_path / "outage")), tmp_path / "progress"
    with (
        joblib.parallel_config(n_jobs=1),
        pytest.raises(pbcm.TooManyFailures, match=r"stopped after.*of power.*licence server"),
    ):
        run(fit, 10_000, checkpoint=folder)
    so_far = pbcm.load(folder)
    assert so_far.m <= 512
    assert so_far.failed.any(axis=2).sum(axis=1).min() > 0.01 * 10_000


def test_a_run_goes_on_while_other_models_can_be_compared(tmp_path):
    (tmp_path / "outage").touch()
    broken = in_numpy(power, fit=during(str(tmp_path / "outage"))).fix(b=0.5)
    models = [broken, *(in_numpy(curve, fit=quickly) for curve in (power, exponential))]
    with joblib.parallel_config(n_jobs=1):
        assert pbcm.uninformed(0, models, DESIGN, m=256, **QUIET).m == 256


def test_only_the_participant_whose_effort_rises_is_run_again(monkeypatch):
    computed, compute = [], Study.compute

    def watched(study, index):
        computed.extend([study.stream.participant] * len(index))
        return compute(study, index)

    def wanted(study, flags):
        return {"power": 16} if study.stream.participant == "p2" else {}

    monkeypatch.setattr(Study, "compute", watched)
    monkeypatch.setattr(Study, "effort_wanted", wanted)
    people = dict.fromkeys(["p1", "p2"], (DESIGN, DATA))
    models = [in_numpy(curve, fit=quickly) for curve in (power, exponential)]
    with joblib.parallel_config(n_jobs=1):
        group = pbcm.informed_group(0, models, people, m=10, **QUIET)
    assert [group[who].settings["starts"]["power"] for who in people] == [1, 16]
    assert [computed.count(who) for who in people] == [10, 20]


@pytest.mark.slow
def test_a_job_that_kills_its_dask_worker_costs_one_fit():
    import dask
    from distributed import Client, LocalCluster

    with joblib.parallel_config(n_jobs=1):
        expected = run(m=range(100, 102))
        lethal = pbcm.resimulate(expected, in_numpy(power, fit=quickly), [101])[0]

    def crashing(design, data):
        if np.array_equal(data, lethal):
            os._exit(1)
        return quickly(design, data)

    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        LocalCluster(n_workers=2, **local) as cluster,
        Client(cluster),
        joblib.parallel_config("dask"),
    ):
        result = run(crashing, range(100, 102))
    assert np.argwhere(result.failed).tolist() == [[0, 1, 0]]
    np.testing.assert_array_equal(result.gof[~result.failed], expected.gof[~result.failed])


_SCRIPT = """
import joblib, once, subprocess, sys
from test_workers import quickly, run

def fit(design, data):
    assert once.is_the_first()
    return quickly(design, data)

def waiting(design, data):
    with subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"]):
        print("waiting", flush=True)

with joblib.parallel_config(n_jobs=2):
    run(fit)
    print("failed:", run(lambda design, data: fit(design, data)).failed.sum(), flush=True)
    run(waiting)
"""
# Like NumPy, it cannot be imported twice in one process, nor copied to another.
_LIBRARY = """
import os, sys
assert not hasattr(sys, "once"), "cannot load module more than once per process"
sys.once = PID = os.getpid()
def is_the_first(): return PID == os.getpid()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_a_library_on_pythonpath_works_and_sigterm_leaves_no_process(tmp_path):
    (tmp_path / "once.py").write_text(_LIBRARY)
    (tmp_path / "once-1.0.dist-info").mkdir()  # As `pip install --target` leaves it.
    (tmp_path / "once-1.0.dist-info" / "RECORD").write_text("once.py,,\n")
    paths = [tmp_path, Path(__file__).parent, Path(pbcm.__file__).parents[1]]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = [sys.executable, "-c", _SCRIPT]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as job:
        lines = [job.stdout.readline() for _ in range(2)]
        left = psutil.Process(job.pid).children(recursive=True)
        job.terminate()
    started = len(left)

    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    for _ in range(600):
        if not (left := list(filter(is_alive, left))):
            break
        time.sleep(0.1)
    for process in left:
        process.kill()
    assert lines == ["failed: 0\n", "waiting\n"]
    assert started >= 3
    assert not left
