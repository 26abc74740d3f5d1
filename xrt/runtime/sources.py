"""Finds the user's line behind an equation."""

import functools
import itertools
import linecache
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxprs_in_params

from xrt.config.shipped import PACKAGE

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_JAX = Path(jax.__file__).resolve().parent
_TRACERS = "xrt/graph/tracing.py", "xrt/sharded/call.py", "xrt/runtime/padding/tracing.py"


class Source(NamedTuple):
    place: str  # FILE:LINE
    code: str


@functools.cache
def is_machinery(file: str) -> bool:
    path = Path(file).resolve()
    is_python = path.is_relative_to(_STANDARD_LIBRARY) and "site-packages" not in path.parts
    is_ours = path.is_relative_to(PACKAGE) and not path.is_relative_to(PACKAGE / "examples")
    return is_python or is_ours or path.is_relative_to(_JAX) or path.is_relative_to(_JAX.with_name("jaxlib"))


def callee_of(eqn: Any) -> Any:
    """The jaxpr that a call primitive runs."""
    return next(eqn.params[name] for name in ("jaxpr", "call_jaxpr", "call") if name in eqn.params)


def has_stale_lines(callee: Any) -> bool:
    """JAX caches the trace of its own functions, so their source lines may be those of an earlier call."""
    file = getattr(callee, "jaxpr", callee).debug_info.func_filename
    return not file or is_machinery(file)


def source_of(eqn: Any) -> Source:
    frames = eqn.source_info.traceback.frames if eqn.source_info.traceback else ()
    called = innermost((frame.file_name, frame.line_num) for frame in frames)
    return called or _definition(eqn) or Source("an unknown line", "")


def _definition(eqn: Any) -> Source | None:
    """A `shard_map` that is the whole function is called by xrt, so its body's line stands for it."""
    bodies = (body.debug_info for body in jaxprs_in_params(eqn.params))
    return innermost(
        (body.func_filename, body.func_lineno) for body in bodies if body.func_filename and body.func_lineno
    )


def source_of_error(error: BaseException) -> Source | None:
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return innermost((frame.filename, frame.lineno or 0) for frame in frames)


def place_of_error(error: BaseException) -> str | None:
    source = source_of_error(error)
    return source.place if source else None


def innermost(frames: Iterable[tuple[str, int]]) -> Source | None:
    """The innermost frame of the user's traced code, or else of an installed library that it calls."""
    inside = itertools.takewhile(lambda frame: not frame[0].endswith(_TRACERS), frames)
    theirs = [frame for frame in inside if not is_machinery(frame[0])]
    if not theirs:
        return None
    file, line = min(theirs, key=lambda frame: "site-packages" in frame[0])
    return Source(f"{file.removeprefix(f'{Path.cwd()}/')}:{line}", linecache.getline(file, line).strip())
