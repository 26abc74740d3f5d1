"""The half of a client that compiles programs and runs them."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, overload

import jax
import numpy as np
from jax.stages import Compiled

from xrt.runtime import executable as checks
from xrt.runtime import serialization, unstable
from xrt.runtime.activity import LEDGER
from xrt.runtime.compilation import CompilationCache
from xrt.runtime.data import ArrayType, Data
from xrt.runtime.dynamic import DynamicExecutable, DynamicProgram
from xrt.runtime.errors import ArgumentError, HandleError, ProgramError
from xrt.runtime.executable import Executable
from xrt.runtime.launch import Launcher, donation_conflict, make_launch
from xrt.runtime.lowering import Signature
from xrt.runtime.program import Program
from xrt.runtime.transfers import Transfers
from xrt.runtime.unstable import Device, LoadedExecutable

Placeholders = Sequence[Data | None] | None


class Execution(Transfers):
    def __init__(self, cache: CompilationCache | None = None) -> None:
        super().__init__()
        self._cache = cache or CompilationCache()
        # Called on every host with each program that spans hosts, before any host can launch it.
        self.on_compile: Callable[[Program], None] | None = None

    @overload
    def compile(self, program: Program) -> Executable: ...

    @overload
    def compile(self, program: DynamicProgram) -> DynamicExecutable: ...

    def compile(self, program: Program | DynamicProgram) -> Executable | DynamicExecutable:
        if isinstance(program, DynamicProgram):
            program.admit()
            return DynamicExecutable(self, program, {})
        if not isinstance(program, Program):
            raise ArgumentError(f"program must be an xrt.Program, found {type(program).__name__}")
        self.announce(program)
        return self._cached(program)

    def execute_replicated(
        self, executable: Executable | DynamicExecutable, arguments: Sequence[Data], into: Placeholders = None
    ) -> list[Data]:
        """Launches on this host's devices and returns without waiting. Every host of the program calls it.

        `into` has a placeholder to fill, or None, for each output.
        """
        if into is None and type(executable) is Executable and executable.client is self:
            outputs = executable.launch(arguments)
            if outputs is not None:
                return outputs
        self._check_executable(executable)
        if isinstance(executable, Executable):
            return self._execute_checked(executable, arguments, into)
        if into is not None:
            raise ArgumentError("into cannot be used with a DynamicProgram, whose outputs vary in shape")
        return self._execute_dynamic(executable, arguments)

    def execute(
        self, executable: Executable | DynamicExecutable, arguments: Sequence[Data], into: Placeholders = None
    ) -> list[Data]:
        """Launches a program of one device. No other host takes part."""
        self._check_executable(executable)
        if len(executable.devices) > 1:
            raise ArgumentError(
                f"executable is for {len(executable.devices)} devices; use execute_replicated"
            )
        return self.execute_replicated(executable, arguments, into)

    def serialize(self, executable: Executable) -> bytes:
        self._check_executable(executable)
        if not isinstance(executable, Executable):
            raise ArgumentError("executable is of a DynamicProgram, which compiles as it goes")
        if isinstance(executable.origin, bytes):
            return executable.origin
        try:
            code = self._serialize(executable.loaded, executable.origin)
        except jax.errors.JaxRuntimeError as error:
            hint = "on CPU, one that sorts can only be serialised before it first runs"
            raise ProgramError(f"executable cannot be serialised; {hint}: {error}") from error
        contents = executable.signature, executable.output_types, executable.needs_lapack, code
        return serialization.dump(self.name, executable.devices[0], contents)

    def deserialize(self, serialized: bytes) -> Executable:
        """Loads without compiling. The bytes are code, so they must come from someone you trust."""
        signature, outputs, needs_lapack, code = serialization.load(self.name, serialized)
        _require_a_local_device("serialized", signature.devices)
        if needs_lapack:
            unstable.load_lapack()
        try:
            loaded = self._deserialize(code, signature.devices)
        except jax.errors.JaxRuntimeError as error:
            raise ProgramError(f"serialized cannot be loaded here: {error}") from error
        return self._executable(bytes(serialized), loaded, signature, outputs, needs_lapack)

    @abstractmethod
    def _load(self, compiled: Compiled) -> Any:
        """Returns the client's own form of an executable, which the methods below take as `loaded`."""

    @abstractmethod
    def _raw(self, loaded: Any) -> LoadedExecutable: ...

    @abstractmethod
    def _caller(self, loaded: Any, outputs: Sequence[ArrayType]) -> Launcher: ...

    @abstractmethod
    def _serialize(self, loaded: Any, program: Program) -> object: ...

    @abstractmethod
    def _deserialize(self, code: Any, devices: Sequence[Device]) -> Any: ...

    def announce(self, program: Program) -> None:
        """`compile` calls this. A host that has none of the program's devices calls it directly."""
        if self.on_compile and len({device.process_index for device in program.signature.devices}) > 1:
            self.on_compile(program)

    def _cached(self, program: Program) -> Executable:
        _require_a_local_device("program", program.signature.devices)
        found = self._cache.get(program, self.metrics)
        if executable := found.executables.get(self):
            return executable
        loaded = self._load(found.compiled)
        executable = self._executable(program, loaded, program.signature, found.outputs, found.needs_lapack)
        return found.executables.setdefault(self, executable)

    def _executable(
        self,
        origin: Program | bytes,
        loaded: Any,
        signature: Signature,
        outputs: tuple[ArrayType, ...],
        needs_lapack: bool,
    ) -> Executable:
        launch = make_launch(self._caller(loaded, outputs), signature, outputs, self.metrics)
        if len(processes := sorted({device.process_index for device in signature.devices})) > 1:
            launch = LEDGER.counted(launch, tuple(processes), self.metrics)
        return Executable(self, signature, outputs, needs_lapack, loaded, self._raw(loaded), launch, origin)

    def _check_executable(self, executable: object) -> None:
        if not isinstance(executable, Executable | DynamicExecutable):
            raise ArgumentError(
                f"executable must come from client.compile, found {type(executable).__name__}"
            )
        if executable.client is not self:
            raise HandleError(
                f"executable belongs to the {executable.client.name} client, not this {self.name} one"
            )

    def _execute_checked(
        self, executable: Executable, arguments: Sequence[Data], into: Placeholders
    ) -> list[Data]:
        signature = executable.signature
        checks.check_handles(signature.names, arguments, self.metrics)
        for name, data, expected in zip(signature.names, arguments, signature.inputs, strict=True):
            checks.check_type(name, data.type, expected)
        if conflict := donation_conflict(signature, arguments):
            raise HandleError(conflict)
        if into is not None:
            checks.check_placeholders(into, executable.output_types, self)
        outputs = executable.launch(list(map(self._retyped, arguments, signature.inputs)))
        assert outputs is not None
        for at in signature.donated:
            arguments[at].donate()
        for at, placeholder in enumerate(into or ()):
            if placeholder is not None:
                placeholder.storage = self._retyped(outputs[at], placeholder.type).storage
                placeholder.ticket = self.metrics.ticket
                outputs[at] = placeholder
        return outputs

    def _execute_dynamic(self, dynamic: DynamicExecutable, arguments: Sequence[Data]) -> list[Data]:
        program = dynamic.program
        checks.check_handles(program.names, arguments, self.metrics)
        length, bucket = program.length_of(arguments)
        lengths = program.output_lengths(length, bucket)
        if program.obstacle:  # There may be thousands, so only the client's cache keeps them.
            executable = self.compile(program.at_length(length, bucket))
        elif bucket in dynamic.buckets:
            executable = dynamic.buckets[bucket]
        else:
            executable = dynamic.buckets[bucket] = self.compile(program.at_bucket(bucket))
        whole = [
            self._retyped(data, data.type._replace(length=None)) if at in program.bounded else data
            for at, data in enumerate(arguments)
        ]
        carried = self.transfer_to_device(np.int32(length), executable.signature.inputs[-1].sharding)
        outputs = self.execute_replicated(executable, [*whole, carried])
        for output, kept in zip(outputs, lengths, strict=True):
            if kept:
                output.type = output.type._replace(length=kept)
        return outputs

    def _retyped(self, data: Data, wanted: ArrayType) -> Data:
        """The same buffers, under another way of writing their type."""
        if data.type == wanted:
            return data
        return self._aliased(dict.fromkeys(data.sharding.addressable_devices, data), wanted)


def _require_a_local_device(name: str, devices: Sequence[Device]) -> None:
    if set(devices).isdisjoint(devices[0].client.local_devices()):
        raise ArgumentError(f"{name} runs on other hosts' devices only, so this host has no part in it")
