"""What a stage kind is: a parameter dataclass, a memory estimate, and a function run on each host."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from xrt.config import values
from xrt.runtime.program import Program
from xrt.stages.arrays import HostHelp, Supply
from xrt.stages.audit import Intent
from xrt.stages.group import Group, GroupSize
from xrt.stages.loop import Bench

P = TypeVar("P")


@dataclass(frozen=True)
class When:
    """The cases that a parameter applies to."""

    words: str  # They follow "applies only".
    holds: Callable[[Any], object]  # Of the parameters, before they are settled.


def param(default: object, parser: Callable[[object], Any], about: str, when: When | None = None) -> Any:
    """Declares a field of a parameter dataclass. `default` is written as in a config, and may be a sweep."""
    return field(metadata={"parameter": Parameter(default, parser, about, when)})


@dataclass(frozen=True)
class Parameter:
    default: object
    parser: Callable[[object], Any]
    about: str
    when: When | None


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
    busy_devices: int | None = None  # How many of a host's devices hold that at once, if not all.


@dataclass(frozen=True)
class Planned:
    """A program that a case compiles."""

    program: Program
    intent: Intent | None = None


@dataclass(frozen=True)
class Load:
    """The parameters that say how much work a case is, which scaling sweeps adjust."""

    names: tuple[str, ...] = ()
    is_for_each_device: bool = True  # Otherwise it is for the whole group.


@dataclass(frozen=True)
class StageKind(Generic[P]):
    """All but `run` and `programs` are called on the driver."""

    name: str
    about: str
    params: type[P]
    footprint: Callable[[P, GroupSize], Footprint]
    run: Callable[[P, Bench], None]
    # What `run` compiles, from the seed and a group that may have no real devices.
    programs: Callable[[P, Group, int], Iterable[Planned]]
    # Takes the seed. Each host gets the parts of its arrays that its devices hold.
    supply: Callable[[P, GroupSize, int, HostHelp], Supply] | None = None
    # Fills in defaults that depend on other parameters, and clears those that do not apply, so that equal
    # cases are one. Raises ValueError for values that are each valid but do not go together.
    settle: Callable[[P], P] | None = None
    # Why there is nothing to measure on such a group. Raises ValueError where the parameters do not suit it.
    why_skip: Callable[[P, GroupSize], str | None] | None = None
    load: Load = Load()
    # A digest of the user's code and files, for the case's id. Raises ValueError like `why_skip`.
    sources: Callable[[P, GroupSize], str | None] | None = None
    # Raises ValueError, which names the file, if one of those is no longer what it was.
    refuse_changes: Callable[[P, GroupSize], None] | None = None
    # The user's MODULE:FUNCTION that the case runs. A run cannot pass without it.
    target: Callable[[P], str | None] | None = None

    @property
    def parameters(self) -> dict[str, Parameter]:
        fields = dataclasses.fields(self.params)  # type: ignore[arg-type]
        own_first = sorted(fields, key=lambda item: item.name in Sampling.__annotations__)
        return {item.name: item.metadata["parameter"] for item in own_first}
