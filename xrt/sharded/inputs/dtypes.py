"""Casts the user's arrays to the dtypes that they run in."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xrt.harness.user_code import UserError


def narrowed(dtype: Any) -> Any:
    """As JAX would make it: 64 bits become 32, unless the user has turned them on."""
    if not isinstance(dtype, np.dtype) or dtype.kind not in "iufc":
        return dtype
    native = dtype.newbyteorder("=")
    return native if native in (np.longdouble, np.clongdouble) else jax.dtypes.canonicalize_dtype(native)


@functools.cache
def is_inexact(dtype: np.dtype[Any]) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


@functools.cache
def epsilon(dtype: np.dtype[Any]) -> float:
    """The step from 1 to the next value."""
    return float(jnp.finfo(dtype).eps)


class MisfitError(UserError):
    """A number that a dtype cannot hold."""


def fitted(name: str, values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """Floats may round. Any other change of a value is refused."""
    if values.dtype == dtype:
        return values
    if values.dtype.kind in "OSUMm" or (values.dtype.kind == "c" and dtype.kind != "c"):
        raise UserError(f"{name} is {values.dtype}, which cannot become {dtype}")
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        changed = np.isfinite(values) & ~np.isfinite(cast) if is_inexact(dtype) else cast != values
    if changed.any():
        raise MisfitError(f"{name} holds {values[changed].flat[0]!s}, which does not fit {dtype}")
    return cast


def as_input(name: str, values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """Like `fitted`, but a value that the devices would flush to zero is refused too."""
    cast = fitted(name, values, dtype)
    if cast is not values and is_inexact(dtype) and values.dtype.itemsize > dtype.itemsize:
        sizes = np.abs(values)
        if (is_lost := (sizes > 0) & (sizes < jnp.finfo(dtype).tiny)).any():
            raise MisfitError(
                f"{name} holds {values[is_lost].flat[0]!s}, which would flush to zero in {dtype}; "
                "cast it yourself if you intend that"
            )
    return cast


def common_dtype(dtypes: Sequence[np.dtype[Any]]) -> np.dtype[Any]:
    """For the columns or parts of one array. NumPy would make floats of uint64 beside a signed type."""
    common = np.result_type(*dtypes)
    return np.dtype(np.int64) if common.kind == "f" and not any(map(is_inexact, dtypes)) else common


def promoted(name: str, values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """Casts to the common dtype. An integer that becomes a float must be exact in float32."""
    if values.dtype.kind in "iu" and is_inexact(dtype):
        with np.errstate(invalid="ignore"):
            if (values.astype(np.float32).astype(values.dtype) != values).any():
                raise MisfitError(
                    f"{name} has integers that would round as float32, the dtype that it gets from the "
                    "float columns or parts; store the integers as a separate input"
                )
    return fitted(name, values, dtype)
