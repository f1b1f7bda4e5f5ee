"""The two coins of Wagenmakers et al. (2004, Example 3).

The design is `{"n": tosses}`, and the data count heads.
"""

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.distributions.discrete import Binomial
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.model.spaces import Interval, Space


def fair_coin() -> Model:
    """Heads out of `design["n"]` tosses with p = 0.5 (Wagenmakers et al., 2004, Example 3)."""
    return Model(_coin, {"theta": Interval(0.5, 0.5)}, name="fair")


def unfair_coin(*, theta: Space = Interval(0, 1)) -> Model:
    """Heads out of `design["n"]` tosses with p = theta (Wagenmakers et al., 2004, Example 3)."""
    return Model(_coin, {"theta": theta}, name="unfair")


def _coin(params: Params, design: PyTree) -> Binomial:
    return Binomial(design["n"], params["theta"])
