"""A dimension that varies up to a bound, served by a few padded sizes."""

import functools
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from xrt.runtime import lowering, shardings
from xrt.runtime.data import ArrayType, Data, Length, array_type, resized, written
from xrt.runtime.errors import ArgumentError, ProgramError
from xrt.runtime.executable import Executable
from xrt.runtime.padding import padder
from xrt.runtime.padding.tracing import BoundedFunction, described
from xrt.runtime.program import Program
from xrt.runtime.shardings import Shape

MOST_BUCKETS = 8
KEPT_LENGTHS = 128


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

    The result is the function's for the arrays at that length, which it also gets, last, as an int32 scalar.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *specs: Any,
        out_shardings: Any = None,
        donate: int | Collection[int] | None = None,
    ) -> None:
        self._out_shardings = out_shardings
        self._leaves, tree = jax.tree.flatten(specs)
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
                    f"but {self.names[first]} has {self.buckets}; "
                    "bounded arguments need the same buckets, since they share one length"
                )
        self._function = BoundedFunction(
            lambda *leaves: jax.tree.leaves(function(*jax.tree.unflatten(tree, leaves[:-1]), leaves[-1])),
            self._specs(self.buckets[-1]),
            {at: bounded.axis for at, bounded in self.bounded.items()},
        )
        self._has_warned = False
        self._at_length = functools.lru_cache(KEPT_LENGTHS)(self._cut_to)
        self._output_lengths = functools.lru_cache(KEPT_LENGTHS)(self._find_output_lengths)
        self._programs: dict[int, Program] = {}
        self._check_specs()
        self.output_axes = self._output_axes()
        bound = max(bounded.bound for bounded in self.bounded.values())
        found = padder.find(self._function, self.buckets, bound)
        # Why one program cannot serve all the lengths of a bucket.
        self.obstacle = found if isinstance(found, str) else None
        self._padder = None if isinstance(found, str) else found
        top = self.buckets[-1]
        self.devices = (self.at_length(top, top) if self.obstacle else self.at_bucket(top)).signature.devices

    def admit(self) -> None:
        """Called by `compile`. Raises or warns if one program cannot serve a whole bucket."""
        if self.obstacle and not self._function.reads_length(self.buckets[-1]):
            raise ProgramError(
                f"function ignores the length, and {self.obstacle}. To have it compiled for each length "
                "instead, make it use its last argument"
            )
        if self.obstacle and not self._has_warned:
            self._has_warned = True
            logging.getLogger("xrt").warning("function is compiled for each length, since %s", self.obstacle)

    def at_bucket(self, bucket: int) -> Program:
        assert self._padder is not None
        if bucket not in self._programs:
            self._programs[bucket] = self._program(self._padder.at(bucket), bucket)
        return self._programs[bucket]

    def at_length(self, length: int, bucket: int) -> Program:
        return self._at_length(length, bucket)

    def output_lengths(self, length: int, bucket: int) -> list[Length | None]:
        """How much of each output is data. Raises if the function is invalid at that length."""
        return self._output_lengths(length, bucket)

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

    def _check_specs(self) -> None:
        """Bad specs are named before the function is traced on them."""
        *specs, _ = self._specs(self.buckets[-1])
        lowering.check_specs(self.names, specs)
        lowering.home((name, spec.sharding) for name, spec in zip(self.names, specs, strict=True))

    def _program(self, function: Callable[..., Any], bucket: int) -> Program:
        specs = self._specs(bucket)
        lowered, signature, outputs = lowering.lower(function, specs, self._out_shardings, self._donated)
        return Program("function", lowered, replace(signature, names=(*self.names, "the length")), outputs)

    def _cut_to(self, length: int, bucket: int) -> Program:
        return self._program(self._function.cut_to(length, bucket), bucket)

    def _find_output_lengths(self, length: int, bucket: int) -> list[Length | None]:
        padded = self._output_shapes(bucket)
        if self._padder and length >= self._padder.least:
            shapes = self._padder.output_shapes(length)
        elif (error := self._function.error_at(length)) is None:
            shapes = self._output_shapes(length)
        elif self._padder and self._padder.stands_in(length):
            shapes = [  # It was written for the padded array.
                shape if axis is None else resized(shape, axis, length)
                for shape, axis in zip(padded, self.output_axes, strict=True)
            ]
        else:
            why = f". It cannot run on the padded arrays, since {self.obstacle}" if self.obstacle else ""
            raise ArgumentError(f"function is undefined at length {length}: {described(error)}{why}")
        return [
            _kept(at, *output) for at, output in enumerate(zip(shapes, padded, self.output_axes, strict=True))
        ]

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
                    "for its padding to be cut back, at most one dimension may vary, "
                    "and it must equal the length"
                )
            axes.append(varying[0] if varying else None)
        return axes

    def _output_shapes(self, length: int) -> list[Shape]:
        try:
            return [aval.shape for aval in self._function.traced(length).out_avals]
        except (TypeError, ValueError, IndexError) as error:
            raise ArgumentError(
                f"function cannot be traced at length {length}; a larger `multiple` avoids that: {error}"
            ) from error


def _kept(at: int, shape: Shape, padded: Shape, follows: int | None) -> Length | None:
    """An output such as `x[:3]` does not grow with the bucket, but is shorter if `x` is very short."""
    axes = [axis for axis, size in enumerate(shape) if (size,) != padded[axis : axis + 1] or axis == follows]
    if len(shape) != len(padded) or len(axes) > 1 or any(shape[axis] > padded[axis] for axis in axes):
        raise ArgumentError(
            f"output {at} is {shape} at this length, which cannot be sliced from its padded shape {padded}"
        )
    return Length(axes[0], shape[axes[0]]) if axes else None


@dataclass(frozen=True, eq=False)
class DynamicExecutable:
    """Compiles each bucket when it is first needed, and keeps it."""

    client: Any
    program: DynamicProgram
    buckets: dict[int, Executable]

    @property
    def devices(self) -> tuple[Any, ...]:
        return self.program.devices
