"""Pytree registration for classes that check their arguments."""

from typing import Any, ClassVar, Self

import jax


class Node:
    """A pytree whose `_leaves` attributes are traced and whose `_static` ones are not.

    JAX rebuilds pytrees around placeholders, so rebuilding skips `__init__` and its checks.
    """

    _leaves: ClassVar[tuple[str, ...]] = ()
    _static: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        return (
            [getattr(self, name) for name in self._leaves],
            tuple(getattr(self, name) for name in self._static),
        )

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], leaves: list[Any]) -> Self:
        node = object.__new__(cls)
        vars(node).update(zip(cls._leaves + cls._static, (*leaves, *static), strict=True))
        return node


@jax.tree_util.register_static
class Static:
    """Any object as a pytree without leaves, equal by identity, so it need not be hashable."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self.value is other.value
