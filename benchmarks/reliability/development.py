"""The thirty models that the search was developed on."""

import numpy as np
from cases import (
    Binomial,
    Density,
    Learner,
    Normal,
    Poisson,
    Rmsd,
    collector,
    floored,
    positive,
    real,
    share,
)

CASES = {}
case = collector(CASES)
HALF_LOG_2PI = np.log(2 * np.pi) / 2


@case(
    "psychophysics", Binomial(30), np.linspace(-3, 3, 9), (1e-6, 1),
    threshold=real((-5, 5), (-1.5, 1.5), x=1),
    slope=positive((0, 30), (0.7, 4), x=-1),
    lapse=share((0, 0.1), (0, 0.05)),
)  # fmt: skip
def logistic(xp, x, threshold, slope, lapse):
    return 0.5 + (0.5 - lapse) * xp.expit(slope * (x - threshold))


@case(
    "psychophysics", Binomial(25), np.geomspace(0.005, 0.32, 7), (1e4, 1),
    threshold=positive((0.001, 1), (0.02, 0.1), x=1),
    shape=positive((0.2, 15), (1, 4)),
    lapse=share((0, 0.1), (0, 0.04)),
)  # fmt: skip
def weibull_detection(xp, x, threshold, shape, lapse):
    return 0.25 + (0.75 - lapse) * (1 - xp.exp(-((x / threshold) ** shape)))


@case(
    "psychophysics", Binomial(40), np.linspace(540, 560, 11), (1e-9, 1),
    centre=real((500, 600), (546, 554), x=1),
    width=positive((0.1, 50), (1.5, 5), x=1),
    guess=share((0, 0.2), (0, 0.08)),
    lapse=share((0, 0.2), (0, 0.08)),
)  # fmt: skip
def hue_boundary(xp, x, centre, width, guess, lapse):
    return guess + (1 - guess - lapse) * xp.ndtr((x - centre) / width)


@case(
    "psychophysics", Poisson(), np.repeat(np.geomspace(1, 100, 8), 2), (1e-2, 1),
    peak=positive((0, 300), (20, 80)),
    half=positive((0.5, 300), (8, 40), x=1),
    power=positive((0.3, 10), (1.2, 3)),
    base=positive((0, 50), (1, 8)),
)  # fmt: skip
def naka_rushton(xp, x, peak, half, power, base):
    return base + peak * x**power / (x**power + half**power)


@case(
    "psychophysics", Poisson(), np.linspace(2000, 4000, 21), (1e3, 1),
    height=positive((0, 200), (10, 40)),
    best=real((1500, 4500), (2300, 3700), x=1),
    width=floored((40, 3000), (100, 400), x=1),
    base=positive((0, 50), (1, 6)),
)  # fmt: skip
def tuning_curve(xp, x, height, best, width, base):
    return base + height * xp.exp(-(((x - best) / width) ** 2) / 2)


@case(
    "dose-response", Rmsd(4), 0.001 * 3.0 ** np.arange(10), (1e-6, 1e4),
    low=real((-50, 150), (0, 70), y=1),
    top=real((0, 200), (80, 100), y=1),
    ec50=positive((1e-4, 100), (0.01, 3), x=1),
    hill=share((0.1, 10), (0.6, 2.5)),
)  # fmt: skip
def four_parameter_logistic(xp, x, low, top, ec50, hill):
    return low + (top - low) / (1 + (x / ec50) ** hill)


@case(
    "dose-response", Normal(), np.repeat([0, 5, 10, 25, 50, 100], 4), (1e3, 1e-6),
    placebo=real((-20, 20), (-2, 2), y=1),
    most=real((-100, 100), (4, 12), y=1),
    ed50=positive((0.1, 500), (5, 60), x=1),
    sd=positive((0.05, 20), (0.8, 2), y=1),
)  # fmt: skip
def emax(xp, x, placebo, most, ed50, sd):
    return placebo + most * x / (ed50 + x), sd


@case(
    "dose-response", Rmsd(0.03), np.geomspace(0.05, 100, 12), (1e-6, 1e-9),
    speed=positive((0, 20), (0.8, 2), y=1),
    km=positive((0.01, 100), (0.3, 3), x=1),
    ki=positive((0.1, 1e4), (10, 300), x=1),
)  # fmt: skip
def substrate_inhibition(xp, x, speed, km, ki):
    return speed * x / (km + x * (1 + x / ki))


@case(
    "dose-response", Normal(), [0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24], (3600, 1e-6),
    level=positive((0.1, 200), (8, 20), y=1),
    absorption=positive((0.01, 20), (0.6, 3), x=-1),
    elimination=positive((0.001, 5), (0.05, 0.3), x=-1),
    sd=positive((0.01, 10), (0.2, 0.7), y=1),
)  # fmt: skip
def oral_dose(xp, x, level, absorption, elimination, sd):
    rise = xp.exp(-elimination * x) - xp.exp(-absorption * x)
    return level * absorption / (absorption - elimination) * rise, sd


@case(
    "dose-response", Rmsd(0.4), np.geomspace(0.1, 48, 14), (60, 1e3),
    fast=positive((0, 200), (15, 40), y=1),
    slow=positive((0, 200), (5, 15), y=1),
    alpha=positive((0, 30), (0.8, 3), x=-1),
    beta=positive((0, 30), (0.03, 0.15), x=-1),
)  # fmt: skip
def two_compartments(xp, x, fast, slow, alpha, beta):
    return fast * xp.exp(-alpha * x) + slow * xp.exp(-beta * x)


@case(
    "dose-response", Binomial(20), np.geomspace(1, 256, 9), (1e-9, 1),
    ld50=positive((0.1, 3000), (8, 60), x=1),
    slope=positive((0, 20), (0.7, 2.5)),
    natural=share((0, 0.5), (0, 0.15)),
)  # fmt: skip
def probit_mortality(xp, x, ld50, slope, natural):
    return natural + (1 - natural) * xp.ndtr(slope * xp.log(x / ld50))


@case(
    "survival", Density(lambda rng, x, scale, shape: np.minimum(scale * rng.weibull(shape, 60), x)),
    np.linspace(2, 8, 60), (3.15e7, 3.15e7),
    scale=positive((0.1, 100), (2, 8), y=1),
    shape=positive((0.1, 20), (0.7, 3)),
)  # fmt: skip
def censored_weibull(xp, x, y, scale, shape):
    hazard = xp.log(shape / scale) + (shape - 1) * xp.log(y / scale)
    return xp.where(y < x, hazard, 0) - (y / scale) ** shape


@case(
    "survival", Poisson(), np.arange(30, 95, 5), (365.25, 1),
    accident=positive((0, 0.1), (3e-4, 2e-3)),
    frailty=positive((0, 0.01), (1e-5, 1e-4)),
    ageing=positive((0, 0.5), (0.07, 0.11), x=-1),
)  # fmt: skip
def gompertz_makeham(xp, x, accident, frailty, ageing):
    return 5000 * (accident + frailty * xp.exp(ageing * x))


def _cured_or_not(rng, x, cured, median, shape):
    times = median * np.exp(rng.logistic(size=len(x)) / shape)
    return np.minimum(np.where(rng.random(len(x)) < cured, np.inf, times), x)


@case(
    "survival", Density(_cured_or_not), np.linspace(20, 60, 80), (30, 30),
    cured=share((0, 1), (0.1, 0.5)),
    median=positive((0.5, 300), (6, 18), y=1),
    shape=positive((0.2, 20), (1.5, 4)),
)  # fmt: skip
def cure_fraction(xp, x, y, cured, median, shape):
    alive = 1 / (1 + (y / median) ** shape)
    dying = (1 - cured) * shape / y * alive * (1 - alive)
    return xp.log(xp.where(y < x, dying, cured + (1 - cured) * alive))


@case(
    "survival", Density(lambda rng, x, shape, rate: rng.gamma(shape, 1 / rate, 40)),
    np.zeros(40), (1, 1e6),
    shape=positive((0.05, 200), (0.6, 20)),
    rate=positive((0.01, 200), (0.5, 5), y=-1),
)  # fmt: skip
def gamma_waits(xp, x, y, shape, rate):
    return shape * xp.log(rate) + (shape - 1) * xp.log(y) - rate * y - xp.gammaln(shape)


@case(
    "survival", Poisson(), np.arange(30), (1e-9, 1),
    count=positive((0, 300), (8, 60)),
    life=positive((0.1, 200), (2, 15), x=1),
    background=positive((0, 50), (0.3, 4)),
)  # fmt: skip
def decay_with_background(xp, x, count, life, background):
    return count * xp.exp(-x / life) + background


def _ex_gaussian(rng, x, mu, sigma, tau):
    return rng.normal(mu, sigma, len(x)) + rng.exponential(tau, len(x))


@case(
    "mixtures", Density(_ex_gaussian), np.zeros(100), (1, 1000),
    mu=real((0, 2), (0.35, 0.55), y=1),
    sigma=floored((0.005, 1), (0.04, 0.08), y=1),
    tau=positive((0.005, 2), (0.08, 0.25), y=1),
)  # fmt: skip
def ex_gaussian(xp, x, y, mu, sigma, tau):
    tail = xp.log_ndtr((y - mu) / sigma - sigma / tau)
    return (mu - y) / tau + (sigma / tau) ** 2 / 2 + tail - xp.log(tau)


def _two_normals(rng, x, weight, first, second, sd):
    return rng.normal(np.where(rng.random(len(x)) < weight, first, second), sd)


@case(
    "mixtures", Density(_two_normals), np.zeros(80), (1, 1e-5),
    weight=share((0, 1), (0.2, 0.8)),
    first=real((100, 250), (160, 168), y=1),
    second=real((100, 250), (175, 190), y=1),
    sd=positive((0.5, 50), (4, 7), y=1),
)  # fmt: skip
def two_normals(xp, x, y, weight, first, second, sd):
    one, other = (xp.exp(-(((y - mean) / sd) ** 2) / 2) for mean in (first, second))
    return xp.log((weight * one + (1 - weight) * other) / sd) - HALF_LOG_2PI


def _two_exponentials(rng, x, weight, short, long):
    return rng.exponential(np.where(rng.random(len(x)) < weight, short, long))


@case(
    "mixtures", Density(_two_exponentials), np.zeros(120), (1, 1e-6),
    weight=share((0, 1), (0.3, 0.7)),
    short=floored((0.05, 200), (0.5, 2), y=1),
    long=floored((0.05, 200), (6, 25), y=1),
)  # fmt: skip
def two_dwell_times(xp, x, y, weight, short, long):
    return xp.log(weight * xp.exp(-y / short) / short + (1 - weight) * xp.exp(-y / long) / long)


def _zero_inflated(rng, x, zeros, level, growth):
    return rng.poisson(level * np.exp(growth * x)) * (rng.random(len(x)) > zeros)


@case(
    "mixtures", Density(_zero_inflated), np.linspace(0, 10, 60), (1e5, 1),
    zeros=share((0, 1), (0, 0.4)),
    level=positive((0, 50), (1, 5)),
    growth=real((-1, 1), (-0.15, 0.15), x=-1),
)  # fmt: skip
def zero_inflated_poisson(xp, x, y, zeros, level, growth):
    rate = level * xp.exp(growth * x)
    counted = xp.log1p(-zeros) + y * xp.log(rate) - rate - xp.gammaln(y + 1)
    return xp.where(y == 0, xp.log(zeros + (1 - zeros) * xp.exp(-rate)), counted)


def _overdispersed(rng, x, mean, size):
    return rng.negative_binomial(size, size / (size + mean), len(x))


@case(
    "mixtures", Density(_overdispersed), np.linspace(1, 2, 60), (1, 1),
    mean=positive((0.01, 100), (2, 10)),
    size=positive((0.05, 1000), (2, 200)),
)  # fmt: skip
def negative_binomial(xp, x, y, mean, size):
    ways = xp.gammaln(y + size) - xp.gammaln(size) - xp.gammaln(y + 1)
    return ways + size * xp.log(size / (size + mean)) + y * xp.log(mean / (size + mean))


def _recalled_colours(rng, x, guess, precision):
    errors = rng.vonmises(0, precision, len(x))
    return np.where(rng.random(len(x)) < guess, rng.uniform(-np.pi, np.pi, len(x)), errors)


@case(
    "mixtures", Density(_recalled_colours), np.zeros(100), (1, 1),
    guess=share((0, 1), (0, 0.5)),
    precision=positive((0, 200), (3, 30)),
)  # fmt: skip
def colour_memory(xp, x, y, guess, precision):
    remembered = xp.exp(precision * (xp.cos(y) - 1)) / xp.i0e(precision)
    return xp.log(guess + (1 - guess) * remembered) - 2 * HALF_LOG_2PI


_OFFERS = np.tile([0.2, 0.4, 0.6, 0.8], 5)


@case(
    "economics", Binomial(6), np.repeat([1, 7, 30, 90, 365], 4), (86_400, 1),
    discount=positive((0, 5), (0.003, 0.1), x=-1),
    sharpness=positive((0, 200), (4, 15)),
)  # fmt: skip
def hyperbolic_discounting(xp, x, discount, sharpness):
    return xp.expit(sharpness * (1 / (1 + discount * x) - _OFFERS))


_STAKES = np.tile([1.3, 1.8, 2.5, 4.0], 5)


@case(
    "economics", Binomial(8), np.repeat([0.1, 0.3, 0.5, 0.7, 0.9], 4), (1, 1),
    aversion=real((-3, 4), (0.2, 1.5)),
    weighting=positive((0.1, 4), (0.5, 1)),
    sharpness=positive((0, 100), (3, 10)),
)  # fmt: skip
def risky_choice(xp, x, aversion, weighting, sharpness):
    gain, loss = ((amount ** (1 - aversion) - 1) / (1 - aversion) for amount in (_STAKES, 0.5))
    weight = xp.exp(-((-xp.log(x)) ** weighting))
    return xp.expit(sharpness * (weight * gain + (1 - weight) * loss))


@case(
    "economics", Normal(), np.arange(1, 17), (365.25, 1e6),
    market=positive((1, 1000), (40, 120), y=1),
    innovation=positive((1e-4, 1), (0.005, 0.04), x=-1),
    imitation=positive((0, 3), (0.25, 0.6), x=-1),
    sd=positive((0.01, 50), (0.5, 2), y=1),
)  # fmt: skip
def bass_diffusion(xp, x, market, innovation, imitation, sd):
    left = xp.exp(-(innovation + imitation) * x)
    return market * (1 - left) / (1 + imitation / innovation * left), sd


@case(
    "economics", Normal(), np.arange(1990, 2021, 2), (3.15e7, 1e-2),
    ceiling=positive((1, 300), (60, 95), y=1),
    midpoint=real((1950, 2060), (1999, 2011), x=1),
    pace=positive((0, 5), (0.2, 0.6), x=-1),
    sd=positive((0.05, 50), (1, 4), y=1),
)  # fmt: skip
def adoption_by_year(xp, x, ceiling, midpoint, pace, sd):
    return ceiling * xp.expit(pace * (x - midpoint)), sd


@case(
    "economics", Normal(), np.arange(1980, 2021, 2), (12, 1e9),
    constant=real((-1e6, 1e6), (39_000, 41_000), y=1),
    linear=real((-1e3, 1e3), (-40.5, -39.5), x=-1, y=1),
    square=real((-1, 1), (0.0099, 0.0101), x=-2, y=1),
    sd=positive((0.01, 100), (0.3, 1), y=1),
)  # fmt: skip
def quadratic_trend(xp, x, constant, linear, square, sd):
    return constant + linear * x + square * x**2, sd


@case(
    "learning", Normal(), np.arange(1, 41), (1, 1000),
    floor=positive((0, 5), (0.3, 0.7), y=1),
    gain=positive((0, 10), (0.4, 1.2), y=1),
    power=positive((0, 8), (0.3, 1)),
    sd=positive((0.001, 2), (0.03, 0.1), y=1),
)  # fmt: skip
def power_law_of_practice(xp, x, floor, gain, power, sd):
    return floor + gain * x**-power, sd


@case(
    "learning", Binomial(50), [0, 1, 2, 4, 7, 12, 21, 35, 59, 99], (60_000, 1),
    initial=share((0, 1), (0.7, 0.98)),
    rate=positive((0, 10), (0.05, 0.5), x=-1),
    power=positive((0, 10), (0.3, 1.2)),
)  # fmt: skip
def wickelgren_forgetting(xp, x, initial, rate, power):
    return initial * (1 + rate * x) ** -power


_REWARDS = 1.0 * (
    np.random.default_rng(0).random((80, 2)) < np.repeat([[0.75, 0.25], [0.25, 0.75]], 40, 0)
)


@case(
    "learning", Learner(), _REWARDS, (1e4, 1),
    rate=share((0, 1), (0.15, 0.7)),
    sharpness=positive((0, 50), (2, 8), x=-1),
    habit=real((-5, 5), (-0.3, 0.8)),
)  # fmt: skip
def delta_rule(xp, values, last, rate, sharpness, habit):
    odds = sharpness * (values[1] - values[0]) + habit * last
    return odds, lambda value, reward, chosen: value + chosen * rate * (reward - value)
