"""A stage kind that launches a process of its own on each host, and what it works with.

It runs on the driver. The gang under it has not started JAX, so the chips are free for those processes.
"""

import shlex
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol, Self

from xrt.config.schema import Timeouts
from xrt.harness.bench import Bench
from xrt.harness.provenance import Stamp, provenance_of
from xrt.harness.sandbox import Sandboxes
from xrt.harness.scorecard import Scorecard
from xrt.harness.stage import Assessment, Stage
from xrt.results.traits import Traits
from xrt.runtime import crashes
from xrt.runtime.startup import Backend, Membership
from xrt.topology.group import GroupSize

SCRATCH = "\0"  # In a word, it becomes a new folder on the host. No real argument can hold it.
# How long the other hosts may go on after one has failed.
GRACE_SECONDS = 10


@dataclass(frozen=True)
class Launch:
    words: Sequence[str]
    # Then the words are for the host's own Python, and start with a pipe's descriptor after `-m MODULE`.
    module: str | None = None


@dataclass(frozen=True)
class Ending:
    """How a process ended. Its descendants have been ended too."""

    how: str  # Words that follow "it".
    code: int | None  # Negative for a signal. None if it could not start.
    time: float  # On the driver's clock.
    log: str  # Its end.
    is_peers_fault: bool = False  # By libtpu's logs, whatever its own says.

    @property
    def was_for_a_peer(self) -> bool:
        return self.is_peers_fault or crashes.was_ended_for_a_peer(self.log)


@dataclass(frozen=True)
class News:
    messages: Sequence[object]
    ending: Ending | None


@dataclass(frozen=True)
class Glimpse:
    """Of a process that still runs."""

    stack: str  # Empty where another process may not be read, or is no Python.
    log: str  # Its end.


@dataclass(frozen=True)
class Remains:
    log: bytes
    files: Mapping[str, bytes] = field(default_factory=dict)  # What it left in its scratch folder.


class Processes(Protocol):
    """At most one on each host of the case."""

    hosts: Sequence[int]
    names: Mapping[int, str]
    timeouts: Timeouts

    def free_endpoint(self, host: int) -> str: ...

    def memberships(self) -> dict[int, Membership]:
        """For a new JAX job on these hosts."""

    def confirm(self, backends: Mapping[int, Backend]) -> None:
        """Ends the run unless they are the pod's devices."""

    def start(self, launches: Mapping[int, Launch]) -> None: ...

    def listen(self, hosts: Collection[int], message: object = None) -> dict[int, News]:
        """Sends the message, if any, and waits a moment for each of these to answer or end."""

    def stacks(self, hosts: Collection[int], *, if_raised: bool = False) -> dict[int, Glimpse]:
        """With `if_raised`, only of those whose log ends in a traceback."""

    def stop(self) -> dict[int, Remains]:
        """Returns once they have ended, with all their descendants."""


class LaunchingStage(Stage):
    is_timed = False
    runs_programs = False

    @abstractmethod
    def conduct(self, processes: Processes, card: Scorecard) -> None:
        """After a lost gang it is called again, with the card as it stood."""

    @abstractmethod
    def sources(self) -> Sequence[Path]:
        """The user's files that go into the case's id."""

    def run(self, bench: Bench) -> None:
        raise TypeError(f"{type(self).__name__} runs in processes of its own, and not on a bench")

    def settle(self) -> Self:
        """It uses no client, so a pipeline that asks for both runs it once."""
        return replace(self, client=None)  # type: ignore[arg-type]

    def why_skip(self, size: GroupSize) -> str | None:
        return (
            "a program that starts JAX itself needs every host of a TPU pod"
            if size.is_tpu and not size.is_whole_pod
            else None
        )

    def traits(self) -> Traits:
        return super().traits() | {"shows_ran": True}

    def assess(self, size: GroupSize, sandboxes: Sandboxes) -> Assessment:
        provenance = provenance_of([Stamp.of(path) for path in self.sources()])
        return replace(super().assess(size, sandboxes), provenance=provenance)


def words_of(text: str) -> list[str]:
    """As a shell would split them, with nothing expanded."""
    if SCRATCH in text:
        raise ValueError("it holds a NUL character")
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ValueError(f"cannot split {text!r} into words: {str(error).lower()}") from None
