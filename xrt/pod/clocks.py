"""How far each host's clock is ahead of the driver's."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

# An answer's time is known only to within its call, and a call lasts longer the more hosts it asks.
_ASKED_AT_ONCE = 8
_ROUNDS = 4


class Offset(NamedTuple):
    seconds: float
    error_seconds: float  # The truth is within this of it.


def offsets(hosts: Sequence[int], read: Callable[[Sequence[int]], Mapping[int, float]]) -> dict[int, Offset]:
    bounds: dict[int, list[tuple[float, float]]] = {host: [] for host in hosts}
    for first in list(range(0, len(hosts), _ASKED_AT_ONCE)) * _ROUNDS:
        sent, readings, received = time.time(), read(hosts[first : first + _ASKED_AT_ONCE]), time.time()
        for host, reading in readings.items():
            bounds[host].append((reading - received, reading - sent))
    return {host: _within(*min(own, key=lambda at: at[1] - at[0])) for host, own in bounds.items()}


def _within(least: float, most: float) -> Offset:
    """NTP usually keeps clocks closer than a call can tell, so one that may be right is left alone."""
    seconds = 0 if least <= 0 <= most else (least + most) / 2
    return Offset(seconds, max(most - seconds, seconds - least))
