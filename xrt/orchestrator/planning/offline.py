"""Puts cases through the real TPU compiler with no TPU."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xrt.config.flags import load_flag_sets, merged
from xrt.config.hardware import SliceShape
from xrt.config.schema import Config
from xrt.harness.case import Case
from xrt.runtime.child import NoAnswerError
from xrt.runtime.compile_only import compiler_process

_SERVE = "xrt.orchestrator.planning.compiler:serve"


@dataclass(frozen=True)
class CompileOutcome:
    """`status` is compiled, too_large, optimized_away, refused, aborted, or not_listed by its kind."""

    status: str
    programs: int = 0
    device_memory_bytes: int | None = None  # Of the largest program.
    ran: str | None = None
    detail: str | None = None  # What failed, or what the compiler rewrote.


def compile_cases(
    cases: Sequence[Case], shape: SliceShape, config: Config
) -> Iterator[tuple[Case, CompileOutcome]]:
    waiting, flags = deque(cases), merged(load_flag_sets(config.pod.flags), os.environ)
    while waiting:
        with compiler_process(_SERVE, shape, config.pod.slices, flags, config.timeouts.case) as compiler:
            while waiting:
                case = waiting.popleft()
                try:
                    yield case, compiler.ask(case)
                except NoAnswerError as error:
                    yield case, CompileOutcome("aborted", detail=str(error))
                    break
