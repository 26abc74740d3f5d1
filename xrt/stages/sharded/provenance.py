"""Everything of the user's that a case depends on: for its id, and to notice a change during the run."""

import contextlib
import functools
import hashlib
import inspect
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

import jax
import numpy as np

from xrt.stages.agreement import digest
from xrt.stages.sharded.bits import raw
from xrt.stages.sharded.bound import Bound
from xrt.stages.sharded.files import files_of
from xrt.stages.sharded.target import TargetError, code_files, is_library
from xrt.stages.stamps import Stamp

# A target may map a whole corpus to take a few rows. Those rows are in the id, as inputs or constants.
_LARGEST_READ_BYTES = 64 * 2**20
_SYSTEM = ("/dev/", "/etc/", "/proc/", "/run/", "/sys/")
_recordings: list[list[Path]] = []


@dataclass(frozen=True)
class Provenance:
    digest: str  # It has no path in it, and nothing that depends on JAX's version.
    stamps: Sequence[Stamp]
    parts: Mapping[str, Sequence[Path]]  # Of each input that is a path.

    def refuse_changes(self) -> None:
        changed = [str(stamp.path) for stamp in self.stamps if stamp.has_changed]
        changed = changed or [path for path, parts in self.parts.items() if files_of(path) != parts]
        if changed:
            raise TargetError(
                f"{changed[0].removeprefix(f'{Path.cwd()}/')} has changed since the run began. "
                "Put it back and resume, or start a new run"
            )


def paths_of(bound: Bound) -> dict[str, str]:
    """By the input's name. They are absolute, since a pipeline may change the working directory."""
    return {at.array.name: str(Path(at.path).expanduser().absolute()) for at in bound.inputs if at.path}


def provenance_of(target: str, bound: Bound, read: Iterable[Path]) -> Provenance:
    """`read` has the files that the target opened itself."""
    parts = {path: files_of(path) for path in paths_of(bound).values()}
    whole = [*code_files(target), *(part for own in parts.values() for part in own)]
    stamps = [Stamp.of(path) for path in whole] + [
        Stamp.of(path, is_digested=path.stat().st_size <= _LARGEST_READ_BYTES)
        for path in dict.fromkeys(read)
        if path.is_file() and path not in whole
    ]
    inputs = [
        _array_digest(item.values) if item.values is not None else f"{item.array.dtype}{item.array.shape}"
        for item in bound.inputs
    ]
    constants = map(_array_digest, _arrays_held_by(bound.sharded.fn, bound.sharded.reference))
    words = [*(stamp.digest or "" for stamp in stamps), *inputs, *sorted(set(constants))]
    return Provenance(hashlib.sha256(" ".join(words).encode()).hexdigest(), stamps, parts)


@contextlib.contextmanager
def recording_reads(read: list[Path]) -> Iterator[None]:
    _add_hook_once()
    _recordings.append(read)
    try:
        yield
    finally:
        _recordings.pop()


@functools.cache
def _add_hook_once() -> None:
    sys.addaudithook(_note_read)


def _note_read(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not _recordings or isinstance(arguments[0], int):
        return
    path = Path(os.fsdecode(arguments[0])).absolute()
    own_name = str(path).removeprefix(str(Path.cwd()))
    # These hold a machine's settings, keys and caches, which must not enter an id.
    is_the_machines = str(path).startswith(_SYSTEM) or any(
        part.startswith(".") and part != ".." for part in own_name.split("/")
    )
    is_read = arguments[2] & os.O_ACCMODE == os.O_RDONLY
    if is_read and not is_the_machines and not is_library(str(path)) and _is_users_doing():
        _recordings[-1].append(path)


def _is_users_doing() -> bool:
    """It is not if an import does it, or JAX, which reads its compilation cache."""
    frame = inspect.currentframe()
    while frame and is_library(frame.f_code.co_filename):
        if frame.f_globals.get("__name__", "").partition(".")[0] in ("importlib", "jax"):
            return False
        frame = frame.f_back
    return frame is not None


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
