"""One actor on each seat of a reservation, called together. A call ends at the first failure."""

import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import ActorDiedError, ActorUnavailableError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from xrt.pod.blame import KILLED, Evidence, Failure, blame
from xrt.pod.deadline import Deadline
from xrt.pod.errors import PodError
from xrt.pod.host import WATCH_GROUP, Host
from xrt.pod.nodes import live_nodes
from xrt.pod.reservation import Reservation
from xrt.wording import numbered

_POLL_SECONDS = 0.1
# Longer than a healthy host holds the GIL, and than Ray takes to give up a dead node.
_PING_SECONDS = 20
_LOG_SECONDS = 20
_LOG_BYTES = 64 * 1024
_LOG_LINES = 25
# Ray's bookkeeping, and the stack dumps that would push an abort's cause out of view.
_LOG_NOISE = re.compile(r'^(:|\s*File "|Stack \(most|Extension modules|\s*$)|(^|\s)@\s+(0x|\.\.\.)')
_COLOURS = re.compile(r"\x1b\[[\d;]*m")


class Actors:
    def __init__(self, reservation: Reservation, variables: Sequence[Mapping[str, str]]) -> None:
        self._seats = reservation.seats
        self.names = {seat.host: str(seat) for seat in self._seats}
        self.logs: dict[int, str] = {}  # Known once the hosts have answered the roll call.
        resources = {name: amount for name, amount in reservation.bundle.items() if name != "CPU"}
        actor_class = ray.remote(concurrency_groups={WATCH_GROUP: 1})(Host)  # type: ignore[call-overload]
        self.handles = [
            actor_class.options(
                num_cpus=0,
                resources=resources,
                runtime_env={"env_vars": dict(variables[seat.host])},
                scheduling_strategy=PlacementGroupSchedulingStrategy(reservation.group, seat.bundle),
            ).remote(seat.host, slices=self._seats[-1].slice + 1)
            for seat in self._seats
        ]

    def call(
        self, method: str, arguments: Mapping[int, Sequence[Any]], doing: str, limit: Deadline
    ) -> dict[int, Any]:
        """Calls the hosts that `arguments` names. Raises PodError with the host to blame."""
        pending = {self.handles[host].call.remote(method, *arguments[host]): host for host in arguments}
        answers: dict[int, Any] = {}
        while pending:
            arrived = _collect(pending)
            if failures := {host: why for host in arrived if (why := _as_failure(arrived[host]))}:
                raise self._failure(Evidence(doing, self.names, failures))
            answers |= arrived
            if pending and not limit.left:
                waiting = sorted(pending.values())
                who = (
                    "no host had"
                    if len(waiting) == len(self.handles)
                    else f"{numbered('host', waiting)} had not"
                )
                overdue = f"{who} finished after {limit.seconds:g} s, the limit of {limit.name}"
                raise self._failure(Evidence(doing, self.names, {}, overdue))
        return dict(sorted(answers.items()))

    def call_all(self, method: str, *arguments: Any, doing: str, limit: Deadline) -> dict[int, Any]:
        return self.call(method, dict.fromkeys(self.names, arguments), doing, limit)

    def kill(self) -> None:
        for handle in self.handles:
            ray.kill(handle)

    def _failure(self, evidence: Evidence) -> PodError:
        # Before the roll call ends hosts do not depend on each other, and silence only means a slow import.
        if self.logs or not evidence.first_failures:
            evidence = self._with_pings(evidence)
        evidence = replace(evidence, gone=self._gone())
        if not evidence.gone:
            evidence = replace(evidence, logs=self._read_logs(evidence.ended.keys() & self.logs.keys()))
        return PodError(*blame(evidence))

    def _with_pings(self, evidence: Evidence) -> Evidence:
        pending = {handle.ping.remote(): host for host, handle in enumerate(self.handles)}
        dead = set()
        limit = Deadline(_PING_SECONDS)
        while pending and limit.left and not self._gone():
            for host, answer in _collect(pending).items():
                if isinstance(answer, ActorUnavailableError):  # Ray does not know yet what became of it.
                    time.sleep(_POLL_SECONDS)
                    pending[self.handles[host].ping.remote()] = host
                elif isinstance(answer, RayError):
                    dead.add(host)
        return replace(evidence, silent=frozenset(pending.values()), dead=frozenset(dead))

    def _gone(self) -> frozenset[int]:
        alive = {node.node_id for node in live_nodes()}
        return frozenset(seat.host for seat in self._seats if seat.node.node_id not in alive)

    def _read_logs(self, hosts: Iterable[int]) -> dict[int, str]:
        """An abort in libtpu, XLA or JAX leaves its cause only in the host's standard error."""
        pending = {}
        for host in hosts:
            on_its_node = NodeAffinitySchedulingStrategy(self._seats[host].node.node_id, soft=False)
            pending[_read_log_end.options(scheduling_strategy=on_its_node).remote(self.logs[host])] = host
        logs = dict.fromkeys(pending.values(), "(it could not be read)")
        limit = Deadline(_LOG_SECONDS)
        while pending and limit.left:
            logs |= {host: text for host, text in _collect(pending).items() if isinstance(text, str)}
        return logs


def _collect(pending: dict[Any, int]) -> dict[int, Any]:
    """Waits briefly, and moves what has finished out of `pending`. Ray's errors count as answers."""
    arrived = {}
    ready, _ = ray.wait(list(pending), num_returns=len(pending), timeout=_POLL_SECONDS)
    for reference in ready:
        host = pending.pop(reference)
        try:
            arrived[host] = ray.get(reference)
        except RayError as error:
            arrived[host] = error
    return arrived


def _as_failure(answer: object) -> Failure | None:
    if not isinstance(answer, RayError):
        return answer if isinstance(answer, Failure) else None
    text = _COLOURS.sub("", str(answer)).strip()
    lines = text.splitlines()
    if isinstance(answer, RayTaskError) or getattr(answer, "actor_init_failed", False):
        return Failure(lines[-1], text)  # As when the host cannot import xrt.
    if isinstance(answer, ActorDiedError):
        # For a sudden end, Ray gives only a long list of guesses.
        return KILLED if "connection error code" in text else Failure(lines[-1])
    return Failure(lines[0])


@ray.remote(num_cpus=0)
def _read_log_end(path: str) -> str:
    with Path(path).open("rb") as log:
        log.seek(max(0, log.seek(0, 2) - _LOG_BYTES))
        lines = log.read().decode(errors="replace").splitlines()
    return "\n".join([line for line in lines if not _LOG_NOISE.search(line)][-_LOG_LINES:])
