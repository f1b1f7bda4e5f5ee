"""Confusion matrices and what follows from them, with their errors."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pbcm_jax.analysis.checks import model_index
from pbcm_jax.analysis.display.document import Block, Heading, Printable, Table
from pbcm_jax.analysis.estimate import Estimate, least_error

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Rates(Printable):
    """A K x K table of probabilities: rows are generating models, columns chosen models.

    `np.asarray` gives the values. Index it by position, or by two names for an `Estimate`.

    Attributes:
        names: The models, in the order of the rows and of the columns.
        rule: The decision rule, in words.
        values: The probabilities.
        errors: Their standard errors, also called `se`.
        m: The number of replicates per model that were scored.
    """

    names: tuple[str, ...]
    rule: str
    values: np.ndarray
    errors: np.ndarray
    m: int

    @property
    def se(self) -> np.ndarray:
        return self.errors

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype=dtype, copy=copy)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple) and all(isinstance(name, str) for name in index):
            cell = tuple(model_index(self.names, name, "index") for name in index)
            return Estimate(float(self.values[cell]), float(self.errors[cell]))
        return self.values[index]

    def to_frame(self) -> "pd.DataFrame":
        """One row per cell: generating, chosen, rate and se."""
        import pandas as pd

        index = pd.MultiIndex.from_product([self.names] * 2, names=["generating", "chosen"])
        columns = {"rate": self.values.ravel(), "se": self.errors.ravel()}
        return pd.DataFrame(columns, index).reset_index()

    @property
    def decimals(self) -> int:
        """Enough decimals to show the first digit of every error, up to six."""
        smallest = np.min(self.errors, initial=1, where=self.errors > 0)
        return min(max(3, -math.floor(math.log10(smallest))), 6)

    def _cells(self) -> list[list[str]]:
        return [
            [name]
            + [
                "never chosen" if np.isnan(value) else f"{Estimate(value, se):.{self.decimals}f}"
                for value, se in zip(values, errors, strict=True)
            ]
            for name, values, errors in zip(self.names, self.values, self.errors, strict=True)
        ]

    def _blocks(self) -> list[Block]:
        return [
            Heading(f"Where the data came from, given the choice ({self.rule})"),
            Table(["data from", *(f"if {name} is chosen" for name in self.names)], self._cells()),
        ]


@dataclass(frozen=True, eq=False, repr=False)
class Confusion(Rates):
    """How often a rule chooses each model (columns) for data from each model (rows).

    A replicate with a failed fit counts for no model, so a row sums to 1 minus its failed share.

    Attributes:
        failed: The share of each row's replicates in which a fit failed.
        covariance: The (K², K²) covariance of the flattened values.
    """

    failed: np.ndarray
    covariance: np.ndarray

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Each rate if all the failed replicates went against it, and if all went for it."""
        return self.values, self.values + self.failed[:, None]

    @property
    def accuracy(self) -> Estimate:
        """The probability of choosing the generating model, with all models equally likely."""
        k = len(self.names)
        return self._contrast(np.eye(k) / k, least_error(k * self.m))

    def asymmetry(self, a: str | None = None, b: str | None = None) -> Estimate:
        """P(a chosen | data from b) - P(b chosen | data from a). Positive: a mimics b more.

        With two models the names may be left out, and this is the first model's recovery minus
        the second's, as in Table 3 of Wagenmakers et al. (2004).
        """
        if a is None and b is None and len(self.names) == 2:
            a, b = self.names
        i, j = model_index(self.names, a, "a"), model_index(self.names, b, "b")
        weights = np.zeros_like(self.values)
        weights[j, i] += 1
        weights[i, j] -= 1
        return self._contrast(weights, least_error(self.m))

    def inverse(self) -> Rates:
        """P(generating model | chosen model), with all models equally likely beforehand.

        Rows are still the generating models, so each column sums to 1. The column of a model
        that is never chosen is NaN.
        """
        values, errors = np.full((2, *self.values.shape), np.nan)
        for chosen, total in enumerate(self.values.sum(axis=0)):
            if total == 0:
                continue
            values[:, chosen] = self.values[:, chosen] / total
            for generator, share in enumerate(values[:, chosen]):
                slope = np.zeros_like(self.values)
                slope[:, chosen] = -share / total
                slope[generator, chosen] += 1 / total
                errors[generator, chosen] = self._contrast(slope, least_error(total * self.m)).se
        return Rates(self.names, self.rule, values, errors, self.m)

    def _contrast(self, weights: np.ndarray, floor: float) -> Estimate:
        flat = weights.ravel()
        variance = max(float(flat @ self.covariance @ flat), floor**2)
        return Estimate(float(flat @ self.values.ravel()), math.sqrt(variance))

    def _blocks(self) -> list[Block]:
        header, rows = ["data from", *(f"{name} chosen" for name in self.names)], self._cells()
        summary = f"Correct overall: {self.accuracy:.{self.decimals}f}."
        if self.failed.any():
            header.append("a fit failed")
            rows = [[*row, f"{share:.2g}"] for row, share in zip(rows, self.failed, strict=True)]
            summary += " Each rate could be higher by up to its row's failed share."
        return [Heading(f"Model recovery: {self.rule}"), Table(header, rows), summary]
