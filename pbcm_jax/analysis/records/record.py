"""Everything that a run produces, as plain arrays. A `Result` analyses one of these."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pbcm_jax.outcome import Fit

Params = dict[str, np.ndarray]
MOST_ERRORS = 5  # Different messages that are kept for each external model.


@dataclass(frozen=True, eq=False)
class Observation:
    """The real data set, and each model's fit to it."""

    fits: dict[str, Fit]  # With empty `params` where another program made them.
    data: Any = None  # Arrays, or nested dicts, lists and tuples of them.
    # The data and each fit's expectation on one scale (proportions, for counts out of n), with
    # NaN for cells without trials. Absent for distributions that have no mean.
    scaled: np.ndarray | None = None
    predicted: dict[str, np.ndarray] = field(default_factory=dict)
    # For the models whose fit can reveal misfit: G² or, under another GOF, that GOF itself.
    deviance: dict[str, float] = field(default_factory=dict)
    df: dict[str, int] = field(default_factory=dict)
    # Where the replicates come from a prior: the deviances of data simulated from the estimates.
    simulated_deviance: dict[str, np.ndarray] = field(default_factory=dict)
    # By model and parameter: False where distant values fit as well.
    identified: dict[str, Params] = field(default_factory=dict)
    # For choices with times: "choice" and "rt" of data sets simulated from each model's estimates.
    simulated_trials: dict[str, Params] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Record:
    """The fits of K models to m replicates of each.

    `settings` holds only what JSON can. A run of this package sets:

    - `kind`: "informed" or "uninformed". Other programs' fits are "external".
    - `gof`: "nll", "rmsd", or "custom: " and the function's name.
    - `uncertainty` (informed) or `priors` (uninformed; words, by model name).
    - `key`, `solver`, `precision`, `device`, and `versions` by package.
    - `starts` and `audit_starts`: the starts per fit and per audited refit, by model name.
    - `miss_tolerance`: by how much a refit must be better to count as a miss.
    - `external`: "log_prob" or "fit" by external model, and `errors`: some of their messages.
    - `approximation`: for each `Simulated` model, as `analysis.approximation` describes.
    - `identity`: a hash for each thing that decides the replicates, such as "models", "design",
      "prior", "key" and "precision". Records are parts of one run if and only if all are equal.
    """

    names: tuple[str, ...]
    replicates: np.ndarray  # (m,), increasing: which replicates of the run these are.
    gof: np.ndarray  # (K, m, K): generating model, replicate, fitted model.
    status: np.ndarray  # (K, m, K) uint8 codes. A failed fit's GOF is the best found, or NaN.
    flags: np.ndarray  # (K, m, K) uint8.
    tie_tolerance: float
    settings: dict[str, Any]
    n_params: tuple[int, ...] | None = None
    n_trials: float | None = None  # BIC's N.
    rejected: np.ndarray | None = None  # (K, m) uint16: infeasible prior draws before each.
    generating: dict[str, Params] | None = None  # [generating model], leading axis m.
    fitted: dict[str, dict[str, Params]] | None = None  # [generating model][fitted model].
    design: Any = None  # As `Observation.data`.
    observation: Observation | None = None
    # Only for sums over participants, whose BIC penalty is the sum of each one's (k/2) ln N.
    bic_penalties: tuple[float, ...] | None = None
    deviance: np.ndarray | None = None  # (K, m): of each generator's own fit, in informed runs.
    # A group's double bootstrap, for `totals`: data from the estimates, and from the refits to
    # those. NaN where a fit failed.
    double_gof: np.ndarray | None = None  # (K, m, 2, K).
    double_deviance: np.ndarray | None = None  # (K, m, 2).
    # (K, m, 2, 2): the bounds that the generator's own fit has left, and those it has reached.
    double_faces: np.ndarray | None = None


def merged_errors(records: Sequence[Record]) -> dict[str, list[str]]:
    """The messages of several records' external models."""
    merged: dict[str, list[str]] = {}
    for record in records:
        for name, messages in record.settings.get("errors", {}).items():
            merged[name] = list(dict.fromkeys([*merged.get(name, ()), *messages]))[:MOST_ERRORS]
    return merged


# Replicates are on axis 1 of these fields, and on axis 0 of the leaves of the others.
DOUBLED = ("double_gof", "double_deviance", "double_faces")
BY_GENERATOR = ("gof", "status", "flags", "rejected", "deviance", *DOUBLED)
PARAMETERS = ("generating", "fitted")
