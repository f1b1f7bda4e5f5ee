"""What is done to the data that users give, and never to those that a run simulates."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from pbcm_jax.core.arrays import PyTree, as_array
from pbcm_jax.core.distributions.response_times.fast_guesses import refuse_fast_guesses
from pbcm_jax.core.fitting.problem import Problem
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.external import code_of
from pbcm_jax.core.model.model import Model, RealData


def in_both_categories(
    model: Model, problem: Problem, data: PyTree, label: str, *, many: bool
) -> PyTree:
    """Counts of "yes" alone, as `from_table` gives them, for a model that knows which that is."""
    if not getattr(model.check_data, "yes_is_last", False) or problem.shapes.shape[-1] != 2:
        return data
    counts = data if isinstance(data, Mapping) else as_array(data, label)
    if isinstance(counts, Mapping) or counts.shape[many:] != problem.shapes.shape[:-1]:
        return data
    n = problem.blank_distribution().n
    if many and counts.shape == problem.shapes.shape and np.array_equal(counts.sum(axis=-1), n):
        return data  # One whole data set, which lacks the axis of data sets.
    return jnp.stack([n - counts, counts], axis=-1)


def refuse_slips(model: Model, given: RealData, gof: object) -> None:
    """Raise for data that are possible, but that only a slip explains."""
    if code_of(model):
        return
    given = {label: jax.device_get(pair) for label, pair in given.items()}
    if model.check_data:
        model.check_data(model, given)
    if gof == "nll":  # Quantiles are not moved by a few times.
        refuse_fast_guesses(
            given, lambda design: model.distribution(inputs.generic_params(model), design)
        )
