"""What a built-in check or a random program does. Each host makes the small inputs and the reference."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import Sharding

from xrt.harness.agreement import agree, digest
from xrt.harness.bench import Bench
from xrt.runtime import moves
from xrt.runtime.data import ArrayType, Data
from xrt.runtime.program import Program
from xrt.sharded.bits import raw
from xrt.sharded.bound import Bound
from xrt.sharded.checker import Checker, Result, parts_of
from xrt.sharded.expected import expected_by

Place = Callable[[Checker, np.ndarray, Sharding], Data]


def place_parts(checker: Checker, values: np.ndarray, sharding: Sharding) -> Data:
    return checker.place(parts_of(values, sharding), values.shape, sharding)


def place_process_local(checker: Checker, values: np.ndarray, sharding: Sharding) -> Data:
    """JAX deals this host's rows out to its devices, and the client takes what each one got."""
    parts = parts_of(values, sharding)
    rows = np.concatenate([parts[part] for part in sorted(parts)])
    dealt = jax.make_array_from_process_local_data(sharding, rows, values.shape)
    return checker.place_shards(
        {at.device: np.asarray(at.data) for at in dealt.addressable_shards}, values.shape, sharding
    )


@dataclass(frozen=True)
class Computation:
    bound: Bound
    runs: int = 1
    place: Place = place_parts

    @property
    def programs(self) -> list[Program]:
        return [self.bound.program]

    def run(self, bench: Bench, checker: Checker) -> None:
        bound, sharded = self.bound, self.bound.sharded
        values = [leaf.values for leaf in bound.leaves]
        assert sharded.reference is not None
        expected = expected_by(sharded.reference, bound.call.arguments(values), bound)
        agree(bench.group, bound.fingerprint)
        executable = bench.compile_where_held(bound.program)
        inputs = [] if executable is None else self._placed(checker)
        if not checker.inputs_hold(inputs):
            return

        def results() -> list[Result]:
            if executable is None:
                return []
            outputs = bench.client.execute_replicated(executable, [given.data for given in inputs])
            return [
                Result(array.name, data, parts_of(whole, data.sharding), sharded.atol or 0)
                for array, data, whole in zip(bound.outputs, outputs, expected, strict=True)
            ]

        checker.verify(results())
        for run in range(2, self.runs + 1):
            checker.verify_repeat(results(), run)

    def _placed(self, checker: Checker) -> list[Result]:
        placed = []
        for item in self.bound.inputs:
            assert item.leaf.values is not None
            sharding = self.bound.sharding(item.array)
            data = self.place(checker, item.leaf.values, sharding)
            placed.append(Result(item.array.name, data, parts_of(item.leaf.values, sharding)))
        return placed


@dataclass(frozen=True)
class Journey:
    """The client copies an array from each sharding of the route to the next."""

    values: np.ndarray
    route: Sequence[Sharding]

    @property
    def programs(self) -> list[Program]:
        stops = [ArrayType(self.values.shape, self.values.dtype, stop) for stop in self.route]
        return [program for leg in itertools.pairwise(stops) for program in moves.programs(*leg)]

    def run(self, bench: Bench, checker: Checker) -> None:
        agree(bench.group, {"the values of the input": f"digest {digest(raw(self.values))}"})
        first, *later = self.route
        data = bench.client.transfer_to_device(self.values, first, compare=False)
        held = [Result("the input", data, parts_of(self.values, first))]
        for number, stop in enumerate(later, start=1):
            if not checker.inputs_hold(held[-1:]):
                return
            data = bench.client.reshard(data, stop)
            held.append(Result(f"copy {number}", data, parts_of(self.values, stop)))
        checker.verify(held[1:])
