"""Tables, advice and the methods paragraph say what happened."""

import re
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from small_models import LAGS, RATE, RECALL, RETENTION, rate

import pbcm_jax as pbcm

QUIET = {"progress": False}


@pytest.fixture(scope="module")
def group():
    return pbcm.informed_group(0, RETENTION, dict.fromkeys("ab", (LAGS, RECALL)), m=20, **QUIET)


@pytest.mark.parametrize("m", [100, 1000, 20_000])
def test_a_more_extreme_p_reads_as_smaller(m):
    gof = np.zeros((2, m, 2))
    gof[..., 0] = np.arange(m) - m, np.arange(m) + m
    shown = []
    for beyond in range(3):
        verdict = pbcm.Result.from_gof(gof, [*"AB"], observed=[-0.5 - beyond, 0]).verdict()
        shown.append(float(re.search(r"\n\s*A\s\D*([\d.]+)", str(verdict))[1]))
    assert 0 < shown[0] <= shown[1] <= shown[2] > shown[0]
    assert shown[0] < 2 / (m + 1) or m > 10_000


@pytest.mark.slow
def test_twenty_of_twenty_is_on_its_bound():
    def table(count):
        both = [RATE, RATE.fix(p=0.5)]
        return pbcm.informed(0, both, {"n": 20}, count, m=50, **QUIET).parameter_table()

    ceiling, inside = table(20), table(12)
    assert ceiling["on_bound"].tolist() == [True, False]
    assert ceiling["se"].isna().tolist() == [True, False]  # A fixed value has no error.
    assert not inside["on_bound"].any()
    assert inside["se"].iloc[0] == pytest.approx(np.sqrt(0.6 * 0.4 / 20), rel=0.3)


def test_a_total_sends_you_to_a_participant(group):
    with pytest.raises(ValueError, match=r"group\[participant\]") as refusal:
        group.total.parameter_recovery("power")
    assert "keep_params" not in str(refusal.value)
    with pytest.raises(ValueError, match="from_gof"):
        pbcm.Result.from_gof(np.ones((2, 5, 2)), [*"AB"]).to_frame(parameters=True)


def test_a_groups_methods_have_its_random_effects(group):
    assert "random-effects model selection" in group.methods()
    assert "random-effects" not in group.total.methods()
    unknown = {who: pbcm.Result(replace(own.record, n_trials=None)) for who, own in group.items()}
    assert "random-effects" not in pbcm.GroupResult(unknown).methods()
    assert "observations" not in unknown["a"].methods()


def test_an_older_results_guess_at_an_external_n_is_not_repeated(group):
    record = group["a"].record
    settings = {
        k: v for k, v in record.settings.items() if k not in ("n_free", "spaces", "fitters")
    }
    assert "600 observations" in pbcm.Result(replace(record, settings=settings)).methods()
    settings["external"] = dict.fromkeys(record.names, "fit")
    assert "observations" not in pbcm.Result(replace(record, settings=settings)).methods()


@pytest.mark.slow
def test_an_order_a_fitter_and_a_fit_by_rmsd():
    def never_first(p, design):
        return pbcm.Binomial(design["n"], p["p"] * jnp.array([0, 1]))

    free = {"p": pbcm.Interval(0, 1, 2)}
    rivals = [
        pbcm.Model(rate, {"p": pbcm.Ordered(0, 1, 2)}, name="rising"),
        pbcm.Model(rate, free, name="free", fitter=lambda design, y: {"p": y / design["n"]}),
        pbcm.Model(never_first, RATE.params),
    ]
    result = pbcm.informed(0, rivals, {"n": 20}, [12, 8], m=20, uncertainty="none", **QUIET)
    for part in (
        "rising (2 free parameters: p in [0, 1] and non-decreasing)",
        "free (2 free parameters: p in [0, 1])",
        "Newton method for rising and never_first and the model's own estimator for free",
        "impossible under never_first, so the fits that it generated from minimised the RMSD",
    ):
        assert part in result.methods()
    assert "own estimator" not in result.pair("rising", "never_first").methods()
    table = result.parameter_table()["on_bound"]
    assert table["rising"].all()  # The data run against the order, so the two are tied.
    assert not table["free"].any()
