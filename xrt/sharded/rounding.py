"""How far rounding can move the result of each op of a function. docs/verdicts.md explains the model.

Every size here is a relative standard deviation of the difference between two right computations.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from xrt.graph.nodes import Graph, Node, Value
from xrt.sharded import flow, primitives, sums
from xrt.sharded.flow import Labels
from xrt.sharded.inputs.dtypes import epsilon, is_inexact

_ONE_ROUNDING = 0.21  # The root mean square of its relative error, in epsilons.
_FLOAT32, _BFLOAT16 = epsilon(np.dtype(np.float32)), epsilon(np.dtype(jnp.bfloat16))
_THREE_PASSES = 2.0**-16  # The epsilon of a TPU's matmul at `Precision.HIGH`.
# A TPU's exp, log and tanh can miss by thousands of units in the last place of a float32.
_TPU_APPROXIMATION = 2.0**-13
_INNER_WAYS = 4  # A sum that others follow is seldom split over a whole pod.
_ELEMENTWISE = (*primitives.ARITHMETIC, *primitives.DIVISIONS, *primitives.APPROXIMATED, "reduce_precision")
_KEEPS_WHOLE = (*primitives.EXACT, *primitives.ARITHMETIC, *primitives.SUMMING_COLLECTIVES, *primitives.SUMS)
_FRACTIONS = frozenset(["fractions"])


@dataclass(frozen=True)
class Setting:
    """How the two computations differ."""

    axis_sizes: Mapping[Any, int]  # Of the mesh that is checked.
    is_tpu: bool = False
    is_against_numpy: bool = False  # It adds in one long chain, and does not round its constants.


@dataclass(frozen=True)
class Rounding:
    """Of one node."""

    result: float = 0
    terms: float = 0  # For the operands of a sum, whose error follows their size and not its own.
    bias: float = 0  # The same for every element.
    # Replaces `terms` for the outputs that it reaches after each shard has cast its part of the sum down.
    narrowed_terms: float = 0
    operands_as_bfloat16: bool = False
    drifts: bool = False  # Its running total is in 16 bits, which may round the same way time after time.
    is_exact_on_whole_numbers: bool = False
    # A saturated tanh is 1 on every device, and a GELU's gradient magnifies any other value. NumPy's is not.
    moves_when_saturated: bool = False
    may_saturate_later: bool = False  # A TPU's tanh may reach 1 at a larger argument than the CPU's.


@dataclass(frozen=True)
class Model:
    of: Mapping[Node, Rounding]  # Exact nodes have none.
    is_narrowed: Sequence[bool]  # For each output.


def model(graph: Graph, setting: Setting, whole_inputs: Sequence[bool]) -> Model:
    """`whole_inputs` says which inputs hold nothing but whole numbers."""
    given = {
        value: _FRACTIONS for value, is_whole in zip(graph.inputs, whole_inputs, strict=True) if not is_whole
    }
    fractions = flow.follow(graph, given, _fractions_of_node, _fractions_of_constant)
    nearest, by_hand = sums.nearest_sums(graph), flow.in_shard_maps(graph)
    casts, is_narrowed = sums.narrowed_sums(graph)
    last = flow.NONE.union(*(nearest[output] for output in graph.outputs))
    # The parts of these are rounded before they meet, as in `pmean(x.mean())`, even if the total is whole.
    sent = (value for node in by_hand if node.op in primitives.COLLECTIVES for value in node.inputs)
    in_rounded_parts = flow.NONE.union(casts, *(nearest[value] for value in sent if fractions[value]))
    devices, roundings = math.prod(setting.axis_sizes.values()), {}
    for node in (node for node in graph.walk() if not _is_exact(node)):
        if node.op in _ELEMENTWISE:
            rounding = _of_elementwise(node, setting)
        else:
            ways = devices if node in last else min(devices, _INNER_WAYS)
            rounding = _of_sum(node, setting, ways, casts.get(node), ways if node in by_hand else 1)
        # A count that moved would flip the comparison or the `floor` that it feeds.
        if (
            _can_count(node)
            and node not in in_rounded_parts
            and not any(fractions[value] for value in node.inputs)
        ):
            rounding = replace(rounding, terms=0, narrowed_terms=0, is_exact_on_whole_numbers=True)
        roundings[node] = rounding
    return Model(roundings, is_narrowed)


def are_whole_numbers(values: np.ndarray) -> bool:
    if not is_inexact(values.dtype):
        return True
    flat = values.reshape(-1)
    return values.dtype.kind != "c" and all((at == np.floor(at)).all() for at in (flat[:64], flat))


def _fractions_of_constant(value: Value) -> Labels:
    is_whole = not is_inexact(flow.dtype_of(value)) or are_whole_numbers(np.asarray(value.constant))
    return flow.NONE if is_whole else _FRACTIONS


def _fractions_of_node(node: Node, inputs: Sequence[Labels]) -> Labels:
    if node.blocks or node.op in primitives.WHOLE_RESULTS or not _epsilon(node.outputs):
        return flow.NONE
    return flow.NONE.union(*inputs) if node.op in _KEEPS_WHOLE else _FRACTIONS


def _can_count(node: Node) -> bool:
    """The parts of a sum in 16 bits can be too large to be exact, though their total is small."""
    if node.op in primitives.SUMS and node.op != "cumsum":
        return _epsilon(node.outputs) <= _FLOAT32
    return node.op in (*primitives.ARITHMETIC, "div", "cumsum")


def _epsilon(values: Sequence[Value]) -> float:
    """Of the narrowest float among them, or 0."""
    return max(map(epsilon, filter(is_inexact, map(flow.dtype_of, values))), default=0)


def _is_exact(node: Node) -> bool:
    if node.blocks or node.op in (*primitives.EXACT, *primitives.REF_READS) or not _epsilon(node.outputs):
        return True
    if node.op == "convert_element_type":
        return _epsilon(node.outputs) <= _epsilon(node.inputs)
    return node.op == "integer_pow" and node.eqn.params["y"] in (0, 1)


def _variance(step: float) -> float:
    """Of one rounding, with that epsilon."""
    return (_ONE_ROUNDING * step) ** 2


def _of_elementwise(node: Node, setting: Setting) -> Rounding:
    step = _epsilon(node.outputs)
    if node.op == "reduce_precision":
        step = 2.0 ** -node.eqn.params["mantissa_bits"]
    both = 2 * _variance(step)
    if node.op in primitives.APPROXIMATED:
        bias = _TPU_APPROXIMATION if setting.is_tpu and step >= _FLOAT32 else 0
        result = math.sqrt(both + max(bias, min(step, _FLOAT32)) ** 2)
        return Rounding(
            result, bias=bias, moves_when_saturated=setting.is_against_numpy, may_saturate_later=bool(bias)
        )
    if node.op in primitives.DIVISIONS and setting.is_tpu:
        return Rounding(math.sqrt(both + min(step, _FLOAT32) ** 2))
    is_biased = setting.is_against_numpy and any(
        _fractions_of_constant(at) for at in node.inputs if at.is_constant
    )
    return Rounding(math.sqrt(both), bias=_ONE_ROUNDING * step * is_biased)


def _of_sum(node: Node, setting: Setting, ways: int, cast: np.dtype[Any] | None, shards: int) -> Rounding:
    """An op that is not known here, such as a factorisation or a callback, counts as a long sum.

    The error of a chain of n additions has n / 3 times the variance of one rounding. Sharding adds such a
    chain over `ways` parts. The node sees one of `shards` of the terms.
    """
    own, wide = _variance(_epsilon(node.outputs)), _variance(min(_epsilon(node.outputs), _FLOAT32))
    is_mapped = any(isinstance(axis, int) for axis in node.eqn.params.get("axes", ()))
    if node.op in primitives.SUMMING_COLLECTIVES and not is_mapped:
        ways = math.prod(setting.axis_sizes.get(axis, 1) for axis in flow.axes_of(node))
        return Rounding(math.sqrt(own * ways / 3))
    terms, passes = sums.terms_of(node), _passes(node, setting)
    chain = 2 * (own if node.op in primitives.REDUCTIONS else wide) * sums.chain_of(node, terms) / 3
    chain += setting.is_against_numpy * wide * terms * shards / 3
    ways, operands = min(ways, terms * shards), chain + 2 * _variance(passes)
    split = 1 + ways / 4 if ways > 1 else 0  # Each part is rounded, and so is their running total.
    return Rounding(
        result=math.sqrt(2 * own + chain + own * ways / 3),
        terms=math.sqrt(operands + own * split),
        narrowed_terms=math.sqrt(operands + _variance(epsilon(cast)) * split) if cast else 0,
        operands_as_bfloat16=passes == _BFLOAT16,
        drifts=node.op in primitives.REDUCTIONS and _epsilon(node.outputs) > _FLOAT32,
    )


def _passes(node: Node, setting: Setting) -> float:
    """The epsilon that a product's operands are rounded to, or 0. A CPU needs a named algorithm for that."""
    precision = node.eqn.params.get("precision")
    if node.op not in primitives.PRODUCTS or not (
        setting.is_tpu or isinstance(precision, lax.DotAlgorithmPreset)
    ):
        return 0
    if not any(0 < _epsilon([value]) < _BFLOAT16 for value in node.inputs):
        return 0

    def of_one(name: str) -> float:
        if name == "HIGHEST" or name.startswith(("F32", "F64")) or name.endswith(("X6", "X9")):
            return 0
        return _THREE_PASSES if name == "HIGH" or name.endswith("X3") else _BFLOAT16

    sides = precision if isinstance(precision, tuple) else [precision]
    return max(of_one(getattr(side, "name", "DEFAULT")) for side in sides)
