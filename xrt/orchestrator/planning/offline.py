"""Lowers cases for a slice that is not here, or puts them through the real TPU compiler."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from xrt.config.flags import load_flag_sets, merged
from xrt.config.hardware import SliceShape
from xrt.config.schema import Config
from xrt.errors import InputError
from xrt.harness.case import Case
from xrt.runtime.child import Child, NoAnswerError
from xrt.runtime.compile_only import compiler_process
from xrt.runtime.interpreter import Interpreter


@dataclass(frozen=True)
class OfflineOutcome:
    """`status` is lowered, compiled, too_large, optimized_away, refused, aborted, or not_listed."""

    status: str
    programs: int = 0
    device_memory_bytes: int | None = None  # Of the largest program.
    ran: str | None = None
    detail: str | None = None  # What failed, or what the compiler rewrote.


Outcomes = Iterator[tuple[Case, OfflineOutcome]]


def compile_cases(cases: Sequence[Case], shape: SliceShape, config: Config) -> Outcomes:
    serve, interpreter = f"{__package__}.compiler:serve", Interpreter(config.pod.python, config.pod.env)
    flags, seconds = merged(load_flag_sets(config.pod.flags), interpreter.variables()), config.timeouts.case
    return _each(
        cases, lambda: compiler_process(serve, shape, config.pod.slices, flags, seconds, interpreter)
    )


def lower_cases(cases: Sequence[Case], shape: SliceShape, config: Config) -> Outcomes:
    @contextlib.contextmanager
    def started() -> Iterator[Child]:
        serve, seconds = f"{__package__}.lowerer:serve", config.timeouts.case
        interpreter = Interpreter(config.pod.python, config.pod.env)
        child = Child("lowering", serve, {"JAX_PLATFORMS": "cpu"}, seconds, interpreter)
        with contextlib.closing(child):
            try:
                child.ask((shape, config.pod.slices))
            except NoAnswerError as error:
                raise InputError(f"cannot lower for {shape}: {error}") from None
            yield child

    return _each(cases, started)


def _each(cases: Sequence[Case], started: Callable[[], contextlib.AbstractContextManager[Child]]) -> Outcomes:
    """A process that dies is held against its case, and the rest go on in a new one."""
    outcomes: dict[str, OfflineOutcome] = {}
    with contextlib.ExitStack() as running:
        child = None
        for case in cases:
            # Both clients get the same programs.
            key = json.dumps([case.kind, case.params | {"client": None}, case.hosts])
            if key not in outcomes:
                child = child or running.enter_context(started())
                try:
                    outcomes[key] = child.ask(case)
                except NoAnswerError as error:
                    outcomes[key], child = OfflineOutcome("aborted", detail=str(error)), None
                    running.close()
            yield case, outcomes[key]
