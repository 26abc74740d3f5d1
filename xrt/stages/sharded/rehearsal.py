"""Asks about the user's code in other processes, so that the driver starts no backend and holds no array."""

import contextlib
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from xrt.runtime.child import Child, NoAnswerError
from xrt.runtime.shardings import Shape
from xrt.stages.sharded.generated import Span
from xrt.stages.sharded.lineage import Lineage
from xrt.stages.sharded.noise import Noise
from xrt.stages.sharded.provenance import Provenance
from xrt.stages.sharded.specs import Array
from xrt.stages.sharded.target import NoReferenceError, TargetError

_FEWEST_DEVICES = 16
_MOST_PROCESSES = 8  # Each has imported JAX, which takes seconds and about 200 MB.


@dataclass(frozen=True)
class Description:
    """A target on one mesh."""

    inputs: Sequence[Array]
    outputs: Sequence[Array]
    paths: Mapping[str, str]  # Of the inputs that are files.
    narrowings: Sequence[str]  # Says which inputs run in fewer bits than they were given.
    provenance: Provenance
    fingerprint: Mapping[str, str]
    rtol: float | None
    atol: float | None
    has_own_reference: bool
    is_timed_otherwise: bool  # At a lower precision than it is checked at.
    ranges: Mapping[int, Span]  # The length that each generated index spans, by the input's number.
    lineages: Sequence[Lineage]
    reference_bytes: Sequence[int]  # By the number of precisions whose noise is measured.


@dataclass(frozen=True)
class Order:
    """For a reference."""

    target: str
    mesh: Shape
    seed: int
    is_tpu: bool
    precisions: Sequence[str | None]  # To measure the noise at.
    ranges: Mapping[int, Span]
    files: Mapping[str, tuple[Shape, np.dtype[Any]]]  # By the input's name.


@dataclass(frozen=True)
class Outline:
    """Of a reference that is ready to be fetched. Each list has an entry for each output."""

    dtypes: Sequence[np.dtype[Any]]
    noise_dtypes: Sequence[np.dtype[Any]]
    noises: Mapping[str | None, Sequence[Noise]]
    fingerprint: Mapping[str, str]  # Of the inputs that it had.


class Rehearsals:
    """Each target has a process of its own, so what one imports is not counted among another's code."""

    def __init__(self, stack: contextlib.ExitStack, seconds: float) -> None:
        self._stack, self._seconds = stack, seconds
        self._answers: dict[tuple[Any, ...], Any] = {}
        self._running: dict[str, tuple[int, Child]] = {}
        self._folder: str | None = None
        stack.callback(lambda: self._close(*self._running))

    def load(self, target: str) -> None:
        self._recall(target, (), "load", target)

    def describe(self, target: str, mesh: Shape, *settings: object) -> Description:
        described: Description = self._recall(target, mesh, "describe", target, mesh, *settings)
        return described

    def ask(self, target: str, mesh: Shape, *question: object) -> Any:
        """The question is a method of `Rehearser`, with its arguments."""
        try:
            answer = self._child(target, math.prod(mesh)).ask(question)
        except NoAnswerError as error:
            self._close(target)
            raise NoReferenceError(str(error)) from None
        if isinstance(answer, TargetError):
            raise answer
        return answer

    def _recall(self, target: str, mesh: Shape, *question: object) -> Any:
        if question not in self._answers:
            try:
                self._answers[question] = self.ask(target, mesh, *question)
            except TargetError as error:
                self._answers[question] = error
        if isinstance(answer := self._answers[question], TargetError):
            raise answer
        return answer

    def _child(self, target: str, devices: int) -> Child:
        if target in self._running and self._running[target][0] < devices:
            self._close(target)
        if target not in self._running:
            self._close(*list(self._running)[_MOST_PROCESSES - 1 :])
            devices = max(devices, _FEWEST_DEVICES)
            variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
            log, serve = Path(self._scratch()) / f"{target}.log", "xrt.stages.sharded.rehearser:serve"
            child = Child(f"the process that tried {target}", serve, variables, log, self._seconds)
            self._running[target] = devices, child
        return self._running[target][1]

    def _scratch(self) -> str:
        self._folder = self._folder or self._stack.enter_context(tempfile.TemporaryDirectory(prefix="xrt"))
        return self._folder

    def _close(self, *targets: str) -> None:
        for target in targets:
            self._running.pop(target)[1].close()


_CURRENT: ContextVar[Rehearsals] = ContextVar("rehearsals")


@contextlib.contextmanager
def rehearsals(seconds: float) -> Iterator[None]:
    """Answers are kept for this long: one run or plan. The next sees the user's code afresh."""
    with contextlib.ExitStack() as stack:
        stack.callback(_CURRENT.reset, _CURRENT.set(Rehearsals(stack, seconds)))
        yield


def current() -> Rehearsals:
    return _CURRENT.get()
