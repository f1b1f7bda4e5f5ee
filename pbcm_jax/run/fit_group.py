"""Every model's fit to every participant, as one table, and what a population makes of that."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from pbcm_jax.analysis.bounds import on_edge
from pbcm_jax.analysis.display.frames import scalar_columns
from pbcm_jax.analysis.populations import random_effects as populations
from pbcm_jax.analysis.populations.evidence import as_log_evidence
from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.closure import digest
from pbcm_jax.core.compiling import compiled
from pbcm_jax.core.fitting.problem import Gof, WithDesigns
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.keys import Key, Stream
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.coordinates import Coordinates
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.model.spaces import Ordered, Space
from pbcm_jax.core.rows import rows_of, stacked
from pbcm_jax.outcome import Status, is_answer, name_of
from pbcm_jax.run.emulation.fitter import EmulatedFitter
from pbcm_jax.run.engine.devices import Devices, Workers, on_its_devices
from pbcm_jax.run.engine.fitter import Fitter, shared_trials
from pbcm_jax.run.engine.identification import on_plateaus
from pbcm_jax.run.engine.progress import Progress
from pbcm_jax.run.engine.structure import Structures
from pbcm_jax.run.fit_many import Cases, fit_cases
from pbcm_jax.run.group import fitters_by_person

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = "participant", "model", "gof", "aic", "bic", "status", "on_bound", "identified", "note"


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

    `on_bound` is True if an estimate lies on a bound or a tie, `identified` is False if other
    values fit as well, and `note` names those parameters. Each parameter, or each element of one,
    has a further column. The table serves as it is for `random_effects`, and as a `prior`.

    AIC and BIC are twice the nats, and count the parameters that each one's design can identify.
    They are NaN for a failed fit or another GOF than "nll", and so is BIC where N is unknown.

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
    trials = [shared_trials(fitters) for fitters, _ in people]
    prices = np.log([np.nan if n is None else max(n, 1) for n in trials])

    def table_of(column: int) -> "pd.DataFrame":
        own = [(fitters[column], batch) for fitters, batch in people]
        cases, members = _cases(own)
        fit, model = fit_cases(cases, workers, bar), models[column]
        places = np.argsort(np.concatenate(members))
        params, value, codes = rows_of((fit.params, fit.gof, fit.status.code), places)
        params, converged = {name: params[name] for name in model.params}, codes == Status.CONVERGED
        ranks, is_open, sure = _identification(own, cases, members, params, converged)
        deviance = np.where(is_answer(codes) & (gof == "nll"), 2 * value, np.nan)
        criteria = (deviance + ranks * price for price in (2, prices))
        marks = _marks(model, params, converged, is_open, sure)
        columns = names, model.name, value, *criteria, [*map(name_of, codes)], *marks
        return pd.DataFrame(dict(zip(_COLUMNS, columns, strict=True)) | scalar_columns(params))

    with Progress(progress and workers.leads) as bar:
        # Hosts exchange their results, and so must take the models in one order.
        tables = list((workers.map if workers.hosts == 1 else map)(table_of, range(len(models))))
    return pd.concat(tables).sort_index(kind="stable", ignore_index=True)


def _cases(people: Cases) -> tuple[Cases, list[list[int]]]:
    """As few fitters as can serve everyone, with their data, and whose each one's are."""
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
    return cases, list(alike.values())


def _identification(
    people: Cases, cases: Cases, members: list[list[int]], params: Params, converged: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each one's rank, which elements are open, and whether the others are surely identified."""
    model, n, structures = people[0][0].model, len(people), Structures()
    ranks, sure = np.zeros(n, int), np.zeros(n, bool)
    is_open = np.zeros((n, len(scalar_columns(params))), bool)
    x = np.asarray(_encoded(OrderedDict(model.params), params)) if model.n_params else None
    for (fitter, data), numbers in zip(cases, map(np.array, members), strict=True):
        if x is not None and fitter.searches and (fitted := converged[numbers]).any():
            is_open[numbers[fitted]] = on_plateaus(fitter, *rows_of((data, x[numbers]), fitted))
        for row, who in enumerate(numbers):
            ranks[who], never = structures.of(people[who][0], fitter, rows_of(data, [row]))
            if never is not None:
                is_open[who] |= never
                # An emulator's own error can hide a ridge of its simulator.
                sure[who] = not isinstance(fitter, EmulatedFitter)
    return ranks, is_open, sure


@compiled
def _encoded(spaces: Mapping[str, Space], params: Params) -> Array:
    return jax.vmap(Coordinates(spaces).encode)(params)


def _marks(
    model: Model, params: Params, converged: np.ndarray, is_open: np.ndarray, sure: np.ndarray
) -> tuple["pd.Series", "pd.Series", list[str]]:
    """The columns `on_bound`, `identified` and `note`."""
    import pandas as pd

    edges = {}
    for name, space in model.params.items():
        ends = getattr(space, "lower", 0), getattr(space, "upper", 1)
        edges[name] = on_edge(params[name], *ends, isinstance(space, Ordered))
    columns = scalar_columns(edges)
    labels = np.array(list(columns), str)
    on_bound = np.reshape([*columns.values()], is_open.T.shape).T.astype(bool) & converged[:, None]
    notes = [
        " ".join(
            f"{what}: {', '.join(labels[marked])}."
            for what, marked in (("On a bound", edge), ("Not identified", unknown))
            if marked.any()
        )
        for edge, unknown in zip(on_bound, is_open, strict=True)
    ]
    identified = pd.Series(~is_open.any(axis=1), dtype="boolean")
    return pd.Series(on_bound.any(axis=1)), identified.mask(identified & ~(sure & converged)), notes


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
        log_evidence: A DataFrame of participants by models, or the table that `fit_group` gives.
        prior_count: Of the Dirichlet prior on the frequencies. SPM has 1, and VBA 1 over the
            number of models.
        method: "exact" samples the posterior. "variational" gives those toolboxes' figures, which
            can be far too confident.
        evidence: What the table holds: "log" for log evidences in nats, "bic" or "aic". Without
            it, `fit_group`'s gives its BIC. Another is taken for log evidences, but is refused if
            it looks like a criterion, as when it is all positive.
    """
    table = as_log_evidence(log_evidence, evidence)
    return populations.random_effects(Stream.of(key).key.tolist(), table, prior_count, method)
