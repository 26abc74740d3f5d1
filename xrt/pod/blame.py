"""Names the host behind a failure. The first error is often a victim's, so every host is asked."""

from collections.abc import Mapping
from dataclasses import dataclass

from ray.exceptions import ActorDiedError, RayError, RayTaskError

from xrt.results.tables import Finding


@dataclass(frozen=True)
class Evidence:
    doing: str
    names: Mapping[int, str]
    first_errors: Mapping[int, RayError]  # Empty when the time ran out.
    overdue: str = ""  # Then, which limit passed.
    gone: frozenset[int] = frozenset()  # Ray has given their nodes up.
    silent: frozenset[int] = frozenset()  # They answered no ping.
    dead: frozenset[int] = frozenset()  # Their processes had ended by the time of the ping.


def blame(evidence: Evidence) -> list[Finding]:
    """In order of certainty. JAX aborts healthy hosts when a peer is lost, so a death proves least."""
    errors, doing = evidence.first_errors, evidence.doing

    def accuse(kind: str, reasons: Mapping[int, str]) -> list[Finding]:
        return [Finding(kind, f"{evidence.names[host]} {reasons[host]}", host) for host in sorted(reasons)]

    if evidence.gone:
        return accuse("lost_host", dict.fromkeys(evidence.gone, f"was lost {doing}: its Ray node died"))
    if evidence.silent:
        first = min(errors, default=None)
        sign = evidence.overdue if first is None else f"host {first} failed: {_last_line(errors[first])}"
        return accuse("hung_host", dict.fromkeys(evidence.silent, f"stopped answering {doing} ({sign})"))
    ended = {host for host, error in errors.items() if not _was_raised(error)} or evidence.dead
    if ended:
        return accuse(
            "lost_host", {host: f"died {doing}: {_cause_of_death(errors.get(host))}" for host in ended}
        )
    if errors:
        return accuse("crashed_host", {host: f"failed {doing}: {_raised(errors[host])}" for host in errors})
    return [Finding("timeout", f"every host answers, but {doing} {evidence.overdue}")]


def _was_raised(error: RayError) -> bool:
    return isinstance(error, RayTaskError) or getattr(error, "actor_init_failed", False)


def _raised(error: RayError) -> str:
    text = error.traceback_str if isinstance(error, RayTaskError) else str(error)
    return f"{_last_line(error)}\n{text.strip()}"


def _cause_of_death(error: RayError | None) -> str:
    # Ray's own words for a sudden end are a long list of guesses.
    if error is None or (isinstance(error, ActorDiedError) and "connection error code" in str(error)):
        return "its process was killed or crashed"
    return _last_line(error)


def _last_line(error: RayError) -> str:
    if isinstance(error, RayTaskError):
        return f"{type(error.cause).__name__}: {error.cause}".strip().splitlines()[0]
    lines = str(error).strip().splitlines()
    return lines[-1] if isinstance(error, ActorDiedError) else lines[0]
