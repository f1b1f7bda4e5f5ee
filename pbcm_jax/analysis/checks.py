"""Checks that several analyses share."""

from numbers import Real
from typing import Any

import numpy as np

from pbcm_jax.analysis.records.record import Record


def model_index(names: tuple[str, ...], name: Any, argument: str) -> int:
    """The position of a model, given its name or the `Model` itself."""
    name = getattr(name, "name", name)
    if name not in names:
        raise ValueError(f"{argument}: no model is called {name!r}. Choose from {list(names)}.")
    return names.index(name)


def require_pair(names: tuple[str, ...], figure: str) -> None:
    if len(names) != 2:
        remedy = (
            f"Take two first, as in result.pair({names[0]!r}, {names[1]!r})."
            if len(names) > 2
            else "Run it with a rival."
        )
        raise ValueError(f"{figure} compares two models, and this has {len(names)}. {remedy}")


def require_nats(record: Record, figure: str) -> None:
    """Other programs' fits pass unless they were declared to be something else."""
    measure = record.settings.get("gof", "nll")
    if measure != "nll":
        raise ValueError(
            f"{figure} works in nats, but these fits are by {measure}. Run with gof='nll'."
        )


def observed_gof(record: Record, figure: str) -> np.ndarray:
    """Each model's GOF on the real data."""
    if record.observation is None:
        raise ValueError(
            f"{figure} needs fits to real data, and this result has none. Use informed(), or "
            "pass data= to uninformed() or observed= to from_gof()."
        )
    return np.array([float(record.observation.fits[name].gof) for name in record.names])


def check_alpha(alpha: Any) -> None:
    if not (isinstance(alpha, Real) and 0 < float(alpha) < 1):
        raise ValueError(f"alpha must be a number between 0 and 1, such as 0.05; got {alpha!r}.")
