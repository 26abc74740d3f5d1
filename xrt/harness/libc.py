"""Calls into the C library that NumPy does not offer."""

import ctypes
import resource

import numpy as np

_LIBC = ctypes.CDLL(None)
_LIBC.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def same_bytes(first: np.ndarray, second: np.ndarray) -> bool:
    """In one pass, with no temporary array and without the GIL."""
    first, second = np.ascontiguousarray(first), np.ascontiguousarray(second)
    return first.nbytes == second.nbytes and not _LIBC.memcmp(
        first.ctypes.data, second.ctypes.data, first.nbytes
    )


def give_back_freed_memory() -> None:
    """glibc keeps freed memory for the thread that freed it, so a sweep's payloads would accumulate."""
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)


def page_faults() -> int:
    """Of this process so far. The first touch of fresh memory is a fault, and can outlast a copy into it."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
