"""A Python process that answers the driver's questions, for work that can abort or needs its own JAX."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_CAUSE = re.compile(r"^F\d{4} .*?\] (.*)|^(ERROR: .*)", re.MULTILINE)


class NoAnswerError(Exception):
    pass


class Child:
    """Runs `serve(pipe)`. `name` is what messages call it, and `log` gets what it prints."""

    def __init__(
        self, name: str, serve: str, variables: Mapping[str, str], log: Path, seconds: float
    ) -> None:
        self._name, self._log, self._seconds = name, log, seconds
        self._pipe, theirs = multiprocessing.Pipe()
        module, _, function = serve.partition(":")
        start = f"from {__name__} import start; from {module} import {function}"
        with theirs, log.open("w") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-Pc", f"{start}; start({function}, {theirs.fileno()})"],
                env={**os.environ, **variables, "PYTHONPATH": os.pathsep.join(sys.path)},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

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

    def _last_words(self) -> str:
        code, log = self._process.wait(), self._log.read_text(errors="replace")
        how = f"by {signal.Signals(-code).name}" if code < 0 else f"with status {code}"
        stated = [first or second for first, second in _CAUSE.findall(log)]
        return ": ".join([f"{self._name} ended {how}", *(stated[:1] or log.strip().splitlines()[-1:])])


def start(serve: Callable[[Connection], None], descriptor: int) -> None:
    os.set_inheritable(descriptor, False)  # A process that it starts would hold the pipe open after its end.
    serve(Connection(descriptor))
