"""Figures. Each takes a result, draws only on the `ax` given (or a new one), and returns it."""

from pbcm_jax.plot.curves import fits
from pbcm_jax.plot.histograms import differences
from pbcm_jax.plot.landscapes import landscape
from pbcm_jax.plot.matrices import confusion
from pbcm_jax.plot.overviews import group, pairs, participants
from pbcm_jax.plot.parameters import mimicry, recovery, trade_offs
from pbcm_jax.plot.planning import power
from pbcm_jax.plot.populations import frequencies
from pbcm_jax.plot.ratings import roc
from pbcm_jax.plot.response_times import quantiles

__all__ = [
    "confusion",
    "differences",
    "fits",
    "frequencies",
    "group",
    "landscape",
    "mimicry",
    "pairs",
    "participants",
    "power",
    "quantiles",
    "recovery",
    "roc",
    "trade_offs",
]
