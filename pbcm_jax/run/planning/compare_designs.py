"""Model recovery under each of several designs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pbcm_jax.analysis.decisions.rules import Rule
from pbcm_jax.analysis.planning import DesignComparison
from pbcm_jax.analysis.result import Result
from pbcm_jax.core.arrays import PyTree, as_arrays
from pbcm_jax.core.closure import digest
from pbcm_jax.core.crossfit.priors import PriorLike
from pbcm_jax.core.fitting.problem import Gof
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.keys import Key
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.model import Model
from pbcm_jax.run.crossfit import whole_run
from pbcm_jax.run.engine.devices import Devices, on_its_devices
from pbcm_jax.run.engine.progress import Progress


@on_its_devices
def compare_designs(
    key: Key,
    models: Sequence[Model],
    designs: Mapping[Any, PyTree] | Iterable[PyTree],
    *,
    prior: PriorLike = "uniform",
    m: int = 2000,
    rule: Rule = "nominal",
    label: str | None = None,
    gof: Gof = "nll",
    solver: Solver | None = None,
    progress: bool = True,
    chunk_size: int | None = None,
    devices: Devices = None,
) -> DesignComparison:
    """`uninformed` under each design, with the same key: a power analysis.

    Designs of the same shapes share their compiled code. Print the answer, or draw it with
    `plot.power`.

    Args:
        designs: A dict from labels to designs, or a list. If a list's designs differ in one
            number, that labels them. Otherwise their positions do.
        rule: As for `Result.confusion`.
        label: What the labels are, for tables and axes.

    The other arguments are those of `uninformed`.
    """
    models = inputs.as_models(models)
    check_rule(rule, models, gof)
    labelled, variable = _labelled(designs)
    for name, design in labelled.items():
        try:
            inputs.as_design(design, models)
        except (TypeError, ValueError) as error:
            error.add_note(f"This is design {name!r}. designs must hold several whole designs.")
            raise
    options: dict[str, Any] = {"prior": prior, "m": m, "gof": gof, "solver": solver}
    options |= {"progress": progress, "chunk_size": chunk_size, "devices": devices}
    matrices = {}
    with Progress(progress, "Comparing", len(labelled), "designs") as bar:
        for name, design in labelled.items():
            result = whole_run(key, models, design, keep_params=False, **options)
            matrices[name] = result.confusion(rule)
            bar.advance()
    return DesignComparison(matrices, label or variable)


def check_rule(rule: Rule, models: Sequence[Model], gof: Gof) -> None:
    """Try the rule on made-up fits, so that a bad one is refused before any run."""
    k, measure = len(models), "a function" if callable(gof) else inputs.as_gof(gof)
    fits = np.random.default_rng(0).random((k, 20, k))
    names, counts = [model.name for model in models], [model.n_params for model in models]
    Result.from_gof(fits, names, measure=measure, n_params=counts, n_trials=2).confusion(rule)


def _labelled(designs: Any) -> tuple[dict[Any, PyTree], str]:
    is_one = isinstance(designs, str) or hasattr(designs, "columns")
    if isinstance(designs, Iterable) and not (is_one or isinstance(designs, Mapping)):
        designs = list(designs)
    if not isinstance(designs, Mapping | list) or not designs:
        raise ValueError("designs must be a list of designs, or a dict from labels to designs.")
    if isinstance(designs, Mapping):
        return dict(designs), "design"
    tables = [as_arrays(design, f"designs[{i}]") for i, design in enumerate(designs)]
    if all(isinstance(table, dict) and table.keys() == tables[0].keys() for table in tables):
        columns = {name: [table[name] for table in tables] for name in tables[0]}
        varying = [name for name, column in columns.items() if len(set(map(digest, column))) > 1]
        if len(varying) == 1:
            values = [_one_number(entry) for entry in columns[varying[0]]]
            if None not in values and len(set(values)) == len(values):
                return dict(zip(values, designs, strict=True)), str(varying[0])
    return dict(enumerate(designs)), "design"


def _one_number(entry: Any) -> Any:
    """The value of an entry that is the same in every cell, or else None."""
    values = np.unique(entry) if isinstance(entry, np.ndarray) else ()
    return np.asarray(values).item() if len(values) == 1 else None
