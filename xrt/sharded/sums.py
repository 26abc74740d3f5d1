"""How the sums in a function's graph are added up, and how sharding may split them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from xrt.graph.nodes import Graph, Node, Value
from xrt.sharded import flow, primitives
from xrt.sharded.flow import Labels
from xrt.sharded.inputs.dtypes import epsilon, is_inexact

# XLA on CPU adds up this many terms at a time in a reduction, and this many in a matrix product.
_WINDOW, _PANEL = 32, 512
_NARROWED = "narrowed"


def terms_of(node: Node) -> int:
    """How many are added for one element of the result."""
    params, shapes = node.eqn.params, [getattr(value.aval, "shape", ()) for value in node.inputs]
    if node.op == "dot_general":
        return math.prod(shapes[0][axis] for axis in params["dimension_numbers"][0][0])
    if node.op == "conv_general_dilated":
        return math.prod(shapes[1]) // max(1, shapes[1][params["dimension_numbers"].rhs_spec[0]])
    if node.op == "reduce_sum":
        return math.prod(shapes[0][axis] for axis in params["axes"])
    if node.op == "cumsum":
        return int(shapes[0][params["axis"]])
    if node.op == "reduce_window_sum":
        return math.prod(params["window_dimensions"])
    if node.op in primitives.REDUCTIONS:  # A scatter, whose updates may crowd on a few elements.
        on_average = math.prod(shapes[2]) // max(1, math.prod(shapes[0]))
        return 1 + min(math.prod(shapes[1][:-1]), _WINDOW + on_average)
    return max((size for shape in shapes for size in shape), default=1)


def chain_of(node: Node, terms: int) -> float:
    """The longest run of additions into one total."""
    if node.op in ("reduce_sum", "cumsum"):
        return min(terms, _WINDOW) + (chain_of(node, terms // _WINDOW) / 2 if terms > _WINDOW else 0)
    if node.op == "dot_general":
        _, (batch, _) = node.eqn.params["dimension_numbers"]
        shared = terms * math.prod(node.inputs[0].aval.shape[axis] for axis in batch)
        if min(map(flow.elements, node.inputs)) > shared:  # Otherwise one side is a vector.
            return min(terms, _PANEL) + terms / _PANEL
    return terms


def nearest_sums(graph: Graph) -> Mapping[Value, Labels]:
    """The sums that reach each value through no other."""

    def step(node: Node, inputs: Sequence[Labels]) -> Labels:
        return frozenset([node]) if node.op in primitives.SUMS else flow.NONE.union(*inputs)

    return flow.follow(graph, {}, step)


def narrowed_sums(graph: Graph) -> tuple[dict[Node, np.dtype[Any]], list[bool]]:
    """The sums whose parts are cast down in a `shard_map`, and whether such a cast feeds each output.

    In `psum(x.sum().astype(bfloat16))`, one device rounds the total, which may be near zero. Several round
    its parts, which need not be.
    """
    by_hand, casts = flow.in_shard_maps(graph), dict[Node, np.dtype[Any]]()

    def step(node: Node, inputs: Sequence[Labels]) -> Labels:
        narrowed = flow.NONE.union(*inputs) & {_NARROWED}
        if node not in by_hand or not node.outputs or not is_inexact(dtype := flow.dtype_of(node.outputs[0])):
            return narrowed
        if node.op in primitives.SUMS:
            return narrowed | {node}
        sums = _still_partial(node, inputs) - narrowed
        if (
            sums
            and node.op == "convert_element_type"
            and epsilon(dtype) > epsilon(flow.dtype_of(node.inputs[0]))
        ):
            casts.update({at: max(dtype, casts.get(at, dtype), key=epsilon) for at in sums})
            return sums | {_NARROWED}
        return sums | narrowed

    labels = flow.follow(graph, {}, step)
    return casts, [_NARROWED in labels[output] for output in graph.outputs]


def _still_partial(node: Node, inputs: Sequence[Labels]) -> Labels:
    """A sum that is spread over a larger array, as a mean is, or that meets a nonlinearity, was complete."""
    if node.op in (*primitives.SUMMING_COLLECTIVES, *primitives.APPROXIMATED):
        return flow.NONE
    may_grow, size = (
        node.op in primitives.MOVES and node.op != "broadcast_in_dim",
        flow.elements(node.outputs[0]),
    )
    kept = (
        own
        for own, value in zip(inputs, node.inputs, strict=True)
        if may_grow or flow.elements(value) >= size
    )
    return flow.NONE.union(*kept)
