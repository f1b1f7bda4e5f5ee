"""The joint density of two models' fits under each generator (Pitt & Navarro, 2005)."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pbcm_jax.analysis.checks import observed_gof
from pbcm_jax.analysis.decisions.tails import probability
from pbcm_jax.analysis.density import Density
from pbcm_jax.analysis.display.document import Block, Heading, Printable, Table, or_reason
from pbcm_jax.analysis.estimate import least_error, with_error
from pbcm_jax.analysis.failures import check_rate, failed_fits
from pbcm_jax.analysis.records.record import Record

if TYPE_CHECKING:
    import pandas as pd

_MOST = 500_000  # Replicates per density. Its grid resolves no finer window than these need.


@dataclass(frozen=True, eq=False, repr=False)
class Representativeness(Printable):
    """How typical n observed pairs of fits are of each generator. Each dict holds (n,) arrays.

    Attributes:
        fits: The (n, 2) pairs.
        density: By generating model, the density of its landscape at each pair.
        density_errors: Their errors, from sampling and smoothing. At a point mass, as of tied
            fits, there is no finite density, and the error equals the figure.
        tail: By generating model, the share of its replicates that lie at a lower density. Below
            0.05, the pair is outside the contour that holds 95% of the landscape.
        tail_errors: Their standard errors.
    """

    fits: np.ndarray
    density: dict[str, np.ndarray]
    density_errors: dict[str, np.ndarray]
    tail: dict[str, np.ndarray]
    tail_errors: dict[str, np.ndarray]

    def to_frame(self) -> "pd.DataFrame":
        """One row per data set and generating model."""
        import pandas as pd

        frames = {
            name: pd.DataFrame(
                {
                    "density": self.density[name],
                    "density_se": self.density_errors[name],
                    "tail": self.tail[name],
                    "tail_se": self.tail_errors[name],
                }
            )
            for name in self.density
        }
        return pd.concat(frames, names=["generating", "data set"]).reset_index()

    def _blocks(self) -> list[Block]:
        shown = min(len(self.fits), 20)
        rows = [
            [
                str(i),
                name,
                with_error(self.density[name][i], self.density_errors[name][i]),
                probability(self.tail[name][i], self.tail_errors[name][i]),
            ]
            for i in range(shown)
            for name in self.density
        ]
        note = "Tail: the share of the model's own data sets that are less typical of it."
        if shown < len(self.fits):
            note += f" to_frame() has all {len(self.fits):,} data sets."
        header = ["data set", "landscape of", "density", "tail"]
        return [Heading("Representativeness"), Table(header, rows, labels=2), note]


class Landscape(Printable):
    """The joint density of two models' fits, under each of them as the generator.

    Attributes:
        names: The two models, in the order of each pair of fits.
        densities: The estimates, by generating model.
    """

    def __init__(self, record: Record) -> None:
        self.names, self._record = record.names, record
        m = min(len(record.replicates), _MOST)
        if m < 10:
            raise ValueError(f"A landscape needs at least 10 replicates, not {m}. Raise m.")
        self.densities = {}
        for g, (name, fits) in enumerate(zip(self.names, usable_fits(record, m), strict=True)):
            failed = np.count_nonzero(failed_fits(record, slice(m))[g].any(axis=1))
            check_rate(record, "landscape", name, failed / m, 0.5 / math.sqrt(m))
            if len(fits) < 10 <= m - failed:
                raise ValueError(
                    f"No landscape: its rival finds nearly all {name}'s data impossible."
                )
            self.densities[name] = Density(fits, g, record.tie_tolerance, len(fits) / (m - failed))

    def representativeness(self, fits: Any = None) -> Representativeness:
        """The density and the tail probability of observed fits under each generator.

        Args:
            fits: A pair of GOFs, an (n, 2) array of them, or a dict by model name of GOFs or of
                what `fit_many` returns. By default, the result's own real data.
        """
        if fits is None:
            fits = observed_gof(self._record, "representativeness() without fits")
            if np.isinf(fits).any():
                raise ValueError("The real data are impossible under a model, so lie off the map.")
        pairs = observed_pairs(fits, self.names, "fits")
        answer = Representativeness(pairs, {}, {}, {}, {})
        n = min(len(self._record.replicates), _MOST)
        for name, estimate in self.densities.items():
            density, se = answer.density[name], answer.density_errors[name] = estimate.at(pairs)
            tail = answer.tail[name] = estimate.tail(density)
            from_density = (estimate.tail(density + se) - estimate.tail(density - se)) / 2
            error = np.hypot(from_density, np.sqrt(tail * (1 - tail) / n))
            answer.tail_errors[name] = np.maximum(error, least_error(n))
        return answer

    def _blocks(self) -> list[Block]:
        title = Heading(f"Landscape: {' vs '.join(self.names)}")
        if self._record.observation is None:
            return [title, "Place real data on it with representativeness(fits)."]
        return [title, *or_reason(lambda: self.representativeness()._blocks()[1:])]


def usable_fits(record: Record, most: int) -> list[np.ndarray]:
    """Each generator's (n, K) fits, from its first replicates, that are all sound and finite."""
    failed = np.any(failed_fits(record, slice(most)) | np.isinf(record.gof[:, :most]), axis=2)
    return [fits[:most][~lost].astype(float) for fits, lost in zip(record.gof, failed, strict=True)]


def observed_pairs(given: Any, names: tuple[str, ...], argument: str) -> np.ndarray:
    """Fits to real data sets as an (n, 2) array."""
    advice = (
        f"{argument} must be finite GOFs of {names[0]!r} and {names[1]!r}: a pair, an (n, 2) "
        "array, or a dict by those names."
    )
    try:
        if hasattr(given, "keys"):
            columns = [given[name] for name in names]
            if not all(np.all(getattr(column, "ok", True)) for column in columns):
                raise ValueError("Some of these fits failed; leave those data sets out.")
            given = np.column_stack([getattr(column, "gof", column) for column in columns])
        pairs = np.array(given, float, ndmin=2)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{advice} ({error})") from error
    if pairs.ndim != 2 or pairs.shape[1] != 2 or not np.isfinite(pairs).all():
        raise ValueError(advice)
    return pairs
