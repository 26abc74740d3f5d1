"""A Python process that answers the driver's questions, for work that can abort or needs its own JAX."""

import contextlib
import multiprocessing
import re
import signal
import tempfile
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

from xrt.errors import InputError
from xrt.runtime.crashes import abort_message
from xrt.runtime.interpreter import Interpreter, unusable

_STATED_ERROR = re.compile(r"^ERROR: .*", re.MULTILINE)


class NoAnswerError(Exception):
    pass


class Child:
    """Runs the MODULE:FUNCTION `serve` on a pipe. `name` is what messages call it."""

    def __init__(
        self,
        name: str,
        serve: str,
        variables: Mapping[str, str],
        seconds: float,
        interpreter: Interpreter | None = None,
    ) -> None:
        self._name, self._seconds, interpreter = name, seconds, interpreter or Interpreter()
        self._pipe, theirs = multiprocessing.Pipe()
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        variables = {**interpreter.variables(), **variables}
        self._process = interpreter.start(serve, [theirs], variables, stdout=self._log, stderr=self._log)

    def ask(self, question: object) -> Any:
        try:
            self._pipe.send(question)
            if not self._pipe.poll(self._seconds):
                raise NoAnswerError(
                    f"{self._name} had not finished after {self._seconds:g} s (timeouts.case)"
                )
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise NoAnswerError(self._last_words()) from None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()
        self._log.close()

    def _last_words(self) -> str:
        code, _, log = self._process.wait(), self._log.seek(0), self._log.read()
        how = f"by {signal.Signals(-code).name}" if code < 0 else f"with status {code}"
        stated = [aborted] if (aborted := abort_message(log)) else _STATED_ERROR.findall(log)
        return ": ".join([f"{self._name} ended {how}", *(stated[:1] or log.strip().splitlines()[-1:])])


def confirm_runs_xrt(interpreter: Interpreter, seconds: float) -> None:
    if interpreter.python:
        with contextlib.closing(Child("it", f"{__name__}:echo", {}, seconds, interpreter)) as child:
            try:
                child.ask(None)
            except NoAnswerError as error:
                raise InputError(f"pod.python: {unusable(interpreter, str(error))}") from None


def echo(pipe: Connection) -> None:
    pipe.send(pipe.recv())
