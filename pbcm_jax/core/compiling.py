"""How this package compiles functions that run a user's code."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")

# XLA's default leaves half of an AVX-512 register idle. Other hardware ignores these options.
FAST_CODE = {"xla_cpu_prefer_vector_width": 512}
# The older emitters, which later versions lack, compile in half the time.
FAST_COMPILE = FAST_CODE | (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
)


def compiled(options: Any = None, **settings: Any) -> Callable[..., Any]:
    """`jit` as a decorator, except that the compiled code holds copies of the arrays that it reads.

    While anything holds JAX's conversion of a NumPy array, as to float32, every later trace is
    given that conversion. An edit in place would go unseen.
    """

    def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(fn)
        def with_copies(*args: Any, **kwargs: Any) -> Any:
            traced, outputs = jax.make_jaxpr(lambda: fn(*args, **kwargs), return_shape=True)()
            arrays = [np.array(a) if isinstance(a, np.ndarray) else a for a in traced.consts]
            leaves = jax.core.eval_jaxpr(traced.jaxpr, arrays)
            return jax.tree.unflatten(jax.tree.structure(outputs), leaves)

        return jax.jit(with_copies, compiler_options=options, **settings)

    return decorate


def with_standard_rules(fn: Callable[Arguments, Answer]) -> Callable[Arguments, Answer]:
    """Suspends those of JAX's checks that would only raise, and so can change no result.

    A search broadcasts, and tries points at which the loss is NaN or infinite, on purpose.
    """

    @functools.wraps(fn)
    def relaxed(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Answer:
        with (
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.debug_nans(False),
            jax.debug_infs(False),
        ):
            return fn(*args, **kwargs)

    return relaxed
