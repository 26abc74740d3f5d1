"""Plants a real fault in this host's share of a case. Nothing that detects faults knows of it."""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import jax
import numpy as np

from xrt.config.schema import DrillConfig
from xrt.harness.bench import Bench
from xrt.harness.samples import Task
from xrt.harness.stage import Stage
from xrt.runtime.data import Data
from xrt.runtime.program import Program

# These end the gang. The others last through their stage, since a suspect is measured again.
FATAL = ("kill", "freeze", "stall", "raise")


def drilled(
    drill: DrillConfig, kind: type[Stage] | None, stage: Callable[[Bench], None]
) -> Callable[[Bench], None]:
    def run(bench: Bench) -> None:
        if drill.kind in FATAL:
            _strike(str(drill.kind))
        with contextlib.ExitStack() as patches:
            for owner, name, replacement in _replacements(drill, kind, bench):
                patches.enter_context(mock.patch.object(owner, name, replacement))
            stage(bench)

    return run


def _strike(kind: str) -> None:
    if kind == "raise":
        raise RuntimeError("a drill raised this")
    if kind == "stall":
        threading.Event().wait()
    os.kill(os.getpid(), signal.SIGKILL if kind == "kill" else signal.SIGSTOP)


def _replacements(
    drill: DrillConfig, kind: type[Stage] | None, bench: Bench
) -> Iterator[tuple[object, str, object]]:
    steps, tasks = bench.time_steps, bench.time_tasks
    if drill.kind == "slow":

        def late(call: Callable[[], Any]) -> Any:
            time.sleep(drill.delay)
            return call()

        def late_tasks(given: Sequence[Task]) -> list[Any]:
            return tasks([replace(task, call=functools.partial(late, task.call)) for task in given])

        yield bench, "time_steps", lambda operation, launch: steps(operation, lambda: late(launch))
        yield bench, "time_tasks", late_tasks
    elif drill.kind == "corrupt" and kind and kind.checks_on_devices:
        yield bench, "time_steps", lambda *arguments: _spoilt(bench, steps(*arguments))
        yield bench, "time_tasks", lambda given: [_spoilt(bench, output) for output in tasks(given)]
    elif drill.kind == "corrupt":
        download = bench.client._download
        yield bench.client, "_download", lambda *arguments: _flipped(download(*arguments))
    elif drill.kind == "diverge":
        build = Program.from_function

        def fenced(function: Callable[..., Any], *specs: Any, **options: Any) -> Program:
            return build(lambda *given: jax.lax.optimization_barrier(function(*given)), *specs, **options)

        yield Program, "from_function", fenced


def _flipped(array: np.ndarray) -> np.ndarray:
    """Changes the last element by far more than any tolerance."""
    changed = np.array(array, order="C")
    changed.reshape(-1).view(np.uint8)[-1:] ^= 1 if changed.dtype == bool else 0x40
    return changed


def _spoilt(bench: Bench, data: Data) -> Data:
    client = bench.client
    shards = {
        at: _flipped(client.transfer_from_device(shard)) for at, shard in client.get_shards(data).items()
    }
    return client.transfer_shards_to_device(shards, data.shape, data.sharding)
