"""Ten models that were written after the search, and that it was never tuned on."""

import numpy as np
from cases import (
    Binomial,
    Density,
    Learner,
    Normal,
    Rmsd,
    collector,
    floored,
    positive,
    real,
    share,
)

CASES = {}
case = collector(CASES)


@case(
    "psychophysics", Binomial(20), np.linspace(-400, 400, 13), (1e-3, 1),
    early=real((-600, 200), (-220, -80), x=1),
    late=real((-200, 600), (100, 280), x=1),
    noise=positive((5, 500), (40, 110), x=1),
    lapse=share((0.001, 0.2), (0.01, 0.06)),
)  # fmt: skip
def simultaneity_window(xp, x, early, late, noise, lapse):
    inside = xp.ndtr((x - early) / noise) * xp.ndtr((late - x) / noise)
    return lapse / 2 + (1 - lapse) * inside


@case(
    "psychophysics", Rmsd(6), np.geomspace(0.5, 32, 9), (57.3, 1e-2),
    peak=positive((1, 1000), (80, 250), y=1),
    best=positive((0.1, 40), (2, 6), x=1),
    bandwidth=positive((0.1, 10), (0.6, 1.2)),
)  # fmt: skip
def contrast_sensitivity(xp, x, peak, best, bandwidth):
    return peak * xp.exp(-((xp.log(x / best) / bandwidth) ** 2) / 2)


@case(
    "dose-response", Normal(), np.repeat(np.geomspace(0.01, 100, 9), 3), (1e-7, 1e5),
    control=positive((0, 10), (0.8, 1.3), y=1),
    boost=real((-5, 20), (0.1, 0.8), x=-1, y=1),
    ec=positive((0.001, 300), (1, 6), x=1),
    slope=share((1, 8), (1.6, 3)),
    sd=positive((0.005, 2), (0.05, 0.15), y=1),
)  # fmt: skip
def hormesis(xp, x, control, boost, ec, slope, sd):
    return (control + boost * x) / (1 + (x / ec) ** slope), sd


def _wald_times(rng, x, drift, boundary, delay):
    return delay + rng.wald(boundary / drift, boundary**2, len(x))


@case(
    "survival", Density(_wald_times), np.ones(120), (1, 1e3),
    drift=positive((0.05, 30), (2, 5), y=-0.5),
    boundary=positive((0.05, 10), (0.7, 1.5), y=0.5),
    delay=positive((0, 1), (0.15, 0.35), y=1),
)  # fmt: skip
def shifted_wald(xp, x, y, drift, boundary, delay):
    t = xp.where(y > delay, y - delay, 1)
    value = xp.log(boundary / xp.sqrt(2 * np.pi * t**3)) - (boundary - drift * t) ** 2 / (2 * t)
    return xp.where(y > delay, value, -np.inf)


def _first_failure(rng, x, shocks, life, wear):
    return np.minimum(rng.exponential(1 / shocks, len(x)), life * rng.weibull(wear, len(x)))


@case(
    "survival", Density(_first_failure), np.ones(100), (1, 8760),
    shocks=positive((0, 5), (0.03, 0.12), y=-1),
    life=positive((0.5, 200), (6, 14), y=1),
    wear=share((1, 12), (3, 6)),
)  # fmt: skip
def competing_risks(xp, x, y, shocks, life, wear):
    worn = (y / life) ** wear
    return xp.log(shocks + wear * worn / y) - shocks * y - worn


def _two_rates(rng, x, weight, quiet, busy):
    return rng.poisson(x * np.where(rng.random(len(x)) < weight, quiet, busy))


@case(
    "mixtures", Density(_two_rates), np.linspace(0.5, 3, 90), (86400, 1),
    weight=share((0, 1), (0.3, 0.8)),
    quiet=positive((0, 60), (0.5, 2), x=-1),
    busy=positive((0, 60), (3, 9), x=-1),
)  # fmt: skip
def two_poisson_rates(xp, x, y, weight, quiet, busy):
    first, second = (xp.exp(y * xp.log(r * x) - r * x - xp.gammaln(y + 1)) for r in (quiet, busy))
    return xp.log(weight * first + (1 - weight) * second)


@case(
    "economics", Normal(), np.geomspace(0.2, 12, 30), (1, 1e9),
    level=positive((0.01, 100), (1, 4), y=1),
    capital=share((0.01, 0.99), (0.25, 0.6)),
    curvature=positive((0.01, 10), (0.3, 1.5)),
    spread=positive((0.001, 1), (0.03, 0.1)),
)  # fmt: skip
def ces_production(xp, x, level, capital, curvature, spread):
    mean = level * (capital * x**-curvature + 1 - capital) ** (-1 / curvature)
    return mean, spread * mean


@case(
    "economics", Density(lambda rng, x, least, tail: least * (1 + rng.pareto(tail, len(x)))),
    np.ones(70), (1, 1e6),
    least=positive((0.001, 5), (0.02, 0.2), y=1),
    tail=positive((0.1, 20), (1.1, 3)),
)  # fmt: skip
def pareto_incomes(xp, x, y, least, tail):
    return xp.where(y >= least, xp.log(tail / y) + tail * xp.log(least / y), -np.inf)


@case(
    "chronobiology", Normal(), np.arange(0, 72, 2.0), (3600, 1e-3),
    mesor=real((30, 45), (36.5, 37.2), y=1),
    cosine=real((-3, 3), (-0.6, 0.6), y=1),
    sine=real((-3, 3), (0.2, 0.6), y=1),
    period=floored((12, 60), (22, 27), x=1),
    sd=positive((0.01, 3), (0.1, 0.25), y=1),
)  # fmt: skip
def cosinor(xp, x, mesor, cosine, sine, period, sd):
    angle = 2 * np.pi * x / period
    return mesor + cosine * xp.cos(angle) + sine * xp.sin(angle), sd


_POINTS = np.random.default_rng(1).normal(np.repeat([[1, -1], [-1, 1], [1, -1]], 30, 0), 2)


@case(
    "learning", Learner(), _POINTS, (1e-2, 1),
    gains=share((0, 1), (0.2, 0.7)),
    losses=share((0, 1), (0.1, 0.5)),
    sharpness=positive((0, 20), (0.6, 2), x=-1),
)  # fmt: skip
def optimistic_learner(xp, values, last, gains, losses, sharpness):
    def learn(value, reward, chosen):
        return value + chosen * xp.where(reward > value, gains, losses) * (reward - value)

    return sharpness * (values[1] - values[0]), learn
