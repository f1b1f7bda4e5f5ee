"""Where descents begin: an endless numbered sequence that depends on no units or bounds.

Start number i is the winner of a small tournament among candidates. Each candidate is a *parent*
point in which some parameters are drawn afresh. The parent is the best fit so far, or another
data set's, so the parameters that are kept already have the right order of magnitude.
"""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbcm_jax.core.arrays import Numbers, PyTree, as_float, float_dtype
from pbcm_jax.core.batching import in_lanes
from pbcm_jax.core.fitting.candidates import below, draw, hashed
from pbcm_jax.core.fitting.objective import Objective
from pbcm_jax.core.fitting.support import entered
from pbcm_jax.core.lanewise import lanewise, take
from pbcm_jax.core.model.coordinates import Coordinates
from pbcm_jax.core.model.model import Model

LIBRARY_SIZE = 2048
CANDIDATES = 16  # In one tournament. Scoring them costs about as much as three steps of a descent.
_MOST_FEATURES = 128  # Half of the data sets in a pilot.
_MOST_STAGES = 5  # Tournaments for one start.
_BORROWING = 4  # One parent in so many comes from the library although there is a best fit.
_TIE = 1e-3  # In nats. Other GOFs tie within a thousandth of this share.

# What a start draws afresh, by its number: everything; one value; each value with chance 1/2; or,
# since it takes another data set's optimum as it is, nothing.
_ALL, _ONE, _HALF, _NONE = range(4)
_PATTERN = np.array([_NONE, _ALL, _ONE, _NONE, _ALL, _ONE, _HALF, _ONE], "int32")


class Library(NamedTuple):
    """Optima of other data sets. The first `size` rows are in use."""

    points: Numbers
    size: Numbers

    @classmethod
    def of(cls, points: np.ndarray) -> "Library":
        """At most `LIBRARY_SIZE` of these, evenly spaced, in an array of that fixed size."""
        count = min(len(points), LIBRARY_SIZE)
        padded = np.zeros((LIBRARY_SIZE, points.shape[1]), float_dtype())
        padded[:count] = points[np.arange(count) * len(points) // max(count, 1)]
        return cls(padded, np.int32(count))

    def hinted(self, hints: Sequence[Sequence[float]]) -> "Library":
        """With these points in a quarter of the places."""
        if not len(hints):
            return self
        known = self.points[: self.size]
        return self.of(
            np.concatenate([np.resize(hints, (1 + len(known) // 3, known.shape[1])), known])
        )


class Guess(NamedTuple):
    """A linear prediction of the optimum from the data, which saves about half of the steps."""

    weights: Numbers  # For the `features`.
    lower: Numbers
    upper: Numbers

    def __call__(self, datasets: PyTree) -> Array:
        x = jnp.matmul(features(datasets, jnp), self.weights, precision="highest")
        return jnp.clip(jnp.nan_to_num(x), self.lower, self.upper)


def features(datasets: PyTree, xp: ModuleType) -> Numbers:
    """1, and each array's values or, if too many to learn from, three moments and the least."""
    columns = []
    for leaf in jax.tree.leaves(datasets):
        values = xp.reshape(leaf, (len(leaf), -1)).astype(float)
        if values.shape[1] > _MOST_FEATURES:
            mean = values.mean(axis=1, keepdims=True)
            second, third = (xp.mean((values - mean) ** k, axis=1, keepdims=True) for k in (2, 3))
            least = values.min(axis=1, keepdims=True)
            values = xp.concatenate([mean, xp.sqrt(second), xp.cbrt(third), least], axis=1)
        columns.append(values)
    return xp.concatenate([xp.ones_like(columns[0][:, :1]), *columns], axis=1)


def origin(model: Model, design: PyTree, data: PyTree) -> Array:
    """The coordinates of the model's own start, central for parameters that have none."""
    coordinates = Coordinates(model.params)
    # Off the saddle that symmetric models have at the very centre.
    share = as_float(0.45 + 0.1 * np.random.default_rng(0).random(coordinates.size))
    lower, upper = coordinates.lower, coordinates.upper
    centre = jnp.where(jnp.isfinite(upper - lower), lower + (upper - lower) * share, 0)
    params = coordinates.decode(coordinates.normalise(centre)) | model.start_for(design, data)
    return coordinates.encode(params)


class _Entry(NamedTuple):
    """What one start's tournaments draw on."""

    values: Array  # (values, candidates): of the parents, and later of the winner so far.
    fresh: Array
    redrawn: Array  # Which values the first tournament takes from `fresh`.
    given: Array  # Which values the model's own start has set.
    focus: Array
    entrants: Array
    copies: Array  # Whether it takes another data set's optimum as it is.
    is_first: Array
    builds: Array  # Whether its parent is this data set's best fit so far.


def propose(
    objective: Objective,
    library: Library | None,
    patient: Array,
    datasets: PyTree,
    seeds: Array,
    numbers: Array,
    bests: Array,
) -> Array:
    """The start of each number for its data set, whose best point so far is NaN if there is none.

    Each seed gives another sequence. Number 0 has the model's own start values in all of them.
    Unless `patient`, the library is trusted to be off plateaus, which saves tournaments.
    """
    coordinates, lane = objective.coordinates, jnp.arange(CANDIDATES, dtype="int32")
    entries = jax.vmap(functools.partial(_entry, objective, library))(
        datasets, seeds, numbers, bests
    )
    n = len(coordinates.owners)
    data = jax.tree.map(lambda a: jnp.repeat(jnp.moveaxis(a, 0, -1), CANDIDATES, axis=-1), datasets)

    def tournament(stage: Array, values: Array) -> Array:
        """First among whole points. Then value by value, to bring each off any plateau."""
        single = (jnp.arange(n) == (entries.focus[:, None] + stage) % n) & ~entries.copies[:, None]
        chosen = jnp.where(stage == 0, entries.redrawn, single) & ~entries.given
        values = jnp.where(chosen[..., None] & (lane > 0), entries.fresh, values)
        points = in_lanes(coordinates.from_values, values.swapaxes(0, 1).reshape(n, -1))

        def winner(entry: _Entry, chosen: Array, values: Array, losses: Array) -> Array:
            # The first candidate is the parent, which at first only shows the level of its plateau.
            barred = (lane == 0) & (stage == 0) & ~entry.copies & ~entry.is_first
            count = jnp.where(jnp.any(chosen & ~entry.redrawn), 1, entry.entrants)
            # Whatever beats the best fit so far is a sure gain.
            sure = entry.builds & (stage == 0) & (losses < losses[0])
            place = _winner(losses, (lane < count) | sure, barred, objective.gof == "nll")
            return jnp.broadcast_to(take(values.T, place)[:, None], values.shape)

        losses = objective.losses(points, data).reshape(-1, CANDIDATES)
        return jax.vmap(winner)(entries, chosen, values, losses)

    patient = patient | (library is None or library.size == 0)
    values = lax.fori_loop(
        0, jnp.where(patient, min(1 + n, _MOST_STAGES), 1), tournament, entries.values
    )
    x = jax.vmap(coordinates.from_values)(values[..., 0])
    if objective.has_edges and not objective.program.reverse_only:
        return jax.vmap(functools.partial(entered, objective))(datasets, x)
    return x


def _entry(
    objective: Objective,
    library: Library | None,
    data: PyTree,
    seed: Array,
    number: Array,
    best: Array,
) -> _Entry:
    model, coordinates = objective.model, objective.coordinates
    own = origin(model, objective.design, data)
    n, is_first = len(coordinates.owners), number == 0
    seed = hashed(hashed(seed) + number.astype("uint32"))
    words = hashed(~seed, 2 + CANDIDATES + n)
    (choice, shape), members, coins = jnp.split(words, [2, 2 + CANDIDATES])

    kind, has_best = take(jnp.asarray(_PATTERN), number % len(_PATTERN)), ~jnp.isnan(best[0])
    parents, borrowed = jnp.where(has_best, best, own)[:, None], jnp.bool_(False)
    if library is not None:
        borrowed = (kind == _NONE) | ~has_best | (below(_BORROWING, choice, 2) == 0)
        borrowed &= library.size > 0
        rows = below(library.size, jnp.where(kind == _NONE, members, choice))
        parents = jnp.where(borrowed, take(library.points, rows).T, parents)
    kind = jnp.where(borrowed, kind, jnp.where(has_best, jnp.minimum(kind, _HALF), _ALL))

    focus = below(n, shape)
    redrawn = (kind == _ALL) | ((kind == _HALF) & (coins % 2 == 0))
    redrawn |= (kind != _NONE) & (jnp.arange(n) == focus)
    own, values = coordinates.values(own), lanewise(coordinates.values)(parents)
    given = is_first & np.isin(coordinates.owners, list(model.start_for(objective.design, data)))
    values = jnp.broadcast_to(jnp.where(given[:, None], own[:, None], values), (n, CANDIDATES))
    entrants = jnp.where(number % len(_PATTERN) == 0, CANDIDATES, 2 << below(4, shape, 2))
    fresh = draw(objective, data, seed, own, values[:, 0], CANDIDATES)
    return _Entry(
        values,
        fresh,
        redrawn,
        given,
        focus,
        entrants,
        kind == _NONE,
        is_first,
        has_best & ~borrowed,
    )


def _winner(losses: Array, entered: Array, barred: Array, nats: bool) -> Array:
    """The lowest of those `entered` that is feasible and on no plateau, or else the next such.

    A plateau shows as a tie. A candidate that beats the first one counts in any case.
    """
    gaps, lane = jnp.abs(losses[:, None] - losses[None]), jnp.arange(len(losses))
    ties = gaps <= (_TIE if nats else _TIE**2 * jnp.abs(losses)[None])
    usable = jnp.isfinite(losses) & ~barred
    live = usable & ((ties.sum(axis=1) == 1) | ((losses < losses[0]) & ~ties[0]))
    # Failing those: any feasible candidate, then one that is valid but makes the data impossible.
    lesser = len(losses) + jnp.where(usable, 0, 1 + jnp.isnan(losses))
    grade = jnp.where(live, lane * ~entered, lesser)
    return jnp.argmin(jnp.where(grade == grade.min(), jnp.where(usable, losses, 0), jnp.inf))
