"""What feeds each output of a sharded function."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from xrt.graph.nodes import Node
from xrt.sharded import flow, primitives
from xrt.sharded.flow import Labels

_SHARDED_DATA, _BFLOAT16 = "sharded data", "bfloat16"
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
    has_bfloat16: bool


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
        is_source = node.op in _BY_HAND or (node.op in primitives.COLLECTIVES and flow.axes_of(node))
        is_short = node.op == "reduce_precision" or any(
            flow.dtype_of(at) == jnp.bfloat16 for at in node.outputs
        )
        return flow.NONE.union(
            *inputs, [node] if is_source else [], [_BFLOAT16] * (is_short and not node.blocks)
        )

    def lineage(labels: Labels) -> Lineage:
        nodes = sorted(
            labels - {_SHARDED_DATA, _BFLOAT16}, key=lambda node: (node.op in _BY_HAND, -order[node])
        )
        return Lineage(
            list(dict.fromkeys(map(_written, nodes))), _SHARDED_DATA in labels, _BFLOAT16 in labels
        )

    labels = flow.follow(graph, given, step)
    return [lineage(labels[output]) for output in graph.outputs]


def _written(node: Node) -> str:
    over = f" over {', '.join(map(str, axes))}" if (axes := flow.axes_of(node)) else ""
    return f"{_AS_WRITTEN.get(node.op, node.op)}{over} at {node.source.place}"
