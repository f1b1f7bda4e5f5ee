"""Ten more that the search was not tuned on: with a 0/0, a matrix, a hinge or a quadrature."""

import itertools

import numpy as np
from cases import Binomial, Density, Normal, Poisson, collector, positive, real, share
from scipy import special, stats

CASES = {}
case = collector(CASES)


def _transformed(rng, x, level, trend, sd, power):
    return special.inv_boxcox(rng.normal(level + trend * x, sd), power)


@case(
    "economics", Density(_transformed), np.linspace(0, 10, 25), (1e4, 1),
    level=real((-10, 10), (0.3, 0.8)),
    trend=real((-3, 3), (0.02, 0.1), x=-1),
    sd=positive((0.01, 10), (0.2, 0.4)),
    power=share((-2, 2), (-0.15, 0.3)),
)  # fmt: skip
def box_cox_trend(xp, x, y, level, trend, sd, power):
    z = ((y**power - 1) / power - level - trend * x) / sd
    return (power - 1) * xp.log(y) - z**2 / 2 - xp.log(sd)


def _exceedances(rng, x, scale, growth, shape):
    return stats.genpareto(shape, 0, scale * np.exp(growth * x)).rvs(random_state=rng)


@case(
    "hydrology", Density(_exceedances), np.linspace(0, 50, 40), (365.25, 1e3),
    scale=positive((0.1, 300), (8, 30), y=1),
    growth=real((-0.2, 0.2), (0, 0.02), x=-1),
    shape=share((-0.5, 1), (0.01, 0.25)),
)  # fmt: skip
def floods(xp, x, y, scale, growth, shape):
    spread = scale * xp.exp(growth * x)
    t = 1 + shape * y / spread
    return xp.where(t > 0, -xp.log(spread) - (1 + 1 / shape) * xp.log(t), -np.inf)


@case(
    "economics", Binomial(40), [1, 3, 7, 14, 30, 60, 120, 365], (86400, 1),
    now=share((0.01, 1), (0.8, 0.97)),
    impatience=positive((0, 5), (0.01, 0.05), x=-1),
    decline=positive((0, 10), (0.005, 0.1), x=-1),
)  # fmt: skip
def generalised_discounting(xp, x, now, impatience, decline):
    return now * (1 + decline * x) ** (-impatience / decline)


def _covariance(xp, x, size, memory, sd):
    size, memory, sd = (xp.asarray(value)[..., None] for value in (size, memory, sd))
    return size**2 * xp.exp(-abs(x[:, None] - x) / memory) + sd**2 * np.eye(len(x))


def _drifting(rng, x, size, memory, sd):
    return rng.multivariate_normal(0 * x, _covariance(np, x, size, memory, sd))


@case(
    "chronobiology", Density(_drifting), np.arange(16) ** 1.2, (60, 1e-4),
    size=positive((0.01, 10), (0.7, 1.5), y=1),
    memory=positive((0.1, 100), (4, 12), x=1),
    sd=positive((0.01, 5), (0.2, 0.5), y=1),
)  # fmt: skip
def gaussian_process(xp, x, y, size, memory, sd):
    root = xp.cholesky(_covariance(xp, x, size, memory, sd))
    return -(xp.whiten(root, y) ** 2) / 2 - xp.log(xp.diagonal(root, axis1=-2, axis2=-1))


_LINKS = np.array([[[1, -1, 0], [-1, 1, 0], [0, 0, 0]], [[0, 0, 0], [0, 1, -1], [0, -1, 1]]])


@case(
    "dose-response", Poisson(), np.geomspace(0.1, 40, 14), (3600, 1),
    dose=positive((1, 5000), (200, 600)),
    inner=positive((0.001, 20), (0.5, 2), x=-1),
    outer=positive((0.001, 5), (0.03, 0.15), x=-1),
)  # fmt: skip
def tracer_in_three_pools(xp, x, dose, inner, outer):
    inner, outer = (xp.asarray(rate)[..., None] for rate in (inner, outer))
    speeds, modes = xp.eigh(inner * _LINKS[0] + outer * _LINKS[1])
    decays = xp.exp(-speeds[..., None] * x)
    return dose * (modes[..., 0, :, None] ** 2 * decays).sum(axis=-2)


def _scores(rng, x, **values):
    loadings, sds = np.reshape(list(values.values()), (2, -1))
    return rng.normal(size=(len(x), 1)) * loadings + rng.normal(size=x.shape) * sds


@case(
    "psychometrics", Density(_scores), np.ones((50, 5)), (1, 15),
    **{f"loading_{i}": real((-5, 5), (0.6, 1.2), y=1) for i in range(5)},
    **{f"sd_{i}": positive((0.05, 5), (0.5, 1), y=1) for i in range(5)},
)  # fmt: skip
def one_factor(xp, x, y, **values):
    both = xp.stack(list(values.values()), -1).reshape(*np.shape(values["sd_0"])[:1], 2, 5, 1)
    loadings, sds = both[..., 0, :, :], both[..., 1, :, :]
    root = xp.cholesky(loadings * loadings.swapaxes(-1, -2) + sds**2 * np.eye(5))
    squares = (xp.whiten(root, y.T) ** 2).sum(axis=-1)
    return -squares / 2 - len(y) * xp.log(xp.diagonal(root, axis1=-2, axis2=-1))


@case(
    "physiology", Normal(), np.linspace(50, 350, 21), (1e-3, 1e3),
    rest=real((-10, 20), (0.8, 1.5), y=1),
    rise=positive((0, 1), (0.02, 0.05), x=-1, y=1),
    threshold=positive((0, 400), (150, 260), x=1),
    sd=positive((0.01, 5), (0.15, 0.4), y=1),
)  # fmt: skip
def lactate_threshold(xp, x, rest, rise, threshold, sd):
    return xp.where(x > threshold, rest + rise * (x - threshold), rest), sd


@case(
    "dose-response", Binomial(50), [0, 1, 2, 4, 8, 12, 16, 24, 32], (1e-6, 1),
    natural=share((0, 1), (0.03, 0.12)),
    tolerated=positive((0, 32), (3, 10), x=1),
    potency=positive((0, 5), (0.05, 0.15), x=-1),
)  # fmt: skip
def no_effect_level(xp, x, natural, tolerated, potency):
    return 1 - (1 - natural) * xp.exp(-potency * xp.maximum(x - tolerated, 0))


_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(15)


def _litters(rng, x, level, effect, spread):
    return rng.binomial(12, special.expit(rng.normal(level + effect * x, spread)))


@case(
    "dose-response", Density(_litters), np.repeat([0, 1, 2, 4], 10), (1e5, 1),
    level=real((-10, 10), (-2, -0.5)),
    effect=real((-5, 5), (0.2, 0.6), x=-1),
    spread=positive((0, 5), (0.3, 1.2)),
)  # fmt: skip
def litter_effects(xp, x, y, level, effect, spread):
    p = xp.expit((level + effect * x)[..., None] + xp.asarray(spread)[..., None] * _NODES)
    return xp.log((p ** y[:, None] * (1 - p) ** (12 - y[:, None])) @ _WEIGHTS)


_PAIRS = np.transpose([*itertools.permutations(range(10), 2)])


@case(
    "psychometrics", Binomial(6), np.ones(90), (1e3, 1),
    first=real((-5, 5), (0, 0.5), x=-1),
    **{f"worth_{i}": positive((0.001, 1000), (0.3, 3)) for i in range(1, 10)},
)  # fmt: skip
def paired_comparisons(xp, x, first, **worths):
    left, right = (
        (side == 0) + sum(worth * (side == i) for i, worth in enumerate(worths.values(), 1))
        for side in _PAIRS
    )
    return left / (left + right * xp.exp(-first * x))
