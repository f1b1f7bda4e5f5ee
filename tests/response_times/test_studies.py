"""Fits, runs, checks and figures on choices with times."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import optimize

import pbcm_jax as pbcm
from pbcm_jax import Interval, models

DESIGN = {"side": np.arange(120) % 2, "mask": np.arange(120) < 116}
DIFFUSION = models.diffusion().vary("drift", "side", 2)
TRUTH = {"drift": np.array([-1.0, 1.8]), "boundary": 1.4, "start": 0.45, "non_decision": 0.3}


@pytest.fixture(scope="module")
def data():
    data = pbcm.simulate(0, DIFFUSION, TRUTH, DESIGN)
    return {key: np.where(DESIGN["mask"], values, np.nan) for key, values in data.items()}


@pytest.fixture(scope="module")
def result(data):
    rival = DIFFUSION.fix(start=0.5)
    return pbcm.informed(0, [DIFFUSION, rival], DESIGN, data, m=100, progress=False)


def g2_at(params, data):
    total = 0
    for side, code in np.ndindex(2, 2):
        rows = DESIGN["mask"] & (DESIGN["side"] == side)
        own = data["rt"][rows & (data["choice"] == code)]
        edges = np.full(6, np.inf)
        if len(own) >= 10:
            edges[:5] = np.quantile(own, [0.1, 0.3, 0.5, 0.7, 0.9])
        x = np.array([params["drift"][side], *(params[name] for name in [*TRUTH][1:])])
        observed = np.diff((own <= edges[:, None]).sum(axis=1), prepend=0)
        expected, seen = rows.sum() * np.diff(cdf(x, code, edges), prepend=0), observed > 0
        total += 2 * observed[seen] @ np.log(observed[seen] / expected[seen])
    return total


@jax.jit
def cdf(x, code, rt):
    return pbcm.Wiener(*x).cdf(code, rt)


def test_the_quantile_g2_is_the_literatures(data):
    rounded = data | {"rt": data["rt"].round(2)}  # With ties, as real times have.
    found = jax.jit(
        lambda: pbcm.QuantileG2("side", 2)(DIFFUSION.fn(TRUTH, DESIGN), rounded, DESIGN)
    )()
    assert found == pytest.approx(g2_at(TRUTH, rounded), rel=1e-9)


def test_the_quantile_g2_needs_every_condition(data):
    with pytest.raises(ValueError, match="Name every key of the design that the model reads"):
        pbcm.fit(DIFFUSION, DESIGN, data, gof=pbcm.QuantileG2())


@pytest.mark.long
def test_a_fit_by_the_quantile_g2(data):
    gof, solver = pbcm.QuantileG2("side", 2), pbcm.ProjectedNewton(starts=8)
    fit = pbcm.fit(DIFFUSION, DESIGN, data, gof=gof, solver=solver)

    def loss(x):
        return g2_at(dict(zip(TRUTH, [x[:2], *x[2:]], strict=True)), data)

    best = optimize.minimize(loss, np.hstack([*TRUTH.values()]), method="Nelder-Mead", tol=1e-7)
    assert fit.ok
    assert fit.gof == pytest.approx(best.fun, abs=1e-4)


@pytest.mark.slow
def test_the_default_informed_run(result, data):
    assert not result.failed.any()
    assert result.record.n_trials == 116
    generating, fitted = (x[DIFFUSION.name] for x in (result.generating, result.fitted))
    # Across conditions, resampling would pull both drifts to their mean.
    estimate = result.observed[DIFFUSION.name].params["drift"]
    np.testing.assert_allclose(generating["drift"].mean(axis=0), estimate, atol=0.15)
    errors = fitted[DIFFUSION.name]["drift"] - generating["drift"]
    np.testing.assert_allclose(generating["drift"].std(axis=0), errors.std(axis=0), rtol=0.35)

    check = pbcm.predictive_check(result, DIFFUSION, pbcm.QuantileG2("side", 2))
    assert check.observed == pytest.approx(g2_at(result.observed[DIFFUSION.name].params, data))
    last = jax.tree.map(
        lambda a: a[-1], (fitted[DIFFUSION.name], pbcm.resimulate(result, DIFFUSION))
    )
    assert check.values[-1] == pytest.approx(g2_at(*last))


@pytest.mark.slow
def test_the_quantile_probability_plot_of_a_saved_result(result, data, tmp_path):
    result.save(tmp_path / "run.npz")
    ax = pbcm.plot.quantiles(pbcm.load(tmp_path / "run.npz"), by="side")
    ax.figure.canvas.draw()
    plt.close(ax.figure)
    rows = DESIGN["mask"] & (DESIGN["side"] == 1)
    times = data["rt"][rows & (data["choice"] == 1)]
    assert ax.lines[1].get_xydata()[-3] == pytest.approx([len(times) / 58, np.median(times)])
    share, median = ax.lines[4].get_xydata()[-1]  # The first model's likeliest choice.
    fit = result.observed[DIFFUSION.name].params
    x = np.array([fit["drift"][1], *(fit[name] for name in [*TRUTH][1:])])
    np.testing.assert_allclose(
        cdf(x, 1, np.array([median, np.inf])), [share / 2, share], atol=0.015
    )


class Readings:
    """A user's own distribution of independent trials."""

    def __init__(self, mean):
        self.mean = mean

    def sample(self, key):
        return self.mean + jax.random.normal(key, self.mean.shape)

    def log_prob(self, values):
        return jax.scipy.stats.norm.logpdf(values, self.mean)

    def conditions(self):
        return jnp.column_stack([jnp.ones_like(self.mean), self.mean])


def test_trials_are_resampled_within_the_designs_conditions():
    model = pbcm.Model(lambda p, d: Readings(p["slope"] * d["x"]), {"slope": Interval(-9, 9)})
    pair, trial = [model, model.fix(slope=0)], np.arange(24)
    design = {"x": 1 + trial % 2, "room": trial // 12, "trial": trial}
    values = design["x"] * 0.7 + design["room"]  # Only a mixed-up resample could differ from them.
    result = pbcm.informed(0, pair, design, values, m=40, progress=False)
    slopes = result.generating[model.name]["slope"]
    np.testing.assert_allclose(slopes, values @ design["x"] / np.sum(design["x"] ** 2), atol=1e-4)

    # In cells of six, the variance of a mean is only right if one trial is left out first.
    values = values + np.tile(np.repeat([-1, 0, 1, 0, 1, -1], 2), 2)
    slopes = pbcm.informed(0, pair, design, values, m=4000, progress=False).generating[model.name]
    assert slopes["slope"].var() == pytest.approx(0.8 / np.sum(design["x"] ** 2), rel=0.08)

    with pytest.raises(ValueError, match="under a regression.*uncertainty='parametric'"):
        pbcm.informed(0, pair, design | {"x": trial}, values)


@pytest.mark.slow
def test_a_learner_whose_values_drive_a_diffusion():
    def learner(p, design):
        def respond(values, x):
            return pbcm.Wiener(p["gain"] * (values[1] - values[0]), p["boundary"], 0.5, p["delay"])

        def update(values, x, response, reward):
            arm = response["choice"]
            return values.at[arm].add(p["rate"] * (reward - values[arm]))

        def feedback(key, x, response):
            return jax.random.bernoulli(key, x[response["choice"]]).astype(float)

        return pbcm.Sequential(respond, update, jnp.full(2, 0.5), design, feedback=feedback)

    bounds = {"rate": (0, 1), "gain": (0, 20), "boundary": (0.3, 5), "delay": (0, 1)}
    model = pbcm.Model(learner, {name: Interval(*pair) for name, pair in bounds.items()})
    design = np.tile(np.repeat([[0.8, 0.2], [0.2, 0.8]], 25, axis=0), (4, 1))
    truth = dict(zip(bounds, [0.3, 3, 1.5, 0.3], strict=True))
    data = jax.device_get(pbcm.simulate(0, model, truth, design))
    choice, rt = data["response"]["choice"], data["response"]["rt"]
    density = jax.jit(lambda v, a, t0: pbcm.Wiener(v, a, 0.5, t0).log_density(choice, rt).sum())

    def nll(x):
        values, drifts = [0.5, 0.5], []
        for arm, reward in zip(choice, data["feedback"], strict=True):
            drifts.append(x[1] * (values[1] - values[0]))
            values[arm] += x[0] * (reward - values[arm])
        return -float(density(np.array(drifts), *x[2:]))

    fit = pbcm.fit(model, design, data)
    best = optimize.minimize(nll, [*truth.values()], method="Nelder-Mead", tol=1e-8)
    assert fit.ok
    assert fit.gof == pytest.approx(best.fun, abs=1e-5)
    np.testing.assert_allclose([fit.params[name] for name in truth], [*truth.values()], rtol=0.35)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("rt", -0.2, r"\['rt'\]\[3\] is -0.2, which is not above 0"),
        ("rt", np.nan, "missing"),
        ("choice", 2, r"none of the choices \[0, 1\]"),
        ("choice", -1, "needs a deadline"),
        (None, None, "looks like milliseconds"),
    ],
)
def test_impossible_data_are_named(data, key, value, message):
    bad = {name: values.copy() for name, values in data.items()}
    if key:
        bad[key][3] = value
    else:
        bad["rt"] *= 1000
    with pytest.raises(ValueError, match=message):
        pbcm.informed(0, [DIFFUSION, models.lba()], DESIGN, bad)


def test_a_deadline_in_milliseconds_is_refused(data):
    with pytest.raises(ValueError, match="deadline that looks like milliseconds"):
        pbcm.fit_many(DIFFUSION, DESIGN | {"deadline": 3000}, jax.tree.map(lambda a: a[None], data))


@pytest.mark.parametrize(("varied", "other"), [("start_range", "gap"), ("gap", "start_range")])
def test_an_lba_parameter_varies_while_another_has_a_value_for_each_accumulator(varied, other):
    model = models.lba(**{other: Interval(0.1, 5, 2)}).vary(varied, "side", 2)
    by_side, each = np.array([0.4, 0.9]), np.array([0.5, 0.7])
    params = {"drifts": [1, 2], "non_decision": 0.2, varied: by_side, other: each}
    by_trial = by_side[DESIGN["side"], None]
    start = by_trial if varied == "start_range" else each[None]
    expected = pbcm.LBA([1, 2], start, by_trial + each, 0.2, mask=DESIGN["mask"])
    np.testing.assert_allclose(
        pbcm.simulate(0, model, params, DESIGN)["rt"], expected.sample(jax.random.key(0))["rt"]
    )
