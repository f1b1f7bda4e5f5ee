"""One descent of a log-likelihood without derivatives, by SciPy, in a worker.

Each pass measures every coordinate in its own width: the step that changes the loss by about a
nat. So neither the steps nor the test of convergence depend on units or bounds.
"""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pbcm_jax.core.arrays import PyTree
from pbcm_jax.core.fitting.starts import CANDIDATES
from pbcm_jax.core.model.external import Code
from pbcm_jax.core.model.model import Params
from pbcm_jax.core.model.spaces import Interval, Ordered, Space
from pbcm_jax.outcome import Status

LEAST_GAIN = 1e-6  # In nats, as are the next three.
_LOCAL_GAIN = 0.05  # A pass that gains more has left the place where its widths were measured.
_RISE = 0.03, 0.5, 3  # Over one width: the least, the aim and the most.
_WALL = 1e3  # What L-BFGS-B is told of an infeasible point, above the pass's first.
_LEVEL = 1e-4  # In nats per width: a slope that leaves nothing to gain.
_DIFFERENCE, _TREAD = 1e-6, 1e-3  # In widths: for slopes, and to tell a staircase from a curve.
_MOST_PASSES, _MOST_RESIZES, _MOST_DRAWS, _HALVINGS = 24, 12, 16, 40
_DECADES = 4  # Of starts, below the lesser of 1 and a coordinate's range.
_DOMAIN_ERRORS = "math domain error", "expected a "  # What `math` says where NumPy gives NaN.


class Box(NamedTuple):
    """`Coordinates`, for finite bounds, without JAX."""

    spaces: Mapping[str, Space]
    lower: np.ndarray
    upper: np.ndarray

    def decode(self, x: np.ndarray) -> Params:
        params, first = {}, 0
        for name, space in self.spaces.items():
            own, first = x[first : first + space.n_coordinates], first + space.n_coordinates
            params[name] = _value(space, own)
        return params

    def normalised(self, x: np.ndarray) -> np.ndarray:
        parts = np.split(
            x, np.cumsum([space.n_coordinates for space in self.spaces.values()], dtype=int)
        )
        pairs = zip(self.spaces.values(), parts, strict=False)
        return np.concatenate([x[:0], *(p / p.sum() if s.on_simplex else p for s, p in pairs)])

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """Candidates, of which half are even in the logarithm, since bounds may be generous."""
        shares, coins = rng.random((2, CANDIDATES, len(self.lower)))
        even, zero = (
            self.lower + (self.upper - self.lower) * shares,
            np.clip(0, self.lower, self.upper),
        )
        decades = _DECADES + np.log10(np.maximum(self.upper - self.lower, 1))
        small = zero + (even - zero) * 10 ** (-decades * rng.random(shares.shape))
        return np.where(coins < rng.choice([0, 0.5, 0.5, 1], (CANDIDATES, 1)), small, even)


def _value(space: Space, x: np.ndarray) -> np.ndarray:
    if isinstance(space, Interval) and len(x) == math.prod(space.shape):
        return x.reshape(space.shape)
    if isinstance(space, Interval | Ordered) and not space.on_simplex:
        value = np.full(space.shape, space.lower, float)
        value[np.broadcast_to(space.lower < space.upper, space.shape)] = x
        return value
    if isinstance(space, Ordered):
        sums = np.cumsum(x)
        return np.minimum(
            space.lower + (space.upper - space.lower) * sums[:-1] / sums[-1], space.upper
        )
    return x / x.sum()


class Start(NamedTuple):
    seed: int
    number: int  # In the seed's sequence.
    point: np.ndarray | None  # If it is given.
    parents: np.ndarray  # Good points, of this data set or of others, which may be none.
    descends: bool


class End(NamedTuple):
    x: np.ndarray
    loss: float
    status: int
    steps: int


class _Loss:
    """The negative log-likelihood, which remembers its best point. NaN is infeasible.

    Given a point `inside`, an infeasible point stands for the last feasible one on the way to it.
    """

    def __init__(self, code: Code, design: PyTree, box: Box, data: PyTree) -> None:
        self.code, self.design, self.box, self.data = code, design, box, data
        self.x, self.least, self.calls = box.lower, np.nan, 0
        self.inside: np.ndarray | None = None

    def _score(self, x: np.ndarray) -> float:
        params = self.box.decode(x)
        if any(np.isnan(value).any() for value in params.values()):
            return np.nan
        try:
            value = -self.code.score(params, self.design, self.data)
        except (ArithmeticError, ValueError) as error:
            if isinstance(error, ValueError) and not str(error).startswith(_DOMAIN_ERRORS):
                raise
            return np.nan
        return value if value > -np.inf else np.nan

    def at(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """The loss, and the point that it is of."""
        value, near = self._score(x), self.inside
        if value < np.inf or near is None:
            return value, x
        for _ in range(_HALVINGS):
            middle = (near + x) / 2
            near, x = (middle, x) if self._score(middle) < np.inf else (near, middle)
        return self._score(near), near

    def __call__(self, x: np.ndarray) -> float:
        value, x = self.at(x.clip(self.box.lower, self.box.upper))
        self.calls += 1
        if value < self.least or np.isnan(self.least):
            self.x, self.least = x, value
        return value

    def rises(self, x: np.ndarray, here: float, column: int, step: float) -> np.ndarray:
        """A step down and a step up, within the bounds."""
        moves = np.outer([-step, step], np.arange(len(x)) == column)
        ends = (x + moves).clip(self.box.lower, self.box.upper)
        return np.array([self(end) - here if end[column] != x[column] else 0 for end in ends])


def descend(code: Code, design: PyTree, box: Box, data: PyTree, start: Start) -> End:
    loss = _Loss(code, design, box, data)
    if start.point is not None or not box.lower.size:
        loss(box.lower if start.point is None else start.point)
    else:
        _enter(loss, start)
    status = Status.STALLED if np.isfinite(loss.least) else Status.INFEASIBLE
    if status == Status.STALLED and start.descends:
        status = _minimise(loss) if box.lower.size else Status.CONVERGED
    return End(box.normalised(loss.x), loss.least, status, loss.calls * start.descends)


def _enter(loss: _Loss, start: Start) -> None:
    """Score a few candidates, or more until one is feasible. The best is the start."""
    rng = np.random.default_rng([start.seed, start.number])
    # By turns a start keeps all of a parent's values, none, and about half.
    kept = (1, 0, 0.5, 0)[start.number % 4] * bool(len(start.parents))
    entrants = 2 << rng.integers(4) if start.number else CANDIDATES
    for _ in range(_MOST_DRAWS):
        points = loss.box.draw(rng)
        if kept:
            parents = start.parents[rng.integers(len(start.parents), size=len(points))]
            points = np.where(rng.random(points.shape) < kept, parents, points)
        for count, point in enumerate(points, 1):
            loss(point)
            if count >= entrants and np.isfinite(loss.least):
                return
        kept /= 2


def _minimise(loss: _Loss) -> int:
    """L-BFGS-B, and Nelder-Mead where a kink or an infeasible region stops that."""
    span = loss.box.upper - loss.box.lower
    widths, smooth = 0.1 * np.minimum(span, np.maximum(np.abs(loss.x), 1e-3 * span)), True
    for _ in range(_MOST_PASSES):
        if not abs(loss.at(loss.x)[0] - (before := loss.least)) <= 100 * LEAST_GAIN:
            return Status.ROUGH  # It is random.
        widths, inward = _widths(loss, widths)
        if smooth:
            slopes = _quasi_newton(loss, widths, loss.x)
            done = before - loss.least < _LOCAL_GAIN and np.abs(slopes).max() <= _LEVEL
        else:
            level = np.abs(_along_edge(loss, widths, inward)).max() <= _LEVEL
            if not level and before - loss.least < 100 * LEAST_GAIN:
                _simplex(loss, widths)
            slopes, done = 0 * widths, before - loss.least < LEAST_GAIN
        if done:
            least, stepped = loss.least, _is_stepped(loss, widths, slopes == 0)
            if stepped or loss.least > least - LEAST_GAIN:
                return Status.ROUGH if stepped else Status.CONVERGED
        gain = before - loss.least
        if inward.any():
            smooth &= gain > _LOCAL_GAIN
        else:
            smooth = gain >= (100 * LEAST_GAIN if smooth else _LOCAL_GAIN)
    return Status.STEP_LIMIT


def _widths(loss: _Loss, guesses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With the sign of each that leads away from any infeasible region within it."""
    (least, aim, most), x, here = _RISE, loss.x, loss.least
    widths, inward = guesses.copy(), np.zeros(len(x))
    for column, span in enumerate(loss.box.upper - loss.box.lower):
        below, above = 0.0, np.inf
        for _ in range(_MOST_RESIZES):
            width, rises = widths[column], loss.rises(x, here, column, widths[column])
            feasible = np.isfinite(rises)
            inward[column] = np.diff(feasible * 1)[0]
            rise = np.abs(rises[feasible]).max() if feasible.any() else np.inf
            if least <= rise <= most or rise < least and width >= span:
                break
            below, above = (width, above) if rise < least else (below, width)
            resized = width * np.clip(np.sqrt(aim / rise), 0.01, 100)
            widths[column] = min(
                resized if below < resized < above else np.sqrt(below * above), span
            )
    return widths, inward


def _quasi_newton(loss: _Loss, widths: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """The slopes at its end, without those that press against a bound."""
    from scipy.optimize import minimize

    first, box = loss.least, loss.box
    lower, upper = (box.lower - origin) / widths, (box.upper - origin) / widths

    @functools.lru_cache(1)
    def expansion(*place: float) -> tuple[float, np.ndarray]:
        z, slopes = np.array(place), np.zeros(len(place))
        x = np.where(z <= lower, box.lower, np.where(z >= upper, box.upper, origin + z * widths))
        if not (here := loss(x)) < first + _WALL:
            return _WALL, slopes
        for column, width in enumerate(widths):
            step, moved = max(_DIFFERENCE * width, 1e3 * math.ulp(x[column])), x.copy()
            for end in x[column] + step, x[column] - step:
                moved[column] = end
                inside = box.lower[column] <= end <= box.upper[column]
                if inside and (rise := loss.at(moved)[0] - here) < np.inf:
                    slopes[column] = rise * width / (end - x[column])
                    break
        return here - first, slopes

    options = {"ftol": 1e-10, "gtol": _LEVEL / 2, "maxfun": 50 + 20 * len(widths), "maxcor": 20}
    if loss.inside is not None:  # Each point then costs a bisection.
        options |= {"maxfun": 5 + 3 * len(widths), "maxls": 5}
    settings = {"jac": True, "bounds": np.column_stack([lower, upper]), "options": options}
    end = minimize(lambda z: expansion(*z), 0 * widths, method="L-BFGS-B", **settings).x
    value, slopes = expansion(*end)
    pressed = np.where(slopes > 0, end <= lower, end >= upper)
    stale = first + value > loss.least + LEAST_GAIN
    return np.where(stale, np.inf, np.where(pressed, _LEVEL, slopes))


def _along_edge(loss: _Loss, widths: np.ndarray, inward: np.ndarray) -> np.ndarray:
    """`_quasi_newton` on the edge of the feasible set, which is smooth as seen from beyond it."""
    beyond, *points = ((loss.x + k * inward * widths).clip(*loss.box[1:]) for k in (-1, 64, 8, 1))
    # From deep inside, rays meet a long stretch of the edge squarely.
    loss.inside = next((x for x in points if inward.any() and loss(x) < np.inf), None)
    if loss.inside is None:
        return np.full(len(widths), np.inf)
    slopes = _quasi_newton(loss, widths, beyond)
    loss.inside = None
    return slopes


def _simplex(loss: _Loss, widths: np.ndarray) -> None:
    """Beyond a bound it sees the loss rise steadily."""
    from scipy.optimize import minimize

    origin, box, size = loss.x, loss.box, len(widths)

    def value(z: np.ndarray) -> float:
        x = origin + z * widths
        beyond = np.abs((np.clip(x, box.lower, box.upper) - x) / widths).sum()
        return float(np.nan_to_num(loss(x), nan=1e300, posinf=1e300) + beyond)

    options = {"initial_simplex": np.eye(size + 1, size, -1), "adaptive": size > 2}
    options |= {"xatol": 1e-3, "fatol": LEAST_GAIN / 100, "maxfev": 400 * size}
    minimize(value, np.zeros(size), method="Nelder-Mead", options=options)


def _is_stepped(loss: _Loss, widths: np.ndarray, suspect: np.ndarray) -> bool:
    """Whether the loss is flat around its best point, and changes further off on both sides."""
    x, here = loss.x, loss.least
    for column in np.flatnonzero(suspect).tolist():
        if not np.any(loss.rises(x, here, column, _TREAD * widths[column])):
            rises = [loss.rises(x, here, column, k * widths[column]) for k in (1, 4, 16)]
            if np.all(np.any(np.abs(rises) > _RISE[0] / 10, axis=0)):
                return True
    return False
