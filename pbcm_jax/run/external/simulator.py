"""An external model's data sets for numbered replicates."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from pbcm_jax.core.arrays import Numbers, PyTree
from pbcm_jax.core.callbacks import contents
from pbcm_jax.core.closure import digest
from pbcm_jax.core.crossfit.generate import Replicates
from pbcm_jax.core.crossfit.priors import Prior
from pbcm_jax.core.keys import DATA, Stream
from pbcm_jax.core.model import inputs
from pbcm_jax.core.model.external import Code
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.rows import padded, rows_of
from pbcm_jax.run.engine.simulator import Drawn, Simulator
from pbcm_jax.run.external.jobs import Failure, Jobs

_MOST_DRAWS = 1000  # From the prior, for one replicate.


class ExternalSimulator(Simulator):
    """Parameters are drawn as for any model, and the workers make data of them."""

    def __init__(self, model: Model, jobs: Jobs, block: int, prior: Prior | None = None) -> None:
        nothing = SimpleNamespace(sample=lambda key: jnp.zeros(()), log_prob=lambda data: data)
        super().__init__(Model(lambda *_: nothing, model.params, name=model.name), {}, block, prior)
        self.jobs = jobs
        self.fingerprint = digest(
            contents((jobs.code.simulate, jobs.code.varying and jobs.code.varying.factors))
        )

    def under(self, design: PyTree) -> "ExternalSimulator":
        """Its jobs hold the design."""
        return self

    def simulate(
        self, stream: Stream, replicates: Replicates, params: Params | None, purpose: int = DATA
    ) -> Drawn:
        """Where that fails, the data are a mere example, which any model can take."""
        name, count = self.model.name, int(replicates.real)
        root, numbers = stream.root(purpose, name).tolist(), np.asarray(replicates.numbers)
        found: dict[Numbers, PyTree] = {}
        rejected, waiting = np.zeros(count, "int32"), np.arange(count)
        x, values = jax.tree.map(np.array, super().simulate(stream, replicates, params)[1:3])
        for attempt in range(_MOST_DRAWS):
            if attempt:
                again = stream._replace(participant=f"{stream.participant}\0{attempt}")
                fresh = super().simulate(again, replicates, None)[1:3]
                for old, new in zip(*map(jax.tree.leaves, ((x, values), fresh)), strict=True):
                    old[waiting] = np.asarray(new)[waiting]
            tasks = [
                ([*root, int(numbers[row])], rows_of(values, row), self.jobs.shapes)
                for row in waiting
            ]
            found |= zip(waiting, self.jobs.map(_sample, waiting, tasks), strict=True)
            waiting = waiting[[found[row] is None for row in waiting]]
            if params is not None or not waiting.size:
                break
            rejected[waiting] += 1
        else:
            raise ValueError(
                f"The prior gives model {name!r} no feasible parameters: simulate gave None or NaN "
                f"for {_MOST_DRAWS:,} draws in a row. Narrow the prior."
            )
        self.jobs.note(["simulate gave None or NaN at fitted parameters"] * bool(waiting.size))
        failed = np.array([each is None or isinstance(each, Failure) for each in found.values()])
        data = [
            self.jobs.example if lost else each
            for each, lost in zip(found.values(), failed, strict=True)
        ]
        block = padded(
            jax.tree.map(lambda *leaves: np.stack(leaves, dtype=float), *data), self.block
        )
        return Drawn(block, x, values, rejected, failed)


def _sample(code: Code, design: PyTree, seed: list[int], params: Params, shapes: PyTree) -> PyTree:
    data = code.sample(np.random.default_rng(seed), params, design)
    if data is None:  # If that is down to the seed, no other parameters would help.
        data = code.sample(np.random.default_rng([*seed, int(digest(params), 16)]), params, design)
    if data is not None and inputs.shapes_of(data) != shapes:
        given, usual = (jax.tree.map(lambda a: list(a.shape), each) for each in (data, shapes))
        raise ValueError(f"simulate gave data of shape {given}, and otherwise gives {usual}")
    return data
