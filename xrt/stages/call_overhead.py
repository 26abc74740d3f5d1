"""What a call through the runtime client costs each host, with next to nothing to compute."""

from dataclasses import dataclass, replace

import jax
import numpy as np

from xrt.config import values
from xrt.runtime import shardings
from xrt.runtime.data import Data
from xrt.runtime.program import Program
from xrt.runtime.unstable import Device
from xrt.stages import dispatch_overhead
from xrt.stages.compare import Expected
from xrt.stages.group import AXIS, Group, GroupSize
from xrt.stages.kind import Footprint, Planned, Sampling, StageKind, When, param
from xrt.stages.loop import Bench, Operation

_OPS = ["execute", "replicated", *dispatch_overhead.OPS]
_SHARD_BYTES = 4096  # One word, which a TPU pads to a tile.


@dataclass(frozen=True)
class CallOverhead(Sampling):
    op: str = param(
        _OPS, values.choice("op", _OPS), "execute: on one device; replicated: on all; or a dispatch"
    )
    kernel: str | None = param(
        dispatch_overhead.KERNELS,
        values.choice("kernel", dispatch_overhead.KERNELS),
        "of a dispatched op",
        When("to the ops dynamic and static", lambda params: params.op in dispatch_overhead.OPS),
    )
    arrays: int = param(
        1,
        values.integer(1),
        "arguments, and as many results",
        When("to the ops execute and replicated", lambda params: params.op not in dispatch_overhead.OPS),
    )
    calls: int = param(100, values.integer(1), "in each sample")


def settle(params: CallOverhead) -> CallOverhead:
    return replace(params, arrays=1) if params.op in dispatch_overhead.OPS else replace(params, kernel=None)


def programs(params: CallOverhead, group: Group, seed: int) -> list[Planned]:
    device = next(iter(group.ordinals))
    if params.kernel is None:
        return [Planned(_program(params, group, device))]
    return [Planned(dispatch_overhead.program(device))] if params.kernel == "device" else []


def _program(params: CallOverhead, group: Group, device: Device) -> Program:
    """It has no collective, so a slow host slows only itself."""
    target = shardings.on_device(device) if params.op == "execute" else group.sharding((AXIS,))
    specs = [jax.ShapeDtypeStruct((target.num_devices,), np.uint32, sharding=target)] * params.arrays
    return Program.from_function(
        lambda *counters: [counter + 1 for counter in counters], *specs, out_shardings=target
    )


def run(params: CallOverhead, bench: Bench) -> None:
    if params.kernel:
        dispatch_overhead.run(params.op, params.kernel, params.calls, params, bench)
        return
    client, executable = bench.client, bench.compile(_program(params, bench.group, bench.devices[0]))
    execute = client.execute if params.op == "execute" else client.execute_replicated
    state = [
        client.transfer_to_device(np.full(spec.shape, at, np.uint32), spec.sharding)
        for at, spec in enumerate(executable.inputs)
    ]

    def chain() -> Data:
        nonlocal state
        for _ in range(params.calls):
            state = execute(executable, state)
        return state[-1]

    for _ in bench.rounds(params.runs, params.warmup):
        bench.time_steps(Operation(params.op, work=1, work_unit="calls", repeats=params.calls), chain)
    # Each call adds one to what the last returned, so a call that was lost shows at the end.
    expected = np.arange(params.arrays, dtype=np.uint32) + np.uint32(
        (params.runs + params.warmup) * params.calls
    )
    shards = [client.get_shards(data) for data in state]
    for device in shards[0]:
        found = np.concatenate([client.transfer_from_device(each[device]) for each in shards])
        bench.verify("call_count", device, found, Expected(expected))


def footprint(params: CallOverhead, group: GroupSize) -> Footprint:
    return Footprint(per_device=2 * params.arrays * _SHARD_BYTES, per_host=params.arrays * _SHARD_BYTES)


KIND = StageKind(
    "runtime",
    "The cost of a call through the client or the dispatcher, on each host",
    CallOverhead,
    footprint,
    run,
    programs,
    settle=settle,
)
