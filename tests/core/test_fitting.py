"""Small problems with known answers, including those that break other tools."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, stats
from small_models import LAGS, RATE, RECALL, RETENTION, rate

import pbcm_jax as pbcm
from pbcm_jax import Interval, Model, Status


def test_a_start_on_the_bounds_and_an_unused_parameter():
    model = Model(rate, {"p": Interval(0, 1), "b": Interval(0, 1)})
    fit = pbcm.fit(model, {"n": 10}, 10, start={"p": 0, "b": 1})
    assert (fit.ok, fit.params["p"], fit.gof) == (True, 1, 0)
    assert np.isfinite(fit.params["b"])


@pytest.mark.slow
def test_an_infinite_slope_does_no_harm(precision):
    model = Model(lambda p, n: pbcm.Binomial(n, jnp.sqrt(p["x"])), {"x": Interval(0, 1)})
    none, one = pbcm.fit(model, 10, 0), pbcm.fit(model, 100, 1)
    assert (none.ok, none.params["x"], none.gof) == (True, 0, 0)
    assert one.ok
    assert one.params["x"] == pytest.approx(1e-4, rel=1e-4 if precision == "float64" else 1e-2)


def test_equal_bounds_leave_no_free_parameter():
    for model in Model(rate, {"p": Interval(0.5, 0.5)}), RATE.fix(p=0.5):
        assert model.n_params == 0
        assert pbcm.fit(model, {"n": 10}, 7).gof == pytest.approx(2.143980, abs=1e-6)


def test_a_tiny_gain_among_a_million_trials(precision):
    free, fair = (pbcm.fit(model, {"n": 10**6}, 500_100) for model in (RATE, RATE.fix(p=0.5)))
    assert free.ok
    assert free.params["p"] == pytest.approx(0.5001, abs=2e-6)
    assert fair.gof - free.gof == pytest.approx(0.0200, abs=5e-5)


def test_what_float32_cannot_resolve_fails_and_names_the_flag(float32):
    model = Model(lambda p, d: pbcm.Normal(jnp.full(3, p["x"]), 1e-3), {"x": Interval(0, 1e5)})
    fit = pbcm.fit(model, {}, [54321.001, 54321.002, 54321.006])
    assert not fit.ok
    assert "jax_enable_x64" in str(fit.status)


def test_under_vmap_a_bad_data_set_fails_alone():
    fits = jax.vmap(lambda k: pbcm.fit(RATE, {"n": 10}, k))(jnp.array([7, jnp.nan, 2, 11]))
    assert fits.ok.tolist() == [True, False, True, False]
    assert fits.status[1] == fits.status[3] == Status.INVALID_DATA
    assert fits.params["p"][::2].tolist() == pytest.approx([0.7, 0.2], abs=1e-5)


@pytest.mark.slow
def test_a_descent_that_runs_out_of_steps_says_so():
    fit = pbcm.fit(RETENTION[0], LAGS, RECALL, solver=pbcm.ProjectedNewton(starts=1, max_steps=2))
    assert fit.status == Status.STEP_LIMIT
    assert "max_steps" in str(fit.status)


CLOSED_FORMS = {
    "multinomial": (
        Model(lambda p, d: pbcm.Multinomial(12, p["x"]), {"x": pbcm.Simplex(4)}),
        lambda rng: rng.multinomial(12, [0.6, 0.3, 0.07, 0.03], 50),
        lambda data: data / 12,
    ),
    "categorical": (
        Model(lambda p, d: pbcm.Categorical(jnp.tile(p["x"], (8, 1))), {"x": pbcm.Simplex(3)}),
        lambda rng: rng.integers(0, 3, (50, 8)),
        lambda data: np.mean(data[..., None] == np.arange(3), axis=1),
    ),
    "poisson": (
        Model(
            lambda p, d: pbcm.Poisson(jnp.full(3, p["x"])),
            {"x": Interval(0, np.inf)},
            start={"x": 1},
        ),
        lambda rng: rng.poisson(np.geomspace(0.01, 1e5, 50)[:, None], (50, 3)),
        lambda data: data.mean(axis=1),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_closed_forms(name):
    model, draw, estimate = CLOSED_FORMS[name]
    datasets = draw(np.random.default_rng(0))
    fits, expected = pbcm.fit_many(model, {}, datasets, progress=False), estimate(datasets)
    assert fits.ok.all()
    assert np.any(expected == 0)
    np.testing.assert_allclose(fits.params["x"], expected, rtol=1e-4, atol=1e-8)


def test_a_gof_of_the_users_own_may_have_kinks():
    def absolute_error(distribution, data):
        return jnp.abs(distribution.mean - data).sum()

    model = Model(lambda p, d: pbcm.Normal(jnp.full(7, p["x"]), 1), {"x": Interval(-9, 9)})
    datasets = np.random.default_rng(0).normal(size=(50, 7))
    fits = pbcm.fit_many(model, {}, datasets, gof=absolute_error, progress=False)
    assert fits.ok.all()
    np.testing.assert_allclose(fits.params["x"], np.median(datasets, axis=1), atol=1e-5)


def test_rmsd_is_in_proportions_and_skips_cells_without_trials():
    fit = pbcm.fit(RATE, {"n": [10, 100, 0]}, [2, 60, 0], gof="rmsd")
    assert (fit.params["p"], fit.gof) == pytest.approx((0.4, 0.2), abs=1e-5)


@pytest.mark.slow
def test_a_fit_is_never_worse_than_the_generating_parameters():
    keys = jax.random.split(jax.random.key(0), 100)
    design = {"t": np.array(LAGS["t"], float), "n": 100}

    @jax.jit
    def one(key):
        params = [pbcm.sample_prior(key, model, design) for model in RETENTION]
        found = pbcm.replicate(key, RETENTION, design, params)
        truth = [
            -model.fn(params[g], design).log_prob(found.data[g])
            for g, model in enumerate(RETENTION)
        ]
        return found.ok, jnp.diagonal(found.gof) - jnp.stack(truth)

    ok, excess = map(np.array, zip(*map(one, keys), strict=True))
    assert ok.all()
    assert excess.max() <= 1e-8


def rasch(p, design):
    return pbcm.Binomial(design["n"], jax.nn.sigmoid(p["ability"][:, None] - p["difficulty"]))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [None, optax.sgd(2e-4, momentum=0.9)], ids=["adam", "sgd"])
def test_projected_gradient_fits_hundreds_of_parameters(optimizer):
    people, items = 288, 12
    rng = np.random.default_rng(0)
    counts = rng.binomial(
        5, 1 / (1 + np.exp(rng.normal(size=items) - rng.normal(size=(people, 1))))
    )
    model = Model(rasch, {"ability": Interval(-2, 2, people), "difficulty": Interval(-2, 2, items)})

    def nll(x):
        p = 1 / (1 + np.exp(x[people:] - x[:people, None]))
        slope = 5 * p - counts
        return -stats.binom.logpmf(counts, 5, p).sum(), np.r_[slope.sum(1), -slope.sum(0)]

    options = {"ftol": 0, "gtol": 1e-8}
    best = optimize.minimize(nll, np.zeros(300), jac=True, bounds=[(-2, 2)] * 300, options=options)
    fit = pbcm.fit(model, {"n": 5}, counts, solver=pbcm.ProjectedGradient(optimizer, starts=1))
    assert fit.ok
    assert np.sum(np.abs(best.x) == 2) > 3
    assert fit.gof == pytest.approx(best.fun, abs=1e-4)


@pytest.mark.slow
def test_projected_gradient_agrees_with_the_default_in_a_batch():
    datasets = np.random.default_rng(0).binomial(100, np.divide(RECALL, 100), (40, 6))
    first, second = (
        pbcm.fit_many(RETENTION[0], LAGS, datasets, solver=solver, progress=False)
        for solver in (pbcm.ProjectedGradient(), None)
    )
    assert first.ok.all()
    np.testing.assert_allclose(first.gof, second.gof, atol=1e-4)


def test_data_and_designs_may_be_any_pytree():
    class Blocks:
        def __init__(self, mean, design):
            self.mean, self.shapes = mean, [block.shape for block in design]

        def sample(self, key):
            return (self.mean, self.mean + 2), [jnp.full(s, self.mean) for s in self.shapes]

        def log_prob(self, data):
            return -sum(jnp.sum((x - self.mean) ** 2) for x in jax.tree.leaves(data))

    model, design = (
        Model(lambda p, d: Blocks(p["x"], d), {"x": Interval(0, 9)}),
        [np.ones(2), np.ones(4)],
    )
    for data in pbcm.simulate(-1, model, {"x": 1}, design), [[1, 3], [[1, 1], [1, 1, 1, 1]]]:
        assert pbcm.fit(model, design, data).params["x"] == pytest.approx(1.25, abs=1e-4)


def test_a_gof_gets_choices_as_integers():
    model = CLOSED_FORMS["categorical"][0].fix(x=[0.5, 0.3, 0.2])
    fit = pbcm.fit(model, {}, [0] * 7 + [2], gof=lambda d, y: -d.p[jnp.arange(8), y].sum())
    assert fit.gof == pytest.approx(-3.7)


def test_a_perfect_fit_at_a_kink_converges_in_float32(float32):
    model = Model(rate, {"p": Interval(0, 1, 3)})
    fit = pbcm.fit(model, {"n": 20}, [3, 9, 14], gof=lambda d, y: jnp.abs(d.mean - y).sum())
    assert fit.ok
    assert fit.gof < 1e-4
