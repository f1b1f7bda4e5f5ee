"""How often verdicts and adequacy reject a true model, and whether landscapes can be believed."""

import argparse
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import pbcm_jax as pbcm

ALPHA, SIZES, STRATUM = 0.05, (1, 10, 40, 150), 50
I = pbcm.Interval  # noqa: E741


def power(p, design):
    return pbcm.Binomial(design["n"], p["a"] * design["t"] ** -p["b"])


def exponential(p, design):
    return pbcm.Binomial(design["n"], p["a"] * jnp.exp(-p["b"] * (design["t"] - 1)))


def floored(p, design):
    decay = p["a"] * jnp.exp(-p["b"] * (design["t"] - 1))
    return pbcm.Binomial(design["n"], p["floor"] + (1 - p["floor"]) * decay)


def proportional(p, design):
    return pbcm.Binomial(design["n"], p["a"] * design["x"])


def lapsing(p, design):
    return pbcm.Binomial(design["n"], p["lapse"] + (1 - p["lapse"]) * p["a"] * design["x"])


def hyperbola(p, design):
    return pbcm.Normal(p["top"] * design["x"] / (p["half"] + design["x"]), 0.05)


def approach(p, design):
    return pbcm.Normal(p["top"] * (1 - 0.5 ** (design["x"] / p["half"])), 0.05)


def line(p, design):
    return pbcm.Normal(p["a"] + p["b"] * design["x"], p["sd"])


def parabola(p, design):
    return pbcm.Normal(p["a"] + p["b"] * design["x"] + p["c"] * design["x"] ** 2, p["sd"])


def rate(p, design):
    return pbcm.Binomial(design["n"], p["p"])


def learner(p, design):
    """Rescorla-Wagner, between two options whose outcomes are both shown."""

    def respond(value, _):
        second = jax.nn.sigmoid(p["beta"] * value)
        return pbcm.Categorical(jnp.stack([1 - second, second]))

    def update(value, advantage, choice, _):
        return value + p["alpha"] * (advantage - value)

    return pbcm.Sequential(respond, update, 0.0, design["advantage"])


class Pair(NamedTuple):
    models: list
    populations: list  # The range of people's true parameters, by model.
    design: dict
    uncertainty: str


RECALL, LAGS = {"a": I(0, 1), "b": I(0, 5)}, {"t": [1, 3, 6, 9, 12, 18], "n": 20}
CURVE, DOSES = {"top": I(0.1, 5), "half": I(0.05, 20)}, {"x": np.geomspace(0.25, 12, 8)}
LINE, SLOPES = {"a": I(-9, 9), "b": I(-9, 9), "sd": I(0.01, 9)}, {"b": I(0, 2), "sd": I(0.5, 1.5)}
RISE = {"a": I(0, 1 / 3)}
DIP = 0.08, 0, 0
PAIRS = {
    "counts, non-nested": Pair(
        [pbcm.Model(power, RECALL), pbcm.Model(exponential, RECALL)],
        [{"a": I(0.7, 0.95), "b": I(0.2, 0.7)}, {"a": I(0.7, 0.95), "b": I(0.05, 0.2)}],
        LAGS,
        "nonparametric",
    ),
    "counts, nested": Pair(
        [pbcm.Model(exponential, RECALL), pbcm.Model(floored, RECALL | {"floor": I(0, 1)})],
        [
            {"a": I(0.7, 0.95), "b": I(0.1, 0.3)},
            {"a": I(0.7, 0.95), "b": I(0.1, 0.3), "floor": I(0.05, 0.2)},
        ],
        LAGS,
        "nonparametric",
    ),
    "counts, nested at a bound": Pair(
        [pbcm.Model(proportional, RISE), pbcm.Model(lapsing, RISE | {"lapse": I(0, 0.3)})],
        [{"a": I(0.1, 0.3)}, {"a": I(0.1, 0.3), "lapse": I(0, 0.02)}],
        {"x": np.arange(4), "n": 20},
        "nonparametric",
    ),
    "an inequality": Pair(
        [
            pbcm.Model(rate, {"p": I(0.5, 1)}, name="at least chance"),
            pbcm.Model(rate, {"p": I(0, 1)}, name="any rate"),
        ],
        [{"p": 0.5}, {"p": I(0.42, 0.48)}],
        {"n": 50},
        "nonparametric",
    ),
    "an order with ties": Pair(
        [
            pbcm.Model(rate, {"p": pbcm.Ordered(0, 1, 3)}, name="ordered"),
            pbcm.Model(rate, {"p": I(0, 1, 3)}, name="free"),
        ],
        [
            lambda key: {"p": jnp.full(3, jax.random.uniform(key, minval=0.3, maxval=0.8))},
            lambda key: {"p": jax.random.uniform(key, minval=0.3, maxval=0.7) + jnp.array(DIP)},
        ],
        {"n": 40},
        "nonparametric",
    ),
    "a learner": Pair(
        [
            pbcm.Model(learner, {"alpha": I(0, 1), "beta": I(2, 2)}),
            pbcm.Model(learner, {"alpha": I(1, 1), "beta": I(0, 10)}, name="last trial"),
        ],
        [{"alpha": I(0.3, 0.9)}, {"beta": I(0.5, 2)}],
        {"advantage": np.random.default_rng(0).normal(np.repeat([0.3, -0.3], 20), 0.7)},
        "parametric",
    ),
    "continuous, non-nested": Pair(
        [pbcm.Model(hyperbola, CURVE), pbcm.Model(approach, CURVE)],
        [{"top": I(0.8, 1.5), "half": I(1, 3)}] * 2,
        DOSES,
        "parametric",
    ),
    "continuous, nested": Pair(
        [pbcm.Model(line, LINE), pbcm.Model(parabola, LINE | {"c": I(-9, 9)})],
        [SLOPES | {"a": 0}, SLOPES | {"a": 0, "c": I(0.3, 1)}],
        {"x": np.linspace(-1, 1, 20)},
        "parametric",
    ),
}


def people(seed, pair, truth, count):
    """Data sets of `count` participants who follow one model, each with their own parameters.

    Every experiment draws on these, so their luck would be every experiment's. They are therefore
    a sample of many more, stratified by the true model's deviance and by the difference in fit.
    """
    model, rng = pair.models[truth], np.random.default_rng(seed)

    def person(key):
        first, second = jax.random.split(key)
        params = pbcm.sample_prior(first, model, pair.design, pair.populations[truth])
        return pbcm.simulate(second, model, params, pair.design)

    data = jax.device_get(jax.vmap(person)(jax.random.split(jax.random.key(seed), STRATUM * count)))
    gof = [pbcm.fit_many(each, pair.design, data, progress=False).gof for each in pair.models]
    deviance = gof[truth]
    if (n := pair.design.get("n")) is not None:
        if np.ndim(n):  # Rows of ratings.
            saturated = stats.multinomial.logpmf(data, n, data / n[:, None])
        else:
            saturated = stats.binom.logpmf(data, n, data / n)
        deviance = deviance + saturated.reshape(len(data), -1).sum(axis=1)
    bands = stats.rankdata(deviance, "ordinal") // (STRATUM * int(count**0.5))
    strata = np.lexsort((gof[0] - gof[1], bands)).reshape(count, STRATUM)
    chosen = rng.permutation(strata[np.arange(count), rng.integers(STRATUM, size=count)])
    return [jax.tree.map(lambda leaf, i=i: leaf[i], data) for i in chosen]


def pool(seed, pair, truth, count, m):
    """Each one's result. Participants are analysed alone, so any of them make an experiment."""
    data, results = people(seed, pair, truth, count), []
    options = {"m": m, "uncertainty": pair.uncertainty, "keep_params": False, "progress": False}
    for first in range(0, count, 500):
        some = {i: (pair.design, data[i]) for i in range(first, min(first + 500, count))}
        results += pbcm.informed_group(seed, pair.models, some, **options).values()
    return results


def rejections(results, size, experiments):
    """(experiments, verdict or adequacy, model): 1 for rejected, and NaN for no figure."""
    rng, found = np.random.default_rng(0), []
    order = np.concatenate([rng.permutation(len(results)) for _ in range(experiments)])
    groups = (np.unique(order[i * size : (i + 1) * size]) for i in range(experiments))
    # A total of totals is the same total, and matches each person's replicates only once.
    totals = [pbcm.GroupResult({0: result}).total for result in results] if size > 1 else results
    for group in groups:
        members = {i: totals[i] for i in group}
        try:
            verdict = (pbcm.GroupResult(members).total if size > 1 else results[group[0]]).verdict()
        except pbcm.TooManyFailures:
            found.append(np.full((2, 2), np.nan))
            continue
        fits = np.array(list(verdict.adequacy.values()))
        rejected = [name in verdict.rejected for name in verdict.p_values]
        found.append([rejected, np.where(np.isnan(fits), np.nan, fits < ALPHA)])
    return np.array(found, float)


def verdicts(count, m, names):
    print("Rejected, in %, among 1, 10, 40 and 150 participants.")
    print("| Pair | True model | Verdict: true | false | Adequacy: true | false | Refused |")
    for number, (name, pair) in enumerate(PAIRS.items()):
        for truth, model in enumerate(pair.models if not names or name in names else ()):
            results = pool(2 * number + truth, pair, truth, count, m)
            found = [
                rejections(results, size, len(results) if size == 1 else 1000) for size in SIZES
            ]
            cells = [
                ", ".join(_percent(each[:, test, which]) for each in found)
                for test in (0, 1)
                for which in (truth, 1 - truth)
            ]
            refused = ", ".join(_percent(np.isnan(each[:, 0, 0])) for each in found)
            print(f"| {name} | {model.name} | {' | '.join(cells)} | {refused} |", flush=True)


def _percent(values):
    known = values[~np.isnan(values)]
    return f"{100 * known.mean():.1f}".replace("100.0", "100") if len(known) else "-"


def _product(own, gap, shear=0):
    """A cloud whose own fit and difference in fit are independent, but for a shear."""

    def draw(rng, n):
        gaps = gap.rvs(n, random_state=rng)
        first = own.rvs(n, random_state=rng) + shear * gaps
        return np.c_[first, first + gaps]

    def density(fits):
        gaps = fits[:, 1] - fits[:, 0]
        return own.pdf(fits[:, 0] - shear * gaps) * gap.pdf(gaps)

    return draw, density


def _mixture(share, one, other):
    def draw(rng, n):
        return np.where(rng.random((n, 1)) < share, one[0](rng, n), other[0](rng, n))

    return draw, lambda fits: share * one[1](fits) + (1 - share) * other[1](fits)


CLOUDS = {
    "skewed": _product(stats.gamma(10), stats.lognorm(1.2)),
    "edged": _product(stats.chi2(2), stats.chi2(1), 0.7),
    "spiked": _mixture(
        0.6,
        _product(stats.norm(2, 0.1), stats.norm(0.02, 0.015)),
        _product(stats.gamma(3, scale=3), stats.lognorm(1.5)),
    ),
}


def place(fits, fresh):
    """The density of fresh fits on the landscape of these, its error, and their tails."""
    landscape = pbcm.Result.from_gof(np.stack([fits, fits]), ["A", "B"]).landscape()
    found = landscape.representativeness(fresh)
    return found.density["A"], found.density_errors["A"], found.tail["A"]


def cloud_figures(name, m, repeats):
    """Tails below 0.05 and 0.5; then, where the tail is over 0.05, right and right or covered."""
    (draw, exact), rng, rows = CLOUDS[name], np.random.default_rng(0), []
    for _ in range(repeats):
        fresh = draw(rng, 4000)
        density, error, tail = place(draw(rng, m), fresh)
        truth, inside = exact(fresh), tail > 0.05
        close = (density < 1.5 * truth) & (truth < 1.5 * density)
        covered = close | (np.abs(density - truth) < 2 * error)
        rows.append([x.mean() for x in (tail < 0.05, tail < 0.5, close[inside], covered[inside])])
    return np.mean(rows, axis=0)


def landscapes():
    print("| Landscape | m | Tail < 0.05 | Tail < 0.5 | Within 1.5× | That, or within 2 se |")
    for name in CLOUDS:
        for m in 1000, 20_000:
            shares = " | ".join(f"{x:.1%}" for x in cloud_figures(name, m, 10))
            print(f"| {name} | {m:,} | {shares} |", flush=True)
    for name, pair in PAIRS.items():
        run = functools.partial(pbcm.uninformed, keep_params=False, progress=False)
        result = run(0, pair.models, pair.design, m=20_000)
        fits, fresh = np.split(result.gof[0][~result.failed[0].any(axis=1)], [10_000])
        tails = np.array([place(part, fresh)[2] for part in np.split(fits, 10)])
        print(f"| {name} | 1,000 | {np.mean(tails < 0.05):.1%} | {np.mean(tails < 0.5):.1%} | | |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["verdicts", "landscapes"])
    parser.add_argument("--people", type=int, default=2000, help="simulated for each true model")
    parser.add_argument("--m", type=int, default=199)
    parser.add_argument("--pairs", nargs="*", choices=PAIRS)
    given = parser.parse_args()
    verdicts(given.people, given.m, given.pairs) if given.part == "verdicts" else landscapes()
