"""Several devices and several hosts, simulated with CPUs, and the core's lowering for CUDA."""

import collections
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from small_models import LAGS, RETENTION, assert_identical, recall_run

import pbcm_jax as pbcm
from pbcm_jax.core import compiling, rows
from pbcm_jax.core.fitting import descend
from pbcm_jax.run.engine.devices import Workers
from pbcm_jax.run.engine.study import Study


def start(script):
    env = os.environ | {"JAX_ENABLE_X64": "1", "JAX_PLATFORMS": "cpu"}
    return subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[1], env=env)


def on_one_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        return recall_run(m=500)


@pytest.mark.slow
def test_several_devices_give_the_result_of_one(tmp_path):
    job = start(f"""
import jax
jax.config.update("jax_num_cpu_devices", 2)
import small_models
from pbcm_jax.run.engine.study import Study

used, compute = set(), Study.compute
def watched(study, index):
    used.add(jax.numpy.zeros(1).device)
    return compute(study, index)
Study.compute = watched
small_models.recall_run(m=500, chunk_size=64).save({str(tmp_path / "run")!r})
assert used == set(jax.devices())
""")
    assert job.wait(600) == 0
    result = pbcm.load(tmp_path / "run")
    assert result.settings["device"] == "2 x cpu"
    assert_identical(result, on_one_cpu())


@pytest.mark.slow
def test_all_the_work_goes_to_the_chosen_device():
    job = start("""
import jax
jax.config.update("jax_num_cpu_devices", 2)
import pbcm_jax as pbcm
from small_models import RATE

used = set()
def watched(p, design):
    used.add(jax.default_device.value)
    return RATE.fn(p, design)
model, second = pbcm.Model(watched, RATE.params), jax.devices()[1]
pbcm.fit_many(model, {"n": 10}, [3, 4], devices=[second], progress=False)
pbcm.compare(0, [model], {"n": 10}, 3, devices=[second], progress=False)
assert used == {second}, used
""")
    assert job.wait(600) == 0


@pytest.mark.slow
def test_two_hosts_give_the_result_of_one(tmp_path, precision):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    jobs = [
        start(f"""
import jax
jax.distributed.initialize(
    {address!r}, 2, {host},
    coordinator_bind_address={address!r}, cluster_detection_method="deactivate",
)
jax.config.update("jax_enable_x64", {precision == "float64"})
import joblib
joblib.cpu_count = lambda: {1 + 2 * host}
import small_models
from pbcm_jax.run.engine.study import Study

done, compute = [], Study.compute
def watched(study, index):
    done.extend(index)
    return compute(study, index)
Study.compute = watched
for m in 230, 500:
    result = small_models.recall_run(m=m, checkpoint={str(tmp_path / "parts")!r})
result.save({str(tmp_path / str(host))!r})
assert 200 < len(done) < 300
""")
        for host in range(2)
    ]
    try:
        assert [job.wait(600) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.kill()
    # The chunks that the host with fewer threads cuts. In float32, they decide a rare last digit.
    with jax.default_device(jax.devices("cpu")[0]):
        for m, size in (230, 58), (500, 68):
            alone = recall_run(m=m, chunk_size=size, checkpoint=tmp_path / "alone")
    for path in "0", "1", "parts":
        assert_identical(pbcm.load(tmp_path / path), alone)


def lowered_for_cuda(fn, *args):
    text = jax.export.export(jax.jit(fn), platforms=["cuda"])(*args).mlir_module()
    assert "callback" not in text
    assert "lapack" not in text
    return text


def test_a_replicate_lowers_for_cuda(precision):
    def one(key):
        params = [pbcm.sample_prior(key, model, LAGS) for model in RETENTION]
        return pbcm.replicate(key, RETENTION, LAGS, params).gof

    assert "stablehlo.while" in lowered_for_cuda(one, jax.random.key(0))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """A run takes an accelerator's blocks and lanes, and each program's calls are collected."""
    calls, jit = {}, jax.jit

    def watched(fn, **options):
        def call(*leaves):
            calls[fn] = leaves
            return program(*leaves)

        program = jit(fn, **options)
        return call if "compiler_options" in options else program

    monkeypatch.setattr(compiling, "_programs", collections.OrderedDict())
    monkeypatch.setattr(jax, "jit", watched)
    monkeypatch.setattr(Workers, "backend", "gpu")
    # Smaller than a card's, for a CPU to run them in time.
    monkeypatch.setitem(descend._MOST_LANES, "accelerator", 256)
    monkeypatch.setitem(rows._MOST_ROWS, "accelerator", 2**15)
    return calls


@pytest.mark.slow
def test_every_program_of_a_run_lowers_for_cuda(as_on_a_gpu, monkeypatch):
    solver = pbcm.ProjectedNewton(max_steps=6)  # So few that the full solver is needed too.
    result = recall_run(m=40, solver=solver)
    names = [fn.__name__ for fn in as_on_a_gpu]
    assert {"generate", "sample_each", "_resized"} <= set(names)
    assert names.count("search") > len(RETENTION)
    monkeypatch.undo()
    for fn, leaves in as_on_a_gpu.items():
        lowered_for_cuda(fn, *leaves)
    np.testing.assert_allclose(result.gof, recall_run(m=40, solver=solver).gof, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("informed", "trips", "bytes_up"), [(False, 4, 10), (True, 10, 51)])
def test_a_chunk_sends_up_indices_and_brings_back_fits(monkeypatch, informed, trips, bytes_up):
    def line(p, design):
        return pbcm.Normal(p["mean"] + p["slope"] * design, 1)

    model = pbcm.Model(line, {"mean": pbcm.Interval(-1, 1), "slope": pbcm.Interval(-1, 1)})
    sizes, compute, inside = {"device_put": [], "device_get": []}, Study.compute, threading.local()

    def counted(name, transfer):
        def move(tree):
            if getattr(inside, "chunk", False):
                moved = [
                    a for a in jax.tree.leaves(tree) if isinstance(a, jax.Array) == ("get" in name)
                ]
                sizes[name].append(sum(a.nbytes for a in moved))
            return transfer(tree)

        return move

    def watched(study, index):
        compute(study, index)  # The first chunk also sends up the plan.
        inside.chunk = True
        with jax.transfer_guard("disallow"):  # A transfer that is not counted is an error.
            return compute(study, index)

    for name in sizes:
        monkeypatch.setattr(jax, name, counted(name, getattr(jax, name)))
    monkeypatch.setattr(Study, "compute", watched)
    models, m = [model, model.fix(slope=0)], 8192
    design, options = np.linspace(0, 1, 200), {"m": m, "chunk_size": m, "progress": False}
    if informed:  # The refits' parameters come down, and go up again to generate.
        pbcm.informed(0, models, design, np.sin(design), uncertainty="parametric", **options)
    else:
        pbcm.uninformed(0, models, design, **options)

    # For each generating model, one of whose data sets is 1,600 bytes.
    ups, downs = (np.array(sizes[name]) for name in ("device_put", "device_get"))
    assert 0 < len(ups) <= 2 * trips
    assert ups.sum() / m <= 2 * bytes_up
    assert 0 < len(downs) <= 2 * trips
    assert downs.sum() / m <= 2 * 90 * (1 + informed)
