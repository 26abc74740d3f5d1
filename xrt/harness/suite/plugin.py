"""A pytest plugin that runs each test when the driver names it, and reports what came of it."""

import contextlib
import faulthandler
import os
import queue
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import IO, Any

import pytest

from xrt.harness.suite.joining import JoinOnImport
from xrt.harness.suite.messages import (
    TEST_BEGINS,
    AskDigests,
    AskWhere,
    Collected,
    Digests,
    Failing,
    Finished,
    RunTest,
    Where,
)
from xrt.harness.suite.modules import UsersModules, is_users
from xrt.harness.suite.reports import finished
from xrt.runtime import crashes
from xrt.runtime.stacks import stacks_of


class InStep:
    def __init__(self, pipe: Connection, joiner: JoinOnImport, dump: IO[str]) -> None:
        self._pipe, self._joiner, self._dump, self._sending = pipe, joiner, dump, threading.Lock()
        self._orders: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._files: dict[str, Finished] = {}
        self._reports: list[pytest.TestReport] = []
        self._modules, self._began, self._is_tearing_down = UsersModules(), 0.0, False
        self._place: str | None = None
        threading.Thread(target=self._listen, name="xrt", daemon=True).start()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        """The workers of pytest-xdist would be no part of the JAX job."""
        if hasattr(config.option, "numprocesses"):
            config.option.numprocesses, config.option.dist, config.option.tx = 0, "no", []
        return (yield)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._files[report.nodeid or "."] = finished([report])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        """pytest's own place for a failure may lie in unittest or NumPy, where all failures look alike."""
        report = yield
        if report.failed and call.excinfo and not self._place:
            frames = [(at.f_code.co_filename, line) for at, line in traceback.walk_tb(call.excinfo.tb)]
            file, line = ([at for at in frames if is_users(at[0])] or frames)[-1]
            self._place = f"{self._modules.relative(file)}:{line}"
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None, Any, Any]:
        if any(report.failed for report in self._reports):
            self.send(Failing(self._outcome()))
            self._orders.get()
        self._is_tearing_down = True
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        option = session.config.option
        items = {} if option.collectonly else _by_name(session.items)
        goes_on = option.continue_on_collection_errors
        self.send(Collected(list(items), self._files, goes_on, option.maxfail or 0, self._modules.new()))
        self._joiner.join()
        from xrt.runtime import startup

        self.send(startup.backend())
        while isinstance(order := self._orders.get(), RunTest):
            self.send(self._run(items[order.test], items.get(order.following or ""), order.seconds))
        return True

    def _run(self, item: pytest.Item, following: pytest.Item | None, seconds: float) -> Finished:
        self._reports, self._began, self._place, self._is_tearing_down = [], time.perf_counter(), None, False
        os.write(2, f"\n{TEST_BEGINS}{item.nodeid}\n".encode(errors="backslashreplace"))
        # It needs no GIL, unlike `_listen`.
        faulthandler.dump_traceback_later(seconds, file=self._dump)
        try:
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        except (pytest.exit.Exception, KeyboardInterrupt) as error:
            text = f"it stopped pytest: {str(error) or type(error).__name__}\n{traceback.format_exc()}"
            return Finished("failed", text, time.perf_counter() - self._began, is_settled=False)
        if not any(report.failed for report in self._reports):
            for array in _unready_arrays():  # Or the next test would wait for this one's collective.
                with contextlib.suppress(RuntimeError):  # The test may have meant it to fail.
                    array.block_until_ready()
        faulthandler.cancel_dump_traceback_later()
        return replace(self._outcome(), modules=self._modules.new())

    def _outcome(self) -> Finished:
        so_far = finished(self._reports, time.perf_counter() - self._began, self._place)
        return replace(so_far, is_settled=not _unready_arrays())

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):  # Its keeper is about to end this process.
            while True:
                if isinstance(order := self._pipe.recv(), AskWhere):
                    self.send(replace(_where(), is_tearing_down=self._is_tearing_down))
                elif isinstance(order, AskDigests):
                    self.send(Digests({path: self._modules.digest(path) for path in order.paths}))
                else:
                    self._orders.put(order)

    def send(self, message: object) -> None:
        with self._sending:
            self._pipe.send(message)


def _by_name(items: Sequence[pytest.Item]) -> dict[str, pytest.Item]:
    """pytest lets tests share an id."""
    counts, named = Counter[str](), {}
    for item in items:
        counts[item.nodeid] += 1
        named[item.nodeid + f" #{counts[item.nodeid]}" * (counts[item.nodeid] > 1)] = item
    return named


def _unready_arrays() -> list[Any]:
    def is_unready(array: Any) -> bool:
        try:
            return not array.is_ready()
        except (AttributeError, RuntimeError):  # A typed key, or an array that was deleted meanwhile.
            return False

    return list(filter(is_unready, sys.modules["jax"].live_arrays()))


def _where() -> Where:
    (calls,) = stacks_of([threading.main_thread().ident]).values()
    frames = [(call.code.co_filename, call.line, call.code.co_name) for call in calls]
    is_in_jax = calls[0].module.partition(".")[0] == "jax"
    stack = crashes.written_stack(crashes.below_pytest(frames[::-1]))
    return Where(stack, not crashes.is_compiling(stack) and (is_in_jax or bool(_unready_arrays())))
