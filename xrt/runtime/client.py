"""The runtime client. Its shared layers check and count; a subclass holds data and runs programs."""

import math
from collections.abc import Mapping
from time import perf_counter

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from xrt.runtime import moves, shardings
from xrt.runtime.data import ArrayType, Data, check_live
from xrt.runtime.execution import Execution
from xrt.runtime.transfers import Semantics, check_semantics
from xrt.runtime.unstable import Device


class ComputationClient(Execution):
    """Transfers and executions, and resharding, which needs both."""

    def reshard(self, data: Data, target: Device | Sharding, semantics: Semantics = "copy") -> Data:
        """Moves an array to a device or a sharding, on any hosts, and returns without waiting.

        When data has to cross between hosts, every host calls it.
        """
        check_semantics(semantics)
        check_live("data", data, self.metrics)
        wanted = data.type._replace(sharding=shardings.as_sharding("target", target))
        shardings.check_divides("data", wanted.shape, wanted.sharding)
        began = perf_counter()
        sources = moves.local_sources(wanted.shape, data.sharding, wanted.sharding)
        if sources is None:
            moved = self._move_by_program(data, wanted)
            kept = []
        else:
            in_place = semantics != "copy" and data.sharding.memory_kind == wanted.sharding.memory_kind
            kept = [at for at in wanted.sharding.addressable_devices if in_place and sources[at] == at]
            moved = self._move_buffers(data, wanted, sources, kept)
        if semantics == "donate":
            data.donate()
        else:
            for device in kept:
                moved.share(device, data)
        copies = len(wanted.sharding.addressable_devices) - len(kept)
        size = copies * math.prod(wanted.shard_shape) * wanted.dtype.itemsize
        self.metrics.add(copies=copies, bytes_copied=size, copy_seconds=perf_counter() - began)
        return moved

    def _move_buffers(
        self, data: Data, wanted: ArrayType, sources: Mapping[Device, Device], kept: list[Device]
    ) -> Data:
        held = self._buffers(data)
        buffers = [
            held[device]
            if device in kept
            else jax.device_put(held[sources[device]], wanted.shard_on(device).sharding, may_alias=False)
            for device in shardings.local_placement(wanted.shape, wanted.sharding)
        ]
        return self._joined(buffers, wanted)

    def _move_by_program(self, data: Data, wanted: ArrayType) -> Data:
        if not math.prod(wanted.shape):
            empty = np.empty(wanted.shape, wanted.dtype)
            return self._joined(
                self._split(self.transfer_to_device(empty, wanted.sharding, compare=False).storage), wanted
            )
        # Collectives read and write the devices' own memory.
        have, want = _in_device_memory(data.type), _in_device_memory(wanted)
        for program in moves.programs(have, want):  # Also on hosts that have no part in it.
            self.announce(program)
        source = data if data.sharding == have.sharding else self.reshard(data, have.sharding)
        if moves.is_for_the_compiler(have.sharding, want.sharding):
            buffers = self._relayout(self._retyped(source, have), want)
        else:
            buffers = self._exchange(self._retyped(source, have), want)
        moved = self._joined(
            [buffers[device] for device in shardings.local_placement(want.shape, want.sharding)],
            wanted._replace(sharding=want.sharding),
        )
        return moved if want.sharding == wanted.sharding else self.reshard(moved, wanted.sharding)

    def _relayout(self, data: Data, want: ArrayType) -> dict[Device, jax.Array]:
        if not want.sharding.addressable_devices:
            return {}
        (moved,) = self.execute_replicated(self._cached(moves.relayout(data.type, want)), [data])
        return self._buffers(moved)

    def _exchange(self, data: Data, want: ArrayType) -> dict[Device, jax.Array]:
        among = moves.carriers(data.sharding, want.sharding)
        if not set(among) & set(among[0].client.local_devices()):
            return {}
        plan = moves.exchange(data.type, want, among)
        (stacked,) = plan.program.signature.inputs
        held = self._buffers(data)
        if len(among) > data.sharding.num_devices:
            (blanks,) = self.execute_replicated(self._cached(plan.blanks), [])
            held = self._buffers(blanks) | held
        local = shardings.local_placement(stacked.shape, stacked.sharding)
        operand = self._joined([held[device] for device in local], stacked)
        (moved,) = self.execute_replicated(self._cached(plan.program), [operand])
        return self._buffers(moved)


def _in_device_memory(array: ArrayType) -> ArrayType:
    """Any padding moves as data."""
    sharding = array.sharding
    if isinstance(sharding, NamedSharding):
        return ArrayType(array.shape, array.dtype, NamedSharding(sharding.mesh, sharding.spec))
    return ArrayType(array.shape, array.dtype, shardings.on_device(*sharding.device_set))
