"""The five bandit models as plain loops for SciPy, sharing no code with the package.

They are for two arms with normal rewards. Python floats and `math` make such a loop several times
as fast as NumPy arrays of length two would.
"""

import math

import numpy as np
from scipy.optimize import minimize

RATE, WEIGHT = (0.0, 1.0), (0.0, 20.0)
BOUNDS = {
    "random": {"b": RATE},
    "WSLS": {"epsilon": RATE},
    "RW": {"alpha": RATE, "beta": WEIGHT},
    "CK": {"alpha_c": RATE, "beta_c": WEIGHT},
    "RW+CK": {"alpha": RATE, "beta": WEIGHT, "alpha_c": RATE, "beta_c": WEIGHT},
}
PRIOR = {
    "b": (0, 1),
    "epsilon": (0, 1),
    "alpha": (0.1, 0.9),
    "beta": (1, 5),
    "alpha_c": (0.1, 0.9),
    "beta_c": (1, 3),
}


def play(params, blocks, outcome):
    """The NLL of a session, in which `outcome(trial, p_first)` gives each choice and reward."""
    b, epsilon = params.get("b"), params.get("epsilon")
    alpha, beta = params.get("alpha", 0.0), params.get("beta", 0.0)
    alpha_c, beta_c = params.get("alpha_c", 0.0), params.get("beta_c", 0.0)
    nll, block = 0.0, None
    for trial, label in enumerate(blocks):
        if label != block:
            block, values, kernel, plan = label, [0.0, 0.0], 0.0, 0.5
        if b is not None:
            first, second = b, 1 - b
        elif epsilon is not None:
            first = (1 - epsilon) * plan + epsilon / 2
            second = 1 - first
        else:
            odds = math.exp(beta * (values[1] - values[0]) + beta_c * kernel)
            first = 1 / (1 + odds)
            second = odds * first
        choice, reward = outcome(trial, first)
        nll -= math.log((second if choice else first) + 1e-300)
        values[choice] += alpha * (reward - values[choice])
        kernel += alpha_c * (2 * choice - 1 - kernel)  # The second arm's less the first's.
        plan = 1 - choice if reward > 0 else choice
    return nll


def simulate(rng, params, design):
    """A list of (choice, reward)."""
    trials = []

    def outcome(trial, first):
        choice = int(rng.random() >= first)
        mean, sd = (design[f"{key}{choice + 1}"][trial] for key in ("mu", "sd"))
        trials.append((choice, rng.normal(mean, sd)))
        return trials[-1]

    play(params, design["block"].tolist(), outcome)
    return trials


def fit(rng, name, blocks, trials, starts):
    """The lowest NLL from L-BFGS-B. The two convex models need only one start."""
    bounds = BOUNDS[name]

    def nll(x):
        return play(dict(zip(bounds, x.tolist(), strict=True)), blocks, lambda t, _: trials[t])

    # Large weights are rare and lie on plateaus, so their starts lean towards 0.
    upper = np.array([top for _, top in bounds.values()])
    points = upper * rng.random((1 if len(upper) == 1 else starts, len(upper))) ** (1 + (upper > 1))
    return min(minimize(nll, x, method="L-BFGS-B", bounds=bounds.values()).fun for x in points)


def fit_all(seed, trials, design, starts):
    rng, blocks = np.random.default_rng(seed), design["block"].tolist()
    return [fit(rng, fitted, blocks, trials, starts) for fitted in BOUNDS]


def replicate(seed, name, design, starts):
    """Every model's NLL for one data set from the named model."""
    rng = np.random.default_rng(seed)
    trials = simulate(rng, {key: rng.uniform(*PRIOR[key]) for key in BOUNDS[name]}, design)
    return fit_all(rng, trials, design, starts)
