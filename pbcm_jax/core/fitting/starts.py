"""Where descents begin: an endless numbered sequence that depends on no units or bounds.

Start number i is the winner of a small tournament among candidates. Each candidate is a *parent*
point in which some parameters are drawn afresh. The parent is the best fit so far, or another
data set's, so the parameters that are kept already have the right order of magnitude.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, as_float, float_dtype
from pbcm_jax.core.fitting.candidates import below, draw, hashed
from pbcm_jax.core.fitting.objective import Objective
from pbcm_jax.core.fitting.support import entered
from pbcm_jax.core.lanewise import lanewise, take
from pbcm_jax.core.model.coordinates import Coordinates
from pbcm_jax.core.model.model import Model

LIBRARY_SIZE = 2048
_CANDIDATES = 16  # In one tournament. Scoring them costs about as much as three steps of a descent.
_MOST_STAGES = 5  # Tournaments for one start.
_BORROWING = 4  # One parent in so many comes from the library although there is a best fit.
_TIE = 1e-3  # In nats. Other GOFs tie within a thousandth of this share.

# What a start draws afresh, by its number: everything; one value; each value with chance 1/2; or,
# since it takes another data set's optimum as it is, nothing.
_ALL, _ONE, _HALF, _NONE = range(4)
_PATTERN = np.array([_NONE, _ALL, _ONE, _NONE, _ALL, _ONE, _HALF, _ONE], "int32")


class Library(NamedTuple):
    """Optima of other data sets. The first `count` rows are in use."""

    points: Any
    count: Any

    @classmethod
    def of(cls, points: np.ndarray) -> "Library":
        """At most `LIBRARY_SIZE` of these, evenly spaced, in an array of that fixed size."""
        count = min(len(points), LIBRARY_SIZE)
        padded = np.zeros((LIBRARY_SIZE, points.shape[1]), float_dtype())
        padded[:count] = points[np.arange(count) * len(points) // max(count, 1)]
        return cls(padded, np.int32(count))


def origin(model: Model, design: PyTree, data: PyTree) -> Array:
    """The coordinates of the model's own start, central for parameters that have none."""
    coordinates = Coordinates(model.params)
    # Off the saddle that symmetric models have at the very centre.
    share = as_float(0.45 + 0.1 * np.random.default_rng(0).random(coordinates.size))
    lower, upper = coordinates.lower, coordinates.upper
    centre = jnp.where(jnp.isfinite(upper - lower), lower + (upper - lower) * share, 0)
    params = coordinates.decode(coordinates.normalise(centre)) | model.start_for(design, data)
    return coordinates.encode(params)


def propose(
    objective: Objective,
    data: PyTree,
    seed: Any,
    number: Array,
    best: Array,
    library: Library | None = None,
    patient: Any = True,
) -> Array:
    """Start `number` for one data set, whose `best` point so far is NaN if there is none.

    Each `seed` gives another sequence. Number 0 has the model's own start values in all of them.
    Unless `patient`, parents are trusted to be off most plateaus, which saves tournaments.
    """
    model, coordinates = objective.model, objective.coordinates
    own = origin(model, objective.design, data)
    n, is_first, lane = len(coordinates.owners), number == 0, np.arange(_CANDIDATES, dtype="int32")
    seed = hashed(hashed(jnp.uint32(seed)) + number.astype("uint32"))
    words = hashed(~seed, 2 + _CANDIDATES + n)
    (choice, shape), members, coins = jnp.split(words, [2, 2 + _CANDIDATES])

    kind, has_best = take(jnp.asarray(_PATTERN), number % len(_PATTERN)), ~jnp.isnan(best[0])
    parents, borrowed = jnp.where(has_best, best, own)[:, None], jnp.bool_(False)
    if library is not None:
        borrowed = (kind == _NONE) | ~has_best | (below(_BORROWING, choice, 2) == 0)
        borrowed &= library.count > 0
        rows = below(library.count, jnp.where(kind == _NONE, members, choice))
        parents = jnp.where(borrowed, take(library.points, rows).T, parents)
    kind = jnp.where(borrowed, kind, jnp.where(has_best, jnp.minimum(kind, _HALF), _ALL))

    focus = below(n, shape)
    redrawn = (kind == _ALL) | ((kind == _HALF) & (coins % 2 == 0))
    redrawn |= (kind != _NONE) & (jnp.arange(n) == focus)
    own, values = coordinates.values(own), lanewise(coordinates.values)(parents)
    given = is_first & np.isin(coordinates.owners, list(model.start_for(objective.design, data)))
    values = jnp.broadcast_to(jnp.where(given[:, None], own[:, None], values), (n, _CANDIDATES))
    entrants = jnp.where(number % len(_PATTERN) == 0, _CANDIDATES, 2 << below(4, shape, 2))
    fresh = draw(objective, data, seed, own, values[:, 0], _CANDIDATES)

    def tournament(stage: Array, values: Array) -> Array:
        """First among whole points. Then value by value, to bring each off any plateau."""
        chosen = jnp.where(stage == 0, redrawn, jnp.arange(n) == (focus + stage) % n) & ~given
        values = jnp.where(chosen[:, None] & (lane > 0)[None], fresh, values)
        losses = objective.losses_on(lanewise(coordinates.from_values)(values), data)
        # The first candidate is the parent, which at first only shows the level of its plateau.
        barred = (lane == 0) & (stage == 0) & (kind != _NONE) & ~is_first
        count = jnp.where(jnp.any(chosen & ~redrawn), 1, entrants)
        # Whatever beats the best fit so far is a sure gain.
        sure = has_best & ~borrowed & (stage == 0) & (losses < losses[0])
        winner = _winner(losses, (lane < count) | sure, barred, objective.gof == "nll")
        return jnp.broadcast_to(take(values.T, winner)[:, None], values.shape)

    stages = jnp.where(kind == _NONE, 1, jnp.where(patient, min(1 + n, _MOST_STAGES), 2))
    x = coordinates.from_values(lax.fori_loop(0, stages, tournament, values)[:, 0])
    if objective.has_edges and not objective.program.reverse_only:
        return entered(objective, data, x)
    return x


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
