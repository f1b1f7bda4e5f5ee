"""Everything that a fit depends on, as one pytree of arrays."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from pbcm_jax.core.arrays import PyTree, as_float, is_traced
from pbcm_jax.core.closure import Closure, run
from pbcm_jax.core.distributions.base import Distribution
from pbcm_jax.core.distributions.discrete import Binomial, Categorical
from pbcm_jax.core.distributions.foreign import Foreign
from pbcm_jax.core.distributions.response_times.quantiles import QuantileG2
from pbcm_jax.core.distributions.sequential import Sequential
from pbcm_jax.core.fitting.program import Program
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.model.recorded import recorded
from pbcm_jax.core.tree import Node, Static

Gof = str | QuantileG2 | Callable[[Any, PyTree], Array]


class Problem(Node):
    """A model, a design and a GOF, with the user's functions as closures, and perhaps a data set.

    So a network's weights are leaves like the data: new values compile nothing, the search can
    be cut off from their gradient, and the derivative rule can reach them.
    """

    _leaves: ClassVar[tuple[str, ...]] = ("model", "design", "data", "_judge")
    _static: ClassVar[tuple[str, ...]] = (
        "gof",
        "kind",
        "sequential",
        "_smooth",
        "_shapes",
        "_layout",
    )

    def __init__(self, model: Model, design: PyTree, gof: Gof) -> None:
        outline, blank = inputs.outline(model, design), inputs.blank_params(model)
        start = Closure(model.start_for, design, outline.data) if callable(model.start) else None
        self.model = recorded(model, design, outline, inputs.OPTIONAL, start or Static(None))
        known = gof == "nll" or isinstance(gof, QuantileG2)
        self._smooth = known and "conditions" in outline.methods
        self.design, self.data, self._judge = design, None, None
        self.gof = "custom" if callable(gof) else str(gof)
        self.kind = outline.kind if outline.built_in else None
        self.sequential = issubclass(outline.kind, Sequential)
        shapes, self._layout = jax.tree.flatten(outline.data)
        self._shapes = tuple(shapes)

        def judge(params: Params, design: PyTree, data: PyTree) -> Array:
            own = functools.partial(gof, design=design) if isinstance(gof, QuantileG2) else gof
            return goodness(own, model.distribution(params, design), data)

        if isinstance(gof, QuantileG2):
            _require_conditions(gof, model, design)
        if callable(gof) or not outline.built_in:
            self._judge = Closure(judge, blank, design, outline.data)

    def replace(self, **leaves: PyTree) -> "Problem":
        other = copy.copy(self)
        vars(other).update(leaves)
        return other

    @property
    def shapes(self) -> PyTree:
        """Those of one data set."""
        return jax.tree.unflatten(self._layout, self._shapes)

    @property
    def n_cells(self) -> int:
        return sum(leaf.size for leaf in self._shapes)

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return sum(space.n_coordinates for space in self.model.params.values())

    @property
    def cellwise(self) -> bool:
        """Whether the GOF is the NLL or RMSD of a built-in distribution: a known sum over cells."""
        return self._judge is None

    @property
    def has_baseline(self) -> bool:
        return self.cellwise and self.gof == "nll"

    @property
    def solves_itself(self) -> bool:
        """Whether the model's own fitter is for this GOF."""
        return self.model.has_fitter and self.gof == "nll"

    @property
    def from_logits(self) -> bool:
        """Whether the loss reads logits, so that rounding a probability near 1 costs it nothing."""
        nll = self.kind is Binomial and self.gof == "nll"
        return nll and self.blank_distribution().logits is not None

    def blank_distribution(self) -> Any:
        """At no particular parameters, for what depends on the design alone."""
        return self.model.distribution(inputs.blank_params(self.model), self.design)

    def goodness(self, params: Params, data: PyTree) -> Array:
        if self._judge:
            return self._judge(params, self.design, data)
        return goodness(self.gof, self.model.distribution(params, self.design), data)

    def baseline(self, datasets: PyTree) -> Array:
        """The part of each GOF that no parameter changes, which a search leaves out."""
        if not self.has_baseline:
            return as_float(0)
        return jax.vmap(self.blank_distribution().saturated)(datasets)

    def program(self) -> Program:
        """The operations that give a cellwise loss's predictions, or any other loss itself."""

        def predictions(params: Params, data: PyTree) -> Array:
            distribution = self.model.distribution(params, self.design)
            return (distribution.significant if exact else distribution.prediction).ravel()

        exact = self.from_logits
        fn = predictions if self.cellwise else self.goodness
        return Program(fn, inputs.blank_params(self.model), self.shapes)

    def is_continuous(self, program: Program) -> bool:
        """A distribution with `conditions` vouches for all that comes after those."""

        def conditions(params: Params, data: PyTree) -> Array:
            return self.model.distribution(params, self.design).conditions()

        if self._smooth:
            program = Program(conditions, inputs.blank_params(self.model), ())
        return program.continuous

    def require_forward_mode(self, purpose: str) -> None:
        if self.program().reverse_only:
            raise TypeError(
                f"{purpose} needs forward-mode derivatives, and model {self.model.name!r} has only "
                "reverse-mode ones, as most ODE solvers do. Use a solver with forward mode, such "
                "as diffrax with adjoint=ForwardMode()."
            )


class WithDesigns(Problem):
    """A problem for data sets that each bring some of the design: `(data, those arrays)`.

    Participants whose designs differ can then share one search.
    """

    _static = (*Problem._static, "_places")

    def __init__(self, problem: Problem, places: Sequence[int]) -> None:
        """`places` are among the design's leaves."""
        vars(self).update(vars(problem))
        self._places = tuple(places)
        leaves = jax.tree.leaves(problem.design)
        own = [jax.ShapeDtypeStruct(leaves[i].shape, jnp.result_type(leaves[i])) for i in places]
        shapes, self._layout = jax.tree.flatten((problem.shapes, own))
        self._shapes = tuple(shapes)

    @staticmethod
    def suits(problem: Problem) -> bool:
        """The solvers read a built-in distribution's cells, and a start, under the one design."""
        return type(problem) is Problem and not (problem.kind or callable(problem.model.start))

    def goodness(self, params: Params, data: PyTree) -> Array:
        (data, own), (leaves, structure) = data, jax.tree.flatten(self.design)
        given = dict(zip(self._places, own, strict=True))
        design = jax.tree.unflatten(structure, [given.get(i, x) for i, x in enumerate(leaves)])
        assert self._judge
        return self._judge(params, design, data)


def _require_conditions(gof: QuantileG2, model: Model, design: PyTree) -> None:
    def is_alike(design: PyTree) -> Array:
        return gof.is_alike(model.distribution(inputs.generic_params(model), design), design)

    gof.check(design)
    if not is_traced(alike := run(Closure(is_alike, design), design)) and not alike:
        raise ValueError(
            f"Model {model.name!r} gives different distributions to trials that QuantileG2 takes "
            "for one condition. Name every key of the design that the model reads, as in "
            "QuantileG2(['stimulus', 'difficulty'], [2, 3])."
        )


def goodness(gof: str | Callable[..., Array], distribution: Any, data: PyTree) -> Array:
    """The GOF as it is reported. NaN if the prediction is infeasible."""
    built_in = isinstance(distribution, Distribution)
    if callable(gof):
        codes = isinstance(distribution, Categorical)  # As they are sampled, they can index.
        value = as_float(gof(distribution, jnp.asarray(data, int) if codes else data))
        if value.shape:
            raise ValueError(f"gof returned shape {value.shape}. Sum or average it to one number.")
    elif gof == "nll":
        value = 0 - jnp.sum(distribution.log_prob(data))
    elif built_in:
        observed, counted = distribution.comparable(data)
        squares = jnp.where(counted, (distribution.prediction - observed) ** 2, 0)
        value = jnp.sqrt(squares.sum() / counted.sum())
    elif isinstance(distribution, Foreign):
        residuals, counted = distribution.residuals(data)
        value = jnp.sqrt(jnp.sum(residuals**2) / counted.sum())
    elif hasattr(distribution, "mean"):
        mean = distribution.mean() if callable(distribution.mean) else distribution.mean
        value = jnp.sqrt(jnp.mean((mean - data) ** 2))
    else:
        raise TypeError(
            f"gof='rmsd' needs a distribution with a mean, and {type(distribution).__name__} "
            "has none. Add one, or use gof='nll'."
        )
    return jnp.where(distribution.feasible(), value, jnp.nan) if built_in else as_float(value)
