"""Asks every host for its pulse once a second, and looks from outside at one that does not answer."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from xrt.pod import probes
from xrt.pod.probes import HostProcess, Sight
from xrt.pod.reservation import Seat
from xrt.pod.watchdog import Watchdog

BEAT_SECONDS = 1
_LOOK_AFTER_SECONDS = 3


def on_node(seat: Seat, probe: Callable[[HostProcess], object], identity: HostProcess) -> Any:
    there = NodeAffinitySchedulingStrategy(seat.node.node_id, soft=False)
    return ray.remote(probe).options(num_cpus=0, max_retries=0, scheduling_strategy=there).remote(identity)


def collect(pending: dict[Any, int], seconds: float = 0) -> dict[int, Any]:
    """Moves what has finished out of `pending`. Ray's errors count as answers."""
    if not pending:
        time.sleep(seconds)
        return {}
    ready, _ = ray.wait(list(pending), num_returns=len(pending), timeout=seconds)
    try:
        answers = ray.get(ready)  # Several times faster than one by one.
    except RayError:
        answers = list(map(_answer_or_error, ready))
    return dict(zip(map(pending.pop, ready), answers, strict=True))


def _answer_or_error(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except RayError as error:
        return error


class Heartbeats:
    def __init__(
        self, seats: Sequence[Seat], handles: Sequence[Any], identities: Mapping[int, HostProcess]
    ) -> None:
        self._seats, self._handles, self._identities = seats, handles, identities
        self.dead: dict[int, RayError] = {}
        self.heard = dict.fromkeys(range(len(seats)), 0.0)  # When the last answered beat was asked for.
        self.sights: dict[int, Sight] = {}  # Of hosts that are silent now.
        self._asked: dict[int, float] = {}  # When each silent host was first asked.
        self._beats: dict[Any, int] = {}
        self._looks: dict[Any, int] = {}
        self._beaten = self._polled = time.monotonic()

    def poll(self, watchdog: Watchdog, *, at_once: bool = False) -> None:
        now = time.monotonic()
        if now - self._polled > _LOOK_AFTER_SECONDS:
            # The driver itself was away, busy or stopped. That time is no host's silence.
            self._asked = dict.fromkeys(self._asked, now)
            self.sights.clear()
            watchdog.excuse(now - self._polled, now)
        self._polled = now
        for host, answer in collect(self._beats).items():
            if isinstance(answer, ActorUnavailableError):  # Ray does not know yet what became of it.
                continue
            self.heard[host] = self._asked.pop(host)
            self.sights.pop(host, None)
            if isinstance(answer, RayError):
                self.dead[host] = answer
            else:
                watchdog.hear(host, answer, now)
        for host, sight in collect(self._looks).items():
            if isinstance(sight, Sight) and host in self._asked:
                self.sights[host] = sight
                watchdog.see(sight, now)
        if at_once or now - self._beaten >= BEAT_SECONDS:
            self._beat(now)

    def frozen(self, watchdog: Watchdog) -> dict[int, Sight | None]:
        """Hosts that have not answered the roll call are still importing, or cannot be looked at."""
        silent = {
            host: self._polled - since for host, since in self._asked.items() if host in self._identities
        }
        return {
            at: self.sights.get(at) for at in silent if watchdog.is_frozen(silent[at], self.sights.get(at))
        }

    def silent(self) -> dict[int, Sight | None]:
        long = (host for host, since in self._asked.items() if self._polled - since > _LOOK_AFTER_SECONDS)
        return {host: self.sights.get(host) for host in long}

    def _beat(self, now: float) -> None:
        self._beaten = now
        asked, watched = set(self._beats.values()), set(self._looks.values())
        for host, handle in enumerate(self._handles):
            if host not in asked and host not in self.dead:
                self._beats[handle.pulse.remote()] = host
                self._asked.setdefault(host, now)
            is_silent = now - self._asked.get(host, now) > _LOOK_AFTER_SECONDS
            if is_silent and host in self._identities and host not in watched:
                self._looks[on_node(self._seats[host], probes.look_at, self._identities[host])] = host
