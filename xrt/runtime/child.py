"""A Python process that answers the driver's questions, for work that can abort or needs its own JAX."""

import contextlib
import multiprocessing
import re
import signal
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any

from xrt.errors import InputError
from xrt.runtime.crashes import abort_message
from xrt.runtime.interpreter import Interpreter, unusable

_STATED_ERROR = re.compile(r"^ERROR: .*", re.MULTILINE)


class NoAnswerError(Exception):
    pass


class Answerer(ABC):
    """The asking end of a pipe to a process. `name` is what messages call that process."""

    def __init__(self, name: str, pipe: Connection, seconds: float) -> None:
        self._name, self._pipe, self._seconds = name, pipe, seconds
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115

    def ask(self, question: object, *descriptors: int) -> Any:
        """Any open files follow the question."""
        try:
            self._pipe.send(question)
            for descriptor in descriptors:
                reduction.send_handle(self._pipe, descriptor, 0)
            if not self._pipe.poll(self._seconds):
                raise NoAnswerError(
                    f"{self._name} had not finished after {self._seconds:g} s (timeouts.case)"
                )
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise NoAnswerError(self._why_it_ended()) from None

    def close(self) -> None:
        self._end(kill=True)
        self._pipe.close()
        self._log.close()

    @abstractmethod
    def _end(self, *, kill: bool) -> int:
        """Waits for the process to end, and returns its exit code, which is negative for a signal."""

    def _why_it_ended(self) -> str:
        code, _, log = self._end(kill=False), self._log.seek(0), self._log.read()
        how = f"by {signal.Signals(-code).name}" if code < 0 else f"with status {code}"
        stated = [aborted] if (aborted := abort_message(log)) else _STATED_ERROR.findall(log)
        return ": ".join([f"{self._name} ended {how}", *(stated[:1] or log.strip().splitlines()[-1:])])


class Child(Answerer):
    """A new interpreter that runs the MODULE:FUNCTION `serve` on the pipe."""

    def __init__(
        self,
        name: str,
        serve: str,
        variables: Mapping[str, str],
        seconds: float,
        interpreter: Interpreter | None = None,
    ) -> None:
        ours, theirs = multiprocessing.Pipe()
        super().__init__(name, ours, seconds)
        interpreter = interpreter or Interpreter()
        variables = {**interpreter.variables(), **variables}
        self._process = interpreter.start(serve, [theirs], variables, stdout=self._log, stderr=self._log)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def _end(self, *, kill: bool) -> int:
        if kill:
            self._process.kill()
        return self._process.wait()


def confirm_runs_xrt(interpreter: Interpreter, seconds: float) -> None:
    if interpreter.python:
        with contextlib.closing(Child("it", f"{__name__}:echo", {}, seconds, interpreter)) as child:
            try:
                child.ask(None)
            except NoAnswerError as error:
                raise InputError(f"pod.python: {unusable(interpreter, str(error))}") from None


def echo(pipe: Connection) -> None:
    pipe.send(pipe.recv())
