"""Rules for the primitives that take indices. One that is out of bounds is so at the true size."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import GatherScatterMode

from xrt.runtime.padding.sizes import Dimension, Sizes, bind, fitted, identity, require, shape_of, varying

_UNORDERED = {"indices_are_sorted": False, "unique_indices": False}


def _signed(index: Any) -> Any:
    """Wide enough to be compared with any size."""
    index = jnp.asarray(index)
    if jnp.issubdtype(index.dtype, jnp.unsignedinteger) and index.dtype.itemsize >= 4:
        index = jnp.minimum(index, np.iinfo(np.int32).max)
    return index if index.dtype == np.int64 else index.astype(np.int32)


def _with_room(sizes: Sizes, x: Any, shape: Sequence[Dimension], window: Sequence[Dimension]) -> Any:
    """XLA would move a padded window back to fit it in."""
    room = [
        sizes.padded(size - part) + sizes.padded(part) if varying([size, part]) else size
        for size, part in zip(shape, window, strict=True)
    ]
    return fitted(x, tuple(map(max, x.shape, room)))


def _last_start(sizes: Sizes, size: Dimension, part: Dimension) -> Any:
    return jnp.maximum(sizes.true(size) - sizes.true(part), 0)


def _starts(sizes: Sizes, eqn: Any, window: Sequence[Dimension], starts: Sequence[Any]) -> list[Any]:
    return [
        jnp.clip(_signed(start), 0, _last_start(sizes, size, part))
        for start, size, part in zip(starts, shape_of(eqn), window, strict=True)
    ]


def _read_window(sizes: Sizes, eqn: Any) -> Any:
    window = eqn.params["slice_sizes"]
    for size, part in zip(shape_of(eqn), window, strict=True):
        require(sizes.is_whole(size) or size in eqn.outvars[0].aval.shape)  # A shard may hold no data.
        sizes.note_window(size, part)
    return window


def _dynamic_slice(sizes: Sizes, eqn: Any, x: Any, *starts: Any) -> Any:
    window = _read_window(sizes, eqn)
    x = _with_room(sizes, x, shape_of(eqn), window)
    return bind(eqn, x, *_starts(sizes, eqn, window, starts), slice_sizes=sizes.shape(window))


def _dynamic_update_slice(sizes: Sizes, eqn: Any, x: Any, update: Any, *given: Any) -> Any:
    window = shape_of(eqn, 1)
    x, starts = _with_room(sizes, x, shape_of(eqn), window), _starts(sizes, eqn, window, given)
    if axes := varying(window):
        update = jnp.where(sizes.is_data(window, axes), update, lax.dynamic_slice(x, starts, update.shape))
    return bind(eqn, x, update, *starts)


def _bounded(
    sizes: Sizes, eqn: Any, indices: Any, axes: Sequence[int], window: Sequence[Dimension], clips: bool
) -> Any:
    """An index past the true size is clipped to it, or is put out of bounds of the padded array too."""
    if not axes:
        return indices
    indices = _signed(indices)
    last = jnp.stack([_last_start(sizes, shape_of(eqn)[axis], window[axis]) for axis in axes])
    last = jnp.broadcast_to(last, indices.shape)
    return jnp.clip(indices, 0, last) if clips else jnp.where(indices <= last, indices, -1)


def _gather(sizes: Sizes, eqn: Any, x: Any, indices: Any) -> Any:
    window, axes = _read_window(sizes, eqn), eqn.params["dimension_numbers"].start_index_map
    clips = eqn.params["mode"] != GatherScatterMode.FILL_OR_DROP
    indices = _bounded(sizes, eqn, indices, axes, window, clips)
    x = _with_room(sizes, x, shape_of(eqn), window)
    return bind(eqn, x, indices, slice_sizes=sizes.shape(window), **_UNORDERED)


def _scatter(sizes: Sizes, eqn: Any, x: Any, indices: Any, updates: Any) -> Any:
    numbers, shape, operation = (
        eqn.params["dimension_numbers"],
        shape_of(eqn),
        eqn.primitive.name.partition("-")[2],
    )
    spans = iter(shape_of(eqn, 2)[axis] for axis in numbers.update_window_dims)
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window = [1 if axis in single else next(spans) for axis in range(x.ndim)]
    axes, rows = numbers.scatter_dims_to_operand_dims, varying(shape_of(eqn, 1))
    require(axes or not rows)
    indices = _bounded(sizes, eqn, indices, axes, window, eqn.params["mode"] == GatherScatterMode.CLIP)
    if rows:
        indices = sizes.filled(indices, shape_of(eqn, 1), rows, -1)
    x = _with_room(sizes, x, shape, window)
    options = {"mode": GatherScatterMode.FILL_OR_DROP, **_UNORDERED}
    # The padding of a window that is shorter than its axis lies over data.
    if not any(window[axis] != shape[axis] for axis in varying(window)):
        return bind(eqn, x, indices, updates, **options)
    if operation:
        updates = sizes.filled(
            updates, shape_of(eqn, 2), numbers.update_window_dims, identity(operation, x.dtype)
        )
        return bind(eqn, x, indices, updates, **options)
    require(indices.ndim == 1)
    is_data = jnp.broadcast_to(sizes.is_data(shape_of(eqn, 2), range(updates.ndim)), updates.shape)
    is_written = lax.scatter(jnp.zeros(x.shape, bool), indices, is_data, numbers, mode="drop")
    return jnp.where(is_written, bind(eqn, x, indices, updates, **options), x)


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ("scatter", *(f"scatter-{name}" for name in ("add", "sub", "mul", "min", "max"))), _scatter
    ),
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
}
