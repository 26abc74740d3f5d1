"""Arrays as bits, where equal means equal: NaN matches itself, and 0 does not match -0."""

from collections.abc import Sequence

import numpy as np

from xrt.harness.compare import global_index


def raw(values: np.ndarray) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def first_difference(found: np.ndarray, expected: np.ndarray, origin: Sequence[int]) -> str | None:
    differs = np.asarray(raw(found)) != np.asarray(raw(expected))
    if not differs.any():
        return None
    at = int(differs.argmax()) // found.itemsize
    return (
        f"at {global_index(at, found.shape, origin)} expected {expected.flat[at]!s}, found {found.flat[at]!s}"
    )
