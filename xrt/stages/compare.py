"""Compares what a device holds with what it should."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

_CHUNK = 1 << 20  # Elements at a time, so that checking a large payload takes little memory.


@dataclass(frozen=True)
class Difference:
    max_error: float
    detail: str


@dataclass(frozen=True)
class Expected:
    values: np.ndarray
    origin: Sequence[int] | None = None  # The global index of the first element.
    # Maps a chunk of `values` to what is really expected, which saves holding a second payload.
    restore: Callable[[np.ndarray], np.ndarray] = np.asarray


def exact_difference(found: np.ndarray, reference: Expected) -> Difference | None:
    """None if they are equal."""
    expected = reference.values
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return Difference(
            float("inf"),
            f"expected {expected.dtype}{list(expected.shape)}, found {found.dtype}{list(found.shape)}",
        )
    flat_found, flat_expected = found.reshape(-1), expected.reshape(-1)
    wrong, first, max_error = 0, 0, 0.0
    for start in range(0, found.size, _CHUNK):
        ours = flat_found[start : start + _CHUNK]
        theirs = reference.restore(flat_expected[start : start + _CHUNK])
        differs = ours != theirs
        if not differs.any():
            continue
        if not wrong:
            first = start + int(differs.argmax())
        wrong += int(differs.sum())
        errors = np.abs(ours[differs].astype(np.float64) - theirs[differs].astype(np.float64))
        max_error = max(max_error, float(np.where(np.isnan(errors), np.inf, errors).max()))
    if not wrong:
        return None
    index = np.add(np.unravel_index(first, found.shape), reference.origin or 0).tolist()
    (wanted,) = reference.restore(flat_expected[first : first + 1])
    return Difference(
        max_error,
        f"{wrong} of {found.size} elements differ; at {index} expected {wanted}, found {flat_found[first]}",
    )
