"""Models of choices and their times, in seconds.

The design has "mask", which is True for each trial that counts, and may have "deadline". Data are
`{"choice": ..., "rt": ...}`. Each parameter is the same on every trial until `vary` ties it to the
design's conditions.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from pbcm_jax.core.arrays import PyTree, is_whole
from pbcm_jax.core.distributions.response_times.races import LBA, RacingDiffusion
from pbcm_jax.core.distributions.response_times.wiener import Wiener
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.model.spaces import Interval, Space

_NON_DECISION = Interval(0, 2)
_VARIABILITY = {
    "drift_sd": Interval(0, 6),
    "start_range": Interval(0, 0.95),
    "non_decision_range": Interval(0, 1),
}


def diffusion(
    *,
    drift: Space = Interval(-15, 15),
    boundary: Space = Interval(0.1, 10),
    start: Space = Interval(0.02, 0.98),
    non_decision: Space = _NON_DECISION,
    drift_sd: Space | float | None = None,
    start_range: Space | float | None = None,
    non_decision_range: Space | float | None = None,
    full: bool = False,
    lapse: Space | float = 0,
    no_go: int | None = None,
) -> Model:
    """The diffusion model (Ratcliff, 1978), whose parameters are the arguments of `Wiener`.

    Each is a space, and each kind of variability may be a fixed number instead. With `full`, the
    kinds that are not given are free too, and otherwise they are 0.
    """
    spaces = {"drift": drift, "boundary": boundary, "start": start, "non_decision": non_decision}
    given = zip(_VARIABILITY.items(), (drift_sd, start_range, non_decision_range), strict=True)
    kinds = {name: (usual if full else 0) if own is None else own for (name, usual), own in given}
    return _model(Wiener, "diffusion", spaces | kinds | {"lapse": lapse, "no_go": no_go})


def lba(
    accumulators: int = 2,
    *,
    drifts: Space = Interval(-10, 20),
    start_range: Space = Interval(0, 10),
    gap: Space = Interval(0.01, 10),
    non_decision: Space = _NON_DECISION,
    drift_sd: Space | float = 1,
    lapse: Space | float = 0,
    no_go: int | None = None,
) -> Model:
    """The linear ballistic accumulator (Brown and Heathcote, 2008), with a drift for each choice.

    The threshold is `start_range + gap`. One `drift_sd` must stay fixed, to set the scale.
    """

    def with_gap(**given: Any) -> LBA:
        # Either may vary by trial while the other has an axis of accumulators.
        start, rise = (
            given.pop(name) if spaces[name].shape else given.pop(name)[..., None]
            for name in ("start_range", "gap")
        )
        return LBA(start_range=start, threshold=start + rise, **given)

    spaces = {"drifts": _for_each(drifts, accumulators), "start_range": start_range, "gap": gap}
    others = {"non_decision": non_decision, "drift_sd": drift_sd, "lapse": lapse, "no_go": no_go}
    return _model(with_gap, "LBA", spaces | others)


def racing_diffusion(
    accumulators: int = 2,
    *,
    drifts: Space = Interval(0, 20),
    threshold: Space = Interval(0.05, 10),
    non_decision: Space = _NON_DECISION,
    lapse: Space | float = 0,
    no_go: int | None = None,
) -> Model:
    """A race of diffusions (Tillman, Van Zandt and Logan, 2020), with a drift for each choice."""
    spaces = {"drifts": _for_each(drifts, accumulators), "threshold": threshold}
    others = {"non_decision": non_decision, "lapse": lapse, "no_go": no_go}
    return _model(RacingDiffusion, "racing diffusion", spaces | others)


def _for_each(drifts: Space, accumulators: int) -> Space:
    if not is_whole(accumulators, 1):
        raise ValueError(f"accumulators must be the number of choices, not {accumulators!r}.")
    if isinstance(drifts, Interval):
        return Interval(drifts.lower, drifts.upper, accumulators)
    return drifts


def _model(kind: Callable[..., Any], name: str, arguments: Mapping[str, Any]) -> Model:
    spaces = {key: value for key, value in arguments.items() if isinstance(value, Space)}
    fixed = {key: value for key, value in arguments.items() if key not in spaces}
    return Model(functools.partial(_trials, functools.partial(kind, **fixed)), spaces, name=name)


def _trials(kind: Callable[..., Any], params: Params, design: PyTree) -> Any:
    if not isinstance(design, Mapping) or "mask" not in design:
        raise ValueError(
            "A model of response times needs design['mask'], which is True for each trial that "
            "counts. Use from_table, or add numpy.ones(number_of_trials, bool)."
        )
    return kind(**params, deadline=design.get("deadline"), mask=design["mask"])
