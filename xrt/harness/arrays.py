"""Global arrays that the driver reads in blocks, and the hosts receive in parts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from xrt.results.tables import Finding
from xrt.runtime.shardings import Index, Shape, local_placement, slices
from xrt.topology.axes import MeshAxes
from xrt.topology.group import Group


@dataclass(frozen=True)
class Layout:
    shape: Shape
    dtype: np.dtype[Any]
    mesh: MeshAxes
    spec: PartitionSpec
    axes: Mapping[str, int] | None = None  # Those that `spec` is about, if they are others than the mesh's.


@dataclass(frozen=True)
class Block:
    """A box of a global array."""

    origin: tuple[int, ...]
    values: np.ndarray

    @property
    def index(self) -> Index:
        return tuple((at, at + size) for at, size in zip(self.origin, self.values.shape, strict=True))

    def within(self, part: Index) -> "Block | None":
        """What of it lies in that part, as a view."""
        shared = [
            (max(ours[0], theirs[0]), min(ours[1], theirs[1]))
            for ours, theirs in zip(self.index, part, strict=True)
        ]
        if any(start >= stop for start, stop in shared):
            return None
        own = tuple((start - at, stop - at) for (start, stop), at in zip(shared, self.origin, strict=True))
        return Block(origin_of(tuple(shared)), self.values[slices(own)])

    def fill(self, piece: "Block") -> None:
        place = self.within(piece.index)
        assert place is not None
        place.values[...] = piece.values


@dataclass(frozen=True)
class GlobalArray:
    layout: Layout
    blocks: Callable[[], Iterable[Block]]  # They cover it once.


@dataclass(frozen=True)
class LocalParts:
    """One host's parts of a global array. A part that several of its devices hold is here once."""

    layout: Layout
    parts: Mapping[Index, np.ndarray]

    @classmethod
    def blank(cls, layout: Layout, group: Group) -> "LocalParts":
        """With room for the parts that JAX puts on this host's devices."""
        mesh = layout.mesh.laid_out(group)
        axes = layout.axes or mesh.shape
        mesh = Mesh(mesh.devices.reshape(*axes.values()), tuple(axes))
        held = local_placement(layout.shape, NamedSharding(mesh, layout.spec))
        return cls(layout, {index: np.empty(shape_of(index), layout.dtype) for index in set(held.values())})

    def receive(self, part: Index, piece: Block) -> None:
        Block(origin_of(part), self.parts[part]).fill(piece)


@dataclass(frozen=True)
class HostHelp:
    """A host that can do for the driver what takes too much memory there."""

    number: int
    free_bytes: int
    pod_bytes: int  # What all the hosts of the case have free together.
    ask: Callable[..., Any]  # Like `Sandboxes.ask`, in a process on that host.
    kept: Callable[[str], Iterable[Block]]  # Fetches an array that the hosts have made as they prepared.


@dataclass(frozen=True)
class Supply:
    """What the driver gives a case's hosts, besides its parameters."""

    arrays: Mapping[str, GlobalArray] = field(default_factory=dict)
    brief: Any = None  # Every host gets it whole.
    # The driver's own view of what hosts compare. It settles a tie between them.
    fingerprint: Mapping[str, str] = field(default_factory=dict)
    input_shapes: Sequence[Shape] | None = None  # Where the user's code chooses them.
    findings: Sequence[Finding] = ()  # They fail the case, which runs all the same.
    warnings: Sequence[Finding] = ()  # These do not.


def all_of(shape: Shape) -> Index:
    return tuple((0, size) for size in shape)


def origin_of(index: Index) -> tuple[int, ...]:
    return tuple(start for start, _ in index)


def shape_of(index: Index) -> Shape:
    return tuple(stop - start for start, stop in index)
