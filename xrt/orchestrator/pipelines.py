"""Loads a pipeline file by its path."""

import contextlib
import inspect
import itertools
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from xrt.config.paths import user_path
from xrt.config.shipped import named_pipelines
from xrt.errors import InputError
from xrt.wording import unknown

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


@contextlib.contextmanager
def loaded_pipeline(path: Path) -> Iterator[Callable[[Any], None]]:
    """While it is loaded, the file can import its neighbours, as a script can."""
    module = types.ModuleType(_MODULE)
    module.__file__ = str(path)
    sys.modules[_MODULE] = module  # Dataclasses look their module up.
    # The shipped ones have plain names, such as bench, which would hide the user's modules.
    folders = [] if path in named_pipelines().values() else [str(path.parent)]
    sys.path[:0] = folders
    try:
        yield _pipeline_function(path, module)
    finally:
        for folder in folders:
            sys.path.remove(folder)
        sys.modules.pop(_MODULE, None)


def _pipeline_function(path: Path, module: types.ModuleType) -> Callable[[Any], None]:
    try:
        exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    except SyntaxError as error:
        raise InputError(f"pipeline: {error.filename}, line {error.lineno}: {error.msg}") from None
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f", line {frames[-1].lineno}" if frames else ""
        raise InputError(f"pipeline: {path}{where}: {type(error).__name__}: {error}") from None
    function: Callable[[Any], None] = vars(module).get("pipeline")  # type: ignore[assignment]
    try:
        inspect.signature(function).bind("flow")
    except TypeError:
        raise InputError(f"pipeline: {path} must define a function `pipeline(flow)`") from None
    return function


def users_traceback(error: BaseException, path: Path) -> str:
    """The traceback from the pipeline's own first frame on."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename != str(path):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames or error.__traceback__)).strip()
