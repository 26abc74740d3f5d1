"""Decides which nodes stay out of partitions, and why.

A fallback must run on the host. An unsupported node cannot stand at a partition's boundary, since one of its
arrays is not a device value; it runs alone, on either side.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from xrt.dispatch.table import DEVICE, HOST
from xrt.graph import equations, markers
from xrt.graph.nodes import Graph, Node, Value
from xrt.graph.support import Support
from xrt.runtime.errors import ProgramError

FUSED, FALLBACK, UNSUPPORTED, CONTROL = "fused", "fallback", "unsupported", "control"


@dataclass(frozen=True)
class Mark:
    kind: str
    side: str = DEVICE
    reason: str = ""
    is_forced: bool = False  # The target cannot run it, as opposed to its arrays being on the host.


class Marks:
    """`moved` are `to_host` nodes to pass over, and `built` the constructors that run on the host."""

    def __init__(
        self,
        graph: Graph,
        support: Support,
        resident: Collection[Value],
        moved: Collection[Node] = (),
        built: Collection[Node] = (),
    ) -> None:
        self._support, self._moved, self._built = support, moved, built
        self._resident = set(resident)
        self._from_unsupported: dict[Value, Node] = {}
        self.of = {node: self._mark(node) for node in graph.walk()}

    def is_device_value(self, value: Value) -> bool:
        return value not in self._resident and not self._support.excludes(value.aval)

    def _mark(self, node: Node) -> Mark:
        if node.blocks:
            return Mark(CONTROL)
        if why := self._support.why_fallback(node.eqn):
            return _on_host(node, Mark(FALLBACK, HOST, why, is_forced=True))
        if mark := self._unsupported(node):
            self._from_unsupported |= dict.fromkeys(node.outputs, node)
            return mark
        for value in node.reads:
            if source := self._from_unsupported.get(value):
                return Mark(
                    UNSUPPORTED,
                    DEVICE,
                    f"it reads the result of the unsupported {markers.op_name(source.eqn)}",
                )
        return Mark(FUSED)

    def _unsupported(self, node: Node) -> Mark | None:
        hosted = [value for value in node.reads if value in self._resident]
        is_sent = markers.is_to_host(node.eqn) and node not in self._moved
        stays = bool(hosted) and len(hosted) == len(node.reads) and not equations.needs_mesh(node.eqn)
        if is_host_work := is_sent or stays or node in self._built:
            self._resident.update(node.outputs)
        for role, values in (("its result", node.outputs), ("an argument", node.reads)):
            for value in values:
                if self._support.excludes(value.aval):
                    why = f"{role} is {value.aval.dtype}, which {self._support.target} excludes"
                    return _on_host(node, Mark(UNSUPPORTED, HOST, why, is_forced=not is_host_work))
        if hosted:
            return Mark(UNSUPPORTED, HOST if is_host_work else DEVICE, f"{hosted[0].name} is a host array")
        return Mark(UNSUPPORTED, HOST, "its result is a host array") if is_host_work else None


def _on_host(node: Node, mark: Mark) -> Mark:
    if node.op not in equations.PLACEMENTS and equations.needs_mesh(node.eqn):
        raise ProgramError(
            f"{node.op} at {node.source.place} must go to the host, since {mark.reason}, but it also needs "
            "the mesh. Move the part that needs the host out of the shard_map or other sharded code."
        )
    return mark


def collect(graph: Graph, support: Support, resident: Collection[Value]) -> Marks:
    """A host constructor moves to the devices if nothing on the host needs its array."""
    marks, nodes = Marks(graph, support, resident), list(graph.walk())
    constructed = constructors(nodes, [node for node in nodes if marks.of[node].kind in (FALLBACK, CONTROL)])
    sent = {node for node in constructed if markers.is_to_host(node.eqn)}
    if not sent:
        return marks
    needed, readers = set(graph.outputs), defaultdict(list)
    for node in reversed(nodes):
        mark = marks.of[node]
        is_rooted = mark.is_forced or node not in constructed or needed.intersection(node.outputs)
        if mark.side == HOST and is_rooted:
            needed.update(node.reads)
        for value in (*node.reads, *(value for block in node.blocks for value in block.outputs)):
            readers[value].append(node)
    built = {node for node in sent if needed.intersection(node.outputs)}
    moved = sent - built
    for node in reversed(nodes):
        users = {user for value in node.outputs for user in readers[value]}
        if (
            node in constructed
            and node not in moved
            and users <= built
            and not {*node.outputs} & {*graph.outputs}
        ):
            built.add(node)
    return Marks(graph, support, resident, moved, built)


def constructors(nodes: list[Node], never: Collection[Node] = ()) -> set[Node]:
    """The nodes that make arrays from constants alone."""
    found, made, barred = set(), set[Value](), set(never)
    for node in nodes:
        if not node.has_effects and node not in barred and made.issuperset(node.reads):
            found.add(node)
            made.update(node.outputs)
    return found
