"""The half of a client that makes handles, and moves data between the host and its devices."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from time import perf_counter
from typing import Any, ClassVar, Literal, get_args

import jax
import numpy as np
from jax.sharding import Sharding

from xrt.runtime import memory, shardings, unstable
from xrt.runtime.activity import ON_DEVICES, counts_as
from xrt.runtime.copies import compare_copies
from xrt.runtime.data import ArrayType, Data, array_type, check_live, device_dtype, interned
from xrt.runtime.dynamic import Bounded
from xrt.runtime.errors import ArgumentError
from xrt.runtime.host_arrays import as_array, as_list, local_parts, type_of_whole, unpadded
from xrt.runtime.metrics import Metrics
from xrt.runtime.shardings import Index, Shape
from xrt.runtime.unstable import Device
from xrt.wording import unknown

Semantics = Literal["copy", "alias", "donate"]
_SEMANTICS = get_args(Semantics)


class Transfers(ABC):
    name: ClassVar[str]

    def __init__(self) -> None:
        self.metrics = Metrics(self.name)

    def transfer_to_device(
        self,
        array: Any,
        target: Device | Sharding | Bounded,
        semantics: Semantics = "copy",
        *,
        compare: bool = True,
    ) -> Data:
        """Puts this host's parts of a whole array on its devices, and returns when they are there."""
        check_semantics(semantics)
        given = as_array("array", array)
        shards, wanted = local_parts("array", given, target)
        if compare:
            compare_copies({"array": (shards, wanted)}, wanted.sharding)
        return self._counted_upload(shards, wanted, semantics, [given])

    def transfer_many_to_device(
        self, arrays: Sequence[Any], target: Device | Sharding, *, compare: bool = True
    ) -> list[Data]:
        """Copies like `transfer_to_device`, but starts every transfer before it waits for any."""
        named = {f"arrays[{at}]": array for at, array in enumerate(as_list("arrays", arrays))}
        planned = [local_parts(name, as_array(name, array), target) for name, array in named.items()]
        if compare and planned:
            compare_copies(dict(zip(named, planned, strict=True)), planned[0][1].sharding)
        began = perf_counter()
        handles = [
            Data.over(self._upload(shards, wanted, copy=True), wanted, self.metrics.ticket)
            if shards
            else self._joined([], wanted)
            for shards, wanted in planned
        ]
        unstable.block_until_ready([self._whole(data.storage) for data in handles])
        seconds = perf_counter() - began
        sizes = [shard.nbytes for shards, _ in planned for shard in shards.values()]
        self.metrics.add(bytes_in=sum(sizes), transfers_in=len(sizes), transfer_in_seconds=seconds)
        return handles

    def transfer_shards_to_device(
        self, shards: Mapping[Device, Any], shape: Shape, sharding: Sharding, semantics: Semantics = "copy"
    ) -> Data:
        """Builds a global array from one shard for each of this host's devices."""
        check_semantics(semantics)
        if not isinstance(shards, Mapping):
            raise ArgumentError(f"shards must map each device to its array, found {type(shards).__name__}")
        arrays = {device: as_array(f"the shard for {device}", shard) for device, shard in shards.items()}
        wanted = type_of_whole(arrays, shape, sharding)
        ordered = {
            device: arrays[device] for device in shardings.local_placement(wanted.shape, wanted.sharding)
        }
        return self._counted_upload(ordered, wanted, semantics, arrays.values())

    def transfer_from_device(self, data: Data) -> np.ndarray:
        """Copies the whole array into new host memory. It is never a view or a cached fetch."""
        parts = self._cover("data", data)
        self.wait(data)  # So that the time of the transfer has none of the computation's.
        began = perf_counter()
        array = self._download(data, self._start_download(data, parts))
        seconds = perf_counter() - began
        self.metrics.add(bytes_out=array.nbytes, transfers_out=len(parts), transfer_out_seconds=seconds)
        return unpadded(array, data)

    def transfer_many_from_device(self, handles: Sequence[Data]) -> list[np.ndarray]:
        """Copies like `transfer_from_device`, but starts every transfer before it waits for any."""
        covers = [self._cover(f"handles[{at}]", data) for at, data in enumerate(as_list("handles", handles))]
        self.wait(handles)
        began = perf_counter()
        started = list(map(self._start_download, handles, covers))
        arrays = list(map(self._download, handles, started))
        seconds, size = perf_counter() - began, sum(array.nbytes for array in arrays)
        self.metrics.add(bytes_out=size, transfers_out=sum(map(len, covers)), transfer_out_seconds=seconds)
        return list(map(unpadded, arrays, handles))

    def get_shards(self, data: Data) -> dict[Device, Data]:
        """This host's shards, which share the array's memory. They include any padding."""
        check_live("data", data, self.metrics)
        shards = {}
        for device, buffer in self._buffers(data).items():
            shards[device] = self._joined([buffer], data.type.shard_on(device))
            shards[device].share(device, data)
        return shards

    def wrap_shards(
        self, shards: Mapping[Device, Data] | Sequence[Data], shape: Shape, sharding: Sharding
    ) -> Data:
        """A global array that shares the memory of one handle on each of this host's devices."""
        if not isinstance(shards, Mapping | list | tuple):
            raise ArgumentError(
                f"shards must be a list or a mapping of handles, found {type(shards).__name__}"
            )
        sharding = shardings.as_sharding("sharding", sharding)
        found: dict[Device, Data] = {}
        for key, shard in shards.items() if isinstance(shards, Mapping) else enumerate(shards):
            check_live(f"shards[{key}]", shard, self.metrics)
            device, *others = shard.sharding.device_set
            if others or device in found or (isinstance(shards, Mapping) and device != key):
                raise ArgumentError(f"shards[{key}] must be alone on its own device, found {shard!r}")
            if shard.type.length or shard.sharding.memory_kind != sharding.memory_kind:
                raise ArgumentError(f"shards[{key}] must be unpadded and in {sharding.memory_kind} memory")
            found[device] = shard
        return self._aliased(found, type_of_whole(found, shape, sharding))

    def handle_over(self, array: jax.Array) -> Data:
        """Shares the array's memory, unknown to the client. So it must never be donated."""
        wanted = ArrayType(
            array.shape, array.dtype, shardings.as_sharding("an array's sharding", array.sharding)
        )
        return self._joined(unstable.buffers_of(array), interned(wanted))

    def array_over(self, data: Data) -> jax.Array:
        whole = self._whole(data.storage)
        return whole if whole.sharding == data.sharding else assembled(self._split(data.storage), data.type)

    def placeholder(self, shape: Shape, dtype: Any, sharding: Device | Sharding) -> Data:
        """A handle with no memory, for an execution to fill. For other hosts' devices, it is their array."""
        wanted = array_type("the placeholder", shape, dtype, shardings.as_sharding("sharding", sharding))
        if not wanted.sharding.addressable_devices:
            return self._joined([], wanted)
        data = Data.over(self, wanted, None)  # Until it is filled, its storage only says whose it is.
        data.ended = "unfilled"
        return data

    def delete(self, data: Data) -> None:
        """Ends the handle. Handles that share its memory keep it. Deleting twice does nothing."""
        if not isinstance(data, Data) or data.ticket is not None:
            check_live("data", data, self.metrics)
        if data.state != "donated":
            data.end("deleted")

    @counts_as(ON_DEVICES)
    def wait(self, data: Data | Iterable[Data] | None = None) -> None:
        """Blocks until this host's shards hold their values. With no argument, those of every array."""
        metrics = self.metrics
        began = perf_counter()
        if type(data) is Data and data.ticket is metrics.ticket:
            self._whole(data.storage).block_until_ready()
        elif data is None:
            unstable.block_until_ready(memory.live_buffers())
        else:
            unstable.block_until_ready([self._whole(handle.storage) for handle in self._all_live(data)])
        seconds = perf_counter() - began
        metrics.wait_seconds += seconds

    def memory_info(self, device: Device) -> memory.MemoryInfo:
        if not isinstance(device, jax.Device) or device not in device.client.local_devices():
            raise ArgumentError(f"device must be one of this host's, found {device!r}")
        return memory.memory_info(device)

    @abstractmethod
    def _upload(self, shards: Mapping[Device, np.ndarray], wanted: ArrayType, *, copy: bool) -> Any:
        """Starts the transfers, and returns the handle's storage."""

    @abstractmethod
    def _split(self, storage: Any) -> Sequence[jax.Array]:
        """This host's buffers, in the sharding's order."""

    @abstractmethod
    def _join(self, buffers: Sequence[jax.Array], wanted: ArrayType) -> Any:
        """Storage over buffers that are in the sharding's order."""

    @abstractmethod
    def _whole(self, storage: Any) -> jax.Array:
        """One object that stands for all the buffers."""

    def _all_live(self, data: Data | Iterable[Data]) -> list[Data]:
        if isinstance(data, Data) or not isinstance(data, Iterable):
            check_live("data", data, self.metrics)
            return [data]
        handles = list(data)
        for at, handle in enumerate(handles):
            if type(handle) is not Data or handle.ticket is not self.metrics.ticket:
                check_live(f"data[{at}]", handle, self.metrics)
        return handles

    def _buffers(self, data: Data) -> dict[Device, jax.Array]:
        devices = shardings.local_placement(data.type.shape, data.sharding)
        return dict(zip(devices, self._split(data.storage), strict=True))

    def _joined(self, buffers: Sequence[jax.Array], wanted: ArrayType) -> Data:
        return Data.over(self._join(buffers, wanted), wanted, self.metrics.ticket)

    def _aliased(self, sources: Mapping[Device, Data], wanted: ArrayType) -> Data:
        """A handle over the buffer that each source has on its device."""
        buffers = {source: self._buffers(source) for source in set(sources.values())}
        devices = shardings.local_placement(wanted.shape, wanted.sharding)
        data = self._joined([buffers[sources[device]][device] for device in devices], wanted)
        for device in devices:
            data.share(device, sources[device])
        return data

    def _counted_upload(
        self,
        shards: Mapping[Device, np.ndarray],
        wanted: ArrayType,
        semantics: str,
        given: Iterable[np.ndarray],
    ) -> Data:
        if not shards:
            return self._joined([], wanted)
        began = perf_counter()
        data = Data.over(self._upload(shards, wanted, copy=semantics == "copy"), wanted, self.metrics.ticket)
        self._whole(data.storage).block_until_ready()
        seconds = perf_counter() - began
        moved = list(shards.values())
        if semantics != "copy" and _is_on_cpu(wanted):
            pairs = zip(moved, self._split(data.storage), strict=True)
            moved = [shard for shard, buffer in pairs if buffer.unsafe_buffer_pointer() != shard.ctypes.data]
        for array in given if semantics == "donate" else ():
            array.flags.writeable = False
        size = sum(shard.nbytes for shard in moved)
        self.metrics.add(bytes_in=size, transfers_in=len(moved), transfer_in_seconds=seconds)
        return data

    def _cover(self, name: str, data: Data) -> Mapping[Index, Device]:
        check_live(name, data, self.metrics)
        device_dtype(name, data.dtype)  # 64-bit mode may have ended since it was made.
        parts = shardings.local_cover(data.type.shape, data.sharding)
        if parts is None:
            raise ArgumentError(
                f"{name} has {shardings.describe(data.sharding)}, so part of it is on other hosts only; "
                "fetch get_shards(data), or have every host reshard it"
            )
        return parts

    def _start_download(self, data: Data, parts: Mapping[Index, Device]) -> dict[Index, jax.Array]:
        buffers = self._buffers(data)
        # An array caches its first fetch, so each goes through a new array over the same buffer.
        fresh = {index: assembled([buffers[at]], data.type.shard_on(at)) for index, at in parts.items()}
        for buffer in fresh.values():
            buffer.copy_to_host_async()
        return fresh

    @counts_as(ON_DEVICES)
    def _download(self, data: Data, started: Mapping[Index, jax.Array]) -> np.ndarray:
        if len(started) == 1:
            (buffer,) = started.values()
            fetched = np.asarray(buffer)
            # On CPU that is only a view of the device's memory.
            return fetched.copy() if _is_on_cpu(data.type) else fetched
        whole = np.empty(data.type.shape, data.dtype)
        for index, buffer in started.items():
            whole[shardings.slices(index)] = np.asarray(buffer)
        return whole


def assembled(buffers: Sequence[jax.Array], wanted: ArrayType) -> jax.Array:
    return jax.make_array_from_single_device_arrays(
        wanted.shape, wanted.sharding, buffers, dtype=wanted.dtype
    )


def check_semantics(semantics: object) -> None:
    if semantics not in _SEMANTICS:
        raise ArgumentError(unknown("semantics", semantics, _SEMANTICS))


def _is_on_cpu(array: ArrayType) -> bool:
    device: Device = next(iter(array.sharding.addressable_devices))
    return bool(device.platform == "cpu")
