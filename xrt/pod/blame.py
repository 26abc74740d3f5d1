"""Names the host behind a failure. The first error is often a victim's, so every host is asked."""

from collections.abc import Mapping
from dataclasses import dataclass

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


KILLED = Failure("its process was killed or crashed")


def blame(evidence: Evidence) -> list[Finding]:
    """In order of certainty. JAX aborts healthy hosts when a peer is lost, so a death proves little."""
    failures, doing = evidence.first_failures, evidence.doing

    def accuse(kind: str, reasons: Mapping[int, str]) -> list[Finding]:
        return [Finding(kind, f"{evidence.names[host]} {reasons[host]}", host) for host in sorted(reasons)]

    if evidence.gone:
        return accuse("lost_host", dict.fromkeys(evidence.gone, f"was lost {doing}: its Ray node died"))
    if evidence.silent:
        first = min(failures, default=None)
        sign = evidence.overdue if first is None else f"host {first} failed: {failures[first].summary}"
        return accuse("hung_host", dict.fromkeys(evidence.silent, f"stopped answering {doing} ({sign})"))
    ended = {host: failure for host, failure in failures.items() if failure.traceback is None}
    if ended := ended or dict.fromkeys(evidence.dead, KILLED):
        return accuse("lost_host", {host: f"died {doing}: {ended[host].summary}" for host in ended})
    if failures:
        reasons = {host: f"failed {doing}: {why.summary}\n{why.traceback}" for host, why in failures.items()}
        return accuse("crashed_host", reasons)
    return [Finding("timeout", f"every host answers, but {doing} {evidence.overdue}")]
