"""The ifrt client: an array is one global array, and a program is a compiled function of such arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.stages import Compiled

from xrt.runtime import shardings, unstable
from xrt.runtime.client import ComputationClient
from xrt.runtime.data import ArrayType
from xrt.runtime.errors import ProgramError
from xrt.runtime.host_arrays import put_each
from xrt.runtime.launch import Launcher
from xrt.runtime.program import Program
from xrt.runtime.serialization import may_lack_code
from xrt.runtime.transfers import assembled
from xrt.runtime.unstable import Device, LoadedExecutable


class IfrtClient(ComputationClient):
    name = "ifrt"

    def _upload(self, shards: Mapping[Device, np.ndarray], wanted: ArrayType, *, copy: bool) -> jax.Array:
        if len(shards) > 1 and _has_repeats(shards, wanted):
            return assembled(put_each(shards, wanted, copy=copy), wanted)
        return unstable.put(shards, wanted.shape, wanted.sharding, copy=copy)

    def _split(self, storage: jax.Array) -> Sequence[jax.Array]:
        return unstable.buffers_of(storage)

    def _join(self, buffers: Sequence[jax.Array], wanted: ArrayType) -> jax.Array:
        is_whole = len(buffers) == 1 and buffers[0].sharding == wanted.sharding
        return buffers[0] if is_whole else assembled(buffers, wanted)

    def _whole(self, storage: jax.Array) -> jax.Array:
        return storage

    def _load(self, compiled: Compiled) -> Compiled:
        return compiled

    def _raw(self, loaded: Compiled) -> LoadedExecutable:
        return loaded.runtime_executable()

    def _caller(self, loaded: Compiled, outputs: Sequence[ArrayType]) -> Launcher:
        return Launcher("function({})", {"function": unstable.compiled_call(loaded)})

    def _serialize(self, loaded: Compiled, program: Program) -> object:
        if may_lack_code(self._raw(loaded)):
            raise ProgramError(
                "executable may come from jax_compilation_cache_dir, and on CPU would then serialise "
                "without its code; unset that, or use the pjrt client"
            )
        return serialize_executable.serialize(loaded)

    def _deserialize(self, code: Any, devices: Sequence[Device]) -> Compiled:
        payload, in_tree, out_tree = code
        loaded: Compiled = serialize_executable.deserialize_and_load(
            payload, in_tree, out_tree, backend=devices[0].client, execution_devices=devices
        )
        return loaded


def _has_repeats(shards: Mapping[Device, np.ndarray], wanted: ArrayType) -> bool:
    """One put would fill every replica from the first, and on JAX 0.10 fails on a repeated address."""
    parts = set(shardings.local_placement(wanted.shape, wanted.sharding).values())
    return min(len(parts), len({shard.ctypes.data for shard in shards.values()})) < len(shards)
