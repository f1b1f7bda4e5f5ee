"""Densities, CDFs and survival functions, against reference values and plain SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import pbcm_jax as pbcm


def values(make, choice, rt):
    def both(choice, rt):
        return make().log_density(choice, rt), make().cdf(choice, rt)

    return jax.jit(both)(np.asarray(choice), np.asarray(rt))


@pytest.mark.parametrize("ranged", [False, True])
def test_wiener_reference_values(shared, ranged):
    table = pd.read_csv(shared / "rt_reference_values" / "wiener.csv")
    t = table[(table.sw + table.st0 > 0) == ranged]
    ranges = {"drift_sd": t.sv, "start_range": t.sw, "non_decision_range": t.st0}
    log_density, cdf = values(
        lambda: pbcm.Wiener(t.v, t.a, t.w, t.t0, **ranges), t.response == "upper", t.rt
    )
    np.testing.assert_allclose(log_density, t.logpdf, rtol=0, atol=1e-3 if ranged else 1e-6)
    np.testing.assert_allclose(cdf, t.cdf, rtol=0, atol=1e-4 if ranged else 1e-6)


def test_lba_reference_values(shared):
    table = pd.read_csv(shared / "rt_reference_values" / "lba.csv")
    t = table[table.posdrift == 1]
    log_density, cdf = values(
        lambda: pbcm.LBA(t[["v1", "v2"]], t.A, t.b, t.t0, drift_sd=t[["s1", "s2"]]),
        t.response - 1,
        t.rt,
    )
    np.testing.assert_allclose(log_density, t.logpdf, rtol=0, atol=1e-6)
    # The table's own CDF is only good to 1e-5 where the threshold is at the top of the starts.
    assert np.all(np.abs(cdf - t.cdf.to_numpy()) < np.where(t.kind == "b_near_A", 1e-5, 1e-6))

    # Without truncation, an accumulator whose drift is below 0 never finishes.
    t = table[table.posdrift == 0]
    won = np.eye(2, dtype=bool)[t.response - 1]
    v, sd = (t[names].to_numpy() for names in (["v1", "v2"], ["s1", "s2"]))
    winner, loser = (
        pbcm.LBA(v[own][:, None], t.A, t.b, t.t0, drift_sd=sd[own]) for own in (won, ~won)
    )
    density, survival = jax.jit(lambda: (winner.log_density(0, t.rt), loser.log_survival(t.rt)))()
    rises, falls = special.log_ndtr(v / sd), special.log_ndtr(-v / sd)
    plain = density + rises[won] + np.logaddexp(survival + rises[~won], falls[~won])
    np.testing.assert_allclose(plain, t.logpdf, rtol=0, atol=1e-6)


def test_three_ballistic_accumulators_by_integration():
    v, sd, starts, threshold = [2, 0.5, -1.5], [1, 0.4, 2], [0.6, 0, 1e-4], [0.6, 0.8, 0.3]
    rates = [stats.truncnorm(-m / s, np.inf, m, s) for m, s in zip(v, sd, strict=True)]
    shares, weights = np.polynomial.legendre.leggauss(60)

    def one(i, t, wins):
        distance = threshold[i] - starts[i] * (shares + 1) / 2
        terms = rates[i].pdf(distance / t) * distance / t**2 if wins else rates[i].cdf(distance / t)
        return terms @ weights / 2

    choice, rt = np.repeat(range(3), 4), np.tile([0.15, 0.4, 2, 30], 3)
    wanted = [
        np.prod([one(i, t, i == c) for i in range(3)]) for c, t in zip(choice, rt, strict=True)
    ]
    found = jax.jit(pbcm.LBA(v, starts, threshold, drift_sd=sd).log_density)(choice, rt)
    np.testing.assert_allclose(found, np.log(wanted), atol=1e-8)


def test_racing_diffusions_are_inverse_gaussians():
    v, threshold = np.array([3, 0.4, 12]), np.array([1, 0.7, 2.5])
    each = stats.invgauss(1 / (v * threshold), scale=threshold**2)
    choice, rt = np.repeat(range(3), 5), np.tile([0.002, 0.1, 0.3, 2, 40], 3)
    terms = np.where(np.eye(3)[choice], each.logpdf(rt[:, None]), each.logsf(rt[:, None]))
    found = jax.jit(pbcm.RacingDiffusion(v, threshold, 0.25).log_density)(choice, rt + 0.25)
    assert terms.sum(axis=1).min() < -2000
    np.testing.assert_allclose(found, terms.sum(axis=1), rtol=1e-9, atol=1e-8)


def test_a_diffusion_that_drifts_away_may_never_finish():
    race = pbcm.RacingDiffusion([-1.5, 1e-3], [0.4, 1e5])
    assert jax.jit(race.cdf)(0, np.inf) == pytest.approx(np.exp(-2 * 1.5 * 0.4), abs=1e-7)


def test_the_wiener_survival_function_far_into_its_tail():
    v, a, w, rt = 1.5, 1.2, 0.3, np.array([0.01, 0.2, 1, 10, 300])
    k = np.arange(1, 3000)[:, None]
    rates = (v**2 + (k * np.pi / a) ** 2) / 2
    sides = np.exp(-v * a * w) - (-1) ** k * np.exp(v * a * (1 - w))
    terms = np.pi / a**2 * k * np.sin(k * np.pi * w) * sides / rates
    wanted = special.logsumexp(-rates * rt, b=terms, axis=0)
    assert wanted[-1] < -1000
    np.testing.assert_allclose(jax.jit(pbcm.Wiener(v, a, w).log_survival)(rt), wanted, atol=1e-6)


def test_choice_probabilities_all_over_the_default_spaces():
    v, a, w, sv = (
        np.random.default_rng(0).uniform([-15, 0.1, 0.02, 0], [15, 10, 0.98, 6], (400, 4)).T
    )
    sv[::2] /= 10
    z = np.linspace(-8, 8, 16_000)[:, None]
    pull = 2 * a * (v + sv * z)
    upper = np.expm1(-abs(pull) * w) / np.expm1(-abs(pull)) * np.exp(np.minimum(pull, 0) * (1 - w))
    wanted = integrate.trapezoid(upper * stats.norm.pdf(z), z, axis=0)
    wiener, rt = pbcm.Wiener(v, a, w, drift_sd=sv), a * w / (abs(v) + 1 / a)
    found = jax.jit(wiener.cdf)(np.array([[1], [0], [1]]), np.array([np.inf + rt, rt, rt]))
    np.testing.assert_allclose(found[0], wanted, rtol=0, atol=1e-6)
    survival = np.exp(jax.jit(wiener.log_survival)(rt))
    np.testing.assert_allclose(survival + found[1] + found[2], 1, rtol=0, atol=1e-6)


FULL = {"drift_sd": 1.2, "start_range": 0.3, "non_decision_range": 0.15}
KINDS = {
    "Wiener": lambda x, **rest: pbcm.Wiener(*x[:4], drift_sd=x[4], **rest),
    "full": lambda x, **rest: pbcm.Wiener(*x[:4], **dict(zip(FULL, x[4:], strict=True)), **rest),
    "LBA": lambda x, **rest: pbcm.LBA(x[:2], x[2], x[4], x[3], drift_sd=x[5:], **rest),
    "race": lambda x, **rest: pbcm.RacingDiffusion(x[:2], x[2], x[3], **rest),
}
POINT = np.array([0.8, 1.6, 0.5, 0.25, 1.2, 0.3, 0.15])
SLOW_FULL = [pytest.param(k, marks=[pytest.mark.slow] * (k == "full")) for k in KINDS]


@pytest.mark.parametrize("kind", SLOW_FULL)
def test_lapses_deadlines_and_withheld_responses_add_up(kind):
    plain, task = KINDS[kind](POINT), KINDS[kind](POINT, lapse=0.1, deadline=1.1, no_go=0)
    rt = np.linspace(0, 1.1, 2201)

    @jax.jit
    def found(rt):
        densities = jnp.exp(plain.log_density(jnp.arange(2)[:, None], rt))
        silent, go = jnp.exp(task.log_density(jnp.array([[-1], [1]]), rt))
        return densities, silent[0], go, task.cdf(1, jnp.array([0.6, jnp.inf]))

    densities, silent, go, cdf = found(rt)
    mixed = 0.9 * densities[1] + 0.1 / 2 / 1.1
    np.testing.assert_allclose(go[1:], mixed[1:], rtol=1e-10)
    wanted = [integrate.simpson(mixed[:n], x=rt[:n]) for n in (1201, 2201)]
    np.testing.assert_allclose(cdf, wanted, atol=1e-4 if kind == "full" else 1e-6)
    assert silent == pytest.approx(1 - wanted[1], abs=1e-4 if kind == "full" else 1e-6)


@pytest.mark.parametrize("kind", SLOW_FULL)
def test_derivatives_are_those_of_the_values(kind):
    choice, rt = np.array([0, 1, 1, 0, 1, -1]), np.array([0.27, 0.33, 0.7, 1.5, 2.9, np.nan])

    @jax.jit
    @jax.value_and_grad
    def fit(x):
        distribution = KINDS[kind](x, deadline=3, mask=np.ones(6))
        return distribution.log_prob({"choice": choice, "rt": rt})

    steps = 1e-6 * np.eye(len(POINT))
    slopes = [(fit(POINT + step)[0] - fit(POINT - step)[0]) / 2e-6 for step in steps]
    np.testing.assert_allclose(fit(POINT)[1], slopes, rtol=1e-6, atol=1e-5)


def test_second_derivatives_at_an_even_start():
    def log_prob(x):
        return KINDS["Wiener"](x).log_density(np.array([0, 1, 1]), np.array([0.3, 0.9, 4])).sum()

    x, slope = POINT[:5], jax.jit(jax.grad(log_prob))
    bends = [(slope(x + step) - slope(x - step)) / 2e-6 for step in 1e-6 * np.eye(5)]
    np.testing.assert_allclose(jax.jit(jax.hessian(log_prob))(x), bends, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_float32_agrees(kind):
    choice, rt = np.repeat([0, 1], 5), np.tile([0.26, 0.3, 0.6, 2, 9], 2)
    exact = jax.jit(lambda: KINDS[kind](POINT).log_density(choice, rt))()
    with jax.enable_x64(False):
        found = jax.jit(lambda: KINDS[kind](POINT.copy()).log_density(choice.copy(), rt.copy()))()
    assert found.dtype == "float32"
    np.testing.assert_allclose(found, exact, rtol=2e-5, atol=1e-4)


def test_a_masked_trial_counts_for_nothing_whatever_it_holds():
    def log_prob(drift, x, mask, data):
        return pbcm.Wiener(drift + x, 1.5, 0.2, 0.2, start_range=x**2 / 9, mask=mask).log_prob(data)

    slope = jax.jit(jax.value_and_grad(log_prob))
    x, choice, rt = np.array([[0.3, 1, 0.5], [np.nan] * 3, [-1, 0, 0.9]]).T
    whole = slope(1.0, x, np.array([1, 0, 1]), {"choice": choice, "rt": rt})
    kept = slope(1.0, x[::2], np.ones(2), {"choice": choice[::2], "rt": rt[::2]})
    np.testing.assert_allclose(whole, kept, rtol=1e-13)


def test_impossible_times_and_infeasible_arguments():
    wiener = jax.jit(lambda *x: pbcm.Wiener(*x[:4], lapse=x[4]).log_density(1, 0.3))
    assert wiener(1.0, 1.0, 0.5, 0.3, 0.0) == -np.inf
    assert wiener(1.0, 1.0, 0.5, 0.3, 0.04) == pytest.approx(np.log(0.04 / 2 / 5))
    for place, value in (0, np.nan), (1, 0.0), (2, 1.0), (3, -0.1), (4, 1.5):
        x = [1.0, 1.0, 0.5, 0.1, 0.0]
        x[place] = value
        assert np.isnan(wiener(*x))
    assert np.isnan(jax.jit(pbcm.LBA([1, 2], 0.8, 0.7).log_density)(0, 1))
    assert np.isnan(jax.jit(pbcm.RacingDiffusion([-1, -2], 1).log_density)(0, 1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pbcm.Wiener(np.ones(3), np.ones(4)), r"drift \(3,\), boundary \(4,\)"),
        (lambda: pbcm.Wiener(1, 1, no_go=0), "needs the deadline"),
        (lambda: pbcm.LBA(1, 0.5, 1), "one drift for each accumulator"),
        (lambda: pbcm.LBA(np.ones((2, 2)), 0.5, [1, 2]), "could be for either"),
        (lambda: pbcm.Wiener(1, 1).log_prob({"choice": [0, 1], "rt": [1, 2]}), "Give it a mask"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
