"""What leaves the devices in a call, why, and at what cost."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from xrt.config.values import format_size
from xrt.dispatch.table import DEVICE, HOST
from xrt.graph import crossing
from xrt.graph.codegen import Code
from xrt.graph.collector import FALLBACK, UNSUPPORTED
from xrt.graph.markers import op_name
from xrt.graph.plan import Control, Partition, Slot
from xrt.graph.tracing import Traced
from xrt.wording import plural

_LISTED_OPS = 8
Path = Sequence[tuple[Control, int]]


@dataclass(frozen=True)
class PartitionInfo:
    ops: list[str]
    inputs: list[str]
    outputs: list[str]
    within: str | None  # The scan, while or cond that it is part of.


@dataclass(frozen=True)
class NodeInfo:
    op: str
    reason: str
    source: str
    code: str
    runs_on: str
    within: str | None


@dataclass(frozen=True)
class Crossing:
    """It happens `times` times in a call. If that depends on the data, it does so for each of `per`."""

    to: str
    what: str
    bytes: int
    times: int
    per: str | None


@dataclass(frozen=True, repr=False)
class Explanation:
    """Bytes are this host's. The totals leave out crossings that depend on the data."""

    target: str
    partitions: list[PartitionInfo]
    fallbacks: list[NodeInfo]
    unsupported: list[NodeInfo]
    crossings: list[Crossing]
    bytes_to_host: int
    bytes_to_device: int
    code: str

    @property
    def summary(self) -> str:
        counts: dict[str, list[Any]] = {
            "partition": self.partitions,
            "fallback": self.fallbacks,
            "unsupported node": self.unsupported,
        }
        return f"{', '.join(plural(len(found), noun) for noun, found in counts.items())} for {self.target}"

    def __repr__(self) -> str:
        sections = {
            "Partitions": [_partition_text(*numbered) for numbered in enumerate(self.partitions, start=1)],
            "Fallbacks, which must run on the host": _node_texts(self.fallbacks, sided=False),
            "Unsupported nodes, which run alone": _node_texts(self.unsupported, sided=True),
            "Bytes that cross": list(self._crossing_texts()),
        }
        texts = ["\n  ".join([title, *lines]) for title, lines in sections.items() if lines]
        return "\n\n".join([self.summary, *texts])

    def _crossing_texts(self) -> Iterator[str]:
        for per in dict.fromkeys([None, *(at.per for at in self.crossings)]):
            own = [at for at in self.crossings if at.per == per]
            down, up = (format_size(_total(own, side)) for side in (HOST, DEVICE))
            yield f"{f'and in each {per}' if per else 'in a call'}: {down} to the host, {up} to the devices"
            for at in own:
                times = f", {at.times} times" if at.times != 1 else ""
                yield f"    {format_size(at.bytes)} to the {at.to}{times}: {at.what}"


def explanation_of(traced: Traced, mode: str) -> Explanation:
    plan = traced.plan(mode)
    partitions, crossings = [], []
    nodes: dict[str, list[NodeInfo]] = {FALLBACK: [], UNSUPPORTED: []}
    for step, path in plan.walk():
        within = _name_of(*path[-1]) if path else None
        if isinstance(step, Slot):
            crossings.append(_crossing(step, path, traced))
        elif isinstance(step, Partition):
            ops, (inputs, outputs) = (
                [op_name(node.eqn) for node in step.nodes],
                (map(str, at) for at in (step.inputs, step.outputs)),
            )
            partitions.append(PartitionInfo(ops, list(inputs), list(outputs), within))
        elif (mark := traced.marks.of[step.node]).kind in nodes:
            nodes[mark.kind].append(
                NodeInfo(op_name(step.node.eqn), mark.reason, *step.node.source, mark.side, within)
            )
    certain = [at for at in crossings if at.per is None]
    return Explanation(
        traced.target,
        partitions,
        nodes[FALLBACK],
        nodes[UNSUPPORTED],
        crossings,
        _total(certain, HOST),
        _total(certain, DEVICE),
        Code(plan).source,
    )


def _crossing(slot: Slot, path: Path, traced: Traced) -> Crossing:
    value = slot.value
    size = crossing.size_bytes(value, traced.places.of(value) if slot.side == DEVICE else None)
    uncertain = max((at for at, (control, _) in enumerate(path) if control.node.op != "scan"), default=-1)
    times = math.prod(control.node.eqn.params["length"] for control, _ in path[uncertain + 1 :])
    per = _name_of(*path[uncertain]) if uncertain >= 0 else None
    return Crossing(slot.side, f"{value}, {value.name}", size, times, per)


def _name_of(control: Control, block: int) -> str:
    op = control.node.op
    part = f"run of branch {block}" if op == "cond" else "test" if (op, block) == ("while", 0) else "step"
    return f"{part} of the {op} at {control.node.source.place}"


def _total(crossings: Sequence[Crossing], side: str) -> int:
    return sum(at.bytes * at.times for at in crossings if at.to == side)


def _partition_text(number: int, partition: PartitionInfo) -> str:
    counts = Counter(partition.ops)
    listed = [op if count == 1 else f"{op} x{count}" for op, count in list(counts.items())[:_LISTED_OPS]]
    more = f" and {len(counts) - _LISTED_OPS} more kinds" if len(counts) > _LISTED_OPS else ""
    within = f", in each {partition.within}" if partition.within else ""
    return f"{number}. {plural(len(partition.ops), 'op')}{within}: {', '.join(listed)}{more}"


def _node_texts(nodes: Sequence[NodeInfo], sided: bool) -> list[str]:
    """One line of code often makes several nodes."""
    lines = []
    for source, code in dict.fromkeys((node.source, node.code) for node in nodes):
        lines.append(f"{source}: {code}".removesuffix(": "))
        for node in nodes:
            if node.source == source:
                lines.append(f"    {node.op}{f', on the {node.runs_on}' if sided else ''}: {node.reason}")
    return lines
