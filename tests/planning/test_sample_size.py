import math

import matplotlib.pyplot as plt
import numpy as np
import pytest
from problems_for_planning import DESIGN, MODELS, PRIOR, exact_recovery, noisy
from scipy.stats import binom, norm
from small_models import RATE

import pbcm_jax as pbcm


def search(key=0, models=MODELS, design_for=lambda n: DESIGN | {"n": n}, **options):
    options = {"prior": PRIOR, "target": 0.9, "progress": False} | options
    return pbcm.sample_size(key, models, design_for, **options)


def exact_size(target):
    return 100 * (norm.ppf(target) / norm.ppf(exact_recovery(DESIGN))) ** 2


@pytest.mark.slow
@pytest.mark.parametrize("target", [0.6, 0.9, 0.99])
def test_finds_the_closed_form(target):
    n = search(target=target)
    assert isinstance(n, pbcm.Estimate)
    assert abs(n.value - exact_size(target)) < 4 * n.se + 1
    assert n.se < 0.25 * exact_size(target)
    assert all(n.confirmation[i, i] + 2 * n.confirmation.se[i, i] >= target for i in range(2))
    assert f"n = {int(n):,} ±" in str(n)
    assert pbcm.plot.power(n).lines[-1].get_xdata()[0] == int(n)
    plt.close("all")


@pytest.mark.slow
def test_small_answers_are_exact():
    # Recovery is 0.841 at n = 1, 0.921 at 2 and 0.958 at 3.
    def design_for(n):
        return DESIGN | {"n": 100 * n}

    assert [int(search(design_for=design_for, target=t)) for t in (0.8, 0.88, 0.94)] == [1, 2, 3]


@pytest.mark.slow
def test_errors_are_calibrated():
    found = [search(key, m=1000) for key in range(40)]
    z = np.array([(n.value - math.ceil(exact_size(0.9))) / n.se for n in found])
    assert 0.55 < np.sqrt(np.mean(z**2)) < 1.5


@pytest.mark.slow
def test_a_nested_model_is_out_of_reach_under_the_nominal_rule():
    def free(p, design):
        return noisy(p["level"] + p["rise"] * design["x"], design)

    models = [MODELS[0], pbcm.Model(free, MODELS[0].params | {"rise": pbcm.Interval(-50, 50)})]
    prior = [PRIOR, PRIOR | {"rise": 1}]
    with pytest.raises(pbcm.TargetNotReached, match=r"cannot be reached.*flat is rec") as error:
        search(models=models, prior=prior)
    assert max(error.value.curve) == 10**6

    # A penalty of 3 nats keeps the nested model while the squared z of the rise is below 6.
    n = search(models=models, prior=prior, rule=[0, 3])
    assert abs(n.value - 16 * (math.sqrt(6) + norm.ppf(0.9)) ** 2) < 4 * n.se + 1


def test_n_max_is_respected():
    with pytest.raises(pbcm.TargetNotReached, match="up to 50,"):
        search(n_max=50)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": 95}, "target must be a probability"),
        ({"target": 0.999}, "m must be a whole number of at least 10,000"),
        ({"design_for": DESIGN}, "design_for must be a function"),
        ({"n_min": 10, "n_max": 5}, "n_min <= n_max"),
        ({"rule": [1, 2, 3]}, "one finite penalty for each"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        search(**options)


def test_the_first_tooth_of_a_sawtooth():
    def exact(n):
        fair, bent = (binom.pmf(np.arange(n + 1), n, p) for p in (0.5, 0.7))
        return min(fair[fair > bent].sum(), bent[bent > fair].sum())

    # Recovery passes 0.908 at n = 44, and falls short again at 45.
    first = next(n for n in range(1, 99) if exact(n) >= 0.908)
    assert exact(first + 1) < 0.908
    coins = [RATE.fix(p=0.5), RATE.fix(p=0.7)]
    n = search(0, coins, lambda n: {"n": n}, prior="uniform", target=0.908, m=60_000)
    assert int(n) == first
    assert "sawtooth" in n.caveat
