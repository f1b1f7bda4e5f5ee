"""Which estimates lie on the edge of their space."""

import numpy as np
from numpy.typing import ArrayLike

from pbcm_jax.analysis.records.record import Params, Record


def on_edge(values: np.ndarray, lower: ArrayLike, upper: ArrayLike, ordered: bool) -> np.ndarray:
    """Which free values are on a bound or, if `ordered` along the last axis, tied."""
    # A fit on a bound can differ from it by the rounding of the solver's change of coordinates.
    rounding = 8 * np.finfo(np.result_type(values.dtype, np.float32)).eps
    found = np.isclose(values, lower, rounding, 0) | np.isclose(values, upper, rounding, 0)
    if ordered:
        tied = np.isclose(values[..., 1:], values[..., :-1], rounding, 0)
        found[..., 1:] |= tied
        found[..., :-1] |= tied
    return found & np.not_equal(lower, upper)


def bounds_of(record: Record, name: str) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """A model's lower and upper bounds, by parameter. An infinite one is NaN."""
    given = record.settings.get("bounds", {}).get(name, {})
    return {key: (np.array(low, float), np.array(up, float)) for key, (low, up) in given.items()}


def kind_of(record: Record, name: str, parameter: str) -> str | None:
    """The class of a parameter's space, such as "Ordered". Older results do not hold it."""
    return record.settings.get("spaces", {}).get(name, {}).get(parameter)


def free_elements(record: Record, name: str, params: Params) -> Params:
    """For one point: which of its elements are free, among those whose bounds are known."""
    return {
        key: np.broadcast_to(lower != upper, np.shape(params[key]))
        for key, (lower, upper) in bounds_of(record, name).items()
    }


def edges_of(record: Record, name: str, params: Params, *, ties: bool) -> Params:
    """`on_edge` for each of a model's parameters whose bounds are known."""
    return {
        key: on_edge(
            np.asarray(params[key]), *ends, ties and kind_of(record, name, key) == "Ordered"
        )
        for key, ends in bounds_of(record, name).items()
    }
