"""Equal models give equal answers, however they are spelt and in whatever order they come."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import optimize, stats
from users_own import Density

import pbcm_jax as pbcm

I = pbcm.Interval  # noqa: E741
LEVELS = np.arange(1, 9)
# Near a straight line, and then with a clear threshold.
COUNTS = [[11, 12, 13, 14, 16, 17, 19, 20], [9, 10, 9, 10, 19, 19, 19, 19]]
# Each is `rise(x - c)` above the threshold c, and `rise(0)` below.
HINGES = {
    "where above": lambda x, c, rise: jnp.where(x > c, rise(x - c), rise(0.0)),
    "where below": lambda x, c, rise: jnp.where(x <= c, rise(0.0), rise(x - c)),
    "select": lambda x, c, rise: jnp.select([x > c], [rise(x - c)], rise(0.0)),
    "maximum": lambda x, c, rise: rise(jnp.maximum(x - c, 0)),
    "cond": lambda x, c, rise: lax.map(lambda z: lax.cond(z > 0, rise, lambda _: 0.5, z), x - c),
}
LOGARITHMS = jnp.log1p, lambda z: jnp.log(1 + z)
LINE = pbcm.Model(
    lambda p, x: pbcm.Binomial(20, 0.5 + p["slope"] * x), {"slope": I(0, 1 / 16)}, name="line"
)


def respelt(hinge, rng):
    """A detection curve with a threshold, whose parameters get random names in a random order."""
    log1p, (threshold, slope) = LOGARITHMS[rng.integers(2)], rng.permutation(2)
    names = [str(name) for name in rng.permutation(["a", "z"])]

    def curve(p, x):
        def rise(z):
            return 1 - jnp.exp(-log1p(p[names[slope]] * z)) / 2

        return pbcm.Binomial(20, HINGES[hinge](x, p[names[threshold]], rise))

    spaces = {threshold: I(0, 8), slope: I(0, 5)}
    return pbcm.Model(curve, {name: spaces[i] for i, name in enumerate(names)})


def best_by_scipy(counts):
    def nll(p):
        return -stats.binom.logpmf(counts, 20, p).sum()

    def curve(values):
        return nll(1 - 0.5 / (1 + values[1] * np.maximum(LEVELS - values[0], 0)))

    pieces = [[(c, c + 1), (0, 5)] for c in range(8)]
    fits = [optimize.minimize(curve, np.mean(box, 1), bounds=box, tol=1e-13) for box in pieces]
    line = optimize.minimize_scalar(
        lambda slope: nll(0.5 + slope * LEVELS), bounds=(0, 1 / 16), options={"xatol": 1e-12}
    )
    return np.array([min(fit.fun for fit in fits), line.fun])


@pytest.mark.slow
def test_a_curve_that_is_finite_at_nan():
    def curve(p, x):
        above = 1 - 0.5 * jnp.exp(-p["s"] * (x - p["c"]))
        return pbcm.Binomial(20, jnp.where(x > p["c"], above, 0.5))

    model, counts = pbcm.Model(curve, {"c": I(0, 8), "s": I(0, 5)}), [9, 11, 10, 13, 16, 18, 19, 20]
    fit = pbcm.fit(model, LEVELS, counts)
    assert fit.ok
    assert fit.gof == pytest.approx(11.33426, abs=1e-5)


EDGES = {
    "select": lambda y, shift, inside: jnp.select([y >= shift], [inside], -jnp.inf),
    "cond": lambda y, shift, inside: lax.cond(jnp.any(y < shift), lambda: -jnp.inf, inside.sum),
}


@pytest.mark.slow
@pytest.mark.parametrize("edge", EDGES.values(), ids=EDGES)
def test_the_edge_of_a_support_is_found_without_where(edge):
    def waiting(p, like):
        def log_prob(y):
            return edge(y, p["shift"], -(y - p["shift"]) / p["mean"] - jnp.log(p["mean"]))

        return Density(log_prob, lambda key: like)

    y = 2 + np.random.default_rng(0).exponential(1, 20)
    fit = pbcm.fit(pbcm.Model(waiting, {"shift": I(0, 10), "mean": I(0.01, 10)}), np.ones(20), y)
    assert fit.ok
    assert fit.gof == pytest.approx(20 * np.log(y.mean() - y.min()) + 20, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "hinge"), list(enumerate(HINGES)))
def test_fits_bics_and_verdicts_do_not_depend_on_spelling_or_order(seed, hinge):
    rng = np.random.default_rng(seed)
    models = [respelt(hinge, rng), LINE][:: (-1) ** seed]
    counts = [*COUNTS, *rng.binomial(20, 1 - 0.5 / (1 + np.maximum(LEVELS - 2.5, 0)), (3, 8))]
    people, best = {i: (LEVELS, y) for i, y in enumerate(counts)}, [*map(best_by_scipy, counts)]
    group = pbcm.informed_group(0, models, people, m=200, progress=False)
    found = group.to_frame()
    assert not found.failed.any()
    np.testing.assert_allclose(found[["gof_curve", "gof_line"]], best, atol=1e-4)
    assert found.decision[:2].tolist() == ["line", "curve"]
    table = pbcm.fit_group(models, people, progress=False)
    bic = table.pivot(index="participant", columns="model", values="bic")[["curve", "line"]]
    np.testing.assert_allclose(bic, 2 * np.array(best) + np.log(160) * np.r_[2, 1], atol=2e-4)
