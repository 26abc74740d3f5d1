"""The meshes that checks run on, and why a group may be unable to give one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jax.sharding import AxisType, Mesh

from xrt.runtime.unstable import Device
from xrt.topology import meshes
from xrt.topology.group import Group, GroupSize
from xrt.wording import plural


@dataclass(frozen=True)
class MeshChoice:
    mesh: Callable[[Group], Mesh]
    why_not: Callable[[GroupSize], str | None] = lambda size: None


def _sides(devices: int, axes: int) -> list[int]:
    """Nearly equal."""
    sides = [1] * axes
    for factor in reversed(meshes.prime_factors(devices)):
        sides[sides.index(min(sides))] *= factor
    return sorted(sides)


def _wired(group: Group, sides: Sequence[int]) -> Mesh:
    return meshes.laid_out("x".join(map(str, sides)), group)


def _needs_axes(axes: int) -> Callable[[GroupSize], str | None]:
    def why_not(size: GroupSize) -> str | None:
        if min(_sides(size.devices, axes)) > 1:
            return None
        return f"{plural(size.devices, 'device')} cannot form a mesh with {axes} axes of 2 or more"

    return why_not


def _nested_sides(devices: int) -> list[int]:
    """Two of which one divides the other, if there are such."""
    short = max(side for side in range(1, math.isqrt(devices) + 1) if devices % side**2 == 0)
    return [short, devices // short] if short > 1 else _sides(devices, 2)


def _needs_hosts(size: GroupSize) -> str | None:
    return None if size.hosts > 1 else "it needs two hosts"


def _needs_whole_pod(size: GroupSize) -> str | None:
    return _needs_hosts(size) or (None if size.is_whole_pod else "it needs every host of the pod")


def _can_be_cut(size: GroupSize) -> str | None:
    if size.is_tpu and not size.is_whole_pod:
        return "the case has a subset of the hosts, and the TPU compiler can abort on a subset of that"
    return _needs_hosts(size)


def _allows_gaps(size: GroupSize) -> str | None:
    if size.is_tpu:
        return "the TPU compiler can abort on a mesh that skips devices"
    return None if size.devices >= 4 else "it needs four devices"


def line_of(devices: Sequence[Device]) -> Mesh:
    return Mesh(np.array(devices), ("x",))


def _shuffled(group: Group) -> Mesh:
    """Steps round the devices in strides that meet each once, so that neighbours are far apart."""
    devices, count = list(group.ordinals), group.size
    stride = next(step for step in range(count // 2 + 1, 2 * count + 1) if math.gcd(step, count) == 1)
    return line_of([devices[(1 + at * stride) % count] for at in range(count)])


def _interleaved(group: Group) -> Mesh:
    return line_of(list(group.mesh.devices.reshape(group.counts.hosts, -1).T.flat))


def _explicit(group: Group) -> Mesh:
    grid = GRID.mesh(group)
    return Mesh(grid.devices, grid.axis_names, axis_types=(AxisType.Explicit,) * 2)


def _some_hosts(group: Group) -> Mesh:
    """A part that the TPU compiler accepts: the first slice, or else the far half of the only one."""
    sites = {device: group.site(device) for device in group.ordinals}
    if group.counts.slices > 1:
        return line_of([device for device, site in sites.items() if site.slice == 0])
    hosts = sorted({site.host for site in sites.values()})
    chosen = hosts[1:]
    if group.wiring.is_tpu:
        corners = np.array(
            [min(at.coords or () for at in sites.values() if at.host == host) for host in hosts]
        )
        along = max(corners.T, key=lambda axis: len(set(axis)))
        chosen = [host for host, at in zip(hosts, along, strict=True) if at > along.mean()]
    return line_of([device for device, site in sites.items() if site.host in chosen])


LINE = MeshChoice(lambda group: group.mesh)
GRID = MeshChoice(lambda group: _wired(group, _sides(group.size, 2)), _needs_axes(2))
CUBE = MeshChoice(lambda group: _wired(group, _sides(group.size, 3)), _needs_axes(3))
NESTED_GRID = MeshChoice(lambda group: _wired(group, _nested_sides(group.size)), GRID.why_not)
EXPLICIT = MeshChoice(_explicit, _needs_axes(2))
# A line that can be cut into equal groups.
GROUPED = MeshChoice(LINE.mesh, _needs_axes(2))
SHUFFLED = MeshChoice(_shuffled, lambda size: None if size.devices > 1 else "it needs two devices")
INTERLEAVED = MeshChoice(
    _interleaved,
    lambda size: _needs_hosts(size) or (None if size.devices_per_host > 1 else "it needs two devices a host"),
)
GAPPED = MeshChoice(lambda group: line_of(list(group.ordinals)[1::2]), _allows_gaps)
SOME_HOSTS = MeshChoice(_some_hosts, _can_be_cut)
HOSTS = MeshChoice(LINE.mesh, _needs_hosts)
WHOLE_POD = MeshChoice(LINE.mesh, _needs_whole_pod)
