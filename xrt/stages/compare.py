"""Compares what a device holds with what it should."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from xrt.runtime.data import written

_CHUNK = 1 << 20  # Elements at a time, so that checking a large payload takes little memory.


@dataclass(frozen=True)
class Verdict:
    passed: bool
    max_error: float | None = None
    detail: str | None = None


@dataclass(frozen=True)
class Expected:
    values: np.ndarray
    origin: Sequence[int] | None = None  # The global index of the first element.
    # Maps a chunk of `values` to what is really expected, which saves holding a second payload.
    restore: Callable[[np.ndarray], np.ndarray] = np.asarray


def holding(condition: object, otherwise: str) -> Verdict:
    return Verdict(True) if condition else Verdict(False, detail=otherwise)


def compare(found: np.ndarray, reference: Expected, tolerance: float = 0) -> Verdict:
    if not np.isfinite(tolerance):  # It would let anything pass.
        return Verdict(False, np.inf, "the reference itself is not finite")
    expected = reference.values
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        detail = (
            f"expected {written(expected.shape, expected.dtype)}, found {written(found.shape, found.dtype)}"
        )
        return Verdict(False, np.inf, detail)
    flat_found, flat_expected = found.reshape(-1), expected.reshape(-1)
    wrong, first, max_error = 0, 0, 0.0
    for start in range(0, found.size, _CHUNK):
        ours = flat_found[start : start + _CHUNK]
        theirs = reference.restore(flat_expected[start : start + _CHUNK])
        if (ours == theirs).all():
            continue
        with np.errstate(invalid="ignore"):
            errors = np.abs(ours.astype(np.float64) - theirs.astype(np.float64))
        errors = np.where(ours == theirs, 0, np.where(np.isnan(errors), np.inf, errors))
        differs = errors > tolerance
        if not wrong:
            first = start + int(differs.argmax())
        wrong, max_error = wrong + int(differs.sum()), max(max_error, float(errors.max()))
    if not wrong:
        return Verdict(True, max_error)
    index = np.add(np.unravel_index(first, found.shape), reference.origin or 0).tolist()
    (wanted,) = reference.restore(flat_expected[first : first + 1])
    beyond = f" by more than {tolerance:.3g}" if tolerance > 0 else ""
    place = f"at {index} expected {wanted}, found {flat_found[first]}"
    return Verdict(False, max_error, f"{wrong} of {found.size} elements differ{beyond}; {place}")
