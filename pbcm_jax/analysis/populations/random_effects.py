"""Random-effects model selection: how frequent each model is among the participants' population."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from pbcm_jax.analysis.checks import check_alpha
from pbcm_jax.analysis.display.document import Block, Heading, Printable, Table
from pbcm_jax.analysis.estimate import Estimate, least_error
from pbcm_jax.analysis.populations import posterior

if TYPE_CHECKING:
    import pandas as pd

_LEAST_PRIOR_COUNT = 0.01


@dataclass(frozen=True, eq=False, repr=False)
class RandomEffects(Printable):
    """The posterior of the models' frequencies. The dicts are by model.

    Attributes:
        frequency: The share of the population that is expected to follow it.
        exceedance: The probability that it is more frequent than every other.
        protected_exceedance: The same, if the frequencies may as well all be equal.
        omnibus_risk: The probability that they are equal (Rigoux et al., 2014).
        posterior: Participants by models: the probability that each follows it.
        posterior_error: The Monte Carlo errors of those.
        draws: Of the frequencies, with a column for each model.
        method: "exact" or "variational".
        prior_count: The Dirichlet prior's count for each model.
    """

    frequency: dict[Any, Estimate]
    exceedance: dict[Any, Estimate]
    protected_exceedance: dict[Any, Estimate]
    omnibus_risk: Estimate
    posterior: "pd.DataFrame"
    posterior_error: "pd.DataFrame"
    draws: "pd.DataFrame"
    method: str
    prior_count: float

    def interval(self, alpha: float = 0.05) -> dict[Any, tuple[float, float]]:
        """Each frequency's central credible interval, of probability 1 - alpha."""
        check_alpha(alpha)
        ends = np.quantile(self.draws, [alpha / 2, 1 - alpha / 2], axis=0).T.tolist()
        return {name: (low, high) for name, (low, high) in zip(self.draws, ends, strict=True)}

    def _blocks(self) -> list[Block]:
        def shown(figure: Estimate) -> str:
            return f"{figure.value:.3f}" + f" ± {max(figure.se, 0.001):.3f}" * (figure.se > 0)

        rows = [
            [
                str(name),
                shown(self.frequency[name]),
                f"{low:.2f} to {high:.2f}",
                *(shown(each[name]) for each in (self.exceedance, self.protected_exceedance)),
            ]
            for name, (low, high) in self.interval().items()
        ]
        notes = [f"Caution: {self.omnibus_risk.caveat}."] * bool(self.omnibus_risk.caveat)
        notes += [
            "Variational figures can be far too confident, and have no Monte Carlo error."
        ] * (self.method == "variational")
        return [
            Heading("Random effects: which model is most frequent in the population?"),
            Table(["model", "frequency", "95% interval", "exceedance", "protected"], rows),
            f"From {len(self.posterior):,} participants, who may each follow any of the models, "
            f"and a prior count of {self.prior_count:g} for each model. Exceedance: the "
            "probability that it is the most frequent. Protected: the same, allowing that all may "
            f"be equally frequent, which has probability {shown(self.omnibus_risk)}.",
            *notes,
        ]


def random_effects(
    seed: Sequence[int], table: "pd.DataFrame", prior_count: Any, method: Any
) -> RandomEffects:
    """See `pbcm_jax.random_effects`. The table is as `as_log_evidence` gives it."""
    import pandas as pd
    from scipy.special import expit, logsumexp

    if not (isinstance(method, str) and method in ("exact", "variational")):
        raise ValueError(f"method must be 'exact' or 'variational', not {method!r}.")
    if not (isinstance(prior_count, Real) and _LEAST_PRIOR_COUNT <= float(prior_count) <= 1e6):
        raise ValueError(
            f"prior_count must be one number from {_LEAST_PRIOR_COUNT} to 1e6, such as SPM's 1 or "
            f"VBA's 1 over the number of models, not {prior_count!r}."
        )
    values, names, prior = table.to_numpy(float), table.columns, float(prior_count)
    likelihoods = np.exp(values - values.max(axis=1, keepdims=True))
    solve = posterior.exact if method == "exact" else posterior.variational
    found = solve(likelihoods, prior, np.random.default_rng(seed))
    count, caveat = (
        len(found.frequency),
        "the sampler mixed slowly, so its errors may be too small" * (not found.mixed),
    )

    def error(estimates: np.ndarray, least: float = 0) -> np.ndarray:
        if count == 1:
            return np.zeros_like(estimates[0])
        return np.maximum(estimates.std(axis=0, ddof=1) / np.sqrt(count), least)

    def by_name(values: np.ndarray, errors: np.ndarray) -> dict[Any, Estimate]:
        figures = zip(names, values.tolist(), errors.tolist(), strict=True)
        return {name: Estimate(value, se, caveat=caveat) for name, value, se in figures}

    against_equal = (
        logsumexp(found.log_evidence) - np.log(count) - np.log(likelihoods.mean(axis=1)).sum()
    )
    risk, spread = expit(-against_equal), error(found.log_evidence)
    risk_error = np.ptp(expit(spread * np.array([-1, 1]) - against_equal)) / 2
    chance, chance_error = (
        found.exceedance.mean(axis=0),
        error(found.exceedance, least_error(len(found.draws))),
    )
    gap = 1 / len(names) - chance
    return RandomEffects(
        by_name(found.frequency.mean(axis=0), error(found.frequency)),
        by_name(chance, chance_error),
        by_name(chance + risk * gap, np.hypot((1 - risk) * chance_error, risk_error * gap)),
        Estimate(float(risk), float(risk_error), caveat=caveat),
        pd.DataFrame(found.membership.mean(axis=0), table.index, names),
        pd.DataFrame(error(found.membership), table.index, names),
        pd.DataFrame(found.draws, columns=names),
        method,
        prior,
    )
