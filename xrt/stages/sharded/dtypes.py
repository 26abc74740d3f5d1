"""Brings the user's arrays to the dtypes that run, and says how closely results of a dtype must agree."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xrt.stages.sharded.target import TargetError

# A TPU's exp, log and tanh can miss by thousands of units in the last place of a float32.
_LEAST_RTOL = 1e-3
_MOST_RTOL = 0.25
_ROUNDINGS = 4
# The step from 1 to the next value, for the floats narrower than float32, as StableHLO writes them.
_NARROW_FLOAT = re.compile(r"[<x](bf16|f16|f[468]E\dM(\d))\w*>")
_STEPS = {"bf16": 2.0**-7, "f16": 2.0**-10}


def narrowed(dtype: Any) -> Any:
    """As JAX would make it: 64 bits become 32, unless the user has turned them on."""
    if not isinstance(dtype, np.dtype) or dtype.kind not in "iufc":
        return dtype
    native = dtype.newbyteorder("=")
    return native if native in (np.longdouble, np.clongdouble) else jax.dtypes.canonicalize_dtype(native)


def is_inexact(dtype: np.dtype[Any]) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


class MisfitError(TargetError):
    """A number that a dtype cannot hold."""


def fitted(name: str, values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """Floats may round. Any other change of a value is refused."""
    if values.dtype == dtype:
        return values
    if values.dtype.kind in "OSUMm" or (values.dtype.kind == "c" and dtype.kind != "c"):
        raise TargetError(f"{name} is {values.dtype}, which cannot become {dtype}")
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        changed = np.isfinite(values) & ~np.isfinite(cast) if is_inexact(dtype) else cast != values
    if changed.any():
        raise MisfitError(f"{name} holds {values[changed].flat[0]!s}, which does not fit {dtype}")
    return cast


def default_rtol(stablehlo: str) -> float:
    """From the narrowest float anywhere in the program, since sharding can flip any of its roundings."""
    steps = [2.0 ** -int(bits) if bits else _STEPS[name] for name, bits in _NARROW_FLOAT.findall(stablehlo)]
    return min(_MOST_RTOL, max(_LEAST_RTOL, _ROUNDINGS * max(steps, default=0)))


def typical_size(values: np.ndarray) -> float:
    """The median magnitude of what is finite and not zero. A few huge values, such as masks, leave it be."""
    sizes = np.abs(values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)).reshape(-1)
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.median(sizes)) if sizes.size else 0.0
