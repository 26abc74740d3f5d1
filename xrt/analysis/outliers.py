"""Finds the devices and links that are slower than their like. docs/acceptance.md gives the method."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from xrt.analysis.readings import Unit

FEWEST_HOSTS = 3
_FEWEST_PEERS = 2
_FALSE_ALARMS = 0.002  # Of one comparison, over all its units.
# However few and scattered the peers are, half their rate is too slow.
_ALWAYS_SLOW = math.log(2)
_TRIM_SIGMAS = 4
_MAD_TO_SIGMA = 1.4826


@dataclass(frozen=True)
class Outliers:
    slow: dict[Unit, float]  # With the median seconds of its peers.
    has_judged: bool  # Any unit at all.
    has_judged_hosts: bool


@dataclass(frozen=True)
class _Peers:
    """In the logarithm of seconds, where noise is symmetric and a share is a distance."""

    median: float
    margin: float

    @classmethod
    def of(cls, logs: np.ndarray, candidates: int, least_margin: float) -> "_Peers | None":
        if len(logs) < _FEWEST_PEERS:
            return None
        median = float(np.median(logs))
        gaps = np.abs(logs - median)
        # Another bad host among the peers must not widen the margin.
        sound = logs[gaps <= max(least_margin, _TRIM_SIGMAS * _MAD_TO_SIGMA * float(np.median(gaps)))]
        from scipy.special import stdtrit  # Not at the top, where every run would wait for it.

        quantile = -stdtrit(len(sound) - 1, _FALSE_ALARMS / candidates)
        scatter = quantile * float(np.std(sound, ddof=1)) * math.sqrt(1 + 1 / len(sound))
        return cls(median, max(least_margin, min(scatter, _ALWAYS_SLOW)))


def compare(samples: Mapping[Unit, np.ndarray], tolerance: float) -> Outliers:
    """`tolerance` is the share of the peers' rate that a unit may always lack."""
    least_margin, units = -math.log1p(-tolerance), list(samples)
    logs = np.log([np.median(samples[unit]) for unit in units])
    has_hosts = len({host for unit in units for host in (unit.host, unit.peer_host)} - {None}) >= FEWEST_HOSTS
    peers = _peers_of_each(units, logs, has_hosts, least_margin)
    own = dict(zip(units, logs, strict=True))
    slow = {unit for unit in peers if own[unit] - peers[unit].median > peers[unit].margin}
    if has_hosts:
        slow |= _of_slow_hosts(own, lambda unit: unit.host, least_margin)
        slow |= _of_slow_hosts(own, lambda unit: unit.peer_host, least_margin)
    # A unit that is often as quick as its peers was disturbed, and is not slow.
    steady = {
        unit: math.exp(peers[unit].median)
        for unit in sorted(slow & peers.keys())
        if math.log(np.quantile(samples[unit], 0.25)) - peers[unit].median > least_margin / 2
    }
    return Outliers(steady, bool(peers), bool(peers) and has_hosts)


def _peers_of_each(
    units: list[Unit], logs: np.ndarray, has_hosts: bool, least_margin: float
) -> dict[Unit, _Peers]:
    """A unit's peers have no end in common with it, so a bad host or chip is never its own yardstick."""

    def ends(unit: Unit) -> tuple[int, int]:
        own, other = (unit.host, unit.peer_host) if has_hosts else (unit.device, unit.peer)
        return own, own if other is None else other

    all_ends, hosts = np.array(list(map(ends, units))), np.array([unit.host for unit in units])
    without: dict[int, _Peers | None] = {}
    for end in np.unique(all_ends).tolist():
        touches = (all_ends == end).any(axis=1)
        others = ~touches
        if not has_hosts and units[0].peer is None:  # Of two hosts, either could be the odd one.
            others &= hosts == hosts[touches][0]
        without[end] = _Peers.of(logs[others], len(units), least_margin)
    found = {unit: list(filter(None, (without[end] for end in ends(unit)))) for unit in units}
    return {unit: min(each, key=lambda peers: peers.median) for unit, each in found.items() if each}


def _of_slow_hosts(
    logs: Mapping[Unit, float], host_of: Callable[[Unit], int | None], least_margin: float
) -> set[Unit]:
    """By each host's quickest unit. That finds a host whose units are each just within the margin."""
    members = defaultdict(list)
    for unit in logs:
        if host_of(unit) is not None and unit.host != unit.peer_host:
            members[host_of(unit)].append(unit)
    quickest = np.array([min(logs[unit] for unit in own) for own in members.values()])
    slow = set()
    for position, own in enumerate(members.values()):
        peers = _Peers.of(np.delete(quickest, position), len(members), least_margin)
        if peers and quickest[position] - peers.median > peers.margin:
            slow.update(own)
    return slow
