"""Rules for the primitives that make arrays, or move elements to places that the shapes alone decide."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xrt.runtime.data import resized
from xrt.runtime.padding.arithmetic import unchanged
from xrt.runtime.padding.sizes import (
    Dimension,
    Sizes,
    bind,
    fitted,
    positions,
    require,
    shape_of,
    taken,
    varying,
)


def _with_shape(sizes: Sizes, eqn: Any, *operands: Any) -> Any:
    return bind(eqn, *operands, shape=sizes.shape(eqn.params["shape"]))


def _size(sizes: Sizes, eqn: Any) -> Any:
    dimension, dtype = eqn.params["dim"], eqn.outvars[0].aval.dtype
    require(sizes.padded(dimension) <= np.iinfo(dtype).max)
    sizes = replace(sizes, length=sizes.length.astype(dtype))
    return jnp.asarray(
        sizes.true(dimension) if sizes.is_whole(dimension) else sizes.rounded_up(dimension), dtype
    )


def _random(sizes: Sizes, eqn: Any, key: Any) -> Any:
    """Partitionable threefry draws each number from its flat index alone, whatever the shape."""
    if not varying(shape := tuple(eqn.params["shape"])):
        return bind(eqn, key)
    is_partitionable = jax.config.values["jax_threefry_partitionable"]
    require(key.dtype == jax.random.key_dtype("threefry2x32") and is_partitionable)
    require(eqn.params.get("num_streams", 1) == 1)
    flat = (math.prod(shape),)
    drawn = bind(eqn, key, shape=sizes.shape(flat))
    return jax.tree.map(lambda numbers: reshaped(sizes, numbers, key.ndim, flat, shape), drawn)


def changed_axes(old: Sequence[Dimension], new: Sequence[Dimension]) -> tuple[int, Any, Any]:
    """The first axis that a reshape changes, and the run of dimensions from there, before and after."""

    def alike(*shapes: Sequence[Dimension]) -> int:
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*shapes, strict=False))))

    first = alike(old, new)
    last = alike(old[first:][::-1], new[first:][::-1])
    return first, tuple(old[first : len(old) - last]), tuple(new[first : len(new) - last])


def is_contiguous(dimensions: Sequence[Dimension]) -> bool:
    """Whether, flattened, all the data comes before all the padding."""
    return not varying([dimension for dimension in dimensions if dimension != 1][1:])


def flat_positions(sizes: Sizes, dimensions: Sequence[Dimension]) -> Any:
    """Where each element would be if the array were flattened at its true shape."""
    flat: Any = 0
    for axis, dimension in enumerate(dimensions):
        flat = flat * sizes.extent(dimension) + positions(sizes.padded(dimension), axis, len(dimensions))
    return flat


def reshaped(sizes: Sizes, x: Any, first: int, old: Sequence[Dimension], new: Sequence[Dimension]) -> Any:
    before, after = x.shape[:first], x.shape[first + len(old) :]
    count = math.prod(sizes.shape(old))
    if is_contiguous(old) and is_contiguous(new) and count == math.prod(sizes.shape(new)):
        return x.reshape(*before, *sizes.shape(new), *after)
    require(count <= np.iinfo(np.int32).max)
    flat = flat_positions(sizes, new)
    source, stride = jnp.zeros_like(flat), 1
    for dimension in reversed(old):
        flat, index = jnp.divmod(flat, jnp.maximum(sizes.extent(dimension), 1))
        source, stride = source + index * stride, stride * sizes.padded(dimension)
    return taken(x.reshape(*before, count, *after), source, first)


def _reshape(sizes: Sizes, eqn: Any, x: Any) -> Any:
    order = eqn.params["dimensions"] or range(x.ndim)
    old = [shape_of(eqn)[axis] for axis in order]
    first, old, new = changed_axes(old, eqn.params["new_sizes"])
    require(not any(map(sizes.counts_blocks, (*old, *new))))
    return reshaped(sizes, jnp.transpose(x, order), first, old, new)


def _window(sizes: Sizes, x: Any, axis: int, start: Dimension, size: Dimension, stride: int = 1) -> Any:
    span = max((sizes.padded(size) - 1) * stride + 1, 0)
    x = fitted(x, resized(x.shape, axis, max(x.shape[axis], sizes.padded(start) + span)))
    if varying([start]):
        x, start = lax.dynamic_slice_in_dim(x, sizes.true(start), span, axis), 0
    return lax.slice_in_dim(x, start, start + span, stride, axis)


def _slice(sizes: Sizes, eqn: Any, x: Any) -> Any:
    strides = eqn.params["strides"] or (1,) * x.ndim
    require(not varying(strides))
    for axis, size in enumerate(eqn.outvars[0].aval.shape):
        require(size == shape_of(eqn)[axis] or sizes.is_whole(shape_of(eqn)[axis]))
        sizes.note_window(shape_of(eqn)[axis], eqn.params["limit_indices"][axis])
        x = _window(sizes, x, axis, eqn.params["start_indices"][axis], size, strides[axis])
    return x


def _split(sizes: Sizes, eqn: Any, x: Any) -> Any:
    axis, parts = eqn.params["axis"], eqn.params["sizes"]
    require(all(map(sizes.is_whole, parts)))
    for at in range(len(parts)):
        sizes.note_window(shape_of(eqn)[axis], sum(parts[: at + 1]))
    return [_window(sizes, x, axis, sum(parts[:at]), size) for at, size in enumerate(parts)]


def _concatenate(sizes: Sizes, eqn: Any, *operands: Any) -> Any:
    axis = eqn.params["dimension"]
    parts = [var.aval.shape[axis] for var in eqn.invars]
    require(all(map(sizes.is_whole, parts)))
    result = bind(eqn, *operands)
    for at, x in enumerate(operands):
        if varying(parts[:at]):  # It goes over the padding of those before it.
            result = lax.dynamic_update_slice_in_dim(result, x, sum(map(sizes.true, parts[:at])), axis)
    return result


def _pad(sizes: Sizes, eqn: Any, x: Any, value: Any) -> Any:
    fixed = []
    for axis, (low, high, interior) in enumerate(eqn.params["padding_config"]):
        size = shape_of(eqn)[axis]
        if not varying([size, low, high, interior]):
            fixed.append((low, high, interior))
            continue
        fixed.append((0, 0, 0))
        if (low, high, interior) != (0, 0, 0):
            require(sizes.is_whole(size))
            place = jnp.arange(sizes.padded(eqn.outvars[0].aval.shape[axis])) - sizes.true(low)
            source, between = jnp.divmod(place, sizes.true(interior) + 1)
            is_data = (place >= 0) & (between == 0) & (source < sizes.true(size))
            x = jnp.where(is_data.reshape(resized((1,) * x.ndim, axis, -1)), taken(x, source, axis), value)
    return lax.pad(x, value, fixed)


def _reverse(sizes: Sizes, eqn: Any, x: Any) -> Any:
    shape, x = shape_of(eqn), bind(eqn, x)
    for axis in varying(shape, eqn.params["dimensions"]):
        size = x.shape[axis]
        x = fitted(x, resized(x.shape, axis, 2 * size))
        x = lax.dynamic_slice_in_dim(x, size - sizes.true(shape[axis]), size, axis)
    return x


def _tile(sizes: Sizes, eqn: Any, x: Any) -> Any:
    for axis, (old, new) in enumerate(zip(shape_of(eqn), eqn.outvars[0].aval.shape, strict=True)):
        if old != new:
            require(sizes.is_whole(old))
            x = taken(x, jnp.arange(sizes.padded(new)) % jnp.maximum(sizes.true(old), 1), axis)
    return x


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("transpose", "squeeze", "stack", "unstack"), unchanged),
    **dict.fromkeys(("broadcast_in_dim", "iota"), _with_shape),
    **dict.fromkeys(("random_bits", "random_split"), _random),
    "dim_as_value": _size,
    "reshape": _reshape,
    "slice": _slice,
    "split": _split,
    "concatenate": _concatenate,
    "pad": _pad,
    "rev": _reverse,
    "tile": _tile,
}
