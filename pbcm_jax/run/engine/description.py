"""What rival models say of the data, taken together, so that their order and names never matter."""

from collections.abc import Sequence

import numpy as np

from pbcm_jax.core.distributions.discrete import Binomial, Categorical, Multinomial
from pbcm_jax.core.model.external import code_of
from pbcm_jax.run.engine.fitter import Fitter, shared_trials


class Description:
    """One design's data sets.

    Attributes:
        design: With its integers as they were given, if an external model needs them.
        counts: If the data are counts out of n, a distribution that has that n. None if no model
            says so, or if those that do disagree.
    """

    def __init__(self, fitters: Sequence[Fitter]) -> None:
        self._fitters = fitters
        self.design = next((f for f in fitters if code_of(f.model)), fitters[0]).design
        said = [f.blank for f in fitters if isinstance(f.blank, Binomial | Multinomial)]
        agreed = all(type(b) is type(said[0]) and np.array_equal(b.n, said[0].n) for b in said)
        self.counts = said[0] if said and agreed else None

    @property
    def n_trials(self) -> float | None:
        return shared_trials(self._fitters)

    @property
    def why_no_trials(self) -> str:
        """The cause and the remedy, where BIC's N is not known."""
        fitters = sorted(self._fitters, key=lambda fitter: fitter.model.name)
        said = [f"{f.n_trials:,.0f} for {f.model.name}" for f in fitters if f.n_trials is not None]
        if said:
            return (
                f"The models disagree on the number of trials N: {', '.join(said)}. Use AIC, or "
                "work out k ln N with the N that your study has."
            )
        return (
            "No model gives the number of trials N, and one value of the data may stand for many. "
            "Give an ExternalModel n_trials=, or a distribution of your own an n_trials() method."
        )

    def scaled(self, data: np.ndarray) -> np.ndarray:
        """A data set as figures show it: counts out of n as proportions, NaN without trials."""
        if isinstance(self.counts, Categorical):
            return np.eye(self.counts.p.shape[-1])[data.astype(int)]
        if self.counts is None:
            return data * 1.0
        n = self.counts.n[..., None] if isinstance(self.counts, Multinomial) else self.counts.n
        return data / np.where(n > 0, n, np.nan)

    def predicted(self, data: np.ndarray, means: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """On that scale, the expected data sets that can be: a mean of codes is no prediction."""
        if isinstance(self.counts, Categorical):
            return {name: mean for name, mean in means.items() if mean.ndim > data.ndim}
        return {name: self.scaled(mean) for name, mean in means.items() if mean.ndim == data.ndim}
