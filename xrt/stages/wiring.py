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
