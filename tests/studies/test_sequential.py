"""Trial-by-trial distributions, against plain loops and exact probabilities."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import pbcm_jax as pbcm

MASK = np.array([1, 1, 0, 1, 0, 1, 1, 1], bool)


def tracker(p, design):
    """Reports a noisy estimate, and moves it towards each outcome."""
    return pbcm.Sequential(
        lambda estimate, x: pbcm.Normal(estimate + p["gain"] * x, 1.0),
        lambda estimate, x, response, outcome: estimate + p["rate"] * (outcome - response),
        0,
        design["cue"],
        feedback=lambda key, x, response: x + jax.random.normal(key),
        mask=design["mask"],
    )


def urn(p, design, trial=lambda p: pbcm.Categorical(jnp.stack([1 - p, p]))):
    """Pólya's urn: each response makes its own repetition likelier."""
    return pbcm.Sequential(
        lambda balls, x: trial(balls[1] / balls.sum()),
        lambda balls, x, response, _: balls.at[response.astype(int)].add(p["added"]),
        [1, 1],
        design,
        mask=design.get("mask"),
    )


TRACKER = pbcm.Model(tracker, {"gain": pbcm.Interval(-3, 3), "rate": pbcm.Interval(0, 1)})
URN = pbcm.Model(urn, {"added": pbcm.Interval(0, 5)})
URN_DESIGN = {"trial": np.arange(8), "mask": MASK}


def tracker_by_loop(gain, rate, cue, response, outcome):
    estimate = total = 0.0
    for x, said, seen in zip(cue, response, outcome, strict=True):
        total += stats.norm.logpdf(said, estimate + gain * x)
        estimate += rate * (seen - said)
    return total


@pytest.mark.parametrize("mask_is_batched", [False, True])
def test_masked_trials_touch_neither_the_likelihood_nor_its_gradient(mask_is_batched):
    columns = np.random.default_rng(0).normal(size=(3, 8))
    cue, response, outcome = np.where(MASK, columns, np.nan)

    def log_prob(theta, mask):
        trials = tracker({"gain": theta[0], "rate": theta[1]}, {"cue": cue, "mask": mask})
        return trials.log_prob({"response": response, "feedback": outcome})

    def batched(theta, mask):
        return jax.vmap(log_prob, (None, 0))(theta, mask[None])[0]

    theta = np.array([0.7, 0.3])
    value, slope = jax.jit(jax.value_and_grad(batched if mask_is_batched else log_prob))(
        theta, MASK
    )

    def exact(theta):
        return tracker_by_loop(*theta, *columns[:, MASK])

    assert value == pytest.approx(exact(theta), abs=1e-10)
    differences = [(exact(theta + step) - exact(theta - step)) / 2e-6 for step in 1e-6 * np.eye(2)]
    np.testing.assert_allclose(slope, differences, rtol=1e-6)


@pytest.mark.parametrize(
    "options",
    [{}, {"trial": lambda p: pbcm.Binomial(1, p)}, {"trial": dist.Bernoulli}],
    ids=["Categorical", "Binomial", "NumPyro"],
)
def test_samples_and_likelihood_follow_one_law(options):
    trials = urn({"added": 1.0}, {"trial": np.arange(4), "constant": 2}, **options)
    sequences = np.array(list(itertools.product([0, 1], repeat=4)))
    exact = (
        stats.betabinom.pmf(sequences.sum(1), 4, 1, 1) / np.array([1, 4, 6, 4, 1])[sequences.sum(1)]
    )
    scores = jax.jit(jax.vmap(trials.log_prob))({"response": sequences})
    np.testing.assert_allclose(np.exp(scores), exact, rtol=1e-9)
    drawn = jax.jit(jax.vmap(trials.sample))(jax.random.split(jax.random.key(0), 20_000))
    counts = np.bincount(np.asarray(drawn["response"], int) @ [8, 4, 2, 1], minlength=16)
    assert stats.chisquare(counts, 20_000 * exact).pvalue > 1e-4


def test_float32_does_not_drift_over_many_trials(float32):
    even = pbcm.Categorical([0.5, 0.5])
    trials = pbcm.Sequential(lambda *_: even, lambda *_: (), (), np.zeros(20_000))
    value = jax.jit(trials.log_prob)({"response": np.zeros(20_000, int)})
    assert value == pytest.approx(20_000 * np.log(0.5), abs=2e-3)


def test_bic_counts_the_trials_that_are_not_masked():
    assert urn({"added": 1.0}, URN_DESIGN).n_trials() == 6
    assert urn({"added": 1.0}, URN_DESIGN, lambda p: pbcm.Binomial(3, p)).n_trials() == 18


@pytest.mark.slow
@pytest.mark.parametrize(
    ("value", "cause"), [(np.nan, "missing"), (2, "codes 0 to 1"), (-1, "negative"), (0.5, "type")]
)
def test_an_impossible_response_is_an_error_or_a_status(value, cause):
    responses = np.tile([1, 1, value, 1, np.nan, 0, 1, 1], (2, 1))
    responses[1, 5] = value
    with pytest.raises(ValueError, match=rf"datasets\[1\]\['response'\]\[5\] is .*{cause}"):
        pbcm.fit_many(URN, URN_DESIGN, {"response": responses}, progress=False)
    with pytest.raises(ValueError, match=rf"data\['response'\]\[5\] is .*{cause}"):
        pbcm.fit(URN.fix(added=1), URN_DESIGN, {"response": responses[1]})
    good, bad = (traced_fit(row) for row in responses)
    assert good.ok
    assert bad.status == pbcm.Status.INVALID_DATA
    assert np.isnan(bad.gof)


@jax.jit
def traced_fit(responses):
    return pbcm.fit(URN, URN_DESIGN, {"response": responses, "feedback": None})


@pytest.mark.parametrize(
    ("mask", "outcome", "message"),
    [(1, np.nan, r"\['feedback'\]\[0\] is nan"), (np.nan, 0, "neither True nor False")],
)
def test_missing_feedback_and_a_mask_with_gaps_are_errors(mask, outcome, message):
    design = {"cue": np.ones(8), "mask": np.append(mask, np.ones(7))}
    data = {"response": np.zeros((1, 8)), "feedback": np.full((1, 8), outcome)}
    with pytest.raises(ValueError, match=message):
        pbcm.fit_many(TRACKER, design, data, progress=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"respond": lambda state, x: state}, "not a distribution"),
        ({"update": lambda *_: jnp.zeros(2)}, "laid out as the first"),
        ({"update": None}, "needs functions"),
        ({"inputs": {"a": [1, 2], "b": [1, 2, 3]}}, "one row per trial"),
        ({"inputs": 200}, "one row per trial"),
        ({"mask": [True]}, "True or False for each"),
    ],
)
def test_mistakes_in_the_definition_are_explained(change, message):
    arguments = {
        "respond": lambda state, x: pbcm.Normal(state, 1),
        "update": lambda state, *_: state,
        "state": 0.0,
        "inputs": [1, 2],
    }
    with pytest.raises((TypeError, ValueError), match=message):
        pbcm.Sequential(**arguments | change)


def test_a_run_without_feedback_is_saved_and_loaded(tmp_path):
    models = [URN.fix(added=0), URN.fix(added=1)]
    data = {"response": [1, 1, np.nan, 1, np.nan, 1, 1, 1]}
    result = pbcm.informed(0, models, URN_DESIGN, data, uncertainty="none", m=50, progress=False)
    result.save(tmp_path / "urn.npz")
    loaded = pbcm.load(tmp_path / "urn.npz")
    assert [fit.gof for fit in loaded.observed.values()] == pytest.approx(np.log([64, 7]))
    assert loaded.record.n_trials == 6
    assert str(loaded) == str(result)
