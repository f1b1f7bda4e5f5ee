"""Other programs' fits to real response times, reached with no start values and no settings."""

import numpy as np
import pandas as pd
import pytest

import pbcm_jax as pbcm
from pbcm_jax import Interval, models

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trials(shared):
    """Both studies in one table, so that everyone is padded to one length and shares code."""
    cells = pd.read_csv(shared / "rt_med_dec" / "trials.csv").query("rt > 0")
    cells = cells.assign(condition="cells", stimulus=cells.classification == "blast")
    words = pd.read_csv(shared / "rt_speed_acc" / "trials.csv").query("not censor")
    table = pd.concat([cells, words.assign(stimulus=words.stim_cat == "word")], ignore_index=True)
    table["upper"] = table.response.isin(["blast", "word"])
    return table.assign(correct=table.upper == table.stimulus)


def people(trials, response):
    who = ["id", "condition"]
    return pbcm.from_table(trials, "stimulus", participant=who, response=response, rt="rt")


@pytest.mark.parametrize(("name", "drift_sd"), [("wiener", 0), ("wiener_sv", Interval(0, 6))])
def test_fddms_fits(shared, trials, name, drift_sd):
    files = (shared / study / "fits_fddm.csv" for study in ("rt_med_dec", "rt_speed_acc"))
    listed = pd.concat(map(pd.read_csv, files)).fillna({"condition": "cells"})
    model, data = models.diffusion(drift_sd=drift_sd), people(trials, "upper")
    for row in listed[listed.model == name].itertuples():
        fit = pbcm.fit(model.vary("drift", "stimulus", 2), *data[row.id, row.condition])
        assert fit.ok
        assert fit.gof == pytest.approx(row.nll, abs=1e-4)
        found = [
            *fit.params["drift"],
            *(fit.params[k] for k in ("boundary", "non_decision", "start")),
        ]
        wanted = row.v_lower_stim, row.v_upper_stim, row.a, row.t0, row.w
        np.testing.assert_allclose(found, wanted, atol=2e-3)


@pytest.mark.parametrize(("name", "sd"), [("lba5", 1), ("lba6", Interval([1, 0.01], [1, 5]))])
def test_lba_fits(shared, trials, name, sd):
    listed, data = pd.read_csv(shared / "rt_speed_acc" / "fits_lba.csv"), people(trials, "correct")
    for row in listed[listed.model == name].itertuples():
        fit = pbcm.fit(models.lba(drift_sd=sd), *data[row.id, row.condition])
        assert fit.ok
        assert fit.gof < row.nll + 1e-4
        if name == "lba5":
            np.testing.assert_allclose(
                fit.params["drifts"], [row.v_mismatch, row.v_match], atol=2e-3
            )


@pytest.mark.long
def test_full_diffusion_fits(shared, trials):
    model, data = models.diffusion(full=True).vary("drift", "stimulus", 2), people(trials, "upper")
    for row in pd.read_csv(shared / "rt_speed_acc" / "fits_full_rtdists.csv").itertuples():
        fit = pbcm.fit(model, *data[row.id, row.condition])
        assert fit.ok
        assert row.nll_wienr_at_these - 2 < fit.gof < row.nll_wienr_at_these
