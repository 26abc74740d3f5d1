"""Calls the actors of a gang together, and watches them. A call ends at the first sign of a fault."""

import re
import socket
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.exceptions import ActorDiedError, ActorUnavailableError, OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from ray.util.tpu import get_tpu_coordinator_env_vars

from xrt.config.schema import PodConfig, Timeouts
from xrt.harness.user_code import UserError
from xrt.pod import host_environment, probes
from xrt.pod.blame import blame
from xrt.pod.deadline import Deadline
from xrt.pod.errors import GangError
from xrt.pod.evidence import KILLED, Evidence, Failure
from xrt.pod.heartbeats import BEAT_SECONDS, Heartbeats, collect, on_node
from xrt.pod.host import Host
from xrt.pod.probes import HostLogs, HostProcess, Sight
from xrt.pod.pulse import Pulse
from xrt.pod.relay import Relay
from xrt.pod.reservation import Reservation, Seat
from xrt.pod.slice_logs import SliceLogs, Worker
from xrt.pod.watchdog import Alarm, Watchdog
from xrt.pod.worker import WATCH_GROUP
from xrt.runtime.crashes import crash_cause
from xrt.runtime.interpreter import Interpreter
from xrt.topology.wiring import Site

_POLL_SECONDS = 0.1
# An error in the program reaches every host, but not at the same instant.
_ECHO_SECONDS = 1
_USERS_ECHO_SECONDS = 10  # Their code may have run for long since the last barrier.
_CRASH_ECHO_SECONDS = 3  # A crashing process first writes its stacks.
# Longer than Ray takes to give up a dead node.
_INVESTIGATION_SECONDS = 30
_ANSWER_SECONDS = 3
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
# Gets each host's last pulse and the answers so far, from the moment a call is sent. It may raise to end it.
Observer = Callable[[Mapping[int, Pulse], Mapping[int, Any]], None]


@dataclass
class _Call:
    doing: str
    watchdog: Watchdog
    pending: dict[Any, int]
    called: frozenset[int]
    answers: dict[int, Any] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)
    is_troubled: bool = False


class Actors:
    def __init__(self, reservation: Reservation, pod: PodConfig, timeouts: Timeouts) -> None:
        self._reservation, self._seats, self._timeouts = reservation, reservation.seats, timeouts
        self._is_tpu = reservation.platform == "tpu"
        self.names = {seat.host: str(seat) for seat in self._seats}
        self.identities: dict[int, HostProcess] = {}  # Known once the hosts have answered the roll call.
        self.sites: Sequence[Site] = ()  # Known once they have joined.
        here = {socket.gethostname(), ray.util.get_node_ip_address()}
        self.share_drivers_machine = any(here & {at.node.hostname, at.node.address} for at in self._seats)
        resources = {name: amount for name, amount in reservation.bundle.items() if name != "CPU"}
        kind, *more = (Relay, Interpreter(pod.python, pod.env)) if pod.python else (Host,)
        actor_class = ray.remote(concurrency_groups={WATCH_GROUP: 1})(kind)  # type: ignore[call-overload]
        self.handles = [
            actor_class.options(
                num_cpus=0,
                resources=resources,
                runtime_env={"env_vars": _variables(reservation, pod, seat)},
                scheduling_strategy=PlacementGroupSchedulingStrategy(reservation.group, seat.bundle),
            ).remote(seat.host, self._seats[-1].slice + 1, *more)
            for seat in self._seats
        ]
        self._heartbeats = Heartbeats(self._seats, self.handles, self.identities)
        self._next_survey = Deadline(0)

    def call(
        self,
        method: str,
        arguments: Mapping[int, Sequence[Any]],
        doing: str,
        limit: Deadline | None = None,
        observe: Observer = lambda pulses, answers: None,
    ) -> dict[int, Any]:
        """Calls the hosts that `arguments` names. Raises GangError with the verdict, or UserError.

        Without a `limit` of its own, the call is part of a case.
        """
        if not arguments:
            return {}
        of_case = Deadline(self._timeouts.case, "timeouts.case")
        watchdog = Watchdog(self._timeouts, limit or of_case, limit is None, self._is_tpu, time.monotonic())
        pending = {self.handles[host].call.remote(method, *arguments[host]): host for host in arguments}
        call = _Call(doing, watchdog, pending, frozenset(arguments))
        observe({}, {})
        while True:
            self._listen(call)
            if not call.pending and not call.is_troubled:
                return dict(sorted(call.answers.items()))
            observe(watchdog.pulses, call.answers)
            alarm = watchdog.alarm(call.pending.values(), time.monotonic())
            if call.is_troubled or alarm or self._heartbeats.frozen(watchdog) or self._has_lost_a_node():
                evidence = self._investigate(call, alarm)
                observe(watchdog.pulses, call.answers)
                findings, own = blame(evidence), [why for why in call.failures.values() if why.is_users]
                if len(own) == len(call.called) and findings[0].kind in ("crashed_gang", "crashed_host"):
                    raise UserError(f"on the hosts, {own[0].summary}\n{own[0].traceback}")
                raise GangError(*findings, lost_nodes=bool(evidence.gone), logs=evidence.libtpu.files)

    def call_all(self, method: str, *arguments: Any, doing: str, limit: Deadline) -> dict[int, Any]:
        return self.call(method, dict.fromkeys(self.names, arguments), doing, limit)

    def mark_libtpu_logs(self, limit: Deadline) -> None:
        """Before libtpu starts. Only what its log folders gain from now on is evidence."""
        marks = self.call_all("mark_libtpu_logs", doing="while looking at libtpu's logs", limit=limit)
        for host, own in marks.items():
            self.identities[host] = replace(self.identities[host], libtpu=own)

    def evidence_of_logs(
        self, doing: str, called: Collection[int], frozen: Mapping[int, Sight | None] | None = None
    ) -> Evidence:
        """Asks each host for its logs. If one cannot answer, a task reads them on its node."""
        frozen, known = frozen or {}, self.identities
        asked = {self.handles[at].logs.remote(known[at]): at for at in known.keys() - frozen.keys()}
        read = _logs_among(collect(asked, _ANSWER_SECONDS)) if asked else {}
        rest = (at for at in known.keys() - read.keys() if at not in frozen or frozen[at])
        read |= _logs_among(self._probe(probes.logs_of, rest))
        libtpu = SliceLogs.of(self._workers(), {host: own.libtpu for host, own in read.items()})
        logs = {host: own.errors for host, own in read.items()}
        return Evidence(
            doing,
            self.names,
            called=called,
            logs=logs,
            unread=known.keys() - read.keys(),
            libtpu=libtpu,
            sites=self.sites,
            is_tpu=self._is_tpu,
        )

    def kill(self) -> None:
        for handle in self.handles:
            ray.kill(handle)

    def await_end(self) -> list[int]:
        """After `kill`. Returns the hosts whose processes are still there, as in a stuck driver call."""
        ended = self._probe(probes.end, self.identities)
        return sorted(self.identities.keys() - ended.keys() - self._reservation.gone)

    def _listen(self, call: _Call, *, at_once: bool = False) -> None:
        for host, answer in collect(call.pending, _POLL_SECONDS).items():
            if not isinstance(answer, RayError | Failure):
                call.answers[host] = answer
                continue
            call.is_troubled = True
            if not isinstance(answer, ActorUnavailableError):  # Its heartbeat will tell what became of it.
                call.failures[host] = _as_failure(answer)
        self._heartbeats.poll(call.watchdog, at_once=at_once)
        for host, error in self._heartbeats.dead.items():
            call.is_troubled = True
            call.failures.setdefault(host, _as_failure(error))

    def _investigate(self, call: _Call, alarm: Alarm | None) -> Evidence:
        """Collects evidence until every host has answered, failed or been found frozen."""
        beats, began = self._heartbeats, time.monotonic()
        is_users = any(why.is_users for why in call.failures.values())
        echo, limit = (
            Deadline(_USERS_ECHO_SECONDS if is_users else _ECHO_SECONDS),
            Deadline(_INVESTIGATION_SECONDS),
        )

        def is_settled() -> bool:
            unheard = {host for host, when in beats.heard.items() if when < began} - beats.dead.keys()
            # Before the roll call ends hosts do not depend on each other, and silence means a slow import.
            if not self.identities and call.failures:
                unheard.clear()
            working = {host for host, sight in beats.sights.items() if sight.is_busy}
            may_echo = call.pending and echo.left and all(why.traceback for why in call.failures.values())
            return not may_echo and unheard <= working | beats.frozen(call.watchdog).keys()

        self._listen(call, at_once=True)
        gone, again = self._reservation.gone, Deadline(BEAT_SECONDS)
        while not gone and limit.left and not is_settled():
            self._listen(call)
            if not again.left:
                gone, again = self._reservation.gone, Deadline(BEAT_SECONDS)
        frozen = beats.frozen(call.watchdog)
        if not call.failures and not frozen and (alarm is None or alarm.is_stuck):
            # However busy it is, a silent host that keeps the others waiting is at fault.
            frozen = beats.silent()
        written = self.evidence_of_logs(call.doing, call.called, frozen)
        causes = (crash_cause(written.logs.get(host, "")) for host in call.failures)
        if call.pending and not gone and (written.libtpu.quotes or any(causes)):  # It may hit every host.
            echo = Deadline(_CRASH_ECHO_SECONDS)
            while call.pending and echo.left:
                self._listen(call)
            written = self.evidence_of_logs(call.doing, call.called, frozen)
        if not (call.failures or frozen or alarm):
            alarm = Alarm("Ray lost touch with a host", is_stuck=False)
        unfinished = call.called - call.answers.keys() - call.failures.keys()
        return replace(
            written,
            failures=call.failures,
            alarm=alarm,
            unfinished=unfinished,
            gone=self._reservation.gone,
            frozen=frozen,
            pulses=call.watchdog.pulses,
        )

    def _workers(self) -> dict[int, Worker]:
        return {
            seat.host: Worker(
                seat.slice,
                seat.host if seat.node.worker_id is None else seat.node.worker_id,
                seat.node.hostname,
                seat.node.address,
                own.libtpu.worker_name if own.libtpu else None,
                own.pid,
            )
            for seat in self._seats
            if (own := self.identities.get(seat.host))
        }

    def _has_lost_a_node(self) -> bool:
        """An actor whose node dies before it has started raises nothing. It waits for another node."""
        if self._next_survey.left or not self._heartbeats.silent():
            return False
        self._next_survey = Deadline(BEAT_SECONDS)
        return bool(self._reservation.gone)

    def _probe(self, probe: Callable[[HostProcess], object], hosts: Iterable[int]) -> dict[int, Any]:
        """A node that is dying never answers, and Ray fails its task once it gives the node up."""
        gone = self._reservation.gone
        pending = {on_node(self._seats[at], probe, self.identities[at]): at for at in hosts if at not in gone}
        return collect(pending, _INVESTIGATION_SECONDS) if pending else {}


def _variables(reservation: Reservation, pod: PodConfig, seat: Seat) -> dict[str, str]:
    variables = host_environment.for_actor(reservation.platform, pod.env)
    if pod.slices > 1:
        variables |= get_tpu_coordinator_env_vars(reservation.seats[0].node.address, pod.slices, seat.slice)
    return variables


def _logs_among(answers: Mapping[int, Any]) -> dict[int, HostLogs]:
    return {host: answer for host, answer in answers.items() if isinstance(answer, HostLogs)}


def _as_failure(answer: Failure | RayError) -> Failure:
    if isinstance(answer, Failure):
        return answer
    text = _COLOURS.sub("", str(answer)).strip()
    lines = text.splitlines()
    if isinstance(answer, OutOfMemoryError):
        return Failure(f"OutOfMemoryError: {lines[0]}")
    if isinstance(answer, RayTaskError) or getattr(answer, "actor_init_failed", False):
        return Failure(lines[-1], text)  # As when the host cannot import xrt.
    if isinstance(answer, ActorDiedError):
        # For a sudden end, Ray gives only a long list of guesses.
        return KILLED if "connection error code" in text else Failure(lines[-1])
    return Failure(lines[0])
