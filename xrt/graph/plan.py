"""The steps of a call, with every crossing between the host and the devices made explicit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xrt.dispatch.table import DEVICE, HOST
from xrt.graph.collector import FUSED, Marks
from xrt.graph.crossing import can_cross, check_crosses
from xrt.graph.nodes import Graph, Node, Value
from xrt.graph.partitioner import schedule
from xrt.runtime import unstable


class Slot(NamedTuple):
    """A value's copy on one side. As a step, it is the crossing that makes that copy."""

    value: Value
    side: str


@dataclass(eq=False)
class Partition:
    nodes: list[Node]
    inputs: list[Value]
    outputs: list[Value]
    jaxpr: Any = None  # Of a function that is one partition. It still has what inlining drops, such as remat.


@dataclass(eq=False)
class Call:
    node: Node
    side: str


@dataclass(eq=False)
class Region:
    inputs: list[Slot]
    steps: list["Step"] = field(default_factory=list)
    outputs: list[Slot] = field(default_factory=list)

    def walk(self, path: tuple[tuple["Control", int], ...] = ()) -> Iterator[tuple["Step", Any]]:
        """Every step, with the blocks that it is in."""
        for step in self.steps:
            yield step, path
            if not isinstance(step, Control):
                continue
            for number, block in enumerate(step.blocks):
                yield from block.walk((*path, (step, number)))


@dataclass(eq=False)
class Control:
    """A scan, while or cond that the host steers."""

    node: Node
    inputs: list[Slot]
    blocks: list[Region]
    outputs: list[Slot]


Step = Slot | Partition | Call | Control


@dataclass(eq=False)
class _Scope:
    block: Region
    own: set[Value]
    parent: "_Scope | None"
    is_loop: bool
    present: set[Slot]

    def has(self, slot: Slot) -> bool:
        return slot in self.present or (self.parent is not None and self.parent.has(slot))

    def fetch(self, value: Value, side: str) -> Slot:
        """What a loop only reads crosses once, before it."""
        check_crosses(value)
        slot = Slot(value, side)
        if self.has(slot) or (value.is_constant and side == HOST):
            return slot
        if self.parent and self.is_loop and value not in self.own:
            return self.parent.fetch(value, side)
        self.add(slot, [slot])
        return slot

    def add(self, step: Step, gives: Sequence[Slot]) -> None:
        self.block.steps.append(step)
        self.present.update(gives)


class StepPlanner:
    """With `fuses` off, each node runs alone. With `exposes` on, a partition returns all that it computes."""

    def __init__(self, marks: Marks, fuses: bool = True, exposes: bool = False) -> None:
        self._marks, self._exposes = marks, exposes
        self._fused = {node for node, mark in marks.of.items() if fuses and mark.kind == FUSED}
        self._born: dict[Value, str] = {}
        for node, mark in marks.of.items():
            sides = self._result_sides(node) if node.blocks else [mark.side] * len(node.outputs)
            self._born.update(zip(node.outputs, sides, strict=True))

    def plan(self, graph: Graph, sides: Sequence[str], jaxpr: Any) -> Region:
        returned = list(map(self._proper_side, graph.outputs))
        is_whole = graph.nodes and self._fused.issuperset(graph.nodes) and HOST not in returned
        takes_all = all(map(self._marks.is_device_value, graph.inputs))
        whole = [Partition(graph.nodes, graph.inputs, graph.outputs, jaxpr)]
        uses_jaxpr = is_whole and takes_all and not self._exposes
        return self._block(graph, sides, returned, None, steps=whole if uses_jaxpr else None)

    def _proper_side(self, value: Value) -> str:
        return DEVICE if self._marks.is_device_value(value) else HOST

    def _result_sides(self, node: Node) -> list[str]:
        """A result of control flow stays on the host if it is always made there."""
        blocks = node.blocks if node.op == "cond" else node.blocks[-1:]
        return [
            HOST if all(self._born.get(at, self._proper_side(at)) == HOST for at in each) else DEVICE
            for each in zip(*(block.outputs for block in blocks), strict=True)
        ]

    def _block(
        self,
        graph: Graph,
        takes: Sequence[str],
        gives: Sequence[str],
        parent: _Scope | None,
        is_loop: bool = False,
        steps: Sequence[Node | Partition] | None = None,
    ) -> Region:
        block = Region(list(map(Slot, graph.inputs, takes)))
        scope = _Scope(block, graph.own, parent, is_loop, set(block.inputs))
        for step in steps or self._steps(graph):
            if isinstance(step, Node) and step.blocks:
                control = self._control(step, scope)
                scope.add(control, control.outputs)
                continue
            side = self._marks.of[step].side if isinstance(step, Node) else DEVICE
            for value in step.inputs:
                scope.fetch(value, side)
            scope.add(
                Call(step, side) if isinstance(step, Node) else step, [Slot(at, side) for at in step.outputs]
            )
        block.outputs = list(map(scope.fetch, graph.outputs, gives))
        return block

    def _steps(self, graph: Graph) -> list[Node | Partition]:
        steps: list[Node | Partition] = []
        read_later = set(graph.outputs)
        for step in reversed(schedule(graph.nodes, self._fused)):
            if isinstance(step, Node):
                steps.append(step)
                read_later.update(step.reads)
                continue
            made = dict.fromkeys(value for node in step for value in node.outputs)
            inputs = list(dict.fromkeys(value for node in step for value in node.reads if value not in made))
            outputs = [at for at in made if at in read_later or (self._exposes and can_cross(at))]
            steps += [Partition(step, inputs, outputs)] if outputs else []
            read_later.update(inputs)
        return steps[::-1]

    def _control(self, node: Node, scope: _Scope) -> Control:
        gives = [self._born[value] for value in node.outputs]
        if node.op == "cond":
            takes = [HOST]
            blocks = [self._block(branch, [], gives, scope) for branch in node.blocks]
        elif node.op == "while":
            takes = gives
            blocks = [
                self._block(block, takes, results, scope, is_loop=True)
                for block, results in zip(node.blocks, ([HOST], gives), strict=True)
            ]
        else:
            (body,), (_, carried) = node.blocks, unstable.scan_counts(node.eqn.params)
            takes = [*gives[:carried], *(self._side_read(value, body) for value in body.inputs[carried:])]
            blocks = [self._block(body, takes, gives, scope, is_loop=True)]
        return Control(
            node, list(map(scope.fetch, node.inputs, takes)), blocks, list(map(Slot, node.outputs, gives))
        )

    def _side_read(self, value: Value, body: Graph) -> str:
        sides = {self._marks.of[node].side for node in body.nodes if value in node.reads}
        return HOST if sides == {HOST} else self._proper_side(value)
