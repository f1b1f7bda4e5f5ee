import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from problems_for_planning import DESIGN, MODELS, PRIOR, exact_recovery

import pbcm_jax as pbcm


def compare(designs, **options):
    return pbcm.compare_designs(0, MODELS, designs, prior=PRIOR, progress=False, **options)


@pytest.fixture(scope="module")
def by_n():
    return compare([DESIGN | {"n": n} for n in (400, 10, 100)])


def test_rates_match_the_closed_form(by_n):
    table = by_n.to_frame()
    assert by_n.label == "n"
    assert list(table.design) == [400, 400, 10, 10, 100, 100]
    exact = [exact_recovery(DESIGN | {"n": n}) for n in table.design]
    assert np.all(abs(table.recovery - exact) < 4 * table.se)
    assert f"{by_n[100]['bump', 'bump']:.{max(m.decimals for m in by_n.values())}f}" in str(by_n)


def test_an_entry_is_the_plain_run(by_n):
    result = pbcm.uninformed(0, MODELS, DESIGN, prior=PRIOR, m=2000, progress=False)
    np.testing.assert_array_equal(by_n[100], result.confusion())


def test_new_designs_compile_nothing(by_n, caplog):
    with jax.log_compiles():
        table = compare([DESIGN | {"n": 55.5, "x": [0.2, 3]}, DESIGN | {"sigma": [2, 2]}])
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
    assert "Compiling" in caplog.text
    assert list(table) == [0, 1]


def test_curves_have_bands_and_named_designs_have_bars(by_n):
    ax = pbcm.plot.power(by_n, target=0.9)
    np.testing.assert_array_equal(ax.lines[1].get_xdata(), [10, 100, 400])
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), [by_n[n][1, 1] for n in (10, 100, 400)])
    band = ax.collections[0].get_paths()[0].vertices
    assert band[:, 1].min() == pytest.approx(by_n[10]["flat", "flat"].interval()[0])

    named = compare({"$5 <b>": DESIGN, "$x^$": DESIGN | {"n": 20}}, m=200, label="plan")
    _, given = plt.subplots()
    assert pbcm.plot.power(named, ax=given) is given
    given.figure.canvas.draw()
    assert len(given.collections[0].get_segments()) == 2
    assert "$5 &lt;b&gt;" in named._repr_html_()
    plt.close("all")


@pytest.mark.parametrize(
    ("designs", "options", "message"),
    [
        ([], {}, "designs must be a list"),
        (DESIGN, {}, "several whole designs"),
        ([DESIGN, {"x": [0, 1]}], {}, "This is design 1"),
        ([DESIGN], {"rule": "best"}, "rule: 'best' will not do"),
        ([DESIGN], {"rule": "aic", "gof": "rmsd"}, "works in nats"),
    ],
)
def test_bad_input(designs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare(designs, **options)


@pytest.mark.slow
def test_speed_accuracy_curves_need_an_sd_near_a_tenth():
    models = [pbcm.models.sat_exponential(), pbcm.models.sat_diffusion()]
    prior = [{"A": 3, "R": 200, "I": 320}, {"A": 3.5, "V": 399, "I": 346}]
    times = [350, 400, 500, 600, 800, 1000, 1500, 2000]
    designs = [{"t_ms": times, "sd": sd} for sd in (0.1, 0.15, 0.25)]
    curve = pbcm.compare_designs(0, models, designs, prior=prior, gof="rmsd", progress=False)
    table = curve.to_frame()
    recomputed = [0.968, 0.958, 0.887, 0.866, 0.745, 0.745]  # By SciPy, at m = 10,000 or more.
    assert np.all(abs(table.recovery - recomputed) < 4 * table.se * np.sqrt(1 + 2000 / 10_000))


@pytest.mark.long
def test_unimodal_cells_rescue_lim():
    def errors(unimodal):
        kinds = pbcm.models.flmp, pbcm.models.lim
        models = [kind(2, 8, ordered=True, identified=not unimodal) for kind in kinds]
        designs = [pbcm.models.factorial_design(2, 8, 24, unimodal=unimodal)]
        table = pbcm.compare_designs(0, models, designs, prior="jeffreys", m=1000, progress=False)
        return table[0]["LIM", "FLMP"]

    for found, recomputed in (errors(False), 0.28), (errors(True), 0.006):
        assert abs(found.value - recomputed) < 4 * np.sqrt(recomputed * (1 / 1000 + 1 / 4000))
