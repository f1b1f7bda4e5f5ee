"""`vmap(fit)` shares one search between its data sets, and each still gets its own optimum."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from small_models import RATE, compilations

import pbcm_jax as pbcm


@pytest.mark.slow
def test_nested_maps_over_data_and_designs():
    counts = np.random.default_rng(0).integers(0, 11, (2, 3, 20))
    trials = np.array([10.0, 40.0])

    def under(n, table):
        return jax.vmap(jax.vmap(lambda k: pbcm.fit(RATE, {"n": n}, k)))(table)

    fits = jax.jit(jax.vmap(under))(trials, counts)
    assert fits.ok.all()
    np.testing.assert_allclose(fits.params["p"], counts / trials[:, None, None], atol=1e-5)


@pytest.mark.slow
def test_a_batch_whose_starts_disagree_gets_a_whole_search():
    def waves(p, design):
        return pbcm.Normal(jnp.stack([p["x"], jnp.sin(p["x"]) * 3]), jnp.array([1, 0.2]))

    rng, grid = np.random.default_rng(0), np.linspace(-20, 20, 400_001)
    datasets = np.c_[rng.uniform(-15, 15, 300), rng.uniform(-3, 3, 300)]
    model = pbcm.Model(waves, {"x": pbcm.Interval(-20, 20)})
    fits = jax.jit(jax.vmap(lambda data: pbcm.fit(model, {}, data)))(datasets)
    best = [np.min((grid - a) ** 2 / 2 + (3 * np.sin(grid) - b) ** 2 / 0.08) for a, b in datasets]
    np.testing.assert_allclose(fits.gof - np.log(2 * np.pi * 0.2), best, atol=1e-4)


def test_a_map_over_designs_compiles_once_without_jit():
    rates = jax.vmap(lambda n: pbcm.fit(RATE, {"n": n}, 5).params["p"])
    rates(np.array([10.0, 20.0]))
    with compilations() as seen:
        np.testing.assert_allclose(rates(np.array([25.0, 50.0])), [0.2, 0.1], atol=1e-5)
    assert seen == []


def test_a_map_over_no_data_sets():
    fits = jax.eval_shape(jax.vmap(lambda k: pbcm.fit(RATE, {"n": 10}, k)), np.zeros(0))
    assert fits.gof.shape == (0,)
