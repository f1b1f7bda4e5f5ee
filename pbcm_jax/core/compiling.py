"""How this package compiles functions that run a user's code, and how long it keeps them."""

import collections
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import ParamSpec, TypeVar

import jax
from jax import lax

from pbcm_jax.core.arrays import PyTree, is_traced

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")

Options = Mapping[str, int | str]

# Other hardware ignores these. XLA's default leaves half of an AVX-512 register idle.
FAST_CODE: dict[str, int | str] = {"xla_cpu_prefer_vector_width": 512}
# The older emitters, which later versions lack, compile in two thirds of the time.
FAST_COMPILE = FAST_CODE | (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
)
# Sharing a short loop between threads costs more than it saves.
ONE_THREAD = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
# A program holds up to about 1,000 memory mappings, and Linux aborts a process at 65,530.
MOST_PROGRAMS = 128

_programs: collections.OrderedDict[Hashable, Callable[..., PyTree]] = collections.OrderedDict()


def under_trace(tree: PyTree = ()) -> bool:
    """Whether a call on `tree` would be part of the caller's own `jit`, `vmap` or `grad`."""
    return is_traced((tree, lax.iota("int32", 1)))


def compiled(fn: Callable[..., Answer], options: Options = FAST_COMPILE) -> Callable[..., Answer]:
    """`jit`, with pytrees as positional arguments and static values as keywords.

    Users' functions come in as `Closure`s, so a program is found by what they compute. Each program
    is a function of its own, since that is what JAX frees compiled code with.
    """

    @functools.wraps(fn)
    def call(*args: PyTree, **static: Hashable) -> Answer:
        leaves, structure = jax.tree.flatten(args)
        shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
        nested = under_trace(leaves)  # Compiler options are only for the outermost `jit`.
        key = fn, structure, shapes, nested, *static.items()
        if (program := _programs.get(key)) is None:

            def flat(*leaves: PyTree) -> Answer:
                return fn(*jax.tree.unflatten(structure, leaves), **static)

            flat.__name__ = fn.__name__
            program = jax.jit(flat, compiler_options=None if nested else dict(options))
        program = _programs.setdefault(key, program)
        _programs.move_to_end(key)
        return program(*leaves)

    return call


def public(fn: Callable[Arguments, Answer]) -> Callable[Arguments, Answer]:
    """What every public function that compiles does first.

    It drops the programs that have gone unused for longest, which a call in progress must not do.
    It also suspends those of JAX's checks that would only raise: a search broadcasts, and tries
    points at which the loss is NaN or infinite, on purpose.
    """

    @functools.wraps(fn)
    def relaxed(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Answer:
        while len(_programs) > MOST_PROGRAMS:
            _programs.popitem(last=False)
        with (
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.debug_nans(False),
            jax.debug_infs(False),
        ):
            return fn(*args, **kwargs)

    return relaxed
