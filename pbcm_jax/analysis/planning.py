"""The answers to questions about a future experiment."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pbcm_jax.analysis.decisions.confusion import Confusion
from pbcm_jax.analysis.display.document import Block, Heading, Printable, Table
from pbcm_jax.analysis.estimate import Estimate

if TYPE_CHECKING:
    import pandas as pd


def recoveries(matrix: Confusion) -> dict[str, Estimate]:
    return {name: matrix[name, name] for name in matrix.names}


def worst_recovery(matrix: Confusion) -> tuple[str, Estimate]:
    return min(recoveries(matrix).items(), key=lambda entry: entry[1].value)


class DesignComparison(Printable, Mapping[Any, Confusion]):
    """Model recovery under several designs: a mapping from each label to its confusion matrix.

    Attributes:
        label: What the labels are, such as "n".
        names: The models.
    """

    def __init__(self, matrices: Mapping[Any, Confusion], label: str, rule: str = "") -> None:
        self._matrices, self.label = dict(matrices), label
        first = next(iter(matrices.values()))
        self.names, self._rule = first.names, rule or first.rule

    def __getitem__(self, label: Any) -> Confusion:
        return self._matrices[label]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._matrices)

    def __len__(self) -> int:
        return len(self._matrices)

    def to_frame(self) -> "pd.DataFrame":
        """One row per design and generating model: design, model, recovery, se and failed."""
        import pandas as pd

        rows = [
            (label, name, rate.value, rate.se, failed)
            for label, matrix in self.items()
            for (name, rate), failed in zip(recoveries(matrix).items(), matrix.failed, strict=True)
        ]
        return pd.DataFrame(rows, columns=["design", "model", "recovery", "se", "failed"])

    def _blocks(self) -> list[Block]:
        decimals = max(matrix.decimals for matrix in self.values())
        rows = [
            [_show(label)]
            + [f"{rate:.{decimals}f}" for rate in (*recoveries(matrix).values(), matrix.accuracy)]
            for label, matrix in self.items()
        ]
        blocks: list[Block] = [
            Heading(f"Model recovery by {self.label}: {self._rule}"),
            Table([self.label, *(f"data from {name}" for name in self.names), "overall"], rows),
        ]
        if failed := max(matrix.failed.max() for matrix in self.values()):
            blocks.append(
                f"A fit failed in up to {failed:.2%} of the replicates, counted as misses."
            )
        return blocks


class TargetNotReached(ValueError):
    """No n that was allowed recovers every model often enough. `.curve` holds those tried."""

    curve: DesignComparison


@dataclass(frozen=True, repr=False)
class SampleSize(Estimate):
    """The smallest n that recovers every model often enough. `int()` gives it.

    Attributes:
        target: The recovery that was asked for.
        confirmation: The confusion matrix at this n, from replicates that the search did not use.
        curve: Recovery at each n that the search tried.
    """

    target: float
    confirmation: Confusion
    curve: DesignComparison

    def __int__(self) -> int:
        return int(self.value)

    __index__ = __int__

    def __repr__(self) -> str:
        rates = ", ".join(f"{name} {rate}" for name, rate in recoveries(self.confirmation).items())
        error = f"{self.se:,.0f}" if self.se >= 3 else f"{self.se:.1f}"
        text = (
            f"n = {int(self):,} ± {error} recovers every model with probability {self.target:g}.\n"
            f"On fresh replicates: {rates}."
        )
        return f"{text}\n{self.caveat}" if self.caveat else text


@dataclass(frozen=True, eq=False, repr=False)
class OptimizedDesign(Printable):
    """The outcome of a search for a design.

    Attributes:
        design: The design that was found or, unless that is clearly better, the starting one.
        start: The starting design.
        found: Where the search ended.
        gain: The mean recovery of `found` less that of `start`, on fresh replicates.
        comparison: Their confusion matrices on those replicates, as "start" and "found".
        path: Each free variable at each step, along a first axis.
        n_fits: The fits that the search made, with those that judged it.
    """

    start: dict[str, Any]
    found: dict[str, Any]
    gain: Estimate
    comparison: DesignComparison
    path: dict[str, np.ndarray]
    n_fits: int

    @property
    def improved(self) -> bool:
        """Whether the gain is more than twice its error."""
        return self.gain.value > 2 * self.gain.se

    @property
    def design(self) -> dict[str, Any]:
        return self.found if self.improved else self.start

    @property
    def before(self) -> Estimate:
        """The mean recovery under the starting design."""
        return self.comparison["start"].accuracy

    @property
    def after(self) -> Estimate:
        """The mean recovery under `design`."""
        return self.comparison["found" if self.improved else "start"].accuracy

    def _blocks(self) -> list[Block]:
        rows = [[name, _show(self.start[name]), _show(self.found[name])] for name in self.path]
        verdict = (
            f"Recovery rose from {self.before} to {self.after} on fresh replicates, by {self.gain}."
            if self.improved
            else f"The search found nothing clearly better (a gain of {self.gain} on fresh "
            "replicates), so the starting design stands."
        )
        return [
            Heading("Design search"),
            Table(["variable", "start", "found"], rows, labels=3),
            verdict,
            *self.comparison._blocks(),
        ]


def _show(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return ", ".join(f"{x:.0f}" if abs(x) >= 1000 else f"{x:.3g}" for x in value.ravel())
    return f"{value:.6g}" if isinstance(value, float) else str(value)
