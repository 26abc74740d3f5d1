"""Sorts a call's arguments into device values, host arrays, and what is compiled in."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from xrt.dispatch.arrays import Arrays
from xrt.dispatch.keys import HOST_ARRAYS
from xrt.dispatch.table import DEVICE, HOST
from xrt.graph import crossing
from xrt.graph.tracing import Operand
from xrt.runtime import lowering, shardings, unstable
from xrt.runtime.client import ComputationClient
from xrt.runtime.data import Data, check_live
from xrt.runtime.errors import ArgumentError

_ON_DEVICES = (Data, jax.Array, jax.ShapeDtypeStruct)
_ARRAYS = (*HOST_ARRAYS, *_ON_DEVICES)


class Arguments:
    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if unstable.is_tracing():
            raise ArgumentError("xrt.compile must be the outermost transform; apply grad, vmap or jit first")
        self._function, self._given = function, (args, kwargs)
        self._arrays = Arrays(self._given, _ARRAYS)
        self.handles = [leaf for leaf in self._arrays.found if type(leaf) is Data]

    @property
    def key(self) -> Hashable:
        """Equal for calls that can share a trace."""
        return self._arrays.key, tuple(map(_form, self._arrays.found)), unstable.trace_context()

    def flat_function(self) -> Callable[..., Any]:
        function = self._function
        return self._arrays.filling(lambda args, kwargs: function(*args, **kwargs))

    @property
    def is_placed(self) -> bool:
        """Whether the caller has said which devices to use."""
        placed = [at for at in self._arrays.found if _is_committed(at) and at.sharding is not None]
        return bool(placed) or not jax.sharding.get_mesh().empty

    def operands(self, mesh: Mesh | None = None) -> tuple[list[Operand], Sharding]:
        """With the devices of the call. If no argument is on any, NumPy arrays go there, as in `jit`."""
        named = self._named()
        placed = [(name, at.sharding) for name, at in named.items() if _is_committed(at)]
        home = lowering.home(placed, None if self.is_placed else _default_home(mesh))
        any_placed = any(isinstance(at, _ON_DEVICES) and not _is_in_host_memory(at) for at in named.values())
        operands = []
        for name, array in named.items():
            spec = jax.ShapeDtypeStruct(
                array.shape, _dtype(name, array), weak_type=getattr(array, "weak_type", False)
            )
            if _is_in_host_memory(array):
                operands.append(Operand(name, spec, HOST, is_resident=any_placed and array.ndim > 0))
            elif isinstance(array, jax.Array) and array.sharding.device_set != home.device_set:
                operands.append(Operand(name, spec, HOST))  # JAX put it on its default device.
            else:
                operands.append(Operand(name, spec.update(sharding=array.sharding), DEVICE))
        return operands, home

    def values(self, operands: Sequence[Operand], client: ComputationClient) -> list[Any]:
        values: list[Any] = []
        for operand, array in zip(operands, self._arrays.found, strict=True):
            if type(array) is Data:
                check_live(operand.name, array, client.metrics)
                values.append(array)
            elif isinstance(array, jax.ShapeDtypeStruct):
                raise ArgumentError(f"{operand.name} is a jax.ShapeDtypeStruct, which only explain takes")
            elif isinstance(array, jax.Array) and array.is_deleted():
                raise ArgumentError(f"{operand.name} has been deleted or donated")
            elif operand.side == DEVICE:
                values.append(client.handle_over(crossing.packed(array)))
            elif isinstance(array, jax.Array):
                values.append(np.asarray(crossing.packed(array)))
            else:
                values.append(crossing.packed(np.asarray(array, operand.spec.dtype)))
        return values

    def _named(self) -> dict[str, Any]:
        args, kwargs = self._given
        names = [
            *lowering.argument_names(self._function, args),
            *(
                f"argument {path[0].key}{jax.tree_util.keystr(path[1:])}"
                for path, _ in jax.tree.leaves_with_path(kwargs)
            ),
        ]
        return dict(zip(self._arrays.chosen(names), self._arrays.found, strict=True))


def _default_home(mesh: Mesh | None) -> Sharding | None:
    if mesh is not None:
        return NamedSharding(mesh, PartitionSpec())
    default = jax.config.values["jax_default_device"]
    return shardings.on_device(default) if isinstance(default, jax.Device) else None


def _form(array: Any) -> object:
    if type(array) is Data:
        return array.type
    if isinstance(array, HOST_ARRAYS):
        return type(array), array.shape, array.dtype
    return (
        array.shape,
        array.dtype,
        getattr(array, "weak_type", False),
        array.sharding,
        getattr(array, "committed", None),
    )


def _dtype(name: str, array: Any) -> Any:
    if isinstance(array, np.ma.MaskedArray) or (type(array) is Data and array.type.length):
        raise ArgumentError(f"{name} has a mask or a bounded dimension, which would be ignored")
    if not isinstance(array, HOST_ARRAYS):
        return array.dtype
    try:
        return jax.typeof(array).dtype
    except TypeError:
        raise ArgumentError(f"{name} has dtype {array.dtype}, which JAX cannot hold") from None


def _is_in_host_memory(array: Any) -> bool:
    if not isinstance(array, jax.Array):
        return isinstance(array, HOST_ARRAYS)
    device: Any = next(iter(array.sharding.device_set))
    is_elsewhere = device.platform != jax.default_backend() or array.sharding.memory_kind != "device"
    return bool(is_elsewhere and array.is_fully_addressable)


def _is_committed(array: Any) -> bool:
    return not _is_in_host_memory(array) and getattr(array, "committed", True)
