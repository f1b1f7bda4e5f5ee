"""Models that are only JAX simulators, against the exact likelihoods that they happen to have."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import ndtr
from scipy import stats

import pbcm_jax as pbcm
from pbcm_jax import Interval, models

QUIET = {"progress": False}
SPACE = {"slope": Interval(0.1, 3), "middle": Interval(-2, 2)}
DESIGN = {"x": np.linspace(-2, 2, 5), "n": 40}
DATA = np.array([[38, 2], [33, 7], [22, 18], [6, 34], [2, 38]])
BINS = pbcm.TimeBins([0.4, 0.5, 0.6, 0.8, 1.1, 2])


def probit(p, design):
    def trial(key):
        return (
            p["slope"] * (design["x"] - p["middle"]) + jax.random.normal(key, design["x"].shape) > 0
        )

    return pbcm.Simulated(trial, design["n"], 2)


def by_formula(link, name):
    def fn(p, design):
        seen = link(p["slope"] * (design["x"] - p["middle"]))
        return pbcm.Multinomial(design["n"], jnp.stack([1 - seen, seen], axis=-1))

    return pbcm.Model(fn, SPACE, name=name)


PROBIT, EXACT = pbcm.Model(probit, SPACE), by_formula(ndtr, "exact")
CAUCHY = by_formula(lambda z: 0.5 + jnp.arctan(2 * z) / np.pi, "Cauchy")


def assert_as_if_exact(result, simulator, exact, rival, design, nats):
    for g, source in enumerate([simulator, rival]):
        best = pbcm.fit_many(exact, design, pbcm.resimulate(result, source), **QUIET).gof
        errors = result.gof[g, :, 0] - best
        assert np.mean(np.abs(errors) < nats) >= 0.95
        wins, exact_wins = (
            np.mean(own < result.gof[g, :, 1]) for own in (result.gof[g, :, 0], best)
        )
        assert abs(wins - exact_wins) <= max(2 * np.sqrt(wins * (1 - wins) / result.m), 0.01)
        assert (
            np.sqrt(np.mean(errors**2))
            < 2 * result.audit.approximation[simulator.name][source.name]
        )
    assert not result.failed.any()


@pytest.mark.slow
def test_a_probit_simulator_in_an_informed_run(tmp_path):
    result = pbcm.informed(0, [PROBIT, CAUCHY], DESIGN, DATA, m=400, **QUIET)
    assert_as_if_exact(result, PROBIT, EXACT, CAUCHY, DESIGN, 0.1)
    exact = pbcm.fit(EXACT, DESIGN, DATA)
    assert result.observed["probit"].gof == pytest.approx(float(exact.gof), abs=0.1)
    assert "learnt" in str(result)
    assert "neural network" in result.methods()
    result.save(tmp_path / "result")
    assert str(pbcm.load(tmp_path / "result")) == str(result)


@pytest.mark.slow
def test_a_binned_wiener_simulator_in_a_landscape():
    def walk(p, design):
        def trial(key):
            return BINS.outcome(**pbcm.Wiener(**p).sample(key))

        return pbcm.Simulated(trial, design["n"], BINS.outcomes)

    def series(p, design):
        """The large-time series of the CDF (Feller, 1968), for a start in the middle."""
        v, a, k = p["drift"], p["boundary"], jnp.arange(1, 80, 2)[:, None]
        rates = (v**2 + (k * np.pi / a) ** 2) / 2
        times = BINS.edges - p["non_decision"]
        terms = k * (2 - k % 4) * jnp.exp(-rates * times) / rates
        later = 2 * jnp.cosh(v * a / 2) * np.pi / a**2 * terms.sum(axis=0)
        within = jnp.outer(jax.nn.sigmoid(jnp.stack([-v * a, v * a])), -jnp.diff(later, prepend=1))
        return pbcm.Multinomial(design["n"], jnp.append(within.ravel(), later[-1]))

    def lognormal(p, design):
        by = ndtr((jnp.log(BINS.edges - 0.25) - p["mu"]) / p["sigma"])
        within = jnp.outer(jnp.stack([1 - p["p"], p["p"]]), jnp.diff(by, prepend=0))
        return pbcm.Multinomial(design["n"], jnp.append(within.ravel(), 1 - by[-1]))

    space = {
        "drift": Interval(-4, 4),
        "boundary": Interval(0.5, 3),
        "non_decision": Interval(0, 0.39),
    }
    rival = pbcm.Model(
        lognormal, {"p": Interval(0, 1), "mu": Interval(-3, 1), "sigma": Interval(0.2, 2)}
    )
    priors = [
        {"drift": Interval(0, 2), "boundary": Interval(1, 2), "non_decision": Interval(0.2, 0.3)},
        {"p": Interval(0.5, 0.9), "mu": Interval(-1.5, -0.7), "sigma": Interval(0.5, 0.9)},
    ]
    simulator, design = pbcm.Model(walk, space), {"n": 200}
    result = pbcm.uninformed(0, [simulator, rival], design, prior=priors, m=400, **QUIET)
    assert_as_if_exact(result, simulator, pbcm.Model(series, space), rival, design, 0.5)


@pytest.mark.slow
def test_a_fit_within_generous_bounds():
    model = pbcm.Model(probit, {"slope": Interval(0, 1000), "middle": Interval(-500, 500)})
    fit, exact = pbcm.fit(model, DESIGN, DATA), pbcm.fit(EXACT, DESIGN, DATA)
    assert fit.ok
    assert fit.gof == pytest.approx(float(exact.gof), abs=0.1)
    assert fit.params == pytest.approx(jax.tree.map(float, exact.params), abs=0.03)


@pytest.mark.slow
def test_an_error_that_cannot_be_made_harmless_is_told():
    def coin(p, design):
        # Its loops make a trial seem dear, so that the budget is the least.
        def trial(key):
            def again(state):
                return state[0] + 1, jax.random.uniform(key, (), "float32")

            def outer(state):
                return jax.lax.while_loop(lambda s: s[0] < 1, again, state)

            start = 0, jnp.float32(0)
            return jax.lax.while_loop(lambda s: s[0] < 1, outer, start)[1] < p["p"]

        return pbcm.Simulated(trial, design["n"], 2)

    simulator = pbcm.Model(coin, {"p": Interval(0, 1)})
    twin = pbcm.Model(
        lambda p, d: pbcm.Multinomial(d["n"], jnp.stack([1 - p["p"], p["p"]])), simulator.params
    )
    people = {name: ({"n": n}, [0.6 * n, 0.4 * n]) for name, n in [("few", 20), ("many", 50)]}
    with pytest.warns(UserWarning, match="could change the recovery"):
        group = pbcm.informed_group(0, [simulator, twin], people, m=100, **QUIET)
    assert group["few"].audit.doubts
    assert "Caution" in str(group.total.audit)
    assert np.abs(group["many"].delta).max() < 0.1


def test_samples_are_the_simulators_own():
    params, design = {"slope": 1, "middle": 0.3}, DESIGN | {"n": [0, 3, 1001, 50_000, 17]}
    counts = pbcm.simulate(0, PROBIT, params, design)
    np.testing.assert_array_equal(counts.sum(axis=1), design["n"])
    for i in 2, 3:
        assert (
            stats.binomtest(
                int(counts[i, 1]), design["n"][i], float(ndtr(DESIGN["x"][i] - 0.3))
            ).pvalue
            > 1e-3
        )


def test_what_needs_a_likelihood_or_a_gradient_refuses():
    params = {"slope": 1.0, "middle": 0.0}
    for call in [
        lambda: pbcm.complexity(0, PROBIT, DESIGN),
        lambda: pbcm.log_evidence(0, PROBIT, DESIGN, DATA),
        lambda: pbcm.sample_prior(0, PROBIT, DESIGN, "jeffreys"),
        lambda: pbcm.smoothed_recovery(0, [PROBIT, CAUCHY], DESIGN, [params] * 2, m=4),
        lambda: jax.grad(lambda y: pbcm.fit(PROBIT, DESIGN, y).gof)(DATA * 1.0),
    ]:
        with pytest.raises(ValueError, match="has no likelihood"):
            call()
    with pytest.raises(TypeError, match="discrete sample"):
        jax.grad(lambda p: pbcm.simulate(0, PROBIT, p, DESIGN)[0, 0])(params)


@pytest.mark.parametrize(
    ("trial", "message"),
    [
        (lambda p, key: jax.random.poisson(key, p["slope"], (5,)), "none of the outcomes 0 to 1"),
        (lambda p, key: np.random.default_rng().random(5) < p["slope"], "does not use its key"),
        (lambda p, key: jax.random.uniform(key) < p["slope"], "one outcome per cell"),
        (lambda p, key: 1 if jax.random.uniform(key) < p["slope"] else 0, "Python `if`"),
        (lambda p, key: jax.random.uniform(key, (2000, 5)) < p["slope"], "over the limit"),
    ],
)
def test_a_mistake_in_a_trial_is_named(trial, message):
    model = pbcm.Model(lambda p, d: pbcm.Simulated(lambda key: trial(p, key), d["n"], 2), SPACE)
    with pytest.raises((TypeError, ValueError), match=message):
        pbcm.fit(model, {"n": np.full(5, 40)}, DATA)


def test_bins_count_trials_as_numpy_does():
    rng = np.random.default_rng(0)
    choice, rt = rng.integers(-1, 2, 500), rng.uniform(0.1, 2.5, 500).round(1)
    expected = [np.histogram(rt[choice == c] - 1e-9, [0, *BINS.edges])[0] for c in (0, 1)]
    counts = BINS.counts(choice, np.where(choice < 0, np.nan, rt))
    np.testing.assert_array_equal(counts, [*np.ravel(expected), 500 - np.sum(expected)])
    for bad in ([0, 2], [1, 1]), ([0, 1], [0.5, 640]), ([0, 1], [0.5, np.nan]):
        with pytest.raises(ValueError, match="Trial 1"):
            BINS.counts(*bad)
    with pytest.raises(ValueError, match="in seconds"):
        pbcm.TimeBins([400, 800])


@pytest.mark.slow
def test_a_diffusion_that_does_not_collapse_is_wieners():
    params = {"drift": np.array([-0.5, 1.5]), "boundary": 1.5, "start": 0.4, "non_decision": 0.27}
    model = models.collapsing_diffusion(BINS).fix(collapse=0).vary("drift", "side", 2)
    counts = pbcm.simulate(0, model, params, {"n": 20_000, "side": [0, 1]})
    expected = 20_000 * BINS.probabilities(pbcm.Wiener(**params))
    assert np.all(stats.chisquare(counts, expected, axis=1).pvalue > 1e-3)


@pytest.mark.parametrize("name", ["LCA", "collapsing"])
def test_accumulators_agree_with_a_plain_simulation(name):
    rng, n, step = np.random.default_rng(0), 10_000, 0.01 if name == "LCA" else 0.0005
    bins = pbcm.TimeBins([0.4, 0.5, 0.7, 1], 3 if name == "LCA" else 2)
    x, choice, rt = np.zeros((n, bins.choices)), np.full(n, -1), np.full(n, np.nan)
    for time in np.arange(1, 0.8 / step) * step:
        noise = rng.normal(0, step**0.5, x.shape if name == "LCA" else (n, 1))
        if name == "LCA":
            others = x.sum(axis=1, keepdims=True) - x
            x, end = np.maximum(x + ([1, 2, 3] - 2 * x - 3 * others) * step + noise, 0), 1
        else:
            x, end = x + (0.8 * step + noise) * [-1, 1], np.exp(-2 * time)
        done = (choice < 0) & (x.max(axis=1) >= end)
        choice[done], rt[done] = x[done].argmax(axis=1), 0.25 + time - step / 2
    if name == "LCA":
        model = models.leaky_accumulator(bins)
        params = {"inputs": [1, 2, 3], "leak": 2, "inhibition": 3, "threshold": 1}
    else:
        model = models.collapsing_diffusion(bins)
        params = {"drift": 0.8, "boundary": 2, "start": 0.5, "collapse": 2}
    counts = pbcm.simulate(0, model, params | {"non_decision": 0.25}, {"n": n})
    assert stats.chi2_contingency([counts, bins.counts(choice, rt)]).pvalue > 1e-3


@pytest.mark.slow
def test_an_outcome_too_rare_to_learn_is_no_converged_fit():
    model = pbcm.Model(probit, {"slope": Interval(1, 3), "middle": Interval(-1, 1)}, name="sharp")
    design = {"x": np.array([-8, -1, 0, 0.5, 1]), "n": 40}
    usual, lapse = ([[40 - k, k] for k in (first, 4, 20, 30, 36)] for first in (0, 1))
    fits = pbcm.fit_many(model, design, [usual, lapse], **QUIET)
    assert list(fits.status.code) == [pbcm.Status.CONVERGED, pbcm.Status.TOO_RARE]
