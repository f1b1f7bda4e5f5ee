"""What a design could tell of a model's parameters, whatever the data.

That is the rank of the Fisher information at a generic point, which is the
number of parameters that AIC and BIC should count. No point has a greater rank than a generic one,
so one of full rank settles the matter, and otherwise the greatest among many is taken.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, epsilon, float_dtype, tiny
from pbcm_jax.core.closure import digest
from pbcm_jax.core.compiling import FAST_COMPILE, compiled
from pbcm_jax.core.fitting.problem import Problem
from pbcm_jax.core.model.coordinates import Coordinates, valid_points
from pbcm_jax.core.model.external import code_of
from pbcm_jax.core.model.model import Model
from pbcm_jax.core.model.recorded import for_sampling
from pbcm_jax.core.rows import repeated, rows_of
from pbcm_jax.run.engine.fitter import Fitter

# Starts suit the data's scale, but may lie on bounds. They move these shares of the way inside.
_INWARDS = np.repeat([0.5, 0.1, 1e-2, 1e-4, 1e-8, 0], [2, 4, 4, 2, 2, 2])
_LEAST_EFFECT = 0.02  # Of the predictions, over a whole range. Rounding blurs a lesser one.
_SPARE_DATA_SETS = 16


class Structure(NamedTuple):
    rank: int
    # Which elements of the parameters, in the model's order, no data could identify. None if the
    # model has no derivatives to tell.
    open: np.ndarray | None


class Structures:
    """Of one model, under any designs. Each is examined once."""

    def __init__(self) -> None:
        self._samplers: dict[object, Model] = {}
        self._known: dict[str, Structure] = {}

    def of(self, own: Fitter, fitter: Fitter, batch: PyTree) -> Structure:
        """Under the design of `own`, for which `fitter` can search this batch of one data set."""
        model, problem = own.model, own.problem
        if not model.n_params:
            return Structure(0, np.zeros(_n_elements(model), bool))
        if code_of(model) or not (problem.kind or own.gof == "nll"):
            return Structure(model.n_params, None)
        if (design := digest(own.design)) not in self._known:
            if not problem.kind and own.layout not in self._samplers:
                self._samplers[own.layout] = for_sampling(model, own.design)
            self._known[design] = _examine(problem, self._samplers.get(own.layout), fitter, batch)
        return self._known[design]


def rank_of(fitter: Fitter, batch: PyTree) -> int:
    """The batch of one data set only shows where in the spaces to look."""
    return Structures().of(fitter, fitter, batch).rank


def _n_elements(model: Model) -> int:
    return sum(int(np.prod(space.shape)) for space in model.params.values())


def _examine(problem: Problem, sampler: Model | None, fitter: Fitter, batch: PyTree) -> Structure:
    model, tolerance = fitter.model, epsilon() ** 0.8
    space = Coordinates(model.params)
    seen: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
    ranges = np.asarray(space.upper, float) - np.asarray(space.lower, float)
    for seed, x in enumerate(_points(space, fitter, batch)):
        found = _slopes(problem, sampler, x.astype(float_dtype()), np.int32(seed))
        values, slopes, edges, elements = (np.asarray(each, float) for each in found)
        if not (np.isfinite(values).all() and np.isfinite(slopes).all()):
            continue
        sizes = np.linalg.norm(slopes, axis=0) + _LEAST_EFFECT * np.linalg.norm(values) / ranges
        sizes[sizes == 0] = 1
        # Scores have a mean of 0, except in a parameter that moves the edge of the support.
        slopes = (slopes - (slopes.mean(axis=0) if sampler else 0)) / sizes
        edges = np.nan_to_num(edges / sizes, posinf=0, neginf=0)
        slopes = np.concatenate([slopes, edges / (np.linalg.norm(edges, axis=1)[:, None] + tiny())])
        if np.linalg.matrix_rank(slopes, tolerance) >= model.n_params:
            return Structure(model.n_params, np.zeros(len(elements), bool))
        seen.append((x, np.linalg.qr(slopes).R, elements / sizes))
    if not seen:
        return Structure(model.n_params, None)

    # A threshold or an edge has no slope to show, but moving it changes the fit.
    points = np.array([x for x, _, _ in seen])
    flat = np.all([np.linalg.norm(slopes, axis=0) < tolerance for _, slopes, _ in seen], axis=0)
    jumps = [flat[i] and _matters(space, fitter, batch, points, i) for i in range(space.size)]
    ranks, moved = [], []
    for _, slopes, elements in seen:
        _, sizes, directions = np.linalg.svd(np.concatenate([slopes, np.diag(jumps)]))
        ranks.append(np.count_nonzero(sizes > tolerance))
        along = np.linalg.norm(elements @ directions[ranks[-1] :].T, axis=1)
        moved.append(along > tolerance ** (1 / 3) * np.linalg.norm(elements, axis=1))
    is_open = np.any(np.array(moved)[np.equal(ranks, max(ranks))], axis=0)
    return Structure(min(int(max(ranks)), model.n_params), is_open)


def _points(space: Coordinates, fitter: Fitter, batch: PyTree) -> Iterator[np.ndarray]:
    """A central point, which mostly does, the nearest to 0, and then some starts of a search."""
    lower, upper = np.asarray(space.lower, float), np.asarray(space.upper, float)
    shares = np.random.default_rng(0).uniform(0.2, 0.8, (1 + len(_INWARDS), space.size))

    def inside(near: np.ndarray, share: np.ndarray) -> np.ndarray:
        reach = np.maximum(np.abs(near), 1)
        low = np.where(np.isfinite(lower), lower, near - reach)
        return low + share * (np.where(np.isfinite(upper), upper, near + reach) - low)

    yield inside(np.clip(0, lower, upper), shares[0])
    yield valid_points(space, np.zeros((1, space.size)))[0]  # Generous bounds cost no digits here.
    starts = fitter.scattered(batch, len(_INWARDS))
    for start, inwards, share in zip(starts, _INWARDS, shares[1:], strict=True):
        yield start + inwards * (inside(start, share) - start)


def _matters(
    space: Coordinates, fitter: Fitter, batch: PyTree, points: np.ndarray, column: int
) -> bool:
    """Whether the fit changes as one coordinate takes the other points' values, or its bounds."""
    ends = np.array([space.lower, space.upper])[:, column]
    values = [*points[:, column], *ends[np.isfinite(ends)]]
    moved = np.repeat(points, len(values), axis=0)
    moved[:, column] = np.tile(values, len(points))
    gof = fitter.score(repeated(rows_of(batch, 0), len(moved)), valid_points(space, moved)).gof
    gof = gof.reshape(len(points), -1)
    least, most = np.fmin.reduce(gof, axis=1), np.fmax.reduce(gof, axis=1)
    return bool(np.any(most > least + epsilon() ** 0.5 * (1 + np.abs(least))))


def _derivatives(
    problem: Problem, sampler: Model | None, x: Array, seed: Array
) -> tuple[Array, ...]:
    """Figures for the distribution, and the slopes of those, of its support and of the parameters.

    They are a built-in distribution's predictions, or else the NLLs of data simulated at `x`.
    """
    space = Coordinates(problem.model.params)
    program = problem.program()
    differentiate = jax.jacrev if program.reverse_only else jax.jacfwd

    def elements(x: Array) -> Array:
        return jnp.concatenate([jnp.ravel(value) for value in space.decode(x).values()])

    def predictions(x: Array) -> tuple[Array, Array]:
        distribution = problem.model.distribution(space.decode(x), problem.design)
        values = distribution.prediction.ravel()
        return values, jnp.where(distribution.feasible(), values, jnp.nan)

    def score(key: Array) -> tuple[Array, Array, PyTree]:
        assert sampler
        data = sampler.distribution(space.decode(x), problem.design).sample(key)
        slopes, value = differentiate(
            lambda x: (problem.goodness(space.decode(x), data),) * 2, has_aux=True
        )(x)
        return (
            slopes,
            value,
            jax.tree.map(lambda a, like: a.astype(like.dtype), data, problem.shapes),
        )

    def slack(x: Array, row: int) -> Array:
        return program.slack(space.decode(x), rows_of(datasets, row))

    x, edges = space.normalise(x), jnp.zeros((0, space.size))
    if sampler:
        keys = jax.random.split(jax.random.key(seed), 2 * space.size + _SPARE_DATA_SETS)
        slopes, values, datasets = lax.map(score, keys)
        if program.edges:  # Those that move with the data are the support's, which data can show.
            edges = differentiate(slack)(x, 0) * (slack(x, 0) != slack(x, 1))[:, None]
    else:
        slopes, values = differentiate(predictions, has_aux=True)(x)
    return values, slopes, edges, jax.jacfwd(elements)(x)


# It runs for so short a time that optimising it would not pay.
_slopes = compiled(_derivatives, FAST_COMPILE | {"xla_backend_optimization_level": 0})
