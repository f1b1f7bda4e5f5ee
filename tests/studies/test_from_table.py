"""Tables as people keep them."""

import io

import numpy as np
import pandas as pd
import pytest

from pbcm_jax import from_table

COUNTS = "who,lag,k,n\n2,1,9,10\n2,5,4,12\n10,5,3,8\n10,1,7,8\n"
TRIALS = "who,lag,hit\nb,5,0\na,1,1\na,5,0\na,1,1\na,5,1\na,1,0\nb,1,1\n"
CHOICES = "who,block,trial,choice,reward\n1,2,1,R,0\n1,1,10,R,1\n1,1,9,L,0\n2,1,1,L,1\n2,1,2,,\n"

BY_COUNTS = {"conditions": "lag", "participant": "who", "counts": "k", "n": "n"}
BY_TRIALS = {"conditions": "lag", "participant": "who", "response": "hit"}
IN_ORDER = {
    "conditions": "block",
    "participant": "who",
    "response": "choice",
    "feedback": "reward",
    "order": ["block", "trial"],
    "labels": {"choice": ["L", "R"]},
    "missing": "skip",
}


def read(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


def assert_same(people, expected):
    assert list(people) == list(expected)
    np.testing.assert_equal(people, expected)


def with_empty_rows(table):
    return table.reindex([99, *table.index[:2], 98, *table.index[2:], 97])


HARMLESS = {
    "as it is": lambda table: table,
    "shuffled": lambda table: table.sample(frac=1, random_state=0),
    "extra columns": lambda table: table.assign(note="-", rt=np.nan),
    "empty rows": with_empty_rows,
    "rows of spaces": lambda table: with_empty_rows(table.astype(object)).fillna(" "),
    "nullable": lambda table: with_empty_rows(table).convert_dtypes(),
    "categorical": lambda table: table.astype("category"),
    "padded names": lambda table: table.rename(columns=" {} ".format),
    "capitals": lambda table: table.rename(columns=str.upper),
    "numbers as text": lambda table: table.astype(str).assign(who=table["who"]),
    "one index label": lambda table: table.set_axis([0] * len(table)),
}


@pytest.mark.parametrize("change", HARMLESS.values(), ids=HARMLESS)
def test_the_form_of_a_table_makes_no_difference(change):
    assert_same(
        from_table(change(read(COUNTS)), **BY_COUNTS),
        {2: ({"lag": [1, 5], "n": [10, 12]}, [9, 4]), 10: ({"lag": [1, 5], "n": [8, 8]}, [7, 3])},
    )
    assert_same(
        from_table(change(read(TRIALS)), **BY_TRIALS),
        {"a": ({"lag": [1, 5], "n": [3, 2]}, [2, 1]), "b": ({"lag": [1, 5], "n": [1, 1]}, [1, 0])},
    )


@pytest.mark.parametrize(
    ("no", "yes", "labels"),
    [
        (False, True, None),
        ("FALSE", "true", None),
        ("no ", " Yes", None),
        ("Incorrect", "Correct", None),
        (0.0, "1", None),
        ("new", "OLD ", ["New", "old"]),
        (2, 1, {1: 1, 2: 0}),
        ("a", "A", ["a", "A"]),
    ],
)
def test_responses_may_be_booleans_or_text(no, yes, labels):
    table = read(TRIALS)
    spelt = table.assign(hit=table["hit"].map({0: no, 1: yes}))
    people = from_table(spelt, **BY_TRIALS, labels=labels and {"hit": labels})
    assert_same(people, from_table(table, **BY_TRIALS))


def test_a_skipped_trial_adds_nothing_to_n():
    table = read(TRIALS + "a,1,\nb,9,\n")
    with pytest.raises(ValueError, match=r"'hit' is empty in row 7 \(and 1 more\).*missing='skip'"):
        from_table(table, **BY_TRIALS)
    people = from_table(table, **BY_TRIALS, missing="skip")
    np.testing.assert_equal(people["a"], ({"lag": [1, 5], "n": [3, 2]}, [2, 1]))
    np.testing.assert_equal(people["b"], ({"lag": [1, 5, 9], "n": [1, 1, 0]}, [1, 0, 0]))


def test_a_missing_trial_is_not_taken_for_an_empty_row():
    for table in pd.DataFrame({"hit": [1, None]}), pd.DataFrame({"hit": [1, None], "rt": [3, 9]}):
        with pytest.raises(ValueError, match="'hit' is empty in row 1"):
            from_table(table, response="hit")


def test_three_categories_give_a_column_each():
    trials = pd.DataFrame({"size": ["big", "small", "big", "big"], "said": ["x", "z", "z", "x"]})
    labels = {"said": ["x", "y", "z"], "size": {"small": 0.5, "big": 2}}
    expected = {"s": [0.5, 2], "n": [1, 3]}, [[0, 0, 1], [2, 0, 1]]
    found = from_table(trials, {"s": "size"}, response="said", labels=labels)
    np.testing.assert_equal(found, expected)
    wide = read("s,x,y,z,n\n2,2,0,1,3\n0.5,0,0,1,1\n")
    np.testing.assert_equal(from_table(wide, "s", counts=["x", "y", "z"]), expected)
    with pytest.raises(ValueError, match="do not add up to n"):
        from_table(wide, "s", counts=["x", "y"], n="n")


def test_measurements_may_repeat_a_condition_if_their_rows_are_numbered():
    table = read("i,x,y\n3,1,0.3\n1,1,-0.1\n2,0.5,\n")
    found = from_table(table, "x", values="y", order="i", missing="skip")
    np.testing.assert_equal(found, ({"x": [1, 1]}, [-0.1, 0.3]))


def test_an_empty_condition_can_stand_for_an_absent_stimulus():
    table = read("a,v,k\n1,1,5\n,,\n1,,3\n,1,2\n")
    found = from_table(table, ["a", "v"], counts="k", n=8, absent=0)
    np.testing.assert_equal(found, ({"a": [0, 1, 1], "v": [1, 0, 1], "n": [8] * 3}, [2, 3, 5]))


def test_several_columns_can_name_a_participant():
    people = from_table(read(COUNTS), participant=["who", "lag"], counts="k", n="n")
    assert list(people) == [(2, 1), (2, 5), (10, 1), (10, 5)]
    np.testing.assert_equal(people[10, 1], ({"n": [8]}, [7]))


def test_trials_in_order_are_masked_and_padded_to_one_length():
    gap = [np.nan] * 2
    assert_same(
        from_table(read(CHOICES), **IN_ORDER),
        {
            1: (
                {"block": [1, 1, 2], "mask": [True] * 3},
                {"response": [0, 1, 1], "feedback": [0, 1, 0]},
            ),
            2: (
                {"block": [1, 1, 1], "mask": [True, False, False]},
                {"response": [0, *gap], "feedback": [1, *gap]},
            ),
        },
    )


def test_times_can_order_trials():
    table = pd.DataFrame({"at": pd.to_datetime(["2024-02-01", "2024-01-02"]), "y": [0.7, 0.2]})
    assert from_table(table, response="y", order="at")[1]["response"].tolist() == [0.2, 0.7]


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (COUNTS.replace("lag", "lags"), BY_COUNTS, "no column 'lag'.*Did you mean 'lags'"),
        (COUNTS + "Total,12,23,38\n", BY_COUNTS, "'who' holds 'Total' in row 4"),
        (COUNTS.replace(",", ";"), BY_COUNTS, "no column.*sep="),
        (COUNTS + "3,1,seven,8\n", BY_COUNTS, "'k' holds 'seven' in row 4"),
        (COUNTS + '3,"1,5",7,8\n', BY_COUNTS, "'lag' holds '1,5' in row 4.*decimal="),
        (COUNTS + "3,1_0,7,8\n", BY_COUNTS, "'lag' holds '1_0'"),
        (COUNTS + "3,inf,7,8\n", BY_COUNTS, "'lag' holds inf"),
        (COUNTS + "3,1,0.7,8\n", BY_COUNTS, "'k' holds 0.7 in row 4.*proportions"),
        (COUNTS + "3,1,-999,8\n", BY_COUNTS, "'k' holds -999"),
        (COUNTS + "3,1,9,8\n", BY_COUNTS, "'k' holds 9 in row 4.*more than its n"),
        (COUNTS + "3,1,7,\n", BY_COUNTS, "'n' is empty in row 4"),
        (COUNTS + "3,,7,8\n", BY_COUNTS, "'lag' is empty in row 4.*absent=0"),
        (COUNTS + ",1,7,8\n", BY_COUNTS, "'who' is empty in row 4"),
        (COUNTS + "2,5,1,8\n", BY_COUNTS, "row 1 and row 4 .* participant 2, with lag = 5"),
        (COUNTS, BY_COUNTS | {"participant": None}, "duplicates.*pass participant="),
        (COUNTS, BY_COUNTS | {"n": None}, "counts needs n="),
        (COUNTS, BY_COUNTS | {"conditions": ["lag", "n"]}, "may not hold 'n'"),
        (COUNTS, BY_COUNTS | {"values": "k"}, "exactly one"),
        (COUNTS, BY_COUNTS | {"missing": "drop"}, "missing must be"),
        ("who,lag,k,n\n,,,\n", BY_COUNTS, "no rows"),
        (TRIALS + "a,1,2\n", BY_TRIALS, "'hit' holds 2 in row 7.*labels="),
        (TRIALS + "a,1,timeout\n", BY_TRIALS, "'hit' holds 'timeout' in row 7"),
        (TRIALS + "A,1,1\n", BY_TRIALS, "both 'a' and 'A'"),
        (TRIALS + "c,1,\n", BY_TRIALS | {"missing": "skip"}, "no data for participant 'c'"),
        (TRIALS, BY_TRIALS | {"labels": {"hit": {0: 1, 1: 2}}}, "coded from 0"),
        (TRIALS, BY_TRIALS | {"labels": {"hit": "01"}}, "list of distinct labels"),
        (TRIALS, BY_TRIALS | {"feedback": "lag"}, "order="),
        (CHOICES + "2,1,3,X,1\n", IN_ORDER, r"'X' in row 5, which is none of .*\['L', 'R'\]"),
        (CHOICES + "2,1,3,L,\n", IN_ORDER, "'reward' is empty in row 5"),
        (CHOICES + "2,1,,L,1\n", IN_ORDER, "'trial' is empty in row 5"),
        (CHOICES + "2,1,1,L,1\n", IN_ORDER, "row 3 and row 5 .* block = 1, trial = 1"),
    ],
)
def test_what_is_wrong_is_named(text, arguments, message):
    with pytest.raises(ValueError, match=message):
        from_table(read(text), **arguments)


def test_a_path_is_no_table():
    with pytest.raises(TypeError, match="read_csv"):
        from_table("counts.csv", **BY_COUNTS)


def test_labels_apply_however_their_column_is_spelt():
    table = pd.DataFrame({"Lag": [1, 1, 2, 2, 2], "Key": [1, 1, 0, 0, 1]})
    labels = {"lag": {1: 5, 2: 60}, " key": [1, 0]}
    design, data = from_table(table, {"t": "Lag"}, response="Key", labels=labels)
    assert (design["t"].tolist(), data.tolist()) == ([5, 60], [0, 2])
    with pytest.raises(ValueError, match="'1.10' in row 1.*none of its labels"):
        from_table(
            table.assign(Lag=["1.1", "1.10"] + ["1.2"] * 3),
            "Lag",
            response="Key",
            labels={"Lag": ["1.1", "1.2"]},
        )
    with pytest.raises(ValueError, match="two entries for column 'LAG'"):
        from_table(table, "Lag", response="Key", labels=labels | {"LAG": [1, 2]})


def test_ids_are_told_apart_as_people_read_them():
    def ids(*names):
        table = pd.DataFrame({"who": names, "lag": range(len(names)), "k": 1})
        return list(from_table(table, "lag", participant="who", counts="k", n=24.0))

    assert ids("1.1", "1.10") == ["1.1", "1.10"]
    assert ids("Jos\u00e9", "Jose\u0301") == ["Jos\u00e9"]
    for summary in "Total", "All", "MEAN ", "Grand Total:":
        with pytest.raises(ValueError, match="in row 2, which reads as a summary"):
            ids("s1", "s2", summary)


def test_n_may_be_any_whole_number():
    table = read(COUNTS).drop(columns="n")
    for n in 24.0, np.float32(24), np.int8(24), np.array(24):
        assert_same(
            from_table(table, **BY_COUNTS | {"n": n}), from_table(table, **BY_COUNTS | {"n": 24})
        )
    with pytest.raises(ValueError, match="whole number of trials; got 24.5"):
        from_table(table, **BY_COUNTS | {"n": 24.5})
