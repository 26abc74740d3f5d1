"""Cuts an array into boxes small enough to hold, in the order of its elements."""

import itertools
import math
from collections.abc import Iterator

from xrt.harness.arrays import all_of
from xrt.runtime.shardings import Index, Shape

BLOCK_BYTES = 16 * 2**20


def boxes(shape: Shape, most: int) -> Iterator[Index]:
    """Each has up to `most` elements, and is one run of the flattened array."""
    if math.prod(shape) <= most:
        yield all_of(shape)
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    step, rest = most // math.prod(shape[axis + 1 :]), all_of(shape[axis + 1 :])
    for leading in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            yield (*((at, at + 1) for at in leading), (start, min(start + step, shape[axis])), *rest)
