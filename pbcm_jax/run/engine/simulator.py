"""One model's parameters and data sets for numbered replicates, which stay on the device."""

import copy
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import PyTree, float_dtype
from pbcm_jax.core.closure import fingerprint
from pbcm_jax.core.crossfit.generate import Replicates, generate, sample_each
from pbcm_jax.core.crossfit.priors import MOST_REJECTIONS, Prior, infeasible_prior
from pbcm_jax.core.distributions.base import Distribution
from pbcm_jax.core.keys import DATA, PARAMETERS, Stream
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.model.recorded import for_sampling
from pbcm_jax.core.rows import download, pieces, stacked, upload


class Drawn(NamedTuple):
    data: PyTree  # This and the next are blocks on the device.
    x: Array
    params: Params
    rejected: np.ndarray
    failed: np.ndarray  # Where an external model's code did.


class Simulator:
    def __init__(self, model: Model, design: PyTree, block: int, prior: Prior | None = None):
        self.model, self.block, self.prior = model, block, prior
        recorded = for_sampling(model, design)
        self.fingerprint = fingerprint(recorded.fn)
        self._model, self._design, self._prior = jax.device_put((recorded, design, prior))

    def under(self, design: PyTree) -> "Simulator":
        """This simulator for another design of the same shapes, without tracing anything."""
        other = copy.copy(self)
        other._design = jax.device_put(design)
        return other

    def replicates(self, index: np.ndarray) -> Replicates:
        return Replicates(upload(index.astype("uint32"), self.block), np.int32(len(index)))

    def simulate(
        self, stream: Stream, replicates: Replicates, params: Params | None, purpose: int = DATA
    ) -> Drawn:
        """A block of data sets, from these parameters or else from the prior."""
        name, prior = self.model.name, self._prior if params is None else None
        roots = stream.root(PARAMETERS, name), stream.root(purpose, name)
        count, (roots, replicates) = int(replicates.real), jax.device_put((roots, replicates))
        given = params and upload(
            jax.tree.map(lambda a: np.asarray(a, float_dtype()), params), self.block
        )
        data, x, *checks = generate(self._model, self._design, prior, given, roots, replicates)
        if isinstance(data, Distribution):
            data = sample_each(data, roots[1], replicates)
        params, rejected, outside = download(checks, count)
        if np.any(rejected == MOST_REJECTIONS):
            raise infeasible_prior(self.model)
        for key, rows in outside.items():
            if rows.any():
                raise ValueError(
                    f"The prior for model {name!r} gives {key} = {params[key][rows][0]}, outside "
                    f"{self.model.params[key]}. Narrow the prior, or widen the space."
                )
        return Drawn(data, x, params, rejected, np.zeros(count, bool))

    def fetch(
        self, stream: Stream, index: np.ndarray, params: Params | None, purpose: int = DATA
    ) -> tuple[PyTree, np.ndarray, np.ndarray]:
        """Any number of data sets on the host, their parameters' coordinates, and which failed."""
        parts = []
        for some, given in pieces((index, params), self.block):
            found = self.simulate(stream, self.replicates(some), given, purpose)
            parts.append((*download(found[:2], len(some)), found.failed))
        data, x, failed = stacked(parts)
        if all(np.isnan(leaf).all() for leaf in jax.tree.leaves(data)):
            raise ValueError(
                f"Model {self.model.name!r} simulates only NaN. Check that the design's numbers of "
                "trials are whole numbers."
            )
        return data, x, failed
