"""What a user writes to put work or an array on the host. Both also work under plain `jax.jit`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback

from xrt.dispatch.arrays import Arrays, narrowed
from xrt.dispatch.keys import HOST_ARRAYS
from xrt.runtime.errors import ArgumentError

_TO_HOST = "xrt.to_host"


@dataclass(frozen=True, eq=False)
class _HostCall:
    name: str
    call: Callable[..., Any]
    result: Any
    is_pure: bool

    def __call__(self, *arrays: Any) -> Any:
        """JAX would pair results with their types by position alone, and let integers wrap."""
        found, name = self.call(*map(np.asarray, arrays)), f"the result of the host_op {self.name}"
        if _names_in(found) != _names_in(self.result):
            ours, theirs = map(jax.tree.structure, (found, self.result))
            raise ArgumentError(f"the host_op {self.name} returned {ours}, expected {theirs}")
        if any(isinstance(at, np.ma.MaskedArray) for at in jax.tree.leaves(found)):
            raise ArgumentError(f"{name} has a mask, which would be ignored")
        return jax.tree.map(lambda at: narrowed(name, np.asarray(at)), found)


def _names_in(tree: Any) -> list[list[object]]:
    """The dict keys on the way to each leaf that is in a dict. Other containers keep their order."""
    paths = [path for path, _ in jax.tree.leaves_with_path(tree)]
    keys = [[at.key for at in path if isinstance(at, jax.tree_util.DictKey)] for path in paths]
    return keys if len(keys) > 1 and any(keys) else []


def host_op(
    function: Callable[..., Any] | None = None, *, result: Any = None, ordered: bool | None = None
) -> Any:
    """Lets a traced function call one that needs real values. It gets NumPy arrays, and may be a decorator.

    `result` has the shapes and dtypes that it returns: a pytree of `jax.ShapeDtypeStruct`s, or a function
    from the arguments to one. By default it returns one array like its first.

    `xrt.compile` always runs it, and in order, unless `ordered` is False. True binds JAX's transforms too.
    """
    if function is None:
        return functools.partial(host_op, result=result, ordered=ordered)
    if not callable(function):
        raise ArgumentError(f"host_op takes a function, found {type(function).__name__}")
    name = getattr(function, "__name__", type(function).__name__)

    @functools.wraps(function)
    def traceable(*args: Any, **kwargs: Any) -> Any:
        arrays = Arrays((args, kwargs), (jax.Array, *HOST_ARRAYS))
        if result is None and not arrays.found:
            raise ArgumentError(f"host_op {name} has no array argument, so it needs a `result`")
        like = arrays.found[0] if result is None else result
        like = like(*args, **kwargs) if callable(like) else like
        specs = jax.tree.map(lambda at: jax.ShapeDtypeStruct(at.shape, jnp.result_type(at.dtype)), like)
        filled = arrays.filling(lambda args, kwargs: function(*args, **kwargs))
        call = _HostCall(name, filled, specs, is_pure=ordered is not None and not ordered)
        if ordered or not jax.tree.leaves(specs):  # With no result, it is there for its effects.
            return io_callback(call, specs, *arrays.found, ordered=bool(ordered))
        return jax.pure_callback(call, specs, *arrays.found, vmap_method="sequential")

    return traceable


def to_host(arrays: Any) -> Any:
    """Makes arrays host-resident: ops on them alone run on the host, and they are returned as NumPy."""
    return jax.tree.map(lambda array: checkpoint_name(jnp.asarray(array), _TO_HOST), arrays)


def is_to_host(eqn: Any) -> bool:
    return bool(eqn.primitive.name == "name" and eqn.params["name"] == _TO_HOST)


def host_op_name(eqn: Any) -> str | None:
    return called.name if (called := _host_call(eqn)) else None


def may_have_effects(eqn: Any) -> bool:
    """Whether it is a host_op that the user has not declared free of them."""
    return (called := _host_call(eqn)) is not None and not called.is_pure


def _host_call(eqn: Any) -> _HostCall | None:
    called = getattr(eqn.params.get("callback"), "callback_func", None)
    return called if isinstance(called, _HostCall) else None


def op_name(eqn: Any) -> str:
    """As the user wrote it."""
    return "to_host" if is_to_host(eqn) else "host_op" if host_op_name(eqn) else str(eqn.primitive.name)
