"""Built-in models. Each is made with the public `Model`, as a user's would be."""

from pbcm_jax.models.accumulators import collapsing_diffusion, leaky_accumulator
from pbcm_jax.models.bandits import (
    bandit_design,
    choice_kernel,
    random_choice,
    rescorla_wagner,
    rescorla_wagner_kernel,
    win_stay_lose_shift,
)
from pbcm_jax.models.categorization import gcm, gcm_gamma
from pbcm_jax.models.coins import fair_coin, unfair_coin
from pbcm_jax.models.integration import factorial_design, flmp, lim, weighted_average
from pbcm_jax.models.normals import normal, unit_normal
from pbcm_jax.models.recognition import (
    dual_process,
    equal_variance,
    mixture_detection,
    two_high_threshold,
    unequal_variance,
)
from pbcm_jax.models.response_times import diffusion, lba, racing_diffusion
from pbcm_jax.models.retention import (
    exponential,
    hyperbolic,
    power,
    power_exponent,
    sum_of_exponentials,
)
from pbcm_jax.models.speed_accuracy import sat_diffusion, sat_exponential
from pbcm_jax.models.trees.counts import tree_data
from pbcm_jax.models.trees.tree import tree

__all__ = [
    "bandit_design",
    "choice_kernel",
    "collapsing_diffusion",
    "diffusion",
    "dual_process",
    "equal_variance",
    "exponential",
    "factorial_design",
    "fair_coin",
    "flmp",
    "gcm",
    "gcm_gamma",
    "hyperbolic",
    "lba",
    "leaky_accumulator",
    "lim",
    "mixture_detection",
    "normal",
    "power",
    "power_exponent",
    "racing_diffusion",
    "random_choice",
    "rescorla_wagner",
    "rescorla_wagner_kernel",
    "sat_diffusion",
    "sat_exponential",
    "sum_of_exponentials",
    "tree",
    "tree_data",
    "two_high_threshold",
    "unequal_variance",
    "unfair_coin",
    "unit_normal",
    "weighted_average",
    "win_stay_lose_shift",
]
