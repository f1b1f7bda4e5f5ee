"""Results with known answers, built without fitting anything."""

import numpy as np

from pbcm_jax.analysis import Result
from pbcm_jax.analysis.records.record import Observation, Record
from pbcm_jax.outcome import Fit, Flag, Status


def from_deltas(first, second, observed=None, names=("A", "B"), **options):
    """A result whose deltas are these. The second model's GOF is always 0."""
    delta = np.array([first, second], float)
    gof = np.stack([delta, np.zeros_like(delta)], axis=-1)
    observed = None if observed is None else [observed, 0]
    return Result.from_gof(gof, names, observed=observed, **options)


def normal_result(seed, m, means=(-1, 1), sds=(1, 1), observed=None):
    deltas = np.random.default_rng(seed).normal(means, sds, (m, 2)).T
    return from_deltas(*deltas, observed)


def full_record(m=60, names=("A", "B"), seed=0):
    """A record with every field set, as an informed run leaves it."""
    rng, k = np.random.default_rng(seed), len(names)
    gof = (
        12 + rng.gamma(3, 1, (k, m, 1)) + rng.normal(0, 1, (k, m, k)) + 2 * (1 - np.eye(k))[:, None]
    )
    generating = {g: {"a": rng.uniform(0, 1, m), "w": rng.normal(0, 1, (m, 2))} for g in names}

    def refit(params):
        noise = rng.normal(0, 0.1, m)
        return {
            "a": np.clip(params["a"] + noise, 0, 1),
            "w": params["w"] + rng.normal(0, 0.2, (m, 2)) - noise[:, None],
        }

    flags = np.zeros((k, m, k), np.uint8)
    flags[:, ::4] |= Flag.AUDITED
    flags[:, ::5] |= Flag.ON_BOUND
    t = np.array([1.0, 3, 6, 9, 12, 18])
    data = np.array([94, 77, 40, 26, 24, 16])
    point = {"a": np.array(0.5), "w": np.array([0.1, -0.2])}
    return Record(
        names=tuple(names),
        replicates=np.arange(m),
        gof=gof,
        status=np.zeros((k, m, k), np.uint8),
        flags=flags,
        tie_tolerance=1e-6,
        settings={
            "kind": "informed",
            "gof": "nll",
            "uncertainty": "nonparametric",
            "starts": dict.fromkeys(names, 4),
            "bounds": {name: {"a": [0, 1], "w": [None, None]} for name in names},
            "identity": {"models": "m", "design": "d", "key": f"k{seed}"},
        },
        n_params=tuple(range(3, 3 + k)),
        n_trials=600.0,
        rejected=np.zeros((k, m), np.uint16),
        generating=generating,
        fitted={g: {f: refit(generating[g]) for f in names} for g in names},
        design={"t": t, "n": np.array(100)},
        observation=Observation(
            {name: Fit(point, 15.0 + 2 * i, Status(0)) for i, name in enumerate(names)},
            data,
            data / 100,
            {name: 0.95 * t ** -(0.5 + 0.1 * i) for i, name in enumerate(names)},
            deviance={name: np.array(6.0 + 4 * i) for i, name in enumerate(names)},
            df={name: np.array(3) for name in names},
        ),
        deviance=2 * (np.einsum("gmg->gm", gof) - 12),
    )


def awkward_results():
    """The results that break reports and figures."""
    rng = np.random.default_rng(0)
    lost, half = full_record(), full_record()
    lost.status[:], lost.gof[:] = Status.PRECISION, np.nan
    half.status[0, :, 1], half.gof[0, :, 1] = Status.INFEASIBLE, np.inf
    copies = np.repeat(rng.gamma(9, 1, (2, 50, 1)), 2, axis=2)
    return {
        "one replicate": Result(full_record(1)),
        "two replicates": Result(full_record(2)),
        "one model": Result(full_record(names="A")),
        "four models": Result(full_record(names="ABCD")),
        "all failed": Result(lost),
        "one generator failed": Result(half),
        "identical": Result.from_gof(copies, ["A", "copy"], observed=[9, 9]),
        "constant": from_deltas([0] * 20, [0] * 20, 0),
        "two constants": from_deltas([-1] * 20, [1] * 20, 0.5),
        "discrete": from_deltas(*rng.binomial(10, [0.4, 0.6], (200, 2)).T, 5),
        "outlier": from_deltas(np.r_[rng.normal(size=49), 1e30], rng.normal(size=50), 0.1),
        "tiny": from_deltas(*rng.normal(0, 1e-12, (2, 200)), 1e-13),
        "odd names": Result(full_record(names=("_a $x^$", r"<b>\$ {"))),
    }
