"""Loads a pipeline file by its path."""

import contextlib
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xrt.config import values
from xrt.config.paths import user_path
from xrt.config.shipped import named_pipelines
from xrt.errors import InputError
from xrt.harness.user_code import takes_one_argument, users_code
from xrt.wording import unknown

PLAN_AHEAD = "plan_ahead"
_MODULE = "xrt_pipeline"
_NEEDED_MODULES = ("xrt", "jax", "ray", "numpy", "pyarrow")


def find_pipeline(name: str) -> Path:
    if name in named_pipelines():
        return named_pipelines()[name]
    path = user_path(name)
    if path.is_file():
        return path.resolve()
    if path.suffix or path.name != name:
        raise InputError(f"pipeline: the file {name} does not exist")
    raise InputError(f"pipeline: {unknown('pipeline', name, named_pipelines())} Or give a Python file.")


def refuse_shadows(pipeline: Path) -> None:
    """The hosts and the helper processes look in these folders first, and would import the user's file."""
    for folder, name in itertools.product((Path.cwd(), pipeline.parent), _NEEDED_MODULES):
        if (path := folder / f"{name}.py").is_file():
            raise InputError(f"{path} would be imported in place of the package {name}; rename it")


@dataclass(frozen=True)
class Pipeline:
    path: Path
    run: Callable[[Any], None]
    plan_ahead: Callable[[Any], None] | None  # Asks for cases as `run` does, and has no other effect.


@contextlib.contextmanager
def loaded_pipeline(path: Path) -> Iterator[Pipeline]:
    """While it is loaded, the file can import its neighbours, as a script can."""
    # The shipped ones have plain names, such as bench, which would hide the user's modules.
    folders = [] if path in named_pipelines().values() else [str(path.parent)]
    sys.path[:0] = folders
    try:
        yield values.parse("pipeline", _executed, path)
    finally:
        sys.modules.pop(_MODULE, None)
        for folder in folders:
            sys.path.remove(folder)


def _executed(path: Path) -> Pipeline:
    """Not by `runpy`, since dataclasses and pickle must still find the module in `sys.modules` later."""
    sys.modules[_MODULE] = module = types.ModuleType(_MODULE)
    module.__file__, names = str(path), vars(module)
    with users_code(f"loading {path}"):
        exec(compile(path.read_bytes(), path, "exec"), names)
    for name in ("pipeline", PLAN_AHEAD) if PLAN_AHEAD in names else ("pipeline",):
        if not takes_one_argument(names.get(name)):
            raise ValueError(f"{path} must define a function `{name}(flow)`")
    return Pipeline(path, names["pipeline"], names.get(PLAN_AHEAD))
