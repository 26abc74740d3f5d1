"""What feeds each output of a sharded function."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from xrt.graph.nodes import Graph, Node
from xrt.sharded import flow, primitives
from xrt.sharded.flow import Labels
from xrt.sharded.specs import axes_in

_SHARDED_DATA, _BATCH, _BFLOAT16 = "sharded data", "batch", "bfloat16"
_BY_HAND = ("shard_map", "custom_partitioning")
_AS_WRITTEN = {
    "psum_invariant": "psum",
    "reduce_scatter": "psum_scatter",
    "all_gather_invariant": "all_gather",
}


@dataclass(frozen=True)
class Lineage:
    sources: Sequence[str]  # Collectives and `shard_map` calls with their lines, the nearest first.
    axes: frozenset[Any]  # Of those collectives.
    has_sharded_data: bool
    has_batch: bool  # An input that is no state.
    has_bfloat16: bool
    draws_by_shard: bool  # Its random numbers follow from the shards' shapes or places, and so from the mesh.


def lineages(jaxpr: Any, are_sharded: Sequence[bool], are_state: Sequence[bool]) -> list[Lineage]:
    """`are_sharded` is of the inputs. If none is, the function must shard them itself, so all count."""
    graph = flow.opened(jaxpr, keeps=["custom_partitioning"])
    draws = dict(_draws_by_shard(graph))
    order = {node: position for position, node in enumerate(graph.walk())}
    given = {
        value: frozenset([_SHARDED_DATA] * (is_sharded or not any(are_sharded)) + [_BATCH] * (not is_state))
        for value, is_sharded, is_state in zip(graph.inputs, are_sharded, are_state, strict=True)
    }

    def step(node: Node, inputs: Sequence[Labels]) -> Labels:
        is_source = (
            node.op in _BY_HAND or node in draws or (node.op in primitives.COLLECTIVES and flow.axes_of(node))
        )
        is_short = node.op == "reduce_precision" or any(
            flow.dtype_of(at) == jnp.bfloat16 for at in node.outputs
        )
        return flow.NONE.union(
            *inputs, [node] if is_source else [], [_BFLOAT16] * (is_short and not node.blocks)
        )

    def lineage(labels: Labels) -> Lineage:
        nodes = sorted(
            labels - {_SHARDED_DATA, _BATCH, _BFLOAT16}, key=lambda node: (node.op in _BY_HAND, -order[node])
        )
        alike = [
            f"random numbers at {node.source.place}, from the same key on every shard along {', '.join(axes)}"
            for node in nodes
            if (axes := draws.get(node))
        ]
        sources = dict.fromkeys([*alike, *(_written(node) for node in nodes if node not in draws)])
        return Lineage(
            list(sources),
            frozenset(at for node in nodes for at in flow.axes_of(node)),
            _SHARDED_DATA in labels,
            _BATCH in labels,
            _BFLOAT16 in labels,
            not labels.isdisjoint(draws),
        )

    labels = flow.follow(graph, given, step)
    return [lineage(labels[output]) for output in graph.outputs]


def _draws_by_shard(graph: Graph) -> Iterator[tuple[Node, list[str]]]:
    """Each with the axes along which its key does not vary. Leaves out those whose key is sharded data."""

    def step(node: Node, inputs: Sequence[Labels]) -> Labels:
        return flow.NONE.union(*inputs, flow.axes_of(node) if node.op == "axis_index" else ())

    for node in (node for node in graph.walk() if node.op == "shard_map"):
        params, (body,) = node.eqn.params, node.blocks
        drawing = [inner for inner in body.walk() if inner.op == "random_bits"]
        sharded = [
            {axis for part in spec.partitions for axis in axes_in(part)} for spec in params["in_specs"]
        ]
        given = {
            value: frozenset([*own, _SHARDED_DATA])
            for value, own in zip(body.inputs, sharded, strict=True)
            if own
        }
        labels = flow.follow(body, given, step) if drawing else {}
        split = [
            axis
            for axis, size in params["mesh"].shape.items()
            if size > 1 and any(axis in at for at in sharded)
        ]
        for inner in drawing:
            own = labels[inner.inputs[0]]
            if _SHARDED_DATA not in own:
                yield inner, [axis for axis in split if axis not in own]


def _written(node: Node) -> str:
    over = f" over {', '.join(map(str, axes))}" if (axes := flow.axes_of(node)) else ""
    return f"{_AS_WRITTEN.get(node.op, node.op)}{over} at {node.source.place}"
