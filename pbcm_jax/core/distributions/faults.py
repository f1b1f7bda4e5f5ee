"""Where a data set is impossible under a distribution, and saying so."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import PyTree

# Which entries are impossible, by the path to an array of the data and by cause.
Faults = dict[tuple[str, str], Array]


def data_faults(distribution: Any, data: PyTree, *, whole: bool) -> Faults:
    """Where one data set is impossible.

    Without `whole`, counts may be fractions, as differentiating with respect to them needs,
    unless they all look like proportions.
    """
    if not hasattr(distribution, "faults"):
        return {}
    faults = distribution.faults(data)
    if getattr(distribution, "walls", ()):
        fraction = jnp.abs(data - jnp.round(data)) > 1e-6 * jnp.maximum(data, 1)
        cause = "is not a whole number, as counts must be; multiply proportions by n"
        faults[cause] = fraction & (whole | jnp.all(data <= 1))
    return {key if isinstance(key, tuple) else ("", key): bad for key, bad in faults.items()}


def has_fault(faults: Faults) -> Array:
    return jnp.stack([jnp.bool_(False), *(bad.any() for bad in faults.values())]).any()


def refuse_faults(faults: Faults, data: PyTree, name: str) -> None:
    leaves = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(data)}
    order = sorted(faults, key=lambda key: ("missing" not in key[1], "response" not in key[0], key))
    for path, cause in order:
        if np.any(faults[path, cause]):
            index = tuple(np.argwhere(faults[path, cause])[0].tolist())
            place = name + path + "".join(f"[{i}]" for i in index)
            value = np.asarray(leaves[path], float)[index].round(6).tolist()
            remedy = (
                "for a missed trial, make the mask False there"
                if path
                else "for a cell of counts with no trials, give 0 out of n = 0"
            )
            raise ValueError(f"{place} is {value}, which {cause}. Correct it or, {remedy}.")
