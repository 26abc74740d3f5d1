"""Lays a mesh over a group's devices, so that each axis follows the wires."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from xrt.config import values
from xrt.runtime.unstable import Device
from xrt.topology.group import Group, GroupSize
from xrt.wording import plural

AXES = values.MESH_AXES
SCOPES = ("pod", "within_host", "across_hosts", "within_slice", "across_slices")
_REST = -1
_EXAMPLES = 8


def mesh_text(value: object) -> str:
    text = values.sides_text(value)
    sides = text.split("x")
    if not all(re.fullmatch(r"[1-9]\d*|-1", side, re.ASCII) for side in sides) or sides.count("-1") > 1:
        raise ValueError(f"expected a mesh such as 8, 2x4 or 2x-1, found {value!r}")
    if len(sides) > len(AXES):
        raise ValueError(f"a mesh has up to {len(AXES)} axes, found {value!r}")
    return text


def axes_text(value: object) -> str:
    text = str(value).strip().lower()
    if not text or not set(text) <= set(AXES):
        raise ValueError(f"expected letters of {AXES}, such as x or xy, found {value!r}")
    return "".join(axis for axis in AXES if axis in text)


def axes_of(mesh: str) -> str:
    return AXES[: len(mesh.split("x"))]


@dataclass(frozen=True)
class Arrangement:
    """A mesh, and the axes that an operation runs over."""

    shape: tuple[int, ...]
    axes: tuple[str, ...]
    by_host: bool = False  # Each row is one host.

    @property
    def members(self) -> int:
        return math.prod(self.shape[AXES.index(axis)] for axis in self.axes)

    def mesh(self, group: Group) -> Mesh:
        grid = _by_host(group) if self.by_host else by_topology(group, self.shape)
        return Mesh(grid, tuple(AXES[: len(self.shape)]))

    def groups(self, mesh: Mesh) -> list[list[Device]]:
        """The devices that work together, each in the order of their ranks."""
        groups: list[list[Device]] = self._members_last(mesh.devices).reshape(-1, self.members).tolist()
        return groups

    def in_rings(self, mesh: Mesh, group: Group) -> Mesh:
        """The same groups, each in an order that steps from chip to neighbouring chip."""
        devices = {number: device for device, number in group.ordinals.items()}
        rings = [group.wiring.ring([group.ordinals[at] for at in each]) for each in self.groups(mesh)]
        grid = mesh.devices.copy()
        view = self._members_last(grid)
        view[...] = np.array([[devices[number] for number in ring] for ring in rings]).reshape(view.shape)
        return Mesh(grid, mesh.axis_names)

    def _members_last(self, grid: np.ndarray) -> np.ndarray:
        positions = [AXES.index(axis) for axis in self.axes]
        return np.moveaxis(grid, positions, range(-len(positions), 0))


def of_scope(scope: str, size: GroupSize) -> Arrangement:
    if scope == "pod":
        return Arrangement((size.devices,), ("x",))
    axis = "y" if scope.startswith("within") else "x"
    rows = size.hosts if "host" in scope else size.slices
    return Arrangement((rows, size.devices // rows), (axis,), by_host="host" in scope)


def of_mesh(mesh: str, axes: str, size: GroupSize) -> Arrangement:
    return Arrangement(fitted(values.sides_of(mesh), size, mesh), tuple(axes))


def fitted(sides: Sequence[int], size: GroupSize, written: str) -> tuple[int, ...]:
    """With the size that is -1 filled in."""
    given = abs(math.prod(sides))
    shape = tuple(size.devices // given if side == _REST else side for side in sides)
    if math.prod(shape) != size.devices:
        raise ValueError(
            f"the mesh {written} does not match the {plural(size.devices, 'device')} of "
            f"{plural(size.hosts, 'host')}. Try: {_valid_meshes(size.devices)}."
            + " One size may be -1."
            * (_REST not in sides)
        )
    return shape


def laid_out(mesh: str, group: Group) -> Mesh:
    return of_mesh(mesh, "", group.counts).mesh(group)


def prime_factors(number: int) -> list[int]:
    smallest = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return [] if smallest is None else [smallest, *prime_factors(number // smallest)]


def _valid_meshes(devices: int) -> str:
    sides = [side for side in range(2, devices) if devices % side == 0]
    meshes = [str(devices), *(f"{side}x{devices // side}" for side in sides)]
    return ", ".join(meshes[:_EXAMPLES]) + (", and so on" if len(meshes) > _EXAMPLES else "")


def by_topology(group: Group, shape: tuple[int, ...], crossing: int | None = None) -> np.ndarray:
    """Slices go on the axis `crossing`, or else on the first that they divide. The others stay on ICI."""
    slices = _split(group, lambda device: group.site(device).slice)
    outer, left = [], len(slices)
    for axis, side in enumerate(shape):
        outer.append(math.gcd(side, left) if crossing in (None, axis) else 1)
        left //= outer[-1]
    inner = [side // factor for side, factor in zip(shape, outer, strict=True)]
    blocks = np.array([_wired(devices, inner) for devices in slices]).reshape(*outer, *inner)
    interleaved = [axis for first in range(len(shape)) for axis in (first, first + len(shape))]
    return blocks.transpose(interleaved).reshape(shape)


def _by_host(group: Group) -> np.ndarray:
    hosts = _split(group, lambda device: group.site(device).host)
    hosts.sort(key=lambda devices: (group.site(devices[0]).slice, group.site(devices[0]).coords or ()))
    return np.array([_wired(devices, [len(devices)]) for devices in hosts])


def _split(group: Group, key: Callable[[Device], Hashable]) -> list[list[Device]]:
    parts = defaultdict(list)
    for device in group.ordinals:
        parts[key(device)].append(device)
    return list(parts.values())


def _wired(devices: Sequence[Device], shape: Sequence[int]) -> np.ndarray:
    """As `jax.make_mesh` would place them. CPU devices keep their order."""
    return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
