"""Values that follow from the seed and their global index alone, so any host can make any part."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from xrt.harness.arrays import shape_of
from xrt.runtime.shardings import Index, Shape, slices
from xrt.sharded.inputs.blocks import boxes

_AT_ONCE = 2**16
_GOLDEN = 0x9E3779B97F4A7C15
_INTEGERS = 100
_MOST_SHARDS = 1024


@dataclass(frozen=True)
class Span:
    """The length that an integer input indexes."""

    length: int
    columns: Mapping[tuple[int, int], int]  # Those that index another, by axis and place.

    def __str__(self) -> str:
        others = (
            f", and to {length - 1} at {place} of dimension {axis}"
            for (axis, place), length in self.columns.items()
        )
        return f"from 0 to {self.length - 1}{''.join(others)}"


def generated(
    shape: Shape, dtype: np.dtype[Any], part: Index, seed: int, number: int, span: Span | None = None
) -> np.ndarray:
    """Floats are uniform from -1 to 1, and integers from 0 to 99, or over the `span` that they index.

    `number` tells the inputs apart.
    """
    (salt,) = np.random.SeedSequence([seed, number]).generate_state(1, np.uint64)
    values = np.empty(shape_of(part), dtype)
    for box in boxes(values.shape, _AT_ONCE):
        position = np.zeros(1, np.uint64)
        for size, (corner, _), (start, stop) in zip(shape, part, box, strict=True):
            along = np.arange(corner + start, corner + stop, dtype=np.uint64)
            position = position[..., None] * np.uint64(size) + along
        bits, own = _mixed(position * np.uint64(_GOLDEN) + salt), values[slices(box)]
        own[...] = (_indices(bits, span.length) if span else _as(dtype, bits)).reshape(own.shape)
        for (axis, place), length in span.columns.items() if span else ():
            if (local := place - part[axis][0] - box[axis][0]) in range(own.shape[axis]):
                column = (*[slice(None)] * axis, slice(local, local + 1))
                own[column] = _indices(bits.reshape(own.shape)[column], length)
    return values


def random_bytes(start: int, stop: int, number: int) -> np.ndarray:
    """A piece of an endless row of them."""
    places = np.arange(start, stop, dtype=np.uint64) + np.uint64(number << 48)
    return np.asarray(_mixed((places + 1) * np.uint64(_GOLDEN)), np.uint8)


def _mixed(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
    mixed: np.ndarray = bits ^ (bits >> np.uint64(31))
    return mixed


def _indices(bits: np.ndarray, span: int) -> np.ndarray:
    """A quarter lie at an edge of some equal cut of the span, where an offset that is off by one shows."""
    cuts = np.flatnonzero(span % np.arange(1, _MOST_SHARDS + 1) == 0).astype(np.uint64) + 1
    anywhere, other = bits % np.uint64(span), _mixed(bits)
    length = np.uint64(span) // cuts[(other >> 3) % len(cuts)]
    at_edge = anywhere // length * length + (other >> 2) % 2 * (length - 1)
    return np.asarray(np.where(other % 4 == 0, at_edge, anywhere))


def _as(dtype: np.dtype[Any], bits: np.ndarray) -> Any:
    def uniform(shift: int) -> Any:
        return ((bits >> np.uint64(shift)) & np.uint64(2**24 - 1)).astype(np.float32) * 2**-23 - 1

    if dtype.kind == "c":
        return uniform(0) + 1j * uniform(32)
    if jnp.issubdtype(dtype, jnp.floating):
        return uniform(0)
    return bits % np.uint64(2 if dtype.kind == "b" else _INTEGERS)
