"""Values that follow from the seed and their global index alone, so any host can make any part."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from xrt.graph import crossing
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


@dataclass(frozen=True)
class ValueRange:
    """The least and the greatest value, both of which the input's dtype holds."""

    least: float
    greatest: float

    def __str__(self) -> str:
        return f"from {self.least} to {self.greatest}"


def bounds_for(dtype: Any, low: Any, high: Any) -> ValueRange | None:
    """For values from `low` up to but not including `high`. None leaves the range to `generated`."""
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    if low is None and high is None:
        if crossing.is_key(dtype):
            return ValueRange(0, 2**32 - 1)
        is_small = is_integer and jnp.iinfo(dtype).max < _INTEGERS
        return ValueRange(jnp.iinfo(dtype).min, jnp.iinfo(dtype).max) if is_small else None
    if not (is_integer or jnp.issubdtype(dtype, jnp.floating)):
        raise ValueError(f"`low` and `high` are for integers and real floats, and it is {dtype}")
    low = 0 if low is None else low
    high = (min(_INTEGERS, jnp.iinfo(dtype).max + 1) if is_integer else 1) if high is None else high
    if not all(isinstance(at, numbers.Real) and math.isfinite(at) for at in (low, high)):
        raise ValueError(f"`low` and `high` must be finite numbers, found {low!r} and {high!r}")
    info: Any = jnp.iinfo(dtype) if is_integer else jnp.finfo(dtype)
    number = int if is_integer else float
    if low < number(info.min) or high > number(info.max) + is_integer:
        raise ValueError(f"{dtype} does not hold all values from {low} up to {high}")
    if is_integer:
        bounds = ValueRange(math.ceil(low), math.ceil(high) - 1)
    else:
        first, last = np.asarray(low, dtype), np.asarray(high, dtype)
        first = np.nextafter(first, np.asarray(info.max, dtype)) if float(first) < low else first
        last = np.nextafter(last, np.asarray(info.min, dtype)) if float(last) >= high else last
        bounds = ValueRange(float(first), float(last))
    if low >= high or bounds.least > bounds.greatest:
        raise ValueError(f"{dtype} has no value from {low} up to but not including {high}")
    return bounds


def generated(
    shape: Shape,
    dtype: np.dtype[Any],
    part: Index,
    seed: int,
    number: int,
    span: Span | ValueRange | None = None,
) -> np.ndarray:
    """Floats are uniform from -1 to 1, and integers from 0 to 99, unless they have a `span`.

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
        own[...] = _as(dtype, bits, span).reshape(own.shape)
        for (axis, place), length in span.columns.items() if isinstance(span, Span) else ():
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


def _as(dtype: np.dtype[Any], bits: np.ndarray, span: Span | ValueRange | None) -> Any:
    def uniform(shift: int) -> Any:
        return ((bits >> np.uint64(shift)) & np.uint64(2**24 - 1)).astype(np.float32) * 2**-23 - 1

    if isinstance(span, Span):
        return _indices(bits, span.length)
    if span and dtype.kind in "iu":
        length = int(span.greatest - span.least) + 1
        offsets = _indices(bits, length) if length < 2**63 else bits if length == 2**64 else bits % length
        return (offsets + np.uint64(int(span.least) % 2**64)).astype(dtype)
    if span:
        share = (bits >> np.uint64(11)) * 2.0**-53
        return np.clip(span.least * (1 - share) + span.greatest * share, span.least, span.greatest)
    if dtype.kind == "c":
        return uniform(0) + 1j * uniform(32)
    if jnp.issubdtype(dtype, jnp.floating):
        return uniform(0)
    return bits % np.uint64(2 if dtype.kind == "b" else _INTEGERS)
