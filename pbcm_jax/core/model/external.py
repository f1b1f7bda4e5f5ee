"""A model that is any Python code."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import jax
import numpy as np

from pbcm_jax.core.arrays import PyTree, as_arrays
from pbcm_jax.core.distributions.simulated import NoLikelihood
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.model.spaces import Space
from pbcm_jax.core.model.varying import Varying


@dataclass(frozen=True)
class Code:
    """A user's functions, in the place of a model's JAX function. Each call gets its own arrays."""

    simulate: Callable[..., Any]
    log_prob: Callable[..., Any] | None
    fit: Callable[..., Any] | None
    n_trials: float | Callable[..., Any] | None = None
    varying: Varying | None = None

    def __call__(self, params: Params, design: PyTree) -> NoReturn:
        raise NoLikelihood(
            "An ExternalModel is not written in JAX, so it has no derivatives and cannot be "
            "compiled. It works in runs, fit_many, fit and simulate, outside jit, vmap and grad. "
            "For anything else, write it as a Model."
        )

    def _seen(self, params: Params, design: PyTree) -> tuple[Params, PyTree]:
        return _own((self.varying.by_cell(params, design) if self.varying else params, design))

    def sample(self, rng: np.random.Generator, params: Params, design: PyTree) -> PyTree:
        """One data set as arrays, or None if the parameters are infeasible."""
        data = self.simulate(rng, *self._seen(params, design))
        data = None if data is None else as_arrays(data, "What simulate gives")
        return None if any(np.isnan(leaf).any() for leaf in jax.tree.leaves(data)) else data

    def score(self, params: Params, design: PyTree, data: PyTree) -> float:
        assert self.log_prob
        terms = self.log_prob(*self._seen(params, design), _own(data))
        return np.nan if terms is None else float(np.sum(terms))

    def solve(self, design: PyTree, data: PyTree) -> Any:
        assert self.fit
        return self.fit(*_own((design, data)))

    def count_trials(self, design: PyTree, data: PyTree) -> float | None:
        if callable(self.n_trials):
            return _as_trials(self.n_trials(*_own((design, data))), least=0)
        return self.n_trials


def _as_trials(count: Any, least: int) -> float:
    number = np.asarray(count)
    whole = np.round(number) if number.dtype.kind in "iuf" and not number.ndim else np.nan
    if not (least <= whole < np.inf and np.isclose(whole, number, rtol=1e-12)):
        raise ValueError(
            "n_trials must be one whole number, the trials of a whole data set, or a function "
            f"(design, data) that gives it, not {count!r}."
        )
    return float(whole)


def _own(tree: PyTree) -> PyTree:
    """Copies, which a user's code may overwrite, with single numbers as scalars."""
    return jax.tree.map(lambda leaf: np.array(leaf)[()], tree)


class ExternalModel(Model):
    """A model in any Python code, which runs on all cores through joblib.

    Args:
        simulate: A function `(rng, params, design) -> data`, which draws all its random numbers
            from the NumPy generator `rng`. It gives None for infeasible parameters.
        params: A space for each parameter's name.
        log_prob: A function `(params, design, data)` that gives the log-likelihood, with all its
            constants, or terms that sum to it. SciPy then searches the spaces.
        fit: In place of that, a function `(design, data) -> (params, gof)`, which is trusted.
        n_trials: BIC's N: a number, or a function `(design, data)` that gives it. Without it, N is
            what a rival says, and if none does, BIC is refused.
        name: The name in reports and plots. Defaults to that of `simulate`.
    """

    def __init__(
        self,
        simulate: Callable[[np.random.Generator, Params, PyTree], PyTree],
        params: Mapping[str, Space],
        *,
        log_prob: Callable[[Params, PyTree, PyTree], Any] | None = None,
        fit: Callable[[PyTree, PyTree], tuple[Mapping[str, Any], float]] | None = None,
        n_trials: float | Callable[[PyTree, PyTree], float] | None = None,
        name: str | None = None,
    ) -> None:
        if not callable(simulate):
            raise TypeError(f"simulate must be a function (rng, params, design), not {simulate!r}.")
        given = [fn for fn in (log_prob, fit) if fn is not None]
        if len(given) != 1 or not callable(given[0]):
            raise TypeError(
                "An ExternalModel needs one function to be fitted by: either log_prob(params, "
                "design, data), or fit(design, data) -> (params, gof)."
            )
        own = getattr(simulate, "__name__", type(simulate).__name__)
        if not (n_trials is None or callable(n_trials)):
            n_trials = _as_trials(n_trials, least=1)
        code = Code(simulate, log_prob, fit, n_trials)
        super().__init__(code, params, name=own if name is None else name)


def code_of(model: Model) -> Code | None:
    """The functions of an external model, or of one that `fix` or `vary` has made of it."""
    fn = model.fn
    if isinstance(fn, Varying) and isinstance(fn.fn, Code):
        return replace(fn.fn, varying=fn)
    return fn if isinstance(fn, Code) else None
