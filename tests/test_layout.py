import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import pbcm_jax

PACKAGE = Path(pbcm_jax.__file__).parent
MAY_USE = {
    "core": set(),
    "models": {"core"},
    "analysis": set(),
    "data": set(),
    "run": {"core", "analysis"},
    "plot": {"core", "analysis"},
}
BELOW_ALL = {"outcome", "version"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for layer, allowed in MAY_USE.items():
        names = {name for path in (PACKAGE / layer).rglob("*.py") for name in imports(path)}
        used = {f"{name}.".split(".")[1] for name in names if name.startswith("pbcm_jax")}
        assert layer in used
        assert used <= {layer} | allowed | BELOW_ALL, layer
        if layer in ("analysis", "data"):
            assert not {name for name in names if name.split(".")[0] in ("jax", "optax")}


def test_no_module_imports_itself_by_way_of_others():
    def needs(path):
        nodes = ast.parse(path.read_text(encoding="utf-8")).body
        found = [node for node in nodes if isinstance(node, ast.ImportFrom)]
        named = {f"{node.module}.{alias.name}" for node in found for alias in node.names}
        return (named | {node.module for node in found}) & modules.keys()

    paths = [path for path in PACKAGE.rglob("*.py") if path.stem != "__init__"]
    modules = {".".join(p.relative_to(PACKAGE.parent).with_suffix("").parts): p for p in paths}
    order = graphlib.TopologicalSorter({name: needs(path) for name, path in modules.items()})
    assert len(list(order.static_order())) == len(modules) > 100


def test_importing_turns_on_float64_and_changes_nothing_else(monkeypatch):
    monkeypatch.delenv("JAX_ENABLE_X64", raising=False)
    script = """
import os, sys, jax, matplotlib
def state():
    return dict(os.environ), dict(jax.config.values), matplotlib.get_backend(auto_select=False)
before = state()
import pbcm_jax
after = state()
assert after[0] == before[0] and after[2] == before[2]
assert {key: after[1][key] for key in before[1]} == before[1] | {"jax_enable_x64": True}
assert "matplotlib.pyplot" not in sys.modules
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend exists.
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=600).returncode == 0


@pytest.mark.parametrize("by_variable", [True, False])
def test_float32_can_be_chosen(monkeypatch, by_variable):
    monkeypatch.delenv("JAX_ENABLE_X64", raising=False)
    if by_variable:
        monkeypatch.setenv("JAX_ENABLE_X64", "0")
    script = f"""
import jax, pbcm_jax as pbcm
if not {by_variable}:
    jax.config.update("jax_enable_x64", False)
assert pbcm.Poisson(2).mean.dtype == "float32"
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=600).returncode == 0
