"""How a fit ended: the one vocabulary that the JAX core and the NumPy analysis share."""

from typing import Any, NamedTuple

import numpy as np

_MEANINGS = (
    ("converged", "the fit passed the convergence test"),
    ("step limit", "the search ran out of steps; raise the solver's max_steps"),
    (
        "stalled",
        "no step improves the fit, yet it fails the convergence test; look for jumps, or for "
        "regions of NaN that the spaces could exclude",
    ),
    ("precision", "float32 cannot resolve this fit; leave jax_enable_x64 on, as it is by default"),
    (
        "infeasible",
        "no parameter value that was tried gives a finite fit; check the model's predictions "
        "and bounds, or give it a start",
    ),
    ("invalid data", "the data are missing, or outside the support of the model's distribution"),
    ("not reported", "other code raised an error, or gave no finite fit"),
    (
        "rounding",
        "the best fit needs more digits than float64 has, as a limit such as 0/0 can; keep the "
        "bounds just short of it, or rescale the parameters",
    ),
    ("impossible", "the model gives these data probability 0, so it loses"),
    (
        "rough",
        "the gradient is no guide to this fit, as when the loss jumps with counted or rounded "
        "values or with rounding error; make it smooth, or give the model a fitter",
    ),
    (
        "too rare",
        "the data hold an outcome that the simulator gives too seldom for its probability to be "
        "learnt; give the model a lapse rate, or pool rare outcomes",
    ),
)


class Status:
    """A status code, or an array of them, that prints as words. Compare it with the constants."""

    # Saved results hold these numbers.
    CONVERGED, STEP_LIMIT, STALLED, PRECISION, INFEASIBLE, INVALID_DATA, NOT_REPORTED = range(7)
    ROUNDING, IMPOSSIBLE, ROUGH = range(7, 10)
    TOO_RARE = 10  # Never saved: a run's replicates have `Flag.RARE` instead.

    def __init__(self, code: Any) -> None:
        self.code = code

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.code, dtype=dtype, copy=copy)

    def __int__(self) -> int:
        return int(self.code)

    def __getitem__(self, index: Any) -> "Status":
        return Status(self.code[index])

    def __eq__(self, other: object) -> Any:
        return self.code == (other.code if isinstance(other, Status) else other)

    def __ne__(self, other: object) -> Any:
        return self.code != (other.code if isinstance(other, Status) else other)

    def __repr__(self) -> str:
        try:
            codes, counts = np.unique(np.asarray(self.code, int), return_counts=True)
        except TypeError:  # traced
            return f"Status({self.code})"
        if np.ndim(self.code) == 0:
            return describe(codes[0])
        return "; ".join(f"{n:,} {describe(code)}" for code, n in zip(codes, counts, strict=True))


class Flag:
    """What happened to a fit, as bits of `Record.flags`. Saved results hold these numbers."""

    ON_BOUND = 1  # A free parameter ended on a bound, a tie or a face of a simplex.
    RETRIED = 2  # The first search failed, and a wider one followed.
    TRAILED = 4  # The first search ended worse than the generating parameters, and was redone.
    AUDITED = 8  # In the subsample that was refitted with far more effort.
    MISSED = 16  # That refit found a better optimum, which replaced the first.
    SOURCE_FAILED = 32  # The simulation, or the fit behind it, failed; the status is its own.
    RARE = 64  # An observed outcome is too rare to learn, so the GOF may be far too low.


def name_of(code: int) -> str:
    return _MEANINGS[code][0]


ANSWERS = name_of(Status.CONVERGED), name_of(Status.IMPOSSIBLE)


def describe(code: int) -> str:
    """A status in words, with its remedy."""
    name, meaning = _MEANINGS[code]
    return name if code == Status.CONVERGED else f"{name} ({meaning})"


def is_answer(status: Any) -> Any:
    """Whether a fit did not fail: it converged, or it found the data impossible."""
    return (status == Status.CONVERGED) | (status == Status.IMPOSSIBLE)


def element_label(name: str, index: tuple[int, ...]) -> str:
    """How tables name an element of a parameter: `a`, `b[0]`, `c[0,1]`."""
    return f"{name}[{','.join(map(str, index))}]" if index else name


class Fit(NamedTuple):
    """The best fit of a model to one data set, or to each of many along a leading axis.

    Attributes:
        params: The best parameters, by name.
        gof: Their goodness of fit. Lower is better.
        status: How the search ended.
    """

    params: dict[str, Any]
    gof: Any
    status: Status

    @property
    def ok(self) -> Any:
        """Whether the fit passed the convergence test."""
        return self.status == Status.CONVERGED

    def __repr__(self) -> str:
        with np.printoptions(precision=6, threshold=12):
            params = ", ".join(f"{name!r}: {value}" for name, value in self.params.items())
            return f"Fit(params={{{params}}}, gof={self.gof}, status={self.status})"
