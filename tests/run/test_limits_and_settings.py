"""Stated limits, and whatever the caller has configured."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from small_models import LAGS, RATE, RECALL, RETENTION, assert_identical, recall_run

import pbcm_jax as pbcm
from pbcm_jax.core import limits


def test_too_many_parameters_or_cells_are_refused():
    wide = pbcm.Model(RATE.fn, {"p": pbcm.Interval(0, 1, 20_000)})
    with pytest.raises(ValueError, match="20,000 free parameters, and the limit is 2,000"):
        pbcm.fit(wide, {"n": 10}, np.ones(20_000))
    with pytest.raises(ValueError, match="20,000,000 values in a data set, and the limit is"):
        pbcm.parameter_recovery(0, RATE, {"n": np.ones(20_000_000, np.int8)})


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/slurm/job/step", "slurm", ("memory.max", "memory.current", "inactive_file")),
        (
            "5:cpu:/\n4:memory:/docker/x",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_cgroups_limit_counts(membership, folder, files, tmp_path, monkeypatch):
    limit, use, cache = files
    (tmp_path / folder).mkdir()
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / folder / limit).write_text(f"{2**30}\n")
    (tmp_path / folder / use).write_text(f"{3 * 2**28}\n")
    (tmp_path / folder / "memory.stat").write_text(f"anon 1\n{cache} {2**28}\n")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "cgroup")
    with pytest.raises(MemoryError, match=r"0\.5 GiB is available.*cgroup"):
        recall_run(m=10**7)
    with pytest.raises(MemoryError, match="1,000,000 values, needs 0.8 GiB"):
        pbcm.fit(RATE, {"n": np.ones(10**6)}, np.ones(10**6))


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_a_ulimit_counts():
    script = """
import resource, psutil, pytest, small_models
small_models.recall_run(m=20)
most = psutil.Process().memory_info().vms + 2**30
resource.setrlimit(resource.RLIMIT_AS, (most, most))
with pytest.raises(MemoryError, match="ulimit"):
    small_models.recall_run(m=10**7)
"""
    assert (
        subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1]).returncode
        == 0
    )


def test_workers_inherit_the_callers_matmul_precision():
    seen = set()

    def watched(p, design):
        seen.add(jax.default_matmul_precision.value)
        return RATE.fn(p, design)

    with jax.default_matmul_precision("highest"):
        pbcm.fit_many(pbcm.Model(watched, RATE.params), {"n": 10}, [3, 4], progress=False)
    assert seen == {"highest"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("jax_numpy_rank_promotion", "raise"),
        ("jax_numpy_dtype_promotion", "strict"),
        ("jax_debug_nans", True),
    ],
)
def test_jaxs_strict_modes_change_nothing(name, value):
    expected, before = recall_run(), getattr(jax.config, name)
    jax.config.update(name, value)
    try:
        result = recall_run()
        fit = pbcm.fit(RETENTION[0], LAGS, RECALL)
    finally:
        jax.config.update(name, before)
    assert_identical(result, expected)
    assert float(fit.gof) == pytest.approx(expected.observed["power"].gof)


def test_keys_of_any_generator():
    with jax.default_prng_impl("rbg"):
        raw, typed = jax.random.PRNGKey(3), jax.random.key(3)
    assert_identical(recall_run(raw), recall_run(typed))
    draws = [pbcm.simulate(key, RATE, {"p": 0.5}, {"n": jnp.full(9, 99)}) for key in (raw, typed)]
    np.testing.assert_array_equal(*draws)


def test_the_bar_stays_out_of_a_log(capfd):
    recall_run(progress=True)
    assert capfd.readouterr() == ("", "")
