"""An edit to anything that a model reads is noticed, by fits and by checkpoints."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from small_models import compilations

import pbcm_jax as pbcm
from pbcm_jax import Interval, Model

SPACE = {"x": Interval(0, 10)}


def estimates(model):
    """From `fit` and from `fit_many`, for data that are all 6."""
    one, many = pbcm.fit(model, {}, [6, 6]), pbcm.fit_many(model, {}, [[6, 6]], progress=False)
    return float(one.params["x"]), float(many.params["x"][0])


def run(model, folder):
    return pbcm.parameter_recovery(0, model, {}, m=8, progress=False, checkpoint=folder)


@pytest.mark.slow
def test_an_array_edited_in_place(precision, tmp_path):
    gains = np.array([2, 2])
    model = Model(lambda p, d: pbcm.Normal(p["x"] * gains, 1), SPACE)
    run(model, tmp_path)
    assert estimates(model) == pytest.approx((3, 3), abs=1e-2)
    gains[:] = 3
    assert estimates(model) == pytest.approx((2, 2), abs=1e-2)
    with pytest.raises(ValueError, match="differs in models"):
        run(model, tmp_path)


def through(callback):
    def fn(p, design):
        gains = jax.pure_callback(callback(), jax.ShapeDtypeStruct((2,), float))
        return pbcm.Normal(p["x"] * gains, 1)

    return Model(fn, SPACE)


@pytest.mark.slow
def test_an_edited_callback(tmp_path):
    settings = {"callback": lambda: np.full(2, 2.0)}
    model = through(lambda: settings["callback"])
    run(model, tmp_path)
    assert estimates(model) == pytest.approx((3, 3), abs=1e-4)

    settings["callback"] = lambda: np.full(2, 2.0)
    with compilations() as seen:
        run(model, tmp_path)  # The same code anew, as in a second process.
    assert seen == []

    settings["callback"] = lambda: np.full(2, 3.0)
    assert estimates(model) == pytest.approx((2, 2), abs=1e-4)
    with pytest.raises(ValueError, match="differs in models"):
        run(model, tmp_path)

    table = np.full(2, 2.0)
    settings["callback"] = lambda: table
    pbcm.parameter_recovery(0, model.fix(x=1), {}, m=1, progress=False, checkpoint=tmp_path / "2")
    table[:] = 3
    with pytest.raises(ValueError, match="differs in models"):
        run(model.fix(x=1), tmp_path / "2")


@pytest.mark.slow
def test_a_callback_that_reads_a_class_and_a_key(tmp_path):
    class Base:
        gain, key = 2.0, jax.random.key(0)

        @staticmethod
        def gains():
            return np.full(2, Settings.gain) if Base.key is not None else unassigned

    class Settings(Base):
        pass

    model = through(lambda: lambda: Settings.gains())
    run(model, tmp_path)
    run(model, tmp_path)
    Base.gain = 3.0
    assert estimates(model) == pytest.approx((2, 2), abs=1e-4)
    with pytest.raises(ValueError, match="differs in models"):
        run(model, tmp_path)
    unassigned = None


@pytest.mark.slow
def test_a_corrected_derivative_rule():
    def model_with(slope):
        @jax.custom_jvp
        def doubled(x):
            return 2 * x

        doubled.defjvps(lambda tangent, _, x: slope * tangent)
        return Model(lambda p, d: pbcm.Normal(jnp.full(2, doubled(p["x"])), 1), SPACE)

    assert not pbcm.fit(model_with(-2.0), {}, [6.1, 6.2]).ok
    fit = pbcm.fit(model_with(2.0), {}, [6.1, 6.2])
    assert fit.ok
    assert fit.params["x"] == pytest.approx(3.075, abs=1e-4)
