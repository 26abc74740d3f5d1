"""A dimension that varies up to a bound, served by a few padded sizes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xrt.runtime import lowering, shardings
from xrt.runtime.data import ArrayType, Data, Length, array_type, resized, written
from xrt.runtime.errors import ArgumentError
from xrt.runtime.executable import Executable
from xrt.runtime.program import Program

MOST_BUCKETS = 8


@dataclass(frozen=True)
class Bounded:
    """An array whose `axis` may have any length up to the one in `spec`.

    Buckets are multiples of `multiple`. The default is the device count, which every sharding divides.
    """

    spec: jax.ShapeDtypeStruct
    axis: int = 0
    multiple: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.spec, jax.ShapeDtypeStruct):
            raise ArgumentError(f"spec must be a jax.ShapeDtypeStruct, found {type(self.spec).__name__}")
        if self.axis not in range(-self.spec.ndim, self.spec.ndim):
            raise ArgumentError(f"axis is {self.axis!r}, but spec has shape {list(self.spec.shape)}")
        object.__setattr__(self, "axis", self.axis % self.spec.ndim)
        if self.multiple is not None and not (isinstance(self.multiple, int) and self.multiple > 0):
            raise ArgumentError(f"multiple must be a whole number above 0, found {self.multiple!r}")
        for bucket in self.buckets:
            self.padded(bucket)

    @property
    def bound(self) -> int:
        return int(self.spec.shape[self.axis])

    @property
    def buckets(self) -> list[int]:
        """The bound, and the powers of two just below it."""
        multiple = self.multiple or (self.spec.sharding.num_devices if self.spec.sharding else 1)
        powers = [2**power for power in range(self.bound.bit_length()) if 2**power < self.bound]
        sizes = {-(-size // multiple) * multiple for size in [*powers, max(self.bound, 1)]}
        return sorted(sizes)[-MOST_BUCKETS:]

    def padded(self, bucket: int) -> ArrayType:
        sharding = shardings.as_sharding("the sharding of spec", self.spec.sharding or jax.local_devices()[0])
        shape = resized(self.spec.shape, self.axis, bucket)
        return array_type("a bucket of spec", shape, self.spec.dtype, sharding)

    def type_for(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> ArrayType:
        whole = self.spec.shape
        if len(shape) != len(whole) or (resized(shape, self.axis, self.bound), dtype) != (
            whole,
            self.spec.dtype,
        ):
            sizes = [f"<={size}" if axis == self.axis else size for axis, size in enumerate(whole)]
            raise ArgumentError(
                f"{name} is {written(shape, dtype)}, expected {written(sizes, self.spec.dtype)}"
            )
        length = shape[self.axis]
        if length > self.bound:
            raise ArgumentError(f"{name} has length {length}, past its bound of {self.bound}")
        bucket = next(size for size in self.buckets if size >= length)
        return self.padded(bucket)._replace(length=Length(self.axis, length))


class DynamicProgram:
    """Like `Program.from_function`, with `Bounded` among the specs. They all have one length in a call.

    The function gets that length as one more argument, an int32 scalar, and sees zeros as padding.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *specs: Any,
        out_shardings: Any = None,
        donate: int | Collection[int] | None = None,
    ) -> None:
        self._function, self._out_shardings = function, out_shardings
        self._leaves, self._tree = jax.tree.flatten(specs)
        self._donated = lowering.donated_leaves(specs, donate)
        self.names = lowering.argument_names(function, specs)
        self.bounded = {at: leaf for at, leaf in enumerate(self._leaves) if isinstance(leaf, Bounded)}
        if not self.bounded:
            raise ArgumentError("no spec is an xrt.Bounded; use Program.from_function")
        first, *others = self.bounded
        self.buckets = self.bounded[first].buckets
        for at in others:
            if self.bounded[at].buckets != self.buckets:
                raise ArgumentError(
                    f"{self.names[at]} has buckets {self.bounded[at].buckets}, "
                    f"but {self.names[first]} has {self.buckets}; they share one length"
                )
        self._programs: dict[int, Program] = {}
        self.devices = self.at_bucket(self.buckets[-1]).signature.devices
        self.output_axes = self._output_axes()

    def at_bucket(self, bucket: int) -> Program:
        if bucket not in self._programs:
            lowered, signature, outputs = lowering.lower(
                self._masked, self._specs(bucket), self._out_shardings, self._donated
            )
            named = replace(signature, names=(*self.names, "the length"))
            self._programs[bucket] = Program("function", lowered, named, outputs)
        return self._programs[bucket]

    def length_of(self, arguments: Sequence[Data]) -> tuple[int, int]:
        """The true length of a call, and its bucket."""
        first = next(iter(self.bounded))
        for at, bounded in self.bounded.items():
            name, found = self.names[at], arguments[at].type
            expected = bounded.type_for(name, found.true_shape, found.dtype)
            if (found.shape, found.length) != (expected.shape, expected.length):
                raise ArgumentError(f"{name} is not padded for this program; transfer it to the same Bounded")
            assert found.length is not None
            if at == first:
                length, bucket = found.length.size, found.shape[bounded.axis]
            elif found.length.size != length:
                raise ArgumentError(
                    f"{name} has length {found.length.size}, but {self.names[first]} has {length}"
                )
        return length, bucket

    def _specs(self, bucket: int) -> list[Any]:
        leaves = [leaf.padded(bucket).spec if isinstance(leaf, Bounded) else leaf for leaf in self._leaves]
        return [*leaves, jax.ShapeDtypeStruct((), np.int32)]

    def _masked(self, *arguments: Any) -> Any:
        """The padding of another program's output holds whatever that program computed there."""
        *leaves, length = arguments
        for at, bounded in self.bounded.items():
            array, axis = leaves[at], bounded.axis
            is_data = (jnp.arange(array.shape[axis]) < length).reshape(resized((1,) * array.ndim, axis, -1))
            leaves[at] = jnp.where(is_data, array, jnp.zeros((), array.dtype))
        return self._function(*jax.tree.unflatten(self._tree, leaves), length)

    def _output_axes(self) -> list[int | None]:
        """Tracing at every size shows which dimension of each output follows the bucket."""
        sizes = self.buckets if len(self.buckets) > 1 else [self.buckets[0], 2 * self.buckets[0]]
        axes: list[int | None] = []
        for at, shapes in enumerate(zip(*map(self._output_shapes, sizes), strict=True)):
            by_axis = dict(enumerate(zip(*shapes, strict=False)))
            varying = [axis for axis, lengths in by_axis.items() if len(set(lengths)) > 1]
            follows = len(varying) <= 1 and all(list(by_axis[axis]) == sizes for axis in varying)
            if not follows or len(set(map(len, shapes))) > 1:
                raise ArgumentError(
                    f"output {at} is {', '.join(map(str, shapes))} at the lengths {sizes}; "
                    "to be cut back, at most one dimension may vary, and it must equal the length"
                )
            axes.append(varying[0] if varying else None)
        return axes

    def _output_shapes(self, bucket: int) -> list[tuple[int, ...]]:
        try:
            return [
                leaf.shape for leaf in jax.tree.leaves(jax.eval_shape(self._masked, *self._specs(bucket)))
            ]
        except (TypeError, ValueError, IndexError) as error:
            raise ArgumentError(
                f"function cannot be traced at length {bucket}; a larger `multiple` avoids that: {error}"
            ) from error


@dataclass(frozen=True, eq=False)
class DynamicExecutable:
    """Compiles each bucket when it is first needed, and keeps it."""

    client: Any
    program: DynamicProgram
    buckets: dict[int, Executable]

    @property
    def devices(self) -> tuple[Any, ...]:
        return self.program.devices
