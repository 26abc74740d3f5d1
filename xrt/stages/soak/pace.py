"""Finds the devices that slow down as a soak goes on. docs/soak.md gives the method."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from xrt.results.tables import Finding
from xrt.stages.soak.culprits import named
from xrt.stages.soak.work import LAP
from xrt.topology.wiring import Site

EARLY_LAPS = 6  # A chip warms up within a minute or two, however long the soak is.
_FEWEST_ROUNDS = 3  # At either end.
_FEWEST_SECONDS = 5  # Of the rounds that are judged. In less, a host's hiccup is as long as a round.
_SIGMAS = 6
_MAD_TO_SIGMA, _MEDIANS_ERROR = 1.4826, 1.25
# A collective's time is mostly waiting.
_OWN_WORK = {work.name: place for place, work in enumerate(LAP) if not work.is_collective}


@dataclass(frozen=True)
class Drift:
    """The change in each device's log seconds, from the first rounds to the last."""

    own: np.ndarray
    relative: np.ndarray  # To the other devices in the same round, which removes what disturbs them all.
    at_least: np.ndarray  # The same, by the quickest quarter of the last rounds.
    noise: float  # The most that chance gives `relative`.

    @classmethod
    def of(cls, logs: np.ndarray, laps: np.ndarray, lengths: np.ndarray) -> Self | None:
        """A row for each round. A slow device lengthens the rounds, so the last are chosen by time."""
        early = max(_FEWEST_ROUNDS, min(len(logs) // 4, int((laps <= EARLY_LAPS).sum())))
        late = max(_FEWEST_ROUNDS, int((lengths.cumsum() > 3 / 4 * lengths.sum()).sum()))
        if early + late > len(logs):
            return None
        # Of two middle devices the quicker is the yardstick, so that half of a pod can be slow.
        beside = logs - np.quantile(logs, 0.5, axis=1, keepdims=True, method="lower")
        usual = np.median(beside[:early], axis=0)
        sigma = _MAD_TO_SIGMA * float(np.median(abs(np.diff(beside, axis=0)))) / math.sqrt(2)
        return cls(
            np.median(logs[-late:], axis=0) - np.median(logs[:early], axis=0),
            np.median(beside[-late:], axis=0) - usual,
            np.quantile(beside[-late:], 0.25, axis=0) - usual,
            _SIGMAS * _MEDIANS_ERROR * sigma * math.sqrt(1 / early + 1 / late),
        )


class Pace:
    def __init__(self, timings: pa.Table, sites: Mapping[int, Site]) -> None:
        self._sites, self._drifts = sites, dict[str, Drift]()
        places = np.array([_OWN_WORK.get(op, -1) for op in timings["op"].to_pylist()], int)
        laps, devices, seconds, repeats = (
            timings[name].to_numpy() for name in ("iteration", "device", "seconds", "repeats")
        )
        order = np.lexsort((devices, places, laps))
        rounds = order[places[order] >= 0].reshape(-1, len(sites))
        logs, lengths = np.log(seconds[rounds]), (seconds * repeats)[rounds].max(axis=1)
        places, laps = places[rounds[:, 0]], laps[rounds[:, 0]]
        for place in np.unique(places):
            logs[places == place] -= np.median(logs[places == place][0])
        kinds = np.array([LAP[place].kind for place in places])
        chosen = {f"{kind} work": kinds == kind for kind in dict.fromkeys(kinds)} | {"its work": places >= 0}
        for what, own in chosen.items() if lengths.sum() >= _FEWEST_SECONDS else ():
            if drift := Drift.of(logs[own], laps[own], lengths[own]):
                self._drifts[what] = drift

    def findings(self, tolerance: float) -> Iterator[Finding]:
        numbers = sorted(self._sites)
        slowed: dict[int, tuple[float, str]] = {}
        for what, drift in self._drifts.items():
            margin = max(-math.log1p(-tolerance), drift.noise)
            is_slowed = (drift.relative > margin) & (drift.own > margin / 2) & (drift.at_least > margin / 2)
            for at in np.flatnonzero(is_slowed):
                own, peers = math.exp(-drift.own[at]), math.exp(drift.relative[at] - drift.own[at])
                words = (
                    f"slowed down during the soak: it ended {what} at {own:.0%} of its first rate, "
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
        if "its work" not in self._drifts:
            return "The soak was too short to show whether a device slows down."
        share = math.exp(-np.median(self._drifts["its work"].own))
        return f"The median device ended at {share:.0%} of its first rate."
