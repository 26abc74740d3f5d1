"""TPU generations and the shapes of their slices."""

import functools
import math
from dataclasses import dataclass

import yaml

from xrt.config import values
from xrt.config.shipped import CONF
from xrt.errors import InputError


@dataclass(frozen=True)
class Generation:
    ray_name: str
    aliases: list[str]
    dimensions: int
    cores_per_chip: int
    devices_per_chip: int


@functools.cache
def generations() -> dict[str, Generation]:
    table = yaml.safe_load((CONF / "hardware" / "tpu.yaml").read_bytes())
    return {name: Generation(**row) for name, row in table.items()}


def spellings() -> dict[str, str]:
    """Other names of each generation, Ray's among them."""
    return {alias: name for name, row in generations().items() for alias in (row.ray_name, *row.aliases)}


def accelerator(value: object) -> str:
    return values.choice("accelerator", generations(), spellings())(value)


def chip_count(topology: str) -> int:
    return math.prod(int(side) for side in topology.split("x"))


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
    def devices_per_host(self) -> int:
        return self.chips_per_host * self.generation.devices_per_chip

    @property
    def pod_type(self) -> str:
        return f"{self.generation.ray_name}-{chip_count(self.topology) * self.generation.cores_per_chip}"

    def __str__(self) -> str:
        return f"{self.accelerator} {self.topology}"


def slice_shapes(accelerator: str, topology: str) -> list[SliceShape]:
    """The ways that this slice is built from hosts, the usual one first."""
    dimensions = generations()[accelerator].dimensions
    chips = chip_count(topology)
    if topology.count("x") + 1 != dimensions:
        example = "4x4" if dimensions == 2 else "2x2x4"
        raise InputError(f"a {accelerator} topology has {dimensions} sides, like {example}; found {topology}")
    if chips > 1 and chips % 4:
        raise InputError(f"no {accelerator} slice has the topology {topology}: its hosts hold 4 chips each")
    # A 2-D slice of 8 chips is sold both as one host and as two.
    per_host = (8, 4) if dimensions == 2 and chips == 8 else (min(chips, 4),)
    return [SliceShape(accelerator, topology, count) for count in per_host]
