"""What a check is written with: its mesh, its data, and short ways to make a `Sharded`.

Data is whole numbers, small enough that every sum is exact in float32 on 16,384 devices.
"""

import functools
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from xrt.sharded.bound import Bound
from xrt.sharded.definition import Sharded
from xrt.sharded.trials import Computation, Journey, Place, place_parts
from xrt.stages.spmd.checks.mesh_choices import LINE, MeshChoice
from xrt.topology.group import Group

WIDTH = 8


def ring(count: int, step: int = 1) -> list[tuple[int, int]]:
    """For `ppermute`: each rank sends to the one that many places on."""
    return [(rank, (rank + step) % count) for rank in range(count)]


class Fixture:
    def __init__(self, mesh: Mesh, seed: list[int]) -> None:
        self.mesh, self.n, self.sides = mesh, mesh.size, mesh.devices.shape
        self.random = np.random.default_rng(seed)

    def small(self, *shape: int, bound: int = 7, dtype: Any = np.float32) -> np.ndarray:
        """For arithmetic. None is zero, so every term counts."""
        sizes = self.random.integers(1, bound, shape, endpoint=True)
        signed: np.ndarray = (sizes * self.random.choice([-1, 1], shape)).astype(dtype)
        return signed

    def distinct(self, *shape: int) -> np.ndarray:
        """For moves. No two are equal, so every element that is out of place shows."""
        return (self.random.permutation(math.prod(shape)) + 1).astype(np.float32).reshape(shape)

    def reals(self, *shape: int) -> np.ndarray:
        return self.random.uniform(-1, 1, shape).astype(np.float32)

    def indices(self, count: int, below: int) -> np.ndarray:
        return self.random.integers(0, below, count).astype(np.int32)

    def on(self, *spec: Any) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def pin(self, array: Any, *spec: Any) -> Any:
        return jax.lax.with_sharding_constraint(array, self.on(*spec))

    def on_each_device(self, sharded: Sharded) -> Sharded:
        """Its function sees one device's blocks. Replication is checked on the real values, not by JAX."""
        specs = {"in_specs": sharded.in_specs, "out_specs": sharded.out_specs}
        return replace(sharded, fn=jax.shard_map(sharded.fn, mesh=self.mesh, check_vma=False, **specs))


Build = Callable[[Fixture], Sharded | Journey]


@dataclass(frozen=True)
class Check:
    build: Build
    tags: tuple[str, ...]
    mesh_choice: MeshChoice
    per_device: bool
    donate: tuple[int, ...]
    runs: int
    place: Place

    @property
    def about(self) -> str:
        return str(self.build.__doc__)

    def trial(self, group: Group, seed: int) -> Computation | Journey:
        return _trial(self, self.mesh_choice.mesh(group), seed)


@functools.lru_cache(maxsize=1)  # The next case is often the same check on the other client.
def _trial(check: Check, mesh: Mesh, seed: int) -> Computation | Journey:
    fixture = Fixture(mesh, [seed, zlib.crc32(check.build.__name__.encode())])
    built = check.build(fixture)
    if isinstance(built, Journey):
        return built
    sharded = fixture.on_each_device(built) if check.per_device else built
    return Computation(Bound(sharded, mesh, donate=check.donate), check.runs, check.place)


def check(
    tags: str,
    on: MeshChoice = LINE,
    *,
    per_device: bool = False,
    donate: tuple[int, ...] = (),
    runs: int = 1,
    place: Place = place_parts,
) -> Callable[[Build], Check]:
    """Without `per_device`, the compiler partitions the function."""
    return lambda build: Check(build, tuple(tags.split()), on, per_device, donate, runs, place)
