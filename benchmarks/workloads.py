"""The models, written as a user would, and what the benchmarks share."""

import platform
import resource
import sys

import jax
import jax.numpy as jnp
import numpy as np
from peers import timed

import pbcm_jax as pbcm


def flmp(p, design):
    a, b = p["a"][:, None], p["b"][None, :]
    both = a * b / (a * b + (1 - a) * (1 - b))
    return pbcm.Binomial(design["n"], jnp.concatenate([both.ravel(), p["a"], p["b"]]))


def lim(p, design):
    both = (p["a"][:, None] + p["b"][None, :]) / 2
    return pbcm.Binomial(design["n"], jnp.concatenate([both.ravel(), p["a"], p["b"]]))


def integration(levels=5):
    """The arguments of `uninformed`: fitted in the box, generated from sorted uniforms."""
    box, ordered = pbcm.Interval(0, 1, levels), pbcm.Ordered(0, 1, levels)
    return {
        "models": [pbcm.Model(fn, {"a": box, "b": box}) for fn in (flmp, lim)],
        "design": {"n": 24},
        "prior": {"a": ordered, "b": ordered},
        "progress": False,
    }


def exponential(p, design):
    u = jnp.maximum(design["t"] - p["onset"], 0)
    return pbcm.Normal(p["height"] * (1 - jnp.exp(-u / p["rate"])), design["sd"])


def diffusion(p, design):
    u = jnp.maximum(design["t"] - p["onset"], 0)
    return pbcm.Normal(p["height"] * jnp.sqrt(u / (u + p["rate"])), design["sd"])


def speed_accuracy(times, bounds):
    """The arguments of `uninformed` for Table 3 of Wagenmakers et al. (2004), at sd 0.25."""
    names = "height", "rate", "onset"
    space = {name: pbcm.Interval(*pair) for name, pair in zip(names, bounds.T, strict=True)}
    return {
        "models": [pbcm.Model(exponential, space), pbcm.Model(diffusion, space)],
        "design": {"t": times, "sd": 0.25},
        "prior": [dict(zip(names, x, strict=True)) for x in [(3, 200, 320), (3.5, 399, 346)]],
        "gof": "rmsd",
        "progress": False,
    }


def retention():
    def power(p, design):
        return pbcm.Binomial(design["n"], p["a"] * design["t"] ** -p["b"])

    def decay(p, design):
        return pbcm.Binomial(design["n"], p["a"] * jnp.exp(-p["b"] * (design["t"] - 1)))

    space = {"a": pbcm.Interval(0, 1), "b": pbcm.Interval(0, 5)}
    return [pbcm.Model(power, space), pbcm.Model(decay, space)]


def accumulators(edges):
    """The LCA, the exact diffusion model in the same bins, a design, and data from the first."""
    bins, design = pbcm.TimeBins(edges), {"n": 200}

    def diffusion(p, design):
        return pbcm.Multinomial(design["n"], bins.probabilities(pbcm.Wiener(**p)))

    ranges = {"drift": (-5, 5), "boundary": (0.5, 4), "non_decision": (0, 1)}
    rival = pbcm.Model(diffusion, {name: pbcm.Interval(*pair) for name, pair in ranges.items()})
    lca = pbcm.models.leaky_accumulator(bins)
    truth = {"inputs": [2, 3.5], "leak": 3, "inhibition": 4, "threshold": 1, "non_decision": 0.25}
    return [lca, rival], design, pbcm.simulate(0, lca, truth, design)


def agent(p, design):
    """Whichever of the five bandit models has these parameters."""
    start = {"values": jnp.zeros(2), "kernel": jnp.zeros(2), "plan": jnp.full(2, 0.5)}

    def recalled(state, x):
        return {name: jnp.where(x["first"], start[name], state[name]) for name in start}

    def respond(state, x):
        state = recalled(state, x)
        if "b" in p:
            return pbcm.Categorical(jnp.stack([p["b"], 1 - p["b"]]))
        if "epsilon" in p:
            return pbcm.Categorical((1 - p["epsilon"]) * state["plan"] + p["epsilon"] / 2)
        weights = {"beta": "values", "beta_c": "kernel"}
        return pbcm.Categorical(
            jax.nn.softmax(sum(p[k] * state[weights[k]] for k in weights if k in p))
        )

    def update(state, x, choice, reward):
        state, chosen = recalled(state, x), jax.nn.one_hot(choice, 2)
        return {
            "values": state["values"] + p.get("alpha", 0) * chosen * (reward - state["values"]),
            "kernel": state["kernel"] + p.get("alpha_c", 0) * (chosen - state["kernel"]),
            "plan": jnp.where(reward > 0, chosen, 1 - chosen),
        }

    def feedback(key, x, choice):
        return jnp.where(choice == 0, x["mu1"] + x["sd1"] * jax.random.normal(key), x["mu2"])

    return pbcm.Sequential(respond, update, start, design, feedback=feedback)


def bandits(bounds, ranges):
    """The arguments of `uninformed` for five models in Experiment 1 of Gershman (2018).

    There are 20 blocks of 10 choices, between an arm that pays nothing and one whose normal rewards
    have a new mean in each block.
    """
    risky = np.repeat(np.random.default_rng(0).normal(size=20), 10)
    design = pbcm.models.bandit_design(
        10, np.column_stack([risky, 0 * risky]), sd=[1, 0], blocks=20
    )
    models = [
        pbcm.Model(agent, {key: pbcm.Interval(*pair) for key, pair in space.items()}, name=name)
        for name, space in bounds.items()
    ]
    return {
        "models": models,
        "design": design | {"first": np.arange(200) % 10 == 0},
        "prior": [{key: pbcm.Interval(*ranges[key]) for key in model.params} for model in models],
        "progress": False,
    }


def whole_run(key, workload, m, **settings):
    """Prior, simulation, fits and the printed report, with the seconds they took."""

    def run():
        result = pbcm.uninformed(key, m=m, **workload, **settings)
        str(result)
        return result

    return timed(run)


def datasets_of(workload, result, rows):
    """(generating model, row, cell): the very data sets that a run fitted."""
    return np.array([pbcm.resimulate(result, model, rows) for model in workload["models"]], float)


def peak_gib():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30


def describe_machine(cores):
    device = jax.devices()[0].device_kind
    return f"Device: {device}. Host: {cores} {platform.machine()} cores. jax {jax.__version__}."
