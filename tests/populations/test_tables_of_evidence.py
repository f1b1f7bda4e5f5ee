"""Slips in a table for `random_effects` give the right answer, or an error that names them."""

import numpy as np
import pandas as pd
import pytest

import pbcm_jax as pbcm

RNG = np.random.default_rng(0)
BIC = pd.DataFrame(
    RNG.normal(200, 30, (20, 1)) + RNG.normal([0, 12], 2, (20, 2)),
    [f"s{i}" for i in range(20)],
    ["better", "worse"],
)
LOG = -BIC / 2
FITS = BIC.rename_axis(index="participant", columns="model").stack().rename("bic").reset_index()
FITS = FITS.assign(aic=FITS["bic"], status="converged")
PIVOT = FITS.pivot(index="participant", columns="model", values="bic")


def frequencies(table, **options):
    found = pbcm.random_effects(0, table, method="variational", **options)
    return [figure.value for figure in found.frequency.values()]


@pytest.mark.parametrize(
    ("table", "evidence"),
    [
        (PIVOT, "bic"),
        (BIC, "aic"),
        (LOG + 1000, "log"),
        (-PIVOT / 2, "log"),
        (LOG.T.rename_axis("model"), None),
        (PIVOT.T, "bic"),
        (LOG.T.rename_axis(columns="Subject"), None),
        (LOG.to_dict(), None),
        (LOG.to_numpy(), None),
        (LOG.sub(LOG.max(axis=1), axis=0), None),
        (BIC.assign(worse=np.inf), "bic"),
    ],
)
def test_what_a_table_is_said_to_hold_is_read(table, evidence):
    # Everyone plainly follows the first, and each model has a prior count of 1.
    assert frequencies(table, evidence=evidence) == pytest.approx([21 / 22, 1 / 22], abs=1e-3)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (PIVOT, "evidence='bic'"),
        (PIVOT - 200, "evidence='bic'"),
        (PIVOT - 1000, "evidence='bic'"),
        (BIC.to_numpy(), "evidence='bic'"),
        (BIC.sub(BIC.min(axis=1), axis=0), "evidence='bic'"),
        (LOG.T, "transposed"),
        (LOG.T.to_dict(), "transposed"),
        (LOG.reset_index(drop=True).T.to_dict(), "transposed"),
        (LOG.set_axis(["M1", "M2"], axis=1).T, "transposed"),
        (LOG.set_axis([*"abcdefghijklmnopqrst"]).T, "transposed"),
        (LOG.set_axis([*"abcdefghijklmnopqrst"]).set_axis(["m1", "m2"], axis=1).T, "transposed"),
        (LOG[:2].T, "transposed"),
        (LOG.to_numpy().T, "transposed"),
        (pd.concat([LOG, LOG.sum().to_frame("Total").T]), "Row 'Total'"),
        (pd.concat([LOG, LOG.mean().to_frame("Mean").T]).T.rename_axis("model"), "Row 'Mean'"),
        (np.vstack([LOG, LOG.sum()]).round(1), "Row 20"),
        (np.vstack([LOG, LOG.mean()]), "Row 20"),
        (LOG.assign(Total=LOG.sum(axis=1)), "Column 'Total'"),
        (FITS.assign(bic=np.nan), r"n_trials=.*n_trials\(\).*evidence='aic'"),
        (FITS.assign(bic=FITS["bic"].mask(FITS["participant"] == "s3")), "'s3', as the models"),
    ],
)
def test_a_slip_is_named(table, message):
    with pytest.raises(ValueError, match=message):
        frequencies(table)


def test_honest_tables_of_unusual_shape_pass():
    wide = pd.DataFrame(-RNG.uniform(1, 3, (3, 5)), columns=[*"ABCDE"])
    named = wide.set_axis([*"xyz"]).rename_axis(index="participant")
    assert frequencies(wide) == frequencies(named) == frequencies(wide.to_numpy())
    assert frequencies(np.full((6, 2), -2.5)) == pytest.approx([0.5, 0.5])
    assert len(frequencies(LOG.set_axis(["sum", "average"], axis=1))) == 2
    assert frequencies(FITS.assign(bic=np.nan), evidence="aic") == pytest.approx(frequencies(LOG))


@pytest.mark.parametrize(("table", "evidence"), [(FITS, "log"), (LOG, "BIC")])
def test_evidence_that_the_table_cannot_give(table, evidence):
    with pytest.raises(ValueError, match="'bic' or 'aic'"):
        frequencies(table, evidence=evidence)
