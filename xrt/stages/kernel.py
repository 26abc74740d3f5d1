"""Times a program on each device by itself, so that a slow chip slows no other."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax

from xrt.runtime import shardings
from xrt.runtime.data import Data
from xrt.runtime.program import Program
from xrt.runtime.unstable import Device
from xrt.stages.kind import Planned, Sampling
from xrt.stages.loop import Bench, Operation, Task
from xrt.stages.patterns import Pattern, Role, Verifier

# JAX blocks a launch while about this many are in flight.
_MOST_LAUNCHES = 32


def auto_launches(amount: float, budget: float) -> int:
    return max(1, min(_MOST_LAUNCHES, int(budget // amount)))


@dataclass(frozen=True)
class Kernel:
    """The pattern's first input is a blank output, which every launch writes over.

    Repeats are launches and not a loop, in which a TPU would keep small arrays in its faster VMEM.
    """

    pattern: Pattern
    function: Callable[..., jax.Array]
    operation: Operation

    def program(self, device: Device) -> Program:
        home = shardings.on_device(device)
        blocks = [
            jax.ShapeDtypeStruct(spec.sharding.shard_shape(spec.shape), spec.dtype, sharding=home)
            for spec in self.pattern.input_specs
        ]
        return Program.from_function(lambda _, *operands: self.function(*operands), *blocks, donate=0)

    @property
    def planned(self) -> list[Planned]:
        return [*self.pattern.planned, Planned(self.program(self.pattern.mesh.devices.flat[0]))]

    def run(self, sampling: Sampling, bench: Bench) -> None:
        client, verifier = bench.client, Verifier(bench, self.pattern)
        executables = {device: bench.compile(self.program(device)) for device in bench.devices}
        roles = {device: Role(bench.group.ordinals[device]) for device in bench.devices}

        def launches(device: Device, output: Data, *operands: Data) -> Data:
            for _ in range(self.operation.repeats):
                (output,) = client.execute(executables[device], [output, *operands])
            client.wait(output)
            return output

        def timed(inputs: list[Data]) -> Data:
            shards = [client.get_shards(data) for data in inputs]
            tasks = [
                Task(self.operation, [at], functools.partial(launches, at, *(each[at] for each in shards)))
                for at in bench.devices
            ]
            outputs = bench.time_tasks(tasks)
            return client.wrap_shards(outputs, self.pattern.input_specs[0].shape, self.pattern.sharding)

        verifier.measure(sampling, self.operation.op, roles, timed)
