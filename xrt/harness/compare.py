"""Compares what a device holds with what it should."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xrt.harness import libc
from xrt.runtime.data import written

_CHUNK = 1 << 20  # Elements at a time, so that checking a large payload takes little memory.


@dataclass(frozen=True)
class Verdict:
    passed: bool | None  # None if the check was skipped.
    max_error: float | None = None
    detail: str | None = None
    digest: str | None = None  # Of the bits that the device held.


@dataclass(frozen=True)
class Expected:
    values: np.ndarray
    origin: Sequence[int] | None = None  # The global index of the first element.
    allows_nan: bool = False  # Where `values` has one too.


def holding(condition: object, otherwise: str) -> Verdict:
    return Verdict(True) if condition else Verdict(False, detail=otherwise)


def compare(found: np.ndarray, reference: Expected, tolerance: float = 0, rtol: float = 0) -> Verdict:
    """An element may be off by `tolerance`, and by `rtol` times what is expected."""
    if not np.isfinite(tolerance):  # It would let anything pass.
        return Verdict(False, np.inf, "the reference itself is not finite")
    expected = reference.values
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        detail = (
            f"expected {written(expected.shape, expected.dtype)}, found {written(found.shape, found.dtype)}"
        )
        return Verdict(False, np.inf, detail)
    flat_found, flat_expected = found.reshape(-1), expected.reshape(-1)
    if found.dtype.kind in "iu" and libc.same_bytes(flat_found, flat_expected):
        return Verdict(True, 0.0)
    wide = np.complex128 if found.dtype.kind == "c" else np.float64
    wrong, first, max_error = 0, 0, 0.0
    for start in range(0, found.size, _CHUNK):
        ours = flat_found[start : start + _CHUNK]
        theirs = flat_expected[start : start + _CHUNK]
        if (same := ours == theirs).all():
            continue
        if reference.allows_nan:
            same |= (ours != ours) & (theirs != theirs)
        with np.errstate(invalid="ignore"):
            errors = np.abs(ours.astype(wide) - theirs.astype(wide))
            errors = np.where(same, 0, np.where(np.isnan(errors), np.inf, errors))
        allowed = (
            tolerance + rtol * np.abs(np.nan_to_num(theirs.astype(wide), False, 0, 0, 0))
            if rtol
            else tolerance
        )
        # With no tolerance, 64-bit integers must not pass by rounding to the same float.
        differs = errors > allowed if tolerance or rtol else ~same
        if not wrong:
            first = start + int(differs.argmax())
        wrong, max_error = wrong + int(differs.sum()), max(max_error, float(errors.max()))
    if not wrong:
        return Verdict(True, max_error)
    index = global_index(first, found.shape, reference.origin)
    bounds = [f"{tolerance:.3g}"] * bool(tolerance) + [f"{rtol:.3g} of their size"] * bool(rtol)
    beyond = f" by more than {' plus '.join(bounds)}" if bounds else ""
    place = f"at {index} expected {flat_expected[first]!s}, found {flat_found[first]!s}"
    return Verdict(False, max_error, f"{wrong} of {found.size} elements differ{beyond}; {place}")


def global_index(position: int, shape: Sequence[int], origin: Sequence[int] | None) -> list[int]:
    """Of the element at that position in a flattened part."""
    return [int(at) for at in np.add(np.unravel_index(position, shape), origin or 0)]
