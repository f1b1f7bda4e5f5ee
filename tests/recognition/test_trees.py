"""Processing trees, from files as people have them and from random ones."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import gammaln

import pbcm_jax as pbcm
from pbcm_jax.models import tree, tree_data

QUIET = {"progress": False}
THRESHOLDS = (
    "old hit Do\nold hit (1-Do)*g\nold miss (1-Do)*(1-g)\nnew fa (1-Dn)*g\nnew cr Dn+(1-Dn)*(1-g)"
)
COUNTS = {"hit": 8, "miss": 2, "fa": 3, "cr": 7}


def log_likelihood(fit, data):
    """Without the multinomial coefficients, as it is published."""
    return -float(fit.gof) - gammaln(data.sum(axis=1) + 1).sum() + gammaln(data + 1).sum()


@pytest.fixture
def folder(shared):
    return shared / "mpt_files"


def cases(folder):
    """The name in the table of listed fits, the file, its restrictions, and the counts."""

    def csv(name, **options):
        return pd.read_csv(folder / name, **options)

    yield "EA1GR set1 a=u", "multitree/EA1GR.EQN", ["a = u"], folder / "multitree/EA1GR.MDT"
    yield (
        "EA2GR set1 a1=u1 a2=u2",
        "multitree/EA2GR.EQN",
        ["a1=u1", "a2=u2"],
        folder / "multitree/EA2GR.MDT",
    )
    for row, counts in csv("mptinr/rb.fig1.csv").iterrows():
        yield f"rb.fig1 row {row + 1}", f"mptinr/rb.fig1.model{'.eqn' * (row < 5)}", (), counts
    for name in "", " r.equal", " c.equal":
        rules = folder / f"mptinr/rb.fig2.{name.strip()}" if name else ()
        yield f"rb.fig2{name}", "mptinr/rb.fig2.model", rules, csv("mptinr/rb.fig2.csv").iloc[0]
    for name, rows in csv("treebugs/arnold2013.csv").groupby("group"):
        rules, case = (
            folder / "treebugs/2htsm_restrictions.txt",
            f"arnold2013 summed {name} D1=D2=D3 d1=d2 a=g",
        )
        yield case, "treebugs/2htsm.eqn", rules, rows.sum(numeric_only=True)
    for name, rows in csv("multiverse/Kuhlmann_dl7.csv", sep=";").groupby("ExpCond"):
        yield f"Kuhlmann summed ExpCond {name}", "multiverse/2HTSM_Submodel4.eqn", (), rows.sum()
    for name, rows in csv("multiverse/smith_et_al_2011.csv").groupby("WM_EX"):
        yield f"smith2011 summed WM_EX {name}", "multiverse/prospective_memory.eqn", (), rows.sum()


@pytest.mark.long
def test_the_listed_fits(folder):
    listed = pd.read_csv(folder / "expected_mptinr.csv").set_index(["case", "quantity"])["value"]
    for case, file, rules, counts in cases(folder):
        model = tree(folder / file, rules)
        found = tree_data(model, counts)
        design, data = next(iter(found.values())) if isinstance(found, dict) else found
        fit, expected = pbcm.fit(model, design, data), listed[case]
        assert fit.ok
        assert log_likelihood(fit, data) == pytest.approx(expected["logL"], abs=1e-4), case
        for name, value in fit.params.items():
            assert float(value) == pytest.approx(expected[name], abs=1e-4), (case, name)
        listed = listed.drop(case, level="case")
    assert listed.empty


@pytest.mark.slow
def test_multitrees_test_of_equal_retrieval(folder):
    rules, file = ["a1 = u1", "a2 = u2"], folder / "multitree/EA2GR.EQN"
    full, nested = tree(file, rules), tree(file, [*rules, "r1 = r2"])
    sets = tree_data(full, folder / "multitree/EA2GR.MDT")
    assert [data.sum() for _, data in sets.values()] == [1600, 1600]
    result = pbcm.informed(
        0, [nested, full], *next(iter(sets.values())), uncertainty="none", **QUIET
    )
    seen = result.record.observation
    assert [*seen.deviance.values()] == pytest.approx([3.92165, 0.15539], abs=1e-5)
    assert [*seen.df.values()] == [3, 2]
    assert float(seen.fits[nested.name].params["r2"]) == pytest.approx(0.46647, abs=1e-5)
    assert result.verdict().p_values[nested.name] == pytest.approx(
        0.052, abs=0.025
    )  # By chi-squared.


def test_every_other_file_opens(folder):
    for file, guess in ("treebugs/2htm.eqn", "Dn = Do"), ("treebugs/workshop_2htm.eqn", "dn = do"):
        assert tree(folder / file, guess).n_params == 2
    model = tree(folder / "treebugs/workshop_2htm.eqn")
    assert len(tree_data(model, pd.read_csv(folder / "treebugs/workshop_2htm.csv"))) == 50
    ordered = tree(folder / "mptinr/5points.2htm.model", folder / "mptinr/broeder.2htm.restr.ineq")
    assert {name: space.n_free for name, space in ordered.params.items()} == {
        "Do": 1,
        "G1<G2<G3<G4<G5": 5,
    }


def random_tree(rng, names, depth):
    """Its branches, as lists of a parameter and whether it is taken or missed."""
    if not depth or rng.random() < 0.2:
        return [[]]
    name = names[rng.integers(len(names))]
    return [
        [(name, side), *rest]
        for side in (True, False)
        for rest in random_tree(rng, names, depth - 1)
    ]


@pytest.mark.parametrize("seed", range(12))
def test_random_trees_in_varied_spellings_read_back(seed, tmp_path):
    rng = np.random.default_rng(seed)
    values = dict(zip(["d", "D", "g_1", "p.x", "é2", "lambda"], rng.random(6), strict=True))
    values["0.25"] = 0.25
    lines, expected = [], {}

    def pick(*options):
        return options[rng.integers(len(options))]

    for number in range(3):
        first = pick(*values)
        for side in True, False:
            for branch in random_tree(rng, list(values), 3):
                branch, label = (
                    [(first, side), *branch],
                    str(10 * number + rng.integers(7, 12) + 5 * number),
                )
                chance = np.prod(
                    [values[name] if taken else 1 - values[name] for name, taken in branch]
                )
                expected[label] = expected.get(label, 0) + chance
                factors = [
                    pick(n, f"({n})") if t else pick(f"(1-{n})", f"( 1 - {n} )") for n, t in branch
                ]
                fields = f"t{number}", label, pick("*", " * ", "*  ").join(factors)
                lines.append(
                    pick("", "  ")
                    + pick(" ", "\t", "    ").join(fields)
                    + pick("", " ", " # a", "\n")
                )
    lines = [
        *pick([], [str(len(lines))], ["# A comment"], ["My model of memory"]),
        *rng.permutation(lines),
    ]
    text = pick("", "\ufeff") + "\n".join(lines) + pick("", "\n")
    (tmp_path / "m.eqn").write_bytes(text.replace("\n", pick("\n", "\r\n", "\r")).encode())

    model = tree(tmp_path / "m.eqn")
    design, places = tree_data(model, {int(label): int(label) for label in expected})
    p = np.asarray(model.distribution(values, design).p)
    assert {str(label): p[places == label].item() for label in places[places > 0]} == pytest.approx(
        expected
    )


def test_malformed_text_gives_only_a_clear_error():
    rng, refused = np.random.default_rng(0), 0
    for _ in range(1500):
        texts = [list(THRESHOLDS), list("Do = Dn\ng < 0.9")]
        text = texts[int(rng.random() < 0.3)]
        for _ in range(rng.integers(1, 4)):
            place = rng.integers(len(text))
            text[place : place + rng.integers(2)] = rng.choice(
                [*"()*+-/^<>=.,;#'\" \n0e9_é²\0", "", "1e999", "__import__"]
            )
        try:
            tree("".join(texts[0]), "".join(texts[1]))
        except ValueError as error:
            refused += 1
            assert ", line " in str(error)  # noqa: PT017
    assert refused > 1000


@pytest.mark.parametrize(
    ("equations", "rules", "message"),
    [
        (THRESHOLDS.replace("(1-Do)*g", "(1-Do)g"), (), "line 2.*Write \\*"),
        (THRESHOLDS.replace("miss (1-Do)", "miss (1-do)"), (), "line 1.*'old'.*line 3.*sum to 1"),
        (THRESHOLDS + "*" + "(a*b+c*d)^20", (), "line 5.*over 5,000"),
        (THRESHOLDS, ["Do = Dn", "G = 0.5"], "line 2.*'G' is none"),
        (THRESHOLDS, ["g = 0.5", "g = 0.4"], "fixed at 0.5"),
        (THRESHOLDS, ["g < Do", "g < Dn"], "one chain"),
        (THRESHOLDS, ["g < Do", "g > Do"], "circle"),
    ],
)
def test_errors_name_the_line(equations, rules, message):
    with pytest.raises(ValueError, match=message):
        tree(equations, rules)


def test_restrictions_combine():
    def spaces(*rules):
        return {name: repr(space) for name, space in tree(THRESHOLDS, rules).params.items()}

    assert spaces("Do = Dn = 1/4", "g >= Do") == {
        "Dn": "Interval(0.25, 0.25)",
        "g": "Interval(0.25, 1)",
    }
    assert spaces("Do > g", "Dn < g", "Do < .9") == {"Dn<g<Do": "Ordered(0, 0.9, 3)"}


def test_counts_are_matched_by_label():
    model = tree(THRESHOLDS, "g = 0.5")
    for bad, message in ({"Hit": 1}, "no count for"), (COUNTS | {"fa": 0.3}, "0.3 for 'fa'"):
        with pytest.raises(ValueError, match=message):
            tree_data(model, bad)
    with pytest.raises(ValueError, match="other categories"):
        pbcm.fit(tree(THRESHOLDS.replace("hit", "yes"), "g = 0.5"), *tree_data(model, COUNTS))
    backwards = tree("\n".join(THRESHOLDS.splitlines()[::-1]), "g = 0.5")
    fit = pbcm.fit(backwards, *tree_data(model, pd.Series(COUNTS | {"age": "old"})[::-1]))
    assert (float(fit.params["Do"]), float(fit.params["Dn"])) == pytest.approx((0.6, 0.4))


def test_a_model_that_is_not_identified_says_so():
    model, params = (
        tree(THRESHOLDS + "\nthird yes q\nthird no 1-q"),
        {"Do": 0, "Dn": 0, "g": 0.5, "q": 0},
    )
    with pytest.warns(UserWarning, match="not identified: other values of Dn, Do, g fit"):
        pbcm.simulate(0, model, params, {"n": 5})
    with pytest.warns(UserWarning, match="values of q fit"):
        pbcm.simulate(0, model.fix(g=0.5), params, {"n": [5, 5, 0]})


@pytest.mark.slow
def test_fia_nml_and_planning():
    model, simpler = tree(THRESHOLDS, "g = 0.5"), tree(THRESHOLDS, ["g = 0.5", "Do = Dn"])
    design, _ = tree_data(model, COUNTS)
    # Each tree is a coin that is biased one way: half of the arcsine's range.
    fia = pbcm.complexity(0, model, design, **QUIET)
    assert fia.value == pytest.approx(
        np.log(10 / (2 * np.pi)) + 2 * np.log(np.pi / 2), abs=4 * fia.se
    )
    k = np.arange(11)
    coin = stats.binom.pmf(k, 10, np.maximum(k / 10, 0.5)).sum()
    assert pbcm.complexity(0, model, design, method="nml", **QUIET).value == pytest.approx(
        2 * np.log(coin)
    )
    curve = pbcm.compare_designs(
        0, [simpler, model], [{"n": 10}, {"n": 1000}], rule="bic", m=300, **QUIET
    )
    assert curve[1000].accuracy > 0.85 > curve[10].accuracy


@pytest.mark.parametrize(
    "title", ["Model version 1", "old new recognition model", "2HT (Exp. 1)", "5"]
)
def test_a_title_is_no_branch(title):
    assert tree_data(tree(f"{title}\n{THRESHOLDS}"), COUNTS)[1].tolist() == [[7, 3], [8, 2]]
    with pytest.raises(ValueError, match="line 1.*sum to 1"):
        tree(f"third yes (1-Do)*g\n{THRESHOLDS}")
