"""The five models of bandit tasks in Wilson and Collins (2019).

The design has one row per trial. Arm i pays 1 with probability "p<i>" and otherwise 0, or a normal
reward with mean "mu<i>" and standard deviation "sd<i>" or "sd". Arms are numbered from 1 there.
If the design has "block", the agent starts afresh whenever that changes. If it has "mask", trials
where that is False were missed.

Data are `{"response": the arm chosen, coded from 0, "feedback": its reward}`.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import PyTree, as_array, as_float, is_whole
from pbcm_jax.core.distributions.discrete import Categorical
from pbcm_jax.core.distributions.sequential import Sequential
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.model.spaces import Interval, Simplex, Space

_UNIT, _INVERSE_TEMPERATURE = Interval(0, 1), Interval(0, 20)


def bandit_design(trials: int, means: Any, *, sd: Any = None, blocks: int = 1) -> dict[str, Any]:
    """A design of `blocks` blocks of `trials` trials each.

    Args:
        means: Each arm's probability of a reward or, with `sd`, its mean reward. Give one row for
            all trials, or a row for each.
        sd: The standard deviation of normal rewards: one number, or one per arm.
    """
    if not (is_whole(trials, 1) and is_whole(blocks, 1)):
        raise ValueError(f"trials and blocks must be at least 1, not {trials!r} and {blocks!r}.")
    means, total = as_array(means, "means") * 1.0, trials * blocks
    if means.ndim == 0 or means.shape[:-1] not in ((), (total,)) or means.shape[-1] < 2:
        raise ValueError(
            f"means has shape {means.shape}. Give one value for each of two or more arms, or "
            f"{total} such rows."
        )
    shape = total, means.shape[-1]
    if sd is None and not np.all((means >= 0) & (means <= 1)):
        raise ValueError("means must be probabilities. For normal rewards, give sd as well.")
    if sd is not None and np.shape(sd) not in ((), shape[1:], shape):
        raise ValueError(f"sd has shape {np.shape(sd)}. Give one number, or one per arm.")
    tables = {"p": means} if sd is None else {"mu": means, "sd": as_array(sd, "sd") * 1.0}
    design = {
        f"{name}{arm + 1}": np.broadcast_to(table, shape)[:, arm].copy()
        for name, table in tables.items()
        for arm in range(shape[1])
    }
    return design | ({"block": np.repeat(np.arange(blocks) + 1, trials)} if blocks > 1 else {})


def random_choice(arms: int = 2) -> Model:
    """Biased random choice: the first arm is chosen with probability `b`, whatever has happened.

    With more than two arms, `b` holds each one's probability.
    """
    if not is_whole(arms, 2):
        raise ValueError(f"arms must be a whole number of at least 2, not {arms!r}.")
    return _model(_random, {"b": _UNIT if arms == 2 else Simplex(arms)}, "random")


def win_stay_lose_shift() -> Model:
    """Stay after a reward above 0 and otherwise shift, or with probability `epsilon` guess."""
    return _model(_win_stay_lose_shift, {"epsilon": _UNIT}, "WSLS")


def rescorla_wagner(
    *, alpha: Space = _UNIT, beta: Space = _INVERSE_TEMPERATURE, q0: Space | None = None
) -> Model:
    """The chosen arm's value Q moves by alpha (reward - Q), and p = softmax(beta Q).

    Values start at 0.5 for rewards of 0 or 1, and at 0 for normal ones, unless `q0` gives that
    start a space. `beta` is per unit of reward, so its range must suit the rewards.
    """
    return _model(_learner, _value_spaces(alpha, beta, q0), "RW")


def choice_kernel(*, alpha_c: Space = _UNIT, beta_c: Space = _INVERSE_TEMPERATURE) -> Model:
    """Each arm's kernel C starts at 0 and moves by alpha_c (chosen - C); p = softmax(beta_c C)."""
    return _model(_learner, {"alpha_c": alpha_c, "beta_c": beta_c}, "CK")


def rescorla_wagner_kernel(
    *,
    alpha: Space = _UNIT,
    beta: Space = _INVERSE_TEMPERATURE,
    alpha_c: Space = _UNIT,
    beta_c: Space = _INVERSE_TEMPERATURE,
    q0: Space | None = None,
) -> Model:
    """`rescorla_wagner` and `choice_kernel` combined: p = softmax(beta Q + beta_c C)."""
    spaces = _value_spaces(alpha, beta, q0) | {"alpha_c": alpha_c, "beta_c": beta_c}
    return _model(_learner, spaces, "RW+CK")


def _model(fn: Callable[..., Sequential], spaces: dict[str, Space], name: str) -> Model:
    return Model(fn, spaces, name=name, check=_check_design)


def _check_design(model: Model, design: PyTree) -> None:
    needs = {
        r"p\d+": (0, 1, "a probability; for normal rewards, give 'mu1', 'mu2', ... and 'sd'"),
        r"mu\d+|block": (-np.inf, np.inf, "a number"),
        r"sd\d*": (0, np.inf, "a standard deviation"),
    }
    for key, values in design.items():
        for pattern, (lowest, highest, what) in needs.items():
            if re.fullmatch(pattern, str(key)):
                bad = np.ravel(values)[np.ravel(~((values >= lowest) & (values <= highest)))]
                if bad.size:
                    raise ValueError(
                        f"design[{key!r}] holds {bad[0]}. On every trial, give {what}."
                    )


def _value_spaces(alpha: Space, beta: Space, q0: Space | None) -> dict[str, Space]:
    return {"alpha": alpha, "beta": beta} | ({} if q0 is None else {"q0": q0})


def _random(params: Params, design: PyTree) -> Sequential:
    b, arms = params["b"], _count_arms(design)
    p = list(b) if b.ndim else [b, 1 - b]
    if len(p) != arms:
        raise ValueError(f"The design has {arms} arms. Write random_choice(arms={arms}).")
    return _task(design, (), lambda state: p, lambda state, chosen, reward: state)


def _win_stay_lose_shift(params: Params, design: PyTree) -> Sequential:
    epsilon, arms = params["epsilon"], _count_arms(design)

    def choose(plan: PyTree) -> list[Array]:
        return [(1 - epsilon) * share + epsilon / arms for share in plan]

    def learn(plan: PyTree, chosen: list[Array], reward: Array) -> PyTree:
        return tuple(jnp.where(reward > 0, hit, (1 - hit) / (arms - 1)) for hit in chosen)

    return _task(design, (1 / arms,) * arms, choose, learn)


def _learner(params: Params, design: PyTree) -> Sequential:
    """Values, a choice kernel or both, as the parameters say."""
    arms = _count_arms(design)
    starts = {"beta": params.get("q0", 0.5 if "p1" in design else 0.0), "beta_c": 0.0}
    start = {weight: (value,) * arms for weight, value in starts.items() if weight in params}

    def choose(state: PyTree) -> list[Array]:
        logits = [sum(params[name] * state[name][arm] for name in state) for arm in range(arms)]
        top = jax.lax.stop_gradient(functools.reduce(jnp.maximum, logits))
        odds = [jnp.exp(logit - top) for logit in logits]
        return [odd / sum(odds) for odd in odds]

    def learn(state: PyTree, chosen: list[Array], reward: Array) -> PyTree:
        rules = {
            "beta": lambda value, hit: value + params["alpha"] * (hit * (reward - value)),
            "beta_c": lambda kernel, hit: kernel + params["alpha_c"] * (hit - kernel),
        }
        return {name: tuple(map(rules[name], state[name], chosen)) for name in state}

    return _task(design, start, choose, learn)


def _task(
    design: PyTree, start: PyTree, choose: Callable[..., Any], learn: Callable[..., PyTree]
) -> Sequential:
    """An agent in the design's task. Its state is a number per arm, which vectorises best."""
    arms = _count_arms(design)
    inputs = _schedule(design, arms)
    length = len(inputs["mean"])
    mask = jnp.broadcast_to(design["mask"], length) if "mask" in design else None
    if "block" in design:
        block = jnp.broadcast_to(design["block"], length)
        inputs["run"] = jnp.cumsum(as_float(block != jnp.roll(block, 1)))

    def current(state: PyTree, x: PyTree) -> PyTree:
        # Comparing with the last trial that was played also works if a block's first is missed.
        run, memory = state
        if "run" not in x:
            return memory
        return jax.tree.map(lambda old, new: jnp.where(run == x["run"], old, new), memory, start)

    def respond(state: PyTree, x: PyTree) -> Categorical:
        return Categorical(jnp.stack(choose(current(state, x))))

    def update(state: PyTree, x: PyTree, response: Array, reward: Array) -> PyTree:
        chosen = [as_float(response == arm) for arm in range(arms)]
        return x.get("run", 0.0), learn(current(state, x), chosen, reward)

    return Sequential(respond, update, (-1.0, start), inputs, feedback=_reward, mask=mask)


def _count_arms(design: PyTree) -> int:
    prefix = "p" if "p1" in design else "mu"
    arms = 0
    while f"{prefix}{arms + 1}" in design:
        arms += 1
    if arms < 2 or f"{prefix}0" in design or ("p1" in design and "mu1" in design):
        raise ValueError(
            "A bandit's design needs either each arm's reward probability, 'p1', 'p2', ..., or "
            f"its mean, 'mu1', 'mu2', ..., with 'sd' or 'sd1', 'sd2', .... It has {list(design)}."
        )
    return arms


def _schedule(design: PyTree, arms: int) -> dict[str, Array]:
    """The rewards' means and any standard deviations, by trial and arm."""
    numbers = range(1, arms + 1)
    keys = {"mean": [f"p{i}" if "p1" in design else f"mu{i}" for i in numbers]}
    if "mu1" in design:
        keys["sd"] = [f"sd{i}" if f"sd{i}" in design else "sd" for i in numbers]
    used = [*sum(keys.values(), []), *(key for key in ("block", "mask") if key in design)]
    shapes = {key: jnp.shape(design[key]) for key in used}
    shape = max(shapes.values())
    if len(shape) != 1 or not set(shapes.values()) <= {(), shape}:
        raise ValueError(
            f"A bandit's design needs one value per trial, but has shapes {shapes}. "
            "Make it with bandit_design or from_table."
        )
    return {
        name: jnp.stack([jnp.broadcast_to(as_float(design[key]), shape) for key in row], axis=1)
        for name, row in keys.items()
    }


def _reward(key: Array, x: PyTree, response: Array) -> Array:
    mean = x["mean"][response]
    if "sd" in x:
        sd = x["sd"][response]
        return jnp.where(sd >= 0, mean + sd * jax.random.normal(key), jnp.nan)
    return jnp.where((mean >= 0) & (mean <= 1), jax.random.uniform(key) < mean, jnp.nan)
