"""What has been simulated of one model under one design, and what has been learnt from that."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from pbcm_jax.core.arrays import PyTree, float_dtype, for_backend
from pbcm_jax.core.closure import Closure, digest
from pbcm_jax.core.compiling import FAST_CODE, ONE_THREAD, compiled
from pbcm_jax.core.distributions.discrete import Multinomial
from pbcm_jax.core.distributions.simulated import inputs_read
from pbcm_jax.core.keys import as_key, key_shape
from pbcm_jax.core.model.coordinates import Coordinates
from pbcm_jax.core.model.model import Model, Params
from pbcm_jax.core.rows import padded, pieces, rows_of, stacked
from pbcm_jax.core.tree import Static
from pbcm_jax.run.emulation.network import MOST_ROWS, Network, as_inputs, trained
from pbcm_jax.run.engine.devices import Workers

_LANES = {"cpu": 256, "accelerator": 8192}
# A clock would make results depend on the machine, so the cost of a trial is estimated.
_SECONDS_PER_DRAW, _SECONDS_PER_NUMBER, _TURNS_OF_A_WHILE = 3e-8, 3e-10, 25
_RANDOM = "random_bits", "random_split", "random_fold_in"
_SEED = 2**63 + 1  # Of every emulator's simulations. No user's key is likely to be this.


class _Rows(NamedTuple):
    values: np.ndarray  # The parameters, as the network takes them.
    shares: np.ndarray  # (rows, cells..., outcomes).
    trials: np.ndarray


class Trial:
    """One trial in each cell, as a function of the coordinates, a key and the design."""

    def __init__(self, model: Model, design: PyTree) -> None:
        for name, space in model.params.items():
            if not space.bounded:
                raise ValueError(
                    f"Parameter {name!r} of model {model.name!r} needs finite bounds, within which "
                    "its Simulated distribution is learnt."
                )
        coordinates, efforts = Coordinates(model.params), []

        def trial(x: Array, key: Array, design: PyTree) -> tuple[Array, Array]:
            params = coordinates.decode(x)
            distribution = model.distribution(params, design)
            efforts.append(distribution.effort)
            return as_inputs(params), distribution.one_hot(key)

        arguments = np.zeros(coordinates.size, float_dtype()), key_shape(), design
        self.model, self.closure = model, Closure(trial, *arguments)
        traced = jax.make_jaxpr(self.closure)(*arguments)
        (self.inputs,), self.shape = (aval.shape for aval in traced.out_avals)
        self.effort, self.seconds = efforts[0], _seconds(traced.eqns)
        _, _, *self._reads = inputs_read(traced.jaxpr)

    def conditions(self, design: PyTree) -> str:
        """A hash that is the same for designs that differ only in what no trial reads, like n."""
        return digest(
            [a for a, read in zip(jax.tree.leaves(design), self._reads, strict=True) if read]
        )


class Emulator:
    def __init__(self, trial: Trial, design: PyTree) -> None:
        self.trial, self.design = trial, design
        self.network = Network.untrained(trial.inputs, math.prod(trial.shape))
        self.trials = 0  # In each cell, over all points.
        self.optima = np.zeros((0, Coordinates(trial.model.params).size))  # Of the last fits.
        self._rows: list[_Rows] = []

    def surrogate(self) -> Model:
        """The model, with the learnt probabilities in the place of its simulator."""
        model, network, shape = self.trial.model, self.network, self.trial.shape

        def learnt(params: Params, design: PyTree) -> Multinomial:
            p = network.probabilities(params, shape)
            return Multinomial(model.distribution(params, design).n, p)

        return model.with_code(Static(learnt))

    def simulate(self, x: np.ndarray, repeats: int, workers: Workers) -> np.ndarray:
        """The counts of so many fresh trials at each point, which are kept to learn from."""
        lanes = for_backend(_LANES, workers.backend)

        def count(job: tuple[int, np.ndarray]) -> PyTree:
            place = np.array([len(self._rows), job[0], repeats], "uint32")
            found = _count(self.trial.closure, self.design, padded(job[1], lanes), place)
            return rows_of(jax.device_get(found), slice(len(job[1])))

        values, counts = stacked(
            list(workers.map(count, enumerate(pieces(x.astype(float_dtype()), lanes))))
        )
        for row in np.argwhere(counts.sum(axis=-1) < repeats)[:1, 0]:
            model = self.trial.model
            params = {k: v.tolist() for k, v in Coordinates(model.params).decode(x[row]).items()}
            raise ValueError(
                f"A trial of model {model.name!r} gave none of the outcomes 0 to "
                f"{counts.shape[-1] - 1}, at {params}. It must give one everywhere in the spaces, "
                "so keep an outcome for trials that never finish."
            )
        self._rows.append(
            _Rows(values, (counts / repeats).astype("float32"), np.full(len(x), repeats))
        )
        self.trials += len(x) * repeats
        return counts

    def train(self, *, draft: bool) -> None:
        rows = stacked(self._rows)
        self.network = trained(
            *rows_of(rows, np.argsort(-rows.trials, stable=True)[:MOST_ROWS]), draft=draft
        )


@functools.partial(compiled, options=FAST_CODE | ONE_THREAD)
def _count(trial: Closure, design: PyTree, x: Array, place: Array) -> tuple[Array, Array]:
    """`place` holds the numbers of the round and of the job, and then the repeats."""
    root = jax.random.fold_in(jax.random.fold_in(as_key(_SEED), place[0]), place[1])

    def once(i: Array) -> tuple[Array, Array]:
        keys = jax.random.split(jax.random.fold_in(root, i), len(x))
        return jax.vmap(trial, (0, 0, None))(x, keys, design)

    values, like = once(place[2])
    start = jnp.zeros(like.shape, "int32")
    return values, lax.fori_loop(jnp.uint32(0), place[2], lambda i, n: n + once(i)[1], start)


def _seconds(outer: Sequence[Any]) -> float:
    total = 0.0
    for equation in outer:
        name = equation.primitive.name
        inner = [_seconds(jaxpr.eqns) for jaxpr in core.jaxprs_in_params(equation.params)]
        turns = _TURNS_OF_A_WHILE if name == "while" else equation.params.get("length", 1)
        size = sum(getattr(atom.aval, "size", 0) for atom in equation.outvars)
        each = _SECONDS_PER_DRAW if name in _RANDOM else _SECONDS_PER_NUMBER
        total += turns * sum(inner) if inner else size * each
    return total
