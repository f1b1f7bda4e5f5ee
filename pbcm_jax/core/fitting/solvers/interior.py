"""A lean form of the Newton solver, for smooth cellwise losses in finite spaces.

It has no barrier, learns no kinks and solves once per step, which makes it several times faster
to run and to compile. Runs use it where a pilot shows that it finds every optimum, and hand
whatever it cannot finish to the full solver.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import epsilon
from pbcm_jax.core.fitting.objective import Objective, rounding
from pbcm_jax.core.fitting.solvers.base import RUNNING, Endpoint, passing_status
from pbcm_jax.core.lanewise import chain, choose, deepest_pivot, least_pivot, solve, take, total
from pbcm_jax.outcome import Status

MAX_STEPS = 60


class Sparsity(NamedTuple):
    """Which coordinates reach which cells.

    Coordinates that share no cell have one colour, and are differentiated together. The slopes
    are stored by colour, then cell; the tables below index them, padded with zero weights.
    """

    seeds: Any  # (colours + 1, coordinates). The last is a direction that checks the others.
    check: Any  # (colours, cells): the weights that should give the slopes in that direction.
    own: Any  # (cell, slope, weight), each (most cells per coordinate, coordinates).
    shared: Any  # (cell, slope, slope, weight), each (most per pair, coordinates, coordinates).


class _State(NamedTuple):
    x: Array
    loss: Array
    noise: Array
    remaining: Array
    step: Array
    trial: Array
    hasty: Array  # Until a trial is refused.
    steps: Array


class InteriorNewton(NamedTuple):
    tolerance: Any
    resolution: Any
    # Some models converge faster on expected curvature, along logits, and some on observed.
    use_information: Any
    sparsity: Sparsity | None
    blind: Any = True  # Whether a descent ends with an untested move, which may be onto a bound.
    wary: Any = True  # Whether it looks for cancellation and for flat valleys, which takes time.

    def init(self, objective: Objective, x: Array) -> _State:
        unknown, steps = jnp.full_like(x[0], jnp.inf), jnp.zeros(x.shape[1], "int32")
        zero = jnp.zeros_like(unknown)
        return _State(x, unknown, zero, zero, x, x, steps == 0, steps)

    def step(self, objective: Objective, state: _State, data: Array) -> tuple[_State, Endpoint]:
        x = state.trial
        terms, unit = objective.terms(x, data)
        weight = jnp.where(self.use_information, terms.information, terms.curvature)
        prediction, gradient, diagonal, curvature = self._derivatives(
            objective, x, terms.slope, weight
        )

        # A coordinate stiffens as it nears the bound that it is heading for (Coleman and Li,
        # 1996), so it arrives there with no need to guess which bounds hold.
        coordinates = objective.coordinates
        lower, upper = coordinates.lower[:, None], coordinates.upper[:, None]
        for run in coordinates.simplices:
            upper = upper.at[run].set(2)
        bound = jnp.where(gradient > 0, lower, upper)
        tiny = jnp.finfo(x.dtype).tiny ** 0.5
        pull = jnp.abs(gradient) / jnp.maximum(jnp.abs(bound - x), tiny)
        # Expected information already grows towards a bound, and twice that would halve the steps.
        stiffened = jnp.where(self.use_information, jnp.maximum(diagonal, pull), diagonal + pull)
        scale = 1 / jnp.sqrt(stiffened + tiny)
        if coordinates.simplices:
            # Only the ratios on a simplex matter, so its largest coordinate stays put.
            anchored = coordinates.largest(x)
            scale, pull = jnp.where(anchored, 0, scale), jnp.where(anchored, 0, pull)
        eye = jnp.eye(len(x), dtype=bool)[:, :, None]
        matrix = jnp.where(eye, 1 + least_pivot(), curvature * scale[:, None] * scale[None])
        solution = solve(matrix, scale * gradient, least_pivot())[0]
        step = scale * solution
        remaining = jnp.abs(total(step * gradient))
        # What could be left in a valley whose curvature is below the least pivot.
        hidden = total(solution**2) * (least_pivot() ** 2 / deepest_pivot() * self.wary)

        noise = epsilon() * jnp.abs(terms.loss)
        if x.dtype == jnp.float32:
            noise = rounding(terms.loss, prediction, terms.slope, weight)
        noise += lax.cond(
            self.wary, lambda: objective.cancellation(x, data, terms), lambda: 0 * unit
        )
        noise *= 2
        accepted = terms.loss < state.loss + jnp.minimum(noise, 2 * state.noise - noise)
        accepted &= jnp.isfinite(remaining + terms.loss)
        noise = jnp.where(accepted, noise, state.noise)
        grid = total(coordinates.ulp(x) ** 2 * diagonal)
        floor = jnp.maximum(self.tolerance * unit, noise + grid)
        margin = self.resolution * unit + 5 * floor
        # Expected information can be so vast next to a bound that it hides the gain in leaving.
        behind = jnp.where(step > 0, upper - x, x - lower)
        leaving = (behind < 1e-4 * (upper - lower)) & (jnp.abs(step) > 1e-3 * behind)
        # The last step needs no turn of its own if, at the present rate, it passes the test.
        rate = jnp.where(self.blind & (remaining <= margin), remaining / state.remaining, 1)
        done = accepted & ((remaining + hidden) * jnp.minimum(rate, 1) <= 2 * floor)
        done &= ~(self.use_information & leaving.any(axis=0))
        loss = jnp.where(accepted, terms.loss, state.loss)
        status = jnp.where(jnp.isfinite(loss), RUNNING, Status.INFEASIBLE)
        status = jnp.where(done, passing_status(objective, floor), status)
        base = choose(accepted, x, state.x)
        step, hasty = choose(accepted, step, 0.3 * state.step), accepted & state.hasty
        # The loss may be infinite on a bound, so steps stop short, by less as the end nears.
        short = jnp.where(accepted, jnp.clip(remaining / unit / 10, epsilon() ** 0.5, 0.1), 0.5)
        least, most = lower + (base - lower) * short, upper - (upper - base) * short
        trial = jnp.where(
            self.use_information,
            _on_logits(base, step, lower, upper, jnp.where(hasty, short, 1)[None]),
            jnp.clip(base - step, least, most),
        )
        landed = jnp.where(pull > 0.9 * diagonal, bound, trial)
        landed = choose(done & self.blind, landed, base)
        state = _State(
            base, loss, noise, remaining, step, coordinates.normalise(trial), hasty, state.steps + 1
        )
        return state, Endpoint(coordinates.normalise(landed), loss, margin, status, state.steps)

    def _derivatives(
        self, objective: Objective, x: Array, slope: Array, weight: Array
    ) -> tuple[Array, Array, Array, Array]:
        """The prediction, and the loss's gradient, diagonal curvature and other curvature."""

        def along(seed: Array) -> tuple[Array, Array]:
            tangent = jnp.broadcast_to(seed[:, None], x.shape)
            return jax.jvp(objective.predictions, (x,), (tangent,))

        if self.sparsity is None:
            prediction, jacobian = jax.vmap(along, out_axes=(None, 1))(jnp.eye(len(x)))
            gradient, curvature = chain(jacobian, slope, weight)
            return prediction, gradient, jnp.diagonal(curvature).T, curvature

        *by_colour, (prediction, checked) = map(along, self.sparsity.seeds)
        # The pattern was seen at a few points only. Where it does not hold, the step is refused.
        parts = [
            slopes * weights[:, None]
            for (_, slopes), weights in zip(by_colour, self.sparsity.check, strict=True)
        ]
        slack = epsilon() ** 0.5 * sum(map(jnp.abs, parts)) + 16 * epsilon() * jnp.abs(prediction)
        slope = jnp.where(jnp.abs(sum(parts) - checked) <= slack, slope, jnp.nan)

        # In one table, these are worked out in vectors. XLA would fuse one alone into its gather.
        slopes = jnp.concatenate([*(slopes for _, slopes in by_colour), slope])
        last = len(slopes) - len(slope)
        cell, own, present = self.sparsity.own
        own = take(slopes, own) * present[..., None]
        gradient = total(own * take(slopes, last + cell))
        diagonal = total(own**2 * take(weight, cell))
        cell, left, right, present = self.sparsity.shared
        products = take(slopes, left) * take(slopes, right) * take(weight, cell)
        return prediction, gradient, diagonal, total(products * present[..., None])


def _on_logits(x: Array, step: Array, lower: Array, upper: Array, short: Array) -> Array:
    """`x - step` to first order, along a path that is straight in the logits of the ranges.

    Coordinates that approach their bounds together then keep their ratio, on which a best fit in
    a corner such as 0/0 depends.
    """
    below, above, width = x - lower, upper - x, upper - lower
    near = jnp.minimum(below, above)
    change = -step * width / (below * above)
    # A step of about the whole distance to a bound would only shorten it by a factor of e.
    arriving = (jnp.abs(jnp.abs(step) - near) < 0.01 * near) & ((step > 0) == (below < above))
    haste = jnp.clip(epsilon() ** 0.7 * width / near, short, 1)
    haste = jnp.where(arriving, haste, 1)
    odds = jnp.exp(jnp.clip(change, -3, 3))
    below *= odds * jnp.where(step > 0, haste, 1)
    above *= jnp.where(step > 0, 1, haste)
    share = width / (below + above)
    moved = jnp.where(below < above, lower + below * share, upper - above * share)
    return jnp.where(near > 0, moved, jnp.clip(x - step, lower, upper))
