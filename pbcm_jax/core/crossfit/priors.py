"""Where generating parameters come from."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, as_array, as_float, is_traced
from pbcm_jax.core.closure import Closure, run
from pbcm_jax.core.compiling import public
from pbcm_jax.core.fitting.problem import Problem
from pbcm_jax.core.integration import jeffreys
from pbcm_jax.core.integration.information import Volume
from pbcm_jax.core.integration.target import is_feasible
from pbcm_jax.core.keys import Key, as_key, key_shape
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.coordinates import Coordinates
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.model.recorded import for_sampling
from pbcm_jax.core.model.spaces import Interval, Space
from pbcm_jax.core.tree import Node
from pbcm_jax.outcome import Status, element_label, name_of

MOST_REJECTIONS = 10_000
_APART = 2**30  # Keys folded with this are far from any that a prior function splits off.


class Prior(Node):
    """Any form of prior, checked against its model."""

    _leaves = ("spaces", "fixed", "draws", "survey", "function")
    _static = ("is_jeffreys", "_name")

    def __init__(self, prior: Any, model: Model) -> None:
        if isinstance(prior, Prior):
            vars(self).update(vars(prior))
            return
        label = f"prior for model {model.name!r}"
        self.spaces: dict[str, Space] = {}
        self.fixed: Params = {}
        self.draws: Params = {}
        self.function: Closure | None = None
        self._name = getattr(prior, "__name__", "given") if callable(prior) else ""
        named = prior if isinstance(prior, str) else None
        self.is_jeffreys = named == "jeffreys" and model.n_params > 0
        self.survey: jeffreys.Survey | None = None
        if callable(prior):
            self.function = Closure(
                lambda key: model.checked(prior(key), "The prior's draw", inside=False), key_shape()
            )
        if callable(prior) or self.is_jeffreys:
            return
        if named in ("uniform", "jeffreys"):
            prior = {}
        if not (isinstance(prior, Mapping) or hasattr(prior, "columns")):
            raise ValueError(
                f"{label} must be 'uniform', 'jeffreys', a function of a key, or a dict of fixed "
                f"values, spaces or stacked draws, not {prior!r}."
            )
        if {"participant", "model", "status"} <= set(getattr(prior, "columns", ())):
            prior = _estimates(prior, model)
        model.require_known(prior, label)
        for name, space in model.params.items():
            entry = prior[name] if name in prior else space  # noqa: SIM401 (tables have no get)
            if isinstance(entry, Space):
                self.spaces[name] = _checked_space(entry, space, f"{label}: {name!r}")
                continue
            value = as_array(entry, f"{label}: {name!r}") * 1.0
            if np.ndim(value) and np.shape(value)[1:] == space.shape and len(value):
                self.draws[name] = _checked_draws(value, f"{label}: {name!r}")
            elif np.shape(value) not in ((), space.shape):
                raise ValueError(
                    f"{label}: {name!r} has shape {np.shape(value)}. Give one value of shape "
                    f"{space.shape}, or draws of that shape stacked along one first axis."
                )
            else:
                self.fixed |= model.checked({name: value}, "prior", partial=True)
        lengths = {name: len(draws) for name, draws in self.draws.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"{label} has draws of different lengths, {lengths}. Give whole rows.")

    def prepared(self, model: Model, design: PyTree) -> "Prior":
        """This prior, with the work done that all its draws share."""
        if not self.is_jeffreys or self.survey is not None:
            return self
        prior = copy.copy(self)
        prior.survey = jeffreys.survey(volume_of(model, design))
        return prior

    def __str__(self) -> str:
        if self.is_jeffreys:
            return "Jeffreys' prior"
        if self.function:
            return f"the function {self._name}"
        parts = [
            f"{name} ~ {_uniform_on(space)}" for name, space in self.spaces.items() if space.n_free
        ]
        parts += [f"{name} = {np.round(value, 6).tolist()}" for name, value in self.fixed.items()]
        parts += [f"{name} from {len(draws):,} draws" for name, draws in self.draws.items()]
        return ", ".join(parts) or "no free parameters"

    def propose(self, key: Array) -> Params:
        """One draw, which may be infeasible."""
        if self.function:
            return jax.tree.map(as_float, self.function(key))
        params = dict(self.fixed)
        layout = Coordinates({name: self.spaces[name] for name in sorted(self.spaces)})
        shares = jax.random.uniform(key, (layout.size,))
        for name, space in self.spaces.items():
            params[name] = space.spread(shares[layout.slices[name]])
        for name, draws in self.draws.items():
            row = jax.random.randint(jax.random.fold_in(key, _APART), (), 0, len(draws), "int32")
            params[name] = as_float(draws)[row]
        return jax.tree.map(as_float, params)

    def sample(self, key: Array, model: Model, design: PyTree) -> tuple[Params, Array]:
        """A feasible draw, or NaN if there seems to be none, and the rejections before it."""
        if (survey := self.prepared(model, design).survey) is not None:
            return jeffreys.draw(key, Volume(model, design), survey), jnp.int32(0)
        State = tuple[Array, Params, Array]

        def attempt(state: State) -> State:
            draw_key = jax.random.fold_in(key, state[0] + 1)
            check_key = jax.random.fold_in(draw_key, _APART + 1)
            params = self.propose(draw_key)
            return state[0] + 1, params, is_feasible(check_key, model.distribution(params, design))

        blank = jax.tree.map(as_float, inputs.blank_params(model))
        rejected, params, feasible = lax.while_loop(
            lambda state: ~state[2] & (state[0] < MOST_REJECTIONS),
            attempt,
            (jnp.int32(-1), blank, jnp.bool_(False)),
        )
        return jax.tree.map(lambda value: jnp.where(feasible, value, jnp.nan), params), rejected


PriorLike = Prior | str | Callable[[Array], Params] | Mapping[str, Any] | Sequence[Any]


def _estimates(fits: Any, model: Model) -> Params:
    """This model's converged fits in a table of `fit_group`'s, as stacked draws."""
    rows = fits[(fits["model"] == model.name) & (fits["status"] == name_of(Status.CONVERGED))]
    draws = {}
    for name, space in model.params.items():
        labels = [element_label(name, index) for index in np.ndindex(space.shape)]
        if not len(rows) or not set(labels) <= set(rows.columns):
            raise ValueError(
                f"prior: the table has no converged estimates of {name!r} for model "
                f"{model.name!r}. Give that model to fit_group, or a list with a prior for each "
                "model."
            )
        draws[name] = rows[labels].to_numpy(float).reshape(-1, *space.shape)
    return draws


def _uniform_on(space: Space) -> str:
    if isinstance(space, Interval) and np.ndim(space.lower) == np.ndim(space.upper) == 0:
        return f"uniform({float(space.lower):g}, {float(space.upper):g})"
    return f"uniform on {space}"


def _checked_draws(draws: Any, label: str) -> Any:
    if not is_traced(draws) and not np.isfinite(draws).all():
        row = np.argwhere(~np.isfinite(draws))[0, 0]
        raise ValueError(f"{label} is missing or infinite in draw {row}. Remove that row.")
    return draws


def _checked_space(space: Space, fitted: Space, label: str) -> Space:
    if not space.bounded:
        raise ValueError(
            f"{label} cannot be uniform on the infinite range {space}. Give it a finite range, "
            "as in prior={name: Interval(lower, upper)}, or give a function."
        )
    if space.shape == () and fitted.shape:
        return Interval(space.lower, space.upper, fitted.shape)  # type: ignore[attr-defined]
    if space.shape != fitted.shape:
        raise ValueError(f"{label} has shape {space.shape}. Give shape {fitted.shape}.")
    return space


def volume_of(model: Model, design: PyTree, **options: bool) -> Volume:
    Problem(model, design, "nll").require_forward_mode("Fisher information")
    return Volume(for_sampling(model, design), design, **options)


@public
def sample_prior(key: Key, model: Model, design: PyTree, prior: PriorLike = "uniform") -> Params:
    """One parameter dict from the prior, renormalised over the feasible set.

    Args:
        prior: "uniform", "jeffreys", a function `key -> dict`, or a dict. Its entries are fixed
            values, spaces to draw from uniformly, or stacked draws, of which one row is taken.
            Parameters that it leaves out are uniform. `fit_group`'s table gives stacked draws.

    If 10,000 draws in a row are infeasible, that is an error or, under `jit` or `vmap`, NaN.
    So is Jeffreys' prior where it does not exist. Its draws share a survey of the model's volume,
    so under `jit` make them all in one `vmap`.
    """
    model = inputs.as_model(model)
    design = inputs.as_design(design, [model])
    arguments = as_key(key), model, design, Prior(prior, model).prepared(model, design)
    params, rejected = run(Closure(_sample, *arguments), *arguments)
    if not is_traced(rejected) and rejected == MOST_REJECTIONS:
        raise infeasible_prior(model)
    return params


def _sample(key: Array, model: Model, design: PyTree, prior: Prior) -> tuple[Params, Array]:
    return prior.sample(key, model, design)


def infeasible_prior(model: Model) -> ValueError:
    return ValueError(
        f"The prior gives model {model.name!r} no feasible parameters: {MOST_REJECTIONS:,} draws "
        "in a row predicted NaN, or a value outside the distribution's domain such as p > 1. "
        "Check the model function and the design, or narrow the prior."
    )
