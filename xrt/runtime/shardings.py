"""Where a sharding puts each part of an array."""

import functools
from collections.abc import Mapping
from multiprocessing import reduction
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from xrt.runtime.errors import ArgumentError
from xrt.runtime.unstable import Device

Shape = tuple[int, ...]
Index = tuple[tuple[int, int], ...]  # The start and stop along each dimension.


def as_sharding(name: str, target: object) -> Sharding:
    if isinstance(target, jax.Device):
        return on_device(target)
    if isinstance(target, NamedSharding):
        if not isinstance(target.mesh, Mesh):
            raise ArgumentError(f"{name} has an abstract mesh, which names no devices")
        if len(target.device_set) != target.mesh.size:
            raise ArgumentError(f"{name} has a mesh that lists a device twice")
        if target.spec.unreduced or PartitionSpec.UNCONSTRAINED in target.spec.partitions:
            raise ArgumentError(f"{name} has {target.spec}, which does not say what each device holds")
        return target
    if isinstance(target, Sharding) and target.num_devices == 1:
        return target
    raise ArgumentError(f"{name} must be a device or a NamedSharding, found {type(target).__name__}")


@functools.cache
def on_device(device: Device, memory_kind: str | None = None) -> Sharding:
    sharding: Sharding = jax.sharding.make_single_device_sharding(device, memory_kind=memory_kind)
    return sharding


def device_order(sharding: Sharding) -> tuple[Device, ...]:
    """The order of a program's partitions."""
    if isinstance(sharding, NamedSharding):
        return tuple(np.asarray(sharding.mesh.devices).flat)
    return tuple(sharding.device_set)


def replicated_like(sharding: Sharding) -> Sharding:
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, PartitionSpec())
    return on_device(*sharding.device_set)


def check_divides(name: str, shape: Shape, sharding: Sharding) -> None:
    if not isinstance(sharding, NamedSharding):
        return
    if len(sharding.spec) > len(shape):
        raise ArgumentError(f"{name} has shape {list(shape)}, too few dimensions for {sharding.spec}")
    try:
        sharding.shard_shape(shape)
    except ValueError:
        raise ArgumentError(
            f"{name} has shape {list(shape)}, which does not divide evenly by {describe(sharding)}"
        ) from None


@functools.lru_cache(maxsize=1024)
def placement(shape: Shape, sharding: Sharding) -> Mapping[Device, Index]:
    """The part that each device holds, on every host, in the sharding's order."""
    return {
        device: tuple(cut.indices(length)[:2] for cut, length in zip(cuts, shape, strict=True))
        for device, cuts in sharding.devices_indices_map(shape).items()
    }


@functools.lru_cache(maxsize=1024)
def local_placement(shape: Shape, sharding: Sharding) -> Mapping[Device, Index]:
    local = sharding.addressable_devices
    return {device: index for device, index in placement(shape, sharding).items() if device in local}


@functools.lru_cache(maxsize=1024)
def local_cover(shape: Shape, sharding: Sharding) -> Mapping[Index, Device] | None:
    """One of this host's devices for each part of the array. None if some part is only on other hosts."""
    parts = {index: device for device, index in reversed(list(local_placement(shape, sharding).items()))}
    return parts if len(parts) == len(set(placement(shape, sharding).values())) else None


@functools.lru_cache(maxsize=1024)
def same_placement(shape: Shape, first: Sharding, second: Sharding) -> bool:
    """Whether every device holds the same part under both, however their meshes are written."""
    return first.memory_kind == second.memory_kind and placement(shape, first) == placement(shape, second)


def slices(index: Index) -> Any:
    """Indexes a NumPy array, and gives a view even of a scalar."""
    return (*(slice(*span) for span in index), ...)


def describe(sharding: Sharding) -> str:
    ids = [device.id for device in device_order(sharding)]
    memory = "" if sharding.memory_kind == "device" else f" in {sharding.memory_kind} memory"
    if not isinstance(sharding, NamedSharding):
        return f"device {ids[0]}{memory}"
    listed = str(ids) if len(ids) <= 8 else f"{str(ids[:8])[:-1]}, ...]"
    return f"{sharding.spec} on mesh {dict(sharding.mesh.shape)} of devices {listed}{memory}"


def _portable(spec: PartitionSpec) -> tuple[Any, ...]:
    """Specs cross to and from `pod.python`. A new JAX pickles them with arguments that an old one lacks."""
    arguments = tuple(spec.partitions), spec.unreduced, spec.reduced
    return (_spec, arguments) if _spec(*arguments) == spec else tuple(spec.__reduce_ex__(4))


def _spec(partitions: tuple[Any, ...], unreduced: frozenset[Any], reduced: frozenset[Any]) -> PartitionSpec:
    return PartitionSpec(*partitions, unreduced=unreduced, reduced=reduced)


reduction.register(PartitionSpec, _portable)
