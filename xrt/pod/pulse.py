"""What a host says of itself at each heartbeat."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from xrt.runtime import activity, sockets, startup

_STEPS = ("transfers_in", "transfers_out", "copies", "compiles", "cache_hits", "executions", "fallbacks")


@dataclass(frozen=True)
class Pulse:
    activity: str
    stack: str = ""
    steps: int = 0  # Transfers, compiles, launches and barriers so far.
    launches: Mapping[tuple[int, ...], int] = field(default_factory=dict)
    wrong: Sequence[Mapping[str, Any]] = ()  # The failed checks of the case under way, as rows.
    # Signs of work within one step. The last is None unless the steps have stood still since the last beat.
    cpu_seconds: float = 0
    bytes_received: int | None = None


class Vitals:
    def __init__(self) -> None:
        self.thread: int | None = None  # That runs the driver's call.
        self._steps = -1

    def pulse(self, wrong: Sequence[Mapping[str, Any]]) -> Pulse:
        counters = [client.metrics.snapshot() for client in startup.clients()]
        steps = activity.LEDGER.barriers + int(sum(own[name] for own in counters for name in _STEPS))
        # Asking every socket takes long enough to show in a short sample, and short samples move the steps.
        received = sockets.bytes_received() if steps == self._steps else None
        self._steps = steps
        doing, stack = activity.look(self.thread)
        # Less this thread's own, or answering would look like work.
        cpu_seconds = time.process_time() - time.thread_time()
        return Pulse(doing, stack, steps, dict(activity.LEDGER.launches), wrong, cpu_seconds, received)
