"""Attributes a soak's wrong operations to as few devices and links as possible, and writes findings."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from xrt.harness.samples import Row
from xrt.results.tables import Finding
from xrt.stages.soak.disputes import COMPARISON
from xrt.stages.soak.work import LAP
from xrt.topology.wiring import Site
from xrt.wording import numbered, plural

_FEWEST_PEERS = 2  # With one peer, either device or the link could be at fault.
_MOST_NAMED = 2  # If a wrong collective reached more devices than this, none is named.
# These pass through many devices, so a wrong value shows only where it arrived.
_OF_ALL = ("all_reduce", COMPARISON)


@dataclass
class FaultCount:
    """Counts the wrong operations of one kind of work on one device, or in transfers to that device."""

    work: str
    device: int | None
    sender: int | None
    first_seconds: float  # Into the soak.
    wrong: int = 0
    replayed: int = 0
    recurred: int = 0

    @property
    def is_computed(self) -> bool:
        return self.device is not None and self.sender is None and self.work not in _OF_ALL


class Culprits:
    """`operations` counts what each device has done, by work."""

    def __init__(
        self, faults: Sequence[FaultCount], operations: Mapping[str, int], sites: Mapping[int, Site]
    ) -> None:
        self._faults, self._operations, self._sites = faults, operations, sites
        self.findings: list[Finding] = []
        self._verdicts: dict[tuple[int | None, str], str] = {}  # By the device and the work that failed.
        computing = sorted({at.device for at in faults if at.is_computed and at.device is not None})
        rest = [at for at in faults if at.device not in computing and at.sender not in computing]
        for device in computing:
            own = [at for at in faults if at.device == device and at.sender not in computing]
            self._accuse("corrupt_device", f"{self._named(device)} computes wrongly", own, device)
        self._accuse_links([at for at in rest if at.sender is not None])
        # A device or link that is already blamed would explain the remaining faults.
        if not self.findings:
            self._accuse_unplaced([at for at in rest if at.sender is None])

    def checks(self) -> Iterator[Row]:
        spoilt = {(at.device, at.work) for at in self._faults}
        for device, site in self._sites.items():
            for work in self._operations:
                detail = self._verdicts.get((device, work)) or self._verdicts.get((None, work))
                row = {"check": work, "host": site.host, "device": device, "passed": not detail}
                if not detail and spoilt & {(device, work), (None, work)}:
                    yield row | {
                        "passed": None,
                        "detail": "not judged, since another device's fault reached it",
                    }
                else:
                    yield row | {"detail": detail}

    def _accuse_links(self, faults: list[FaultCount]) -> None:
        while faults:
            peers = defaultdict(set)
            for at in faults:
                peers[at.device].add(at.sender)
                peers[at.sender].add(at.device)
            device = max(peers, key=lambda at: len(peers[at]))
            if len(peers[device]) < _FEWEST_PEERS:
                break
            own = [at for at in faults if device in (at.device, at.sender)]
            faults = [at for at in faults if at not in own]
            ways = {"sends": {at.device for at in own}, "receives": {at.sender for at in own}}
            verbs = " and ".join(way for way in ways if ways[way] - {device})
            among = f"with {plural(len(peers[device]), 'peer')}, though its arithmetic is right"
            self._accuse("corrupt_device", f"{self._named(device)} {verbs} wrongly {among}", own, device)
        for at in faults:
            words = f"the link from {self._named(at.sender)} to {self._named(at.device)} delivers wrongly"
            self._accuse("corrupt_link", f"{words}, though both compute rightly", [at], at.device, at.sender)

    def _accuse_unplaced(self, faults: Sequence[FaultCount]) -> None:
        if ties := [at for at in faults if at.device is None]:
            words = f"{numbered('device', list(self._sites))} differ, and it is not known which is right"
            self._accuse("corrupt_device", words, ties)
            return
        reached = sorted({at.device for at in faults if at.device is not None})
        why = "All arithmetic and all transfers between pairs were right, so the faulty link is not known"
        if len(reached) > min(_MOST_NAMED, len(self._sites) // 2):
            words = f"a collective delivers wrongly to {numbered('device', reached)}"
            self._accuse("corrupt_link", words, faults, why=why)
            return
        for device in reached:
            own = [at for at in faults if at.device == device]
            words = f"a collective delivers wrongly to {self._named(device)}"
            self._accuse("corrupt_link", words, own, device, why=why)

    def _accuse(
        self,
        kind: str,
        words: str,
        faults: Sequence[FaultCount],
        device: int | None = None,
        peer: int | None = None,
        why: str | None = None,
    ) -> None:
        counts: Counter[str] = Counter()
        for at in faults:
            # One wrong collective reaches several devices.
            counts[at.work] = (
                max(counts[at.work], at.wrong) if at.work in _OF_ALL else counts[at.work] + at.wrong
            )
        wrong, works = counts.total(), [work for work, _ in counts.most_common()]
        done, first = operations_done(self._operations), min(at.first_seconds for at in faults)
        lines = [
            f"{words}: {wrong:,} of {done:,} operations ({100 * wrong / done:.3g}%), in {', '.join(works)}",
            "; ".join(f"{work} {counts[work]:,} of {self._operations[work]:,}" for work in works),
            f"The first came {first:.0f} s into the soak. {_replays(faults)}",
            *([why] if why else []),
        ]
        host = None if device is None else self._sites[device].host
        self.findings.append(Finding(kind, "\n".join(lines), host, device, peer))
        self._verdicts |= {(at.device if device is None else device, at.work): lines[0] for at in faults}

    def _named(self, device: int | None) -> str:
        assert device is not None
        return named(device, self._sites[device])


def operations_done(operations: Mapping[str, int]) -> int:
    """Without the making of inputs and the comparing of results."""
    return sum(operations.get(work.name, 0) for work in LAP)


def named(device: int, site: Site) -> str:
    chip = f" (chip {','.join(map(str, site.coords))} of slice {site.slice})" if site.coords else ""
    return f"device {device} of host {site.host}{chip}"


def _replays(faults: Sequence[FaultCount]) -> str:
    replayed, recurred = sum(at.replayed for at in faults), sum(at.recurred for at in faults)
    if not replayed:
        return "None has been replayed yet."
    return f"Of {replayed:,} that were replayed with the same inputs, {recurred:,} came out wrong again."
