"""A record from fits that another program made."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pbcm_jax.analysis.records.record import Observation, Record
from pbcm_jax.outcome import Fit, Status


def external_record(
    gof: Any,
    names: Sequence[str],
    observed: Any,
    measure: str | None,
    n_params: Any,
    n_trials: float | None,
    tie_tolerance: float | None,
) -> Record:
    """See `Result.from_gof`."""
    names = _checked_names(names)
    k = len(names)
    try:
        given = np.asarray(_from_r_table(gof) if hasattr(gof, "keys") else gof)
        values = np.array(given, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"gof must be numbers of shape ({k}, m, {k}): {error}") from error
    if values.ndim != 3 or values.shape[::2] != (k, k) or not values.size:
        raise ValueError(
            f"gof has shape {values.shape}, but {k} names need ({k}, m, {k}) with m at least 1: "
            "generating model, replicate, fitted model."
        )
    finite = np.isfinite(values)
    for f, name in enumerate(names):
        if not finite[..., f].any():
            raise ValueError(f"gof: no fit of {name} is finite. Check the program that made them.")
    if tie_tolerance is None:
        tie_tolerance = _default_tolerance(values, given.dtype)
    elif not 0 <= tie_tolerance < math.inf:
        raise ValueError(f"tie_tolerance must be finite and not negative; got {tie_tolerance!r}.")
    if n_trials is not None and not 1 <= n_trials < math.inf:
        raise ValueError(f"n_trials must be the number of trials, at least 1; got {n_trials!r}.")
    if n_params is not None:
        counts = _per_model(n_params, names, "n_params")
        if (counts < 0).any() or (counts % 1).any():
            raise ValueError(f"n_params must be whole numbers, 0 or more; got {n_params!r}.")
        n_params = tuple(int(count) for count in counts)
    if measure is not None and not isinstance(measure, str):
        raise ValueError(f"measure must be a word, such as 'nll' or 'RSS'; got {measure!r}.")
    if measure and measure.lower() in ("nll", "rmsd"):
        measure = measure.lower()
    observation = None
    if observed is not None:
        fits = (
            Fit({}, x, Status(Status.CONVERGED)) for x in _per_model(observed, names, "observed")
        )
        observation = Observation(dict(zip(names, fits, strict=True)))
    return Record(
        names=names,
        replicates=np.arange(values.shape[1]),
        gof=values,
        status=np.where(finite, np.uint8(Status.CONVERGED), np.uint8(Status.NOT_REPORTED)),
        flags=np.zeros(values.shape, np.uint8),
        tie_tolerance=float(tie_tolerance),
        settings={"kind": "external"} | ({"gof": measure} if measure else {}),
        n_params=n_params,
        n_trials=n_trials,
        observation=observation,
    )


def _checked_names(names: Any) -> tuple[str, ...]:
    listed = () if isinstance(names, str) or not np.iterable(names) else tuple(names)
    if len(listed) < 2 or not all(isinstance(name, str) for name in listed):
        raise ValueError(f"names must be two or more strings, one per model; got {names!r}.")
    if len(set(listed)) < len(listed):
        raise ValueError(f"names holds a duplicate: {list(listed)}. Give each model its own name.")
    return tuple(map(str, listed))


def _per_model(given: Any, names: tuple[str, ...], argument: str) -> np.ndarray:
    advice = f"{argument} must be one finite number for each of {list(names)}; got {given!r}."
    try:
        by_name = hasattr(given, "keys") and all(name in given for name in names)
        values = np.array([given[name] for name in names] if by_name else given, float).ravel()
    except (TypeError, ValueError) as error:
        raise ValueError(advice) from error
    if len(values) != len(names) or not np.isfinite(values).all():
        raise ValueError(advice)
    return values


def _default_tolerance(values: np.ndarray, dtype: np.dtype) -> float:
    """The other solver's accuracy is unknown, so allow for little more than rounding."""
    sizes = np.abs(values[:, :10_000])
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    relative = max(1e-9, 4 * float(np.finfo(dtype).eps)) if dtype.kind == "f" else 1e-9
    return relative * float(np.median(sizes)) if len(sizes) else 0.0


def _from_r_table(table: Any) -> np.ndarray:
    """The output of `pbcm.di` or `pbcm.du` in R's pbcm, as (2, m, 2)."""
    missing = [column for column in ("generator", "GoF1", "GoF2") if column not in table]
    if missing:
        raise ValueError(f"a table is read as the output of R's pbcm, and this lacks {missing}.")
    generator = np.asarray(table["generator"], str)
    fits = np.column_stack([np.asarray(table[column], float) for column in ("GoF1", "GoF2")])
    first, second = (fits[generator == label] for label in ("model1", "model2"))
    if not len(first) == len(second) == len(fits) / 2:
        found = dict(
            zip(*(x.tolist() for x in np.unique(generator, return_counts=True)), strict=True)
        )
        raise ValueError(f"generator must be 'model1' and 'model2' equally often, not {found}.")
    return np.stack([first, second])
