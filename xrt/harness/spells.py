"""A stage kind that lasts too long for one call to the hosts, and so runs as a series of spells.

Each spell has a deadline of its own, and the driver stores what the spells so far have shown.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa

from xrt.harness.samples import Row
from xrt.harness.stage import Stage
from xrt.results.tables import Finding
from xrt.results.traits import Traits
from xrt.topology.wiring import Site


@dataclass(frozen=True)
class Premises:
    """What the driver knows of a case's hosts."""

    sites: Mapping[int, Site]  # By device number.
    rounds_alike: bool  # CPUs of different machines may round a sum or an exponential differently.
    tolerance: float  # The share of its rate that a device may lose.
    longest_spell: float  # In seconds.


@dataclass(frozen=True)
class Account:
    findings: Sequence[Finding]  # They fail the case.
    checks: Sequence[Row]
    ran: str


class Logbook(Protocol):
    """On the driver. It outlasts a gang and, once stored, a driver."""

    @property
    def share_done(self) -> float: ...

    def brief(self) -> object | None:
        """For the next spell. None when the case is over."""

    def enter(self, answers: Mapping[int, Any], timings: pa.Table, seconds: float) -> pa.Table:
        """Takes each host's `bench.answer` to the last brief, and its time. Returns the timings to keep."""

    def faults(self) -> list[Finding]:
        """The wrong results so far."""

    def progress(self) -> str: ...

    def account(self, timings: pa.Table) -> Account: ...

    def saved(self) -> Any:
        """As JSON data."""


class LongStage(Stage):
    """`run` is one spell. It compares its results bit for bit, and launches its work by `bench.operate`."""

    is_timed = False

    @abstractmethod
    def logbook(self, premises: Premises, saved: Any = None) -> Logbook: ...

    def traits(self) -> Traits:
        return super().traits() | {"shows_ran": True, "is_fixed": True, "judges_own_speed": True}
