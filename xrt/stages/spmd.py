"""Runs one check of the catalogue, and verifies each device's shard where it lives."""

import functools
import math
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import PartitionSpec

from xrt.config import values
from xrt.runtime.data import Data
from xrt.runtime.program import Program
from xrt.stages.arrays import GlobalArray, LocalParts
from xrt.stages.checks import CHECKS
from xrt.stages.compare import Expected
from xrt.stages.group import Group, GroupSize
from xrt.stages.kind import Footprint, Planned, StageKind, param
from xrt.stages.loop import Bench

_DTYPE = np.dtype(np.float32)
# Small enough that a sum of products over 16,384 devices stays below 2**24, and so exact in float32.
_LARGEST = 15
_EXPECTED = "expected"


@dataclass(frozen=True)
class Spmd:
    check: str = param(list(CHECKS), values.choice("check", CHECKS), "each check is a case")


def inputs(params: Spmd, devices: int, seed: int) -> dict[str, GlobalArray]:
    check = CHECKS[params.check]
    random = np.random.default_rng(seed)
    arrays = {
        f"input {position}": GlobalArray(
            random.integers(-_LARGEST, _LARGEST, shape, np.int8, endpoint=True).astype(_DTYPE), spec
        )
        for position, (shape, spec) in enumerate(check.inputs(devices))
    }
    expected = check.reference(devices, *(array.values for array in arrays.values()))
    return arrays | {_EXPECTED: GlobalArray(expected, check.output)}


def _program(params: Spmd, group: Group) -> Program:
    check = CHECKS[params.check]
    given = check.inputs(group.size)
    function = functools.partial(check.program, group.size)
    if check.per_device:
        function = jax.shard_map(
            function,
            mesh=group.mesh,
            in_specs=tuple(PartitionSpec(*spec) for _, spec in given),
            out_specs=PartitionSpec(*check.output),
            check_vma=False,  # Replication is what we check, on the real values.
        )
    specs = (jax.ShapeDtypeStruct(shape, _DTYPE, sharding=group.sharding(spec)) for shape, spec in given)
    return Program.from_function(function, *specs, out_shardings=group.sharding(check.output))


def run(params: Spmd, bench: Bench) -> None:
    group, client = bench.group, bench.client
    arguments = [_placed(bench, parts) for name, parts in bench.inputs.items() if name != _EXPECTED]
    (output,) = client.execute_replicated(bench.compile(_program(params, group)), arguments)

    shards, expected = client.get_shards(output), bench.inputs[_EXPECTED]
    for device, index in group.index_map(expected.layout).items():
        found = client.transfer_from_device(shards[device])
        bench.verify(params.check, device, found, Expected(expected.parts[index], [at for at, _ in index]))


def _placed(bench: Bench, given: LocalParts) -> Data:
    shards = {device: given.parts[index] for device, index in bench.group.index_map(given.layout).items()}
    sharding = bench.group.sharding(given.layout.spec)
    return bench.client.transfer_shards_to_device(shards, given.layout.shape, sharding)


def footprint(params: Spmd, group: GroupSize) -> Footprint:
    """Takes the output to be as large as the inputs."""
    whole = _DTYPE.itemsize * sum(math.prod(shape) for shape, _ in CHECKS[params.check].inputs(group.devices))
    share = whole // group.devices
    output = whole if all(axis is None for axis in CHECKS[params.check].output) else share
    return Footprint(per_device=share + output, per_host=(share + 2 * output) * group.devices_per_host)


KIND = StageKind(
    "spmd",
    "Sharded programs, checked against NumPy",
    Spmd,
    footprint,
    run,
    lambda params, group, seed: [Planned(_program(params, group))],
    inputs,
)
