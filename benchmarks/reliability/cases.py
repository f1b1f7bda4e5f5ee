"""How a benchmark model is described: a formula, a kind of data, and parameters with units.

A formula takes a namespace `xp`, so that NumPy and JAX can both run it. No JAX here.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from scipy import special

FUNCTIONS = ["exp", "log", "log1p", "sqrt", "cos", "sin", "where", "maximum"]
FUNCTIONS += ["asarray", "stack", "diagonal"]
SPECIAL = ["expit", "ndtr", "log_ndtr", "gammaln", "i0e"]


def namespace(arrays, functions, **linear_algebra):
    names = {name: getattr(arrays, name) for name in FUNCTIONS}
    names |= {name: getattr(functions, name) for name in SPECIAL}
    return SimpleNamespace(**names, **linear_algebra)


def _cholesky(matrices):
    """NaN for a matrix that has no factor, where NumPy would raise for the whole batch."""
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        return np.array([*map(_cholesky, matrices)]) if matrices.ndim > 2 else matrices * np.nan


NUMPY = namespace(np, special, cholesky=_cholesky, eigh=np.linalg.eigh, whiten=np.linalg.solve)


class Parameter(NamedTuple):
    """`kind` says which bounds are arbitrary, and so may be made generous.

    "positive" and "real" have two, "floored" has only the upper, and "share" has none.
    """

    kind: str
    natural: tuple[float, float]
    truth: tuple[float, float]  # The range that data are generated from.
    x: int = 0  # Its unit is the design's to this power,
    y: int = 0  # times the data's to this one.

    def draw(self, rng):
        if self.kind in ("positive", "floored"):
            return np.exp(rng.uniform(*np.log(self.truth)))
        return rng.uniform(*self.truth)


def positive(natural, truth, **unit):
    return Parameter("positive", natural, truth, **unit)


def floored(natural, truth, **unit):
    return Parameter("floored", natural, truth, **unit)


def real(natural, truth, **unit):
    return Parameter("real", natural, truth, **unit)


def share(natural, truth):
    return Parameter("share", natural, truth)


class Binomial(NamedTuple):
    """The formula gives probabilities."""

    n: int


class Poisson(NamedTuple):
    """The formula gives rates."""


class Normal(NamedTuple):
    """The formula gives means and standard deviations."""


class Rmsd(NamedTuple):
    """The formula gives means, which are fitted by RMSD."""

    sd: float


class Density(NamedTuple):
    """The formula takes the data too, and gives their log densities."""

    sample: Callable  # (rng, x, **parameters) -> data


class Learner(NamedTuple):
    """The formula takes a trial of a two-armed bandit: values, and the last choice.

    It gives the log odds of choosing arm 1, and a function (value, reward, chosen) -> value. The
    design holds each arm's reward on each trial.
    """


@dataclass(frozen=True)
class Case:
    formula: Callable
    field: str
    data: tuple
    x: np.ndarray
    parameters: dict[str, Parameter]
    units: tuple[float, float]  # What the second set of units multiplies the design and data by.

    @property
    def name(self):
        return self.formula.__name__

    @property
    def seed(self):
        return zlib.crc32(self.name.encode())


def collector(cases):
    """A decorator that describes a formula, and adds it to `cases`."""

    def case(field, data, x, units, **parameters):
        def add(formula):
            cases[formula.__name__] = Case(
                formula, field, data, np.asarray(x, float), parameters, units
            )
            return formula

        return add

    return case
