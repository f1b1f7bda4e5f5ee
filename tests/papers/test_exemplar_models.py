"""GCM and GCM-gamma: real data against a SciPy search, and Pitt and Navarro's landscape."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import pbcm_jax as pbcm
from pbcm_jax import models

# Two dimensions, with categories that a diagonal divides.
GRID = {
    "x1": [0, 0, 1, 1, 2, 2, 3, 3],
    "x2": [1, 2, 0, 3, 0, 3, 1, 2],
    "category": [1, 1, 1, 2, 1, 2, 2, 2],
    "trained": 1,
    "n": 40,
}


def numpy_nll(design, k, r):
    """The model written again, as a function of (c, gamma, *w). `k` counts category 1."""
    x = np.column_stack([design[key] for key in design if key.startswith("x")])
    gaps, n = np.abs(x[:, None] - x[None]) ** r, np.asarray(design["n"])
    stored = [np.asarray((design["category"] == c) * design["trained"]) for c in (1, 2)]
    orders = np.log(special.comb(n, k))

    def nll(theta):
        (c, gamma), w = theta[:2], np.abs(theta[2:])
        first, second = (np.exp(-c * (gaps @ w) ** (1 / r)) @ member for member in stored)
        odds = gamma * np.log(first / second)
        return -np.sum(orders + k * special.log_expit(odds) + (n - k) * special.log_expit(-odds))

    return nll


def scipy_search(nll, dimensions, gammas, starts):
    rng = np.random.default_rng(0)
    found = [
        optimize.minimize(
            nll,
            [10 ** rng.uniform(-1.5, 1), rng.uniform(*gammas), *rng.dirichlet([0.5] * dimensions)],
            method="SLSQP",
            bounds=[(0, 10), gammas] + [(0, 1)] * dimensions,
            constraints={"type": "eq", "fun": lambda theta: theta[2:].sum() - 1},
            options={"ftol": 1e-9, "maxiter": 300},
        )
        for _ in range(starts)
    ]
    return min(one.fun for one in found if one.success)


def assert_best(model, design, counts, r, gammas, starts):
    """Each fit's NLL is the true one at its parameters, and SciPy finds no better."""
    fit = pbcm.fit_many(model, design, counts, progress=False)
    assert fit.ok.all()
    ours = np.c_[fit.params["c"], fit.params["gamma"], fit.params["w"]]
    for k, theta, gof in zip(counts, ours, fit.gof, strict=True):
        nll = numpy_nll(design, k, r)
        assert gof == pytest.approx(nll(theta), abs=1e-6)
        assert gof < scipy_search(nll, len(theta) - 2, gammas, starts) + 1e-3


FAMILIES = pytest.mark.parametrize(
    ("family", "gammas"), [(models.gcm, (1, 1)), (models.gcm_gamma, (0, 10))]
)


@pytest.mark.slow
@FAMILIES
def test_kruschke_1993(shared, family, gammas):
    design = pd.read_csv(shared / "kruschke1993" / "stimuli.csv").assign(trained=1, n=8)
    table = pd.read_csv(shared / "kruschke1993" / "counts.csv")
    counts = table.pivot(index="subject", columns="stimulus", values="k_cat1").to_numpy()
    assert_best(family(2), design, counts, 1, gammas, starts=12)


@pytest.mark.slow
@FAMILIES
@pytest.mark.parametrize(("file", "dimensions"), [("exp3_size3.csv", 4), ("exp3_size10.csv", 6)])
def test_shin_and_nosofsky_1992(shared, file, dimensions, family, gammas):
    table = pd.read_csv(shared / "shin_nosofsky1992" / file)
    design = table.filter(regex="^(x|category|trained)").assign(n=table["n_inferred"])
    chose_first = (table["n_inferred"] - table["k_cat2_inferred"]).to_numpy()
    assert_best(family(dimensions, metric="euclidean"), design, [chose_first], 2, gammas, starts=20)


@pytest.mark.slow
def test_the_landscape_of_nested_models():
    pair = [models.gcm(2), models.gcm_gamma(2)]
    result = pbcm.uninformed(0, pair, GRID, m=2000, progress=False)
    assert result.delta.min() > -result.record.tie_tolerance
    nominal, constant, curved = (result.confusion(r).accuracy for r in ("nominal", "aic", "knn"))
    assert constant.value > nominal.value + 4 * np.hypot(constant.se, nominal.se)
    assert curved.value > constant.value - 4 * np.hypot(constant.se, curved.se)
