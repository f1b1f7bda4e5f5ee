"""Signed choices, fast guesses and timeouts."""

import io

import jax
import numpy as np
import pandas as pd
import pytest

import pbcm_jax as pbcm

RNG = np.random.default_rng(0)
DESIGN = {"mask": np.ones(100, bool)}
CHOICES, TIMES = 1 * (RNG.random(100) < 0.8), 0.3 + RNG.wald(0.4, 1, 100)
GUESSED = {"choice": CHOICES, "rt": np.where(np.arange(100) == 17, 0.001, TIMES)}
DIFFUSION = pbcm.models.diffusion()


class Searching(Exception):
    pass


@pytest.fixture
def passes(monkeypatch):
    """Whether `fit` gets as far as its search, which would take long to compile."""

    def stop(*_):
        raise Searching

    def check(*arguments, **options):
        with pytest.raises(Searching):
            pbcm.fit(*arguments, **options)

    monkeypatch.setattr("pbcm_jax.core.fitting.fit._search_each", stop)
    return check


def learner(p, design):
    def respond(state, x):
        return pbcm.Wiener(p["v"] * state, 1, 0.5, p["t0"])

    return pbcm.Sequential(respond, lambda state, *_: state, 1.0, design, mask=design["mask"])


def test_signed_choices_are_not_timeouts():
    bins, signed = pbcm.TimeBins([0.5, 1, 5]), 2 * CHOICES - 1
    with pytest.raises(ValueError, match="no response, and yet a time"):
        bins.counts(signed, TIMES)
    with pytest.raises(ValueError, match="means no response.*code choices from 0"):
        pbcm.fit_group(
            [DIFFUSION], {1: (DESIGN | {"deadline": 5}, {"choice": signed, "rt": TIMES})}
        )
    table = pd.DataFrame({"said": np.where(CHOICES, "right", "left"), "rt": TIMES})
    with pytest.raises(ValueError, match="holds 'left'.*-1 is no response"):
        pbcm.from_table(table, response="said", rt="rt", labels={"said": {"left": -1, "right": 1}})
    for recorded in np.nan, 0, 0.99, 1.016, 999:  # At a deadline of 1 s, before the last edge.
        trials = np.where(TIMES > 1, [[-1], [recorded]], [CHOICES, TIMES])
        assert bins.counts(*trials)[-1] == np.sum(TIMES > 1) > 0
        timed = pbcm.Wiener(1, 1, deadline=1, mask=DESIGN["mask"])
        assert not any(map(np.any, timed.faults({"choice": trials[0], "rt": trials[1]}).values()))


def test_a_fast_guess_is_named():
    own = pbcm.Model(learner, {"v": pbcm.Interval(0, 3), "t0": pbcm.Interval(0, 1)})
    people = {"a": (DESIGN, {"choice": CHOICES, "rt": TIMES}), "b": (DESIGN, GUESSED)}
    for call in (
        lambda: pbcm.fit(DIFFUSION, DESIGN, GUESSED),
        lambda: pbcm.fit(pbcm.models.lba(lapse=pbcm.Interval(0, 1)).fix(lapse=0), DESIGN, GUESSED),
        lambda: pbcm.fit(own, DESIGN, {"response": GUESSED}),
        lambda: pbcm.fit_group([DIFFUSION], people),
    ):
        with pytest.raises(ValueError, match="trial 17 took 0.001 s.*lapse="):
            call()


def test_fast_times_that_do_no_harm_pass(passes):
    passes(pbcm.models.diffusion(lapse=0.02), DESIGN, GUESSED)
    passes(DIFFUSION, {"mask": np.arange(100) != 17}, GUESSED)
    passes(DIFFUSION, DESIGN, GUESSED, gof=pbcm.QuantileG2())
    instant = {"drift": 1, "boundary": 0.3, "start": 0.2, "non_decision": 0}
    data = jax.device_get(pbcm.simulate(0, DIFFUSION, instant, DESIGN))
    assert data["rt"].min() < 0.002
    passes(DIFFUSION, DESIGN, data)


@pytest.mark.parametrize("missing", ["error", "skip"])
@pytest.mark.parametrize("blank", [None, np.nan, pd.NA, ""])
def test_an_empty_cell_may_have_a_label(blank, missing):
    table = pd.read_csv(io.StringIO("trial,said,rt\n1,a,0.5\n2,,\n3,b,0.7\n4, ,2"))
    labels = {"said": {"a": 0, "b": 1, blank: -1}}
    design, data = pbcm.from_table(table, response="said", rt="rt", labels=labels, missing=missing)
    assert design["mask"].all()
    assert data["choice"].tolist() == [-1, -1, 0, 1]


def test_a_label_that_pandas_has_emptied_is_not_skipped():
    table = pd.read_csv(io.StringIO("said,rt\na,0.5\nNone,2\nb,0.7"))
    labels = {"said": {"a": 0, "b": 1, "None": -1}}
    with pytest.raises(ValueError, match="may have been 'None'.*keep_default_na"):
        pbcm.from_table(table, response="said", rt="rt", labels=labels, missing="skip")
