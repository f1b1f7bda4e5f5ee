import os
from pathlib import Path

import jax
import matplotlib
import pytest

matplotlib.use("Agg")


def pytest_configure(config):
    # Compiling takes most of the time, so workers, subprocesses and later runs share the results.
    folder = str(config.rootpath / ".pytest_cache" / "jax")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
    os.environ["OPENBLAS_NUM_THREADS"] = (
        "1"  # Its idle threads would spin on the other worker's core.
    )
    if jax.__version_info__ < (0, 11):  # As `core/compiling.py` does, for the tests' own `jit`s.
        os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(scope="session")
def shared():
    """The folder of real data sets, which their licences keep out of the project."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the real data sets in ../shared/data")
    return folder


@pytest.fixture
def float32():
    with jax.enable_x64(False):
        yield


@pytest.fixture(params=["float64", "float32"])
def precision(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param
