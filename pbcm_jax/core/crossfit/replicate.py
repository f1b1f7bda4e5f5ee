"""Simulating one data set, and one whole replicate of the cross-fitting."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, is_traced
from pbcm_jax.core.closure import Closure, run
from pbcm_jax.core.compiling import compiled, public, under_trace
from pbcm_jax.core.crossfit.independence import require_independent_cells
from pbcm_jax.core.crossfit.priors import is_feasible
from pbcm_jax.core.distributions.base import Distribution
from pbcm_jax.core.distributions.simulated import Simulated
from pbcm_jax.core.fitting.fit import fit_each
from pbcm_jax.core.fitting.problem import Gof
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.keys import Key, as_key, key_for
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.external import code_of
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.tangents import DISCRETE_SAMPLE, moving
from pbcm_jax.outcome import Fit, Status


class Replicate(NamedTuple):
    """Every model's fit to one data set from each.

    Attributes:
        gof: (K, K): generating model, fitted model.
        status: (K, K).
        params: Each fitted model's parameters by name, with a leading axis of generators.
        data: The data sets, with a leading axis of generators.
    """

    gof: Array
    status: Status
    params: dict[str, Params]
    data: PyTree

    @property
    def ok(self) -> Array:
        return self.status == Status.CONVERGED


@public
def simulate(key: Key, model: Model, params: Params, design: PyTree) -> PyTree:
    """One data set from the model. Fixed parameters may be left out of `params`.

    Infeasible parameters are an error or, under `jit` or `vmap`, give NaN. Gradients pass through
    continuous noise. Through a discrete sample they are an error.
    """
    model = inputs.as_model(model)
    design, params = inputs.as_design(design, [model]), model.checked(params, "params")
    key = as_key(key)

    def draw(key: Array, params: Params, design: PyTree) -> tuple[PyTree, Array]:
        return _draw(key, model.distribution(params, design))

    if code := code_of(model):
        data = code.sample(
            np.random.default_rng(np.array(jax.random.key_data(key))), params, design
        )
        feasible: Any = data is not None
    elif (outline := inputs.outline(model, design)).built_in:
        # Every model with this distribution shares one compiled sampler.
        predict = Closure(model.distribution, params, design)
        data, feasible = _draw_compiled(key, run(predict, params, design))
    else:
        if outline.kind is Simulated and not under_trace((model, params, design, key)):
            require_independent_cells(model, design, [params])
        data, feasible = run(Closure(draw, key, params, design), key, params, design)
    if not is_traced(feasible) and not feasible:
        raise ValueError(
            f"params are infeasible for model {model.name!r}: it predicts NaN, or a value outside "
            "its distribution's domain such as p > 1, or a trial gives none of the outcomes, or n "
            "is no whole number. Change them."
        )
    return data


def _draw(key: Array, distribution: Any) -> tuple[PyTree, Array]:
    data = distribution.sample(key)
    if not isinstance(distribution, Distribution | Simulated):
        data = _reparametrised(data, jnp.sum(distribution.log_prob(lax.stop_gradient(data))))
    known = jnp.stack([~jnp.isnan(leaf).all() for leaf in jax.tree.leaves(data)]).all()
    return data, known & is_feasible(key, distribution)


_draw_compiled = compiled(_draw)


@jax.custom_jvp
def _reparametrised(data: PyTree, log_prob: Array) -> PyTree:
    """Another library's sample, which must move if its distribution does."""
    return data


@functools.partial(_reparametrised.defjvp, symbolic_zeros=True)
def _require_movement(primals: PyTree, tangents: PyTree) -> PyTree:
    whole = [not jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(primals[0])]
    if any(whole) or not any(moving(tangents[0])):
        raise TypeError(DISCRETE_SAMPLE)
    return primals[0], tangents[0]


@public
def replicate(
    key: Key,
    models: Sequence[Model],
    design: PyTree,
    params: Sequence[Params] | Mapping[str, Params],
    *,
    gof: Gof = "nll",
    solver: Solver | None = None,
) -> Replicate:
    """Generate from each model `g` at `params[g]`, then fit every model to each data set.

    `params` is a list in the order of `models`, or a dict by their names. Gradients are those
    of `simulate` and `fit`.
    """
    models, key = inputs.as_models(models), as_key(key)
    names = [model.name for model in models]
    params = by_model(params, names)
    design = inputs.as_design(design, models)
    datasets = [
        simulate(key_for(key, model.name), model, p, design)
        for model, p in zip(models, params, strict=True)
    ]
    data = jax.tree.map(lambda *leaves: jnp.stack(leaves), *datasets)
    fits = {
        model.name: against_rivals(fit_each(model, design, data, gof, solver), data)
        for model in models
    }
    return Replicate(
        gof=jnp.stack([fits[name].gof for name in names], axis=1),
        status=Status(jnp.stack([fits[name].status.code for name in names], axis=1)),
        params={name: fits[name].params for name in names},
        data=data,
    )


def against_rivals(fits: Fit, datasets: PyTree) -> Fit:
    """Fits to simulated data, which are a loss for a model if they lie outside its support."""
    finite = [jnp.isfinite(a).reshape(len(a), -1).all(axis=1) for a in jax.tree.leaves(datasets)]
    lost = (fits.status == Status.INVALID_DATA) & jnp.stack(finite).all(axis=0)
    status = Status(jnp.where(lost, Status.IMPOSSIBLE, fits.status.code))
    return Fit(fits.params, jnp.where(lost, jnp.inf, fits.gof), status)


def by_model(params: Any, names: list[str]) -> Sequence[Params]:
    if isinstance(params, Mapping) and set(params) == set(names):
        params = [params[name] for name in names]
    if not isinstance(params, Sequence) or len(params) != len(names):
        raise ValueError(f"params must hold one dict of values for each of the models {names}.")
    return params
