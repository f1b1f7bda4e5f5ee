"""The leaky competing accumulator by Nelder-Mead on a vectorised simulator. No JAX here."""

import numpy as np
from scipy.optimize import minimize

EDGES, STEP = np.array([0.4, 0.5, 0.6, 0.7, 0.9, 1.2, 1.6]), 0.01
# Two inputs, the leak, the inhibition, the threshold and the non-decision time.
BOUNDS = np.array([[0, 0, 0, 0, 0.2, 0], [10, 10, 10, 10, 4, 1]]).T
START = np.array([3, 3, 3, 3, 1, 0.2])


def counts_at(x, trials, seed):
    """Finished trials are dropped at each step, and every call has the same seed."""
    rng, (*inputs, leak, inhibition, threshold, delay) = np.random.default_rng(seed), np.float32(x)
    state, gain = np.zeros((2, trials), "float32"), np.float32(inputs)[:, None] * STEP
    shares = np.zeros((2, len(EDGES)))
    for waited in np.arange(delay, EDGES[-1], STEP):
        noise = rng.standard_normal(state.shape, "float32") * np.float32(STEP**0.5)
        state += gain - (leak * STEP) * state - (inhibition * STEP) * state[::-1] + noise
        np.maximum(state, 0, out=state)
        done = np.maximum(*state) >= threshold
        second = np.count_nonzero(done & (state[1] > state[0]))
        within = np.diff(np.clip((EDGES - waited) / STEP, 0, 1), prepend=0)
        shares += np.outer([np.count_nonzero(done) - second, second], within)
        if not (state := state.compress(~done, axis=1)).size:
            break
    return np.append(shares, trials - shares.sum())


def nll(x, counts, trials, seed=0):
    return -counts @ np.log((counts_at(x, trials, seed) + 0.5) / trials)


def fit(counts, trials):
    """From one good start, to tolerances that are no finer than the simulator's noise."""
    simplex = START * (1 + 0.3 * np.eye(len(START) + 1, len(START), -1))
    options = {"initial_simplex": simplex, "xatol": 0.05, "fatol": 0.25, "maxfev": 600}
    return minimize(nll, START, (counts, trials), "Nelder-Mead", bounds=BOUNDS, options=options).x
