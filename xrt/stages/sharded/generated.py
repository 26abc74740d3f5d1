"""Values that follow from the seed and their global index alone, so any host can make any part."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from xrt.runtime.shardings import Index, Shape, slices
from xrt.stages.arrays import shape_of
from xrt.stages.sharded.blocks import boxes

_AT_ONCE = 2**16
_GOLDEN = 0x9E3779B97F4A7C15
_INTEGERS = 100


def generated(shape: Shape, dtype: np.dtype[Any], part: Index, seed: int, number: int) -> np.ndarray:
    """Floats are uniform from -1 to 1, and integers from 0 to 99. `number` tells the inputs apart."""
    (salt,) = np.random.SeedSequence([seed, number]).generate_state(1, np.uint64)
    values = np.empty(shape_of(part), dtype)
    for box in boxes(values.shape, _AT_ONCE):
        position = np.zeros(1, np.uint64)
        for size, (corner, _), (start, stop) in zip(shape, part, box, strict=True):
            along = np.arange(corner + start, corner + stop, dtype=np.uint64)
            position = position[..., None] * np.uint64(size) + along
        values[slices(box)] = _as(dtype, _mixed(position * np.uint64(_GOLDEN) + salt)).reshape(shape_of(box))
    return values


def _mixed(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
    mixed: np.ndarray = bits ^ (bits >> np.uint64(31))
    return mixed


def _as(dtype: np.dtype[Any], bits: np.ndarray) -> Any:
    def uniform(shift: int) -> Any:
        return ((bits >> np.uint64(shift)) & np.uint64(2**24 - 1)).astype(np.float32) * 2**-23 - 1

    if dtype.kind == "c":
        return uniform(0) + 1j * uniform(32)
    if jnp.issubdtype(dtype, jnp.floating):
        return uniform(0)
    return bits % np.uint64(2 if dtype.kind == "b" else _INTEGERS)
