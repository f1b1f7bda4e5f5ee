import jax.numpy as jnp
import numpy as np
import pytest

import pbcm_jax as pbcm

SPACE = {"mu": pbcm.Interval(-1, 1)}
DATA = np.random.default_rng(0).normal(0.6, 1, (300, 9))


def shifted(p, design):
    return pbcm.Normal(jnp.full(9, p["mu"]), 1)


BY_MEAN = pbcm.Model(shifted, SPACE, fitter=lambda design, data: {"mu": data.mean()})


def test_a_closed_form_is_used_as_it_is_and_the_search_takes_over_outside_the_space():
    fits, means = pbcm.fit_many(BY_MEAN, {}, DATA, progress=False), DATA.mean(axis=1)
    assert fits.ok.all()
    assert np.sum(means > 1) > 10
    np.testing.assert_allclose(fits.params["mu"], means.clip(-1, 1), rtol=0, atol=1e-14)


def test_a_single_fit_uses_it_too():
    for row in DATA[0], DATA[0] + 5:
        fit = pbcm.fit(BY_MEAN, {}, row)
        assert fit.ok
        assert fit.params["mu"] == pytest.approx(min(row.mean(), 1), abs=1e-14)


def test_a_run_overrules_a_fitter_that_misses_the_optimum():
    wrong = pbcm.Model(shifted, SPACE, fitter=lambda design, data: {"mu": data.mean() / 2})
    fits = pbcm.fit_many(wrong, {}, DATA, progress=False)
    np.testing.assert_allclose(fits.params["mu"], DATA.mean(axis=1).clip(-1, 1), atol=1e-4)


def test_a_fitter_must_give_every_parameter():
    with pytest.raises(ValueError, match="fitter's answer .* no value for 'mu'"):
        pbcm.fit(pbcm.Model(shifted, SPACE, fitter=lambda design, data: {}), {}, DATA[0])


def test_a_single_fit_overrules_it_too():
    wrong = pbcm.Model(shifted, SPACE, fitter=lambda design, data: {"mu": data.mean() / 2})
    fit = pbcm.fit(wrong, {}, DATA[0])
    assert fit.ok
    assert fit.params["mu"] == pytest.approx(DATA[0].mean(), abs=1e-4)


@pytest.mark.slow
def test_a_fitter_stands_where_the_gradient_is_no_guide():
    def step(p, design):
        return pbcm.Normal(jnp.arange(9) > p["at"], 0.3)

    def every_place(design, data):
        places = jnp.arange(9) + 0.5
        return {
            "at": places[jnp.argmin(((jnp.arange(9) > places[:, None]) - data) ** 2 @ jnp.ones(9))]
        }

    model = pbcm.Model(step, {"at": pbcm.Interval(0, 9)}, fitter=every_place)
    datasets = (np.arange(9) > 4) + 0.1 * DATA[:40]
    for fit in pbcm.fit(model, {}, datasets[0]), pbcm.fit_many(model, {}, datasets, progress=False):
        assert np.all(fit.ok)
        assert np.all(fit.params["at"] == 4.5)
