"""Results and what can be read from them. NumPy only: nothing here runs a fit."""

from pbcm_jax.analysis.estimate import Estimate
from pbcm_jax.analysis.failures import TooManyFailures
from pbcm_jax.analysis.group import GroupResult
from pbcm_jax.analysis.loading import load
from pbcm_jax.analysis.records.storage import DamagedFile
from pbcm_jax.analysis.result import Result

__all__ = ["DamagedFile", "Estimate", "GroupResult", "Result", "TooManyFailures", "load"]
