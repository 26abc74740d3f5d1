"""TPU generations, their peak rates, and the shapes of their slices."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import yaml

from xrt.config import values
from xrt.config.shipped import CONF
from xrt.errors import InputError


@dataclass(frozen=True)
class Peaks:
    """Of one chip. Rates are one way, in GB/s. None where no figure is published."""

    bf16_tflops: float
    hbm: float
    ici_all_links: float
    ici_link: float | None = None
    dcn: float | None = None
    pcie: float | None = None


@dataclass(frozen=True)
class Generation:
    ray_name: str
    compiler_name: str
    device_kind: str
    cores_per_chip: int
    devices_per_chip: int
    topologies: list[str]
    hbm_gib: int
    peaks: Peaks
    largest: str | None = None
    aliases: Sequence[str] = ()

    @property
    def device_bytes(self) -> int:
        return self.hbm_gib * 2**30 // self.devices_per_chip

    def has_topology(self, topology: str) -> bool:
        if topology in self.topologies or self.largest is None:
            return topology in self.topologies
        sides, limits = _sides(topology), _sides(self.largest)
        return len(sides) == len(limits) and all(
            side % 4 == 0 and side <= limit for side, limit in zip(sides, limits, strict=True)
        )


@functools.cache
def generations() -> dict[str, Generation]:
    table = yaml.safe_load((CONF / "hardware" / "tpu.yaml").read_bytes())
    return {name: Generation(**row | {"peaks": Peaks(**row["peaks"])}) for name, row in table.items()}


def generation_of(device_kind: str) -> Generation | None:
    return next((row for row in generations().values() if row.device_kind == device_kind), None)


def accelerator(value: object) -> str:
    aliases = {alias: name for name, row in generations().items() for alias in (row.ray_name, *row.aliases)}
    return values.choice("accelerator", generations(), aliases)(value)


def _sides(topology: str) -> list[int]:
    return [int(side) for side in topology.split("x")]


def chip_count(topology: str) -> int:
    return math.prod(_sides(topology))


@dataclass(frozen=True)
class SliceShape:
    accelerator: str
    topology: str
    chips_per_host: int

    @property
    def generation(self) -> Generation:
        return generations()[self.accelerator]

    @property
    def hosts(self) -> int:
        return chip_count(self.topology) // self.chips_per_host

    @property
    def host_grid(self) -> list[int]:
        """Hosts along each axis. A host's chips are a 2x2 square, unless it holds the whole slice."""
        x, y, *z = _sides(self.topology)
        return [1] if self.hosts == 1 else [x // 2, y // 2, *z]

    @property
    def devices_per_host(self) -> int:
        return self.chips_per_host * self.generation.devices_per_chip

    @property
    def pod_type(self) -> str:
        return f"{self.generation.ray_name}-{chip_count(self.topology) * self.generation.cores_per_chip}"

    def __str__(self) -> str:
        return f"{self.accelerator} {self.topology}"


def slice_shapes(accelerator: str, topology: str) -> list[SliceShape]:
    """The ways that this slice is built from hosts, the usual one first."""
    generation = generations()[accelerator]
    if not generation.has_topology(topology):
        cubes = f", and multiples of 4x4x4 up to {generation.largest}" if generation.largest else ""
        valid = ", ".join(generation.topologies) + cubes
        raise InputError(f"there is no {accelerator} {topology} slice. Topologies: {valid}.")
    # This one is sold both as one host and as two.
    per_host = (8, 4) if topology == "2x4" else (min(chip_count(topology), 4),)
    return [SliceShape(accelerator, topology, count) for count in per_host]
