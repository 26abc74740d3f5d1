"""Handles to arrays on devices, and which of them share memory."""

import functools
import threading
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from xrt.runtime import shardings
from xrt.runtime.errors import ArgumentError, HandleError
from xrt.runtime.metrics import Metrics, Ticket
from xrt.runtime.shardings import Shape
from xrt.runtime.unstable import Device

_SHARING = threading.Lock()


class Length(NamedTuple):
    """How much of a padded axis is data."""

    axis: int
    size: int


class ArrayType(NamedTuple):
    """A tuple, since every launch compares one for each argument."""

    shape: Shape  # With any padding.
    dtype: np.dtype[Any]
    sharding: Sharding
    length: Length | None = None

    @property
    def spec(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=self.sharding)

    @property
    def true_shape(self) -> Shape:
        return self.shape if self.length is None else resized(self.shape, *self.length)

    @property
    def shard_shape(self) -> Shape:
        return self.sharding.shard_shape(self.shape)

    def shard_on(self, device: Device) -> "ArrayType":
        return _shard_on(self, device)

    def __str__(self) -> str:
        return written(self.true_shape, self.dtype)


@functools.lru_cache(maxsize=4096)
def interned(array: ArrayType) -> ArrayType:
    """The one object for equal types, which a launch can then compare by identity."""
    return array


@functools.lru_cache(maxsize=4096)
def _shard_on(array: ArrayType, device: Device) -> ArrayType:
    sharding = shardings.on_device(device, array.sharding.memory_kind)
    return interned(ArrayType(array.shard_shape, array.dtype, sharding))


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def written(shape: Iterable[object], dtype: object) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def array_type(name: str, shape: Iterable[int], dtype: Any, sharding: Sharding) -> ArrayType:
    try:
        sizes = tuple(shape)
    except TypeError:
        raise ArgumentError(f"{name} needs a tuple as its shape, found {shape!r}") from None
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes):
        raise ArgumentError(f"{name} needs whole numbers as its shape, found {list(sizes)}")
    sizes = tuple(map(int, sizes))
    shardings.check_divides(name, sizes, sharding)
    return interned(ArrayType(sizes, device_dtype(name, dtype), sharding))


def device_dtype(name: str, given: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(given)
        bits = _bits_on_device(dtype)
    except (TypeError, ValueError):
        bits = None
    if bits is None:
        hint = "; pass jax.random.key_data(key)" if str(given).startswith("key<") else ""
        raise ArgumentError(f"{name} has dtype {given}, which a handle cannot hold{hint}")
    if bits < 8:
        raise ArgumentError(
            f"{name} is {dtype}; dtypes of less than a byte do not fit in a handle, so cast it first"
        )
    if bits >= 64 and (narrowed := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        raise ArgumentError(f"{name} is {dtype}, which JAX would narrow to {narrowed}; convert it first")
    return dtype


@functools.cache  # Every timed transfer asks.
def _bits_on_device(dtype: np.dtype[Any]) -> int | None:
    if dtype.kind == "b":
        return 8
    is_foreign = not dtype.isnative or dtype.kind == "m" or dtype in (np.longdouble, np.clongdouble)
    return None if is_foreign or not jnp.issubdtype(dtype, jnp.number) else jax.dtypes.itemsize_bits(dtype)


class Data:
    """A handle to an array on devices. Its memory is freed with the last live handle that shares it."""

    # There is no __init__, since a launch makes hundreds of these and calling one would double its cost.
    __slots__ = ("__weakref__", "_sharers", "ended", "storage", "ticket", "type")

    type: ArrayType
    storage: Any  # In the form that the client prefers.
    ticket: Ticket | None  # None unless it is live.
    ended: str  # Its state when it is not live.
    # For each device, the handles that use the same buffer. Unset until a buffer is shared.
    _sharers: dict[Device, "weakref.WeakSet[Data]"]

    @classmethod
    def over(cls, storage: Any, array: ArrayType, ticket: Ticket | None) -> Self:
        data = cls()
        data.type, data.storage, data.ticket = array, storage, ticket
        return data

    @property
    def is_shared(self) -> bool:
        return hasattr(self, "_sharers")

    @property
    def shape(self) -> Shape:
        return self.type.true_shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.type.dtype

    @property
    def sharding(self) -> Sharding:
        return self.type.sharding

    @property
    def spec(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=self.sharding)

    @property
    def state(self) -> str:
        """live, unfilled, deleted or donated."""
        return self.ended if self.ticket is None else "live"

    def __repr__(self) -> str:
        return f"Data({self.type}, {shardings.describe(self.sharding)}, {self.state})"

    def __reduce__(self) -> Any:
        # A second handle made behind the client's back would outlive a donation.
        raise TypeError("a handle cannot be copied or pickled; use client.reshard or transfer_from_device")

    def end(self, state: str) -> None:
        self.ended = state
        self.ticket = self.storage = None

    def share(self, device: Device, source: "Data") -> None:
        """Records that this handle uses the buffer that `source` has on `device`."""
        with _SHARING:
            for data in (self, source):
                if not data.is_shared:
                    data._sharers = {}
            self._sharers[device] = source._sharers.setdefault(device, weakref.WeakSet([source]))
            self._sharers[device].add(self)

    def aliases(self) -> set["Data"]:
        """The other live handles that share any of its memory."""
        with _SHARING:
            groups = self._sharers.values() if self.is_shared else ()
            return {other for group in groups for other in group if other.ticket and other is not self}

    def donate(self) -> None:
        """The device frees or reuses a donated buffer, so every handle to it becomes invalid."""
        if self.is_shared:
            for alias in self.aliases():
                alias.end("donated")
        self.end("donated")


_UNUSABLE = {
    "unfilled": "is a placeholder that no execution has filled; pass it as `into` first",
    "deleted": "was deleted",
    "donated": "was donated, or shared its memory with a handle that was",
}


def check_live(name: str, data: object, owner: Metrics) -> None:
    """Takes the owner, not its ticket: a ticket in a traceback's frame would count as a live handle."""
    if not isinstance(data, Data):
        raise ArgumentError(f"{name} is a {type(data).__name__}, not a handle; use transfer_to_device")
    if data.ticket is None:
        raise HandleError(f"{name} {_UNUSABLE[data.ended]}")
    if data.ticket is not owner.ticket:
        raise HandleError(
            f"{name} belongs to the {data.ticket.client} client, not this {owner.ticket.client} one"
        )
