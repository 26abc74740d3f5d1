"""The devices of TPU slices that are not here, with what JAX's mesh builder asks of them."""

import itertools
from dataclasses import dataclass

from xrt.config import values
from xrt.config.hardware import SliceShape
from xrt.topology.group import Group
from xrt.topology.wiring import Site, Wiring


@dataclass(frozen=True)
class StandIn:
    id: int
    coords: tuple[int, ...]
    core_on_chip: int
    device_kind: str
    platform: str = "tpu"


def stand_in_group(shape: SliceShape, slices: int) -> Group:
    sides = (*values.sides_of(shape.topology), 1)[:3]
    chips = itertools.product(*map(range, sides))
    by_host = sorted(chips, key=lambda at: (at[2], at[1] // 2, at[0] // 2))  # A host's chips are a square.
    places = itertools.product(range(slices), by_host, range(shape.generation.devices_per_chip))
    devices, sites = {}, []
    for number, (own_slice, coords, core) in enumerate(places):
        devices[StandIn(number, coords, core, shape.generation.device_kind)] = number
        sites.append(Site(number // shape.devices_per_host, own_slice, coords))
    return Group(devices, Wiring(sites), barrier=lambda: None)
