"""A fit does not depend on units, or on how generous the bounds are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats
from small_models import LAGS, RECALL, exponential
from users_own import Density

import pbcm_jax as pbcm
from pbcm_jax import Interval, Model

TIMES = np.arange(30.0)
COUNTS = [42, 22, 27, 26, 18, 18, 14, 16, 7, 8, 7, 8, 6, 5, 8, 6, 1, 6, 2, 0, 2, 2, 1, 2, 0]
COUNTS += [0, 1, 3, 3, 2]


def decay(p, x):
    return pbcm.Poisson(p["a"] * jnp.exp(-x / p["tau"]) + p["bg"])


def dose_response(p, x):
    return pbcm.Normal(p["low"] + (p["top"] - p["low"]) / (1 + (x / p["ec50"]) ** p["hill"]), 1)


def polynomial(p, x):
    return pbcm.Normal(p["a"] + p["b"] * x + p["c"] * x**2, p["s"])


DECAY = Model(decay, dict.fromkeys(["a", "tau", "bg"], Interval(1e-15, 1e9)))
GENEROUS = dict.fromkeys("abc", Interval(-1e12, 1e12)) | {"s": Interval(1e-3, 1e6)}


@pytest.mark.slow
def test_a_space_of_24_decades(precision):
    for fit in pbcm.fit(DECAY, TIMES, COUNTS), pbcm.fit_many(DECAY, TIMES, [COUNTS]):
        assert np.all(fit.ok)
        assert fit.gof == pytest.approx(64.50588, abs=1e-5 if precision == "float64" else 1e-3)
        found = np.ravel([fit.params[name] for name in ("a", "tau", "bg")])
        assert found == pytest.approx([35.74, 6.039, 1.013], rel=1e-2)


@pytest.mark.slow
def test_a_run_in_that_space_keeps_the_true_model():
    rival = Model(
        lambda p, x: pbcm.Poisson(p["a"] / (1 + x / p["tau"])),
        {"a": Interval(0, 200), "tau": Interval(0.01, 100)},
        name="hyperbolic",
    )
    result = pbcm.informed(
        0, [DECAY, rival], TIMES, COUNTS, m=100, uncertainty="parametric", progress=False
    )
    assert result.observed["decay"].gof == pytest.approx(64.50588, abs=1e-5)
    assert result.verdict().decision == "decay"
    assert not result.failed.any()


@pytest.mark.slow
def test_a_flat_dose_response_curve_finds_its_step():
    space = {"low": Interval(0, 150), "top": Interval(0, 150)}
    model = Model(dose_response, space | {"ec50": Interval(1e-6, 1e6), "hill": Interval(0.1, 10)})
    y = [86.6, 80.5, 84.7, 79.1, 81.5, 85.5, 74.7, 78.6, 79.4, 81.1]
    fit = pbcm.fit(model, 0.001 * 3.0 ** np.arange(10), y, gof="rmsd")
    assert fit.ok
    assert fit.gof == pytest.approx(2.608588, abs=1e-6)
    assert (fit.params["hill"], fit.params["ec50"]) == pytest.approx((10, 0.4126), rel=1e-3)


@pytest.mark.slow
def test_the_usual_forgetting_curves_in_wide_bounds_and_in_milliseconds(precision):
    def best(delays):
        def nll(x):
            return -stats.binom.logpmf(RECALL, 100, x[0] * np.exp(-x[1] * delays)).sum()

        options = {"xatol": 1e-9, "fatol": 1e-11}
        return optimize.minimize(
            nll, [0.9, 0.1], method="Nelder-Mead", bounds=[(0, 1), (0, 5)], options=options
        ).fun

    t = np.array(LAGS["t"])
    wide = pbcm.fit(Model(exponential, dict.fromkeys("ab", Interval(0, 1e6))), LAGS, RECALL)
    slow = pbcm.fit(pbcm.models.exponential(), LAGS | {"t": 60_000 * t}, RECALL)
    assert (wide.ok, slow.ok) == (True, True)
    tolerance = 1e-6 if precision == "float64" else 1e-3
    assert (wide.gof, slow.gof) == pytest.approx((best(t - 1), best(t)), abs=tolerance)


def least_squares(x, datasets):
    centred = (x - x.mean()) / x.std()
    residual = np.polynomial.polynomial.polyfit(centred, datasets.T, 2, full=True)[1][0]
    return len(x) * (np.log(2 * np.pi * residual / len(x)) + 1) / 2


def curved(x, count):
    centred = (x - x.mean()) / x.std()
    return 50 + 3 * centred + centred**2 + np.random.default_rng(0).normal(size=(count, len(x)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "x", [np.arange(1980.0, 2021, 2), 1.7e9 + 4320 * np.arange(21)], ids=["years", "timestamps"]
)
def test_a_quadratic_trend_is_least_squares(x):
    datasets, model = curved(x, 20), Model(polynomial, GENEROUS)
    fits = pbcm.fit_many(model, x, datasets, progress=False)
    assert fits.ok.all()
    np.testing.assert_allclose(fits.gof, least_squares(x, datasets), rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("count", [20, 100])
def test_in_float32_a_quadratic_trend_in_years_is_right_or_fails(float32, count):
    x = np.arange(1980.0, 2021, 2)
    datasets = curved(x, count)
    fits = pbcm.fit_many(Model(polynomial, GENEROUS), x, datasets, progress=False)
    right = np.abs(fits.gof - least_squares(x, datasets)) < 0.01
    assert np.all(right | ~fits.ok)
    assert "float32" in str(fits.status) or fits.ok.all()


@pytest.mark.slow
def test_a_thousand_lognormal_times_in_milliseconds():
    def lognormal(p, trials):
        def log_prob(y):
            z = (jnp.log(y) - p["mu"]) / p["sigma"]
            return -(z**2) / 2 - jnp.log(y * p["sigma"] * np.sqrt(2 * np.pi))

        return Density(log_prob, lambda key: trials)

    times = np.random.default_rng(0).lognormal(6.3, 0.3, 1000)
    model = Model(lognormal, {"mu": Interval(0, 20), "sigma": Interval(0.01, 5)})
    fit, logs = pbcm.fit(model, np.zeros(1000), times), np.log(times)
    assert fit.ok
    exact = -stats.lognorm.logpdf(times, logs.std(), scale=np.exp(logs.mean())).sum()
    assert fit.gof == pytest.approx(exact, abs=1e-6)


@pytest.mark.slow
def test_a_learner_of_ten_thousand_trials():
    model, design = pbcm.models.rescorla_wagner(), pbcm.models.bandit_design(10_000, [0.3, 0.7])
    data = pbcm.simulate(0, model, {"alpha": 0.3, "beta": 2.0}, design)
    choices, rewards = (np.asarray(data[name]).tolist() for name in ("response", "feedback"))

    def nll(x):
        values, total = [0.5, 0.5], 0
        for choice, reward in zip(choices, rewards, strict=True):
            total += np.logaddexp(0, x[1] * (values[1 - choice] - values[choice]))
            values[choice] += x[0] * (reward - values[choice])
        return total

    fit = pbcm.fit(model, design, data)
    assert fit.ok
    assert fit.gof == pytest.approx(
        optimize.minimize(nll, [0.3, 2], method="Nelder-Mead").fun, abs=1e-3
    )


@pytest.mark.slow
def test_a_nested_model_does_not_win_by_rounding(precision):
    def normal(p, trials):
        return pbcm.Normal(p["mean"] + trials, p["sd"])

    free = Model(normal, {"mean": Interval(0, 2000), "sd": Interval(1, 1000)})
    prior = {"mean": Interval(400, 600), "sd": 100}
    result = pbcm.uninformed(
        0, [free.fix(sd=100), free], np.zeros(3000), prior=[prior] * 2, m=300, progress=False
    )
    if precision == "float32":
        with pytest.raises(pbcm.TooManyFailures, match="float32"):
            result.confusion()
        return
    assert not result.failed.any()
    assert result.delta.min() > -result.record.tie_tolerance
    # It shares the win only where Wilks's statistic is too small to tell from zero.
    assert stats.chi2.cdf(2 * result.record.tie_tolerance, 1) < 0.002
    ties = np.mean(result.delta <= result.record.tie_tolerance, axis=1)
    assert np.asarray(result.confusion())[:, 0] == pytest.approx(ties / 2)


@pytest.mark.slow
def test_a_start_on_a_plateau_is_no_optimum():
    start, solver = {"a": 30, "tau": 1e-9, "bg": 5}, pbcm.ProjectedNewton(starts=1)
    fit = pbcm.fit(DECAY, TIMES, COUNTS, start=start, solver=solver)
    model = Model(decay, DECAY.params, start=start)
    fits = pbcm.fit_many(model, TIMES, [COUNTS] * 40, solver=solver, progress=False)
    assert (fit.ok, fits.ok.all()) == (True, True)
    np.testing.assert_allclose([fit.gof, *fits.gof], 64.50588, atol=1e-5)


def test_ordered_values_in_generous_bounds():
    model = Model(lambda p, d: pbcm.Normal(p["x"], 0.1), {"x": pbcm.Ordered(-1e6, 1e6, 4)})
    fit = pbcm.fit(model, {}, [-0.3, 0.5, 0.1, 2.0])
    assert fit.ok
    assert fit.params["x"] == pytest.approx([-0.3, 0.3, 0.3, 2], abs=1e-4)


def random_decays(rng, count):
    a, tau, bg = np.exp(rng.uniform(np.log([8, 2, 0.3]), np.log([60, 15, 4]), (count, 3))).T
    return rng.poisson(a[:, None] * np.exp(-TIMES / tau[:, None]) + bg[:, None])


@pytest.mark.slow
@pytest.mark.parametrize("upper", [1e18, np.inf])
def test_a_fit_does_not_change_with_the_units_of_the_design(upper):
    rng = np.random.default_rng(1)
    model = Model(
        decay, dict.fromkeys(DECAY.params, Interval(0, upper)), start={"a": 1, "tau": 1, "bg": 1}
    )
    for counts in random_decays(rng, 12):
        unit = 10 ** rng.uniform(-14, 14)
        plain, scaled = (pbcm.fit(model, TIMES * factor, counts) for factor in (1, unit))
        assert (plain.ok, scaled.ok) == (True, True)
        assert scaled.gof == pytest.approx(float(plain.gof), abs=1e-6)
        assert scaled.params["tau"] / unit == pytest.approx(float(plain.params["tau"]), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("gof", ["rmsd", lambda d, y: jnp.sqrt(jnp.mean((d.mean - y) ** 2))])
def test_a_fit_does_not_change_with_the_units_of_the_data_or_of_a_parameter(gof):
    def saturation(p, design):
        half = p["half"] * design["per unit"]
        return pbcm.Normal(p["top"] * design["x"] / (half + design["x"]), 1)

    rng, x = np.random.default_rng(2), np.geomspace(0.1, 30, 8)
    model = Model(saturation, dict.fromkeys(["top", "half"], Interval(0, 1e18)))
    for _ in range(12):
        y = 2 * x / (rng.uniform(0.5, 5) + x) + rng.normal(0, 0.05, 8)
        best = optimize.least_squares(lambda p, y=y: p[0] * x / (p[1] + x) - y, [2, 2])
        unit, per_unit = 10 ** rng.uniform(-14, 14, 2)
        fit = pbcm.fit(model, {"x": x, "per unit": per_unit}, y * unit, gof=gof)
        assert fit.ok
        assert fit.gof / unit == pytest.approx(np.sqrt(np.mean(best.fun**2)), rel=1e-6)


@pytest.mark.slow
def test_wider_bounds_never_fit_worse():
    rng = np.random.default_rng(3)
    datasets, previous = random_decays(rng, 60), np.inf
    lower, upper = np.array([10, 3, 0.5]), np.array([40, 10, 3.0])
    for _ in range(5):
        space = dict(zip(DECAY.params, map(Interval, lower, upper), strict=True))
        fits = pbcm.fit_many(Model(decay, space), TIMES, datasets, progress=False)
        assert fits.ok.all()
        assert np.all(fits.gof <= previous + 1e-6)
        previous = fits.gof
        lower, upper = lower / 10 ** rng.uniform(0, 8, 3), upper * 10 ** rng.uniform(0, 8, 3)


def rising(p, unit):
    return pbcm.Normal(p["means"] / unit, 0.3)


@pytest.mark.parametrize(
    "bounds",
    [
        (-1e18, 1e18),
        pytest.param((-1e18, 0), marks=pytest.mark.slow),
        pytest.param((-1e18, np.inf), marks=pytest.mark.slow),
        pytest.param((-np.inf, 1e18), marks=pytest.mark.slow),
    ],
)
def test_ordered_values_keep_their_digits_between_distant_bounds(bounds):
    y = np.array([-1.2, -1.6, -0.3, 0.9, 0.5, 4])
    model = Model(rising, {"means": pbcm.Ordered(*bounds, 6)}, start={"means": np.zeros(6)})
    best = np.minimum(optimize.isotonic_regression(y).x, bounds[1])
    for unit in 1, 1e-6:
        fit = pbcm.fit(model, unit, y)
        assert fit.ok
        np.testing.assert_allclose(fit.params["means"] / unit, best, atol=1e-4)


@pytest.mark.slow
def test_distant_bounds_still_hold_and_give_a_uniform_prior():
    model = Model(rising, {"means": pbcm.Ordered(-1e18, 1e18, 6)})
    fit = pbcm.fit(model, 1e18, np.array([-2, -1.6, -0.3, 0.9, 1.5, 4]))
    assert fit.ok
    np.testing.assert_allclose(fit.params["means"] / 1e18, [-1, -1, -0.3, 0.9, 1, 1], atol=1e-4)
    keys = jax.random.split(jax.random.key(0), 4000)
    draws = jax.vmap(lambda key: pbcm.sample_prior(key, model, 1e18))(keys)["means"]
    np.testing.assert_allclose(draws.mean(axis=0) / 1e18, np.arange(1, 7) * 2 / 7 - 1, atol=0.03)


@pytest.mark.slow
def test_the_designs_scale_is_tried_however_far_it_is_from_the_start(precision):
    def with_a_loop(p, x):
        def unsettled(root):
            return jnp.abs(root**2 - p["bg"]) > 1e-5 * p["bg"]

        root = jax.lax.while_loop(unsettled, lambda r: (r + p["bg"] / r) / 2, 1 + p["bg"])
        return decay(p | {"bg": root}, x)

    space = {"a": Interval(0, 100), "tau": Interval(0, np.inf), "bg": Interval(0.01, 10)}
    for fn, unit in (decay, 1e12), (with_a_loop, 6e4):
        fit = pbcm.fit(Model(fn, space, start={"tau": 1}), TIMES * unit, COUNTS)
        assert fit.ok
        assert fit.gof == pytest.approx(64.50588, abs=1e-3)
