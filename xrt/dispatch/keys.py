"""Chooses a call's backend from its arguments."""

from collections.abc import Iterable

import jax
import numpy as np
from jax.sharding import Sharding

from xrt.dispatch.table import DEVICE, HOST
from xrt.runtime.data import Data
from xrt.runtime.errors import ArgumentError

INLINE = "inline"  # JAX's own arrays and tracers, on which a device kernel is simply called.
HOST_ARRAYS, _SEQUENCES = (np.ndarray, np.generic), (list, tuple)
_HOST_KEY, _DEVICE_KEY, _INLINE_KEY = 1, 2, 4
# The highest key of a set wins. With none, the operands are Python's own numbers.
_BACKENDS = (HOST, HOST, DEVICE, DEVICE, INLINE, INLINE, None, None)


def key_set(operands: Iterable[object]) -> int:
    keys = 0
    for operand in operands:
        if isinstance(operand, HOST_ARRAYS):
            keys |= _HOST_KEY
        elif isinstance(operand, Data):
            keys |= _DEVICE_KEY
        elif isinstance(operand, _SEQUENCES):
            keys |= key_set(operand)
        elif isinstance(operand, dict):
            keys |= key_set(operand.values())
        elif isinstance(operand, jax.Array):
            keys |= _INLINE_KEY
    return keys


def backend_of(name: str, keys: int) -> str:
    if backend := _BACKENDS[keys]:
        return backend
    raise ArgumentError(f"{name} was given both a handle and a jax.Array; pass one kind")


def backend_named(device: object) -> str:
    """Of a factory op, which has no operand to go by."""
    if isinstance(device, str) and device in (HOST, DEVICE):
        return device
    if isinstance(device, jax.Device | Sharding):
        return DEVICE
    raise ArgumentError(f"device must be 'host', 'device', a device or a sharding, found {device!r}")
