"""Sorts a call's arguments into device values, host arrays, and what is compiled in."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from xrt.dispatch.arrays import NUMBERS, Arrays, is_number, narrowed, type_of
from xrt.dispatch.concrete import needed_numbers
from xrt.dispatch.keys import HOST_ARRAYS
from xrt.dispatch.snapshot import Snapshot, bound_to
from xrt.dispatch.table import DEVICE, HOST
from xrt.graph import crossing
from xrt.graph.statics import Statics
from xrt.graph.tracing import Operand
from xrt.runtime import lowering, shardings, unstable
from xrt.runtime.client import ComputationClient
from xrt.runtime.data import Data, check_live
from xrt.runtime.errors import ArgumentError

_ON_DEVICES = (Data, jax.Array, jax.ShapeDtypeStruct)
_ON_HOST = (*HOST_ARRAYS, *NUMBERS)
_ARRAYS = (*_ON_HOST, *_ON_DEVICES)


@dataclass(frozen=True, eq=False)
class _Static:
    """One leaf, whatever its value is."""

    value: Any


class Arguments:
    def __init__(
        self, function: Callable[..., Any], statics: Statics, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        if unstable.is_tracing():
            raise ArgumentError("xrt.compile must be the outermost transform; apply grad, vmap or jit first")
        if static := statics.among(args, kwargs):
            args = [_Static(value) if at in static else value for at, value in enumerate(args)]
            kwargs = {at: _Static(value) if at in static else value for at, value in kwargs.items()}
        # Flat, so that only the user's own containers have metadata.
        self._function, self._args, self._keywords = function, args, tuple(sorted(kwargs))
        self._given = (*args, *(kwargs[name] for name in self._keywords))
        self._arrays = Arrays(self._given, _ARRAYS)
        self.handles = [leaf for leaf in self._arrays.found if type(leaf) is Data]
        try:
            self.compiled_in = self._snapshot([""] * len(self._arrays.others))
        except ArgumentError:
            self.compiled_in = self._snapshot(self._names())  # Names are slow to find, so only errors do.

    @property
    def key(self) -> Hashable:
        """A key that is equal for calls that can share a trace."""
        leaves, others = self._arrays.leaves, self._arrays.others
        forms = [_form(leaf) if at is None else None for leaf, at in zip(leaves, others, strict=True)]
        return self._arrays.tree, self._keywords, self.compiled_in.key, *forms, unstable.trace_context()

    def flat_function(self) -> Callable[..., Any]:
        function, count, keywords = self._function, len(self._args), self._keywords

        def call(*given: Any) -> Any:
            values = [at.value if type(at) is _Static else at for at in given]
            return function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))

        return self._arrays.filling(call)

    def why_static(self, operands: Sequence[Operand]) -> str | None:
        """After a trace has failed: which numbers it needs the values of, and what to do about them."""
        found = self._arrays.found
        numbers = {at: item for at, item in enumerate(found) if isinstance(item, (*NUMBERS, np.generic))}
        needed = needed_numbers(self.flat_function(), [at.spec for at in operands], numbers)
        leaves = self._arrays.chosen(range(len(self._arrays.others)))
        lines = [f"It needs the value of {operands[at].name}. {self._remedy(leaves[at])}" for at in needed]
        return "\n".join(lines) or None

    @property
    def is_placed(self) -> bool:
        """Whether the caller has said which devices to use."""
        placed = [at for at in self._arrays.found if _is_committed(at) and at.sharding is not None]
        return bool(placed) or not jax.sharding.get_mesh().empty

    def operands(self, mesh: Mesh | None = None) -> tuple[list[Operand], Sharding]:
        """Also returns the call's devices. If no argument is on a device, NumPy arrays are uploaded."""
        named = self._named()
        placed = [(name, at.sharding) for name, at in named.items() if _is_committed(at)]
        home = lowering.home(placed, None if self.is_placed else _default_home(mesh))
        any_placed = any(isinstance(at, _ON_DEVICES) and not _is_in_host_memory(at) for at in named.values())
        operands = []
        for name, array in named.items():
            spec = _spec(name, array)
            if _is_in_host_memory(array):
                operands.append(Operand(name, spec, HOST, is_resident=any_placed and spec.ndim > 0))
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
                raise ArgumentError(
                    f"{operand.name} is a jax.ShapeDtypeStruct, which only xrt.explain accepts"
                )
            elif isinstance(array, jax.Array) and array.is_deleted():
                raise ArgumentError(f"{operand.name} has been deleted or donated")
            elif operand.side == DEVICE:
                values.append(client.handle_over(crossing.packed(array)))
            elif isinstance(array, jax.Array):
                values.append(np.asarray(crossing.packed(array)))
            else:
                values.append(crossing.packed(narrowed(operand.name, array)))
        return values

    def _snapshot(self, names: Sequence[str]) -> Snapshot:
        named = [("the function's own object", at) for at in bound_to(self._function)]
        named += [("the static part of a pytree", at) for at in self._arrays.metadata]
        for at, (name, leaf) in enumerate(zip(names, self._arrays.others, strict=True)):
            if type(leaf) is _Static:
                try:
                    hash(leaf.value)
                except TypeError as error:
                    raise ArgumentError(f"{name} is static, so it must be hashable; {error}") from None
                named.append((name, leaf.value))
            elif leaf is not None:
                raise ArgumentError(
                    f"{name} is a {type(leaf).__name__}, which is not an array or number. {self._remedy(at)}"
                )
        return Snapshot(named)

    def _remedy(self, leaf: int) -> str:
        owners = [at for at, given in enumerate(self._given) for _ in jax.tree.leaves(given)]
        owner, count = owners[leaf], len(self._args)
        option = f"argnums={owner}" if owner < count else f"argnames={self._keywords[owner - count]!r}"
        try:
            hash(self._given[owner])
        except TypeError:
            if not jax.tree_util.all_leaves([self._given[owner]]):
                return (
                    "Pass it as an argument of its own, and list that in static_argnums or static_argnames."
                )
            return f"Make it hashable, and then static with static_{option}."
        return f"Make it static with static_{option}."

    def _names(self) -> list[str]:
        """One for each leaf."""
        by_keyword = zip(self._keywords, self._given[len(self._args) :], strict=True)
        return [
            *lowering.argument_names(self._function, self._args),
            *(
                f"argument {name}{jax.tree_util.keystr(path)}"
                for name, given in by_keyword
                for path, _ in jax.tree.leaves_with_path(given)
            ),
        ]

    def _named(self) -> dict[str, Any]:
        return dict(zip(self._arrays.chosen(self._names()), self._arrays.found, strict=True))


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
    if isinstance(array, NUMBERS):
        return type(array) if type(array) in NUMBERS else type_of(array)
    return (
        array.shape,
        array.dtype,
        getattr(array, "weak_type", False),
        array.sharding,
        getattr(array, "committed", None),
    )


def _spec(name: str, array: Any) -> jax.ShapeDtypeStruct:
    if is_number(array):
        return type_of(array)
    return jax.ShapeDtypeStruct(
        array.shape, _dtype(name, array), weak_type=getattr(array, "weak_type", False)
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
        return isinstance(array, _ON_HOST)
    device: Any = next(iter(array.sharding.device_set))
    is_elsewhere = device.platform != jax.default_backend() or array.sharding.memory_kind != "device"
    return bool(is_elsewhere and array.is_fully_addressable)


def _is_committed(array: Any) -> bool:
    return not _is_in_host_memory(array) and getattr(array, "committed", True)
