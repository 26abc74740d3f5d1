"""Puts cases through the real TPU compiler with no TPU. It can abort, so it has a process of its own."""

import contextlib
import importlib.util
import os
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from xrt.config.flags import load_flag_sets, merged
from xrt.config.hardware import SliceShape
from xrt.config.schema import Config
from xrt.errors import InputError
from xrt.stages.case import Case
from xrt.stages.child import Child, NoAnswerError

_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_SKIP_MDS_QUERY": "1",  # libtpu would ask a cloud metadata server what it runs on.
    "TPU_WORKER_HOSTNAMES": "localhost",
}


@dataclass(frozen=True)
class Compiled:
    """`status` is compiled, too_large, optimized_away, refused or aborted."""

    status: str
    programs: int = 0
    device_memory_bytes: int | None = None  # Of the largest program.
    ran: str | None = None
    detail: str | None = None  # What failed, or what the compiler rewrote.


def _compiler(config: Config, folder: str) -> Child:
    variables = merged(load_flag_sets(config.pod.flags), os.environ) | _ENVIRONMENT | {"TPU_LOG_DIR": folder}
    log = Path(folder) / "compiler.log"
    return Child("the compiler", "xrt.orchestrator.compiler:serve", variables, log, config.timeouts.case)


def compile_cases(
    cases: Sequence[Case], shape: SliceShape, config: Config
) -> Iterator[tuple[Case, Compiled]]:
    if not (importlib.util.find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH")):
        raise InputError("--compile needs the TPU compiler; install xrt with its tpu extra")
    waiting = deque(cases)
    while waiting:
        with (
            tempfile.TemporaryDirectory(prefix="xrt-compile") as folder,
            contextlib.closing(_compiler(config, folder)) as compiler,
        ):
            try:
                compiler.ask((shape, config.pod.slices))
            except NoAnswerError as error:
                raise InputError(f"cannot compile for {shape}: {error}") from None
            while waiting:
                case = waiting.popleft()
                try:
                    yield case, compiler.ask(case)
                except NoAnswerError as error:
                    yield case, Compiled("aborted", detail=str(error))
                    break
