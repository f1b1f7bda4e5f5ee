"""Tree files and tables of counts, in the forms that other programs read."""

import numpy as np
import pandas as pd
import pytest

from pbcm_jax.models import tree, tree_data

EQN = "1 1 D\n1 1 (1-D)*g\n1 2 (1-D)*(1-g)\n2 3 (1-D)*g\n2 4 D\n2 4 (1-D)*(1-g)\n"
OLD, NEW = "D + (1-D)*g\n(1-D)*(1-g)\n", "(1-D)*g\nD + (1-D)*(1-g)\n"
RESTARTED = EQN.replace("2 3", "2 1").replace("2 4", "2 2")
MDT = "1 70\n2 30\n3 20\n4 80\n===\n"
COUNTS = [[70, 30], [20, 80]]
MODEL = tree(EQN)


def saved(folder, name, text, encoding="utf-8"):
    (folder / name).write_text(text, encoding)
    return folder / name


def assert_is_the_model(model, labels=(1, 2, 3, 4)):
    design, places = tree_data(model, dict(zip(labels, range(4), strict=True)))
    p = np.ravel(model.distribution({"D": 0.6, "g": 0.25}, design).p)
    assert list(model.params) == ["D", "g"]
    np.testing.assert_allclose(p[places.ravel().argsort()], [0.7, 0.3, 0.1, 0.9])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(
            ("m.eqn", f"{title}\n{EQN}")
            for title in ("*** my model ***", "Model with g", "1 high threshold", "1 2 3", "4")
        ),
        ("m.eqn", "6\n" + RESTARTED),
        ("m.eqn", "3\n" + EQN),  # A count from before the second tree was added.
        ("m.eqn", f"6\n{EQN}\nParameter D detection\nParameter g guessing\n*** end ***\nx"),
        ("m.eqn", EQN.replace("1 1 ", "01 01 ").replace("2 4 D", '"2" "4" "D"')),
        ("m.txt", EQN),
        ("m.txt", f"{OLD}\n{NEW}"),
        ("m.model", f"# Old\n{OLD}# New\n{NEW}"),
        ("m.model", f"{OLD}\n" + NEW.replace("\n", "\n# Not a new tree\n", 1)),
        ("m.model", f"{OLD}D*g # An earlier version\n\n" + NEW.replace("\n", " # Lures\n")),
    ],
)
def test_forms_of_one_model(name, text, tmp_path):
    assert_is_the_model(tree(saved(tmp_path, name, text)))


def test_words_that_trees_share_take_their_trees_names():
    text = "old yes D+(1-D)*g\nold no (1-D)*(1-g)\nnew yes (1-D)*g\nnew no D+(1-D)*(1-g)"
    assert_is_the_model(tree(text), ["old_yes", "old_no", "new_yes", "new_no"])


def test_a_mistyped_category_is_no_restart():
    with pytest.raises(ValueError, match="no count for.*2_2"):
        tree_data(tree(EQN.replace("2 4", "2 2")), {1: 70, 2: 30, 3: 20, 4: 80})


@pytest.mark.parametrize(
    "text", ["3\n" + EQN.replace("2 3 (1-D)", "2 3 (1-D"), "6\n" + EQN + "2 4 D*g", "5\n" + EQN[6:]]
)
def test_a_faulty_branch_is_neither_a_note_nor_a_title(text):
    with pytest.raises(ValueError, match=", line "):
        tree(text)


@pytest.mark.parametrize(
    ("text", "title"),
    [
        ("1 (young)\n" + MDT, "1 (young)"),
        ("the\xa0young\n" + MDT, "the young"),
        ("3 25\n" + MDT, "3 25"),
        ("# Exported today\nyoung\n" + MDT + "# The end", "young"),
        ("#7\n" + MDT, "#7"),
        ("young\n01 70\n02 30 # Misses\n03 20\n04 80", "young"),
        (MDT, "1"),
    ],
)
def test_forms_of_one_data_set(text, title, tmp_path):
    sets = tree_data(MODEL, saved(tmp_path, "d.mdt", text))
    assert {who: data.tolist() for who, (_, data) in sets.items()} == {title: COUNTS}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_other_encodings_are_named(encoding, tmp_path):
    eqn = saved(tmp_path, "m.eqn", "Gedächtnis\x85 1 2\n" + EQN, encoding)
    mdt, rules = saved(tmp_path, "d.mdt", "Jörg\n" + MDT, encoding), tmp_path / "rules"
    rules.write_text("g < 0.5 # Für alle", encoding)
    assert_is_the_model(tree(eqn, rules, encoding=encoding))
    assert list(tree_data(MODEL, mdt, encoding=encoding)) == ["Jörg"]
    for call in lambda: tree(eqn), lambda: tree(EQN, rules), lambda: tree_data(MODEL, mdt):
        with pytest.raises(ValueError, match="encoding utf-8.*encoding="):
            call()


@pytest.mark.parametrize("row", [[70, 30, 20, 80, 23], [7, 70, 30, 20, 80], [70, 30, 20, 80]])
def test_columns_without_a_header_are_not_taken_for_categories(row):
    for counts in pd.DataFrame([row]), pd.Series(row):
        with pytest.raises(ValueError, match="without a header.*names="):
            tree_data(MODEL, counts)


def test_a_total_is_no_person(tmp_path):
    table = pd.DataFrame(
        [[70, 30, 20, 80], [60, 40, 10, 90], [130, 70, 30, 170]], columns=[*"1234"]
    )
    for counts, message in (
        (table, "total of all the others"),
        (table.set_axis(["a", "b", "Total"])[1:], "'Total'.*summary"),
        (table.assign(id=["a", "b", "SUM:"])[1:], "'SUM:'.*summary"),
    ):
        with pytest.raises(ValueError, match=message):
            tree_data(MODEL, counts)
    assert len(tree_data(MODEL, table.iloc[[0, 0]].reset_index())) == 2
    text = "".join(f"set {i}\n{row.to_string()}\n===\n" for i, row in table.iterrows())
    with pytest.warns(UserWarning, match="'set 2' is the total.*left out"):
        assert list(tree_data(MODEL, saved(tmp_path, "d.mdt", text))) == ["set 0", "set 1"]
