"""Finds what a generated integer input indexes, so that its values can span that length."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xrt.graph.nodes import Graph, Node, Value
from xrt.stages.sharded import flow, primitives
from xrt.stages.sharded.flow import Labels

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_KEEPS_THE_RANGE = (
    *primitives.MOVES,
    *primitives.SUMMING_COLLECTIVES,
    "convert_element_type",
    "add",
    "sub",
    "abs",
)
_MOST_STRIDE = 2**31


@dataclass(frozen=True)
class _Index:
    """Values that come from a generated input."""

    number: int
    stride: int = 1  # They were divided by this.
    is_direct: bool = True  # A large input gives a large index, which could fall outside an array.
    component: int | None = None  # Of an index that has several.


@dataclass(frozen=True)
class _Positions:
    """The numbers from 0 up to `length`, as `one_hot` compares with."""

    length: int


@dataclass(frozen=True)
class _Number:
    value: int


@dataclass(frozen=True)
class _Axis:
    """An `axis_index`."""

    name: Any


def index_ranges(graph: Graph, numbers: Sequence[int], axis_sizes: Mapping[Any, int]) -> dict[int, int]:
    """For those of these inputs that index something, the length to span. `axis_sizes` is the graph's mesh.

    An input that indexes several arrays spans the shortest, so that it stays inside them all.
    """
    direct: defaultdict[int, set[int]] = defaultdict(set)
    indirect: defaultdict[int, set[int]] = defaultdict(set)
    given = {graph.inputs[number]: frozenset([_Index(number)]) for number in numbers}
    labels = flow.follow(graph, given, _step, _of_constant)
    # An index that meets `axis_index` is into every shard along that axis.
    offset_by: defaultdict[int, set[Any]] = defaultdict(set)
    for node in graph.walk():
        met = flow.NONE.union(*(labels[value] for value in node.inputs if not node.blocks))
        for index in _only(_Index, met):
            offset_by[index.number] |= {axis.name for axis in _only(_Axis, met)}
    for node in graph.walk():
        for index, length in _uses(node, [labels[value] for value in node.inputs]):
            shards = math.prod(axis_sizes[axis] for axis in offset_by[index.number])
            (direct if index.is_direct else indirect)[index.number].add(length * index.stride * shards)
    spans = {number: max(lengths) for number, lengths in indirect.items()}
    spans |= {number: min(lengths) for number, lengths in direct.items()}
    most = {number: int(np.iinfo(flow.dtype_of(graph.inputs[number])).max) + 1 for number in spans}
    return {number: min(span, most[number]) for number, span in spans.items() if span}


def _only(kind: type[Any], labels: Labels) -> list[Any]:
    return [label for label in labels if isinstance(label, kind)]


def _of_constant(value: Value) -> Labels:
    if not isinstance(value.aval.dtype, np.dtype) or value.aval.dtype.kind not in "iu":
        return flow.NONE
    flat = np.asarray(value.constant).reshape(-1)
    if flat.size == 1:
        return frozenset([_Number(int(flat[0]))])
    return frozenset([_Positions(flat.size)] if np.array_equal(flat, np.arange(flat.size)) else [])


def _step(node: Node, inputs: Sequence[Labels]) -> Labels:
    op, params = node.op, node.eqn.params
    if not node.outputs or flow.dtype_of(node.outputs[0]).kind not in "iu":
        return flow.NONE
    if op == "iota":
        return frozenset([_Positions(params["shape"][params["dimension"]])])
    if op == "axis_index":
        return frozenset(map(_Axis, flow.axes_of(node)))
    if op in ("gather", "dynamic_slice"):  # What comes out is from the array, not from the index.
        return inputs[0]
    if op in ("dynamic_update_slice", "scatter"):
        return inputs[0] | inputs[1 if op == "dynamic_update_slice" else 2]
    met = flow.NONE.union(*inputs)
    indices, others = _only(_Index, met), met.difference(_only(_Index, met))
    if op == "concatenate" and all(value.aval.shape[-1] == 1 for value in node.inputs):
        parts = [(part, index) for part, labels in enumerate(inputs) for index in _only(_Index, labels)]
        return others.union(replace(index, component=part) for part, index in parts)
    if len(inputs) > 1:
        others = others.difference(_only(_Number, others))
    if op in _KEEPS_THE_RANGE:
        return others.union(indices)
    if op == "div" and (divisors := _only(_Number, inputs[1])):
        strides = [(at, at.stride * by.value) for at in _only(_Index, inputs[0]) for by in divisors]
        return others.union(replace(at, stride=stride) for at, stride in strides if 0 < stride < _MOST_STRIDE)
    return frozenset([*_only(_Axis, met), *(replace(index, is_direct=False) for index in indices)])


def _uses(node: Node, inputs: Sequence[Labels]) -> Iterator[tuple[_Index, int]]:
    op, params = node.op, node.eqn.params
    if op in _COMPARISONS:
        for own, other in (inputs, inputs[::-1]):
            for index in _only(_Index, own):
                yield from ((replace(index, is_direct=False), at.length) for at in _only(_Positions, other))
    elif op == "cond":
        yield from ((replace(at, is_direct=False), len(node.blocks)) for at in _only(_Index, inputs[0]))
    elif op in ("dynamic_slice", "dynamic_update_slice"):
        shape = node.inputs[0].aval.shape
        window = params["slice_sizes"] if op == "dynamic_slice" else node.inputs[1].aval.shape
        for length, size, labels in zip(shape, window, inputs[len(inputs) - len(shape) :], strict=True):
            yield from ((index, length - size + 1) for index in _only(_Index, labels))
    elif op == "gather" or op.startswith("scatter"):
        shape, numbers = node.inputs[0].aval.shape, params["dimension_numbers"]
        indexed = numbers.start_index_map if op == "gather" else numbers.scatter_dims_to_operand_dims
        for index in _only(_Index, inputs[1]):
            is_one_of_them = len(indexed) > 1 and index.component in range(len(indexed))
            yield from (
                (index, shape[at]) for at in ([indexed[index.component]] if is_one_of_them else indexed)
            )
