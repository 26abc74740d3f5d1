"""Names the host behind a failure. The first error is often a victim's, so every host is asked."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from xrt.results.tables import Finding


@dataclass(frozen=True)
class Failure:
    """How one host's call ended badly."""

    summary: str
    traceback: str | None = None  # None if the process ended, and raised nothing.


@dataclass(frozen=True)
class Evidence:
    doing: str
    names: Mapping[int, str]
    first_failures: Mapping[int, Failure]  # Empty when the time ran out.
    overdue: str = ""  # Then, which limit passed.
    gone: frozenset[int] = frozenset()  # Ray has given their nodes up.
    silent: frozenset[int] = frozenset()  # They answered no ping.
    dead: frozenset[int] = frozenset()  # Their processes had ended by the time of the ping.
    logs: Mapping[int, str] = field(default_factory=dict)  # The last lines of hosts that ended.

    @property
    def ended(self) -> dict[int, Failure]:
        """Hosts whose process ended: first those whose end was the first sign."""
        first = {host: why for host, why in self.first_failures.items() if why.traceback is None}
        return first | {host: KILLED for host in self.dead if host not in first}


KILLED = Failure("its process was killed or crashed")
# What JAX logs as it ends a healthy process whose peer has been lost.
_VICTIM = "JAX distributed service detected fatal errors"


def blame(evidence: Evidence) -> list[Finding]:
    """In order of certainty. JAX aborts healthy hosts when a peer is lost, so a death proves little."""
    failures, doing = evidence.first_failures, evidence.doing

    def accuse(kind: str, reasons: Mapping[int, str]) -> list[Finding]:
        return [Finding(kind, f"{evidence.names[host]} {reasons[host]}", host) for host in sorted(reasons)]

    def last_words(host: int) -> str:
        return f"\nThe end of its log:\n{evidence.logs[host]}" if evidence.logs.get(host) else ""

    if evidence.gone:
        return accuse("lost_host", dict.fromkeys(evidence.gone, f"was lost {doing}: its Ray node died"))
    if evidence.silent:
        first = min(failures, default=None)
        sign = evidence.overdue if first is None else f"host {first} failed: {failures[first].summary}"
        return accuse("hung_host", dict.fromkeys(evidence.silent, f"stopped answering {doing} ({sign})"))
    if ended := evidence.ended:
        suspects = [host for host in ended if _VICTIM not in evidence.logs.get(host, "")] or list(ended)
        culprits = [host for host in suspects if host in failures] or suspects
        return accuse(
            "lost_host", {host: f"died {doing}: {ended[host].summary}{last_words(host)}" for host in culprits}
        )
    if failures:
        reasons = {host: f"failed {doing}: {why.summary}\n{why.traceback}" for host, why in failures.items()}
        return accuse("crashed_host", reasons)
    return [Finding("timeout", f"every host answers, but {doing} {evidence.overdue}")]
