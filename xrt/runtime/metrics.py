"""Counters and timers of a runtime client."""

import threading
from collections import defaultdict


class Metrics:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # Transfers run on one thread a device.
        self._totals: defaultdict[str, float] = defaultdict(float)

    def add(self, **amounts: float) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._totals[name] += amount

    def snapshot(self) -> dict[str, float]:
        with self._lock:
            return dict(self._totals)

    def since(self, earlier: dict[str, float]) -> dict[str, float]:
        """The totals that have moved since a snapshot, and by how much."""
        moved = {name: total - earlier.get(name, 0) for name, total in self.snapshot().items()}
        return {name: amount for name, amount in moved.items() if amount}
