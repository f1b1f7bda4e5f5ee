"""Data that a model cannot produce are a loss for it, and no failure."""

import io

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pytest

import pbcm_jax as pbcm
from pbcm_jax import Interval, Model, Status


def strict(p, x):
    return pbcm.Binomial(20, jnp.minimum(1, p["a"] * x))


def lapsing(p, x):
    return pbcm.Binomial(20, p["lapse"] / 2 + (1 - p["lapse"]) * jnp.minimum(1, p["a"] * x))


X, POSSIBLE, IMPOSSIBLE = [0, 1, 2, 3], [0, 5, 9, 16], [2, 5, 9, 16]
MODELS = [
    Model(strict, {"a": Interval(0, 1)}),
    Model(lapsing, {"a": Interval(0, 1), "lapse": Interval(0, 0.2)}),
]
PRIOR = [{"a": Interval(0.1, 0.3)}, {"a": Interval(0.1, 0.3), "lapse": 0.1}]


@pytest.fixture(scope="module")
def result():
    return pbcm.uninformed(0, MODELS, X, prior=PRIOR, m=400, data=IMPOSSIBLE, progress=False)


@pytest.mark.slow
def test_a_fit_has_an_infinite_gof_and_no_estimates():
    fit = pbcm.fit(MODELS[0], X, IMPOSSIBLE)
    assert (fit.status, fit.gof) == (Status.IMPOSSIBLE, np.inf)
    assert str(fit.status).startswith("impossible")
    assert np.isnan(fit.params["a"])
    for count in 1, 30:
        fits = pbcm.fit_many(MODELS[0], X, [POSSIBLE, IMPOSSIBLE] * count, progress=False)
        assert np.asarray(fits.status).tolist() == [Status.CONVERGED, Status.IMPOSSIBLE] * count
        assert np.all(fits.gof[1::2] == np.inf)


@pytest.mark.slow
def test_in_a_run_it_is_a_loss_under_every_rule(result):
    assert not result.failed.any()
    lost = np.isinf(result.gof[1, :, 0])
    assert lost.mean() == pytest.approx(1 - 0.95**20, abs=0.1)
    assert result.audit.impossible == {"strict": lost.sum(), "lapsing": 0}
    assert np.all(result.delta[1, lost] == np.inf)
    for rule in "nominal", "aic", "bic", "optimal", "knn":
        matrix = np.asarray(result.confusion(rule))
        assert matrix[1, 1] >= lost.mean()
        assert matrix.sum(axis=1) == pytest.approx(1)
    assert result.confusion([0, 1000])[1, 1] == pytest.approx(lost.mean())
    assert np.isfinite([result.criterion().value, result.criterion().se]).all()


@pytest.mark.slow
def test_it_is_a_loss_in_the_verdict(result):
    verdict = result.verdict()
    assert (verdict.decision, verdict.p_values) == ("lapsing", {"strict": 0, "lapsing": 1})
    assert "The real data are impossible under strict." in str(result)
    assert "Raise m" not in str(verdict)
    with pytest.raises(ValueError, match="real data are impossible"):
        result.landscape().representativeness()
    assert result.williams().decision == "lapsing"
    assert np.isnan(result.cox()["lapsing"].z.value)
    assert result.likelihood_ratio_test().p_value.value == 0


@pytest.mark.slow
def test_the_result_is_saved_and_drawn(result, tmp_path):
    result.save(tmp_path / "result")
    assert str(pbcm.load(tmp_path / "result")) == str(result)
    for draw in pbcm.plot.differences, pbcm.plot.landscape:
        ax = draw(result)
        ax.figure.savefig(io.BytesIO())
        labels = [text.get_text() for text in ax.get_legend().get_texts()]
        assert f"({result.audit.impossible['strict']} impossible for the rival)" in labels[1]
        plt.close(ax.figure)


@pytest.mark.slow
def test_an_informed_group_generates_from_the_closest_fit():
    people = {"careful": (X, POSSIBLE), "careless": (X, IMPOSSIBLE)}
    group = pbcm.informed_group(0, MODELS, people, m=100, progress=False)
    assert not group.total.failed.any()
    assert group["careless"].verdict().decision == group.total.verdict().decision == "lapsing"
    slope = np.dot(X, IMPOSSIBLE) / np.dot(X, X) / 20
    assert group["careless"].generating["strict"]["a"].mean() == pytest.approx(slope, abs=0.01)
    assert "closest fit by RMSD" in str(group["careless"])
    assert "careless" in str(group)
    plt.close(pbcm.plot.group(group).figure)


@pytest.mark.slow
def test_a_rivals_counts_above_n_are_impossible():
    space = {"mean": Interval(2, 3)}
    bounded = Model(lambda p, d: pbcm.Binomial(5, p["mean"] / 5 + d), space, name="binomial")
    unbounded = Model(lambda p, d: pbcm.Poisson(p["mean"] + d), space, name="poisson")
    prior = [space, {"mean": 3}]
    result = pbcm.uninformed(0, [bounded, unbounded], np.zeros(6), prior=prior, progress=False)
    assert not result.failed.any()
    assert np.isinf(result.gof[1, :, 0]).mean() == pytest.approx(1 - 0.916082**6, abs=0.06)


@pytest.mark.slow
def test_a_rivals_negative_values_are_impossible_for_a_traced_replicate():
    space = {"scale": Interval(0.1, 10)}
    positive = Model(lambda p, d: dist.HalfNormal(p["scale"]).expand([30]), space, name="half")
    signed = Model(lambda p, d: dist.Normal(0, p["scale"]).expand([30]), space, name="whole")
    models, params = [positive, signed], [{"scale": 1}] * 2
    found = pbcm.replicate(0, models, {}, params)
    assert (found.status[1, 0], found.gof[1, 0]) == (Status.IMPOSSIBLE, np.inf)

    def recovery(temperature):
        return pbcm.smoothed_recovery(0, models, {}, params, m=4, temperature=temperature).value

    value, slope = jax.value_and_grad(recovery)(10.0)
    odds = 2 ** (30 / 10)  # The half normal gives each of its own values twice the density.
    assert value == pytest.approx((1 + odds / (1 + odds)) / 2)
    assert slope == pytest.approx(-odds / (1 + odds) ** 2 * np.log(odds) / 10 / 2)


@pytest.mark.slow
def test_such_a_model_has_no_evidence():
    table = pbcm.compare(0, MODELS, X, IMPOSSIBLE, progress=False)
    assert table.log_evidence["strict"].value == -np.inf
    assert table.best["bic"] == table.best["log_evidence"] == "lapsing"
    assert "inf" in str(table)
