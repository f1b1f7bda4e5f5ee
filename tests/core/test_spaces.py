import jax
import numpy as np
import pytest
from scipy import optimize, stats

import pbcm_jax as pbcm
from pbcm_jax import Interval, Ordered, Simplex

INF = np.inf
SPACES = [
    Interval(-1, 2, 4),
    Interval([0, 0.5, -INF, 0], [1, 0.5, 0, INF]),
    Ordered(0, 1, 4),
    Ordered(0, INF, 4),
    Ordered(-INF, 1, 4),
    Ordered(-INF, INF, 4),
    Simplex(4),
]
POINTS = np.random.default_rng(0).normal(0.4, 1, (40, 4))


def nearest_by_scipy(space, point):
    lower, upper = getattr(space, "lower", 0), getattr(space, "upper", 1)
    constraints = {
        Interval: [],
        Ordered: [optimize.LinearConstraint(np.diff(np.eye(4), axis=0), 0)],
        Simplex: [optimize.LinearConstraint(np.ones(4), 1, 1)],
    }[type(space)]
    return optimize.minimize(
        lambda x: np.sum((x - point) ** 2),
        np.full(4, 0.25),
        jac=lambda x: 2 * (x - point),
        method="SLSQP",
        bounds=optimize.Bounds(np.broadcast_to(lower, 4), np.broadcast_to(upper, 4)),
        constraints=constraints,
        tol=1e-14,
    ).x


@pytest.mark.parametrize("space", SPACES, ids=repr)
def test_projections_are_feasible_idempotent_and_nearest(space):
    project = jax.jit(jax.vmap(space.project))
    projected = np.asarray(project(POINTS))
    assert all(space.contains(point) for point in projected)
    np.testing.assert_allclose(project(projected), projected, atol=1e-14)
    np.testing.assert_allclose(projected, [nearest_by_scipy(space, p) for p in POINTS], atol=1e-6)


@pytest.mark.slow
def test_a_fit_in_a_mixture_of_spaces_is_the_projection_onto_each(precision):
    spaces = {f"p{i}": space for i, space in enumerate(SPACES)}
    model = pbcm.Model(
        lambda p, design: pbcm.Normal([p[name] for name in spaces], 1),
        spaces,
        start={name: [0.1, 0.5, 0, 0.4] if name == "p1" else 0.25 for name in spaces},
    )
    datasets = np.random.default_rng(1).normal(0.4, 1, (40, len(SPACES), 4))
    fits = pbcm.fit_many(model, {}, datasets, progress=False)
    assert fits.ok.all()
    assert model.n_params == 26
    for i, (name, space) in enumerate(spaces.items()):
        expected = [nearest_by_scipy(space, point) for point in datasets[:, i]]
        tolerance = 1e-4 if precision == "float64" else 1e-2
        np.testing.assert_allclose(fits.params[name], expected, atol=tolerance)
    ties = np.diff([nearest_by_scipy(SPACES[2], point) for point in datasets[:, 2]]) < 1e-9
    assert ties.sum() > 20
    assert np.all(np.diff(fits.params["p2"])[ties] == 0)


def test_uniform_draws_have_the_right_marginals():
    shares = np.random.default_rng(0).random((4000, 5))
    ordered = jax.vmap(Ordered(0, 1, 4).spread)(shares)
    simplex = jax.vmap(Simplex(5).spread)(shares)
    for i in range(4):
        assert stats.kstest(ordered[:, i], stats.beta(i + 1, 4 - i).cdf).pvalue > 1e-4
        assert stats.kstest(simplex[:, i], stats.beta(1, 4).cdf).pvalue > 1e-4
