"""Finds the kernel for each call of an op."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MethodType, SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.sharding import Sharding

from xrt.config.schema import chosen_backends
from xrt.dispatch import keys, static
from xrt.dispatch.arrays import NUMBERS
from xrt.dispatch.backends import Compile, Devices, Kinds, host_kernel
from xrt.dispatch.keys import INLINE
from xrt.dispatch.ops import TABLE
from xrt.dispatch.snapshot import Identity
from xrt.dispatch.table import DEVICE, HOST, Kernel, Op, Schema, Table
from xrt.runtime.client import ComputationClient
from xrt.runtime.compilation import CACHED_PROGRAMS
from xrt.runtime.data import Data
from xrt.runtime.errors import ArgumentError
from xrt.runtime.startup import get_client

_BUILT_INS = {
    **{"_type": type, "_map": map, "_isinstance": isinstance},
    **{"_ndarray": np.ndarray, "_Data": Data, "_Places": (jax.Device, Sharding)},
}


@dataclass(frozen=True, eq=False)
class Resolved:
    """An op with something to call for every backend."""

    op: Op
    kernels: Mapping[str, Kernel]


class Dispatcher:
    """Experimental. `ops` has a function for each op of the table, which takes handles or NumPy arrays."""

    def __init__(
        self, client: ComputationClient, table: Table = TABLE, compile: Compile | None = None
    ) -> None:
        self.devices, self.table = Devices(client, compile), table
        self.ops, self.resolved, self.generation = SimpleNamespace(), dict[str, Resolved](), 0
        self._scope: dict[str, Any] = {**_BUILT_INS, "_dispatch": self.dispatch}
        self._general = functools.lru_cache(CACHED_PROGRAMS)(self._resolve_general)
        self.static_backends = chosen_backends("static_backends", None)
        table.followers.add(self)

    @property
    def static_backends(self) -> tuple[str, ...]:
        return self._static_backends

    @static_backends.setter
    def static_backends(self, backends: Iterable[str]) -> None:
        self._static_backends = tuple(chosen_backends("static_backends", backends))
        self.refresh()

    @property
    def source(self) -> str:
        """The generated code of `ops`."""
        return "\n\n".join(static.entry_source(op, self.static_backends) for op in self.table.ops.values())

    def call(self, function: Kernel | Primitive, /, *operands: Any, **params: Any) -> Any:
        """The general fallback: runs a JAX function or primitive that is not in the table."""
        if not isinstance(function, Primitive) and not callable(function):
            raise ArgumentError(f"expected a JAX function or primitive, found {type(function).__name__}")
        # Callable objects can be equal and yet differ. A bound method is new each time, and `==` is exact.
        key = function if isinstance(function, MethodType) else Identity(function)
        return self.dispatch(self._general(key, bool(operands)), operands, params)

    def dispatch(self, resolved: Resolved, operands: tuple[Any, ...], params: dict[str, Any]) -> Any:
        if operands:
            backend = keys.backend_of(resolved.op.schema.name, keys.key_set(operands))
        else:
            backend = keys.backend_named(params.get(DEVICE, HOST))
        return resolved.kernels[backend](*operands, **params)

    def resolve(self, op: Op, numbers: Kinds = NUMBERS) -> Resolved:
        host, device = op.kernels.get(HOST), op.kernels.get(DEVICE)
        kernels: dict[str, Kernel] = {}
        if op.composite:
            kernels = dict.fromkeys((HOST, DEVICE, INLINE), functools.partial(op.composite, self.ops))
        if device:
            kernels |= {DEVICE: self.devices.kernel(device, numbers), INLINE: device}
            if not (host or op.composite):
                host = host_kernel(device, numbers)
        if host:
            kernels[HOST] = _without_device(host) if op.schema.is_factory else host
        if DEVICE not in kernels:
            kernels |= {
                DEVICE: self.devices.through_host(op.schema.name, kernels[HOST]),
                INLINE: _not_traceable(op),
            }
        return Resolved(op, kernels)

    def refresh(self) -> None:
        """Gives each function of `ops` new code in place, so that one that a caller kept is never stale."""
        for name, op in self.table.ops.items():
            if name not in self.resolved or self.resolved[name].op is not op:
                self.resolved[name] = self._scope[f"_{name}_op"] = self.resolve(op)
                self._scope |= {
                    static.kernel_name(name, at): self.resolved[name].kernels[at] for at in (HOST, DEVICE)
                }
        entries: dict[str, Any] = {}
        exec(compile(self.source, "<xrt dispatch>", "exec"), self._scope, entries)
        for name, entry in entries.items():
            vars(self.ops).setdefault(name, entry).__code__ = entry.__code__
        self.generation += 1

    def _resolve_general(self, key: Identity | MethodType, has_operands: bool) -> Resolved:
        """With no schema to tell operands from shapes and axes, integers are compiled in."""
        function: Any = key.value if isinstance(key, Identity) else key
        if isinstance(function, Primitive):
            name, function = function.name, function.bind
        else:
            name = getattr(function, "__name__", "the function")
        return self.resolve(general_op(name, has_operands, device=function), (float, complex))


def general_op(name: str, has_operands: bool, **kernels: Kernel) -> Op:
    """One that is in no table."""
    return Op(Schema(name, rest="operands") if has_operands else Schema(name, params=(DEVICE,)), kernels)


def _without_device(kernel: Kernel) -> Kernel:
    return lambda device=HOST, **params: kernel(**params)


def _not_traceable(op: Op) -> Kernel:
    def refuse(*operands: Any, **params: Any) -> None:
        raise ArgumentError(
            f"{op.schema.name} has only a host kernel; inside a JAX function, use xrt.host_op"
        )

    return refuse


def get_dispatcher(client: str | None = None) -> Dispatcher:
    """Experimental. This process's one dispatcher for that client."""
    return _dispatcher_of(get_client(client))


@functools.cache
def _dispatcher_of(client: ComputationClient) -> Dispatcher:
    return Dispatcher(client)
