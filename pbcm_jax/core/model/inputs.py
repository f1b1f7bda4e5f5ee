"""Designs and data as users give them, made into what a model function and its fit need."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import (
    PyTree,
    as_array,
    as_arrays,
    as_float,
    float_dtype,
    is_traced,
)
from pbcm_jax.core.compiling import under_trace
from pbcm_jax.core.distributions.base import Distribution
from pbcm_jax.core.distributions.simulated import Simulated
from pbcm_jax.core.limits import check_size
from pbcm_jax.core.model.coordinates import Coordinates
from pbcm_jax.core.model.external import Code, code_of
from pbcm_jax.core.model.model import Model, Params

OPTIONAL = "faults", "n_trials", "conditions"  # What a distribution may have besides the two.
_TRIES = 32


class Outline(NamedTuple):
    """What a model returns, found without computing anything."""

    kind: type[Any]
    data: PyTree  # The shapes and types of one data set.
    methods: set[str]

    @property
    def built_in(self) -> bool:
        return issubclass(self.kind, Distribution)

    @property
    def n_cells(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.data))


def blank_params(model: Model) -> Params:
    return {name: np.zeros(space.shape, float_dtype()) for name, space in model.params.items()}


def generic_params(model: Model, seed: int = 0) -> Params:
    """A point of the spaces at which no two free values are equal."""
    coordinates = Coordinates(model.params)
    lower, upper = coordinates.lower, coordinates.upper
    share = as_float(np.random.default_rng(seed).uniform(0.2, 0.8, coordinates.size))
    near_zero = jnp.clip(0, lower, upper) + jnp.where(upper < jnp.inf, -share, share)
    x = jnp.where(jnp.isfinite(upper - lower), lower + (upper - lower) * share, near_zero)
    return coordinates.decode(coordinates.normalise(x))


def example_params(model: Model, seed: int) -> Params:
    """One of a sequence of points at which to try a model's simulator."""
    params = jax.device_get(generic_params(model, seed))
    if seed % 2:  # Bounds may be so generous that only small values are feasible.
        shrunk = {name: value * 0.1 ** (seed % 7) for name, value in params.items()}
        params = {name: np.array(model.params[name].project(x)) for name, x in shrunk.items()}
    return params


def example(model: Model, code: Code, design: PyTree) -> tuple[Params, PyTree]:
    """Some parameters of an external model, and the data that the seed 0 gives for them."""
    failure: Exception = ValueError("simulate gives None or NaN.")
    for seed in range(_TRIES):
        params = example_params(model, seed)
        try:
            with np.errstate(all="ignore"):
                if (data := code.sample(np.random.default_rng(0), params, design)) is not None:
                    return params, data
        except Exception as error:
            failure = error
    failure.add_note(f"Model {model.name!r} simulated no data at {_TRIES} points of its spaces.")
    raise failure


def outline(model: Model, design: PyTree) -> Outline:
    if code := code_of(model):
        if under_trace(design):
            code({}, design)
        return Outline(Code, shapes_of(example(model, code, design)[1]), set())
    kinds, methods = [], {"sample", "log_prob"}

    def shapes(params: Params, design: PyTree) -> PyTree:
        distribution = model.distribution(params, design)
        kinds.append(type(distribution))
        methods.update(name for name in OPTIONAL if hasattr(distribution, name))
        if isinstance(distribution, Distribution):
            return jnp.zeros(distribution.data_shape)
        with model.explaining(design):
            sample = distribution.sample(jax.random.key(0))
        # As floats, missing or fractional values reach the distribution that can judge them.
        return jax.tree.map(as_float, sample) if hasattr(distribution, "faults") else sample

    data = jax.eval_shape(shapes, blank_params(model), design)
    return Outline(kinds[0], data, methods - {"log_prob"} if kinds[0] is Simulated else methods)


def shapes_of(data: PyTree) -> PyTree:
    """Of an external model's data, as floats, since one example may be whole by chance."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, np.float64), data)


def require_likelihood(model: Model, design: PyTree) -> None:
    """Raise unless JAX can evaluate it, before any work is done."""
    found = outline(model, design)
    if "log_prob" not in found.methods:
        jax.eval_shape(
            lambda p, d: model.distribution(p, d).log_prob(0), blank_params(model), design
        )


def require_fixed_trials(model: Model, design: PyTree) -> None:
    """The solvers take a count distribution's n as given, so it may not follow the parameters."""

    def trials(params: Params, design: PyTree) -> Array | None:
        return getattr(model.distribution(params, design), "n", None)

    params = jax.tree.map(lambda value: value[None], blank_params(model))
    try:
        jax.eval_shape(jax.vmap(trials, (0, None), None, axis_size=1), params, design)
    except ValueError as error:
        raise ValueError(
            f"In model {model.name!r}, n depends on the parameters. The order of arguments is "
            "(n, p), and n must come from the design."
        ) from error


def as_model(model: Any, label: str = "model") -> Model:
    if not isinstance(model, Model):
        raise TypeError(
            f"{label} must be a Model, not {type(model).__name__}. Write pbcm.Model(fn, params)."
        )
    return model


def as_models(models: Any, least: int = 2) -> list[Model]:
    if not isinstance(models, Sequence) or len(models) < least:
        raise ValueError(f"models must be a list of at least {least} Models to compare.")
    names = [as_model(model, f"models[{i}]").name for i, model in enumerate(models)]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(
                f"models has two named {name!r}. Tell them apart with model.named(...)."
            )
    return list(models)


def as_gof(gof: Any) -> Any:
    if isinstance(gof, type):
        raise TypeError(f"gof is a class. Write gof={gof.__name__}(...).")
    if not (callable(gof) or (isinstance(gof, str) and gof in ("nll", "rmsd"))):
        raise ValueError(
            f"gof must be 'nll', 'rmsd' or a function (distribution, data) -> number, not {gof!r}."
        )
    return gof


def as_design(design: PyTree, models: Sequence[Model]) -> PyTree:
    """The design as arrays, with integers as floats unless a model needs them as indices.

    Integer arithmetic overflows in silence: in int32, 2000 ** 3 is negative. But NumPy's samplers
    need integers, so all are kept if any model is external.
    """
    leaves, structure = jax.tree.flatten(as_arrays(design, "design"))
    integers = [i for i, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, np.integer)]

    def with_floats(chosen: Sequence[int]) -> PyTree:
        return jax.tree.unflatten(
            structure, (x.astype(float) if i in chosen else x for i, x in enumerate(leaves))
        )

    def accepted(chosen: Sequence[int]) -> bool:
        try:
            for model in models:
                outline(model, with_floats(chosen))
        except (TypeError, ValueError, IndexError):
            return False
        return True

    if any(map(code_of, models)):
        design, compiled = with_floats([]), [model for model in models if not code_of(model)]
        converted = as_design(design, compiled) if compiled else design
    else:
        whole = not integers or accepted(integers)
        design = converted = with_floats(
            integers if whole else [i for i in integers if accepted([i])]
        )
    # Any error is now the model's own.
    outlines = [outline(model, design if code_of(model) else converted) for model in models]
    for model, found in zip(models, outlines, strict=True):
        check_size(model.name, model.n_params, found.n_cells)
        if found.built_in or found.kind is Simulated:
            require_fixed_trials(model, converted)
        if model.check and not is_traced(design):
            model.check(model, jax.device_get(design))
    _require_same_data(models, [found.data for found in outlines])
    return design


def as_data(
    data: PyTree, model: Model, shapes: PyTree, label: str = "data", *, many: bool = False
) -> PyTree:
    """Data in the structure, shapes and types of the model's samples.

    With `many`, each array has a leading axis of data sets.
    """
    structure: Any = jax.tree.structure(shapes)
    data = _laid_out(data, shapes, label)
    if structure != jax.tree.structure(data):
        raise ValueError(
            f"{label} must be laid out as model {model.name!r} simulates them, with shapes "
            f"{_shapes(shapes)}, not {_shapes(data)}."
        )
    lead = jax.tree.leaves(data)[0].shape[:1] if many else ()

    def conform(path: Any, leaf: Any, wanted: jax.ShapeDtypeStruct) -> Any:
        name = label + jax.tree_util.keystr(path)
        if leaf.shape != lead + wanted.shape or (many and lead in ((), (0,))):
            rows = ", after a first axis of one or more data sets" if many else ""
            raise ValueError(
                f"{name} has shape {leaf.shape}, but model {model.name!r} predicts shape "
                f"{wanted.shape}. Give one value per cell of the design{rows}."
            )
        if is_traced(leaf) or jnp.issubdtype(wanted.dtype, np.floating):
            return leaf.astype(wanted.dtype)
        with np.errstate(invalid="ignore"):
            converted = leaf.astype(wanted.dtype)
        if np.any(converted != leaf):
            raise ValueError(
                f"{name} holds {leaf[converted != leaf][0]}, but model {model.name!r} simulates "
                f"values of type {wanted.dtype}. Give whole numbers, with none missing."
            )
        return converted

    return jax.tree.map_with_path(conform, data, shapes)


def _laid_out(data: PyTree, shapes: PyTree, label: str) -> PyTree:
    """`data` as arrays. The samples' layout tells a list of numbers from a list of parts."""
    if isinstance(shapes, jax.ShapeDtypeStruct) and not isinstance(data, dict):
        return as_array(data, label)
    if isinstance(shapes, dict) and isinstance(data, Mapping):
        absent = {name: None for name in shapes if shapes[name] is None}
        return absent | {k: _laid_out(data[k], shapes.get(k), f"{label}[{k!r}]") for k in data}
    if type(shapes) in (list, tuple) and type(data) in (list, tuple) and len(data) == len(shapes):
        parts = enumerate(zip(data, shapes, strict=True))
        return type(shapes)(_laid_out(part, like, f"{label}[{i}]") for i, (part, like) in parts)
    arrays = as_arrays(data, label)
    return _laid_out(arrays, shapes, label) if hasattr(data, "columns") else arrays


def _shapes(tree: PyTree) -> str:
    return str(jax.tree.map(lambda leaf: list(leaf.shape), tree))


def _require_same_data(models: Sequence[Model], shapes: Sequence[PyTree]) -> None:
    for model, shape in zip(models, map(_shapes, shapes), strict=True):
        if shape != (first := _shapes(shapes[0])):
            raise ValueError(
                f"models must describe the same data, but {models[0].name!r} predicts shape "
                f"{first} and {model.name!r} predicts {shape}. Give each one value per cell."
            )
