"""A target's provenance, which also covers its inputs and the arrays that its functions hold."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, MethodType

import jax
import numpy as np

from xrt.harness.agreement import digest
from xrt.harness.provenance import Provenance, code_provenance
from xrt.harness.user_code import is_library
from xrt.sharded.bits import raw
from xrt.sharded.bound import Bound
from xrt.sharded.inputs.files import files_of


@dataclass(frozen=True)
class TargetProvenance(Provenance):
    parts: Mapping[str, Sequence[Path]]  # Of each input that is a path.

    def changes(self) -> list[str]:
        return super().changes() or [path for path, parts in self.parts.items() if files_of(path) != parts]


def paths_of(bound: Bound) -> dict[str, str]:
    """By the input's name. They are absolute, since a pipeline may change the working directory."""
    return {at.array.name: str(Path(at.path).expanduser().absolute()) for at in bound.inputs if at.path}


def provenance_of(target: str, bound: Bound, read: Iterable[Path]) -> Provenance:
    """`read` has the files that the target opened itself."""
    parts = {path: files_of(path) for path in paths_of(bound).values()}
    inputs = [
        _array_digest(item.values) if item.values is not None else f"{item.array.dtype}{item.array.shape}"
        for item in bound.inputs
    ]
    constants = map(_array_digest, _arrays_held_by(bound.sharded.fn, bound.sharded.reference))
    files = (part for own in parts.values() for part in own)
    found = code_provenance(target, read, files, [*inputs, *sorted(set(constants))])
    return TargetProvenance(found.digest, found.stamps, parts)


def _array_digest(values: np.ndarray) -> str:
    return f"{values.dtype}{values.shape}{digest(raw(values))}"


def _arrays_held_by(*functions: object) -> Iterator[np.ndarray]:
    """Found in the functions themselves, since the constants of a trace differ between versions of JAX."""
    waiting, seen = list(functions), dict[int, object]()
    while waiting:
        if id(held := waiting.pop()) in seen or isinstance(held, jax.core.Tracer):
            continue
        seen[id(held)] = held
        if not isinstance(held, np.ndarray | jax.Array):
            waiting += _references(held)
        elif isinstance(held.dtype, np.dtype) and not held.dtype.hasobject:
            yield np.asarray(held)


def _references(held: object) -> Iterator[object]:
    match held:
        case dict():
            yield from held.values()
        case list() | tuple():
            yield from held
        case functools.partial():
            yield from (held.func, held.args, held.keywords)
        case MethodType():
            yield from (held.__self__, held.__func__)
        case FunctionType():
            yield from (held.__defaults__, held.__kwdefaults__)
            for cell in held.__closure__ or ():
                with contextlib.suppress(ValueError):  # Its variable has no value yet.
                    yield cell.cell_contents
            if not is_library(held.__code__.co_filename):
                yield from map(held.__globals__.get, _names(held.__code__))
        case _ if not isinstance(held, type) and not inspect.ismodule(held):
            fields = getattr(held, "__dict__", {})
            home = getattr(sys.modules.get(type(held).__module__), "__file__", None)
            # A library's object may hold caches. A jitted function is one, and wraps the user's.
            yield fields if home and not is_library(home) else fields.get("__wrapped__")


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()
