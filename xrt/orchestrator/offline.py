"""Puts cases through the real TPU compiler with no TPU. It can abort, so it has a process of its own."""

import contextlib
import importlib.util
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xrt.config.flags import load_flag_sets, merged
from xrt.config.hardware import SliceShape
from xrt.config.schema import Config
from xrt.errors import InputError
from xrt.stages.case import Case

_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_SKIP_MDS_QUERY": "1",  # libtpu would ask a cloud metadata server what it runs on.
    "TPU_WORKER_HOSTNAMES": "localhost",
}
_CAUSE = re.compile(r"^F\d{4} .*?\] (.*)|^(ERROR: .*)", re.MULTILINE)


@dataclass(frozen=True)
class Compiled:
    """`status` is compiled, too_large, optimized_away, refused or aborted."""

    status: str
    programs: int = 0
    device_memory_bytes: int | None = None  # Of the largest program.
    ran: str | None = None
    detail: str | None = None  # What failed, or what the compiler rewrote.


class _Ended(Exception):
    """The compiler's process gave no answer."""


class _Compiler:
    def __init__(self, config: Config, folder: Path) -> None:
        self._limit, self._log = config.timeouts.case, folder / "compiler.log"
        self._pipe, theirs = multiprocessing.Pipe()
        own = _ENVIRONMENT | {"TPU_LOG_DIR": str(folder), "PYTHONPATH": os.pathsep.join(sys.path)}
        start = "from xrt.orchestrator.compiler import serve"
        with theirs, self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"{start}; serve({theirs.fileno()})"],
                env={**os.environ, **merged(load_flag_sets(config.pod.flags), os.environ), **own},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def ask(self, question: object) -> Any:
        try:
            self._pipe.send(question)
            if not self._pipe.poll(self._limit):
                raise _Ended(f"the compiler had not finished after {self._limit:g} s (timeouts.case)")
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise _Ended(self._last_words()) from None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()

    def _last_words(self) -> str:
        code, log = self._process.wait(), self._log.read_text(errors="replace")
        how = f"by {signal.Signals(-code).name}" if code < 0 else f"with status {code}"
        stated = [first or second for first, second in _CAUSE.findall(log)]
        return ": ".join([f"the compiler ended {how}", *(stated[:1] or log.strip().splitlines()[-1:])])


def compile_cases(
    cases: Sequence[Case], shape: SliceShape, config: Config
) -> Iterator[tuple[Case, Compiled]]:
    if not (importlib.util.find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH")):
        raise InputError("--compile needs the TPU compiler; install xrt with its tpu extra")
    waiting = deque(cases)
    while waiting:
        with (
            tempfile.TemporaryDirectory(prefix="xrt-compile") as folder,
            contextlib.closing(_Compiler(config, Path(folder))) as compiler,
        ):
            try:
                compiler.ask((shape, config.pod.slices))
            except _Ended as error:
                raise InputError(f"cannot compile for {shape}: {error}") from None
            while waiting:
                case = waiting.popleft()
                try:
                    yield case, compiler.ask(case)
                except _Ended as error:
                    yield case, Compiled("aborted", detail=str(error))
                    break
