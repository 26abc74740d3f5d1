"""The devices that take part in a case, as one host sees them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from xrt.runtime.shardings import Index, local_placement
from xrt.runtime.unstable import Device
from xrt.stages.arrays import Layout, Spec

AXIS = "x"


@dataclass(frozen=True)
class Group:
    ordinals: Mapping[Device, int]  # Every device of the group, in mesh order, with its number in the tables.
    barrier: Callable[[], None]  # Returns once every host of the group has called it.

    @property
    def size(self) -> int:
        return len(self.ordinals)

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(list(self.ordinals)), (AXIS,))

    @cached_property
    def local_ranks(self) -> dict[Device, int]:
        """This host's devices, with their positions on the mesh."""
        local = set(self.mesh.local_devices)
        return {device: rank for rank, device in enumerate(self.ordinals) if device in local}

    def sharding(self, spec: Spec) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def index_map(self, layout: Layout) -> Mapping[Device, Index]:
        """The part of an array that JAX puts on each of this host's devices."""
        return local_placement(layout.shape, self.sharding(layout.spec))
