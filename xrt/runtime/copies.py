"""Compares what several hosts upload as one replicated shard. Copies that differ give silent garbage."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Mapping

import jax
import numpy as np
from jax.sharding import Sharding

from xrt.runtime import shardings
from xrt.runtime.coordination import reducer_over
from xrt.runtime.data import ArrayType
from xrt.runtime.errors import ArgumentError
from xrt.runtime.shardings import Index, Shape
from xrt.runtime.unstable import Device

Upload = tuple[Mapping[Device, np.ndarray], ArrayType]
_Copies = tuple[int, list[tuple[str, str, str]]]  # A process, and a name, a part and a digest for each copy.


def compare_copies(uploads: Mapping[str, Upload], target: Sharding) -> None:
    """Every host of `target` raises, or none does. Only digests travel, and no device takes part."""
    if target.is_fully_addressable or not target.addressable_devices:
        return
    shared = {name: _shared_parts(wanted.shape, target) for name, (_, wanted) in uploads.items()}
    if not any(shared.values()):
        return
    own_copies = []
    for name, (shards, wanted) in uploads.items():
        held = {part: device for device, part in shardings.local_placement(wanted.shape, target).items()}
        own_copies += [(name, str(part), _digest(shards[held[part]])) for part in held.keys() & shared[name]]
    own = jax.process_index()
    host_reduce = reducer_over(
        frozenset(device.process_index for device in shardings.device_order(target)), own
    )
    if difference := host_reduce((own, own_copies), _first_difference):
        raise ArgumentError(difference)


@functools.lru_cache(maxsize=1024)
def _shared_parts(shape: Shape, sharding: Sharding) -> frozenset[Index]:
    holders = defaultdict(set)
    for device, part in shardings.placement(shape, sharding).items():
        holders[part].add(device.process_index)
    return frozenset(part for part, processes in holders.items() if len(processes) > 1)


def _digest(shard: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(shard).reshape(-1).view(np.uint8).data).hexdigest()[:16]


def _first_difference(hosts: list[_Copies]) -> str | None:
    firsts: dict[tuple[str, str], tuple[int, str]] = {}
    for process, copies in hosts:
        for name, part, digest in copies:
            first, expected = firsts.setdefault((name, part), (process, digest))
            if digest != expected:
                return (
                    f"{name} has other values on process {process} than on process {first}, "
                    "and the target makes them copies of one shard"
                )
    return None
