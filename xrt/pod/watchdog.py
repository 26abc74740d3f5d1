"""Decides from heartbeats when a call has gone on too long. It knows nothing of Ray, and is told the time."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from xrt.config.schema import Timeouts
from xrt.pod.deadline import Deadline
from xrt.pod.probes import BUSY_SHARE_OF_A_CORE, Sight
from xrt.pod.pulse import Pulse
from xrt.runtime import activity

# Heartbeats and Ray's own chatter stay well below this.
_BUSY_BYTES_A_SECOND = 32 * 1024
# A node that cannot even start a task may only be overloaded.
_PATIENCE_WITH_A_SILENT_NODE = 3


@dataclass(frozen=True)
class Alarm:
    """Which limit passed, in words that follow "during stage x"."""

    words: str
    is_stuck: bool = True  # Otherwise the hosts were still getting on.
    compilers: frozenset[int] = frozenset()  # That are still compiling past the limit.


class Watchdog:
    """Watches one call. During start-up, silence and stillness are normal, and only the limit counts."""

    def __init__(self, timeouts: Timeouts, limit: Deadline, is_case: bool, is_tpu: bool, now: float) -> None:
        self._timeouts, self._limit, self._is_case, self._is_tpu = timeouts, limit, is_case, is_tpu
        self._due = now + limit.left
        self._last: dict[int, tuple[float, Pulse]] = {}
        self._compiling_since: dict[int, float] = {}
        self._stepped = self._worked = self._credited = now

    @property
    def pulses(self) -> dict[int, Pulse]:
        return {host: pulse for host, (_, pulse) in self._last.items()}

    def hear(self, host: int, pulse: Pulse, now: float) -> None:
        then, last = self._last.get(host, (now, None))
        self._last[host] = now, pulse
        has_stepped = last is None or pulse.steps != last.steps
        if has_stepped:
            self._stepped = now
        if has_stepped or (last and self._is_at_work(last, pulse, now - then)):
            self._worked = now
        if has_stepped or pulse.activity != activity.COMPILING:
            self._compiling_since.pop(host, None)
        if pulse.activity == activity.COMPILING:
            self._compiling_since.setdefault(host, now)
            # Compiling has a limit of its own, so the case's clock stands still.
            self._due += now - max(then, self._credited)
            self._credited = now

    def excuse(self, seconds: float, now: float) -> None:
        """Time in which the driver was not listening shows nothing."""
        self._stepped, self._worked = (min(now, at + seconds) for at in (self._stepped, self._worked))

    def see(self, sight: Sight | None, now: float) -> None:
        if sight and sight.is_busy:
            self._worked = now

    def is_frozen(self, silent_seconds: float, sight: Sight | None) -> bool:
        """A healthy host is silent while it holds the GIL, but then it is seen to work."""
        if sight is None:
            return silent_seconds > _PATIENCE_WITH_A_SILENT_NODE * self._timeouts.heartbeat
        is_idle = sight.is_stopped or (self._is_case and not sight.is_busy)
        return is_idle and silent_seconds > self._timeouts.heartbeat

    def alarm(self, waited_for: Collection[int], now: float) -> Alarm | None:
        limits = self._timeouts
        since: Mapping[int, float] = {at: self._compiling_since.get(at, now) for at in waited_for}
        if any(now - began > limits.compile for began in since.values()):
            compilers = frozenset(since.keys() & self._compiling_since.keys())
            return Alarm(f"after {limits.compile:g} s, the limit of timeouts.compile", compilers=compilers)
        if self._is_case and now - self._worked > limits.stall:
            return Alarm(f"no host made progress for {limits.stall:g} s, the limit of timeouts.stall")
        if now > self._due and not since.keys() & self._compiling_since.keys():
            is_stuck = now - self._stepped > min(limits.stall, self._limit.seconds / 2)
            return Alarm(f"after {self._limit.seconds:g} s, the limit of {self._limit.name}", is_stuck)
        return None

    def _is_at_work(self, last: Pulse, pulse: Pulse, seconds: float) -> bool:
        if pulse.activity == activity.COMPILING:
            return True
        if pulse.activity == activity.BARRIER:
            return False
        before, after = last.bytes_received, pulse.bytes_received
        if before is not None and after is not None and after - before > _BUSY_BYTES_A_SECOND * seconds:
            return True
        # A TPU's runtime may poll while it waits, so there a busy core shows nothing.
        is_polling = self._is_tpu and pulse.activity == activity.COLLECTIVE
        return not is_polling and pulse.cpu_seconds - last.cpu_seconds > BUSY_SHARE_OF_A_CORE * seconds
