"""A model with closures in place of its Python functions, which compiled code can be given."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.closure import Closure
from pbcm_jax.core.keys import key_shape
from pbcm_jax.core.model.inputs import Outline, blank_params, outline
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.tree import Node, Static


def for_sampling(model: Model, design: PyTree) -> Model:
    """The model, for designs shaped like this one, able to sample and to score."""
    return recorded(model, design, outline(model, design), ("sample", "log_prob"), Static(None))


def recorded(
    model: Model, design: PyTree, shapes: Outline, methods: Sequence[str], start: Static | Node
) -> Model:
    """Of a distribution that is not built in, only the named `methods` are kept."""
    if shapes.built_in:
        return model.with_code(Closure(model.distribution, blank_params(model), design), start)
    return model.with_code(_Methods(model, design, shapes, methods), start)


class _Methods(Node):
    """Other distributions need not be pytrees, so each method is a closure of its own."""

    _leaves = ("_closures",)

    def __init__(self, model: Model, design: PyTree, shapes: Outline, names: Sequence[str]) -> None:
        def call(name: str, params: Params, design: PyTree, *arguments: PyTree) -> PyTree:
            return getattr(model.distribution(params, design), name)(*arguments)

        takes = {"sample": [key_shape()], "n_trials": [], "conditions": []}
        self._closures = {
            name: Closure(
                functools.partial(call, name),
                blank_params(model),
                design,
                *takes.get(name, [shapes.data]),
            )
            for name in names
            if name in shapes.methods
        }

    def __call__(self, params: Params, design: PyTree) -> SimpleNamespace:
        closures = self._closures.items()
        return SimpleNamespace(**{k: functools.partial(fn, params, design) for k, fn in closures})
