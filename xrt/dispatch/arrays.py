"""Parts a call's arrays from its other arguments, which are compiled in."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xrt.runtime.errors import ArgumentError

NUMBERS = (int, float, complex)  # Python's own, which are traced as weakly typed scalars.


class Arrays:
    """The leaves of `arguments` that are of those `kinds`."""

    def __init__(self, arguments: Sequence[Any], kinds: tuple[type, ...]) -> None:
        self.tree: Any
        self.leaves, self.tree = jax.tree.flatten(arguments)
        self.found: list[Any] = [leaf for leaf in self.leaves if isinstance(leaf, kinds)]
        self.others = [None if isinstance(at, kinds) else at for at in self.leaves]  # No leaf is None.

    @property
    def metadata(self) -> tuple[Any, ...]:
        """The keys of dicts and the static fields of other nodes, which `tree` compares only by `==`."""
        found = []

        def note(_: object, data: object) -> None:
            if data is not None:
                found.append(tuple(data) if type(data) is list else data)

        self.tree.walk(note, id, self.others)
        return tuple(found)

    def chosen(self, items: Sequence[Any]) -> list[Any]:
        """Of one item for each leaf, the arrays'."""
        return [item for item, other in zip(items, self.others, strict=True) if other is None]

    def filling(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function of the arrays alone. It holds none of those that were found."""
        tree, others = self.tree, self.others

        def call(*arrays: Any) -> Any:
            given = iter(arrays)
            return function(*jax.tree.unflatten(tree, [next(given) if at is None else at for at in others]))

        return call


def is_number(value: object) -> bool:
    """NumPy's float64 is a `float` too, but is not weakly typed."""
    return isinstance(value, NUMBERS) and not isinstance(value, np.generic)


def narrowed(name: str, value: Any) -> np.ndarray:
    """A number or a NumPy array in the dtype that JAX gives it, where NumPy would let an integer wrap."""
    array = np.asarray(value)
    dtype = type_of(value).dtype if is_number(value) else jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    if dtype.kind in "iu" and array.size:
        for extreme in (int(array.min()), int(array.max())):
            if not jnp.iinfo(dtype).min <= extreme <= jnp.iinfo(dtype).max:
                raise ArgumentError(f"{name} has {extreme}, which {dtype} cannot hold")
    return array.astype(dtype)


def type_of(number: complex) -> jax.ShapeDtypeStruct:
    """Whatever its value."""
    aval = jax.typeof(0 if type(number) is int else number)
    return jax.ShapeDtypeStruct((), aval.dtype, weak_type=aval.weak_type)
