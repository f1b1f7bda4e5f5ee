"""Trial-by-trial data, in which each response depends on what came before."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pbcm_jax.core.arrays import PyTree, as_array, as_arrays, as_float
from pbcm_jax.core.distributions.discrete import Categorical
from pbcm_jax.core.distributions.faults import Faults, data_faults, has_fault
from pbcm_jax.core.distributions.foreign import adapted


class Sequential:
    """An agent that responds, gets feedback and learns, trial after trial.

    Data are `{"response": ..., "feedback": ...}`, with trials along the first axis. In a sample
    the agent learns from its own responses, and in `log_prob` from those in the data.

    Args:
        respond: `(state, x) -> distribution` of one trial's response.
        update: `(state, x, response, feedback) -> state` for the next trial.
        state: The first trial's state: any pytree of arrays.
        inputs: Arrays with one row per trial, of which `x` is one. A single number stands for
            every trial.
        feedback: `(key, x, response) -> feedback`: the environment, which is simulated but not
            scored. Without it, feedback is None.
        mask: True for each trial that counts. The others are not scored, leave the state as it
            was and add nothing to BIC's N. Their data and inputs may hold anything, such as NaN.
    """

    def __init__(
        self,
        respond: Callable[[PyTree, PyTree], Any],
        update: Callable[[PyTree, PyTree, PyTree, PyTree], PyTree],
        state: PyTree,
        inputs: PyTree,
        *,
        feedback: Callable[[Array, PyTree, PyTree], PyTree] | None = None,
        mask: Any = None,
    ) -> None:
        self._respond, self._update = respond, update
        self._feedback = (lambda key, x, response: None) if feedback is None else feedback
        if not all(map(callable, (respond, update, self._feedback))):
            raise TypeError(
                "Sequential needs functions: respond(state, x), update(state, x, response, "
                "feedback) and, if given, feedback(key, x, response)."
            )
        self.length, self.inputs = _by_trial(inputs)
        self.mask = None if mask is None else jnp.asarray(as_array(mask, "Sequential: mask"))
        if self.mask is not None and self.mask.shape != (self.length,):
            raise ValueError(
                f"Sequential: mask has shape {self.mask.shape}, but the inputs have {self.length} "
                "trials. Give True or False for each."
            )
        self.state, self._trial_data = self._settled(state)

    def sample(self, key: Array) -> dict[str, PyTree]:
        """One data set. What it holds for masked trials is of no account."""

        def step(state: PyTree, row: PyTree) -> tuple[PyTree, PyTree]:
            key, x, counts = row
            data = self._draw(key, state, x)
            return self._learn(state, x, data, counts), data

        keys = jax.random.split(key, self.length)
        return lax.scan(step, self.state, (keys, self.inputs, self._counted()))[1]

    def log_prob(self, data: PyTree) -> Array:
        """The log probability of the responses, given the feedback."""
        value = self._replay(data, _trial_log_prob).sum()
        return jnp.where(has_fault(self._unreadable(data)), jnp.nan, value)

    def faults(self, data: PyTree) -> Faults:
        """Where the data are impossible."""
        found = self._replay(data, functools.partial(data_faults, whole=True))
        faults = {(f"['response']{path}", cause): bad for (path, cause), bad in found.items()}
        return faults | self._unreadable(data)

    def n_trials(self) -> Array:
        """BIC's N: the trials that count. A response that is a count out of n stands for n."""

        def size(x: PyTree) -> Array:
            trial = self._trial(self.state, x)
            return trial.n_trials() if hasattr(trial, "n_trials") else as_float(1)

        sizes = jax.vmap(size)(self.inputs)
        return (sizes if self.mask is None else jnp.where(self.mask, sizes, 0)).sum()

    @property
    def mean(self) -> Array:
        raise TypeError(
            "Sequential has no mean, since each trial's depends on the responses before it. "
            "Use gof='nll', or a gof function."
        )

    def _counted(self) -> Array | None:
        return None if self.mask is None else self.mask != 0

    def _trial(self, state: PyTree, x: PyTree) -> Any:
        trial = self._respond(state, x)
        if not (hasattr(trial, "sample") and hasattr(trial, "log_prob")):
            raise TypeError(
                f"Sequential: respond returned {type(trial).__name__}, not a distribution. Wrap "
                "its prediction, as in `return pbcm.Categorical(p)`."
            )
        return adapted(trial)

    def _draw(self, key: Array, state: PyTree, x: PyTree) -> dict[str, PyTree]:
        own, environment = jax.random.split(key)
        response = self._trial(state, x).sample(own)
        feedback = jax.tree.map(jnp.asarray, self._feedback(environment, x, response))
        return {"response": response, "feedback": feedback}

    def _learn(self, state: PyTree, x: PyTree, data: PyTree, counts: Array | None = None) -> PyTree:
        new = _as_state(self._update(state, x, data["response"], data["feedback"]))
        new = jax.tree.map(lambda leaf, old: leaf.astype(old.dtype), new, state)
        if counts is None:
            return new
        return jax.tree.map(lambda leaf, old: jnp.where(counts, leaf, old), new, state)

    def _settled(self, state: PyTree) -> tuple[PyTree, PyTree]:
        """The state in the types that learning gives it, and the types of one trial's data."""

        def one_trial(state: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
            x = jax.tree.map(lambda leaf: leaf[0], inputs)
            data = self._draw(jax.random.key(0), state, x)
            return _as_state(self._update(state, x, data["response"], data["feedback"])), data

        state = _as_state(state)
        with contextlib.suppress(TypeError, IndexError):  # Raised if they serve as indices.
            # In an array of integers, `values.at[choice].add(0.3)` would add nothing.
            floats = jax.tree.map(lambda a: a * 1.0 if a.ndim and a.dtype.kind == "i" else a, state)
            jax.eval_shape(one_trial, floats, self.inputs)
            state = floats
        while True:
            new, data = jax.eval_shape(one_trial, state, self.inputs)
            before, after = (jax.tree.map(lambda a: list(a.shape), tree) for tree in (state, new))
            if before != after:
                raise ValueError(
                    f"Sequential: the state has shapes {before}, but update returns {after}. "
                    "Return a state that is laid out as the first one."
                )
            wider = jax.tree.map(lambda a, b: a.astype(jnp.result_type(a, b.dtype)), state, new)
            if all(jax.tree.leaves(jax.tree.map(lambda a, b: a.dtype == b.dtype, state, wider))):
                return wider, data
            state = wider

    def _given(self, data: PyTree) -> PyTree:
        """The data as floats, checked against a sample's layout."""
        data = as_arrays(data, "data")
        data = {"feedback": None} | data if isinstance(data, dict) else data
        wanted = jax.tree.map(lambda leaf: [self.length, *leaf.shape], self._trial_data)
        given = jax.tree.map(lambda leaf: list(leaf.shape), data)
        if given != wanted:
            raise ValueError(
                f"data have shapes {given}, but this Sequential describes {wanted}. "
                "Give one row per trial."
            )
        return jax.tree.map(as_float, data)

    def _unreadable(self, data: PyTree) -> Faults:
        """Faults that converting the data to a sample's types would hide."""
        faults: Faults = {}
        leaves = jax.tree.leaves_with_path(self._given(data))
        for (path, leaf), like in zip(leaves, jax.tree.leaves(self._trial_data), strict=True):
            causes = {"is missing or infinite": ~jnp.isfinite(leaf)}
            if not jnp.issubdtype(like.dtype, jnp.floating):
                cause = f"is not of the type that the model simulates, {like.dtype}"
                causes[cause] = leaf.astype(like.dtype) != leaf
            if self.mask is not None:
                mask = self.mask.reshape(-1, *[1] * like.ndim)
                causes = {cause: bad & (mask != 0) for cause, bad in causes.items()}
                causes["has a mask that is neither True nor False"] = (mask != 0) & (mask != 1)
            faults |= {(jax.tree_util.keystr(path), cause): bad for cause, bad in causes.items()}
        return faults

    def _replay(self, data: PyTree, visit: Callable[[Any, PyTree], PyTree]) -> PyTree:
        """`visit(distribution, response)` of each trial, or zeros where it does not count."""
        data = jax.tree.map(lambda a, b: a.astype(b.dtype), self._given(data), self._trial_data)

        def scored(state: PyTree, x: PyTree, data: PyTree) -> tuple[PyTree, PyTree]:
            return self._learn(state, x, data), visit(self._trial(state, x), data["response"])

        def step(state: PyTree, row: PyTree) -> tuple[PyTree, PyTree]:
            counts, *trial = row
            if counts is None:
                return scored(state, *trial)
            # Unlike `where`, a branch keeps a masked trial's NaN out of the gradient too.
            nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(scored, state, *trial)[1])
            return lax.cond(counts, scored, lambda state, *_: (state, nothing), state, *trial)

        return lax.scan(step, self.state, (self._counted(), self.inputs, data))[1]


def with_values_by_trial(make: Callable[[PyTree], Any], values: PyTree) -> Any:
    """`make(values)`, unless that is a `Sequential` whose steps expect one trial's values each."""
    whole, failure = None, None
    try:
        if not isinstance(whole := make(values), Sequential):
            return whole
    except (TypeError, ValueError) as error:
        failure = error
    first = None
    with contextlib.suppress(TypeError, ValueError, IndexError):
        first = make(jax.tree.map(lambda column: column[0], values))
    if not isinstance(first, Sequential) or whole and whole._trial_data == first._trial_data:
        if failure:
            raise failure
        return whole

    def on_trial(method: str, leading: PyTree, x: PyTree, *rest: PyTree) -> PyTree:
        own = make(x["values"])
        return getattr(own, method)(
            leading, jax.tree.map(lambda a: a[x["trial"]], own.inputs), *rest
        )

    respond, update, feedback = (
        functools.partial(on_trial, name) for name in ("_respond", "_update", "_feedback")
    )
    inputs = {"values": values, "trial": jnp.arange(first.length)}
    return Sequential(respond, update, first.state, inputs, feedback=feedback, mask=first.mask)


def _by_trial(inputs: PyTree) -> tuple[int, PyTree]:
    inputs = as_arrays(inputs, "Sequential: inputs")
    lengths = {len(leaf) for leaf in jax.tree.leaves(inputs) if leaf.ndim}
    if len(lengths) != 1 or 0 in lengths:
        shapes = jax.tree.map(lambda leaf: list(leaf.shape), inputs)
        raise ValueError(
            f"Sequential: inputs have shapes {shapes}. Give arrays with one row per trial or, if "
            "the model needs none, jnp.zeros(number_of_trials)."
        )
    (length,) = lengths
    return length, jax.tree.map(lambda a: jnp.broadcast_to(a, (length, *a.shape[1:])), inputs)


def _as_state(state: PyTree) -> PyTree:
    """Lists of numbers become arrays. Tuples stay, so that a state can be unpacked."""

    def is_row(node: Any) -> bool:
        return isinstance(node, list) and all(isinstance(entry, int | float) for entry in node)

    return jax.tree.map(jnp.asarray, state, is_leaf=is_row)


def _trial_log_prob(trial: Any, response: PyTree) -> Array:
    if not isinstance(trial, Categorical):
        return as_float(jnp.sum(trial.log_prob(response)))
    # The general formula is made for large counts, and costs several times as much.
    options = jnp.unstack(trial.p, axis=-1)
    chosen = sum(jnp.where(response == code, p, 0) for code, p in enumerate(options))
    return jnp.where(trial.feasible(), jnp.log(chosen).sum(), jnp.nan)
