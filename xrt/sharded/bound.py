"""Binds a `Sharded` to its mesh: validates it, flattens it into arrays, and lowers it."""

import functools
import math
import numbers
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from xrt.graph import crossing, equations
from xrt.graph.support import Support
from xrt.graph.tracing import Operand, Traced
from xrt.harness.agreement import digest
from xrt.harness.user_code import UserError
from xrt.runtime import lowering
from xrt.runtime.data import device_dtype
from xrt.runtime.errors import ArgumentError
from xrt.runtime.program import Program
from xrt.runtime.shardings import Index, Shape, placement
from xrt.sharded import leaves, specs
from xrt.sharded.bits import raw
from xrt.sharded.call import HIGHEST, UsersCall, tracing
from xrt.sharded.communication.partitioning import Partitioned, PartitioningError, partition
from xrt.sharded.communication.survey import Survey, survey
from xrt.sharded.declared import declarations
from xrt.sharded.definition import Sharded
from xrt.sharded.inputs.files import open_array
from xrt.sharded.leaves import Leaf, Probe
from xrt.sharded.specs import Array, Place


@dataclass(frozen=True, eq=False)
class Input:
    array: Array
    leaf: Leaf


def probe_file(name: str, path: str) -> tuple[Shape, np.dtype[Any]]:
    file = open_array(path)
    return file.shape, file.dtype


class Bound:
    """Raises UserError if the `Sharded` is invalid.

    Only the driver asks the compiler to choose shardings. The hosts get its choices as `chosen`.
    """

    def __init__(
        self,
        sharded: Sharded,
        mesh: Mesh,
        probe: Probe = probe_file,
        donate: Sequence[int] = (),
        chosen: Sequence[Array] = (),
    ) -> None:
        _check_fields(sharded)
        self.sharded, self.given_mesh, self._donate = sharded, mesh, donate
        self._chosen = {array.name: array.spec for array in chosen}
        self._traces: dict[str | None, jax.stages.Traced] = {}
        self._named = jax.tree.leaves([sharded.in_specs, sharded.out_specs])
        named, self.tree = leaves.flattened(sharded.inputs, specs.mesh_of(self._named, mesh))
        self.leaves = [leaves.leaf_of(name, given, probe) for name, given in named]
        places = list(self._input_places())
        self.mesh = specs.mesh_of([*self._named, *places], mesh)
        self.call = self._call_with(places, self.mesh)
        self.inputs = [
            Input(_held(leaf.name, own, own.sharding), leaf)
            for leaf, own in zip(self.leaves, self.call.types, strict=True)
        ]

    @cached_property
    def outputs(self) -> list[Array]:
        names, types = self.call.output_names, self.call.output_types
        return [
            _held(name, own, wanted or self._left_free(name, own, lambda: self.partitioned, at))
            for at, (name, own, wanted) in enumerate(zip(names, types, self._wanted, strict=True))
        ]

    @cached_property
    def donated(self) -> list[int]:
        said = declarations(self.call.any_trace.jaxpr)
        return [at for at, own in enumerate(said) if own.is_donated or at in self._donate]

    @cached_property
    def partitioned(self) -> Partitioned | PartitioningError:
        """Partitions the function as the user wrote it, without the casts and sums that the check adds."""
        return _partitioned(self.call, self._wanted, self.donated)

    def surveyed(self) -> tuple[Survey, Partitioned]:
        if isinstance(self.partitioned, PartitioningError):
            raise self.partitioned
        return survey(self.partitioned, [leaf.name for leaf in self.leaves]), self.partitioned

    def trace(self, precision: str | None) -> jax.stages.Traced:
        if precision not in self._traces:
            self._traces[precision] = self.call.trace_on_held(self.held_specs(self.mesh), precision)
        return self._traces[precision]

    @cached_property
    def program(self) -> Program:
        """At the highest precision, since a TPU's default rounds a float32 matmul's operands to bfloat16."""
        return self._lowered(HIGHEST)

    @cached_property
    def as_written(self) -> Program:
        return self._lowered(None)

    @cached_property
    def initialisers(self) -> list[tuple[Program, list[Array]]]:
        """One program for each `Init`, which takes a seed, with the inputs that the program makes."""
        made: dict[UsersCall, list[Array]] = {}
        for item in self.inputs:
            if item.leaf.made:
                made.setdefault(item.leaf.made.by, []).append(item.array)
        return [(_program(call, call.types, arrays, None), arrays) for call, arrays in made.items()]

    def traced(self, support: Support, precision: str | None = None) -> Traced:
        operands = list(map(Operand, (at.name for at in self.leaves), self.held_specs(self.mesh)))
        places, home = list(map(self.sharding, self.outputs)), NamedSharding(self.mesh, PartitionSpec())
        with tracing(self.mesh, precision):
            return Traced(self.call.on_held(precision), operands, home, support, places)

    def sharding(self, array: Array) -> NamedSharding:
        return array.on(self.mesh)

    def held_specs(self, mesh: Mesh) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct(
                at.array.shape, at.array.dtype, sharding=at.array.on(mesh), weak_type=at.leaf.type.weak_type
            )
            for at in self.inputs
        ]

    def device_bytes(self, *, as_held: bool) -> tuple[list[int], int]:
        """The bytes of each input on a device, and of all outputs that cannot reuse a donated input."""

        def size(array: Array, own: Any) -> int:
            is_widened = crossing.is_packed(own.dtype) and array.dtype.kind in "if" and not as_held
            share = jax.dtypes.itemsize_bits(own.dtype) / (8 * array.dtype.itemsize) if is_widened else 1
            return 0 if array.memory_kind else math.ceil(share * array.shard_bytes(self.mesh.shape))

        inputs = [size(at.array, at.leaf.type) for at in self.inputs]
        outputs = Counter(map(size, self.outputs, self.call.output_types))
        return inputs, sum((outputs - Counter(inputs[at] for at in self.donated)).elements())

    def first_held(self, array: Array) -> list[Index]:
        """The shards whose first replica is on this host. Over all hosts, each shard is listed once."""
        sharding, firsts = self.sharding(array), dict[Index, Any]()
        held = placement(array.shape, sharding)
        for device in self.mesh.devices.flat:
            firsts.setdefault(held[device], device)
        return [part for part, device in firsts.items() if device in sharding.addressable_devices]

    @property
    def fingerprint(self) -> dict[str, str]:
        """Describes the inputs, for the hosts to compare. The program is compared separately."""
        lines = (f"{at.array}{f', {at.leaf.bounds}' if at.leaf.bounds else ''}" for at in self.inputs)
        return {"the inputs": "\n".join(lines)} | {
            f"the values of {leaf.name}": f"digest {digest(raw(leaf.values))}\n{leaf.values}"
            for leaf in self.leaves
            if leaf.values is not None
        }

    def _input_places(self) -> Iterator[Place]:
        """From `in_specs`, or else the input itself, the function's own `in_shardings`, or the `Init`."""
        given = specs.flat_places("in_specs", self.sharded.in_specs, self.tree, "inputs")
        places = [leaf.sharding if own is None else own for own, leaf in zip(given, self.leaves, strict=True)]
        if all(place is not None for place in places):
            yield from places
            return
        mesh = specs.mesh_of([*self._named, *places], self.given_mesh)
        said = declarations(self._call_with(places, mesh).trace(None).jaxpr)
        places = [own.sharding if place is None else place for place, own in zip(places, said, strict=True)]
        is_unsaid = all(at is None and not leaf.made for at, leaf in zip(places, self.leaves, strict=True))
        if is_unsaid and self.sharded.in_specs is None and mesh.size > 1:
            raise UserError("no input has a sharding, so every device would do all the work; give `in_specs`")
        of_init = functools.cache(lambda call: _partitioned(call, [None] * len(call.output_types)))
        self.mesh = specs.mesh_of([*self._named, *places], self.given_mesh)
        for place, leaf in zip(places, self.leaves, strict=True):
            if place is None and (made := leaf.made):
                place = self._left_free(
                    leaf.name, made.type, functools.partial(of_init, made.by), made.position
                )
            yield place

    def _call_with(self, places: Sequence[Place], mesh: Mesh) -> UsersCall:
        types = [
            leaf.type.update(sharding=specs.checked(leaf.name, leaf.type.shape, place, mesh))
            for leaf, place in zip(self.leaves, places, strict=True)
        ]
        return UsersCall(self.sharded.fn, self.tree, types, mesh)

    @cached_property
    def _wanted(self) -> list[NamedSharding | None]:
        """For each output, None where the compiler is to choose."""
        (result, updates), types = self.call.any_trace.out_info, self.call.output_types
        if all(own.dtype == jax.dtypes.float0 for own in types):
            raise UserError("fn returns no array, so there is nothing to check")
        given = specs.flat_places("out_specs", self.sharded.out_specs, jax.tree.structure(result), "outputs")
        return [
            None if place is None else specs.checked(name, own.shape, place, self.mesh)
            for name, own, place in zip(
                self.call.output_names, types, given + [None] * len(updates), strict=True
            )
        ]

    def _left_free(self, name: str, own: Any, partitioned: Any, position: int) -> NamedSharding:
        if name in self._chosen:
            spec = self._chosen[name]
        elif len(specs.explicit_axes(self.mesh)) == len(self.mesh.shape) or own.sharding.spec.unreduced:
            spec = own.sharding.spec
        else:
            found = partitioned() if self.mesh.size > 1 else None  # If that fails, the array is replicated.
            spec = found.spec_of(position) if isinstance(found, Partitioned) else PartitionSpec()
        is_on_host = own.memory_space == jax.memory.Space.Host
        return NamedSharding(self.mesh, spec, memory_kind="pinned_host" if is_on_host else None)

    def _lowered(self, precision: str | None) -> Program:
        return _program(self.call, self.held_specs(self.mesh), self.outputs, precision, self.donated)


def _partitioned(
    call: UsersCall, wanted: Sequence[NamedSharding | None], donate: Sequence[int] = ()
) -> Partitioned | PartitioningError:
    try:
        with tracing(call.mesh, None):
            return partition(call.as_written(None), call.types, wanted, call.mesh, donate)
    except PartitioningError as error:
        return error


def _program(
    call: UsersCall,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    precision: str | None,
    donate: Sequence[int] = (),
) -> Program:
    calls_back = bool(equations.callbacks_in(call.trace(precision).jaxpr))
    with tracing(call.mesh, precision):
        lowered = lowering.lower(
            call.on_held(precision), inputs, [at.on(call.mesh) for at in outputs], donate
        )
        return Program("function", *lowered, calls_back=calls_back)


def _held(name: str, own: Any, sharding: Any) -> Array:
    held = crossing.packed_spec(own.shape, own.dtype) if crossing.is_packed(own.dtype) else own
    try:
        device_dtype(name, held.dtype)
    except ArgumentError as error:
        raise UserError(str(error)) from None
    spec = specs.only_partitions(sharding.spec)
    return Array(name, held.shape, held.dtype, spec, specs.memory_kind_of(sharding))


def _check_fields(sharded: Sharded) -> None:
    for name in ("fn", "reference") if sharded.reference is not None else ("fn",):
        if not callable(found := getattr(sharded, name)):
            raise UserError(f"{name} must be a function, found {type(found).__name__}")
    if not isinstance(sharded.inputs, tuple | list):
        found = type(sharded.inputs).__name__
        raise UserError(f"inputs must be a tuple, such as (x,) for a single input; found {found}")
    for name in ("rtol", "atol", "work"):
        value, least = getattr(sharded, name), "above 0" if name == "work" else "0 or more"
        is_valid = isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
        if value is not None and not (is_valid and (value or name != "work")):
            raise UserError(f"{name} must be a finite number, {least}; found {value!r}")
    if not (isinstance(sharded.work_unit, str) and sharded.work_unit):
        raise UserError(f"work_unit must be a word such as 'tokens', found {sharded.work_unit!r}")
