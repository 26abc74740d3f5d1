"""Imports and calls the user's code, and reports its mistakes with their own traceback."""

import ast
import contextlib
import functools
import importlib
import inspect
import itertools
import operator
import os
import re
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import jax

from xrt.config.shipped import PACKAGE
from xrt.graph.tracing import HOST_OP_HINT, NEEDS_VALUES
from xrt.harness import carried
from xrt.runtime.sources import is_machinery
from xrt.wording import unknown

_TARGET = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*")
_LIBRARIES = [
    Path(str(folder)).resolve()
    for folder in (PACKAGE, sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
]
_STATIC_HINT = "Every input is traced. Give a static argument to fn itself, with functools.partial."
_settings: dict[str, dict[str, Any]] = {}


class UserError(ValueError):
    """A mistake in the user's code, or in what it returns."""


def target_text(value: object, form: str = "MODULE:FUNCTION, such as my_module:build") -> str:
    text = str(value).strip()
    if not _TARGET.fullmatch(text) or ".py:" in text:
        raise ValueError(f"expected {form}, found {value!r}")
    return text


@contextlib.contextmanager
def users_code(doing: str, *not_theirs: type[Exception]) -> Iterator[None]:
    passed_on: tuple[type[Exception], ...] = (UserError, *not_theirs)
    try:
        yield
    except passed_on:
        raise
    except (Exception, SystemExit) as error:
        hint = f"\n{HOST_OP_HINT}" if isinstance(error, NEEDS_VALUES) else ""
        hint = f"\n{_STATIC_HINT}" if "Non-hashable static arguments" in str(error) else hint
        raise UserError(f"{doing} raised {with_users_traceback(error)}{hint}") from None


@contextlib.contextmanager
def own_settings(target: str) -> Iterator[None]:
    """What a module sets in `jax.config`, such as 64-bit mode, holds in each of its cases and in no other."""
    is_carried, before = target in carried.PICKLED or target in carried.HELD, dict(jax.config.values)
    module = target if is_carried else target.partition(":")[0]
    for name, value in _settings.get(module, {}).items():
        jax.config.update(name, value)
    try:
        yield
    finally:
        _settings[module] = {name: at for name, at in jax.config.values.items() if before.get(name, at) != at}
        for name in _settings[module]:
            jax.config.update(name, before[name])
        if target in carried.HELD.keys() - carried.PICKLED.keys():  # The caller's own settings hold for it.
            del _settings[module]


def find(target: str, what: Literal["function", "class"]) -> Any:
    """Looks in the working directory first, as `python -m` does."""
    module_name, _, name = target.partition(":")
    if target in carried.HELD:
        return carried.HELD[target]
    if sys.path[:1] != [str(Path.cwd())]:
        sys.path.insert(0, str(Path.cwd()))
    if target in carried.PICKLED:
        with users_code(f"loading {target}"):
            return carried.unpickled(target)
    if module_name == carried.MAIN:
        raise UserError(
            f"{target} is known only to the script or notebook that defines it; call xrt from there"
        )
    with users_code(f"importing {module_name}"):
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise
            raise UserError(
                f"there is no module {module_name} in the working directory or on the Python path; "
                "a Ray job needs --working-dir"
            ) from None
    own = Path(f"{module_name}.py")
    if own.is_file() and not own.samefile(getattr(module, "__file__", None) or os.devnull):
        raise UserError(f"Python has already imported another module as {module_name}; rename {own}")
    if not hasattr(module, name):
        others = list(dict(inspect.getmembers(module, getattr(inspect, f"is{what}"))))
        why = unknown(what, name, others) if others else f"no {what} {name}"
        raise UserError(f"{module_name}: {why}")
    return getattr(module, name)


def takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind("argument")
    except (TypeError, ValueError):
        return False
    return True


def code_files(target: str) -> list[Path]:
    """Of the target's module, and of every imported one that is not an installed library."""
    own = sys.modules[target.partition(":")[0]]
    modules = [module for _, module in sorted(sys.modules.items()) if isinstance(module, ModuleType)]
    return [
        Path(path)
        for module in modules
        if (path := vars(module).get("__file__"))
        and (module is own or not is_library(path))
        and Path(path).is_file()
    ]


def imported_later(target: str) -> list[Path]:
    """The user's other modules that an `import` in their code names, such as one inside a function."""
    files, roots = code_files(target), [Path(at).absolute() for at in sys.path if not is_library(at)]
    loaded = len(files)
    for file in files:
        for node in ast.walk(ast.parse(file.read_bytes() if file.suffix == ".py" else "")):
            if isinstance(node, ast.Import | ast.ImportFrom):
                level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
                folders = file.parents[level - 1 : level] if level else roots
                for folder, name in itertools.product(folders, node.names):
                    for at in itertools.accumulate(
                        f"{module}.{name.name}".split("."), operator.truediv, initial=folder
                    ):
                        both = (Path(f"{at}.py"), at / "__init__.py") if at != folder else ()
                        files += [path for path in both if path.is_file() and path not in files]
    return files[loaded:]


@functools.cache
def is_library(file: str) -> bool:
    return file.startswith("<") or any(map(Path(file).resolve().is_relative_to, _LIBRARIES))


def _is_generated(frame: traceback.FrameSummary) -> bool:
    return frame.filename == "<string>" and frame.name == "__init__"  # By `dataclass`.


def with_users_traceback(error: BaseException) -> str:
    """Paths are relative, since each host may have the working directory in a place of its own."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not (
            frame.filename.startswith(("<frozen", "<xrt"))
            or _is_generated(frame)
            or is_machinery(frame.filename)
        )
    ]
    own = [at.filename.startswith("<") or not is_library(at.filename) for at in frames]
    frames = frames[: len(own) - own[::-1].index(True)] if any(own) else frames
    said = f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError):
        said = f"SyntaxError: {error.msg}, in {error.filename}, line {error.lineno}"
    lines = ["Traceback (most recent call last):\n", *traceback.format_list(frames)] if frames else []
    return f"{said}\n{''.join(lines)}".strip().replace(f"{Path.cwd()}/", "")
