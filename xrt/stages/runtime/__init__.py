"""What a call through the runtime client costs each host, with next to nothing to compute."""

from dataclasses import replace
from typing import Self

import jax
import numpy as np

from xrt import Bench, Footprint, GroupSize, Stage, param
from xrt.harness.compare import Expected, compare
from xrt.harness.parameters import When
from xrt.harness.samples import Operation
from xrt.harness.stage import Planned
from xrt.runtime import shardings
from xrt.runtime.data import Data
from xrt.runtime.program import Program
from xrt.runtime.unstable import Device
from xrt.stages.runtime import dispatch
from xrt.topology.group import AXIS, Group

_OPS = ["execute", "replicated", *dispatch.OPS]
_SHARD_BYTES = 4096  # One word, which a TPU pads to a tile.


class Runtime(Stage):
    """The cost of a call through the client or the dispatcher, on each host"""

    op: str = param(
        _OPS,
        choices=_OPS,
        label="always",
        about="execute: on one device; replicated: on all; dynamic, static: through the dispatcher",
    )
    kernel: str | None = param(
        dispatch.KERNELS,
        choices=dispatch.KERNELS,
        label="value",
        about="the kernel that the dispatcher calls",
        when=When("to the ops dynamic and static", lambda stage: stage.op in dispatch.OPS),
    )
    arrays: int = param(
        1,
        minimum=1,
        about="number of arguments, and of results",
        when=When("to the ops execute and replicated", lambda stage: stage.op not in dispatch.OPS),
    )
    calls: int = param(100, minimum=1, about="calls in each sample")
    ops = _OPS

    def settle(self) -> Self:
        return replace(self, arrays=1) if self.op in dispatch.OPS else replace(self, kernel=None)

    def programs(self, group: Group, seed: int) -> list[Planned]:
        device = next(iter(group.ordinals))
        if self.kernel is None:
            return [Planned(self._program(group, device))]
        return [Planned(dispatch.program(device))] if self.kernel == "device" else []

    def run(self, bench: Bench) -> None:
        if self.kernel:
            dispatch.run(self.op, self.kernel, self.calls, bench)
            return
        client, executable = bench.client, bench.compile(self._program(bench.group, bench.devices[0]))
        execute = client.execute if self.op == "execute" else client.execute_replicated
        state = [
            client.transfer_to_device(np.full(spec.shape, at, np.uint32), spec.sharding)
            for at, spec in enumerate(executable.inputs)
        ]

        def chain() -> Data:
            nonlocal state
            for _ in range(self.calls):
                state = execute(executable, state)
            return state[-1]

        for _ in bench.rounds():
            bench.time_steps(Operation(self.op, work=1, work_unit="calls", repeats=self.calls), chain)
        # Each call adds one to what the last returned, so a call that was lost shows at the end.
        expected = np.arange(self.arrays, dtype=np.uint32) + np.uint32((self.runs + self.warmup) * self.calls)
        shards = [client.get_shards(data) for data in state]
        for device in shards[0]:
            found = np.concatenate([client.transfer_from_device(each[device]) for each in shards])
            bench.judge("call_count", device, compare(found, Expected(expected)))

    def footprint(self, group: GroupSize) -> Footprint:
        return Footprint(per_device=2 * self.arrays * _SHARD_BYTES, per_host=self.arrays * _SHARD_BYTES)

    def _program(self, group: Group, device: Device) -> Program:
        """It has no collective, so a slow host slows only itself."""
        target = shardings.on_device(device) if self.op == "execute" else group.sharding((AXIS,))
        specs = [jax.ShapeDtypeStruct((target.num_devices,), np.uint32, sharding=target)] * self.arrays
        return Program.from_function(
            lambda *counters: [counter + 1 for counter in counters], *specs, out_shardings=target
        )
