"""A compiled program, and the checks that stand between a caller and raw execution."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import NamedSharding, Sharding

from xrt.runtime import hlo_sharding, shardings
from xrt.runtime.data import ArrayType, Data, check_live
from xrt.runtime.errors import ArgumentError, HandleError
from xrt.runtime.launch import Launch
from xrt.runtime.lowering import Signature
from xrt.runtime.metrics import Metrics
from xrt.runtime.program import Program
from xrt.runtime.unstable import Device, LoadedExecutable
from xrt.wording import plural


@dataclass(frozen=True)
class ExecutableMemory:
    """Bytes on each device, as the compiler plans them. `reused` is donated input that holds output."""

    arguments: int
    outputs: int
    temporaries: int
    reused: int


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Executable:
    client: Any
    signature: Signature
    output_types: tuple[ArrayType, ...]
    needs_lapack: bool
    loaded: Any  # In the form that the client prefers.
    raw: LoadedExecutable
    launch: Launch
    # Kept since on CPU, serialising an executable that was loaded silently leaves out its code.
    origin: Program | bytes

    @property
    def devices(self) -> tuple[Device, ...]:
        return self.signature.devices

    @property
    def inputs(self) -> list[jax.ShapeDtypeStruct]:
        return [item.spec for item in self.signature.inputs]

    @property
    def outputs(self) -> list[jax.ShapeDtypeStruct]:
        return [item.spec for item in self.output_types]

    @property
    def memory(self) -> ExecutableMemory:
        sizes = self.raw.get_compiled_memory_stats()
        parts = ("argument", "output", "temp", "alias")
        return ExecutableMemory(*(getattr(sizes, f"{part}_size_in_bytes") for part in parts))

    def __repr__(self) -> str:
        takes, gives = plural(len(self.signature.inputs), "input"), plural(len(self.output_types), "output")
        return f"Executable({self.client.name}, {takes}, {gives}, {plural(len(self.devices), 'device')})"


def output_types(program: Program, raw: LoadedExecutable) -> tuple[ArrayType, ...]:
    """An output takes an input's sharding where they are the same, so a loop's state keeps its types."""
    inputs = program.signature.inputs
    known = list(dict.fromkeys(item.sharding for item in inputs))
    named = [item for item in (*known, *program.out_shardings) if isinstance(item, NamedSharding)]
    devices: Any = named[0].mesh if named else program.signature.devices
    chosen, (memories, *_) = raw.get_output_shardings(), raw.get_output_memory_kinds()
    # Of two ways to write one sharding, the way of an input of the same shape is the likelier match.
    like = {item.shape: item.sharding for item in reversed(inputs)}

    def sharding_of(at: int, shape: tuple[int, ...]) -> Sharding:
        if given := program.out_shardings[at]:
            return given
        if len(program.signature.devices) == 1:
            found = shardings.on_device(program.signature.devices[0])
        else:
            found = hlo_sharding.from_op_sharding(chosen[at], devices)
        found = found.with_memory_kind(memories[at])
        return like[shape] if shape in like and shardings.same_placement(shape, like[shape], found) else found

    return tuple(
        ArrayType(output.shape, output.dtype, sharding_of(at, output.shape))
        for at, output in enumerate(program.lowered.out_info)
    )


def check_handles(names: Sequence[str], arguments: object, owner: Metrics) -> None:
    if not isinstance(arguments, list | tuple):
        raise ArgumentError(f"arguments must be a list of handles, found {type(arguments).__name__}")
    if len(arguments) != len(names):
        raise ArgumentError(f"the program takes {plural(len(names), 'argument')}, found {len(arguments)}")
    for name, data in zip(names, arguments, strict=True):
        check_live(name, data, owner)


def check_type(name: str, found: ArrayType, expected: ArrayType) -> None:
    if found.length and not expected.length:
        raise ArgumentError(f"{name} has a bounded dimension, which only a DynamicProgram takes")
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        raise ArgumentError(f"{name} is {found}, expected {expected}")
    if not shardings.same_placement(found.shape, found.sharding, expected.sharding):
        raise ArgumentError(
            f"{name} has {shardings.describe(found.sharding)}, "
            f"expected {shardings.describe(expected.sharding)}; reshard it first"
        )


def check_placeholders(into: object, outputs: Sequence[ArrayType], client: Any) -> None:
    if not isinstance(into, list | tuple) or len(into) != len(outputs):
        raise ArgumentError(
            f"into must list a placeholder or None for each of {plural(len(outputs), 'output')}"
        )
    for at, (data, expected) in enumerate(zip(into, outputs, strict=True)):
        if data is None:
            continue
        if not isinstance(data, Data) or data.state != "unfilled" or data in into[:at]:
            raise HandleError(f"into[{at}] must be a placeholder that nothing else fills, found {data!r}")
        if data.storage is not client:
            raise HandleError(
                f"into[{at}] belongs to the {data.storage.name} client, not this {client.name} one"
            )
        check_type(f"into[{at}]", data.type, expected)
