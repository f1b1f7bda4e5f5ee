"""What a result prints and tabulates, and results from other programs."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from records_for_tests import awkward_results, full_record
from scipy import stats

from pbcm_jax.analysis import Estimate, Result
from pbcm_jax.outcome import Flag, Status

AWKWARD = awkward_results()


@pytest.mark.parametrize("case", AWKWARD)
def test_printing_never_raises(case):
    result = AWKWARD[case]
    assert "Fit audit" in str(result)
    assert "Fit audit" in result._repr_html_()
    assert " nan" not in str(result)


def test_the_report_holds_the_figures():
    result = Result(full_record(500))
    text = " ".join(repr(result).split())
    for part in (f"{result.confusion().accuracy:.3f}", str(result.criterion()), "Verdict: A"):
        assert part in text


def test_a_run_where_all_failed_gives_the_cause_and_no_rate():
    text = " ".join(str(AWKWARD["all failed"]).split())
    assert "jax_enable_x64" in text
    assert "Correct overall" not in text
    assert "No verdict" in text


def test_names_stay_text_in_html():
    page = Result(full_record(names=("<b>x</b>", "a & $b$")))._repr_html_()
    assert "<b>" not in page
    assert "&lt;b&gt;x" in page
    assert "a &amp; $b$" in page


@pytest.mark.parametrize(
    ("estimate", "text"),
    [
        (Estimate(0.87342, 0.0104), "0.873 ± 0.010"),
        (Estimate(12345.6, 230), "12350 ± 230"),
        (Estimate(-0.00001, 0.02), "0.000 ± 0.020"),
        (Estimate(2.580971, 0), "2.58097 ± 0"),
        (Estimate(1, 0.5, caveat="rough"), "1.00 ± 0.50 (rough)"),
    ],
)
def test_estimates_print_to_their_error(estimate, text):
    assert str(estimate) == f"{estimate}" == text
    assert float(estimate) == estimate.value


def test_the_audit_counts_the_flags():
    record = full_record(200)
    record.flags[0, [0, 4, 8], 1] |= Flag.MISSED
    record.flags[1, :7, 1] |= Flag.TRAILED
    record.status[0, 1:3, 0] = Status.STALLED
    record.status[1, 3, 0], record.flags[1, 3, 0] = Status.STEP_LIMIT, Flag.SOURCE_FAILED
    record.rejected[1] = 3
    audit = Result(record).audit
    assert (audit.fits, audit.failed, audit.trailed) == (400, {"A": 3, "B": 0}, {"A": 0, "B": 7})
    assert sorted(audit.causes["A"].values()) == [1, 2]
    assert audit.on_bound["A"].value == 80 / 397
    assert audit.miss_rate["B"].value == 0.03
    exact = stats.binomtest(3, 100, alternative="less").proportion_ci().high
    assert audit.miss_bound == pytest.approx({"A": 1 - 0.05**0.01, "B": exact})
    assert audit.rejected["B"].value == 0.75
    assert "3.0% of the fits of B" in str(audit)


def test_to_frame_is_tidy():
    result = Result(full_record(5, "ABC"))
    frame = result.to_frame(parameters=True).set_index(["generating", "replicate", "fitted"])
    row = frame.loc["C", 3, "B"]
    assert len(frame) == 45
    assert row["gof"] == result.gof[2, 3, 1]
    assert row["generating_a"] == result.generating["C"]["a"][3]
    assert row["fitted_w[1]"] == result.fitted["C"]["B"]["w"][3, 1]


def test_the_parameter_table_summarises_the_bootstrap():
    record = full_record(100)
    record.flags[1, 0] |= Flag.SOURCE_FAILED
    row = Result(record).parameter_table().loc["B", "w[1]"]
    draws = record.generating["B"]["w"][1:, 1]
    expected = [-0.2, draws.mean(), draws.std(ddof=1), stats.sem(draws), 1]
    np.testing.assert_allclose(
        row[["point", "mean", "se", "mean_error", "failed"]].astype(float), expected
    )
    plain = Result(replace(record, settings=record.settings | {"uncertainty": "none"}))
    refits = record.fitted["A"]["A"]["a"]
    assert plain.parameter_table().loc[("A", "a"), "se"] == pytest.approx(refits.std(ddof=1))


def test_the_table_of_r_pbcm():
    gof = np.random.default_rng(0).normal(25, 1, (2, 6, 2))
    table = pd.DataFrame(gof.reshape(12, 2), columns=["GoF1", "GoF2"])
    table = table.assign(rep=[*range(1, 7)] * 2, generator=np.repeat(["model1", "model2"], 6))
    table["DeltaGoF"] = table.GoF1 - table.GoF2
    result = Result.from_gof(table.sort_values("rep"), ["linear", "quadratic"], observed=[25, 26])
    np.testing.assert_array_equal(result.delta.ravel(), table.DeltaGoF)
    assert result.verdict().delta == -1
    with pytest.raises(ValueError, match="equally often"):
        Result.from_gof(table[1:], ["linear", "quadratic"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gof": np.ones((2, 5))}, r"gof has shape \(2, 5\)"),
        ({"gof": np.ones((2, 0, 2))}, "m at least 1"),
        ({"gof": np.ones((2, 5, 2)) * [1, np.nan]}, "no fit of B is finite"),
        ({"names": ["A", "A"]}, "duplicate"),
        ({"names": "AB"}, "two or more strings"),
        ({"observed": [1, np.nan]}, "observed must be one finite number"),
        ({"observed": [1, 2, 3]}, "observed must be one finite number"),
        ({"n_params": [1, 1.5]}, "whole numbers"),
        ({"n_trials": 0}, "n_trials"),
        ({"tie_tolerance": -1}, "tie_tolerance"),
    ],
)
def test_bad_input_to_from_gof(change, message):
    with pytest.raises(ValueError, match=message):
        Result.from_gof(**{"gof": np.ones((2, 5, 2)), "names": ["A", "B"]} | change)


def test_a_result_does_not_change_with_the_array_it_came_from():
    gof = np.ones((2, 5, 2))
    result = Result.from_gof(gof, ["A", "B"])
    gof[:] = 7
    assert (result.gof == 1).all()
    with pytest.raises(ValueError, match="read-only"):
        result.gof[0] = 7
