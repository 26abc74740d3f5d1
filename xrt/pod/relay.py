"""The actor of a host under `pod.python`. It passes each call on to a `Host` in that interpreter.

A Ray worker must have the cluster's own versions of Python and Ray, and a newer JAX may need a newer Python.
"""

import multiprocessing
import os
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import ray

from xrt.errors import InputError
from xrt.pod import host_environment, probes
from xrt.pod.worker import WATCH_GROUP, RayWorker
from xrt.runtime.interpreter import Interpreter, end_with_parent, unusable

_LOOK_SECONDS = 0.1
_GRACE_SECONDS = 1


class Relay:
    """It shares its log with that process, and ends when a call finds it gone. So blame sees one process.

    It must not end sooner: `ray.kill` kills a worker's children first, and Ray would then report a crash.
    """

    def __init__(self, host: int, slices: int, interpreter: Interpreter) -> None:
        (self._calls, calls), (self._pulses, pulses) = multiprocessing.Pipe(), multiprocessing.Pipe()
        self._refusal: str | None = None
        worker, variables = RayWorker.here(), host_environment.as_started()
        try:
            self._process = interpreter.start(f"{__name__}:serve", [calls, pulses], variables)
            self._ask(self._calls, (host, slices, worker))
        except InputError as error:
            self._refusal = str(error).removeprefix("pod.python: ")
        except (EOFError, ConnectionError):
            self._process.wait()
            self._refusal = unusable(
                interpreter, Path(worker.log).read_text(errors="replace").splitlines()[-1]
            )

    def call(self, method: str, *arguments: Any) -> Any:
        if self._refusal:
            from xrt.pod.evidence import Failure

            return Failure(self._refusal, self._refusal, is_users=True)
        return self._pass_on(self._calls, (method, *arguments))

    @ray.method(concurrency_group=WATCH_GROUP)
    def pulse(self) -> Any:
        if self._refusal:
            from xrt.pod.pulse import Vitals

            return Vitals().pulse([])
        return self._pass_on(self._pulses, ())

    @ray.method(concurrency_group=WATCH_GROUP)
    def logs(self, identity: probes.HostProcess) -> probes.HostLogs:
        return probes.logs_of(identity)

    def _pass_on(self, pipe: Connection, question: tuple[Any, ...]) -> Any:
        try:
            return self._ask(pipe, question)
        except (EOFError, ConnectionError):
            if pipe is self._pulses:  # One can still be under way when the gang is killed.
                time.sleep(_GRACE_SECONDS)
            os._exit(1)

    def _ask(self, pipe: Connection, question: tuple[Any, ...]) -> Any:
        pipe.send(question)
        while not pipe.poll(_LOOK_SECONDS):
            if self._process.poll() is not None:  # A child that it forked can keep the pipe open.
                raise EOFError
        return pipe.recv()


def serve(calls: Connection, pulses: Connection) -> None:
    # A process that holds the GIL would never see its pipe close, and would keep the chips.
    end_with_parent()
    from xrt.pod.host import Host

    host = Host(*calls.recv())
    calls.send(None)
    # As under Ray, cases run off the main thread, whose malloc arena would time them differently.
    threading.Thread(target=_answer, args=(calls, host.call), daemon=True).start()
    _answer(pulses, host.pulse)  # type: ignore[arg-type]


def _answer(pipe: Connection, method: Callable[..., Any]) -> None:
    try:
        while True:
            pipe.send(method(*pipe.recv()))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
