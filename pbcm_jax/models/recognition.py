"""Models of confidence ratings in recognition memory.

Data are counts of shape (2, ratings): old items and then new, each from sure-new to sure-old.
`design["n"]` has the two totals. If the design has "old", that says which rows are old instead,
and there may be any number of rows.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, is_traced, is_whole
from pbcm_jax.core.distributions.discrete import Multinomial
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.model.spaces import Interval, Ordered, Simplex, Space
from pbcm_jax.models.rating_order import RatingOrder

_SHARE, _STRENGTH = Interval(0, 1), Interval(0, 20)
# Of criteria. Beyond 5 a new item is as good as never, and a search would crawl over a plateau.
# Only a wider distribution of old items has a use for more.
_FARTHEST, _FARTHEST_IF_WIDE = 5, 20

Ratings = Callable[[Params], tuple[Array, Array]]  # Of old items, and of new.


def equal_variance(ratings: int, *, criteria: Space | None = None, mu: Space = _STRENGTH) -> Model:
    """Signal detection (Green and Swets, 1966): new items are N(0, 1), and old ones N(mu, 1)."""
    spaces = {"criteria": _criteria(ratings, criteria), "mu": mu}
    return _detection(lambda p: _normal(p, p["mu"]), spaces, "equal variance")


def unequal_variance(
    ratings: int,
    *,
    criteria: Space | None = None,
    mu: Space = _STRENGTH,
    sigma: Space = Interval(0.01, 20),
) -> Model:
    """The same, with old items N(mu, sigma²) (Egan, 1958; Wixted, 2007)."""
    spaces = {"criteria": _criteria(ratings, criteria, _FARTHEST_IF_WIDE), "mu": mu, "sigma": sigma}
    return _detection(lambda p: _normal(p, p["mu"], p["sigma"]), spaces, "unequal variance")


def dual_process(
    ratings: int,
    *,
    criteria: Space | None = None,
    mu: Space = _STRENGTH,
    recollection: Space = _SHARE,
) -> Model:
    """An old item is recollected, and rated sure-old, or else is N(mu, 1) (Yonelinas, 1994)."""

    def old(p: Params) -> Array:
        return _mixed(p["recollection"], np.eye(ratings)[-1], _normal(p, p["mu"]))

    spaces = {"criteria": _criteria(ratings, criteria), "mu": mu, "recollection": recollection}
    return _detection(old, spaces, "dual process")


def mixture_detection(
    ratings: int,
    *,
    criteria: Space | None = None,
    mu: Space = Ordered(0, 20, 2),
    attention: Space = _SHARE,
) -> Model:
    """An old item is attended, and N(mu[1], 1), or else is N(mu[0], 1) (DeCarlo, 2002)."""

    def old(p: Params) -> Array:
        return _mixed(p["attention"], _normal(p, p["mu"][..., 1]), _normal(p, p["mu"][..., 0]))

    spaces = {"criteria": _criteria(ratings, criteria), "mu": mu, "attention": attention}
    return _detection(old, spaces, "mixture")


def two_high_threshold(ratings: int) -> Model:
    """An item is detected as what it is, with probability `Do` or `Dn`, or guessed old with `g`.

    Each state then has its own distribution of confidence (Klauer and Kellen, 2010). `do` and `dn`
    are the shares of the second-highest confidence after detection, and `go` and `gn` those of the
    lowest after a guess. The other levels share the rest as `detected` and `guessed` say, for old
    and new alike. Of an odd number of ratings, the middle takes the share `unsure` of guesses.
    """
    levels = _count(ratings) // 2
    spaces: dict[str, Space] = dict.fromkeys(["Do", "Dn", "g", *["unsure"] * (ratings % 2)], _SHARE)
    if levels > 1:
        spaces |= dict.fromkeys(["do", "dn", "go", "gn"], _SHARE)
    if levels > 2:
        spaces |= dict.fromkeys(["detected", "guessed"], Simplex(levels - 1))
    sides = np.eye(ratings)[ratings - levels :], np.eye(ratings)[levels - 1 :: -1]

    def answer(p: Params, side: int, own: str, rest: str, level: int) -> Array:
        """The ratings of one state, on the old side or the new."""
        if levels == 1:
            return jnp.asarray(sides[side][0])
        others = np.delete(sides[side], level, axis=0)
        spread = jnp.sum(p.get(rest, jnp.ones(1))[..., None] * others, axis=-2)
        return _mixed(p[own], sides[side][level], spread)

    def both(p: Params) -> tuple[Array, Array]:
        guess = _mixed(p["g"], answer(p, 0, "go", "guessed", 0), answer(p, 1, "gn", "guessed", 0))
        if ratings % 2:
            guess = _mixed(p["unsure"], np.eye(ratings)[levels], guess)
        old, new = (answer(p, side, own, "detected", -2) for side, own in enumerate(["do", "dn"]))
        return _mixed(p["Do"], old, guess), _mixed(p["Dn"], new, guess)

    return _model(both, spaces, "two high thresholds")


def _count(ratings: Any) -> int:
    if not is_whole(ratings, 2):
        raise ValueError(f"ratings must be the number of points on the scale, not {ratings!r}.")
    return int(ratings)


def _criteria(ratings: int, given: Space | None, farthest: float = _FARTHEST) -> Space:
    space = given or Ordered(-farthest, farthest, _count(ratings) - 1)
    if not isinstance(space, Ordered) or space.shape != (_count(ratings) - 1,):
        raise ValueError(f"criteria must be Ordered(lower, upper, {ratings - 1}), not {space!r}.")
    return space


def _mixed(share: Array, one: Any, other: Array) -> Array:
    return share[..., None] * one + (1 - share[..., None]) * other


def _normal(p: Params, mu: Any = 0, sigma: Any = 1) -> Array:
    """The mass between the criteria, from the smaller tail of each, which keeps its digits."""
    z = (p["criteria"] - jnp.asarray(mu)[..., None]) / jnp.asarray(sigma)[..., None]
    side = jnp.where(z > 0, -1, 1)
    tails = side * lax.erfc(-side * z / math.sqrt(2)) / 2
    return jnp.diff(tails, prepend=0, append=0) + jnp.diff((1 - side) / 2, prepend=0, append=1)


def _detection(old: Callable[[Params], Array], spaces: Mapping[str, Space], name: str) -> Model:
    return _model(lambda p: (old(p), _normal(p)), spaces, name)


def _model(ratings: Ratings, spaces: Mapping[str, Space], name: str) -> Model:
    def recognition(p: Params, design: PyTree) -> Multinomial:
        is_old = design["old"] != 0 if "old" in design else np.array([True, False])
        return Multinomial(design["n"], jnp.where(is_old[..., None], *ratings(p)))

    strength = spaces.get("mu")  # Thresholds have none, and leave confidence free.
    signed = is_traced(strength) or bool(np.any(np.less(getattr(strength, "lower", 0), 0)))
    order = RatingOrder(signed, mirrored=strength is not None)
    return Model(recognition, spaces, name=name, check=_check, check_data=order)


def _check(model: Model, design: PyTree) -> None:
    if "old" in design and set(np.ravel(design["old"]).tolist()) != {0, 1}:
        raise ValueError(
            f"design['old'] is {design['old']}, but model {model.name!r} needs 1 for rows of old "
            "items and 0 for rows of new ones. Recode it, as in labels={column: {1: 1, 2: 0}}."
        )
