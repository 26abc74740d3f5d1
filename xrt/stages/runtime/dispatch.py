"""The `runtime` stage's dispatch ops: the same calls of one op, found dynamically or statically."""

from typing import Any

import jax
import numpy as np

from xrt.dispatch.dispatcher import Dispatcher
from xrt.dispatch.table import DEVICE, HOST, Table
from xrt.harness.bench import Bench
from xrt.harness.compare import Expected, compare
from xrt.harness.samples import Operation, Task
from xrt.runtime import shardings
from xrt.runtime.program import Program
from xrt.runtime.unstable import Device

OPS = ["dynamic", "static"]
KERNELS = ["empty", HOST, DEVICE]


def program(device: Device) -> Program:
    spec = jax.ShapeDtypeStruct((1,), np.uint32, sharding=shardings.on_device(device))
    return Program.from_function(jax.lax.add, spec, spec)


def run(op: str, kernel: str, calls: int, bench: Bench) -> None:
    client, device, table, counted = bench.client, bench.devices[0], Table(), 0

    def empty(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        nonlocal counted
        counted += 1
        return x

    table.register("add(x, y)", host=empty if kernel == "empty" else np.add, device=jax.lax.add)
    dispatcher = Dispatcher(client, table)
    dispatcher.static_backends = [HOST, DEVICE] if op == "static" else []
    add = dispatcher.ops.add
    total: Any = np.zeros(1, np.uint32)
    one: Any = total + 1
    if kernel == DEVICE:
        total, one = (client.transfer_to_device(array, device) for array in (total, one))
        add(total, one)  # Compiles.

    def chain() -> None:
        nonlocal total
        for _ in range(calls):
            total = add(total, one)
        if kernel == DEVICE:
            client.wait(total)

    for _ in bench.rounds():
        bench.time_tasks([Task(Operation(op, work=1, work_unit="calls", repeats=calls), [device], chain)])
    found = client.transfer_from_device(total) if kernel == DEVICE else total + np.uint32(counted)
    made = np.array([(bench.runs + bench.warmup) * calls]).astype(np.uint32)
    bench.judge("call_count", device, compare(found, Expected(made)))
