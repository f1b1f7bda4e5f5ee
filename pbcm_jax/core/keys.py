"""Random streams. Each purpose, model and replicate has a key of its own.

So a replicate draws the same numbers whatever else is run, and in whatever order.
"""

import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbcm_jax.core.arrays import is_whole

Key = Array | int
PARAMETERS, DATA, RESAMPLE, SECOND_ROUND, LEFT_OUT, PLOTTED = range(6)


def as_key(key: Any) -> Array:
    """A typed JAX key, from a key of either style or an integer seed."""
    if is_whole(key, -(2**63)) and key < 2**64:
        # Unlike `random.key`, this keeps the high bits of a seed in float32 mode too.
        words: Any = np.array(divmod(int(key) % 2**64, 2**32), "uint32")
        return as_keys(words)
    dtype, shape = getattr(key, "dtype", np.dtype(object)), getattr(key, "shape", None)
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) and shape == ():
        return key
    if dtype == np.uint32 and shape == (2,):
        return as_keys(key)
    if dtype == np.uint32 and shape == (4,):
        default = jax.default_prng_impl.value
        return jax.random.wrap_key_data(key, impl=default if "rbg" in default else "rbg")
    if isinstance(key, jax.Array) and jnp.issubdtype(dtype, np.integer) and shape == ():
        return jax.random.key(key)
    raise TypeError(
        f"key must be one JAX key or a whole number, not {key!r}. It is the first argument."
    )


def key_shape() -> jax.ShapeDtypeStruct:
    return jax.eval_shape(lambda: as_key(0))


def as_keys(bits: Array) -> Array:
    return jax.random.wrap_key_data(bits, impl="threefry2x32")


def stream_number(name: str) -> int:
    """Random streams go by name, so reordering or adding models changes no model's data."""
    return zlib.crc32(name.encode(errors="backslashreplace"))


def key_for(key: Array, name: str) -> Array:
    return jax.random.fold_in(key, jnp.uint32(stream_number(name)))


class Stream(NamedTuple):
    """The random numbers of a run, or of its pilot."""

    key: np.ndarray  # Its bits, which belong to no device.
    pilot: bool = False
    participant: str = ""

    @classmethod
    def of(cls, key: Key) -> "Stream":
        return cls(np.asarray(jax.random.key_data(as_key(key))))

    def root(self, purpose: int, name: str) -> np.ndarray:
        """The two words from which `replicate_keys` counts."""
        path = (int(self.pilot), purpose, stream_number(name), *map(ord, self.participant))
        return np.random.SeedSequence(self.key.tolist(), spawn_key=path).generate_state(2)


def replicate_keys(root: Array, index: Array) -> Array:
    """Threefry is a block cipher, so keys that differ by a counter are independent."""
    return as_keys(jnp.stack([jnp.broadcast_to(root[0], index.shape), root[1] + index], axis=1))
