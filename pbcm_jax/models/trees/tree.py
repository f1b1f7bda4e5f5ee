"""A processing tree as a `Model`."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np

from pbcm_jax.core.arrays import Numbers, PyTree
from pbcm_jax.core.distributions.discrete import Multinomial
from pbcm_jax.core.model.categories import laid_out, naturally
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.models.trees import files
from pbcm_jax.models.trees.expressions import ROUNDING, names_in
from pbcm_jax.models.trees.files import Branch
from pbcm_jax.models.trees.restrictions import Restricted, as_lines, restricted

_MOST_PARAMETERS = 500


def tree(
    equations: Any, restrictions: Any = (), *, name: str | None = None, encoding: str = "utf-8"
) -> Model:
    """A multinomial processing tree (Batchelder and Riefer, 1999). `tree_data` makes its data.

    Args:
        equations: The path of an `.eqn` file or of MPTinR's `.model`, or the lines of either.
        restrictions: Texts such as "a = u", "g = 0.5" and "G1 < G2 < G3", or the path of a file of
            them. An order becomes one `Ordered` parameter, named like "G1<G2<G3".
        name: By default the file's, with the restrictions.
        encoding: That of the files.
    """
    is_text = isinstance(equations, str) and len(equations.splitlines()) > 1
    lines = files.lines_of(equations, "equations") if is_text else files.read(equations, encoding)
    path = Path("tree" if is_text else equations)
    if not (branches := files.branches_of(lines, path.suffix.lower())):
        raise ValueError(f"{path.name} has no branches.")
    names = sorted(names_in(term for branch in branches for term in branch.terms), key=naturally)
    if len(names) > _MOST_PARAMETERS:
        raise ValueError(
            f"{path.name} has {len(names):,} parameters, and the limit is {_MOST_PARAMETERS}."
        )
    rules = as_lines(restrictions, encoding)
    fn = Trees(branches, restricted(names, rules))
    usual = path.stem + f"({', '.join(line.text for line in rules)})" * bool(rules)
    return Model(fn, fn.spaces, name=usual if name is None else name, check=fn.check)


class Trees:
    """A row of probabilities for each tree, padded with categories that never occur."""

    def __init__(self, branches: Sequence[Branch], restrictions: Restricted) -> None:
        self.spaces, self.places = restrictions
        trees: dict[str, set[str]] = {}
        for branch in branches:
            trees.setdefault(branch.tree, set()).add(branch.category)
        self.shape = len(trees), max(map(len, trees.values()))
        self.cells, self.layout = laid_out(trees.values())

        terms = [
            (self.cells[branch.category], term) for branch in branches for term in branch.terms
        ]
        one = (("", 1.0),)
        factors = {
            f: i
            for i, f in enumerate(dict.fromkeys([one, *(f for _, t in terms for f in t.factors)]))
        }
        self.linear = np.array(
            [[dict(f).get(name, 0) for f in factors] for name in ("", *self.places)], float
        )
        self.factors = np.zeros((max(1, *(len(t.factors) for _, t in terms)), len(terms)), "int32")
        self.weights = np.zeros((len(terms), *self.shape))
        for i, (cell, term) in enumerate(terms):
            self.factors[: len(term.factors), i] = [factors[f] for f in term.factors]
            self.weights[i, *cell] = term.coefficient
        self._require_sums(branches)

    def __call__(self, params: Params, design: PyTree) -> Multinomial:
        return Multinomial(design["n"], self._probabilities(params, jnp))

    def _probabilities(self, params: Params, xp: ModuleType) -> Numbers:
        """Parameters may have leading axes of conditions, as `vary` gives them."""
        own = (
            params[name] if i is None else params[name][..., i] for name, i in self.places.values()
        )
        values = xp.stack(xp.broadcast_arrays(1.0, *own), axis=-1)
        exactly = {"precision": "highest"} if xp is jnp else {}
        factors = xp.matmul(values, self.linear, **exactly)
        branches = factors[..., self.factors[0]]
        for step in self.factors[1:]:
            branches = branches * factors[..., step]
        return xp.tensordot(branches, self.weights, 1, **exactly)

    def _some_values(self, spaces: Mapping[str, Any], count: int) -> Params:
        rng = np.random.default_rng(0)
        return {
            name: space.lower
            + (space.upper - space.lower) * rng.uniform(0.2, 0.8, (count, *space.shape))
            for name, space in spaces.items()
        }

    def _require_sums(self, branches: Sequence[Branch]) -> None:
        with np.errstate(all="ignore"):
            sums = self._probabilities(self._some_values(self.spaces, 3), np).sum(axis=-1)
        for *_, row in np.argwhere(~(np.abs(sums - 1) < ROUNDING))[:1]:
            own = [branch for branch in branches if self.cells[branch.category][0] == row]
            raise own[0].line.error(
                f"the branches of tree {own[0].tree!r}, from here to line {own[-1].line.number}, "
                "do not sum to 1. Look for one that is missing or repeated, or a misspelt "
                "parameter, and write a third as 1/3"
            )

    def check(self, model: Model, design: PyTree) -> None:
        if design.get("categories", self.layout) != self.layout:
            raise ValueError(
                f"Model {model.name!r} has other categories than the model that tree_data was "
                "given. Use the same labels, in the same trees, in every file."
            )
        n = np.asarray(design["n"])  # Other entries are for `vary`, whose model this does not see.
        if (
            design.keys() <= {"n", "categories"}
            and n.ndim < 2
            and (names := self._unidentified(model, np.broadcast_to(n, self.shape[0]) > 0))
        ):
            warnings.warn(
                f"Model {model.name!r} is not identified: other values of {', '.join(names)} fit "
                "any data as well. Add a restriction.",
                stacklevel=2,
            )

    def _unidentified(self, model: Model, observed: np.ndarray) -> list[str]:
        """Those that the Jacobian's null space moves, at a generic point, by complex steps."""
        free = [
            (name, index)
            for name, space in model.params.items()
            if space.n_free
            for index in np.ndindex(space.shape)
        ]
        if not free:
            return []
        params = {
            name: np.repeat(value + 0j, len(free), 0)
            for name, value in self._some_values(model.params, 1).items()
        }
        for row, (name, index) in enumerate(free):
            params[name][row, *index] += 1e-30j
        slopes = 1e30 * self._probabilities(params, np).imag[:, observed].reshape(len(free), -1)
        directions, sizes, _ = np.linalg.svd(np.pad(slopes, ((0, 0), (0, len(free)))), False)
        moved = np.abs(directions[:, sizes <= 1e-11 * sizes[0]]).max(axis=1, initial=0) > 1e-4
        return list(
            dict.fromkeys(name for (name, _), is_open in zip(free, moved, strict=True) if is_open)
        )
