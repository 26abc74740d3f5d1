"""Forks child processes from one that has already imported JAX, which saves each of them over a second."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import pkgutil
import signal
import sys
import traceback
from collections.abc import Mapping, Sequence
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import IO, NoReturn

from xrt.runtime.child import Answerer, Child, NoAnswerError
from xrt.runtime.interpreter import Interpreter, end_with_parent


class ForkServer(Child):
    """It never starts a JAX backend, whose threads would not survive a fork. Its children end with it."""

    def __init__(self, variables: Mapping[str, str], seconds: float, interpreter: Interpreter) -> None:
        super().__init__("the process that imports JAX", f"{__name__}:serve", variables, seconds, interpreter)

    def preload(self, modules: Sequence[str]) -> None:
        self.ask(("import", modules))

    def fork(self, serve: str, pipe: Connection, log: IO[str]) -> int:
        """Returns the process id of a child that runs the MODULE:FUNCTION `serve` on the pipe."""
        with pipe:
            return int(self.ask(("fork", serve), pipe.fileno(), log.fileno()))


class Forked(Answerer):
    def __init__(self, name: str, serve: str, seconds: float, server: ForkServer) -> None:
        ours, theirs = multiprocessing.Pipe()
        super().__init__(name, ours, seconds)
        self._server, self._pid = server, server.fork(serve, theirs, self._log)
        self._code: int | None = None

    def _end(self, *, kill: bool) -> int:
        if self._code is None:
            self._code = -signal.SIGKILL  # That is what it got if the server has died.
            with contextlib.suppress(NoAnswerError):
                if self._server.is_running:
                    self._code = self._server.ask(("kill" if kill else "wait", self._pid))
        return self._code


def serve(pipe: Connection) -> None:
    while True:
        request, argument = pipe.recv()
        if request == "import":
            for module in argument:
                importlib.import_module(module)
            gc.freeze()  # A collection in a child would touch, and so copy, every shared page.
            pipe.send(None)
        elif request == "fork":
            pipe.send(_fork(pipe, argument))
        else:
            if request == "kill":
                os.kill(argument, signal.SIGKILL)
            pipe.send(os.waitstatus_to_exitcode(os.waitpid(argument, 0)[1]))


def _fork(pipe: Connection, serve: str) -> int:
    own, log = reduction.recv_handle(pipe), reduction.recv_handle(pipe)
    if not (pid := os.fork()):
        pipe.close()
        _run(serve, own, log)
    os.close(own)
    os.close(log)
    return pid


def _run(serve: str, descriptor: int, log: int) -> NoReturn:
    try:
        end_with_parent()
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log, stream.fileno())
        os.set_inheritable(descriptor, False)  # A process that it starts would hold the pipe open.
        importlib.invalidate_caches()
        pkgutil.resolve_name(serve)(Connection(descriptor))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
