"""Model mimicry by the parametric bootstrap cross-fitting method and landscaping, in JAX."""

import os as _os

import jax as _jax

from pbcm_jax import models, plot
from pbcm_jax.analysis.estimate import Estimate
from pbcm_jax.analysis.failures import TooManyFailures
from pbcm_jax.analysis.group import GroupResult
from pbcm_jax.analysis.loading import load
from pbcm_jax.analysis.planning import TargetNotReached
from pbcm_jax.analysis.result import Result
from pbcm_jax.core.crossfit.priors import sample_prior
from pbcm_jax.core.crossfit.replicate import replicate, simulate
from pbcm_jax.core.crossfit.smoothed import smoothed_recovery
from pbcm_jax.core.distributions.base import Normal
from pbcm_jax.core.distributions.discrete import Binomial, Categorical, Multinomial, Poisson
from pbcm_jax.core.distributions.response_times.bins import TimeBins
from pbcm_jax.core.distributions.response_times.quantiles import QuantileG2
from pbcm_jax.core.distributions.response_times.races import LBA, RacingDiffusion
from pbcm_jax.core.distributions.response_times.wiener import Wiener
from pbcm_jax.core.distributions.sequential import Sequential
from pbcm_jax.core.distributions.simulated import Simulated
from pbcm_jax.core.fitting.solvers.gradient import ProjectedGradient
from pbcm_jax.core.fitting.solvers.newton import ProjectedNewton
from pbcm_jax.core.model.external import ExternalModel
from pbcm_jax.core.model.model import Model
from pbcm_jax.core.model.spaces import Interval, Ordered, Simplex
from pbcm_jax.data.from_table import from_table
from pbcm_jax.outcome import Fit, Status
from pbcm_jax.run.crossfit import informed, parameter_recovery, uninformed
from pbcm_jax.run.engine.from_data import resample_iid
from pbcm_jax.run.fit import fit
from pbcm_jax.run.fit_group import fit_group, random_effects
from pbcm_jax.run.fit_many import fit_many
from pbcm_jax.run.group import informed_group
from pbcm_jax.run.planning.compare_designs import compare_designs
from pbcm_jax.run.planning.optimize_design import optimize_design
from pbcm_jax.run.planning.sample_size import sample_size
from pbcm_jax.run.resimulate import predictive_check, resimulate
from pbcm_jax.run.selection.compare import compare
from pbcm_jax.run.selection.complexity import complexity
from pbcm_jax.run.selection.evidence import log_evidence
from pbcm_jax.version import __version__ as __version__

# For the whole process: JAX cannot trace one NumPy array in both precisions, so a switch inside
# each call would break the user's own code.
if "JAX_ENABLE_X64" not in _os.environ:
    _jax.config.update("jax_enable_x64", True)

__all__ = [
    "LBA",
    "Binomial",
    "Categorical",
    "Estimate",
    "ExternalModel",
    "Fit",
    "GroupResult",
    "Interval",
    "Model",
    "Multinomial",
    "Normal",
    "Ordered",
    "Poisson",
    "ProjectedGradient",
    "ProjectedNewton",
    "QuantileG2",
    "RacingDiffusion",
    "Result",
    "Sequential",
    "Simplex",
    "Simulated",
    "Status",
    "TargetNotReached",
    "TimeBins",
    "TooManyFailures",
    "Wiener",
    "compare",
    "compare_designs",
    "complexity",
    "fit",
    "fit_group",
    "fit_many",
    "from_table",
    "informed",
    "informed_group",
    "load",
    "log_evidence",
    "models",
    "optimize_design",
    "parameter_recovery",
    "plot",
    "predictive_check",
    "random_effects",
    "replicate",
    "resample_iid",
    "resimulate",
    "sample_prior",
    "sample_size",
    "simulate",
    "smoothed_recovery",
    "uninformed",
]
