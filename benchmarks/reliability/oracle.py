"""Data and best fits from NumPy and SciPy alone, in a model's first units."""

import numpy as np
from cases import NUMPY, Binomial, Density, Learner, Normal, Poisson, Rmsd
from scipy import special
from scipy.optimize import minimize

STARTS, CANDIDATES = 24, 600
WIDER = 100  # How far beyond the natural bounds the judge of generous ones looks.


def _replay(case, params, choose):
    """The log odds on each trial, with `choose(trial, odds)` as the learner's choice."""
    values, last, found = (0.0, 0.0), 0.0, []
    for trial, rewards in enumerate(case.x):
        odds, learn = case.formula(NUMPY, values, last, **params)
        choice = choose(trial, odds)
        values = [learn(values[arm], rewards[arm], float(arm == choice)) for arm in (0, 1)]
        last = 2.0 * choice - 1
        found.append((odds, choice))
    return zip(*found, strict=True)


def simulate(case, number):
    """Data set `number`, and the parameters behind it."""
    rng = np.random.default_rng([case.seed, number])
    params = {name: parameter.draw(rng) for name, parameter in case.parameters.items()}
    match case.data:
        case Density(sample):
            data = sample(rng, case.x, **params)
        case Learner():
            _, data = _replay(case, params, lambda _, odds: rng.random() < special.expit(odds))
        case Binomial(n):
            data = rng.binomial(n, case.formula(NUMPY, case.x, **params))
        case Poisson():
            data = rng.poisson(case.formula(NUMPY, case.x, **params))
        case Normal():
            data = rng.normal(*case.formula(NUMPY, case.x, **params))
        case Rmsd(sd):
            data = rng.normal(case.formula(NUMPY, case.x, **params), sd)
    return np.asarray(data, float), params


def gof(case, y, points):
    """The GOF at each row of `points`."""
    params = dict(zip(case.parameters, points.T[..., None], strict=True))
    match case.data:
        case Density():
            terms = case.formula(NUMPY, case.x, y, **params)
        case Learner():
            odds, _ = _replay(case, params, lambda trial, _: y[trial])
            terms = special.log_expit(np.hstack(odds) * (2 * y - 1))
        case Binomial(n):
            p = case.formula(NUMPY, case.x, **params)
            terms = special.xlogy(y, p) + special.xlog1py(n - y, -p) + np.log(special.binom(n, y))
        case Poisson():
            rate = case.formula(NUMPY, case.x, **params)
            terms = special.xlogy(y, rate) - rate - special.gammaln(y + 1)
        case Normal():
            mean, sd = case.formula(NUMPY, case.x, **params)
            terms = -(((y - mean) / sd) ** 2 + np.log(2 * np.pi * sd**2)) / 2
        case Rmsd():
            return np.sqrt(np.mean((case.formula(NUMPY, case.x, **params) - y) ** 2, axis=1))
    return -terms.sum(axis=1)


def _axis(parameter, wide):
    """Bounds, a centre and a scale for the search in `arcsinh((value - centre) / scale)`.

    That is logarithmic for a positive parameter, and linear where a real one is expected.
    """
    (lower, upper), (least, most) = parameter.natural, parameter.truth
    if wide and parameter.kind == "real":
        lower, upper = lower - WIDER * (upper - lower), upper + WIDER * (upper - lower)
    elif wide and parameter.kind != "share":
        lower, upper = lower / (WIDER if parameter.kind == "positive" else 1), upper * WIDER
    if parameter.kind in ("real", "share"):
        return lower, upper, (least + most) / 2, most - least
    return lower, upper, 0, least / 10


def best_fits(case, number):
    """The best GOF for one data set in the natural bounds, and in wider ones."""
    y, params = simulate(case, number)
    rng, found = np.random.default_rng(number), []
    best = np.array(list(params.values()))
    for wide in False, True:
        axes = [_axis(parameter, wide) for parameter in case.parameters.values()]
        with np.errstate(all="ignore"):
            value, best = _search(lambda points: gof(case, y, points), axes, best, rng)
        found.append(value)
    return found


def _search(loss, axes, known, rng):
    lower, upper, centre, scale = np.transpose(axes)
    bounds = np.arcsinh((np.array([lower, upper]) - centre) / scale)

    def values_at(z):
        return np.clip(centre + scale * np.sinh(z), lower, upper)

    def losses(z):
        return np.nan_to_num(loss(values_at(z)), nan=1e100, posinf=1e100, neginf=1e100)

    def with_slope(z):
        steps = 1e-6 * np.eye(len(z))
        up, down = np.clip(z + steps, *bounds), np.clip(z - steps, *bounds)
        here, above, below = np.split(losses(np.vstack([z, up, down])), [1, 1 + len(z)])
        return here[0], (above - below) / np.diag(up - down)

    # Half of the starts are the best of many candidates, and the rest are any feasible ones.
    candidates = rng.uniform(*bounds, (CANDIDATES, len(axes)))
    scores = losses(candidates)
    starts = [
        np.arcsinh((known - centre) / scale),
        *candidates[np.argsort(scores)[: STARTS // 2]],
        *candidates[scores < 1e100][: STARTS // 2 - 1],
    ]
    ends = [minimize(with_slope, z, jac=True, bounds=bounds.T) for z in starts]
    best = min(ends, key=lambda end: end.fun).x
    options = {"xatol": 1e-8, "fatol": 1e-10}
    best = minimize(
        lambda z: losses(z[None])[0], best, method="Nelder-Mead", bounds=bounds.T, options=options
    )
    return best.fun, values_at(best.x)
