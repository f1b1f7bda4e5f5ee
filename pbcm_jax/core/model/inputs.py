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
    is_whole,
)
from pbcm_jax.core.distributions.base import Distribution
from pbcm_jax.core.limits import check_size
from pbcm_jax.core.model.model import Model, Params

# Which entries are impossible, by the path to an array of the data and by cause.
Faults = dict[tuple[str, str], Any]


class Outline(NamedTuple):
    """What a model returns, found without computing anything."""

    kind: type
    data: PyTree  # The shapes and types of one data set.

    @property
    def n_cells(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.data))


def blank_params(model: Model) -> Params:
    return {name: np.zeros(space.shape, float_dtype()) for name, space in model.params.items()}


def outline(model: Model, design: PyTree) -> Outline:
    kinds = []

    def shapes(params: Params, design: PyTree) -> PyTree:
        distribution = model.distribution(params, design)
        kinds.append(type(distribution))
        if isinstance(distribution, Distribution):
            return jnp.zeros(distribution.data_shape)
        sample = distribution.sample(jax.random.key(0))
        # As floats, missing or fractional values reach the distribution that can judge them.
        return jax.tree.map(as_float, sample) if hasattr(distribution, "faults") else sample

    data = jax.eval_shape(shapes, blank_params(model), design)
    return Outline(kinds[0], data)


def require_fixed_trials(model: Model, design: PyTree) -> None:
    """The solvers take a count distribution's n as given, so it may not follow the parameters."""

    def trials(params: Params, design: PyTree) -> Array | None:
        distribution = model.distribution(params, design)
        return getattr(distribution, "n", None) if isinstance(distribution, Distribution) else None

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
                f"models has two named {name!r}. Tell them apart with Model(..., name=...)."
            )
    return list(models)


def as_key(key: Any) -> Array:
    """A typed JAX key, from a key of either style or an integer seed."""
    if is_whole(key, -(2**63)) and key < 2**64:
        # Unlike `random.key`, this keeps the high bits of a seed in float32 mode too.
        words: Any = np.array(divmod(int(key) % 2**64, 2**32), "uint32")
        return jax.random.wrap_key_data(words, impl="threefry2x32")
    dtype, shape = getattr(key, "dtype", np.dtype(object)), getattr(key, "shape", None)
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) and shape == ():
        return key
    if dtype == np.uint32 and shape == (2,):
        return jax.random.wrap_key_data(key, impl="threefry2x32")
    if dtype == np.uint32 and shape == (4,):
        default = jax.default_prng_impl.value
        return jax.random.wrap_key_data(key, impl=default if "rbg" in default else "rbg")
    if isinstance(key, jax.Array) and jnp.issubdtype(dtype, np.integer) and shape == ():
        return jax.random.key(key)
    raise TypeError(
        f"key must be one JAX key or a whole number, not {key!r}. It is the first argument."
    )


def as_gof(gof: Any) -> Any:
    if not (callable(gof) or (isinstance(gof, str) and gof in ("nll", "rmsd"))):
        raise ValueError(
            f"gof must be 'nll', 'rmsd' or a function (distribution, data) -> number, not {gof!r}."
        )
    return gof


def as_design(design: PyTree, models: Sequence[Model]) -> PyTree:
    """The design as arrays, with integers as floats unless a model needs them as indices.

    Integer arithmetic overflows in silence: in int32, 2000 ** 3 is negative.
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

    design = with_floats(integers if accepted(integers) else [i for i in integers if accepted([i])])
    for model in models:
        cells = outline(model, design).n_cells  # Whatever is still wrong is the model's own error.
        check_size(model.name, model.n_params, cells)
        require_fixed_trials(model, design)
        if model.check and not is_traced(design):
            model.check(model, jax.device_get(design))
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


def data_faults(distribution: Any, data: PyTree, *, whole: bool) -> Faults:
    """Where one data set is impossible.

    Without `whole`, counts may be fractions, as differentiating with respect to them needs,
    unless they all look like proportions.
    """
    if not hasattr(distribution, "faults"):
        return {}
    faults = distribution.faults(data)
    if getattr(distribution, "walls", ()):
        fraction = jnp.abs(data - jnp.round(data)) > 1e-6 * jnp.maximum(data, 1)
        cause = "is not a whole number, as counts must be; multiply proportions by n"
        faults[cause] = fraction & (whole | jnp.all(data <= 1))
    return {key if isinstance(key, tuple) else ("", key): bad for key, bad in faults.items()}


def refuse_faults(faults: Faults, data: PyTree, name: str) -> None:
    leaves = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(data)}
    order = sorted(faults, key=lambda key: ("missing" not in key[1], "response" not in key[0], key))
    for path, cause in order:
        if np.any(faults[path, cause]):
            index = tuple(np.argwhere(faults[path, cause])[0].tolist())
            place = name + path + "".join(f"[{i}]" for i in index)
            value = np.asarray(leaves[path], float)[index].round(6).tolist()
            remedy = (
                "for a missed trial, give Sequential a mask that is False there"
                if path
                else "for a cell of counts with no trials, give 0 out of n = 0"
            )
            raise ValueError(f"{place} is {value}, which {cause}. Correct it or, {remedy}.")
