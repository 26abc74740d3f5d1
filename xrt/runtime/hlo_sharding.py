"""Converts between JAX's shardings and XLA's, whose device numbers are positions in a list of devices."""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from xrt.runtime import shardings, unstable
from xrt.runtime.errors import ArgumentError
from xrt.runtime.unstable import Device, HloSharding, OpSharding

_NUMBERS = r"\d{1,9}(?:,\d{1,9})*"
_TEXT = re.compile(  # With spaces removed.
    rf"""\{{(?: replicated | manual | unknown | maximaldevice=\d{{1,9}}
        | devices=\[(?P<tiles>{_NUMBERS})\]
          (?: (?P<devices>{_NUMBERS}) | <=\[(?P<iota>{_NUMBERS})\] (?:T\((?P<order>{_NUMBERS})\))? )
          (?: last_tile_dim_replicate | last_tile_dims=\{{(?P<subgroups>[a-z,]+)\}} )?
    ) (?:metadata=.*)? \}}""",
    re.VERBOSE | re.ASCII,
)
_MOST_DEVICES = 2**24


def to_op_sharding(sharding: Sharding, ndim: int, devices: Sequence[Device]) -> OpSharding:
    """Describes the sharding of an array of `ndim` dimensions, numbering `devices` from 0."""
    sharding, devices = shardings.as_sharding("sharding", sharding), distinct(devices)
    proto = OpSharding()
    if len(devices) > 1 and sharding.num_devices == 1 and sharding.device_set <= set(devices):
        proto.type = OpSharding.Type.MAXIMAL
        proto.tile_assignment_dimensions = [1]
        proto.tile_assignment_devices = [devices.index(*sharding.device_set)]
        return proto
    if sharding.device_set != set(devices):
        raise ArgumentError(f"devices are not those of the sharding, {shardings.describe(sharding)}")
    probe = (len(devices),) * ndim  # Every sharding of these devices divides it.
    shardings.check_divides(f"an array of ndim {ndim}", probe, sharding)
    tiles = [len(devices) // length for length in sharding.shard_shape(probe)]
    replicas = len(devices) // math.prod(tiles)
    if replicas == len(devices):
        proto.type = OpSharding.Type.REPLICATED
        return proto
    held = shardings.placement(probe, sharding)
    proto.type = OpSharding.Type.OTHER
    proto.tile_assignment_dimensions = tiles if replicas == 1 else [*tiles, replicas]
    proto.tile_assignment_devices = sorted(range(len(devices)), key=lambda number: held[devices[number]])
    proto.replicate_on_last_tile_dim = replicas > 1
    return proto


def to_hlo_sharding(sharding: Sharding, ndim: int, devices: Sequence[Device]) -> HloSharding:
    return HloSharding.from_proto(to_op_sharding(sharding, ndim, devices))


def from_op_sharding(proto: OpSharding, devices: Sequence[Device] | Mesh) -> Sharding:
    if type(proto) is not OpSharding or proto.type == OpSharding.Type.TUPLE:
        raise ArgumentError(f"proto must be the OpSharding of one array, found {type(proto).__name__}")
    if proto.type == OpSharding.Type.OTHER and proto.tile_assignment_dimensions:
        fields = ("tile_assignment_dimensions", "tile_assignment_devices", "iota_reshape_dims")
        tiles, numbers, iota = (list(getattr(proto, field)) for field in fields)
        order = list(proto.iota_transpose_perm) or (
            [-1] if iota else []
        )  # Text may leave it out; a proto not.
        _check_tiles("proto", tiles, numbers, iota, order, len(proto.last_tile_dims))
    try:
        hlo = HloSharding.from_proto(proto)
    except (TypeError, RuntimeError) as error:
        raise ArgumentError(f"proto is not a valid OpSharding: {error}") from None
    return from_hlo_sharding(hlo, devices)


def from_hlo_sharding(hlo: HloSharding | str, devices: Sequence[Device] | Mesh) -> Sharding:
    """The result is on the given mesh if that can express it, else on a mesh made for it."""
    hlo = parsed(hlo)
    mesh = devices if isinstance(devices, Mesh) else None
    order = distinct(devices)
    if hlo.is_replicated() and not hlo.tuple_elements():
        return NamedSharding(mesh or Mesh(np.array(order), ("x",)), PartitionSpec())
    if hlo.is_maximal() and not hlo.tuple_elements():
        (number,) = hlo.to_proto().tile_assignment_devices
        if not 0 <= number < len(order):
            raise ArgumentError(f"the sharding {hlo} names a device beyond the {len(order)} given")
        return shardings.on_device(order[number])
    if not hlo.is_tiled() or hlo.subgroup_types() or hlo.tuple_elements():
        raise ArgumentError(f"the sharding {hlo} does not say which part of one array each device holds")
    numbers, dimensions = list(hlo.tile_assignment_devices()), list(hlo.tile_assignment_dimensions())
    if sorted(numbers) != list(range(len(order))):
        raise ArgumentError(f"the sharding {hlo} does not name each of the {len(order)} devices once")
    ndim = len(dimensions) - hlo.replicate_on_last_tile_dim()
    # Row n is the position of device n's tile.
    tiles = np.column_stack(np.unravel_index(np.argsort(numbers), dimensions))[:, :ndim]
    # A program's arguments must agree on the order of devices, so the given order is kept if it can be.
    for candidate in (mesh, _mesh_in_order(tiles, order)):
        if candidate is not None and (spec := _spec_on(candidate, tiles)) is not None:
            return NamedSharding(candidate, spec)
    permuted = _mesh([order[number] for number in numbers], dimensions)
    return NamedSharding(permuted, PartitionSpec(*permuted.axis_names[:ndim]))


def parsed(hlo: HloSharding | str) -> HloSharding:
    try:
        if isinstance(hlo, str):
            _check_text(hlo)
            hlo = HloSharding.from_string(hlo)
        return unstable.as_tile_assignment(hlo)
    except (TypeError, RuntimeError) as error:
        raise ArgumentError(f"{hlo!r} is not an HloSharding: {str(error).splitlines()[0]}") from None


def _check_text(text: str) -> None:
    """XLA's parser aborts the process on some malformed shardings, so it sees only the plain forms."""
    match = _TEXT.fullmatch("".join(text.split()))
    if match is None:
        raise ArgumentError(f"{text!r} is not an HloSharding of one array")
    if match["tiles"]:
        names = ("tiles", "devices", "iota", "order")
        tiles, devices, iota, order = (
            list(map(int, re.findall(r"\d+", match[name] or ""))) for name in names
        )
        _check_tiles(
            repr(text), tiles, devices, iota, order, len(re.findall(r"\w+", match["subgroups"] or ""))
        )


def _check_tiles(
    name: str, tiles: list[int], devices: list[int], iota: list[int], order: list[int], subgroups: int
) -> None:
    count = math.prod(iota) if iota else len(devices)
    is_permutation = not order or sorted(order) == list(range(len(iota)))
    is_sized = min(tiles + iota, default=0) > 0 and math.prod(tiles) == count < _MOST_DEVICES
    if not (is_permutation and is_sized and len(set(devices)) == len(devices) and subgroups <= len(tiles)):
        raise ArgumentError(f"{name} is not an HloSharding: its tiles and its devices do not match")


def distinct(devices: Sequence[Device] | Mesh) -> list[Device]:
    given = devices.devices.flat if isinstance(devices, Mesh) else devices
    listed = list(given) if isinstance(given, Iterable) else []
    if not listed or len(set(listed)) != len(listed):
        raise ArgumentError("devices must list at least one device, and none twice")
    return listed


def _mesh(devices: Sequence[Device], sizes: Sequence[int]) -> Mesh:
    return Mesh(np.array(devices).reshape(sizes), tuple(f"x{axis}" for axis in range(len(sizes))))


def _mesh_in_order(tiles: np.ndarray, devices: Sequence[Device]) -> Mesh | None:
    """An axis runs for as long as each step through the devices moves the tile by the same amount."""
    sizes: list[int] = []
    while len(tiles) > 1:
        steps = (np.diff(tiles, axis=0) == tiles[1] - tiles[0]).all(axis=1)
        size = len(tiles) if steps.all() else int(steps.argmin()) + 1
        if len(tiles) % size:
            return None
        sizes.insert(0, size)
        tiles = tiles[::size]
    return _mesh(devices, sizes or [1])


def _spec_on(mesh: Mesh, tiles: np.ndarray) -> PartitionSpec | None:
    """None if no spec on this mesh gives each device its tile."""
    sizes = np.array(mesh.devices.shape)
    positions = np.column_stack(np.unravel_index(np.arange(len(tiles)), sizes))
    # How far one step along each axis of the mesh moves the tile, in each dimension of the array.
    strides = tiles[[math.prod(sizes[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(sizes)]]
    if (positions @ strides != tiles).any() or (np.count_nonzero(strides, axis=1) > 1).any():
        return None
    entries: list[tuple[str, ...] | None] = []
    for column in strides.T:
        axes = sorted(np.flatnonzero(column), key=lambda axis: -column[axis])
        if any(column[axis] != math.prod(sizes[axes[at + 1 :]]) for at, axis in enumerate(axes)):
            return None
        entries.append(tuple(mesh.axis_names[axis] for axis in axes) or None)
    while entries and entries[-1] is None:
        entries.pop()
    return PartitionSpec(*entries)
