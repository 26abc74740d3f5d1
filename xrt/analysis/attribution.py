"""Explains slow readings by as few culprits as it can: hosts first, then devices, then single links."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from xrt.analysis.readings import Like, Unit
from xrt.results.tables import Finding

_FEWEST_PEERS = 2  # With one, either end or the link could be at fault.


@dataclass(frozen=True)
class Shortfall:
    """How the slow units of one comparison fell short."""

    like: Like
    yardstick: str  # Such as "the median".
    seconds: Mapping[Unit, tuple[float, float]]  # Each one's own, and the yardstick's.
    measurements: int

    def share(self, units: Collection[Unit]) -> str:
        own, due = self._medians(units)
        percent = f"{due / own:.0%}" if due / own >= 0.01 else "under 1%"
        return f"{percent} of {self.yardstick}"

    def figures(self, units: Collection[Unit]) -> str:
        own, due = map(self.like.rate, self._medians(units))
        times = "once" if self.measurements == 1 else f"{self.measurements} times"
        return f"({self.like}: {own} against {due}, measured {times})"

    def _medians(self, units: Collection[Unit]) -> tuple[float, float]:
        own, due = zip(*(self.seconds[unit] for unit in units), strict=True)
        return median(own), median(due)


def attribute(short: Shortfall, units: Collection[Unit]) -> list[Finding]:
    """`units` are all that were measured."""
    if not short.seconds:
        return []
    if len(units) > 1 and len(short.seconds) == len(units):
        words = f"the whole pod runs {short.like.op} at {short.share(units)} {short.figures(units)}"
        return [Finding("slow_pod", words)]
    is_links = next(iter(units)).peer is not None
    return list(_of_links(short, units) if is_links else _of_devices(short, units))


def _of_devices(short: Shortfall, units: Collection[Unit]) -> Iterator[Finding]:
    by_host = defaultdict(list)
    for unit in units:
        by_host[unit.host].append(unit)
    for host, own in sorted(by_host.items()):
        slow, runs = [unit for unit in own if unit in short.seconds], f"runs {short.like.op} at"
        if slow == own:
            where = f"on {_all_of(len(own), len(own), 'device')}"
            yield Finding(
                "slow_host", f"host {host} {runs} {short.share(own)} {where} {short.figures(own)}", host
            )
            continue
        for unit in slow:
            words = f"{_named(host, unit.device)} {runs} {short.share([unit])} {short.figures([unit])}"
            yield Finding("slow_device", words, host, unit.device)


def _of_links(short: Shortfall, units: Collection[Unit]) -> Iterator[Finding]:
    unexplained = set(short.seconds)
    for by_host in (True, False):
        sides = _sides(units, by_host)
        guilty: defaultdict[tuple[int, int | None], dict[str, list[Unit]]] = defaultdict(dict)
        # The clearest first, so that the peers of two slow senders do not look like slow receivers.
        for (owner, way), links in sorted(
            sides.items(), key=lambda side: -_slow_share(side[1], short.seconds)
        ):
            slow = [unit for unit in links if unit in short.seconds]
            if _slow_share(links, unexplained) > 0.5 and _peers(slow, way, by_host) >= _FEWEST_PEERS:
                guilty[owner][way] = slow
                unexplained -= set(links)
        for (host, device), ways in sorted(guilty.items()):
            clauses = [
                f"{way} at {short.share(slow)} {'to' if way == 'sends' else 'from'} "
                + _all_of(
                    _peers(slow, way, by_host), _peers(sides[(host, device), way], way, by_host), "peer"
                )
                for way, slow in sorted(ways.items(), reverse=True)
            ]
            figures = short.figures([unit for slow in ways.values() for unit in slow])
            words = f"{_named(host, device)} {' and '.join(clauses)} {figures}"
            yield Finding("slow_host" if by_host else "slow_device", words, host, device)
    for unit in sorted(unexplained):
        ends = f"from {_named(unit.peer_host, unit.peer)} to {_named(unit.host, unit.device)}"
        words = f"the link {ends} runs at {short.share([unit])} {short.figures([unit])}"
        yield Finding("slow_link", words, unit.host, unit.device, unit.peer)


def _sides(units: Collection[Unit], by_host: bool) -> dict[tuple[tuple[int, int | None], str], list[Unit]]:
    """The links that each host or device sends on, and those that it receives on."""
    sides = defaultdict(list)
    for unit in units:
        assert unit.peer_host is not None
        if not by_host or unit.host != unit.peer_host:
            sides[(unit.peer_host, None if by_host else unit.peer), "sends"].append(unit)
            sides[(unit.host, None if by_host else unit.device), "receives"].append(unit)
    return sides


def _slow_share(links: Sequence[Unit], slow: Collection[Unit]) -> float:
    return sum(unit in slow for unit in links) / len(links)


def _peers(links: Sequence[Unit], way: str, by_host: bool) -> int:
    far_ends = (unit[:2] if way == "sends" else unit[2:] for unit in links)
    return len({host if by_host else device for host, device in far_ends})


def _all_of(count: int, total: int, noun: str) -> str:
    if count < total:
        return f"{count} of {total} {noun}s"
    return {1: f"its one {noun}", 2: f"both {noun}s"}.get(total, f"all {total} {noun}s")


def _named(host: int | None, device: int | None) -> str:
    return f"host {host}" if device is None else f"device {device} of host {host}"
