"""Parts a call's arrays from its other arguments, which are compiled in."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from xrt.runtime.errors import ArgumentError


class Arrays:
    """The leaves of `arguments` that are of those `kinds`."""

    def __init__(self, arguments: Sequence[Any], kinds: tuple[type, ...]) -> None:
        leaves, self._tree = jax.tree.flatten(arguments)
        self.found: list[Any] = [leaf for leaf in leaves if isinstance(leaf, kinds)]
        self._others = [None if isinstance(leaf, kinds) else leaf for leaf in leaves]  # No leaf is None.

    @property
    def key(self) -> Hashable:
        return self._tree, *[other if other is None else frozen(other) for other in self._others]

    def chosen(self, items: Sequence[Any]) -> list[Any]:
        """Of one item for each leaf, the arrays'."""
        return [item for item, other in zip(items, self._others, strict=True) if other is None]

    def filling(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function of the arrays alone. It holds none of those that were found."""
        tree, others = self._tree, self._others

        def call(*arrays: Any) -> Any:
            given = iter(arrays)
            return function(*jax.tree.unflatten(tree, [next(given) if at is None else at for at in others]))

        return call


def frozen(value: object) -> Any:
    """A key for what is compiled in. It tells 1 from 1.0, and 0.0 from -0.0."""
    if isinstance(value, dict):
        return dict, *((name, frozen(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), *map(frozen, value)
    if isinstance(value, float | complex | np.generic):
        return type(value), repr(value)
    try:
        hash(value)
    except TypeError:
        raise ArgumentError(f"a {type(value).__name__} is compiled in, so it must be hashable") from None
    return type(value), value
