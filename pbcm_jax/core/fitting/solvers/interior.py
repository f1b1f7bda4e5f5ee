"""The light solver: Newton's method from first derivatives, inside the bounds, for smooth losses.

It has no barrier, learns no kinks, takes no Hessian and solves once per step. That makes it several
times faster to run and to compile than the full solver, which takes on what it cannot finish.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pbcm_jax.core.arrays import PyTree, epsilon
from pbcm_jax.core.fitting.endpoint import RUNNING, Endpoint, margin_of, passing_status
from pbcm_jax.core.fitting.objective import LEAST_UNIT, Objective, rounding
from pbcm_jax.core.fitting.problem import Problem
from pbcm_jax.core.fitting.program import HOPELESS
from pbcm_jax.core.fitting.solvers import secant
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.fitting.solvers.newton import ProjectedNewton
from pbcm_jax.core.fitting.sparsity import Sparsity, gauss_newton
from pbcm_jax.core.fitting.support import held_back
from pbcm_jax.core.lanewise import choose, deepest_pivot, least_pivot, solve, total
from pbcm_jax.outcome import Status

MAX_STEPS = 60
_MOST_SETBACKS = 24  # Refused trials. A smooth loss causes few, and a kink or a wall most.
_LEAST_TRIALS = 4  # Per coordinate, for their gradients to say anything of the curvature.
_BACKTRACK = 0.3  # What is left of a step after a refusal.
_DAMPING = 10, 1000  # After refusals, a step covers at most one part in so many of a range.
_APPROACH = 0.1  # The least share of the way to a bound that an early step leaves.
_PRESSED = 0.9  # A coordinate lands on its bound if that pulls this hard, beside its curvature.
_CLOSE, _LEAVING = 1e-4, 1e-3  # Of a range, to a bound; and of that distance, for a step away.
_MOST_LOGITS = 3  # In one step. The quadratic is no guide further along that path.
_ARRIVING = 0.01  # How nearly a step must equal the way to a bound, to be meant for that bound.
_CAUTION = 4  # Near 0/0 it can stop this many floors short, where another search may do better.
_FIRM = 0.01  # In units: a coordinate that can change the loss by this much is on no plateau.
_TRYING, _SURE = 1, 2
_NEARBY = 2  # In nats: with less than this to gain, the curvature changes little between steps.


def applies(problem: Problem, solver: Solver) -> bool:
    if not (isinstance(solver, ProjectedNewton) and problem.size):
        return False
    program = problem.program()
    summed = problem.gof == "nll" and program.n_summands >= _LEAST_TRIALS * problem.size
    return not program.reverse_only and (problem.cellwise or summed)


class _State(NamedTuple):
    x: Array
    loss: Array
    noise: Array
    remaining: Array
    step: Array
    trial: Array
    setbacks: Array
    steps: Array
    doubt: Array  # Of the edge that holds the descent: `_TRYING` its far side, or `_SURE`.
    damping: Array  # This and the next serve a sum over trials.
    memory: secant.Memory | None


class InteriorNewton(NamedTuple):
    tolerance: float
    sparsity: Sparsity | None
    # Some models converge faster along logits, on expected curvature, and some along lines.
    on_logits: Array

    def init(self, objective: Objective, x: Array) -> _State:
        unknown, none = jnp.full_like(x[0], jnp.inf), jnp.zeros(x.shape[1], "int32")
        zero = jnp.zeros_like(unknown)
        memory = secant.Memory(jnp.zeros_like(x), jnp.zeros((len(x), *x.shape)))
        return _State(
            x,
            unknown,
            zero,
            zero,
            x,
            x,
            none,
            none,
            none,
            zero,
            None if objective.cellwise else memory,
        )

    def step(self, objective: Objective, state: _State, data: PyTree) -> tuple[_State, Endpoint]:
        x, coordinates = state.trial, objective.coordinates
        expansion, memory, scatter = self._expand(objective, state, data)
        loss, unit, noise, gradient, diagonal, curvature = expansion

        # A coordinate stiffens as it nears the bound that it is heading for (Coleman and Li,
        # 1996), so it arrives there with no need to guess which bounds hold.
        far = epsilon() ** -2  # It stands in for an infinite bound.
        lower = jnp.where(coordinates.lower > -jnp.inf, coordinates.lower, -far)[:, None]
        upper = jnp.where(coordinates.upper < jnp.inf, coordinates.upper, far)[:, None]
        for run in coordinates.simplices:
            upper = upper.at[run].set(2)
        bound = jnp.where(gradient > 0, lower, upper)
        least = jnp.finfo(x.dtype).tiny ** 0.5
        pull = jnp.abs(gradient) / jnp.maximum(jnp.abs(bound - x), least)
        # Expected information already grows towards a bound, and twice that would halve the steps.
        expected = self.on_logits & objective.cellwise
        stiffened = jnp.where(expected, jnp.maximum(diagonal, pull), diagonal + pull)
        if scatter is not None:
            # A slope that vanishes on every trial, as a variance's does at 0, shows no curvature.
            stiffened += state.damping * jnp.abs(gradient) / (upper - lower)
        scale = 1 / jnp.sqrt(stiffened + least)
        if coordinates.simplices:
            # Only the ratios on a simplex matter, so its largest coordinate stays put.
            anchored = coordinates.largest(x)
            scale, pull = jnp.where(anchored, 0, scale), jnp.where(anchored, 0, pull)
        eye = jnp.eye(len(x), dtype=bool)[:, :, None]
        matrix = jnp.where(eye, 1 + least_pivot(), curvature * scale[:, None] * scale[None])
        solution = solve(matrix, scale * gradient, least_pivot())[0]
        step, free = scale * solution, gradient
        if objective.has_edges:

            def inverse(vector: Array) -> Array:
                return scale * solve(matrix, scale * vector, least_pivot())[0]

            last = jnp.where(state.steps > 0, state.remaining, jnp.inf)
            held = held_back(objective, x, data, step, _short(last, unit), inverse)
            step, free = held.step, gradient - held.borne
            solution = jnp.where(scale > 0, step / scale, 0)
        remaining = jnp.abs(total(step * gradient))
        # What could be left in a valley whose curvature is below the least pivot.
        hidden = total(solution**2) * (least_pivot() ** 2 / deepest_pivot())

        accepted = loss < state.loss + jnp.minimum(noise, 2 * state.noise - noise)
        accepted &= jnp.isfinite(remaining + loss)
        noise = jnp.where(accepted, noise, state.noise)
        floor = jnp.maximum(
            self.tolerance * unit, noise + total(coordinates.ulp(x) ** 2 * diagonal)
        )
        margin = margin_of(self.tolerance, unit, floor)
        # Expected information can be so vast next to a bound that it hides the gain in leaving.
        # A variance's slope there is so slight that it does too.
        behind = jnp.where(step > 0, upper - x, x - lower)
        leaving = (behind < _CLOSE * (upper - lower)) & (jnp.abs(step) > _LEAVING * behind)
        # The last step needs no turn of its own if, at the present rate, it passes the test.
        rate = jnp.where(remaining <= margin, remaining / state.remaining, 1)
        done = accepted & ((remaining + hidden) * jnp.fmin(rate, 1) <= 2 * floor)
        done &= ~((self.on_logits | (scatter is not None)) & leaving.any(axis=0))
        if scatter is not None:  # A secant can overstate the curvature, so the test is made twice.
            done &= total(free**2 / (scatter + pull + least) * (scale > 0)) <= 10 * margin

        doubt = state.doubt
        if objective.has_edges:  # A masked trial's edge is none, which only crossing it shows.
            trying = done & held.blocked & (doubt != _SURE)
            sure = (doubt == _TRYING) & ~(loss < HOPELESS)
            doubt, done = trying * _TRYING + sure * _SURE, done & ~trying

        first, setbacks = state.steps == 0, state.setbacks + ~accepted
        loss = jnp.where(accepted | first, loss, state.loss)
        stalled = (setbacks >= _MOST_SETBACKS) | first & ~accepted
        status = jnp.where(stalled, Status.STALLED, RUNNING)
        status = jnp.where(jnp.isfinite(loss), status, Status.INFEASIBLE)
        caution = _CAUTION if x.dtype == jnp.float64 else 1
        status = jnp.where(done, passing_status(objective.gof, caution * floor), status)
        base, step = choose(accepted, x, state.x), choose(accepted, step, _BACKTRACK * state.step)
        short = jnp.where(accepted, _short(remaining, unit), 0.5)
        trial = jnp.where(
            self.on_logits,
            _on_logits(base, step, lower, upper, jnp.where(setbacks == 0, short, 1)[None]),
            jnp.clip(base - step, lower + (base - lower) * short, upper - (upper - base) * short),
        )
        lands = (pull > _PRESSED * diagonal) & (jnp.abs(bound) < far)
        refined = coordinates.normalise(choose(done, jnp.where(lands, bound, trial), base))
        effect = jnp.maximum(diagonal * x**2, jnp.abs(gradient) * jnp.minimum(upper - lower, 1))
        flat = ~jnp.all(effect > _FIRM * unit, axis=0)
        memory = jax.tree.map(lambda new, old: choose(accepted, new, old), memory, state.memory)
        if objective.has_edges:
            trial = choose(trying, jnp.clip(held.across, lower, upper), choose(sure, base, trial))
        trial, steps = coordinates.normalise(trial), state.steps + 1
        damping = jnp.where(accepted, state.damping / 2, jnp.clip(4 * state.damping, *_DAMPING))
        counts = setbacks, steps, doubt.astype("int32")
        state = _State(base, loss, noise, remaining, step, trial, *counts, damping, memory)
        return state, Endpoint(
            base, refined, loss, jnp.nan_to_num(margin, posinf=0), status, steps, flat
        )

    def _expand(self, objective: Objective, state: _State, data: PyTree) -> tuple[PyTree, ...]:
        """The trial's loss, unit, rounding error, gradient, diagonal and other curvature.

        For a sum over trials, also the secant's memory and the diagonal that it corrected.
        """
        x = state.trial
        if state.memory is None:
            terms, unit = objective.terms(x, data)
            weight = jnp.where(self.on_logits, terms.information, terms.curvature)
            prediction, *slopes = gauss_newton(objective, self.sparsity, x, terms.slope, weight)
            noise = epsilon() * jnp.abs(terms.loss)
            if x.dtype == jnp.float32:
                noise = rounding(terms.loss, objective.significant(prediction), terms.slope, weight)
            return (terms.loss, unit, 2 * noise, *slopes), None, None
        loss, gradient, scatter = objective.scores(x, data)
        near = (state.remaining < _NEARBY) & (state.steps > 0)
        curvature, memory = secant.corrected(scatter, gradient, x - state.x, state.memory, near)
        noise = 4 * epsilon() * (jnp.abs(loss) + total(jnp.abs(gradient * x)))
        unit = jnp.clip(jnp.abs(loss), LEAST_UNIT, 1)
        diagonal, plain = (jnp.abs(jnp.diagonal(matrix).T) for matrix in (curvature, scatter))
        return (loss, unit, noise, gradient, diagonal, curvature), memory, plain


def _short(remaining: Array, unit: Array) -> Array:
    """The loss may be infinite on a bound, so steps stop short, by less as the end nears."""
    return jnp.clip(_APPROACH * remaining / unit, epsilon() ** 0.5, _APPROACH)


def _on_logits(x: Array, step: Array, lower: Array, upper: Array, short: Array) -> Array:
    """`x - step` to first order, along a path that is straight in the logits of the ranges.

    Coordinates that approach their bounds together then keep their ratio, on which a best fit in
    a corner such as 0/0 depends.
    """
    below, above, width = x - lower, upper - x, upper - lower
    near = jnp.minimum(below, above)
    change = -step * width / (below * above)
    # A step of about the whole distance to a bound would only shorten it by a factor of e.
    arriving = (jnp.abs(jnp.abs(step) - near) < _ARRIVING * near) & ((step > 0) == (below < above))
    haste = jnp.clip(epsilon() ** 0.7 * width / near, short, 1)
    haste = jnp.where(arriving, haste, 1)
    odds = jnp.exp(jnp.clip(change, -_MOST_LOGITS, _MOST_LOGITS))
    below *= odds * jnp.where(step > 0, haste, 1)
    above *= jnp.where(step > 0, 1, haste)
    share = width / (below + above)
    moved = jnp.where(below < above, lower + below * share, upper - above * share)
    return jnp.where(near > 0, moved, jnp.clip(x - step, lower, upper))
