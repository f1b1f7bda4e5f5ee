"""Everything that a fit depends on, as one pytree of arrays."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.closure import Closure
from pbcm_jax.core.distributions.base import Distribution
from pbcm_jax.core.fitting.objective import Gof, Objective, goodness
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.tree import Node, Static


def with_code(model: Model, fn: Any, start: Any) -> Model:
    """The model with other functions in place of its own."""
    model = copy.copy(model)
    model._fn, model._start_fn = Static(fn), Static(start)
    return model


class Problem(Node):
    """A model, a design, a data set and a GOF, with the user's functions as closures.

    So a network's weights are leaves like the data: new values compile nothing, the search can
    be cut off from their gradient, and the derivative rule can reach them.
    """

    _leaves = ("_model", "design", "data", "_predict", "_judge", "_start")
    _static = ("_gof",)

    def __init__(self, model: Model, design: PyTree, data: PyTree, gof: Gof) -> None:
        self._model, self.design, self.data = with_code(model, None, None), design, data
        self._gof = None if callable(gof) else gof
        self._start = Closure(model.start_for, design, data) if callable(model.start) else None
        self._predict: Closure | None = None
        self._judge: Any = None
        blank = inputs.blank_params(model)

        def judge(params: Params, design: PyTree, data: PyTree) -> tuple[Array, inputs.Faults]:
            result = model.distribution(params, design)
            return goodness(gof, result, data), inputs.data_faults(result, data, whole=False)

        if not issubclass(inputs.outline(model, design).kind, Distribution):
            # Other distributions need not be pytrees, so their closure runs on to the GOF.
            self._judge = Closure(judge, blank, design, data)
            return
        self._predict = Closure(model.distribution, blank, design)
        if callable(gof):
            example = jax.eval_shape(model.distribution, blank, design)
            self._judge = Closure(functools.partial(goodness, gof), example, data)

    def objective(self) -> Objective:
        gof: Any = self._gof or self._judge
        if self._predict:
            return Objective(with_code(self._model, self._predict, self._start), self.design, gof)

        def judged(params: Params, design: PyTree) -> _Judged:
            return _Judged(functools.partial(self._judge, params, design), self.data)

        gof = "nll" if gof == "nll" else lambda result, data: -result.log_prob(data)
        return Objective(with_code(self._model, judged, self._start), self.design, gof)


class _Judged:
    """Stands in for another library's distribution. Its `log_prob` is minus the GOF."""

    def __init__(
        self, judge: Callable[[PyTree], tuple[Array, inputs.Faults]], data: PyTree
    ) -> None:
        self._data, self._judge = data, judge

    def sample(self, key: Array) -> PyTree:
        """Only for its shapes."""
        return self._data

    def log_prob(self, data: PyTree) -> Array:
        return -self._judge(data)[0]

    def faults(self, data: PyTree) -> inputs.Faults:
        return self._judge(data)[1]
