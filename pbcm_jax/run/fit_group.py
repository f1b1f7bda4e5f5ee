"""Every model's fit to every participant, as one table, and what a population makes of that."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from pbcm_jax.analysis.display.frames import scalar_columns
from pbcm_jax.analysis.populations import random_effects as populations
from pbcm_jax.analysis.populations.evidence import as_log_evidence
from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.closure import digest
from pbcm_jax.core.fitting.problem import Gof, WithDesigns
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.keys import Key, Stream
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.model import Model
from pbcm_jax.core.rows import rows_of, stacked
from pbcm_jax.outcome import is_answer, name_of
from pbcm_jax.run.engine.devices import Devices, Workers, on_its_devices
from pbcm_jax.run.engine.fitter import Fitter, shared_trials
from pbcm_jax.run.engine.progress import Progress
from pbcm_jax.run.fit_many import Cases, fit_cases
from pbcm_jax.run.group import fitters_by_person

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = "participant", "model", "gof", "aic", "bic", "status"


@on_its_devices
def fit_group(
    models: Sequence[Model],
    participants: Mapping[Any, tuple[PyTree, PyTree]],
    *,
    gof: Gof = "nll",
    solver: Solver | None = None,
    progress: bool = True,
    devices: Devices = None,
) -> "pd.DataFrame":
    """A row per participant and model: `participant`, `model`, `gof`, `aic`, `bic` and `status`.

    Each parameter, or each element of one, has a further column. The table serves as it is for
    `random_effects`, and as a `prior` of everyone's estimates. AIC and BIC are twice the nats, and
    NaN for a failed fit or another GOF than "nll".

    Args:
        participants: `(design, data)` by name, as for `informed_group`.
    """
    import pandas as pd

    models = inputs.as_models(models, least=1)
    for model in models:
        for name in model.params.keys() & _COLUMNS:
            raise ValueError(
                f"Model {model.name!r} has a parameter {name!r}, as the table has a column. Rename "
                "it."
            )
    workers = Workers(devices, models)
    people = fitters_by_person(models, participants, gof, solver, workers)
    names = pd.Series(list(participants))
    prices = np.log([max(shared_trials(fitters), 1) for fitters, _ in people])

    def table_of(column: int) -> "pd.DataFrame":
        cases, order = _cases([(fitters[column], batch) for fitters, batch in people])
        fit, model, places = fit_cases(cases, workers, bar), models[column], np.argsort(order)
        params, value, codes = rows_of((fit.params, fit.gof, fit.status.code), places)
        deviance = np.where(is_answer(codes) & (gof == "nll"), 2 * value, np.nan)
        criteria = (deviance + model.n_params * price for price in (2, prices))
        columns = names, model.name, value, *criteria, [*map(name_of, codes)]
        estimates = scalar_columns({name: params[name] for name in model.params})
        return pd.DataFrame(dict(zip(_COLUMNS, columns, strict=True)) | estimates)

    with Progress(progress and workers.leads) as bar:
        # Hosts exchange their results, and so must take the models in one order.
        tables = list((workers.map if workers.hosts == 1 else map)(table_of, range(len(models))))
    return pd.concat(tables).sort_index(kind="stable", ignore_index=True)


def _cases(people: Cases) -> tuple[Cases, list[int]]:
    """As few fitters as can serve everyone, with their data, and whose those are in turn."""
    alike: dict[object, list[int]] = {}
    for number, (fitter, _) in enumerate(people):
        shared = fitter.layout if WithDesigns.suits(fitter.problem) else digest(fitter.design)
        alike.setdefault(shared, []).append(number)
    cases = []
    for numbers in alike.values():
        fitter, data = people[numbers[0]][0], stacked([people[i][1] for i in numbers])
        leaves = jax.tree.leaves(stacked([rows_of(people[i][0].design, None) for i in numbers]))
        places = [i for i, a in enumerate(leaves) if a.tobytes() != a[0].tobytes() * len(a)]
        if places:
            problem = WithDesigns(fitter.problem, places)
            fitter = Fitter(
                fitter.model, problem, fitter.gof, fitter.solver, fitter.block, fitter.backend
            )
            data = data, [leaves[i] for i in places]
        cases.append((fitter, data))
    return cases, [number for numbers in alike.values() for number in numbers]


def random_effects(
    key: Key,
    log_evidence: Any,
    *,
    prior_count: float = 1,
    method: str = "exact",
    evidence: str | None = None,
) -> populations.RandomEffects:
    """How frequent each model is in the population, if each participant follows one of them.

    Args:
        key: A JAX key or an integer seed.
        log_evidence: A DataFrame of participants by models, in nats, where higher is better. Or
            the table that `fit_group` gives.
        prior_count: Of the Dirichlet prior on the frequencies. SPM has 1, and VBA 1 over the
            number of models.
        method: "exact" samples the posterior. "variational" gives those toolboxes' figures, which
            can be far too confident.
        evidence: For `fit_group`'s table: "bic", the default, or "aic".
    """
    table = as_log_evidence(log_evidence, evidence)
    return populations.random_effects(Stream.of(key).key.tolist(), table, prior_count, method)
