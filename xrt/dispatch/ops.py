"""The built-in ops. One that is named like a JAX primitive means the same, and graphs use it for that."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from xrt.dispatch.table import Table

_UNARY = {"neg": "negative", **{name: name for name in ("abs", "exp", "log", "sqrt", "sin", "cos", "tanh")}}
_BINARY = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "divide": "divide", "matmul": "matmul"},
    **{"eq": "equal", "ne": "not_equal"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
}
# NumPy and jax.numpy agree on these. The first argument is the library.
_SHARED: dict[str, Any] = {
    "reshape(x, *, new_sizes)": lambda xp, x, new_sizes: xp.reshape(x, new_sizes),
    "transpose(x, *, permutation)": lambda xp, x, permutation: xp.transpose(x, permutation),
    "squeeze(x, *, dimensions)": lambda xp, x, dimensions: xp.squeeze(x, tuple(dimensions)),
    "concatenate(*arrays, dimension=0)": lambda xp, *arrays, dimension: xp.concatenate(arrays, dimension),
    "stack(*arrays, axis=0)": lambda xp, *arrays, axis: xp.stack(arrays, axis),
    "unstack(x, *, axis=0)": lambda xp, x, axis: tuple(xp.moveaxis(x, axis, 0)),
    "full(*, shape, value, dtype='float32', device='device')": lambda xp, shape, value, dtype: xp.full(
        shape, value, dtype
    ),
}


def _host_sum(x: Any, *, axes: Sequence[int]) -> Any:
    """NumPy would widen integers, and along a leading axis it adds floats one by one."""
    wide = np.complex128 if x.dtype.kind == "c" else np.float64
    return np.sum(x, tuple(axes), wide if jnp.issubdtype(x.dtype, jnp.inexact) else x.dtype).astype(x.dtype)


def _host_extreme(choose: np.ufunc, wants_sign: bool, x: Any, y: Any) -> Any:
    """XLA has -0.0 below 0.0. NumPy gives either, and a later division would show which."""
    found = choose(x, y)
    if not _has_float_zero(found):
        return found
    is_other = (x == y) & (np.signbit(x) != np.signbit(y)) & (np.signbit(found) != wants_sign)
    return np.where(is_other, -found, found)


def _host_reduce_max(x: Any, *, axes: Sequence[int]) -> Any:
    found = np.max(x, tuple(axes))
    if not _has_float_zero(found):
        return found
    return np.where(np.any((x == 0) & ~np.signbit(x), tuple(axes)), np.abs(found), found)


def _has_float_zero(array: Any) -> bool:
    return bool(np.count_nonzero(array == 0) and jnp.issubdtype(array.dtype, jnp.floating))


def _host_broadcast(x: Any, *, shape: Sequence[int], broadcast_dimensions: Sequence[int]) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, np.shape(x), strict=True))
    return np.broadcast_to(np.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _host_iota(*, shape: Sequence[int], dimension: int, dtype: Any) -> np.ndarray:
    steps = np.arange(shape[dimension]).astype(dtype)
    return _host_broadcast(steps, shape=shape, broadcast_dimensions=[dimension])


def _mean(ops: Any, x: Any, *, axes: Sequence[int]) -> Any:
    x = x if jnp.issubdtype(x.dtype, jnp.inexact) else ops.mul(x, 1.0)
    return ops.divide(ops.reduce_sum(x, axes=axes), int(np.prod([x.shape[axis] for axis in axes])))


def built_in_ops() -> Table:
    table = Table()
    for names, operands in ((_UNARY, "x"), (_BINARY, "x, y")):
        for name, in_numpy in names.items():
            table.register(f"{name}({operands})", host=getattr(np, in_numpy), device=getattr(jnp, in_numpy))
    for schema, kernel in _SHARED.items():
        table.register(schema, host=partial(kernel, np), device=partial(kernel, jnp))
    table.register("max(x, y)", host=partial(_host_extreme, np.maximum, False), device=jnp.maximum)
    table.register("min(x, y)", host=partial(_host_extreme, np.minimum, True), device=jnp.minimum)
    table.register(
        "reduce_max(x, *, axes)", host=_host_reduce_max, device=lambda x, axes: jnp.max(x, tuple(axes))
    )
    table.register("reduce_sum(x, *, axes)", host=_host_sum, device=lax.reduce_sum)
    table.register(
        "broadcast_in_dim(x, *, shape, broadcast_dimensions)",
        host=_host_broadcast,
        device=lax.broadcast_in_dim,
    )
    table.register(
        "iota(*, shape, dimension=0, dtype='int32', device='device')",
        host=_host_iota,
        device=lax.broadcasted_iota,
    )
    table.register("square(x)", composite=lambda ops, x: ops.mul(x, x))
    table.register("relu(x)", composite=lambda ops, x: ops.max(x, 0))
    table.register("mean(x, *, axes)", composite=_mean)
    table.register(
        "zeros(*, shape, dtype='float32', device='device')",
        composite=lambda ops, **params: ops.full(value=0, **params),
    )
    return table


TABLE = built_in_ops()
register_op = TABLE.register
