"""What feeds each output of a sharded function."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xrt.graph.nodes import Node
from xrt.stages.sharded import flow, primitives
from xrt.stages.sharded.flow import Labels

_SHARDED_DATA = "sharded data"
_BY_HAND = ("shard_map", "custom_partitioning")
_AS_WRITTEN = {
    "psum_invariant": "psum",
    "reduce_scatter": "psum_scatter",
    "all_gather_invariant": "all_gather",
}


@dataclass(frozen=True)
class Lineage:
    sources: Sequence[str]  # Collectives and `shard_map` calls with their lines, the nearest first.
    has_sharded_data: bool


def lineages(jaxpr: Any, are_sharded: Sequence[bool]) -> list[Lineage]:
    """`are_sharded` is of the inputs. If none is, the function must shard them itself, so all count."""
    graph = flow.opened(jaxpr, keeps=["custom_partitioning"])
    order = {node: position for position, node in enumerate(graph.walk())}
    given = {
        value: frozenset([_SHARDED_DATA])
        for value, is_sharded in zip(graph.inputs, are_sharded, strict=True)
        if is_sharded or not any(are_sharded)
    }

    def step(node: Node, inputs: Sequence[Labels]) -> Labels:
        return flow.NONE.union(*inputs, [node] if node.op in (*primitives.COLLECTIVES, *_BY_HAND) else [])

    def lineage(labels: Labels) -> Lineage:
        nodes = sorted(labels - {_SHARDED_DATA}, key=lambda node: (node.op in _BY_HAND, -order[node]))
        return Lineage(list(dict.fromkeys(map(_written, nodes))), _SHARDED_DATA in labels)

    labels = flow.follow(graph, given, step)
    return [lineage(labels[output]) for output in graph.outputs]


def _written(node: Node) -> str:
    over = f" over {', '.join(map(str, axes))}" if (axes := flow.axes_of(node)) else ""
    return f"{_AS_WRITTEN.get(node.op, node.op)}{over} at {node.source.place}"
