"""Compares the copies of a shard with each other, across hosts. Only digests travel, and one value."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xrt.harness.agreement import digest
from xrt.harness.arrays import origin_of
from xrt.harness.compare import global_index
from xrt.runtime.shardings import Index
from xrt.sharded.bits import raw
from xrt.topology.group import Group

_CUTS = 64


@dataclass(frozen=True)
class Replica:
    array: str
    part: Index
    device: int
    values: np.ndarray

    @property
    def key(self) -> str:
        return f"{self.array} {self.part}"


@dataclass
class _Dispute:
    key: str
    odd: int
    usual: int
    has_majority: bool
    stop: int
    start: int = 0  # The first difference lies between these positions.


def odd_replicas(group: Group, own: Sequence[Replica]) -> dict[tuple[int, str], str]:
    """How each of this host's odd copies differs, by device and array. Every host of the group calls it."""
    said = [[at.key, at.device, digest(raw(at.values)), at.values.size] for at in own]
    every = [_Dispute(*fields) for fields in group.host_reduce(said, _find_disputes)]
    if not every:
        return {}
    held = {(at.key, at.device): at for at in own}
    disputes = list({at.odd: at for at in reversed(every)}.values())  # Only a device's first is located.
    while any(dispute.stop - dispute.start > 1 for dispute in disputes):
        _narrow(group, disputes, held)
    values = [
        [number, str(held[at.key, at.usual].values.flat[at.start])]
        for number, at in enumerate(disputes)
        if (at.key, at.usual) in held
    ]
    usual = dict(group.host_reduce(values, lambda hosts: [pair for host in hosts for pair in host]))
    places = {(at.key, at.odd): usual[number] for number, at in enumerate(disputes)}
    return {
        (dispute.odd, copy.array): _described(dispute, copy, places.get((dispute.key, dispute.odd)), group)
        for dispute in every
        if (copy := held.get((dispute.key, dispute.odd)))
    }


def _find_disputes(hosts: list[Any]) -> list[Any]:
    """One for each copy outside the majority. Without a majority, every copy is outside it."""
    copies: defaultdict[tuple[str, int], defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for key, device, bits, size in (entry for host in hosts for entry in host):
        copies[key, size][bits].append(device)
    disputes = []
    for (key, size), by_bits in copies.items():
        largest, *others = sorted(by_bits.values(), key=len, reverse=True)
        has_majority = not others or len(largest) > len(others[0])
        rivals = [(camp, largest) for camp in others] + ([] if has_majority else [(largest, others[0])])
        for camp, rival in rivals:
            disputes += [[key, device, min(rival), has_majority, size] for device in camp]
    return disputes


def _narrow(group: Group, disputes: Sequence[_Dispute], held: Mapping[tuple[str, int], Replica]) -> None:
    """Both sides cut their span alike, and the first cut whose digests differ is the new span."""

    def edges(dispute: _Dispute) -> list[int]:
        return [dispute.start + (dispute.stop - dispute.start) * cut // _CUTS for cut in range(_CUTS + 1)]

    def first_differing_cuts(hosts: list[Any]) -> list[int]:
        sides = defaultdict(list)
        for number, digests in (entry for host in hosts for entry in host):
            sides[number].append(digests)
        return [int(np.not_equal(*sides[number]).argmax()) for number in range(len(disputes))]

    said = [
        [number, [digest(raw(cut)) for cut in np.split(replica.values.reshape(-1), edges(dispute))[1:-1]]]
        for number, dispute in enumerate(disputes)
        for device in (dispute.odd, dispute.usual)
        if (replica := held.get((dispute.key, device)))
    ]
    for dispute, cut in zip(disputes, group.host_reduce(said, first_differing_cuts), strict=True):
        dispute.start, dispute.stop = edges(dispute)[cut : cut + 2]


def _described(dispute: _Dispute, own: Replica, usual: str | None, group: Group) -> str:
    index = global_index(dispute.start, own.values.shape, origin_of(own.part))
    other = f"host {group.wiring.sites[dispute.usual].host}, device {dispute.usual}"
    doubt = "" if dispute.has_majority else ", and no majority says which is right"
    place = f"; at {index} expected {usual}, found {own.values.flat[dispute.start]!s}" if usual else ""
    return f"differs from its replica on {other}{doubt}{place}"
