"""Model recovery, smoothed so that it can be a loss."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, as_array, as_float, is_traced, is_whole
from pbcm_jax.core.closure import Closure, run
from pbcm_jax.core.compiling import public
from pbcm_jax.core.crossfit.draws import Draw, draw_all, with_whole_trials
from pbcm_jax.core.crossfit.replicate import against_rivals, by_model
from pbcm_jax.core.fitting.fit import fit_each
from pbcm_jax.core.fitting.problem import Gof
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.keys import Key, as_key, key_for
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.outcome import is_answer


class SmoothedRecovery(NamedTuple):
    """How much of a soft choice goes to the model that generated the data.

    Attributes:
        value: The mean over the models. Its gradient estimates that of its expectation.
        se: The Monte Carlo error of `value`.
        by_model: (K,): the same for each generator.
        failed: (K,): the share of replicates with a failed fit, which count for no model.
        infeasible: (K,): the share of generating parameters that were left out as infeasible.
    """

    value: Array
    se: Array
    by_model: Array
    failed: Array
    infeasible: Array


@public
def smoothed_recovery(
    key: Key,
    models: Sequence[Model],
    design: PyTree,
    params: Sequence[Params] | Mapping[str, Params],
    *,
    m: int | None = None,
    temperature: Any = 1.0,
    penalties: Any = None,
    gof: Gof = "nll",
    solver: Solver | None = None,
) -> SmoothedRecovery:
    """The mean of softmax(-(GOF + penalty) / temperature) at the generating model. Traceable.

    Gradients pass through continuous noise, and have a score-function term for discrete noise.
    Numbers of trials may be fractions. They are rounded, and get their trend as a gradient.

    Args:
        params: For each model, a dict of values, or of draws stacked along a first axis.
        m: Replicates per model: by default the number of draws, or else 256.
        temperature: In the GOF's units. Towards 0 this is plain recovery, with a noisier gradient.
        penalties: One for each model, in the GOF's units.
        gof: As for `fit`.
        solver: As for `fit`, whose 128 starts are often far more than a model needs.
    """
    models, key = inputs.as_models(models), as_key(key)
    rows, m = _as_rows(models, by_model(params, [model.name for model in models]), m)
    design = inputs.as_design(design, models)
    if not is_traced(temperature) and not (np.ndim(temperature) == 0 and temperature > 0):
        raise ValueError(f"temperature must be one number above 0, not {temperature!r}.")
    penalties = np.zeros(len(models)) if penalties is None else _as_penalties(penalties, models)
    models = [with_whole_trials(model) for model in models]

    def simulate(key: Array, params: list[Params], design: PyTree) -> Draw:
        each = jax.vmap(jax.random.fold_in, (None, 0))
        keys = jnp.stack(
            [each(key_for(key, model.name), jnp.arange(m, dtype="uint32")) for model in models]
        )
        return draw_all(keys, models, params, design)

    arguments = key, rows, design
    draws = run(Closure(simulate, *arguments), *arguments)
    fits = [
        against_rivals(fit_each(one, design, draws.data, gof, solver), draws.data) for one in models
    ]
    scores = jnp.stack([one.gof for one in fits], axis=1) + penalties[None]
    lost = scores == jnp.inf  # Kept apart, or the temperature's gradient would be NaN.
    scores = jnp.where(lost, jnp.inf, jnp.where(lost, 0, scores) / temperature)
    return soft_recovery(scores, jnp.stack([is_answer(one.status) for one in fits], axis=1), draws)


@jax.jit
def soft_recovery(scores: Array, ok: Array, draws: Draw) -> SmoothedRecovery:
    """From the (K m, K) scores of the fits to `draws`, of which the lowest is best."""
    k = scores.shape[1]
    ok, feasible = ok.all(axis=1).reshape(k, -1), draws.feasible.reshape(k, -1)
    ok &= jnp.isfinite(scores).any(axis=1).reshape(k, -1)
    choice = jax.nn.softmax(-jnp.where(ok[..., None], scores.reshape(k, -1, k), 0))
    wins = jnp.where(ok & feasible, jnp.diagonal(choice, axis1=0, axis2=2).T, 0)

    count = feasible.sum(axis=1, keepdims=True)
    # The mean of the other replicates takes much noise out of the score, and adds no bias.
    others = jnp.maximum(count - 1, 1)
    baseline = lax.stop_gradient((wins.sum(axis=1, keepdims=True) - wins) / others)
    ratio = jnp.exp(draws.log_prob - lax.stop_gradient(draws.log_prob)).reshape(k, -1)
    rates = jnp.mean(wins + (ratio - 1) * (wins - baseline), axis=1, where=feasible)
    variance = jnp.var(lax.stop_gradient(wins), axis=1, ddof=1, where=feasible) / count[:, 0]
    return SmoothedRecovery(
        value=rates.mean(),
        se=jnp.sqrt(variance.sum()) / k,
        by_model=rates,
        failed=jnp.mean(as_float(~ok), axis=1, where=feasible),
        infeasible=jnp.mean(as_float(~feasible), axis=1),
    )


def _as_rows(models: list[Model], params: Sequence[Any], m: Any) -> tuple[list[Params], int]:
    """Each model's parameters, with a row per replicate."""
    if m is not None and not is_whole(m, 2):
        raise ValueError(f"m must be a whole number of at least 2, not {m!r}.")
    tables = []
    for model, given in zip(models, params, strict=True):
        stacked = {}
        for name, space in model.params.items():
            if isinstance(given, Mapping) and name in given:
                value = as_array(given[name], f"params for model {model.name!r}: {name!r}")
                if value.ndim and value.shape[1:] == space.shape and len(value):
                    stacked[name] = value
        first = {name: value[0] for name, value in stacked.items()}
        tables.append((model.checked({**given, **first} if first else given, "params"), stacked))
    lengths = {len(value) for _, stacked in tables for value in stacked.values()}
    if len(lengths | ({m} if m else set())) > 1:
        raise ValueError(
            f"params has draws of lengths {sorted(lengths)}, with m={m}. Give every stacked "
            "parameter one row per replicate, and leave m out."
        )
    m = m or max(lengths, default=256)
    rows = [
        {
            name: jnp.broadcast_to(as_float(stacked.get(name, value)), (m, *np.shape(value)))
            for name, value in one.items()
        }
        for one, stacked in tables
    ]
    return rows, m


def _as_penalties(penalties: Any, models: list[Model]) -> Any:
    names = [model.name for model in models]
    if isinstance(penalties, Mapping) and set(penalties) == set(names):
        penalties = [penalties[name] for name in names]
    if isinstance(penalties, list | tuple):
        penalties = [getattr(penalty, "value", penalty) for penalty in penalties]
    values = None if isinstance(penalties, Mapping | str) else as_array(penalties, "penalties")
    if values is None or values.shape != (len(names),):
        raise ValueError(f"penalties must be one number for each of the models {names}.")
    return values
