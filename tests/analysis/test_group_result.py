"""Groups of participants."""

from dataclasses import replace

import numpy as np
import pytest
from records_for_tests import awkward_results, full_record

from pbcm_jax.analysis import GroupResult, Result, load
from pbcm_jax.outcome import Flag, Status


def test_the_total_adds_fits_penalties_tolerances_and_failures(tmp_path):
    one, two = full_record(400), replace(full_record(400, seed=1), n_trials=20.0)
    one.status[0, 3, 1], two.status[1, 5, 0] = Status.STALLED, Status.STEP_LIMIT
    two.flags[0, 0, 0] |= Flag.MISSED
    GroupResult({"x": Result(one), 2: Result(two)}).total.save(tmp_path / "total")
    total = load(tmp_path / "total")
    np.testing.assert_array_equal(total.gof, one.gof + two.gof)
    assert np.argwhere(total.failed).tolist() == [[0, 3, 1], [1, 5, 0]]
    assert (total.observed["B"].gof, total.record.tie_tolerance) == (34, 2e-6)
    np.testing.assert_array_equal(total.confusion("aic"), total.confusion([6, 8]))
    bic = np.array([3, 4]) / 2 * (np.log(600) + np.log(20))
    np.testing.assert_array_equal(total.confusion("bic"), total.confusion(bic))
    np.testing.assert_allclose(total.pair("B", "A").record.bic_penalties, bic[::-1])
    assert (total.audit.fits, total.audit.miss_rate["A"].value) == (1600, 1 / 400)


@pytest.mark.parametrize("names", ["AB", "ABC"])
def test_it_is_a_mapping_with_a_table_and_a_report(names):
    results = {f"<p{i}>": Result(full_record(200, names, i)) for i in range(3)}
    group = GroupResult(results)
    assert dict(group) == results
    frame = group.to_frame()
    assert frame.index.tolist() == list(results)
    assert frame.decision.tolist() == ["A"] * 3
    assert frame.accuracy.tolist() == [r.confusion().accuracy.value for r in results.values()]
    assert "A for 3" in str(group)
    assert "&lt;p2&gt;" in group._repr_html_()


def test_one_failed_participant_does_not_stop_the_report():
    group = GroupResult(
        {"good": Result(full_record(seed=1)), "bad": awkward_results()["all failed"]}
    )
    frame = group.to_frame()
    assert frame.decision.tolist() == ["A", "refused"]
    assert "precision" in frame.note["bad"]
    assert "refused" in str(group)


def test_participants_must_match():
    first = Result(full_record())
    with pytest.raises(ValueError, match="participant 'y' differs"):
        GroupResult({"x": first, "y": first.pair("B", "A")})
    with pytest.raises(ValueError, match="one or more"):
        GroupResult({})
    second = full_record(10, seed=1)
    uneven = GroupResult({"x": first, "y": Result(second)})
    np.testing.assert_array_equal(uneven.total.gof, first.gof[:, :10] + second.gof)
    apart = GroupResult({"x": first, "y": Result(replace(second, replicates=np.arange(90, 100)))})
    with pytest.raises(ValueError, match="the same m"):
        _ = apart.total
    assert "the same m" in " ".join(str(apart).split())
