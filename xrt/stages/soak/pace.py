"""Finds the devices that slow down as a soak goes on. docs/soak.md gives the method."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xrt.results.tables import Finding
from xrt.stages.soak.culprits import named
from xrt.stages.soak.work import LAP
from xrt.topology.wiring import Site

EARLY_LAPS = 6  # A chip warms up within a minute or two, however long the soak is.
_FEWEST_SAMPLES = 4  # At either end.


@dataclass(frozen=True)
class Drift:
    """Of one kind of work. In the logarithm of seconds, by device, from the first laps to the last."""

    own: np.ndarray
    relative: np.ndarray  # To the other devices in the same round, which removes what disturbs them all.
    at_least: np.ndarray  # The same, by the quickest quarter of the last samples.


class Pace:
    def __init__(self, timings: pa.Table, sites: Mapping[int, Site]) -> None:
        self._sites, by_kind = sites, dict[str, list[tuple[np.ndarray, np.ndarray]]]()
        for work in (at for at in LAP if not at.is_collective):  # A collective's time is mostly waiting.
            rows = timings.filter(pc.field("op") == work.name)
            rows = rows.sort_by([("iteration", "ascending"), ("device", "ascending")])
            logs = np.log(rows["seconds"].to_numpy()).reshape(-1, len(sites))
            if third := len(logs) // 3:
                start = np.median(early := logs[: min(third, EARLY_LAPS)])
                by_kind.setdefault(work.kind, []).append((early - start, logs[-third:] - start))
        ends = {kind: [np.concatenate(at) for at in zip(*own, strict=True)] for kind, own in by_kind.items()}
        self._drifts = {kind: _drift(*own) for kind, own in ends.items() if len(own[0]) >= _FEWEST_SAMPLES}

    def findings(self, tolerance: float) -> Iterator[Finding]:
        margin, numbers = -math.log1p(-tolerance), sorted(self._sites)
        slowed: dict[int, tuple[float, str]] = {}
        for kind, drift in self._drifts.items():
            is_slowed = (drift.relative > margin) & (drift.own > margin / 2) & (drift.at_least > margin / 2)
            for at in np.flatnonzero(is_slowed):
                own, peers = math.exp(-drift.own[at]), math.exp(drift.relative[at] - drift.own[at])
                words = (
                    f"slowed down during the soak: it ended {kind} work at {own:.0%} of its first rate, "
                    f"and its peers at {peers:.0%} of theirs"
                )
                slowed[numbers[at]] = max(slowed.get(numbers[at], (0, "")), (drift.relative[at], words))
        for host in sorted({self._sites[device].host for device in slowed}):
            held = [device for device in numbers if self._sites[device].host == host]
            if len(held) > 1 and slowed.keys() >= set(held):
                yield Finding("slow_host", f"host {host} {min(slowed[at] for at in held)[1]}", host)
                continue
            for device in (at for at in held if at in slowed):
                message = f"{named(device, self._sites[device])} {slowed[device][1]}"
                yield Finding("slow_device", message, host, device)

    def __str__(self) -> str:
        if not self._drifts:
            return "It was too short to show whether a device slows down."
        shares = (f"{kind} at {math.exp(-np.median(at.own)):.0%}" for kind, at in self._drifts.items())
        return f"The median device ended {', '.join(shares)} of its first rate."


def _drift(early: np.ndarray, late: np.ndarray) -> Drift:
    # Of two middle devices the quicker is the yardstick, so that half of a pod can be slow.
    before, after = (at - np.quantile(at, 0.5, axis=1, keepdims=True, method="lower") for at in (early, late))
    usual = np.median(before, axis=0)
    return Drift(
        np.median(late, axis=0) - np.median(early, axis=0),
        np.median(after, axis=0) - usual,
        np.quantile(after, 0.25, axis=0) - usual,
    )
