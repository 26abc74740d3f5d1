"""Takes a scan's operands apart and stacks its results, with programs that stay small however long it is."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xrt.dispatch.dispatcher import Dispatcher
from xrt.runtime.data import Data

_AT_ONCE = 64


def _first(array: jax.Array, *, reverse: bool) -> jax.Array:
    return jnp.asarray(len(array) - 1 if reverse else 0, np.int32)


def _next(array: jax.Array, index: jax.Array, *, reverse: bool) -> tuple[jax.Array, jax.Array]:
    return lax.dynamic_index_in_dim(array, index, keepdims=False), index + (-1 if reverse else 1)


def rows_of(dispatcher: Dispatcher, array: Data | np.ndarray, reverse: bool) -> Iterator[Any]:
    """The index stays on the devices, so no byte crosses."""
    if not isinstance(array, Data):
        yield from array[::-1] if reverse else array
        return
    index = dispatcher.call(_first, array, reverse=reverse)
    for _ in range(array.shape[0]):
        row, index = dispatcher.call(_next, array, index, reverse=reverse)
        yield row


def stacked(dispatcher: Dispatcher, rows: Sequence[Any]) -> Any:
    pieces = [dispatcher.ops.stack(*rows[at : at + _AT_ONCE]) for at in range(0, len(rows), _AT_ONCE)]
    return pieces[0] if len(pieces) == 1 else dispatcher.ops.concatenate(*pieces)
