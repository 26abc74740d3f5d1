"""Cuts a graph into the fewest partitions that leave no cycle."""

import itertools
from collections.abc import Collection, Sequence

from xrt.graph.collector import constructors
from xrt.graph.nodes import Node


def schedule(nodes: Sequence[Node], fused: Collection[Node]) -> list[Node | list[Node]]:
    """In order of execution. A list is a partition, and any other node runs alone.

    Stages alternate between outside (even) and partition (odd), and a node takes the earliest of its kind.
    So the last partition ends a path that enters that many, and no cut can have fewer.
    """
    producers = {value: node for node in nodes for value in node.outputs}
    stages: dict[Node, int] = {}
    last_effect = 0
    for node in nodes:
        before = [stages[producers[value]] for value in node.reads if value in producers]
        earliest = max([*before, last_effect if node.has_effects else 0])
        stages[node] = earliest + (earliest + (node in fused)) % 2
        if node.has_effects:
            last_effect = stages[node]
    _sink_constructors(nodes, fused, stages)
    steps: list[Node | list[Node]] = []
    for stage, group in itertools.groupby(sorted(nodes, key=stages.__getitem__), stages.__getitem__):
        members = list(group)
        steps += [members] if stage % 2 else members
    return steps


def _sink_constructors(nodes: Sequence[Node], fused: Collection[Node], stages: dict[Node, int]) -> None:
    """Beside its first reader, the compiler need never hold such an array whole."""
    movable = constructors(list(nodes), [node for node in nodes if node not in fused])
    first_read: dict[object, int] = {}
    for node in reversed(nodes):
        if node in movable and (reads := [first_read[at] for at in node.outputs if at in first_read]):
            stages[node] = min(reads) - (min(reads) + 1) % 2
        for value in node.reads:
            first_read[value] = min(stages[node], first_read.get(value, stages[node]))
