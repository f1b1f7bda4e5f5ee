"""Equality, constant and order restrictions, as the spaces of the parameters that are left."""

import graphlib
import itertools
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from pbcm_jax.core.model.spaces import Interval, Ordered, Space
from pbcm_jax.models.trees import files
from pbcm_jax.models.trees.expressions import NUMBER
from pbcm_jax.models.trees.files import Line


class Restricted(NamedTuple):
    spaces: dict[str, Space]
    # For each name in the equations: the parameter that holds it, and its place in an `Ordered`.
    places: dict[str, tuple[str, int | None]]


def as_lines(restrictions: Any, encoding: str) -> list[Line]:
    """From texts, one text, or the path of a file."""
    if (
        isinstance(restrictions, os.PathLike)
        or isinstance(restrictions, str)
        and os.path.isfile(restrictions)
    ):
        lines = files.read(restrictions, encoding)
    else:
        texts = [restrictions] if isinstance(restrictions, str) else restrictions or ()
        if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
            raise TypeError(
                f"restrictions must be a list of texts such as 'a = u', or a file, not {texts!r}."
            )
        lines = files.lines_of("\n".join(texts), "restrictions")
    return list(files.without_comments(lines))


def restricted(names: Sequence[str], lines: Sequence[Line]) -> Restricted:
    """Of equal parameters the last named is kept, as in MPTinR."""
    relations = [(line, *each) for line in lines for each in _relations(line, names)]
    kept = {name: name for name in names}
    constants: dict[str, float] = {}
    for _, left, sign, right in relations:
        if sign == "=" and isinstance(left, str) and isinstance(right, str):
            kept = {name: kept[right] if own == kept[left] else own for name, own in kept.items()}
    for line, left, sign, right in relations:
        name, value = (left, right) if isinstance(left, str) else (right, left)
        if (
            sign == "="
            and isinstance(value, float)
            and constants.setdefault(kept[name], value) != value
        ):
            raise line.error(f"{name} is fixed at {constants[kept[name]]:g} already")

    free = [name for name in dict.fromkeys(kept.values()) if name not in constants]
    below: dict[str, set[str]] = {name: set() for name in free}
    bounds = {name: [0.0, 1.0] for name in free}
    causes: dict[str | float, Line] = {}
    for line, *sides in ((line, a, b) for line, a, sign, b in relations if sign == "<"):
        low, high = (constants.get(kept[x], kept[x]) if isinstance(x, str) else x for x in sides)
        causes |= {low: line, high: line}
        if isinstance(low, str) and isinstance(high, str):
            below[high] |= {low} - {high}
        elif isinstance(low, str):
            bounds[low][1] = min(bounds[low][1], float(high))
        elif isinstance(high, str):
            bounds[high][0] = max(bounds[high][0], low)
        elif low > high:
            raise line.error("it contradicts the constants")

    spaces: dict[str, Space] = {name: Interval(value, value) for name, value in constants.items()}
    places: dict[str, tuple[str, int | None]] = {name: (name, None) for name in constants}
    for chain in _chains(below, causes):
        (lower, _), (_, upper), label = bounds[chain[0]], bounds[chain[-1]], "<".join(chain)
        for name in chain:
            if not bounds[name][0] <= lower <= upper <= bounds[name][1]:
                raise causes[name].error(
                    "a constant may bound only the ends of an order, and must leave it room"
                )
        spaces[label] = Ordered(lower, upper, len(chain)) if chain[1:] else Interval(lower, upper)
        places |= {name: (label, i if chain[1:] else None) for i, name in enumerate(chain)}
    places = {name: places[kept[name]] for name in names}
    return Restricted({label: spaces[label] for label, _ in places.values()}, places)


def _relations(line: Line, names: Sequence[str]) -> list[tuple[Any, str, Any]]:
    """Between neighbours, with "=" or "<". A side is a name or a number."""
    parts = [part.strip() for part in re.split(r"(<=|>=|==|[<>=])", line.text)]
    if len(parts) < 3:
        raise line.error(
            "write a restriction such as a = u, g = 0.5 or G1 < G2, or an existing file's path"
        )

    def side(text: str) -> str | float:
        if text in names:
            return text
        if found := re.fullmatch(rf"({NUMBER})(?:\s*/\s*([1-9][0-9]{{0,5}}))?", text):
            if (value := float(found[1]) / int(found[2] or 1)) <= 1:
                return value
            raise line.error(f"{text} is no probability")
        raise line.error(f"{text!r} is none of the parameters, which are {', '.join(names)}")

    relations = []
    for (left, right), sign in zip(
        itertools.pairwise(map(side, parts[::2])), parts[1::2], strict=True
    ):
        if not (isinstance(left, str) or isinstance(right, str)):
            raise line.error("it compares two numbers")
        relations.append((right, "<", left) if sign[0] == ">" else (left, sign[0], right))
    return relations


def _chains(below: dict[str, set[str]], causes: dict[Any, Line]) -> list[list[str]]:
    """The rising runs that the orders make, which must neither fork nor join."""
    try:
        order = list(
            graphlib.TopologicalSorter({k: sorted(v) for k, v in below.items()}).static_order()
        )
    except graphlib.CycleError as error:
        raise causes[error.args[1][0]].error("the orders run in a circle") from None
    chains: list[list[str]] = []
    for name in order:
        joined = [chain for chain in chains if below[name] & set(chain)]
        if not joined:
            chains.append([name])
        elif len(joined) == 1 and joined[0][-1] in below[name]:
            joined[0].append(name)
        else:
            raise causes[name].error(
                "orders that share a parameter must make one chain, as a < b < c does"
            )
    return chains
