"""Each built-in model predicts what its formula says, and refuses what it cannot mean."""

import itertools

import jax
import numpy as np
import pytest

import pbcm_jax as pbcm
from pbcm_jax import models
from pbcm_jax.core.model.inputs import as_design

T = np.array([0, 0.5, 2, 30])
MS = np.array([100, 320, 350, 2000])
DELAYS, TIMES = {"t": T, "n": 10}, {"t_ms": MS, "sd": 0.1}
A, B = np.array([0.1, 0.7]), np.array([0.2, 0.6, 0.9])
CELL_A, CELL_B, CELLS = np.repeat(A, 3), np.tile(B, 2), models.factorial_design(2, 3, 10)
BIMODAL = models.factorial_design(2, 3, 10, unimodal=False)


def predicted(model, params, design):
    """The distribution's p or, for a normal, its mean."""

    def predict(params, design):
        distribution = model.distribution(params, design)
        return distribution.p if hasattr(distribution, "p") else distribution.mean

    return jax.jit(predict)(model.checked(params, "params"), as_design(design, [model]))


@pytest.mark.parametrize(
    ("model", "params", "design", "expected"),
    [
        (models.exponential(), {"a": 0.9, "b": 0.2}, DELAYS, 0.9 * np.exp(-0.2 * T)),
        (models.power(), {"a": 0.9, "b": 0.5}, DELAYS | {"t": T + 1}, 0.9 / np.sqrt(T + 1)),
        (models.hyperbolic(), {"a": 3, "b": 0.5}, DELAYS, 3 / (3 + np.sqrt(T))),
        (models.power_exponent(), {"a": 0.9, "b": 2, "c": 0.5}, DELAYS, 0.9 * np.exp(-2 * T**0.5)),
        (
            models.sum_of_exponentials(),
            {"a": [0.4, 0.3, 0.2, 0.1], "b": [0.1, 2]},
            DELAYS,
            0.4 * np.exp(-0.1 * T) + 0.3 * np.exp(-2 * T) + 0.2,
        ),
        (
            models.sat_exponential(),
            {"A": 3, "R": 200, "I": 320},
            TIMES,
            [0, 0, *(3 - 3 * np.exp(-(MS[2:] - 320) / 200))],
        ),
        (
            models.sat_diffusion(),
            {"A": 3, "V": 200, "I": 320},
            TIMES,
            [0, 0, *(3 / np.sqrt(1 + 200 / (MS[2:] - 320)))],
        ),
        (
            models.flmp(2, 3),
            {"a": A, "b": B},
            CELLS,
            [*(1 / (1 + (1 / CELL_A - 1) * (1 / CELL_B - 1))), *A, *B],
        ),
        (models.lim(2, 3), {"a": A, "b": B}, CELLS, [*(CELL_A + CELL_B) / 2, *A, *B]),
        (
            models.weighted_average(2, 3),
            {"a": A, "b": B, "w": 0.25},
            CELLS,
            [*(0.25 * CELL_A + 0.75 * CELL_B), *A, *B],
        ),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_formulas(model, params, design, expected, precision):
    np.testing.assert_allclose(predicted(model, params, design), expected, rtol=1e-5)


@pytest.mark.parametrize(("metric", "r"), [("city-block", 1), ("euclidean", 2)])
def test_gcm_with_three_categories_a_bias_and_unequal_training(metric, r, precision):
    x, w, b = np.random.default_rng(0).normal(size=(6, 3)), [0.2, 0.5, 0.3], [0.5, 0.3, 0.2]
    category, trained = [1, 1, 2, 3, 3, 0], [1, 5, 1, 1, 0, 0]
    support = np.zeros((6, 3))
    for i, j in itertools.product(range(6), range(4)):
        distance = np.sum(w * np.abs(x[i] - x[j]) ** r) ** (1 / r)
        support[i, category[j] - 1] += trained[j] * np.exp(-1.5 * distance)
    support = support**2 * b

    design = {"x1": x[:, 0], "x2": x[:, 1], "x3": x[:, 2], "n": 9}
    design |= {"category": category, "trained": trained}
    model = models.gcm_gamma(3, 3, metric=metric, bias=True)
    p = predicted(model, {"c": 1.5, "w": w, "gamma": 2, "b": b}, design)
    np.testing.assert_allclose(p, support / support.sum(axis=1, keepdims=True), rtol=1e-4)


def test_free_parameters_are_counted():
    counts = {
        0: [models.fair_coin()],
        1: [models.unfair_coin(), models.unit_normal(), models.gcm(1)],
        2: [models.normal(), models.gcm(2), models.gcm(2, 3)],
        3: [models.gcm_gamma(2), models.gcm(2, bias=True), models.sat_diffusion()],
        4: [models.sat_diffusion(sd=pbcm.Interval(0.01, 1))],
        5: [models.sum_of_exponentials()],
        9: [
            family(2, 8, ordered=ordered, identified=True)
            for family in (models.flmp, models.lim)
            for ordered in (False, True)
        ],
        10: [models.flmp(2, 8), models.lim(5, 5, ordered=True)],
        11: [models.weighted_average(5, 5)],
    }
    for count, group in counts.items():
        assert [model.n_params for model in group] == [count] * len(group)


@pytest.mark.slow
@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("family", [models.flmp, models.lim])
def test_an_identified_form_has_the_same_data_patterns(family, ordered):
    full, identified = (family(2, 3, ordered=ordered, identified=flag) for flag in (False, True))
    design = BIMODAL | {"n": np.full(6, 30)}
    data = np.random.default_rng(0).integers(1, 30, (30, 6))  # Most are far from either model.
    fits = [pbcm.fit_many(model, design, data, progress=False) for model in (full, identified)]
    assert all(fit.ok.all() for fit in fits)
    assert fits[1].gof == pytest.approx(fits[0].gof, abs=1e-3)


def test_the_sum_of_exponentials_stays_a_probability_at_zero_delay(precision):
    model, weights = models.sum_of_exponentials(), np.random.default_rng(0).dirichlet([1] * 3, 500)

    def start(a):
        return model.distribution({"a": a, "b": np.ones(2)}, {"t": 0.0, "n": 1.0}).p

    assert jax.jit(jax.vmap(start))(np.c_[weights, np.zeros(500)]).max() == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: models.flmp(0, 5), "at least 1"),
        (lambda: models.lim(1, 5, identified=True), "at least 2"),
        (lambda: models.factorial_design(2, 2, [24, 24]), "one number, or 8"),
        (lambda: models.gcm(2, 1), "categories must be"),
        (lambda: models.gcm(2, metric="manhattan"), "'city-block' or 'euclidean'"),
        (lambda: models.sum_of_exponentials(b=pbcm.Interval(0, 1)), "two rates"),
        (lambda: models.power(a=(0, 2)), "Interval"),
        (lambda: pbcm.simulate(0, models.normal(), {"mu": 0, "sigma": 1}, {"trial": 9}), "arange"),
        (lambda: pbcm.fit(models.gcm(1), {"x1": [0], "x2": [0]}, [0]), "Raise dimensions"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


EXEMPLARS = {"x1": [0, 1, 2], "category": [1, 2, 2], "trained": 1, "n": 10}


@pytest.mark.parametrize(
    ("model", "design", "message"),
    [
        (models.flmp(2, 2), CELLS, "'visual'.* holds 3.* has 2 levels"),
        (models.weighted_average(1, 3).fix(w=0.3), CELLS, "'auditory'.* holds 2"),
        (models.lim(2, 2, identified=True), BIMODAL, "'visual'.* holds 3.* has 2 levels"),
        (models.flmp(2, 3, identified=True), CELLS, "unimodal cells"),
        (models.lim(2, 3, identified=True), CELLS, "unimodal cells"),
        (models.gcm(1), EXEMPLARS | {"category": [0, 1, 1]}, "Number them from 1"),
        (models.gcm_gamma(1, 3), EXEMPLARS, "needs each of 1 to 3"),
        (models.gcm(1), EXEMPLARS | {"trained": [1, 1, np.nan]}, "'trained'.* missing"),
        (models.power(), DELAYS, r"t \+ 1"),
        (models.hyperbolic(), DELAYS | {"t": T - 1}, "negative"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_design_that_the_model_cannot_take_is_named(model, design, message):
    with pytest.raises(ValueError, match=message):
        pbcm.sample_prior(0, model, design)
