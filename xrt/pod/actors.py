"""One actor on each seat of a reservation, called together. A call ends at the first failure."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from xrt.pod.blame import Evidence, blame
from xrt.pod.errors import PodError
from xrt.pod.host import WATCH_GROUP, Host
from xrt.pod.nodes import live_nodes
from xrt.pod.reservation import Reservation
from xrt.results.tables import Finding
from xrt.wording import numbered

_POLL_SECONDS = 0.1
# Longer than a healthy host holds the GIL, and than Ray takes to give up a dead node.
_PING_SECONDS = 20
_LOG_SECONDS = 5
_LOG_BYTES = 2000


@dataclass(frozen=True)
class Deadline:
    key: str
    seconds: float
    began: float

    @property
    def left(self) -> float:
        return max(0.0, self.began + self.seconds - time.monotonic())


def deadline(key: str, seconds: float) -> Deadline:
    return Deadline(key, seconds, time.monotonic())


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
            ).remote(seat.host)
            for seat in self._seats
        ]

    def call(
        self, method: str, arguments: Mapping[int, Sequence[Any]], doing: str, limit: Deadline
    ) -> dict[int, Any]:
        """Calls the hosts that `arguments` names. Raises PodError with the host to blame."""
        pending = {getattr(self.handles[host], method).remote(*arguments[host]): host for host in arguments}
        answers: dict[int, Any] = {}
        while pending:
            errors = _collect(pending, answers)
            if errors:
                raise self._failure(Evidence(doing, self.names, errors))
            if pending and not limit.left:
                waiting = sorted(pending.values())
                who = (
                    "no host had"
                    if len(waiting) == len(self.handles)
                    else f"{numbered('host', waiting)} had not"
                )
                overdue = f"{who} finished after {limit.seconds:g} s, the limit of {limit.key}"
                raise self._failure(Evidence(doing, self.names, {}, overdue))
        return dict(sorted(answers.items()))

    def call_all(self, method: str, *arguments: Any, doing: str, limit: Deadline) -> dict[int, Any]:
        return self.call(method, dict.fromkeys(self.names, arguments), doing, limit)

    def kill(self) -> None:
        for handle in self.handles:
            ray.kill(handle)

    def _failure(self, evidence: Evidence) -> PodError:
        # Before the roll call ends hosts do not depend on each other, and silence only means a slow import.
        if self.logs or not evidence.first_errors:
            evidence = self._with_pings(evidence)
        findings = blame(replace(evidence, gone=self._gone()))
        return PodError(self._with_log(findings[0]), *findings[1:])

    def _with_pings(self, evidence: Evidence) -> Evidence:
        pending = {handle.ping.remote(): host for host, handle in enumerate(self.handles)}
        errors: dict[int, RayError] = {}
        limit = deadline("", _PING_SECONDS)
        while pending and limit.left and not self._gone():
            for host, error in _collect(pending, {}).items():
                if isinstance(error, ActorUnavailableError):  # Ray does not know yet what became of it.
                    time.sleep(_POLL_SECONDS)
                    pending[self.handles[host].ping.remote()] = host
                else:
                    errors[host] = error
        return replace(evidence, silent=frozenset(pending.values()), dead=frozenset(errors))

    def _gone(self) -> frozenset[int]:
        alive = {node.node_id for node in live_nodes()}
        return frozenset(seat.host for seat in self._seats if seat.node.node_id not in alive)

    def _with_log(self, finding: Finding) -> Finding:
        """An abort in libtpu or XLA leaves its cause only in the host's standard error."""
        host = finding.host
        if finding.kind != "lost_host" or host is None or not self.logs.get(host) or host in self._gone():
            return finding
        on_its_node = NodeAffinitySchedulingStrategy(self._seats[host].node.node_id, soft=False)
        try:
            reading = _read_log_end.options(scheduling_strategy=on_its_node).remote(self.logs[host])
            text = ray.get(reading, timeout=_LOG_SECONDS)
        except RayError as error:
            text = f"(it could not be read: {type(error).__name__})"
        return (
            replace(finding, message=f"{finding.message}\nThe end of its log:\n{text}") if text else finding
        )


def _collect(pending: dict[Any, int], answers: dict[int, Any]) -> dict[int, RayError]:
    """Waits briefly, moves what has finished out of `pending`, and returns the errors among it."""
    errors = {}
    ready, _ = ray.wait(list(pending), num_returns=len(pending), timeout=_POLL_SECONDS)
    for reference in ready:
        host = pending.pop(reference)
        try:
            answers[host] = ray.get(reference)
        except RayError as error:
            errors[host] = error
    return errors


@ray.remote(num_cpus=0)
def _read_log_end(path: str) -> str:
    with open(path, "rb") as log:  # noqa: PTH123
        log.seek(max(0, log.seek(0, 2) - _LOG_BYTES))
        lines = log.read().decode(errors="replace").splitlines()
    # Lines such as ":actor_name:" are Ray's bookkeeping.
    return "\n".join(line for line in lines if not line.startswith(":")).strip()
