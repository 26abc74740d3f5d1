"""The pjrt client: an array is a buffer on each device, and a program is a raw loaded executable."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.sharding import Sharding

from xrt.runtime import unstable
from xrt.runtime.client import ComputationClient, Data, Executable
from xrt.runtime.program import Program
from xrt.runtime.unstable import Device


class PjrtClient(ComputationClient):
    """A handle's storage is the list of this host's buffers."""

    name = "pjrt"

    def get_shards(self, data: Data) -> dict[Device, Data]:
        return {
            buffer.device: Data(buffer.shape, buffer.dtype, buffer.sharding, [buffer])
            for buffer in data.storage
        }

    def wait(self, data: Data) -> None:
        for buffer in data.storage:
            buffer.block_until_ready()

    def _upload(
        self, shards: Mapping[Device, np.ndarray], shape: tuple[int, ...], sharding: Sharding
    ) -> list[jax.Array]:
        return [unstable.copy_to_device(shard, device) for device, shard in shards.items()]

    def _download(self, data: Data) -> np.ndarray:
        # An array caches its first fetch, so fetch through a new array over the same buffer.
        fetched = np.asarray(_assembled(data))
        # On CPU that is only a view of the device's memory.
        return fetched.copy() if data.storage[0].device.platform == "cpu" else fetched

    def _compile(self, program: Program) -> unstable.LoadedExecutable:
        return unstable.compile_stablehlo(program.stablehlo, program.devices)

    def _execute(self, executable: Executable, arguments: Sequence[Data]) -> list[Data]:
        outputs = unstable.execute(executable.loaded, [_assembled(data) for data in arguments])
        return [
            Data(spec.shape, spec.dtype, spec.sharding, buffers)
            for spec, buffers in zip(executable.program.outputs, outputs, strict=True)
        ]


def _assembled(data: Data) -> jax.Array:
    return jax.make_array_from_single_device_arrays(data.shape, data.sharding, data.storage)
