"""A target's provenance, which also covers its inputs and the arrays that its functions hold."""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType

import jax
import numpy as np

from xrt.graph import crossing
from xrt.harness import carried
from xrt.harness.agreement import digest
from xrt.harness.provenance import Provenance, code_provenance
from xrt.harness.user_code import is_library
from xrt.sharded.bits import raw
from xrt.sharded.bound import Bound
from xrt.sharded.definition import Init
from xrt.sharded.inputs.files import files_of

_PLAIN = (str, bytes, int, float, complex, type(None), np.generic, np.dtype, jax.P, PurePath)


@dataclass(frozen=True)
class TargetProvenance(Provenance):
    parts: Mapping[str, Sequence[Path]]  # Of each input that is a path.

    def changes(self) -> list[str]:
        return super().changes() or [path for path, parts in self.parts.items() if files_of(path) != parts]


def paths_of(bound: Bound) -> dict[str, str]:
    """By the input's name. They are absolute, since a pipeline may change the working directory."""
    return {at.name: str(Path(at.path).expanduser().absolute()) for at in bound.leaves if at.path}


def provenance_of(target: str, bound: Bound, read: Iterable[Path]) -> Provenance:
    """`read` has the files that the target opened itself."""
    parts = {path: files_of(path) for path in paths_of(bound).values()}
    inputs = [
        f"{at.array.dtype}{at.array.shape}{at.leaf.bounds or ''}"
        if at.leaf.values is None
        else _digest(at.leaf.values)
        for at in bound.inputs
    ]
    inits = (at.fn for at in jax.tree.leaves(bound.sharded.inputs) if isinstance(at, Init))
    held = _held_by(bound.sharded.fn, bound.sharded.reference, *inits)
    constants = sorted({_digest(at) for at in held if isinstance(at, np.ndarray)})
    # No file holds the code of a notebook's function, or the values of its globals.
    code = map(_digest, _held_by(carried.HELD[target], opens_all=True)) if target in carried.PICKLED else ()
    files = (part for own in parts.values() for part in own)
    found = code_provenance(target, read, files, [*inputs, *constants, *code])
    return TargetProvenance(found.digest, found.stamps, parts)


def _digest(held: object) -> str:
    if isinstance(held, np.ndarray):
        return f"{held.dtype}{held.shape}{digest(raw(held))}"
    if isinstance(held, CodeType):
        return f"{digest(held.co_code)}{held.co_names}{list(map(_digest, held.co_consts))}"
    if isinstance(held, tuple) and all(isinstance(at, _PLAIN) for at in held):
        return repr(held)
    if isinstance(held, frozenset | set):
        return str(sorted(map(_digest, held)))
    return repr(held) if isinstance(held, _PLAIN) else getattr(held, "__qualname__", type(held).__qualname__)


def _held_by(*functions: object, opens_all: bool = False) -> Iterator[object]:
    """Found in the functions themselves, since the constants of a trace differ between versions of JAX."""
    waiting, seen = list(functions), dict[int, object]()
    while waiting:
        if isinstance(held := waiting.pop(), _PLAIN):
            yield held
        elif id(held) not in seen and not isinstance(held, jax.core.Tracer):
            seen[id(held)] = held
            if not isinstance(held, np.ndarray | jax.Array):
                yield held
                waiting += _references(held, opens_all)
            elif crossing.is_key(held.dtype) or not np.dtype(held.dtype).hasobject:
                yield np.asarray(jax.random.key_data(held) if crossing.is_key(held.dtype) else held)


def _references(held: object, opens_all: bool) -> Iterator[object]:
    """`opens_all` also looks into the objects of libraries, such as an `argparse.Namespace`."""
    match held:
        case dict():
            yield from (*held, *held.values())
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
            if held.__module__ == carried.MAIN or not is_library(held.__code__.co_filename):
                yield held.__code__
                yield from map(held.__globals__.get, _names(held.__code__))
        case type() if held.__module__ == carried.MAIN:
            yield from (at for name, at in vars(held).items() if not name.startswith("_") or callable(at))
        case _ if not isinstance(held, type) and not inspect.ismodule(held):
            fields = getattr(held, "__dict__", {})
            home = getattr(sys.modules.get(type(held).__module__), "__file__", None)
            # A library's object may hold caches. A jitted function is one, and wraps the user's.
            if opens_all:
                yield type(held)
                with contextlib.suppress(TypeError):  # It was imported, and has no state to be pickled.
                    yield held.__getstate__()
            elif home and not is_library(home):
                yield fields
            elif dataclasses.is_dataclass(held):
                yield from (fields.get(at.name) for at in dataclasses.fields(held))
            yield fields.get("__wrapped__")


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()
