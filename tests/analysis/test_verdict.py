"""Verdicts, evidence ratios and the classical tests."""

import numpy as np
import pytest
from records_for_tests import from_deltas, full_record, normal_result
from scipy import stats

from pbcm_jax.analysis import Result, TooManyFailures


@pytest.mark.parametrize(
    ("means", "observed", "decision"),
    [
        ((-5, 5), -5, "A"),
        ((-5, 5), -50, "A"),
        ((-5, 5), 4.5, "B"),
        ((-5, 5), 0, "neither"),
        ((-0.5, 0.5), 0.1, "indistinguishable"),
    ],
)
def test_the_four_decisions(means, observed, decision):
    result = normal_result(0, 500, means, observed=observed)
    assert result.verdict().decision == result.williams().decision == decision
    assert f"Verdict: {decision}" in str(result)


def test_p_counts_ties_and_adds_one():
    verdict = from_deltas([-3, -2, 1 - 1e-12, 2], [1 + 1e-12, 3, 4, 5], observed=1).verdict()
    assert verdict.p_values == {"A": 3 / 5, "B": 2 / 5}


def test_no_tail_is_extrapolated():
    rng = np.random.default_rng(0)
    verdict = from_deltas(rng.chisquare(1, 1000) / 2, rng.normal(7, 2, 1000), 7).verdict()
    assert verdict.p_values["A"] == 1 / 1001


def test_too_few_replicates_reject_nothing_and_say_so():
    verdict = normal_result(0, 10, means=(-4, 4), observed=3.9).verdict()
    assert (verdict.p_values["A"], verdict.decision) == (1 / 11, "indistinguishable")
    assert "no p can fall below alpha" in str(verdict)
    assert "cannot tell" not in " ".join(str(verdict).split())


def test_sentences_agree_with_their_figures():
    rng, seen = np.random.default_rng(0), set()
    for _ in range(300):
        means, sds = rng.normal(0, 2, 2), np.exp(rng.normal(0, 2, 2))
        deltas = rng.normal(means, sds, (500, 2)).T
        verdict = from_deltas(*deltas, rng.choice(deltas.ravel())).verdict()
        text, ratio = " ".join(str(verdict).split()), verdict.evidence_ratio
        if "cannot tell them apart" in text:
            seen.add("alike")
            assert 1 / 3 <= ratio.value <= 3
        for name, sign in ("A", 1), ("B", -1):
            if f"more typical of {name}" in text:
                seen.add("leaning")
                assert ratio.value**sign > 3
            if f"speaks against {name}" in text:
                seen.add("against")
                assert verdict.p_values[name] < 0.05 < sign * verdict.delta + 0.05
                assert ratio is None or ratio.bound or ratio.value**sign <= 3
    assert seen == {"alike", "leaning", "against"}


def test_a_winner_that_misfits_is_called_out():
    record = full_record(300)
    verdict = Result.from_gof(record.gof, record.names, observed=[30, 33]).verdict()
    assert verdict.decision == "A"
    assert verdict.adequacy["A"] == ((record.gof[0, :, 0] >= 30).sum() + 1) / 301
    assert "A itself misfits" in str(verdict)
    assert "misfits" not in str(Result(record).verdict())


def test_failures_count_against_rejection_and_refuse_a_verdict_they_change():
    def with_failures(n):
        return from_deltas(np.r_[np.linspace(-6, -4, 200 - n), [np.nan] * n], [5] * 200, 5)

    assert with_failures(4).verdict().p_values["A"] == 5 / 201
    with pytest.raises(TooManyFailures, match="No verdict: the p of A"):
        with_failures(12).verdict()
    assert with_failures(12).verdicts().decision.tolist() == ["refused"]


def test_evidence_by_counts_for_a_discrete_delta():
    first, second = (
        np.repeat([1, 1.01, 2], [300, 100, 600]),
        np.repeat([1, 1.01, 3], [50, 500, 450]),
    )

    def ratio(observed):
        return from_deltas(first, second, observed).verdict().evidence_ratio

    assert ratio(1).value == 6
    assert ratio(1.01).value == 0.2
    assert (ratio(2).bound, ratio(3).bound) == ("lower", "upper")
    assert ratio(2).value == pytest.approx(600 / 3, rel=0.01)  # The rule of three.
    assert ratio(1.005) is None


def test_tied_fits_are_a_point_mass_apart_from_the_density():
    rng = np.random.default_rng(0)
    first = np.r_[np.zeros(10_000), rng.exponential(1, 10_000)]
    second = np.r_[np.zeros(2000), rng.exponential(2, 18_000)]
    assert from_deltas(first, second, 0).verdict().evidence_ratio.value == 5
    beside = from_deltas(first, second, 0.02).verdict().evidence_ratio
    assert abs(beside.value - 0.5 / 0.45 * np.exp(-0.01)) < 3.5 * beside.se < 0.25


def test_evidence_is_a_bound_or_none_outside_the_overlap():
    def ratio(observed):
        return normal_result(0, 2000, (-8, 8), (1, 2), observed).verdict().evidence_ratio

    assert (ratio(-8).bound, ratio(8).bound) == ("lower", "upper")
    assert ratio(-8).value > 30 > 1 / 30 > ratio(8).value
    assert str(ratio(-8)).startswith("at least")
    assert ratio(-2) is None
    assert ratio(100) is None


def test_williams_boundaries():
    for m in (8, 500):  # Two standard deviations decide the first, the extreme the second.
        result = normal_result(0, m, observed=0)
        (first, second), boundaries = result.delta, result.williams().boundaries
        assert boundaries["A"].value == pytest.approx(
            max(first.mean() + 2 * first.std(ddof=1), first.max())
        )
        assert boundaries["B"].value == pytest.approx(
            min(second.mean() - 2 * second.std(ddof=1), second.min())
        )


def test_cox_statistic_is_negative_against_the_null():
    result = normal_result(0, 500, observed=2)
    tests, (first, second) = result.cox(), result.delta
    assert tests["A"].statistic.value == pytest.approx(first.mean() - 2)
    assert tests["B"].statistic.value == pytest.approx(2 - second.mean())
    assert tests["A"].p_value.value == pytest.approx(
        stats.norm.sf(2, first.mean(), first.std(ddof=1))
    )


def test_the_likelihood_ratio_test_agrees_with_wilks():
    rng = np.random.default_rng(0)
    null, other = rng.chisquare(1, 20_000) / 2, rng.noncentral_chisquare(1, 4, 20_000) / 2
    result = from_deltas(null, other, 3.841 / 2, n_params=[1, 2])
    for ordered in (result, result.pair("B", "A")):
        test = ordered.likelihood_ratio_test()
        assert (test.null, test.statistic) == ("A", pytest.approx(3.841))
        assert abs(test.p_value.value - 0.05) < 3.5 * test.p_value.se < 0.006


def test_all_pairwise_verdicts():
    result = Result(full_record(300, "ABC"))
    table = result.verdicts().set_index(["first", "second"])
    assert table.index.tolist() == [("A", "B"), ("A", "C"), ("B", "C")]
    for (a, b), row in table.iterrows():
        verdict = result.pair(a, b).verdict()
        assert (row.decision, row.p_second) == (verdict.decision, verdict.p_values[b])


def test_what_a_verdict_needs():
    with pytest.raises(ValueError, match="needs fits to real data"):
        normal_result(0, 10).verdict()
    with pytest.raises(ValueError, match="alpha must be"):
        normal_result(0, 10, observed=0).verdict(5)
    with pytest.raises(ValueError, match=r"result.pair\('A', 'B'\)"):
        Result(full_record(10, "ABC")).verdict()
    with pytest.raises(ValueError, match="null: neither model"):
        normal_result(0, 10, observed=0).likelihood_ratio_test()
