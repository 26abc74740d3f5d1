"""The runtime client's interface. It checks arguments and counts; a subclass moves data and runs programs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, ClassVar

import jax
import numpy as np
from jax.sharding import Sharding

from xrt.runtime.metrics import Metrics
from xrt.runtime.program import ArgumentError, Program
from xrt.runtime.unstable import Device


@dataclass(frozen=True, eq=False)
class Data:
    """A handle to an array on devices. Its memory is freed with the last reference to it."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    sharding: Sharding
    storage: Any  # In the form that the client prefers.


@dataclass(frozen=True, eq=False)
class Executable:
    program: Program
    loaded: Any


class ComputationClient(ABC):
    name: ClassVar[str]

    def __init__(self) -> None:
        self.metrics = Metrics()

    def transfer_to_device(self, array: np.ndarray, device: Device) -> Data:
        """Copies, and returns when the device has the copy, so the caller may then change `array`."""
        sharding = jax.sharding.make_single_device_sharding(device)
        return self._counted_upload({device: array}, array.shape, sharding)

    def transfer_shards_to_device(
        self, shards: Mapping[Device, np.ndarray], shape: tuple[int, ...], sharding: Sharding
    ) -> Data:
        """Builds a global array from one shard for each of this host's devices."""
        if not shards or set(shards) != sharding.addressable_devices:
            raise ArgumentError(
                f"expected shards for {sorted(map(str, sharding.addressable_devices))}, "
                f"found them for {sorted(map(str, shards))}"
            )
        wanted = (sharding.shard_shape(shape), next(iter(shards.values())).dtype)
        for device, shard in shards.items():
            if (shard.shape, shard.dtype) != wanted:
                raise ArgumentError(
                    f"the shard for {device} is {_type(shard.shape, shard.dtype)}, expected {_type(*wanted)}"
                )
        return self._counted_upload(shards, shape, sharding)

    def transfer_from_device(self, data: Data) -> np.ndarray:
        """Copies one device's array into new host memory. It is never a view or a cached fetch."""
        if data.sharding.num_devices != 1:
            raise ArgumentError(f"the array is on {data.sharding.num_devices} devices; fetch its shards")
        began = perf_counter()
        array = self._download(data)
        self.metrics.add(bytes_out=array.nbytes, transfers_out=1, transfer_out_seconds=perf_counter() - began)
        return array

    def compile(self, program: Program) -> Executable:
        began = perf_counter()
        executable = Executable(program, self._compile(program))
        self.metrics.add(compiles=1, compile_seconds=perf_counter() - began)
        return executable

    def execute_replicated(self, executable: Executable, arguments: Sequence[Data]) -> list[Data]:
        """Launches on this host's devices and returns without waiting. Every host of the program calls it."""
        _check_arguments(executable.program, arguments)
        began = perf_counter()
        outputs = self._execute(executable, arguments)
        self.metrics.add(executions=1, launch_seconds=perf_counter() - began)
        return outputs

    @abstractmethod
    def get_shards(self, data: Data) -> dict[Device, Data]:
        """This host's shards, without copying."""

    @abstractmethod
    def wait(self, data: Data) -> None:
        """Blocks until this host's shards hold their values."""

    @abstractmethod
    def _upload(self, shards: Mapping[Device, np.ndarray], shape: tuple[int, ...], sharding: Sharding) -> Any:
        """Starts the copies, and returns the handle's storage."""

    @abstractmethod
    def _download(self, data: Data) -> np.ndarray: ...

    @abstractmethod
    def _compile(self, program: Program) -> Any: ...

    @abstractmethod
    def _execute(self, executable: Executable, arguments: Sequence[Data]) -> list[Data]: ...

    def _counted_upload(
        self, shards: Mapping[Device, np.ndarray], shape: tuple[int, ...], sharding: Sharding
    ) -> Data:
        first = next(iter(shards.values()))
        if jax.dtypes.canonicalize_dtype(first.dtype) != first.dtype:
            raise ArgumentError(f"JAX would narrow {first.dtype} to 32 bits; convert the array first")
        began = perf_counter()
        data = Data(shape, first.dtype, sharding, self._upload(shards, shape, sharding))
        self.wait(data)
        self.metrics.add(
            bytes_in=first.nbytes * len(shards),
            transfers_in=len(shards),
            transfer_in_seconds=perf_counter() - began,
        )
        return data


def _check_arguments(program: Program, arguments: Sequence[Data]) -> None:
    if len(arguments) != len(program.inputs):
        raise ArgumentError(f"the program takes {len(program.inputs)} arguments, found {len(arguments)}")
    for position, (data, spec) in enumerate(zip(arguments, program.inputs, strict=True)):
        if (data.shape, data.dtype) != (spec.shape, spec.dtype):
            found, wanted = _type(data.shape, data.dtype), _type(spec.shape, spec.dtype)
            raise ArgumentError(f"argument {position} is {found}, expected {wanted}")
        if data.sharding != spec.sharding and not data.sharding.is_equivalent_to(spec.sharding, spec.ndim):
            raise ArgumentError(f"argument {position} has {data.sharding}, expected {spec.sharding}")


def _type(shape: tuple[int, ...], dtype: np.dtype[Any]) -> str:
    return f"{dtype}{list(shape)}"
