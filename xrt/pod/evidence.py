"""All that is known of a gang when it has failed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from xrt.pod.probes import Sight
from xrt.pod.pulse import Pulse
from xrt.pod.slice_logs import SliceLogs
from xrt.pod.watchdog import Alarm
from xrt.results.tables import Finding
from xrt.topology.wiring import Site


@dataclass(frozen=True)
class Failure:
    """How one host's call ended badly."""

    summary: str
    traceback: str | None = None  # None if the process ended, and raised nothing.
    is_users: bool = False  # Their own code raised it.


KILLED = Failure("its process was killed or crashed")


@dataclass(frozen=True)
class Evidence:
    doing: str
    names: Mapping[int, str]
    failures: Mapping[int, Failure] = field(default_factory=dict)  # In the order seen.
    alarm: Alarm | None = None
    called: Collection[int] = ()
    unfinished: Collection[int] = ()  # Of those, the ones that neither answered nor failed.
    gone: Collection[int] = ()  # Ray has given their nodes up.
    frozen: Mapping[int, Sight | None] = field(default_factory=dict)  # None if the node is silent too.
    pulses: Mapping[int, Pulse] = field(default_factory=dict)  # The last of each host.
    logs: Mapping[int, str] = field(default_factory=dict)  # The end of each host's standard error.
    unread: Collection[int] = ()  # Their logs could not be had, so their silence shows nothing.
    libtpu: SliceLogs = field(default_factory=SliceLogs)
    sites: Sequence[Site] = ()  # By device, once JAX has started.
    is_tpu: bool = False

    @property
    def ended(self) -> dict[int, Failure]:
        return {host: why for host, why in self.failures.items() if why.traceback is None}

    def accuse(self, kind: str, reasons: Mapping[int, str]) -> list[Finding]:
        return [Finding(kind, f"{self.names[host]} {reasons[host]}", host) for host in sorted(reasons)]
