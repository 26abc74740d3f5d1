"""What a call through the runtime client costs each host, with next to nothing to compute."""

from dataclasses import dataclass

import numpy as np

from xrt.config import values
from xrt.runtime.data import Data
from xrt.runtime.program import Program
from xrt.stages.compare import Expected
from xrt.stages.group import AXIS
from xrt.stages.kind import Footprint, GroupSize, Sampling, StageKind, param
from xrt.stages.loop import Bench, Work

_OPS = ["execute", "replicated"]
_SHARD_BYTES = 4096  # One word, which a TPU pads to a tile.


@dataclass(frozen=True)
class CallOverhead(Sampling):
    op: str = param(_OPS, values.choice("op", _OPS), "execute: on one device; replicated: on all")
    arrays: int = param(1, values.integer(1), "arguments, and as many results")
    calls: int = param(100, values.integer(1), "in each sample")


def run(params: CallOverhead, bench: Bench) -> None:
    client, group, is_alone = bench.client, bench.group, params.op == "execute"
    target, size = (bench.devices[0], 1) if is_alone else (group.sharding((AXIS,)), group.size)
    state = [client.transfer_to_device(np.full(size, at, np.uint32), target) for at in range(params.arrays)]
    # It has no collective, so a slow host slows only itself.
    program = Program.from_function(
        lambda *counters: [counter + 1 for counter in counters],
        *(data.spec for data in state),
        out_shardings=target,
    )
    executable, execute = bench.compile(program), client.execute if is_alone else client.execute_replicated

    def chain() -> Data:
        nonlocal state
        for _ in range(params.calls):
            state = execute(executable, state)
        return state[-1]

    for _ in bench.rounds(params.runs, params.warmup):
        bench.time_steps(params.op, chain, repeats=params.calls, work=Work(1, "calls"))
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
    "runtime", "The cost of a call through the client, on each host", CallOverhead, footprint, run
)
