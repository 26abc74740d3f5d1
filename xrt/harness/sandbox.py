"""Inspects the user's code in child processes, so that the driver starts no backend and holds no array."""

import functools
import os
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import jax

from xrt.config.schema import Config
from xrt.errors import InputError
from xrt.harness import carried
from xrt.harness.user_code import UserError
from xrt.runtime.child import NoAnswerError
from xrt.runtime.fork_server import Forked, ForkServer
from xrt.runtime.interpreter import Interpreter, unusable

_VARIABLES = {"JAX_PLATFORMS": "cpu", "TF_CPP_MIN_LOG_LEVEL": "1"}  # xrt reads XLA's warnings.
_FEWEST_DEVICES = 16
_MOST_PROCESSES = 8  # Each keeps the user's libraries and compiled programs in memory.


class SandboxError(UserError):
    """The process ended, or took too long."""


class Sandboxes:
    """Each target has a process of its own, so that one target's imports do not enter another's case id.

    They serve one run or plan, and are then closed. The next run imports the user's code again.
    """

    def __init__(self, seconds: float, interpreter: Interpreter | None = None) -> None:
        self._seconds, self.interpreter = seconds, interpreter or Interpreter()
        self._answers: dict[tuple[object, ...], Any] = {}
        self._running: dict[str, tuple[int, Forked]] = {}
        self._forks: ForkServer | None = None

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config.timeouts.case, Interpreter(config.pod.python, config.pod.env))

    def ask(self, server: type, target: str, devices: int, *question: object) -> Any:
        """The question is a method of `server` with its arguments. The process has that many CPU devices."""
        try:
            answer = self._child(server, target, devices).ask((server, *question))
        except NoAnswerError as error:
            self._end(target)
            raise SandboxError(str(error)) from None
        if isinstance(answer, UserError):
            raise answer
        return answer

    def recall(self, server: type, target: str, devices: int, *question: object) -> Any:
        """Like `ask`, but remembers the answer, even if that is an error."""
        if (key := (server, *question)) not in self._answers:
            try:
                self._answers[key] = self.ask(server, target, devices, *question)
            except UserError as error:
                self._answers[key] = error
        if isinstance(self._answers[key], UserError):
            raise self._answers[key]
        return self._answers[key]

    def close(self) -> None:
        self._end(*self._running)
        if self._forks:
            self._forks.close()
        self._forks = None

    def _child(self, server: type, target: str, devices: int) -> Forked:
        if target in self._running and self._running[target][0] < devices:
            self._end(target)
        if target not in self._running:
            self._end(*list(self._running)[_MOST_PROCESSES - 1 :])
            name, devices = f"the process that inspected {target}", max(devices, _FEWEST_DEVICES)
            child = Forked(name, f"{__name__}:serve", self._seconds, self._fork_server(server))
            self._running[target] = devices, child
            child.ask((_Setup, "begin", Path.cwd(), devices, target, carried.PICKLED.get(target)))
        return self._running[target][1]

    def _fork_server(self, server: type) -> ForkServer:
        if self._forks and not self._forks.is_running:
            self.close()
        self._forks = self._forks or ForkServer(_VARIABLES, self._seconds, self.interpreter)
        try:
            self._forks.preload([__name__, server.__module__])
        except NoAnswerError as error:
            self.close()
            if self.interpreter.python:
                raise InputError(f"pod.python: {unusable(self.interpreter, str(error))}") from None
            raise
        return self._forks

    def _end(self, *targets: str) -> None:
        for target in self._running.keys() & targets:
            self._running.pop(target)[1].close()


class _Setup:
    def begin(self, folder: Path, devices: int, target: str, pickled: bytes | None) -> None:
        os.chdir(folder)  # A pipeline may have left the one that the fork server started in.
        jax.config.update("jax_num_cpu_devices", devices)
        if pickled:
            carried.PICKLED[target] = pickled


def serve(pipe: Connection) -> None:
    instance_of = functools.cache(lambda server: server())
    while True:
        server, method, *arguments = pipe.recv()
        try:
            answer = getattr(instance_of(server), method)(*arguments)
        except UserError as error:
            answer = error
        pipe.send(answer)
