import numpy as np
import pandas as pd
import pytest

import pbcm_jax as pbcm

LABELS = {"said": {"left": 0, "right": 1, "none": -1}, "side": ["left", "right"]}


def table(**changes):
    columns = {
        "who": [1, 1, 1, 2, 2],
        "trial": [3, 1, 2, 1, 2],
        "side": ["right", "left", "left", "right", "left"],
        "said": ["right", "left", "none", "left", "left"],
        "time": [0.52, 0.61, np.nan, 0.48, 1.3],
    }
    return pd.DataFrame(columns | changes, index=[10, 11, 12, 13, 14])


def read(frame, **options):
    defaults = {"participant": "who", "response": "said", "rt": "time", "labels": LABELS}
    return pbcm.from_table(frame, "side", **defaults | options)


def test_trials_stay_apart_and_are_padded_to_one_length():
    people = read(table())
    np.testing.assert_equal(people[1][0], {"side": [0, 0, 1], "mask": [True] * 3})
    np.testing.assert_equal(people[1][1], {"choice": [-1, 0, 1], "rt": [0, 0.61, 0.52]})
    np.testing.assert_equal(people[2][0]["mask"], [True, True, False])
    np.testing.assert_equal(people[2][1], {"choice": [0, 0, np.nan], "rt": [1.3, 0.48, np.nan]})
    np.testing.assert_equal(read(table().iloc[::-1]), people)


def test_with_an_order_they_are_a_sequentials_responses():
    _, data = read(table(), order="trial", feedback="trial")[1]
    wanted = {"response": {"choice": [0, -1, 1], "rt": [0.61, 0, 0.52]}, "feedback": [1, 2, 3]}
    np.testing.assert_equal(data, wanted)


def test_a_missing_time_may_be_skipped():
    frame = table(time=[np.nan, 0.6, 1, 0.5, 1.3])
    with pytest.raises(ValueError, match="'time' is empty in row 10.*missing='skip'"):
        read(frame)
    design, data = read(frame, missing="skip")[1]
    np.testing.assert_equal((design["mask"], data["choice"]), ([1, 1, 0], [-1, 0, np.nan]))


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([520, 610, 0, 480, 1300], r"holds 520 in row 10 \(and 3 more\).*milliseconds"),
        ([0.5, 0.6, 0, 480, 1.3], "holds 480 in row 13, .*milliseconds"),
        ([0.5, 0, 0, 0.5, -1], r"holds 0 in row 11 \(and 1 more\), but a time must be above 0"),
        ([5e-4, 6e-4, 0, 5e-4, 1e-3], "too short for seconds"),
        (["0,5", "0,6", "", "0,5", "1,3"], "decimal="),
    ],
)
def test_times_that_are_not_seconds_are_refused_by_row(times, message):
    with pytest.raises(ValueError, match=message):
        read(table(time=times))


@pytest.mark.parametrize("codes", [[1, 2, 2, 1, 1], [-1, 1, 1, -1, 1], [0, 2, 2, 0, 0], [0.5] * 5])
def test_ambiguous_codes_need_labels(codes):
    with pytest.raises(ValueError, match="coded from 0.*labels="):
        read(table(said=codes, time=[0.5] * 5), labels={"side": LABELS["side"]})


def test_signed_choices_are_not_taken_for_missed_trials():
    frame = table(said=[-1, 1, 0, -1, 1])
    with pytest.raises(ValueError, match="holds -1 in row 10"):
        read(frame, labels={"side": LABELS["side"]}, missing="skip")


def test_times_need_responses():
    with pytest.raises(ValueError, match="rt goes with response="):
        pbcm.from_table(table(), values="trial", rt="time")
