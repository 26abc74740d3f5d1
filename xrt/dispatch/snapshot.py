"""A cache key for values that are compiled in. It follows their state, since `hash` and `==` need not.

So it tells 1 from 1.0 and True, 0.0 from -0.0, and an object from itself before a field changed.
"""

import copyreg
import enum
import functools
import hashlib
import io
import logging
import pathlib
import pickle
import struct
import sys
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from xrt.runtime.errors import ArgumentError

_ATOMS = frozenset({type(None), bool, int, str, bytes, range})
_CONTAINERS = (tuple, list, set, frozenset, dict, types.MappingProxyType)
# Their `==` says all that a trace can depend on.
_WITHOUT_STATE = (
    *(np.dtype, np.ufunc, pathlib.PurePath, types.GenericAlias, property),
    *(logging.Logger, io.IOBase, threading.Thread),
)
_WITHOUT_NATIVE_STATE = (object, type(threading.Lock()), type(threading.RLock()), threading.local)
_OUR_PACKAGES = frozenset({"jax", "jaxlib", "xrt"})
_LIBRARIES = _OUR_PACKAGES | sys.stdlib_module_names | {"numpy", "ml_dtypes"}
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, which no class written in Python has.
# Part of the key of all JAX's caches.
_TRACE = jax.make_user_context(None)


class Identity:
    """Keeps its object alive, so that no other gets the same id."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


class Snapshot:
    """Of all that can be reached from the values, each of which comes with its name for messages."""

    def __init__(self, named: Iterable[tuple[str, object]]) -> None:
        self._tokens: list[Any] = []
        self._seen: dict[int, int] = {}
        self.objects: list[object] = []  # Those that could change.
        for self._name, value in named:
            waiting = [value]
            while waiting:
                parts = self._read(waiting.pop())
                self._tokens.append(len(parts))
                waiting += parts
        self.key: Hashable = tuple(self._tokens)

    def tracing(self) -> Any:
        """A context in which an inner `jit` or `scan`, which goes by `hash`, reuses no earlier trace."""
        return _TRACE(object() if self.objects else _TRACE.value)

    def _read(self, value: Any) -> list[Any]:
        """Notes what is the value's own, and returns its parts."""
        note = self._tokens.append
        kind: Any = type(value)
        note(kind)
        if kind in _ATOMS:
            note(value)
        elif kind is float or kind is complex:
            note(struct.pack("dd", value.real, value.imag))
        elif kind is tuple:
            return list(value)
        elif isinstance(value, np.generic):
            note((value.dtype, value.tobytes()))
        elif isinstance(value, _WITHOUT_STATE):
            note(_by_equality(value))
        elif isinstance(value, type | types.ModuleType) and _package(value) in _LIBRARIES:
            note(Identity(value))
        elif id(value) in self._seen:
            note((self._seen[id(value)],))
        elif _is_machinery(value):
            note(_by_equality(value))
            return _attribute(lambda: value.__wrapped__)
        else:
            self._seen[id(value)] = len(self.objects)
            self.objects.append(value)
            if kind.__eq__ is object.__eq__:
                note(Identity(value))
            return self._state(value)
        return []

    def _state(self, value: Any) -> list[Any]:
        if isinstance(value, type):
            return [*value.__bases__, *self._namespace(vars(value), lambda at: hasattr(type(at), "__get__"))]
        if isinstance(value, types.ModuleType):
            return self._namespace(vars(value), lambda at: callable(at) or _is_imported(at, value))
        if isinstance(value, enum.Enum):
            return [value.value]
        if isinstance(value, types.FunctionType):
            return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value) or None]
        if isinstance(value, types.CellType):
            return _attribute(lambda: value.cell_contents)
        if isinstance(value, types.MethodType | types.BuiltinMethodType):
            self._tokens.append(value)
            return [value.__self__]
        if isinstance(value, weakref.ref):
            return [value()]
        kind: type = type(value)
        native, slots = _layout(kind)
        fields = [kind, getattr(value, "__dict__", None)]
        fields += [tuple(_attribute(functools.partial(slot.__get__, value))) for slot in slots]
        if isinstance(value, np.ndarray):
            self._tokens.append((value.dtype, value.shape))
            if value.dtype.hasobject:
                return [*fields, *value.ravel().tolist()]
            self._tokens.append(hashlib.sha256(np.ndarray.tobytes(value)).digest())
        elif native in _CONTAINERS:
            fields += value.items() if isinstance(value, Mapping) else value
        elif native not in _WITHOUT_NATIVE_STATE:
            fields += self._pickled(value)
        return fields

    def _namespace(self, names: Mapping[str, Any], is_code: Callable[[Any], bool]) -> list[Any]:
        """The data of a class or a module. Its code counts by identity."""
        own = [(name, at) for name, at in names.items() if not name.startswith(("__", "_abc_"))]
        self._tokens += [Identity(at) for _, at in own if is_code(at)]
        return [(name, at) for name, at in own if not is_code(at)]

    def _pickled(self, value: Any) -> list[Any]:
        """What a type that is not written in Python gives to `pickle`."""
        kind: Any = type(value)
        try:
            reduce = copyreg.dispatch_table.get(kind)
            reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        except (TypeError, pickle.PicklingError):
            # What such a type hashes by value is immutable.
            if kind.__hash__ is not object.__hash__ and _by_equality(value) is value:
                self._tokens.append(value)
                return []
            raise ArgumentError(
                f"{self._name} is compiled in, and is or holds a {kind.__name__}, whose state cannot "
                "be read, so a change to it would go unseen; pass only the values that the function needs"
            ) from None
        if isinstance(reduced, str):
            return [reduced]
        return [tuple(at) if isinstance(at, Iterator) else at for at in reduced[1:5]]


def frozen(*values: object) -> Hashable:
    return Snapshot(("a value", value) for value in values).key


def bound_to(function: Any) -> list[Any]:
    """The arguments that a callable brings along: a method's `self`, a partial's, or a callable object."""
    if isinstance(function, functools.partial):
        return [*function.args, *function.keywords.items(), *bound_to(function.func)]
    if isinstance(function, types.MethodType | types.BuiltinMethodType):
        return [] if isinstance(function.__self__, types.ModuleType) else [function.__self__]
    if isinstance(function, types.FunctionType) or _package(type(function)) in _LIBRARIES:
        return bound_to(function.__wrapped__) if hasattr(function, "__wrapped__") else []
    return [function]


def _package(named: type | types.ModuleType) -> str:
    return str(named.__module__ if isinstance(named, type) else named.__name__).partition(".")[0]


def _is_machinery(value: object) -> bool:
    """JAX's arrays, meshes and functions never change, but they fill caches. So do xrt's."""
    if isinstance(value, types.FunctionType):
        return value.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES
    return _package(type(value)) in _OUR_PACKAGES and not isinstance(value, functools.partial)


def _is_imported(value: object, by: types.ModuleType) -> bool:
    return isinstance(value, types.ModuleType) and not value.__name__.startswith(f"{by.__name__}.")


def _by_equality(value: object) -> Hashable:
    try:
        hash(value)
    except (TypeError, ValueError):  # A writable memoryview raises the second.
        return Identity(value)
    return value


def _attribute(read: Callable[[], object]) -> list[object]:
    try:
        return [read()]
    except (AttributeError, ValueError):  # An empty cell raises the second.
        return []


@functools.lru_cache(1024)
def _layout(kind: type) -> tuple[type, list[Any]]:
    """The nearest base that is not written in Python, and the slots of those that are."""
    slots: list[Any] = []
    for base in kind.__mro__:
        if base.__flags__ & _IMMUTABLE_TYPE or isinstance(vars(base).get("__new__"), types.BuiltinMethodType):
            break
        slots += [at for at in vars(base).values() if isinstance(at, types.MemberDescriptorType)]
    return base, slots
