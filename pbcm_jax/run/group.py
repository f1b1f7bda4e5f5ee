"""The informed cross-fitting for many participants at once."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from pbcm_jax.analysis.group import GroupResult
from pbcm_jax.analysis.records.participants import label as label_of
from pbcm_jax.analysis.result import Result
from pbcm_jax.core.arrays import PyTree, as_arrays
from pbcm_jax.core.fitting.problem import Gof
from pbcm_jax.core.fitting.real_data import refuse_slips
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.keys import Key, Stream
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.external import code_of
from pbcm_jax.core.model.model import Model
from pbcm_jax.run.engine.checkpoint import Folder, for_group
from pbcm_jax.run.engine.devices import Devices, Workers, on_its_devices
from pbcm_jax.run.engine.fitter import Fitter
from pbcm_jax.run.engine.from_data import FromData, Uncertainty
from pbcm_jax.run.engine.preparation import errors_naming
from pbcm_jax.run.engine.real_data import possible_data
from pbcm_jax.run.engine.schedule import Schedule
from pbcm_jax.run.engine.simulator import Simulator
from pbcm_jax.run.engine.study import Study
from pbcm_jax.run.routes import fitters_for

_SHARE = 8  # Each of many designs brings few data sets, and a block's padding has its cost.


@on_its_devices
def informed_group(
    key: Key,
    models: Sequence[Model],
    participants: Mapping[Any, tuple[PyTree, PyTree]],
    *,
    m: int | range = 1000,
    uncertainty: Uncertainty = None,
    gof: Gof = "nll",
    solver: Solver | None = None,
    keep_params: bool = True,
    progress: bool = True,
    chunk_size: int | None = None,
    devices: Devices = None,
    checkpoint: Folder | None = None,
) -> GroupResult:
    """`informed` for each participant, on a random stream that goes by their name.

    Each replicate also takes one or two further data sets, which correct the group's `total`.

    Args:
        participants: `(design, data)` by name. Designs may differ. Those whose arrays have the
            same shapes share compiled code, so pad unequal ones with n = 0 or a mask.
        checkpoint: A folder, in which each participant gets one of their own. `load` opens it.

    The other arguments are those of `informed`.
    """
    stream, models = Stream.of(key), inputs.as_models(models)
    schedule, labels = Schedule(models, m, progress, chunk_size, devices), _labels(participants)
    people = fitters_by_person(models, participants, gof, solver, schedule.workers)
    samplers: dict[object, Simulator] = {}  # Tracing one takes longer than most fits.
    studies = []
    for label, (fitters, batch) in zip(labels, people, strict=True):
        with errors_naming(label):
            simulators = []
            for fitter in fitters:
                if fitter.layout not in samplers or code_of(fitter.model):
                    samplers[fitter.layout] = fitter.simulator()
                simulators.append(samplers[fitter.layout].under(fitter.design))
            source = FromData(fitters, simulators, batch, uncertainty)
        own = stream._replace(participant=label)
        studies.append(Study(own, fitters, source, batch, keep_params, len(labels)))
    identities = {who: study.identity for who, study in zip(participants, studies, strict=True)}
    records = schedule.run(studies, for_group(checkpoint, identities))
    pairs = zip(participants, records, strict=True)
    return GroupResult({who: Result(record) for who, record in pairs if len(record.replicates)})


def fitters_by_person(
    models: Sequence[Model],
    participants: Mapping[Any, tuple[PyTree, PyTree]],
    gof: Gof,
    solver: Solver | None,
    workers: Workers,
) -> list[tuple[list[Fitter], PyTree]]:
    """Each one's fitters and batch of one data set. Designs of the same shapes are traced once."""
    templates: dict[str, list[Fitter]] = {}
    people = []
    for label, (design, data) in zip(_labels(participants), participants.values(), strict=True):
        with errors_naming(label):
            design = as_arrays(design, "design")
            layout = str(jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), design))
            if layout not in templates:
                templates[layout] = fitters_for(
                    models, design, gof, solver, workers.backend, _SHARE
                )
            fitters = []
            for template in templates[layout]:
                own = jax.tree.map(lambda x, like: x.astype(like.dtype), design, template.design)
                if template.model.check:
                    template.model.check(template.model, own)
                fitters.append(template.under(own))
            people.append((fitters, possible_data(fitters, data, "data", many=False)))
    # A slip that one person's trials leave in doubt is plain in everyone's.
    labels = [f"the data of participant {label!r}" for label in _labels(participants)]
    for i, model in enumerate(models):
        pairs = [(fitters[i].design, batch) for fitters, batch in people]
        refuse_slips(model, dict(zip(labels, pairs, strict=True)), gof)
    return people


def _labels(participants: Any) -> list[str]:
    """Names as text, the same whether they came from Python, NumPy or pandas."""
    if not isinstance(participants, Mapping) or not participants:
        raise ValueError("participants must be a dict from one or more names to (design, data).")
    labels = []
    for name, pair in participants.items():
        label = label_of(name)
        if not isinstance(pair, Sequence) or len(pair) != 2:
            raise ValueError(
                f"participants: the entry for {label!r} must be a pair (design, data)."
            )
        if label in labels:
            raise ValueError(f"participants has two names that read {label!r}. Rename one.")
        labels.append(label)
    return labels
