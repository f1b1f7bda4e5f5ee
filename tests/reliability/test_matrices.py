"""A model's factorisations are right under every transformation, and cannot deadlock."""

import faulthandler
import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import optimize, stats
from users_own import Density

import pbcm_jax as pbcm

I = pbcm.Interval  # noqa: E741
TIMES = np.linspace(0, 10, 25)


@jax.custom_vjp
def logarithm(a):
    """A stand-in for the log determinant, of which only the rule calls LAPACK."""
    return jnp.trace(a)


logarithm.defvjp(lambda a: (logarithm(a), a), lambda a, slope: (slope * jnp.linalg.inv(a),))
ROUTINES = {
    "a rule of the user's": lambda a: logarithm(a) * a[0],
    "cholesky": lambda a: jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(a), True), a[0] + 1),
    "solve": lambda a: jnp.linalg.solve(a, a[0] + 1) * jnp.linalg.slogdet(a)[1],
    "eigh in a loop": lambda a: jax.lax.map(jnp.linalg.eigvalsh, jnp.stack([a, a @ a])).sum(0),
}


def covariance(size, length, sd, times, xp):
    gaps = (times[:, None] - times) / length
    return size**2 * xp.exp(-(gaps**2) / 2) + sd**2 * xp.eye(len(times))


@pytest.mark.parametrize("routine", ROUTINES)
def test_derivatives_in_a_batch_take_one_matrix_at_a_time(routine):
    def values(length):
        return ROUTINES[routine](covariance(1, length, 0.5, TIMES[:4], jnp))

    def exact(p, design):
        return Density(
            lambda y: -jnp.sum((y - values(p["length"])) ** 2), lambda _: values(p["length"])
        )

    def simulated(length):
        return pbcm.simulate(0, pbcm.Model(exact, {"length": I(0.1, 5)}), {"length": length}, {})

    ours, plain = (
        jax.jit(jax.vmap(jax.value_and_grad(lambda length, fn=fn: fn(length).sum())))
        for fn in (simulated, values)
    )
    lengths = np.linspace(0.5, 2, 7)
    np.testing.assert_allclose(ours(lengths), plain(lengths), rtol=1e-10)
    if jax.__version_info__ < (0, 11, 2):  # Later versions take them one at a time themselves.
        texts = (fn.lower(lengths).as_text() for fn in (ours, plain))
        batched = [bool(re.search(r"@lapack.*\(tensor<7x", text)) for text in texts]
        assert batched == [False, True]


@pytest.mark.slow
def test_a_gaussian_process():
    def process(p, times):
        return dist.MultivariateNormal(0 * times, covariance(*p.values(), times, jnp))

    def nll(logs):
        return -stats.multivariate_normal(cov=covariance(*np.exp(logs), TIMES, np)).logpdf(y)

    model = pbcm.Model(process, {"size": I(0.01, 10), "length": I(0.05, 20), "sd": I(0.01, 5)})
    y = np.random.default_rng(0).multivariate_normal(0 * TIMES, covariance(1, 1.5, 0.3, TIMES, np))
    faulthandler.dump_traceback_later(600, exit=True)  # A deadlock would otherwise never end.
    try:
        fit = pbcm.fit(model, TIMES, y)
    finally:
        faulthandler.cancel_dump_traceback_later()
    assert fit.ok
    assert fit.gof == pytest.approx(optimize.minimize(nll, [0, 0, -1]).fun, abs=1e-6)
