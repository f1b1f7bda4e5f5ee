"""The same jobs in NumPy and SciPy, as a careful modeller would write them. No JAX here."""

import multiprocessing
import os
import time

import numpy as np
import psutil
from scipy.optimize import least_squares, minimize
from scipy.special import gammaln, xlogy

LEVELS, TRIALS = 5, 24
EDGE = 1e-10
TIMES = np.array([350, 400, 500, 600, 800, 1000, 1500, 2000.0])
LAGS = {"t": np.array([1, 3, 6, 9, 12, 18]), "n": 100}
SAT_BOUNDS = np.array([[0, 1, 0], [10, 5000, 1000.0]])


def core_count():
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()


def timed(fn, *args, **options):
    began = time.perf_counter()
    return fn(*args, **options), time.perf_counter() - began


def on_all_cores(fn, jobs, warm_up=True):
    """The answers and the seconds they took, once every worker has started and warmed up."""
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    cores = core_count()
    with multiprocessing.get_context("spawn").Pool(cores) as pool:
        pool.starmap(fn, jobs[: 4 * cores * warm_up], chunksize=1)
        pool.map(time.sleep, [1] * cores, chunksize=1)
        began = time.perf_counter()
        answers = pool.starmap(fn, jobs, chunksize=max(1, len(jobs) // (16 * cores)))
        return answers, time.perf_counter() - began


def predict(name, x):
    """The probabilities, and the slopes of the bimodal ones in a and in b."""
    a, b = x[:LEVELS, None], x[None, LEVELS:]
    if name == "lim":
        return np.concatenate([((a + b) / 2).ravel(), x]), 0.5, 0.5
    total = a * b + (1 - a) * (1 - b)
    slopes = b * (1 - b) / total**2, a * (1 - a) / total**2
    return np.concatenate([(a * b / total).ravel(), x]), *slopes


def _loss(x, name, counts):
    p, by_a, by_b = predict(name, x)
    p = np.clip(p, 1e-300, 1 - 1e-16)
    slope = (TRIALS - counts) / (1 - p) - counts / p
    pairs = slope[: LEVELS**2].reshape(LEVELS, LEVELS)
    gradient = slope[LEVELS**2 :] + np.concatenate([(pairs * by_a).sum(1), (pairs * by_b).sum(0)])
    return -counts @ np.log(p) - (TRIALS - counts) @ np.log1p(-p), gradient


def fit_integration(name, counts, strict=False):
    """The NLL that L-BFGS-B reaches from the unimodal proportions."""
    start = (counts[LEVELS**2 :] + 0.5) / (TRIALS + 1)
    found = minimize(
        _loss,
        start,
        (name, counts),
        "L-BFGS-B",
        jac=True,
        bounds=[(EDGE, 1 - EDGE)] * len(start),
        options={"ftol": 0, "gtol": 1e-9} if strict else {},
    )
    ways = gammaln(TRIALS + 1) - gammaln(counts + 1) - gammaln(TRIALS - counts + 1)
    return found.fun - ways.sum()


def integration_replicate(seed):
    """Prior, simulation and the four fits."""
    rng, fits = np.random.default_rng(seed), []
    for source in "flmp", "lim":
        x = np.sort(rng.random((2, LEVELS))).ravel()
        counts = rng.binomial(TRIALS, predict(source, x)[0])
        fits.append([fit_integration(name, counts) for name in ("flmp", "lim")])
    return fits


def forget(rng, p, design):
    return rng.binomial(design["n"], p["a"] * design["t"] ** -p["b"])


def recall(p, design, y):
    n, chance = design["n"], p["a"] * design["t"] ** -p["b"]
    ways = gammaln(n + 1) - gammaln(y + 1) - gammaln(n - y + 1)
    return np.sum(ways + xlogy(y, chance) + xlogy(n - y, 1 - chance))


def fit_recall(y):
    def loss(x):
        return -recall({"a": x[0], "b": x[1]}, LAGS, y)

    return minimize(loss, [0.75, 0.5], method="L-BFGS-B", bounds=[(EDGE, 1 - EDGE), (0, 5)]).fun


def _curve(name, x):
    """A speed-accuracy curve and its Jacobian."""
    height, rate, onset = x
    u = np.maximum(TIMES - onset, 0)
    if name == "exponential":
        rest = np.exp(-u / rate)
        shape, by_u, by_rate = 1 - rest, rest / rate, -rest * u / rate**2
    else:
        shape = np.sqrt(u / (u + rate))
        by_rate = -shape / (2 * (u + rate))
        by_u = -by_rate * rate / np.where(u > 0, u, 1)
    return height * shape, np.column_stack([shape, height * by_rate, -height * by_u * (u > 0)])


def fit_curve(name, data, starts, seed, method):
    """The RMSD from each start. Rates start on a log scale."""
    shares = np.random.default_rng(seed).random((starts, 3))
    points = np.column_stack([10 * shares[:, 0], 5000 ** shares[:, 1], 1000 * shares[:, 2]])
    scale = np.array([1, 200, 200])

    def squares(z):
        curve, slopes = _curve(name, z * scale)
        return (curve - data) @ (curve - data) / 2, (curve - data) @ slopes * scale

    def descend(point):
        if method == "L-BFGS-B":
            bounds = (SAT_BOUNDS / scale).T
            return minimize(squares, point / scale, method=method, jac=True, bounds=bounds).fun
        residuals, jacobian = lambda x: _curve(name, x)[0] - data, lambda x: _curve(name, x)[1]
        return least_squares(residuals, point, jacobian, SAT_BOUNDS, x_scale=scale).cost

    return np.sqrt(2 * np.array([descend(point) for point in points]) / len(data))
