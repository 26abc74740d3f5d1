"""What a stage kind is: a parameter dataclass, a memory estimate, and a function run on each host."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from xrt.config import values
from xrt.stages.arrays import GlobalArray
from xrt.stages.loop import Bench

P = TypeVar("P")


def param(default: object, parser: Callable[[object], Any], about: str) -> Any:
    """Declares a field of a parameter dataclass. `default` is written as in a config, and may be a sweep."""
    return field(metadata={"parameter": Parameter(default, parser, about)})


@dataclass(frozen=True)
class Parameter:
    default: object
    parser: Callable[[object], Any]
    about: str


@dataclass(frozen=True)
class Sampling:
    """The parameters of every kind that takes timings."""

    runs: int = param(20, values.integer(1), "timed samples on each device")
    warmup: int = param(2, values.integer(0), "untimed rounds before them")


@dataclass(frozen=True)
class Footprint:
    """Peak bytes, over what an idle host uses."""

    per_device: int
    per_host: int


@dataclass(frozen=True)
class GroupSize:
    devices: int
    devices_per_host: int


@dataclass(frozen=True)
class StageKind(Generic[P]):
    name: str
    about: str
    params: type[P]
    footprint: Callable[[P, GroupSize], Footprint]
    run: Callable[[P, Bench], None]
    # Runs on the driver with the device count and the seed. Each host gets the parts that its devices hold.
    inputs: Callable[[P, int, int], Mapping[str, GlobalArray]] | None = None
    # Runs on the driver, and raises ValueError for values that are each valid but do not go together.
    check: Callable[[P], None] | None = None

    @property
    def parameters(self) -> dict[str, Parameter]:
        fields = dataclasses.fields(self.params)  # type: ignore[arg-type]
        own_first = sorted(fields, key=lambda item: item.name in Sampling.__annotations__)
        return {item.name: item.metadata["parameter"] for item in own_first}
