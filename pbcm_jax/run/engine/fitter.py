"""One model's compiled kernels, driven from NumPy over any number of data sets."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pbcm_jax.core.arrays import PyTree, float_dtype
from pbcm_jax.core.fitting import descend as lanes
from pbcm_jax.core.fitting.fit import fit_stamp, static_gof
from pbcm_jax.core.fitting.objective import Gof, Objective, is_cellwise
from pbcm_jax.core.fitting.probe import Finding, is_needed
from pbcm_jax.core.fitting.search import uses_fitter
from pbcm_jax.core.fitting.solvers import interior as sprint
from pbcm_jax.core.fitting.solvers.base import Solver
from pbcm_jax.core.fitting.solvers.interior import InteriorNewton
from pbcm_jax.core.fitting.solvers.newton import ProjectedNewton
from pbcm_jax.core.fitting.sparsity import compress
from pbcm_jax.core.fitting.starts import Library
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.model import Model
from pbcm_jax.outcome import Status
from pbcm_jax.run.engine import kernels
from pbcm_jax.run.engine.blocks import block_size, in_blocks, length, padded, rows_of, stacked
from pbcm_jax.run.engine.kernels import Recipe, Score

_SURVEYED = 8  # Points at which the Jacobian's pattern is read.
_LANES_PER_START, _LANES_PER_PROBE = 16, 64  # About how many points each scores at once.


class Fitter:
    """Fits one model under one design. Data have a leading axis of data sets.

    Descents are described by *ends*, the rows that `lanes.unpack` reads.
    """

    def __init__(
        self, model: Model, design: PyTree, gof: Gof, solver: Solver, backend: str
    ) -> None:
        self.model, self.design, self.gof, self.solver = model, design, gof, solver
        self.outline, self.backend = inputs.outline(model, design), backend
        self.recipe = Recipe(static_gof(gof), fit_stamp(model, design, self.outline.data, gof))
        self.size = sum(space.n_coordinates for space in model.params.values())
        self.block = block_size(max(self.outline.n_cells, self.size), backend)
        self.lanes = min(
            self.block // 8, lanes.lane_count(self.outline.n_cells, self.size, backend)
        )
        self.capacity = self.block  # Descents per call.
        self.solves_itself = uses_fitter(model, gof)
        self.reverse_only, self.needs_probes = _traits(model, design, gof, solver)
        self.sprint: InteriorNewton | None = None
        self._describe()

    def _describe(self) -> None:
        # A built-in distribution at no particular parameters, for what depends on n alone.
        self.blank, trials = jax.device_get(kernels.describe(self.model, self.design, self.recipe))
        self.n_trials = float(self.outline.n_cells if trials is None else trials)
        n = np.ravel(getattr(self.blank, "n", 0))
        if np.any(odd := ~(n >= 0) | (n != np.round(n))):
            raise ValueError(
                f"design gives model {self.model.name!r} a cell with n = {n[odd][0]}. A number of "
                "trials must be a whole number of at least 0."
            )

    def under(self, design: PyTree) -> "Fitter":
        """This fitter for another design of the same shapes, without tracing anything."""
        other = copy.copy(self)
        # Each of many designs brings few data sets, and padding those is much of their cost.
        other.design, other.capacity = design, max(self.block // 8, self.lanes)
        other._describe()
        return other

    def prepare(self, data: PyTree) -> None:
        prepare_all([self], [data])

    @property
    def lean_forms(self) -> list[InteriorNewton]:
        """The lean solver on observed and on expected curvature, if it applies."""
        lean = self.sprint
        return [lean._replace(use_information=choice) for choice in (False, True)] if lean else []

    def survey(self, data: PyTree) -> np.ndarray | None:
        """If the lean solver applies, which coordinates reach which cells."""
        if not (
            isinstance(self.solver, ProjectedNewton)
            and is_cellwise(self.outline.kind, self.gof)
            and all(space.bounded for space in self.model.params.values())
            and self.size > 0
            and not self.reverse_only
        ):
            return None
        points = self.starts(rows_of(data, slice(1)), np.zeros(1, int), 0, _SURVEYED)[0]
        return np.asarray(kernels.reach(self.model, self.design, points, self.recipe))

    def _typed(self, data: PyTree) -> PyTree:
        """Another model's samples, in the types of this one's."""

        def convert(values: np.ndarray, like: jax.ShapeDtypeStruct) -> np.ndarray:
            converted = np.asarray(values, like.dtype)
            if converted.dtype.kind != "f" and np.any(converted != values):
                raise ValueError(
                    f"models must describe the same data, but {self.model.name!r} takes values of "
                    f"type {like.dtype}, and a rival simulates {values[converted != values][0]}."
                )
            return converted

        return jax.tree.map(convert, data, self.outline.data)

    def _run(self, kernel: Callable[..., PyTree], size: int, data: PyTree, *columns: Any) -> PyTree:
        """A kernel's answer to each task, `size` a call. Arrays begin (data sets, tasks)."""
        n, count = columns[0].shape[:2]
        data, flat = self._typed(data), [a.reshape(n * count, *a.shape[2:]) for a in columns]
        parts = []
        for first in range(0, n * count, size):
            rows = np.arange(first, min(first + size, n * count), dtype="int32") // count
            some = rows_of(data, slice(rows[0], rows[-1] + 1))
            own = rows_of(flat, slice(first, first + size))
            some, owners, own = padded((some, rows - rows[0], own), size)
            tasks = kernels.Tasks(some, owners, own, np.int32(len(rows)))
            answers = kernel(self.model, self.design, tasks, recipe=self.recipe)
            parts.append(rows_of(jax.tree.map(np.asarray, answers), slice(len(rows))))
        return jax.tree.map(lambda a: a.reshape(n, count, *a.shape[1:]), stacked(parts))

    def starts(
        self,
        data: PyTree,
        seeds: np.ndarray,
        first: int,
        count: int,
        library: Library | None = None,
        best: np.ndarray | None = None,
        *,
        patient: bool = False,
    ) -> np.ndarray:
        """(data sets, count, coordinates), from number `first` on in each seed's sequence."""
        n = length(data)
        if not self.size:
            return np.zeros((n, count, 0))
        parents = lanes.parents(lanes.unreached(n, self.size) if best is None else best)
        columns = (
            np.broadcast_to(seeds.astype("uint32")[:, None], (n, count)),
            np.broadcast_to(np.arange(first, first + count, dtype="int32"), (n, count)),
            np.broadcast_to(parents[:, None], (n, count, self.size)),
        )
        kernel = functools.partial(
            kernels.propose,
            library=library or Library.of(parents[:0]),
            patient=np.bool_(patient or not library),  # Without one, no parent is any good.
            width=max(1, self.lanes // _LANES_PER_START),
        )
        return self._run(kernel, self.block // 8, data, *columns)

    def probe(self, data: PyTree, ends: np.ndarray) -> Finding:
        """What `core.probe` finds around each data set's end."""
        report = lanes.unpack(ends[:, None])
        kernel = functools.partial(kernels.probe, width=max(1, self.lanes // _LANES_PER_PROBE))
        found = self._run(kernel, self.block // 8, data, report.x, report.margin)
        return rows_of(found, (slice(None), 0))

    def own_ends(self, data: PyTree) -> np.ndarray:
        """The answers of the model's own fitter."""
        kernel = functools.partial(kernels.own_ends, self.model, self.design, recipe=self.recipe)
        return in_blocks(kernel, self.block // 8, self._typed(data))

    def descend(
        self, data: PyTree, points: np.ndarray, lean: InteriorNewton | None, *, long: bool = False
    ) -> np.ndarray:
        """The end of a descent from each of `points`: (data sets, starts, ...)."""
        n, count, _ = points.shape
        if not self.size:
            ends = np.zeros((n, count, 4), float_dtype())
            ends[..., 0] = self.score(data, points[:, 0]).loss[:, None]
            ends[..., 2] = np.where(np.isfinite(ends[..., 0]), Status.CONVERGED, Status.INFEASIBLE)
            return ends
        steps = sprint.MAX_STEPS if lean else self.solver.scouting_steps
        steps = self.solver.max_steps if long else min(steps, self.solver.max_steps)
        kernel = functools.partial(
            kernels.descend_lean if lean else kernels.descend,
            steps=np.int32(steps),
            lean=lean,
            solver=None if lean else self.solver,
            width=self.lanes,
        )
        return self._run(kernel, self.capacity, data, np.asarray(points, float_dtype()))

    def score(self, data: PyTree, x: np.ndarray) -> Score:
        kernel = functools.partial(kernels.score, self.model, self.design, recipe=self.recipe)
        return in_blocks(kernel, self.block // 8, self._typed(data), np.asarray(x, float_dtype()))

    def baseline(self, data: PyTree) -> np.ndarray:
        """The part of the GOF that no parameter changes, which `score` leaves out."""
        if self.blank is None or self.gof != "nll":
            return np.zeros(length(data))
        kernel = functools.partial(kernels.saturated, self.blank)
        return in_blocks(kernel, self.block // 8, self._typed(data))

    def has_baseline_of(self, other: "Fitter") -> bool:
        n, other_n = (getattr(fitter.blank, "n", 0) for fitter in (self, other))
        return self.outline.kind is other.outline.kind and np.array_equal(n, other_n)

    def check(self, data: PyTree, label: str, *, many: bool) -> None:
        """Raise if any data set is impossible."""
        kernel = functools.partial(kernels.faults, self.blank)
        if self.blank is None:
            known = self.model, inputs.blank_params(self.model), self.design
            kernel = functools.partial(kernels.model_faults, *known, recipe=self.recipe)
        for first in range(0, length(data), self.block):
            batch = rows_of(data, slice(first, first + self.block))
            faults = in_blocks(kernel, self.block // 8, batch)
            bad = sum(mask.reshape(len(mask), -1).any(axis=1) for mask in faults.values())
            if np.any(bad):
                row = np.flatnonzero(bad)[0]
                name = f"In data set {first + row}, {label}[{first + row}]" if many else label
                inputs.refuse_faults(rows_of(faults, row), rows_of(batch, row), name)


def _traits(model: Model, design: PyTree, gof: Gof, solver: Solver) -> tuple[bool, bool]:
    """Whether the loss has only reverse-mode derivatives, and whether its fits need probes."""
    found = []

    def inspect(model: Model, design: PyTree) -> None:
        objective = Objective(model, design, gof)
        needed = objective.coordinates.size > 0 and is_needed(objective.program, solver)
        found.append((objective.program.reverse_only, needed))

    jax.eval_shape(inspect, model, design)
    return found[0]


def prepare_all(fitters: Sequence[Fitter], batches: Sequence[PyTree]) -> None:
    """Ready one model's fitters, each from its first data set.

    Those of one shape share a sparsity pattern, since each pattern is compiled separately.
    """
    reaches: dict[Recipe, Any] = {}
    for fitter, batch in zip(fitters, batches, strict=True):
        if (reach := fitter.survey(batch)) is not None:
            reaches[fitter.recipe] = reach | reaches.get(fitter.recipe, False)
    patterns = {recipe: compress(reach) for recipe, reach in reaches.items()}
    for fitter in fitters:
        if fitter.recipe in patterns:
            solver = fitter.solver
            fitter.sprint = InteriorNewton(
                solver.tolerance, solver.resolution, True, patterns[fitter.recipe]
            )
