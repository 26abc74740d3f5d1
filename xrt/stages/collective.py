"""Collectives over every device of the group."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from xrt.config import values
from xrt.runtime.program import Program
from xrt.runtime.unstable import Device
from xrt.stages.compare import Expected
from xrt.stages.group import AXIS
from xrt.stages.kind import Footprint, GroupSize, Sampling, StageKind, param
from xrt.stages.loop import Bench

# Each dtype holds every whole number up to this one.
_EXACT_UP_TO = {"float32": 2**24, "bfloat16": 2**8, "float16": 2**11, "int32": 2**31 - 1}
# Addends repeat with this period, so the reference costs the same at any size. It is a prime, so that a
# block misplaced by a power of two still shows.
_PERIOD = 1021


@dataclass(frozen=True)
class Collective(Sampling):
    op: str = param("all_reduce", values.choice("op", ["all_reduce"]), "all_reduce: a sum over all devices")
    size: int = param("16MiB", values.size, "bytes in one device's buffer")
    dtype: str = param("float32", values.dtype(_EXACT_UP_TO), ", ".join(_EXACT_UP_TO))


def addends(ranks: int, dtype: str, seed: int) -> np.ndarray:
    """One period of each rank's input: whole numbers whose sum is exact in `dtype`, in any order."""
    limit = _EXACT_UP_TO[dtype]
    # With more ranks than the dtype can count, they take turns to add a nonzero value.
    turns = -(-2 * ranks // limit)
    largest = limit // -(-ranks // turns)
    table = np.random.default_rng(seed).integers(1, largest, (ranks, _PERIOD), np.int32, endpoint=True)
    table[np.add.outer(np.arange(ranks), np.arange(_PERIOD)) % turns != 0] = 0
    return table


def run(params: Collective, bench: Bench) -> None:
    group, client, dtype = bench.group, bench.client, jnp.dtype(params.dtype)
    length = max(1, params.size // dtype.itemsize)
    table = addends(group.size, params.dtype, bench.seed)
    expected = _tiled(table.sum(axis=0), length, dtype)

    sharding = group.sharding((AXIS,))
    spec = jax.ShapeDtypeStruct((group.size * length,), dtype, sharding=sharding)
    shards = {device: _tiled(table[rank], length, dtype) for device, rank in group.local_ranks.items()}
    operand = client.transfer_shards_to_device(shards, spec.shape, sharding)
    del shards
    all_reduce = jax.shard_map(
        lambda block: jax.lax.psum(block, AXIS),
        mesh=group.mesh,
        in_specs=sharding.spec,
        out_specs=PartitionSpec(),
    )
    executable = bench.compile(Program.from_function(all_reduce, spec, out_shardings=group.sharding(())))

    def one_round() -> None:
        def verify(device: Device) -> None:
            bench.verify(params.op, device, client.transfer_from_device(sums[device]), Expected(expected))

        sums = bench.time_steps(
            params.op, lambda: client.execute_replicated(executable, [operand])[0], size_bytes=expected.nbytes
        )
        bench.on_each_device(verify)

    for _ in bench.rounds(params.runs, params.warmup):
        one_round()


def _tiled(period: np.ndarray, length: int, dtype: np.dtype[Any]) -> np.ndarray:
    return np.tile(period.astype(dtype), -(-length // period.size))[:length]


def footprint(params: Collective, group: GroupSize) -> Footprint:
    return Footprint(per_device=2 * params.size, per_host=params.size * (1 + group.devices_per_host))


KIND = StageKind("collective", "A collective over every device of the pod", Collective, footprint, run)
