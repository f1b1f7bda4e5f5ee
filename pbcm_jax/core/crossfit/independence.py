"""The check that a `Simulated` trial gives each cell noise of its own."""

from collections.abc import Iterable

import jax
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.closure import Closure, run
from pbcm_jax.core.keys import as_key
from pbcm_jax.core.model.model import Model, Params

_TRIALS = 2048
_LEAST_SHARE = 0.05  # A rarer event's correlations are too far from normal.
_MOST_Z = 9  # Beyond chance, even among the half million pairs of the most cells.


def require_independent_cells(model: Model, design: PyTree, points: Iterable[Params]) -> None:
    """Raise if the outcomes of two cells are correlated at any of these parameters."""

    def trials(params: Params, design: PyTree) -> Array:
        one_hot = model.distribution(params, design).one_hot
        return jax.vmap(lambda key: one_hot(key).argmax(-1))(jax.random.split(as_key(0), _TRIALS))

    closure = None
    for params in points:
        closure = closure or Closure(trials, params, design)
        codes = np.reshape(run(closure, params, design), (_TRIALS, -1))
        # Each cell's outcomes are split as evenly as they can be.
        middle = np.median(codes, axis=0)
        below, above = codes < middle, codes > middle
        events = np.where(below.sum(axis=0) > above.sum(axis=0), below, above)
        if len(cells := np.flatnonzero(events.mean(axis=0) >= _LEAST_SHARE)) < 2:
            continue
        r = np.abs(np.triu(np.corrcoef(events[:, cells].T), 1))
        if r.max() * _TRIALS**0.5 > _MOST_Z:
            one, other = cells[np.argwhere(r == r.max())[0]]
            raise ValueError(
                f"In model {model.name!r}, the outcomes of cells {one} and {other} correlate "
                f"{r.max():.2f}, so one draw of noise serves both. Give each cell its own, as in "
                "jax.random.normal(key, design['x'].shape), and split the key for each draw."
            )
