"""Where each device of the pod sits, and what lies between two of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from xrt.results import fabrics

_CUBE_SIDE = 4
_POD_SIDE = 16


@dataclass(frozen=True)
class Site:
    host: int
    slice: int
    coords: tuple[int, ...] | None  # Of its chip, within its slice. None on CPU.


@dataclass(frozen=True)
class Wiring:
    sites: Sequence[Site]  # Of the whole pod, by device number.

    @property
    def is_tpu(self) -> bool:
        return self.sites[0].coords is not None

    @cached_property
    def rings(self) -> list[int | None]:
        """Each axis's length if its ends are joined: in whole cubes, and along a 2-D pod's full side."""
        axes = zip(*(site.coords for site in self.sites if site.coords), strict=True)
        lengths = [max(axis) + 1 for axis in axes]
        is_cubes = all(length % _CUBE_SIDE == 0 for length in lengths)
        return [length if is_cubes or length == _POD_SIDE else None for length in lengths]

    def fabric(self, first: int, second: int) -> str:
        here, there = self.sites[first], self.sites[second]
        if not self.is_tpu:
            return fabrics.RAM if here.host == there.host else fabrics.TCP
        if here.slice != there.slice:
            return fabrics.DCN
        return fabrics.CHIP if here.coords == there.coords else fabrics.ICI

    def widest_fabric(self, groups: Sequence[Sequence[int]]) -> str:
        found = {self.fabric(group[0], device) for group in groups for device in group}
        return max(found, key=fabrics.NEAREST_FIRST.index)

    def hops(self, first: int, second: int) -> int | None:
        """Links on the shortest way between two chips of one slice."""
        here, there = self.sites[first], self.sites[second]
        if here.coords is None or there.coords is None or here.slice != there.slice:
            return None
        gaps = (abs(ours - theirs) for ours, theirs in zip(here.coords, there.coords, strict=True))
        return sum(min(gap, ring - gap) if ring else gap for gap, ring in zip(gaps, self.rings, strict=True))

    def next_chips(self, coords: tuple[int, ...]) -> list[tuple[int, ...]]:
        """One step up each axis. A step off an open edge gives a place that holds no chip."""
        return [
            (*coords[:axis], (at + 1) % ring if ring else at + 1, *coords[axis + 1 :])
            for axis, (at, ring) in enumerate(zip(coords, self.rings, strict=True))
        ]

    def ring(self, devices: Sequence[int]) -> list[int]:
        """An order that tours each slice's chips by single steps, and ends beside its start where it can."""
        chips = [self.sites[device].coords for device in devices]
        axes = [sorted(set(axis)) for axis in zip(*filter(None, chips), strict=True)]
        stops: dict[object, int] = {chip: position for position, chip in enumerate(_tour(axes))}
        return sorted(devices, key=lambda at: (self.sites[at].slice, stops.get(self.sites[at].coords, 0), at))


def _tour(axes: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """Snakes up an axis of even length, and keeps one line along it free for the way back."""
    if not axes:
        return []
    along = min(range(len(axes)), key=lambda axis: len(axes[axis]) % 2)
    back, *rest = _snake([*axes[:along], *axes[along + 1 :]])
    out = [(at, others) for turn, at in enumerate(axes[along]) for others in rest[:: -1 if turn % 2 else 1]]
    stops = out + [(at, back) for at in reversed(axes[along])]
    return [(*others[:along], at, *others[along:]) for at, others in stops]


def _snake(axes: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    if not axes:
        return [()]
    inner = _snake(axes[1:])
    return [(at, *others) for turn, at in enumerate(axes[0]) for others in inner[:: -1 if turn % 2 else 1]]
