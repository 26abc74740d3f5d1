"""Rules for an array that was reshaped into blocks. Its last block is short, so it carries a mask."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from xrt.runtime.padding import arithmetic, shaping
from xrt.runtime.padding.sizes import Sizes, bind, identity, positions, require, shape_of, varying


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ragged:
    array: Any
    is_data: Any  # Of the same rank. It broadcasts.
    is_ordered: bool = field(default=True, metadata={"static": True})  # So that it can be joined again.
    is_sum: bool = field(default=False, metadata={"static": True})


def array_of(value: Any) -> Any:
    return value.array if isinstance(value, Ragged) else value


def applies(sizes: Sizes, eqn: Any, operands: list[Any]) -> bool:
    if any(isinstance(operand, Ragged) for operand in operands):
        return True
    is_reshape = eqn.primitive.name == "reshape"
    return is_reshape and any(map(sizes.counts_blocks, (*shape_of(eqn), *eqn.params["new_sizes"])))


def rule(sizes: Sizes, eqn: Any, *operands: Any) -> Any:
    name, x = eqn.primitive.name, operands[0]
    if name == "reshape":
        return _reshape(sizes, eqn, x)
    if name in arithmetic.ELEMENTWISE:
        return _elementwise(eqn, operands)
    if name == "dot_general":
        return _dot(sizes, eqn, *operands)
    require(isinstance(x, Ragged))
    if name in ("squeeze", "transpose"):
        return Ragged(bind(eqn, x.array), bind(eqn, x.is_data), x.is_ordered and name == "squeeze", x.is_sum)
    if name == "broadcast_in_dim":
        spans = dict(zip(eqn.params["broadcast_dimensions"], x.is_data.shape, strict=True))
        is_data = x.is_data.reshape([spans.get(axis, 1) for axis in range(len(eqn.params["shape"]))])
        return replace(x, array=shaping.RULES[name](sizes, eqn, x.array), is_data=is_data)
    require(name in arithmetic.REDUCTIONS)
    is_data = x.is_data.any(tuple(eqn.params["axes"]))
    return _reduced(sizes, eqn, [x], arithmetic.operation_of(eqn), is_data, x.is_ordered)


def _elementwise(eqn: Any, operands: tuple[Any, ...]) -> Ragged:
    first, *others = [operand for operand in operands if isinstance(operand, Ragged)]
    # That is how a mean is traced, and it would count the short block as full.
    require(not (eqn.primitive.name == "div" and first.is_sum and isinstance(eqn.invars[1], Literal)))
    is_data = first.is_data
    for other in others:
        is_data &= other.is_data
    return Ragged(bind(eqn, *map(array_of, operands)), is_data, all(x.is_ordered for x in (first, *others)))


def _dot(sizes: Sizes, eqn: Any, *operands: Any) -> Any:
    left, right = (x if isinstance(x, Ragged) else Ragged(x, jnp.ones((1,) * x.ndim, bool)) for x in operands)
    numbers = contracted, batched = eqn.params["dimension_numbers"]
    masks = [list(left.is_data.shape), list(right.is_data.shape)]
    for one, other in zip(contracted[0] + batched[0], contracted[1] + batched[1], strict=True):
        masks[0][one] = masks[1][other] = max(masks[0][one], masks[1][other])
    counts = lax.dot_general(
        jnp.broadcast_to(left.is_data, masks[0]).astype(float),
        jnp.broadcast_to(right.is_data, masks[1]).astype(float),
        numbers,
    )
    # The result has the batch axes first, and then the left operand's.
    is_ordered = left is operands[0] and left.is_ordered and list(batched[0]) == list(range(len(batched[0])))
    return _reduced(sizes, eqn, [left, right], "sum", counts > 0, is_ordered)


def _reduced(
    sizes: Sizes, eqn: Any, operands: list[Ragged], operation: str, is_data: Any, is_ordered: bool
) -> Any:
    extents = {size: sizes.extent(size) for var in eqn.invars for size in var.aval.shape}
    arrays = [jnp.where(x.is_data, x.array, identity(operation, x.array.dtype)) for x in operands]
    result = arithmetic.RULES[eqn.primitive.name](replace(sizes, known=extents), eqn, *arrays)
    if is_data.size == 1 and not any(map(sizes.counts_blocks, eqn.outvars[0].aval.shape)):
        return result
    return Ragged(result, is_data, is_ordered, eqn.primitive.name == "reduce_sum")


def _reshape(sizes: Sizes, eqn: Any, x: Any) -> Any:
    require(eqn.params["dimensions"] is None)
    first, old, new = shaping.changed_axes(shape_of(eqn), eqn.params["new_sizes"])
    array = shaping.reshaped(sizes, array_of(x), first, old, new)
    splits, joins = (
        any(map(sizes.counts_blocks, one)) and not any(map(sizes.counts_blocks, other))
        for one, other in ((new, old), (old, new))
    )
    if joins:
        require(not isinstance(x, Ragged) or x.is_ordered)
        require(shaping.is_contiguous(new) and sizes.symbolic.length in new)
        require(not any(map(sizes.counts_blocks, eqn.params["new_sizes"])))
        return array
    if splits:
        require(shaping.is_contiguous(old) and not isinstance(x, Ragged) and not sizes.known)
        is_data = shaping.flat_positions(sizes, new) < math.prod(map(sizes.true, old))
        for axis in varying(new):
            is_data &= positions(sizes.padded(new[axis]), axis, len(new)) < sizes.extent(new[axis])
        return Ragged(array, lax.expand_dims(is_data, [*range(first), *range(first + len(new), array.ndim)]))
    if not isinstance(x, Ragged):
        return array
    spans = x.is_data.shape
    is_data = jnp.broadcast_to(x.is_data, (*spans[:first], *sizes.shape(old), *spans[first + len(old) :]))
    return replace(x, array=array, is_data=shaping.reshaped(sizes, is_data, first, old, new))
