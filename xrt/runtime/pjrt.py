"""The pjrt client: an array is a buffer on each device, and a program is a raw loaded executable."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.stages import Compiled

from xrt.runtime import unstable
from xrt.runtime.client import ComputationClient
from xrt.runtime.data import ArrayType
from xrt.runtime.host_arrays import put_each
from xrt.runtime.launch import Launcher
from xrt.runtime.program import Program
from xrt.runtime.serialization import may_lack_code
from xrt.runtime.transfers import assembled
from xrt.runtime.unstable import Device, LoadedExecutable


class Buffers:
    """This host's buffers of one array.

    A raw executable takes and returns them packed. Unpacking every output would cost several times the
    call, so that waits until a buffer is needed.
    """

    __slots__ = ("each", "packed")

    packed: jax.Array
    each: Sequence[jax.Array]  # Unset until then.


class PjrtClient(ComputationClient):
    name = "pjrt"

    def _upload(self, shards: Mapping[Device, np.ndarray], wanted: ArrayType, *, copy: bool) -> Buffers:
        return self._join(put_each(shards, wanted, copy=copy), wanted)

    def _split(self, storage: Buffers) -> Sequence[jax.Array]:
        if not hasattr(storage, "each"):
            storage.each = unstable.buffers_of(storage.packed)
        return storage.each

    def _join(self, buffers: Sequence[jax.Array], wanted: ArrayType) -> Buffers:
        # A raw executable looks at no sharding, so a lone buffer needs no packing.
        is_lone = wanted.sharding.num_devices == len(buffers) == 1
        storage = Buffers()
        storage.each, storage.packed = buffers, buffers[0] if is_lone else assembled(buffers, wanted)
        return storage

    def _whole(self, storage: Buffers) -> jax.Array:
        return storage.packed

    def _load(self, compiled: Compiled) -> LoadedExecutable:
        return compiled.runtime_executable()

    def _raw(self, loaded: LoadedExecutable) -> LoadedExecutable:
        return loaded

    def _caller(self, loaded: LoadedExecutable, outputs: Sequence[ArrayType]) -> Launcher:
        names = unstable.raw_call_names(loaded, [output.spec for output in outputs])
        return Launcher(unstable.RAW_CALL, names, box=Buffers)

    def _serialize(self, loaded: LoadedExecutable, program: Program) -> object:
        if may_lack_code(loaded):
            free = [sharding is None for sharding in program.out_shardings]
            loaded = unstable.compile_uncached(program.bytecode(), program.signature.devices, free)
        return loaded.serialize()

    def _deserialize(self, code: bytes, devices: Sequence[Device]) -> LoadedExecutable:
        return unstable.load_executable(code, devices)
