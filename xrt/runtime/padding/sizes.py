"""A symbolic dimension has a true size, known as the program runs, and a padded one, known before."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim

from xrt.runtime import unstable

Dimension = Any  # A whole number, or an expression of the one symbol.
_OPERATIONS = {"floordiv": "floor_divide", "mod": "mod", "max": "maximum", "min": "minimum"}


class NoRule(Exception):
    """The padding cannot be kept out of an equation's result."""

    op: str | None = None
    site: Any = None  # The equation whose line is the user's.


class Window(NamedTuple):
    """A fixed number of elements that is taken from a varying size."""

    size: Dimension
    part: int
    has_identity: bool  # For the elements that a shorter array lacks.


def require(condition: object) -> None:
    if not condition:
        raise NoRule


def value_of(dimension: Dimension, symbol: Any, arrays: Any = np) -> Any:
    if not is_symbolic_dim(dimension):
        return dimension

    def factor(operation: str | None, operands: Sequence[Dimension]) -> Any:
        values = [value_of(operand, symbol, arrays) for operand in operands]
        return getattr(arrays, _OPERATIONS[operation])(*values) if operation else symbol

    terms = unstable.dimension_terms(dimension)
    return sum(times * math.prod(factor(*item) for item in factors) for times, factors in terms)


@dataclass(frozen=True)
class Symbolic:
    """The length of a trace: `multiple` times a symbol, and at least `least`.

    A multiple lets a function split the array into blocks or shards. The length still stands for the true
    one, and the symbol for its quotient rounded up, so that the last block is short.
    """

    length: Dimension
    multiple: int
    least: int
    is_explicit: bool  # Whether shardings are in its types.

    def whole(self, dimension: Dimension, length: Any, arrays: Any = np) -> Any:
        """Its true size, or None if it counts blocks."""
        if self.multiple == 1 or not is_symbolic_dim(dimension):
            return value_of(dimension, length, arrays)
        offset = int(value_of(dimension, 0))
        times = (int(value_of(dimension, 1)) - offset) // self.multiple
        return times * length + offset if dimension == times * self.length + offset else None


@dataclass(frozen=True)
class Sizes:
    """Every array has the padded shape of its type, with its data first along each axis."""

    symbolic: Symbolic
    bucket: int
    length: Any
    windows: set[Window]  # The rules add to it.
    # True sizes of dimensions that count blocks. Within a `shard_map`, they are this device's.
    known: Mapping[Dimension, Any] = field(default_factory=dict)
    split: tuple[Any, ...] = ()  # The axes of the mesh over which a `shard_map` has split the length.

    def is_whole(self, dimension: Dimension) -> bool:
        return self.symbolic.whole(dimension, 1) is not None

    def counts_blocks(self, dimension: Dimension) -> bool:
        return not self.is_whole(dimension) and dimension not in self.known

    def true(self, dimension: Dimension) -> Any:
        require(not self.counts_blocks(dimension))
        if dimension in self.known:
            return self.known[dimension]
        return self.symbolic.whole(dimension, self.length, jnp)

    def rounded_up(self, dimension: Dimension) -> Any:
        """As if the last block were full."""
        return value_of(dimension, -(-self.length // self.symbolic.multiple), jnp)

    def extent(self, dimension: Dimension) -> Any:
        return self.rounded_up(dimension) if self.counts_blocks(dimension) else self.true(dimension)

    def padded(self, dimension: Dimension) -> int:
        return _most(self.symbolic, self.bucket, dimension) if is_symbolic_dim(dimension) else int(dimension)

    def shape(self, dimensions: Iterable[Dimension]) -> tuple[int, ...]:
        return tuple(map(self.padded, dimensions))

    def note_window(self, size: Dimension, part: Dimension, *, has_identity: bool = False) -> None:
        if is_symbolic_dim(size) and self.is_whole(size) and not is_symbolic_dim(part):
            self.windows.add(Window(size, part, has_identity))

    def is_data(self, dimensions: Sequence[Dimension], axes: Iterable[int]) -> Any:
        """A mask that broadcasts to the padded shape."""
        mask = jnp.ones((1,) * len(dimensions), bool)
        for axis in varying(dimensions, axes):
            mask &= positions(self.padded(dimensions[axis]), axis, mask.ndim) < self.true(dimensions[axis])
        return mask

    def filled(self, array: Any, dimensions: Sequence[Dimension], axes: Iterable[int], value: Any) -> Any:
        """A product with the mask would keep a NaN."""
        if not (axes := varying(dimensions, axes)):
            return array
        return jnp.where(self.is_data(dimensions, axes), array, jnp.asarray(value, array.dtype))


@functools.lru_cache(maxsize=1024)
def _most(symbolic: Symbolic, bucket: int, dimension: Dimension) -> int:
    """A size such as `-1 % length` need not be largest at the bucket."""
    first, last = symbolic.least // symbolic.multiple, max(bucket, symbolic.least) // symbolic.multiple
    terms = unstable.dimension_terms(dimension)
    grows = all(not factors or (times > 0 and not any(dict(factors))) for times, factors in terms)
    return max(int(np.max(value_of(dimension, last if grows else np.arange(first, last + 1)))), 1)


def varying(dimensions: Sequence[Dimension], axes: Iterable[int] | None = None) -> list[int]:
    axes = range(len(dimensions)) if axes is None else axes
    return [axis for axis in axes if is_symbolic_dim(dimensions[axis])]


def positions(size: int, axis: int, rank: int) -> Any:
    return lax.broadcasted_iota(np.int32, [size if at == axis else 1 for at in range(rank)], axis)


def taken(array: Any, indices: Any, axis: int) -> Any:
    return jnp.take(array, indices, axis, mode="clip")


def fitted(array: Any, shape: Sequence[int]) -> Any:
    """Cuts or extends each axis at its end."""
    if np.shape(array) == tuple(shape):
        return array
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):  # JAX cannot lower a pad of keys.
        data = jax.random.key_data(array)
        data = fitted(data, (*shape, *data.shape[array.ndim :]))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    array = lax.slice(array, (0,) * array.ndim, tuple(map(min, array.shape, shape)))
    ends = [(0, wanted - size, 0) for size, wanted in zip(array.shape, shape, strict=True)]
    return array if array.shape == tuple(shape) else lax.pad(array, jnp.zeros((), array.dtype), ends)


def identity(operation: str, dtype: Any) -> Any:
    """What the reduction of that name ignores."""
    if operation in ("sum", "add", "sub", "or", "xor", "prod", "mul"):
        return np.array(operation in ("prod", "mul"), dtype)
    if operation == "and":
        return ~np.zeros((), dtype)
    is_lowest = operation != "min"
    if dtype == np.bool_:
        return np.array(not is_lowest)
    require(not jnp.issubdtype(dtype, jnp.complexfloating))
    if jnp.issubdtype(dtype, jnp.floating) and np.isinf(np.array(np.inf).astype(dtype)):
        return np.array(-np.inf if is_lowest else np.inf, dtype)
    limits: Any = jnp.finfo(dtype) if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype)
    return np.array(limits.min if is_lowest else limits.max, dtype)


def bind(eqn: Any, *operands: Any, **changes: Any) -> Any:
    """Under the present mesh, and without the shardings of the trace, which were for other shapes."""
    params = {name: None if name.endswith("sharding") else value for name, value in eqn.params.items()}
    mesh = jax.sharding.get_abstract_mesh()
    with eqn.ctx.manager, jax.sharding.use_abstract_mesh(mesh):
        return eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params | changes))


def shape_of(eqn: Any, operand: int = 0) -> tuple[Dimension, ...]:
    return tuple(eqn.invars[operand].aval.shape)
