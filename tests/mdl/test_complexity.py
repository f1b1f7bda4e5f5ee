import functools
import itertools
import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import pbcm_jax as pbcm
from pbcm_jax import Binomial, Interval, Model, Simplex
from pbcm_jax.core.model.inputs import as_design
from pbcm_jax.models import exponential, factorial_design, fair_coin, flmp, lim, unfair_coin
from pbcm_jax.models import power_exponent as weibull
from pbcm_jax.run.selection.nml import all_datasets

complexity = functools.partial(pbcm.complexity, progress=False)
LN_2PI = math.log(2 * math.pi)
slow = pytest.mark.slow


def assert_near(estimate, expected, *, rounding=0.0, most_se=0.02):
    assert 0 < estimate.se < most_se
    assert estimate.value == pytest.approx(expected, abs=4 * estimate.se + rounding)


def assert_calibrated(estimates, truth):
    z = np.array([(estimate.value - truth) / estimate.se for estimate in estimates])
    assert np.mean(np.abs(z) < 1.96) > 0.95 - 4 * math.sqrt(0.95 * 0.05 / len(z))
    assert abs(z.mean()) < 4 / math.sqrt(len(z))
    assert z.std() == pytest.approx(1, abs=4 / math.sqrt(2 * len(z)))


def binomial_nml(n):
    k = np.arange(n + 1)
    return special.logsumexp(stats.binom.logpmf(k, n, k / n))


def test_fia_of_a_rate_has_calibrated_errors():
    estimates = [complexity(seed, unfair_coin(), {"n": 100}) for seed in range(40)]
    assert_calibrated(estimates, 2.528376)
    assert not estimates[0].caveat
    assert complexity(0, unfair_coin(), {"n": 100}) == estimates[0]


def test_fia_covers_only_the_feasible_set():
    assert_near(complexity(0, unfair_coin(theta=Interval(-1, 2)), {"n": 100}), 2.528376)


@pytest.mark.parametrize(("n", "expected"), [(1, 0.693147), (10, 1.539062), (100, 2.580971)])
def test_nml_of_a_rate_is_exact(n, expected):
    found = complexity(0, unfair_coin(), {"n": n}, method="nml")
    assert (found.value, found.se) == (pytest.approx(expected, abs=1e-6), 0)


def test_a_narrow_range_breaks_fia_but_not_nml():
    narrow = unfair_coin(theta=Interval(0.45, 0.55))
    fia = complexity(0, narrow, {"n": 20})
    assert_near(fia, -1.029, rounding=0.0005)
    assert "too small for FIA" in fia.caveat
    assert complexity(0, narrow, {"n": 20}, method="nml").value == pytest.approx(0.3067, abs=5e-5)
    for method in ("fia", "nml"):
        assert complexity(0, fair_coin(), {"n": 20}, method=method).value == 0


def test_a_positive_fia_is_flagged_if_a_nested_model_would_exceed_it():
    def two_rates(p, design):
        return Binomial(design["n"], jnp.stack([p["wide"], p["narrow"]]))

    model = Model(two_rates, {"wide": Interval(0, 1), "narrow": Interval(0.45, 0.55)})
    fia = complexity(0, model, {"n": [100, 20]})
    assert_near(fia, 2.528376 - 1.029, rounding=0.0005)
    assert "fixing 'narrow' would raise it" in fia.caveat


@pytest.mark.parametrize(
    ("model", "published"), [(exponential(), 8.0817), pytest.param(weibull(), 0.4426, marks=slow)]
)
def test_navarros_volumes(model, published):
    """Independent code gave 8.11 and 0.4427, which sets the allowance."""
    fia = complexity(0, model, {"t": np.arange(1, 9) / 8, "n": 1})
    assert_near(fia, math.log(published) - model.n_params / 2 * LN_2PI, rounding=0.004)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "levels", "unimodal", "expected"),
    [
        (flmp, (2, 8), False, 9.73),
        (lim, (2, 8), False, 2.97),
        pytest.param(flmp, (2, 8), True, 26.31, marks=slow),
        pytest.param(lim, (2, 8), True, 20.13, marks=slow),
        pytest.param(flmp, (5, 5), True, 29.16, marks=slow),
        pytest.param(lim, (5, 5), True, 21.13, marks=slow),
    ],
)
def test_fia_of_flmp_and_lim(model, levels, unimodal, expected):
    built = model(*levels, ordered=not unimodal, identified=not unimodal)
    fia = complexity(0, built, factorial_design(*levels, 24, unimodal=unimodal))
    assert fia.value == pytest.approx(expected, abs=0.1)
    assert fia.se < 0.025


@slow
def test_float32_reaches_the_volume_that_it_cannot_resolve(float32):
    fia = complexity(0, flmp(2, 8), factorial_design(2, 8, 24))
    assert fia.value == pytest.approx(26.31, abs=0.1)


@slow
def test_the_unidentified_2_by_8_model_is_refused():
    with pytest.raises(ValueError, match="singular everywhere, since 'a' and 'b'"):
        complexity(0, flmp(2, 8), factorial_design(2, 8, 24, unimodal=False))


def test_enumeration_lists_each_data_set_once():
    def listed(distribution):
        model = Model(lambda p, design: distribution(p["p"]), {"p": Simplex(3)})
        return sorted(
            np.ravel(each).tolist() for each in all_datasets(model, as_design({}, [model]))
        )

    triples = [list(x) for x in itertools.product(range(5), repeat=3) if sum(x) == 4]
    assert listed(lambda p: pbcm.Multinomial(np.array([4, 0]), p)) == [
        [*triple, 0, 0, 0] for triple in triples
    ]
    pairs = [list(x) for x in itertools.product(range(3), repeat=2)]
    assert listed(lambda p: pbcm.Categorical(jnp.stack([p, p]))) == pairs


@slow
def test_monte_carlo_nml_has_calibrated_errors():
    estimates = [complexity(s, unfair_coin(), {"n": 60_000}, method="nml") for s in range(16)]
    assert_calibrated(estimates, binomial_nml(60_000))


@slow
def test_two_dozen_parameters():
    model = Model(lambda p, design: Binomial(20, p["p"]), {"p": Interval(0, 1, 24)})
    assert_near(complexity(0, model, {}), 12 * math.log(10 * math.pi))
    assert_near(complexity(0, model, {}, method="nml"), 24 * binomial_nml(20), most_se=0.04)


@slow
def test_simulated_scores_serve_a_sequential_model():
    """A response repeats the last with probability p, so the 12 trials are a binomial sample."""

    def sticky(p, design):
        return pbcm.Sequential(
            lambda last, x: pbcm.Categorical(
                jnp.where(jnp.arange(2) == last, p["stay"], 1 - p["stay"])
            ),
            lambda last, x, response, feedback: response,
            0,
            jnp.zeros(12),
        )

    volume = integrate.quad(lambda p: math.sqrt(12 / (p * (1 - p))), 0.1, 0.9)[0]
    fia = complexity(0, Model(sticky, {"stay": Interval(0.1, 0.9)}), {})
    assert_near(fia, math.log(volume) - LN_2PI / 2, most_se=0.04)
    with pytest.raises(ValueError, match="events too rare to simulate"):
        complexity(0, Model(sticky, {"stay": Interval(0, 0.001)}), {})


@pytest.mark.parametrize(
    ("n", "method", "message"),
    [(10, "mdl", "'fia' or 'nml'"), (2.5, "nml", "whole numbers of trials")],
)
def test_bad_arguments(n, method, message):
    with pytest.raises(ValueError, match=message):
        complexity(0, unfair_coin(), {"n": n}, method=method)
