"""Starts a Python process that serves on pipes, under `pod.python` and `pod.env` where those are set."""

import ctypes
import os
import pkgutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from xrt.config.shipped import PACKAGE, code_digest
from xrt.errors import InputError

_PR_SET_PDEATHSIG = 1
_INSTALLED = {"site-packages", "dist-packages"}


@dataclass(frozen=True)
class Interpreter:
    python: str | None = None  # None is this process's own.
    env: Mapping[str, str] = field(default_factory=dict)

    def start(
        self, serve: str, pipes: Sequence[Connection], variables: Mapping[str, str], **options: Any
    ) -> "subprocess.Popen[bytes]":
        """Runs the MODULE:FUNCTION `serve` on the pipes, and closes this process's copies."""
        descriptors, digest = [pipe.fileno() for pipe in pipes], self.python and code_digest()
        code = f"from {__name__} import begin; begin({serve!r}, {descriptors}, {digest!r})"
        python = os.path.expanduser(self.python or sys.executable)  # noqa: PTH111 - pathlib can raise.
        folders = [*filter(None, [self.env.get("PYTHONPATH")]), *filter(self._is_shared, sys.path)]
        try:
            return subprocess.Popen(
                [python, "-Pc", code],
                env={**variables, "PYTHONPATH": os.pathsep.join(folders)},
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                **options,
            )
        except OSError as error:
            raise InputError(f"pod.python: cannot run {python}: {error.strerror}") from None
        finally:
            for pipe in pipes:
                pipe.close()

    def variables(self) -> dict[str, str]:
        """This process's own, with `env` over them."""
        own = dict(os.environ)
        if self.python and is_installed_libtpu(own.get("TPU_LIBRARY_PATH", "")):
            del own["TPU_LIBRARY_PATH"]
        return own | dict(self.env)

    def _is_shared(self, folder: str) -> bool:
        """Another interpreter gets the user's folders on its path, but uses its own libraries."""
        library, path = Path(sysconfig.get_path("stdlib")), Path(folder)
        is_own = _INSTALLED.intersection(path.parts) or path.is_relative_to(library) or path.suffix == ".zip"
        return not (self.python and is_own)


def is_installed_libtpu(path: str) -> bool:
    """JAX sets TPU_LIBRARY_PATH to this as it is imported."""
    return path.endswith("-packages/libtpu/libtpu.so")


def unusable(interpreter: Interpreter, last_words: str) -> str:
    return (
        f"{interpreter.python} cannot run xrt: {last_words}. "
        "It needs Python 3.11 or later, with this same xrt installed"
    )


def end_with_parent() -> None:
    """Has the kernel kill this process when its parent dies."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def begin(serve: str, descriptors: Sequence[int], digest: str | None) -> None:
    if digest and digest != code_digest():
        sys.exit(f"the xrt in {PACKAGE} has other code than the driver's")
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)  # A process that it starts would hold the pipe open.
    pkgutil.resolve_name(serve)(*map(Connection, descriptors))


def _path(text: str) -> Path:
    return Path(text)


# Python 3.13 pickles a path under a module that 3.11 and 3.12 do not have.
reduction.register(type(Path()), lambda path: (_path, (str(path),)))
