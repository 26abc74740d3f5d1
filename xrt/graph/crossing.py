"""The form in which a value passes between steps. A handle holds neither a key nor a sub-byte dtype."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding

from xrt.graph.nodes import Value
from xrt.runtime.errors import ProgramError


def can_cross(value: Value) -> bool:
    return isinstance(value.aval, jax.core.ShapedArray)


def check_crosses(value: Value) -> None:
    if not can_cross(value):
        raise ProgramError(f"{value.name} is {value}, which cannot pass between partitions or to the host")


def is_key(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


def _widened(dtype: Any) -> np.dtype[Any] | None:
    if dtype == jax.dtypes.float0:
        return np.dtype(bool)
    if dtype == np.dtype(bool) or is_key(dtype) or jax.dtypes.itemsize_bits(dtype) >= 8:
        return None
    return np.dtype(np.int8 if jnp.issubdtype(dtype, jnp.integer) else np.float16)


def is_packed(dtype: Any) -> bool:
    is_numpys = isinstance(dtype, np.dtype) and (dtype.kind != "V" or dtype.type is np.void)
    return dtype == jax.dtypes.float0 or (not is_numpys and (is_key(dtype) or _widened(dtype) is not None))


def is_plain(value: Value) -> bool:
    return can_cross(value) and not is_packed(value.aval.dtype)


def packed(array: Any) -> Any:
    dtype = jax.typeof(array).dtype
    if is_key(dtype):
        return jax.random.key_data(array)
    if dtype == jax.dtypes.float0:
        return np.zeros(array.shape, bool)
    if (wide := _widened(dtype)) is None:
        return array
    # XLA would fold this cast into the op before it, whose result would then not wrap round or be rounded.
    return (jax.lax.optimization_barrier(array) if isinstance(array, jax.core.Tracer) else array).astype(wide)


def unpacked(array: Any, value: Value) -> Any:
    return unpacked_as(array, value.aval.dtype)


def unpacked_as(array: Any, dtype: Any) -> Any:
    if is_key(dtype):
        return jax.random.wrap_key_data(array, dtype=dtype)
    if dtype == jax.dtypes.float0:
        return np.zeros(array.shape, dtype)
    return array if _widened(dtype) is None else array.astype(dtype)


def spec_of(value: Value) -> jax.ShapeDtypeStruct:
    return packed_spec(value.aval.shape, value.aval.dtype)


def packed_spec(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    if is_key(dtype):
        data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(shape, dtype))
        return jax.ShapeDtypeStruct(data.shape, data.dtype)
    return jax.ShapeDtypeStruct(shape, _widened(dtype) or dtype)


def size_bytes(value: Value, sharding: Sharding | None = None) -> int:
    """Of the whole, or of the shards that this host's devices hold."""
    spec = spec_of(value)
    if sharding is None:
        return int(math.prod(spec.shape) * spec.dtype.itemsize)
    each = math.prod(sharding.shard_shape(spec.shape)) * spec.dtype.itemsize
    return int(each * len(sharding.addressable_devices))


@dataclass(frozen=True)
class Places:
    """Where an array from the host goes: on every device, unless the caller or its type says otherwise."""

    home: Sharding
    wanted: Mapping[Value, Sharding] = field(default_factory=dict)

    def of(self, value: Value) -> Sharding:
        spec = value.aval.sharding.spec
        if isinstance(self.home, NamedSharding) and any(spec.partitions):  # On a mesh of explicit axes.
            return NamedSharding(self.home.mesh, spec)
        return self.wanted.get(value, self.home)
