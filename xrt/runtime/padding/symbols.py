"""What a function's Python code can do with a symbolic length while it is traced."""

import builtins
import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.export import is_symbolic_dim

from xrt.runtime import unstable
from xrt.runtime.padding.sizes import Dimension
from xrt.runtime.sources import is_machinery


@contextlib.contextmanager
def as_a_number(symbol: Dimension) -> Iterator[None]:
    """`len(x)` gives the symbolic size, and a question whose answer depends on its value raises."""

    def size_of(item: Any, /) -> Any:
        try:
            return own(item)
        except TypeError:  # Python lets `__len__` return nothing but an int.
            size = item.shape[0] if isinstance(item, jax.core.Tracer) and item.ndim else None
            if _concerns(symbol, sys._getframe(1).f_globals.get("__file__") or "", size):
                return size
            raise

    # The watch holds a lock, so two threads cannot restore each other's `len`.
    with unstable.watching_dimensions(functools.partial(_refuse_guess, symbol)):
        own, builtins.len = builtins.len, size_of
        try:
            yield
        finally:
            builtins.len = own


def _concerns(symbol: Dimension, file: str, size: Dimension) -> bool:
    """JAX's own code is written for symbolic sizes as they are, and another thread's trace is not ours."""
    return getattr(size, "scope", None) is symbol.scope and not (file and is_machinery(file))


def _refuse_guess(symbol: Dimension, file: str, size: Dimension, other: Any) -> None:
    """JAX takes `x.shape[0] == 5` for false at every length."""
    if not _concerns(symbol, file, size):
        return
    if other is None:
        raise jax.errors.InconclusiveDimensionOperation(f"the size {size} is hashed")
    if is_symbolic_dim(other) or isinstance(other, int | float | np.number):
        # Unlike `==`, these raise unless they hold for every length or for none.
        _ = size < other or size > other
