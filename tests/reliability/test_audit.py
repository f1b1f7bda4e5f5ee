"""A run finds narrow optima, or says how often it may have missed them."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from small_models import RATE, assert_identical

import pbcm_jax as pbcm
from pbcm_jax import Interval, Model


def bump(p, design):
    peak = jnp.exp(-(((p["x"] - design["centre"]) / design["width"]) ** 2))
    return pbcm.Binomial(100, 0.3 + 0.1 * p["x"] + 0.4 * peak)


def steady(p, design):
    return pbcm.Binomial(100, p["p"])


NEAR_THE_RIVAL = Interval(0.6, 0.8)
MODELS = [Model(bump, {"x": Interval(0, 1)}), Model(steady, RATE.params).fix(p=0.6)]


def run(centre, width=0.004, prior=NEAR_THE_RIVAL, **settings):
    design = {"centre": centre, "width": width}
    settings = {"prior": [{"x": prior}, {}], "m": 400, "progress": False} | settings
    return pbcm.uninformed(0, MODELS, design, **settings)


def missed(result, centre, width=0.004):
    """Which fits of the bump are worse than a fine grid's. The fixed rival's GOF gives the data."""
    counts = np.arange(101)
    by_count = -stats.binom.logpmf(counts, 100, 0.6)
    data = np.abs(result.gof[..., 1, None] - by_count).argmin(axis=-1)
    x = np.r_[np.linspace(0, 1, 2001), centre + width * np.linspace(-3, 3, 2001)]
    p = 0.3 + 0.1 * x + 0.4 * np.exp(-(((x - centre) / width) ** 2))
    return (
        result.gof[..., 0] > -stats.binom.logpmf(counts[:, None], 100, p).max(axis=1)[data] + 1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("centre", [0.13, 0.33, 0.57, 0.83])
def test_a_narrow_optimum_is_found(centre):
    result = run(centre)
    assert not result.failed.any()
    assert missed(result, centre).mean() <= min(0.002, result.audit.miss_bound["bump"])


@pytest.mark.slow
@pytest.mark.parametrize("centre", [0.13, 0.33, 0.57, 0.83])
def test_the_bound_covers_the_misses_of_too_few_starts(centre):
    result = run(centre, 0.0004, solver=pbcm.ProjectedNewton(starts=1))
    assert missed(result, centre, 0.0004).mean() <= result.audit.miss_bound["bump"]


@pytest.mark.slow
def test_a_missed_optimum_is_flagged_and_the_effort_rises(tmp_path):
    # No start lands on a needle this fine, but the bump's own data are generated on it.
    needle = {"centre": 0.3712, "width": 1e-10}
    on_it = Interval(0.3712 - 1e-10, 0.3712 + 1e-10)
    result = run(**needle, prior=on_it, checkpoint=tmp_path)
    assert result.audit.raised == {"bump": 1}
    assert result.audit.starts["bump"] > 1
    assert "the run was repeated" in str(result.audit)
    # What the check found on the bump's own data has helped the fits to its rival's.
    assert not missed(result, **needle).any()

    for part in sorted(tmp_path.iterdir())[1:]:
        part.unlink()
    assert_identical(result, run(**needle, prior=on_it, checkpoint=tmp_path))


def test_a_loose_tolerance_does_not_merge_optima_three_nats_apart():
    def two_wells(p, design):
        return pbcm.Normal(jnp.stack([p["x"] ** 2, p["x"]]), jnp.array([0.1, 0.82]))

    model = Model(two_wells, {"x": Interval(-2, 2)})
    rng = np.random.default_rng(0)
    datasets = np.c_[rng.normal(1, 0.05, 600), rng.choice([-1, 1], 600)]
    solver = pbcm.ProjectedNewton(tolerance=1e-4)
    fits = pbcm.fit_many(model, {}, datasets, solver=solver, progress=False)
    assert fits.ok.all()
    np.testing.assert_array_equal(np.sign(fits.params["x"]), datasets[:, 1])
    result = pbcm.parameter_recovery(
        0, model, {}, prior={"x": 1}, m=10, solver=solver, progress=False
    )
    assert result.audit.starts["two_wells"] > 1
