"""Published fits of the retention functions to real data."""

import numpy as np
import pandas as pd
import pytest

import pbcm_jax as pbcm
from pbcm_jax import models


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "nll", "a", "b"),
    [(models.power, 26.726, 0.953, 0.498), (models.exponential, 18.666, 1.070, 0.131)],
)
def test_murdock_as_fitted_by_myung_2003(family, nll, a, b):
    design, recalled = {"t": [1, 3, 6, 9, 12, 18], "n": 100}, [94, 77, 40, 26, 24, 16]
    fit = pbcm.fit_many(family(a=pbcm.Interval(0, 2)), design, [recalled], progress=False)
    assert fit.ok.all()
    assert (*fit.gof, *fit.params["a"], *fit.params["b"]) == pytest.approx((nll, a, b), abs=0.0005)


# Table 1 of Navarro, Pitt and Myung (2004), and SciPy's fits to the counts used here. They differ
# by up to 4 nats, as that paper does not say how it made counts and delays of the published data.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "published", "scipy"),
    [
        (models.exponential, [561, 565, 534], [562, 566, 535]),
        (models.hyperbolic, [228, 213, 194], [227.8, 213.0, 194.8]),
        (models.power_exponent, [296, 288, 267], [297, 289, 267]),
        (models.sum_of_exponentials, [162, 143, 133], [161, 142, 129]),
    ],
)
def test_rubin_1999_recall(shared, family, published, scipy):
    table = pd.read_csv(shared / "rubin1999_recall" / "recall.csv")
    recall = table.pivot(index="condition", columns="lag", values="p")
    counts = np.round(900 * recall.loc[["matched", "white", "random"]].to_numpy())
    fit = pbcm.fit_many(family(), {"t": recall.columns + 1, "n": 900}, counts, progress=False)
    assert fit.ok.all()
    assert fit.gof == pytest.approx(scipy, abs=0.5 if isinstance(scipy[0], int) else 0.05)
    assert fit.gof == pytest.approx(published, abs=4.5)
