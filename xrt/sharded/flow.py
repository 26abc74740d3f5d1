"""Follows labels through a function's graph, into its loops and `shard_map`s and out again."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from xrt.graph.importing import import_jaxpr
from xrt.graph.nodes import Graph, Node, Value
from xrt.runtime import unstable

Labels = frozenset[Any]
NONE: Labels = frozenset()
# Gives the labels of a node's outputs from those of each input. More in must never give fewer out.
Step = Callable[[Node, Sequence[Labels]], Labels]


def opened(jaxpr: Any, *, keeps: Sequence[str] = ()) -> Graph:
    """The graph with everything opened, but for the ops in `keeps`."""
    inputs = [Value(aval) for aval in jaxpr.in_avals]
    return import_jaxpr(jaxpr, inputs, lambda eqn: eqn.primitive.name not in keeps)


def elements(value: Value) -> int:
    return math.prod(getattr(value.aval, "shape", ()))


def dtype_of(value: Value) -> np.dtype[Any]:
    """What holds no numbers of its own, such as a PRNG key or a `jax.Ref`, counts as 32-bit integers."""
    is_array = isinstance(value.aval, jax.core.ShapedArray) and isinstance(value.aval.dtype, np.dtype)
    return np.dtype(value.aval.dtype if is_array else np.uint32)


def axes_of(node: Node) -> tuple[Hashable, ...]:
    """The mesh axes of a collective or an `axis_index`. `vmap` adds numbers, which are of the array."""
    axes = node.eqn.params.get("axes", node.eqn.params.get("axis_name", ()))
    return tuple(at for at in (axes if isinstance(axes, tuple | list) else [axes]) if not isinstance(at, int))


def in_shard_maps(graph: Graph) -> set[Node]:
    return {inner for node in graph.walk() if node.op == "shard_map" for inner in node.blocks[0].walk()}


def follow(
    graph: Graph,
    given: Mapping[Value, Labels],
    step: Step,
    of_constant: Callable[[Value], Labels] = lambda value: NONE,
) -> Mapping[Value, Labels]:
    """An opened node adds what `step` gives it from no labels at all."""
    labels: defaultdict[Value, Labels] = defaultdict(frozenset, given)
    nodes = list(graph.walk())
    read = [*graph.outputs, *(at for node in nodes for at in _read_by(node))]
    labels.update({value: of_constant(value) for value in read if value.is_constant})

    def add(value: Value, more: Labels) -> bool:
        is_new = not more <= labels[value]
        labels[value] |= more
        return is_new

    def visit(block: Graph) -> bool:
        """Returns whether a label came round a loop."""
        again = False
        for node in block.nodes:
            own = step(node, [NONE if node.blocks else labels[value] for value in node.inputs])
            for source, target in _entries(node):
                add(target, labels[source])
            for inner in node.blocks:
                again |= visit(inner)
            for source, target in _carried(node):
                again |= add(target, labels[source])
            for value in node.outputs:
                add(value, own)
            for source, target in _exits(node):
                add(target, labels[source])
        return again

    while visit(graph):
        pass
    return labels


def _read_by(node: Node) -> list[Value]:
    return [*node.inputs, *(value for block in node.blocks for value in block.outputs)]


def _entries(node: Node) -> Iterator[tuple[Value, Value]]:
    if node.blocks and node.op != "cond":
        yield from zip(node.inputs, node.blocks[-1].inputs, strict=True)


def _carried(node: Node) -> Iterator[tuple[Value, Value]]:
    if node.blocks and node.op in ("scan", "while"):
        body = node.blocks[-1]
        count = unstable.scan_counts(node.eqn.params)[1] if node.op == "scan" else len(body.inputs)
        yield from zip(body.outputs[:count], body.inputs, strict=False)


def _exits(node: Node) -> Iterator[tuple[Value, Value]]:
    if not node.blocks:
        return
    if node.op == "while":
        test, body = node.blocks
        yield from zip(body.inputs, node.outputs, strict=True)
        yield from ((test.outputs[0], output) for output in node.outputs)
    if node.op == "cond":
        yield from ((node.inputs[0], output) for output in node.outputs)
    for block in node.blocks[1:] if node.op == "while" else node.blocks:
        yield from zip(block.outputs, node.outputs, strict=True)
