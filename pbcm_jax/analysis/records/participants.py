"""Participants' ids: as text, and as JSON that keeps their types."""

import datetime
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np

ROSTER = "participants.json"  # In a group's checkpoint: everyone's id, in order.


def _timestamp(text: str) -> Any:
    import pandas as pd

    return pd.Timestamp(text)


_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "date": datetime.date.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
    "Timestamp": _timestamp,
    "UUID": uuid.UUID,
}


def label(who: Any) -> str:
    """The id as text, the same whether it came from Python, NumPy or pandas."""
    return ", ".join(map(str, who)) if isinstance(who, tuple) else str(who)


def encode(who: Any) -> Any:
    kind = type(who)
    if who is None or kind in (str, int, float, bool):
        return who
    if isinstance(who, tuple):
        return [encode(part) for part in who]
    if isinstance(who, np.generic) and who.dtype.kind in "biufUM":
        return {"numpy": who.dtype.str, "value": str(who) if who.dtype.kind == "M" else who.item()}
    if kind.__name__ in _FROM_TEXT:
        return {"type": kind.__name__, "value": str(who)}
    raise TypeError(
        f"Participant {who!r} is named by a {kind.__name__}, which cannot be saved without pickle. "
        "Use text, numbers, dates or tuples of them."
    )


def decode(node: Any) -> Any:
    if isinstance(node, list):
        return tuple(map(decode, node))
    if not isinstance(node, dict):
        return node
    if "numpy" in node:
        return np.array(node["value"], node["numpy"])[()]
    return _FROM_TEXT[node["type"]](node["value"])
