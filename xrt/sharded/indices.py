"""Finds what a generated integer input indexes, so that its values can span that length."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from xrt.graph.nodes import Graph, Node, Value
from xrt.runtime.shardings import Shape
from xrt.sharded import flow, primitives
from xrt.sharded.flow import Labels
from xrt.sharded.inputs.generated import Span

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_CLAMPS = ("min", "clamp")
_KEEPS_THE_RANGE = (*primitives.MOVES, *primitives.SUMMING_COLLECTIVES, "convert_element_type", "sub", "abs")
_MOST_SCALE = 2**31
Column = tuple[int, int]  # An axis of an input, and a place along it.


@dataclass(frozen=True)
class _Index:
    """Values that come from a generated input."""

    number: int
    column: Column | None = None  # If they come from that alone.
    scale: Fraction = Fraction(1)  # They were multiplied by this.
    added: int = 0  # The most that was added to them.
    most: int | None = None  # Where they are the lesser digit of a flat index, its base.
    is_direct: bool = True  # A large input gives a large index, which could fall outside an array.
    component: int | None = None  # Of an index that has several.

    def span(self, length: int) -> int:
        span = math.ceil((length - self.added) / self.scale)
        return min(span, self.most or span)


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


def index_ranges(graph: Graph, numbers: Sequence[int], axis_sizes: Mapping[Any, int]) -> dict[int, Span]:
    """For those of these inputs that index something, what to span. `axis_sizes` is the graph's mesh."""
    given = {graph.inputs[number]: frozenset([_Index(number)]) for number in numbers}
    shapes = {number: graph.inputs[number].aval.shape for number in numbers}
    labels = flow.follow(graph, given, functools.partial(_step, shapes), _of_constant)
    # An index that is offset by `axis_index` is into every shard along that axis.
    offset_by: defaultdict[int, set[Any]] = defaultdict(set)
    for node in (node for node in graph.walk() if node.op in (*_COMPARISONS, "add", "sub")):
        met = flow.NONE.union(*(labels[value] for value in node.inputs))
        for index in _only(_Index, met):
            offset_by[index.number] |= {axis.name for axis in _only(_Axis, met)}
    uses = defaultdict(list)
    for node in graph.walk():
        for index, length in _uses(node, [labels[value] for value in node.inputs]):
            shards = math.prod(axis_sizes[axis] for axis in offset_by[index.number])
            fits = int(np.iinfo(flow.dtype_of(graph.inputs[index.number])).max) + 1
            if index.span(length) > 0:  # Not the branch for a negative index, which adds the length.
                uses[index.number].append((index, min(fits, index.span(length * shards))))
    return {number: _span(own) for number, own in sorted(uses.items())}


def _span(uses: Sequence[tuple[_Index, int]]) -> Span:
    """Values that index several arrays span the shortest that they could fall outside of."""

    def length(columns: Collection[Column | None]) -> int:
        own = [(index.is_direct, span) for index, span in uses if index.column in columns]
        return min((span for is_direct, span in own if is_direct), default=max(span for _, span in own))

    columns = {index.column for index, _ in uses}
    whole = length([None] if None in columns else columns)
    own = {column: length([None, column]) for column in sorted(filter(None, columns))}
    return Span(whole, {column: span for column, span in own.items() if span != whole})


def _only(kind: type[Any], labels: Labels) -> list[Any]:
    return [label for label in labels if isinstance(label, kind)]


def _of_constant(value: Value) -> Labels:
    if not isinstance(value.aval.dtype, np.dtype) or value.aval.dtype.kind not in "iu":
        return flow.NONE
    flat = np.asarray(value.constant).reshape(-1)
    if flat.size == 1:
        return frozenset([_Number(int(flat[0]))])
    return frozenset([_Positions(flat.size)] if np.array_equal(flat, np.arange(flat.size)) else [])


def _step(shapes: Mapping[int, Shape], node: Node, inputs: Sequence[Labels]) -> Labels:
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
    if len(inputs) > 1:
        others = others.difference(_only(_Number, others))
    if op == "slice":
        return others.union(_sliced(node, index, shapes[index.number]) for index in indices)
    if op == "concatenate" and all(value.aval.shape[-1] == 1 for value in node.inputs):
        parts = [(part, index) for part, labels in enumerate(inputs) for index in _only(_Index, labels)]
        return others.union(replace(index, component=part) for part, index in parts)
    if op == "add":
        return others.union(*(_added(*pair) for pair in (inputs, inputs[::-1])))
    if op in _KEEPS_THE_RANGE and op not in _CLAMPS:
        return others.union(indices)
    factors: list[Fraction | None] = [*_factors(op, inputs)] or [None]
    scaled = (_scaled(index, factor) for index in indices for factor in factors)
    return frozenset([*_only(_Axis, met), *scaled])


def _sliced(node: Node, index: _Index, shape: Shape) -> _Index:
    """As in `ids[:, 0]`, where the next column may index something else."""
    before, after = node.inputs[0].aval.shape, node.outputs[0].aval.shape
    if index.column is None and len(before) == len(shape):
        for axis, start in enumerate(node.eqn.params["start_indices"]):
            if after[axis] == 1 < before[axis] == shape[axis]:
                return replace(index, column=(axis, start))
    return index


def _added(own: Labels, other: Labels) -> Iterator[_Index]:
    amounts = [at.value for at in _only(_Number, other)] + [at.length - 1 for at in _only(_Positions, other)]
    for index in _only(_Index, own):
        bases = [int(at.scale / index.scale) for at in _only(_Index, other) if at.scale > index.scale]
        added = replace(index, added=max([index.added, *amounts]), most=min(bases, default=index.most))
        yield added if index.is_direct else index


def _factors(op: str, inputs: Sequence[Labels]) -> Iterator[Fraction]:
    """What the op multiplies by, if that is a constant."""
    if op in ("mul", "div") or op.startswith("shift_"):
        for number in _only(_Number, inputs[0] | inputs[1] if op == "mul" else inputs[1]):
            factor = Fraction(2 ** min(number.value, 64) if op.startswith("shift_") else number.value)
            if factor > 0:
                yield factor if op in ("mul", "shift_left") else 1 / factor


def _scaled(index: _Index, factor: Fraction | None) -> _Index:
    """One that is no longer direct stays as it is, or a hash would make labels without end."""
    if factor and index.is_direct and 1 / _MOST_SCALE < index.scale * factor < _MOST_SCALE:
        return replace(index, scale=index.scale * factor)
    return replace(index, is_direct=False)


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
        # Outside the array, a gather gives NaN or anything at all, unless the user says what.
        is_guarded = params["mode"].name == "CLIP" or (
            params["mode"].name == "FILL_OR_DROP" and not np.isnan(params.get("fill_value") or 0)
        )
        for index in _only(_Index, inputs[1]):
            index = replace(index, is_direct=index.is_direct and not is_guarded)
            is_one_of_them = len(indexed) > 1 and index.component in range(len(indexed))
            axes = [indexed[index.component]] if is_one_of_them else indexed
            yield from ((index, shape[axis]) for axis in axes)
