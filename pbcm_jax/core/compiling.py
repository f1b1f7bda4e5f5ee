"""How this package compiles functions that run a user's code, and how long it keeps them."""

import collections
import functools
import gc
import threading
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import ParamSpec, TypeVar

import jax
from jax import lax

from pbcm_jax.core.arrays import PyTree, is_traced

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")

Options = Mapping[str, int | str]

# Other hardware ignores these. XLA's default leaves half of an AVX-512 register idle.
FAST_CODE: dict[str, int | str] = {"xla_cpu_prefer_vector_width": 512}
FAST_COMPILE = dict(FAST_CODE)
if jax.__version_info__ < (0, 11):
    # The older emitters, which later versions lack, compile in two thirds of the time, but do not
    # vectorise a loop that overwrites its input.
    FAST_CODE["xla_cpu_use_fusion_emitters"] = True
    FAST_COMPILE["xla_cpu_use_fusion_emitters"] = False
# Sharing a short loop between threads costs more than it saves.
ONE_THREAD = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
MOST_PROGRAMS = 128
# A search can hold thousands of memory mappings, and Linux aborts a process at 65,530.
MOST_MAPPINGS = 40_000
_MAPPINGS = Path("/proc/self/maps")

_programs: collections.OrderedDict[Hashable, Callable[..., PyTree]] = collections.OrderedDict()
_grown = threading.Event()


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
            _grown.set()
        program = _programs.setdefault(key, program)
        _programs.move_to_end(key)
        return program(*leaves)

    return call


def _make_room() -> None:
    _grown.clear()
    crowded = _MAPPINGS.exists() and _MAPPINGS.read_bytes().count(b"\n") > MOST_MAPPINGS
    kept = len(_programs) // 2 if crowded else MOST_PROGRAMS
    while len(_programs) > kept:
        _programs.popitem(last=False)
    if crowded:
        gc.collect()


def public(fn: Callable[Arguments, Answer]) -> Callable[Arguments, Answer]:
    """What every public function that compiles does first.

    It drops the programs that have gone unused for longest, which a call in progress must not do.
    It also suspends those of JAX's checks that would only raise: a search broadcasts, and tries
    points at which the loss is NaN or infinite, on purpose.
    """

    @functools.wraps(fn)
    def relaxed(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Answer:
        if _grown.is_set():
            _make_room()
        with (
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.debug_nans(False),
            jax.debug_infs(False),
        ):
            return fn(*args, **kwargs)

    return relaxed
