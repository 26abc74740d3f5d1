"""Judges how a command ended on each host, and names the host that failed first."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xrt.harness.launching import Ending
from xrt.harness.scorecard import Outcome, Scorecard, log_name, storable, victim_of
from xrt.results.tables import Finding
from xrt.runtime import crashes
from xrt.wording import numbered

EXIT = "exit status"
# The stack of JAX's exit handler, which waits five minutes for the other hosts.
LEAVING = re.compile(r"in clean_up\n.*distributed\.py\", line \d+, in shutdown")


@dataclass(frozen=True)
class Straggler:
    """A host whose command xrt had to end."""

    why: str
    stack: str
    log: str

    @property
    def told(self) -> str:
        return self.why + f"\nIts stack:\n{self.stack}" * bool(self.stack) + _log_end(self.log)


def enter_exits(
    card: Scorecard, hosts: Sequence[int], endings: Mapping[int, Ending], stragglers: Mapping[int, Straggler]
) -> list[int]:
    """Returns the hosts at fault, in the order in which they failed."""
    failed = sorted((host for host in endings if endings[host].code != 0), key=lambda at: endings[at].time)
    texts = {host: _told(endings[host]) for host in failed} | {at: own.told for at, own in stragglers.items()}
    culprits = [host for host in failed if not _is_victim(endings[host])]
    left = {crashes.first_to_leave(endings[host].log) for host in failed}
    if not culprits and (
        early := [host for rank, host in enumerate(hosts) if rank in left and host in texts]
    ):
        culprits = early
        texts |= {
            at: f"it began to exit while other hosts still ran, so JAX terminated them all\n{texts[at]}"
            for at in early
        }
    culprits = culprits or _stuck(stragglers) or failed
    outcomes = dict.fromkeys(hosts, Outcome("passed"))
    for host, text in texts.items():
        outcomes[host] = (
            Outcome("failed", storable(text)) if host in culprits else victim_of(culprits, storable(text))
        )
    card.enter(EXIT, outcomes, [_finding(card, culprits, texts, len(hosts), stragglers)] if culprits else [])
    return culprits


def is_in_jax(stack: str) -> bool:
    return "/jax/" in stack.rpartition("\n")[2]


def _stuck(stragglers: Mapping[int, Straggler]) -> list[int]:
    """The hosts that raised; else those busy outside JAX; else those that are exiting; else all."""
    raised = [host for host, own in stragglers.items() if _has_raised(own.log)]
    leaving = [host for host, own in stragglers.items() if LEAVING.search(own.stack)]
    working = [host for host, own in stragglers.items() if not is_in_jax(own.stack)]
    return raised or working or leaving or list(stragglers)


def _finding(
    card: Scorecard,
    culprits: Sequence[int],
    texts: Mapping[int, str],
    hosts: int,
    hung: Mapping[int, Straggler],
) -> Finding:
    first, later = culprits[0], sorted(culprits[1:])
    log = f"\nThe log of host {first} is {card.folder}/{log_name(first)} in the run."
    if first in hung:
        stacks = "".join(f"\nThe stack of host {at}:\n{hung[at].stack}" for at in later if hung[at].stack)
        if left := [at for at, own in hung.items() if at not in culprits and LEAVING.search(own.stack)]:
            log = f"\nIt had begun to exit on {numbered('host', left)}.{_log_end(hung[left[0]].log)}{log}"
        where = "every host" if len(culprits) == hosts > 1 else numbered("host", sorted(culprits))
        message = f"the command hung on {where}. On host {first}, {texts[first]}{stacks}{log}"
        return Finding("timeout" if later else "hung_host", storable(message), None if later else first)
    then = f", and then on {numbered('host', later)}" * bool(later)
    message = f"the command failed first on host {first}{then}: {texts[first]}{log}"
    return Finding("failed_command", storable(message), first)


def _has_raised(log: str) -> bool:
    raised = crashes.last_raised(log)
    return bool(raised and not crashes.PEER_TROUBLE.search(raised))


def _is_victim(ending: Ending) -> bool:
    has_lost_a_peer = crashes.last_raised(ending.log) or ending.was_for_a_peer
    return ending.is_peers_fault or (bool(has_lost_a_peer) and not _has_raised(ending.log))


def _told(ending: Ending) -> str:
    raised = crashes.last_raised(ending.log)
    cause = raised or crashes.crash_cause(ending.log)
    return f"it {ending.how}" + f": {cause}" * bool(cause) + _log_end(ending.log, keeps_frames=bool(raised))


def _log_end(log: str, *, keeps_frames: bool = False) -> str:
    lines = "\n".join(log.splitlines()[-crashes.LOG_LINES :]) if keeps_frames else crashes.last_lines(log)
    return f"\nThe end of its log:\n{lines}" * bool(lines)
