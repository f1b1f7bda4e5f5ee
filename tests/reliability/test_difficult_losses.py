"""Losses with edges, jumps, rounding error or only reverse-mode derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from scipy import integrate, optimize, stats
from users_own import Density, shifted_exponential

import pbcm_jax as pbcm
from pbcm_jax import Interval, Model, Status

SHIFTED = Model(shifted_exponential, {"shift": Interval(0, 10), "mean": Interval(0.01, 10)})


def waits(count):
    return 0.7 + np.random.default_rng(0).exponential(0.4, (count, 50))


@pytest.mark.slow
@pytest.mark.parametrize("count", [20, 60])
def test_a_shift_ends_at_the_least_observation(count):
    datasets = waits(count)
    fits = pbcm.fit_many(SHIFTED, np.zeros(50), datasets, progress=False)
    assert fits.ok.all()
    np.testing.assert_allclose(fits.params["shift"], datasets.min(axis=1), atol=1e-7)
    mean = datasets.mean(axis=1) - datasets.min(axis=1)
    np.testing.assert_allclose(fits.gof, 50 * (np.log(mean) + 1), rtol=0, atol=1e-6)


@pytest.mark.slow
def test_an_optimum_on_an_edge_moves_with_it():
    (y,) = waits(1)

    def outputs(y):
        fit = pbcm.fit(SHIFTED, np.zeros(50), y)
        return jnp.stack([fit.gof, fit.params["shift"]])

    least = y == y.min()
    expected = [(1 - 50 * least) / (y.mean() - y.min()), least]
    np.testing.assert_allclose(jax.jacfwd(outputs)(y), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_a_sloping_edge_ends_on_the_vertex_of_a_linear_programme():
    x = np.linspace(-1, 2, 50)
    model = Model(shifted_exponential, SHIFTED.params | {"slope": Interval(-1e6, 1e6)})
    for y in waits(5) + 0.5 * x:
        line = optimize.linprog([-1, -x.mean()], np.c_[np.ones(50), x], y, bounds=(None, None))
        fit = pbcm.fit(model, x, y)
        assert fit.ok
        assert fit.gof == pytest.approx(50 * (np.log(y.mean() + line.fun) + 1), abs=1e-6)


@pytest.mark.slow
def test_an_edge_may_be_a_huge_penalty():
    def penalised(p, design):
        exact = shifted_exponential(p, design)
        score = lambda y: (p["shift"] - y) / p["mean"] - jnp.log(p["mean"])  # noqa: E731
        return Density(
            lambda y: jnp.where(y.min() < p["shift"], -1e10, score(y).sum()), exact.sample
        )

    (y,) = waits(1)
    fit = pbcm.fit(Model(penalised, SHIFTED.params), np.zeros(50), y)
    assert fit.ok
    assert fit.params["shift"] == pytest.approx(y.min(), abs=1e-7)


@pytest.mark.slow
def test_a_numpyro_uniform_closes_on_its_data():
    def uniform(p, design):
        return dist.Uniform(p["centre"] - p["reach"], p["centre"] + p["reach"]).expand([50])

    model = Model(uniform, {"centre": Interval(-1e4, 1e4), "reach": Interval(0, 1e4)})
    for y in 1000 * waits(3):
        fit = pbcm.fit(model, {}, y)
        assert fit.ok
        assert fit.gof == pytest.approx(50 * np.log(np.ptp(y)), abs=1e-6)


@pytest.mark.slow
def test_a_narrow_support_is_found_from_outside():
    def band(p, x):
        return dist.Uniform(p["level"] + p["slope"] * x - 1, p["level"] + p["slope"] * x + 1)

    x, rng = np.linspace(1980, 2020, 50), np.random.default_rng(0)
    model = Model(band, dict.fromkeys(("level", "slope"), Interval(-1e9, 1e9)))
    for y in 3 + 2 * (x - 2000) + rng.uniform(-1, 1, (5, 50)):
        fit = pbcm.fit(model, x, y)
        assert fit.ok
        assert fit.gof == pytest.approx(50 * np.log(2))
    assert pbcm.fit(model, x, 2.1 * (np.arange(50) % 2)).status == Status.IMPOSSIBLE


@pytest.mark.slow
def test_a_student_t_gains_nothing_on_its_normal_limit():
    space = {"df": Interval(1, np.inf), "centre": Interval(-5, 5), "scale": Interval(0.01, 10)}

    def student(p, design):
        return dist.StudentT(p["df"], p["centre"], p["scale"]).expand([60])

    for y in np.random.default_rng(0).uniform(-1, 1, (6, 60)):
        fit = pbcm.fit(Model(student, space, start={"df": 5}), {}, y)
        assert fit.ok
        assert fit.gof == pytest.approx(-stats.norm.logpdf(y, y.mean(), y.std()).sum(), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("upper", [1e6, np.inf])
def test_a_negative_binomial_gains_nothing_on_its_poisson_limit(upper, precision):
    def overdispersed(p, design):
        return dist.NegativeBinomial2(p["mean"], p["size"]).expand([60])

    space = {"mean": Interval(0.01, 100), "size": Interval(0.01, upper)}
    model = Model(overdispersed, space, start={"size": 1})
    for counts in np.random.default_rng(0).binomial(10, 0.4, (4, 60)):
        assert counts.var() < counts.mean()
        fit, limit = pbcm.fit(model, {}, counts), -stats.poisson.logpmf(counts, counts.mean()).sum()
        if precision == "float64":
            assert fit.ok
            assert fit.gof == pytest.approx(limit, abs=1e-3)
        else:
            assert fit.gof > limit - 0.01
            assert fit.gof < limit + 0.01 if fit.ok else fit.status == Status.PRECISION


@pytest.mark.slow
@pytest.mark.parametrize("count", [10, 60])
def test_cancellation_in_a_curve_gains_nothing(count):
    def filling(p, t):
        return pbcm.Normal(p["flow"] * (1 - jnp.exp(-p["leak"] * t)) / p["leak"], 0.3)

    t = np.linspace(0.5, 6, 12)
    datasets = t + 0.05 * t**2 + np.random.default_rng(0).normal(0, 0.1, (count, 12))
    model = Model(filling, {"flow": Interval(0, 100), "leak": Interval(1e-20, 100)})
    fits = pbcm.fit_many(model, t, datasets, progress=False)
    # The data bend upwards, so the best that the curve can do is its straight limit.
    line = np.outer(datasets @ t / (t @ t), t)
    assert fits.ok.all()
    np.testing.assert_allclose(fits.gof, -stats.norm.logpdf(datasets, line, 0.3).sum(1), atol=1e-3)


NOISE = np.random.default_rng(0).normal(size=(400, 1))
LEVELS = np.linspace(-2, 2, 7)


def counted(p, x):
    share = jnp.mean(p["slope"] * x + NOISE > p["bias"], axis=0)
    return pbcm.Binomial(50, 0.01 + 0.98 * share)


def partly_counted(p, x):
    return pbcm.Binomial(50, (counted(p, x).p + jax.nn.sigmoid(p["slope"] * x - p["bias"])) / 2)


def severed(p, x):
    return pbcm.Binomial(50, jax.nn.sigmoid(p["slope"] * x - jax.lax.stop_gradient(p["bias"])))


def choices(count):
    return np.random.default_rng(1).binomial(50, stats.norm.cdf(LEVELS - 0.3), (count, 7))


SLOPE_AND_BIAS = {"slope": Interval(0, 5), "bias": Interval(-3, 3)}


@pytest.mark.slow
@pytest.mark.parametrize("fn", [counted, partly_counted])
def test_a_staircase_says_that_the_gradient_is_no_guide(fn):
    fit = pbcm.fit(Model(fn, SLOPE_AND_BIAS), LEVELS, choices(1)[0])
    assert fit.status == Status.ROUGH
    assert "gradient is no guide" in str(fit.status)


@pytest.mark.slow
@pytest.mark.parametrize("starts", [None, 1])
def test_a_staircase_never_converges_in_a_batch(starts):
    model, solver = Model(counted, SLOPE_AND_BIAS), pbcm.ProjectedNewton(starts=starts)
    fits = pbcm.fit_many(model, LEVELS, choices(140), solver=solver, progress=False)
    assert np.all(fits.status == Status.ROUGH)


@pytest.mark.slow
def test_a_severed_gradient_gives_the_optimum_or_says_so():
    def nll(x, y):
        return -stats.binom.logpmf(y, 50, stats.logistic.cdf(x[0] * LEVELS - x[1])).sum()

    for y in choices(8):
        fit = pbcm.fit(Model(severed, SLOPE_AND_BIAS), LEVELS, y)
        best = optimize.minimize(nll, [1, 0], (y,)).fun
        assert fit.status == Status.ROUGH or fit.gof == pytest.approx(best, abs=1e-3)


DAYS = np.arange(15.0)
RATES = {"beta": Interval(0.05, 3), "gamma": Interval(0.05, 2)}


def flows(state, beta, gamma):
    infections = beta * state[0] * state[1]
    return -infections, infections - gamma * state[1]


def by_odeint(p, days):
    def change(state, t, beta, gamma):
        return jnp.stack(flows(state, beta, gamma))

    return odeint(change, jnp.array([0.99, 0.01]), days, p["beta"], p["gamma"])[:, 1]


def by_diffrax(p, days):
    import diffrax

    term = diffrax.ODETerm(lambda t, state, rates: jnp.stack(flows(state, *rates)))
    arguments = term, diffrax.Tsit5(), 0, 14, 0.25, jnp.array([0.99, 0.01]), (p["beta"], p["gamma"])
    return diffrax.diffeqsolve(*arguments, saveat=diffrax.SaveAt(ts=days)).ys[:, 1]


def infected(rates):
    options = {"t_eval": DAYS, "rtol": 1e-10, "atol": 1e-12}
    return (
        500
        * integrate.solve_ivp(lambda t, s: flows(s, *rates), (0, 14), [0.99, 0.01], **options).y[1]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("solve", "own", "many"),
    [
        (by_odeint, False, False),
        pytest.param(by_odeint, False, True, marks=pytest.mark.slow),
        pytest.param(by_odeint, True, False, marks=pytest.mark.slow),
        pytest.param(by_diffrax, False, False, marks=pytest.mark.slow),
    ],
)
def test_an_epidemic_with_only_reverse_mode_derivatives(solve, own, many):
    def epidemic(p, days):
        cases = pbcm.Poisson(500 * solve(p, days))
        return Density(cases.log_prob, cases.sample) if own else cases

    def best(y):
        def nll(rates):
            return -stats.poisson.logpmf(y, infected(rates)).sum()

        return optimize.minimize(nll, [1.2, 0.3], method="Nelder-Mead", tol=1e-6).fun

    datasets = np.random.default_rng(0).poisson(infected([1.2, 0.3]), (40, 15))
    generous = solve is by_odeint and not own
    model = Model(epidemic, dict.fromkeys(RATES, Interval(0, 100)) if generous else RATES)
    fit = pbcm.fit_many(model, DAYS, datasets) if many else pbcm.fit(model, DAYS, datasets[0])
    assert np.all(fit.ok)
    assert np.ravel(fit.gof)[0] == pytest.approx(best(datasets[0]), abs=1e-4)


def test_what_needs_forward_mode_says_so():
    model = Model(lambda p, days: pbcm.Poisson(500 * by_odeint(p, days)), RATES)
    with pytest.raises(TypeError, match="Fisher information needs forward-mode"):
        pbcm.complexity(0, model, DAYS)
    with pytest.raises(TypeError, match="derivative of a fit needs forward-mode"):
        jax.make_jaxpr(jax.grad(lambda y: pbcm.fit(model, DAYS, y).gof))(DAYS)
