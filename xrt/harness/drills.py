"""Plants a real fault in this host's share of a case. Nothing that detects faults knows of it."""

import contextlib
import functools
import os
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import jax
import numpy as np

from xrt.config.schema import DrillConfig
from xrt.harness.bench import Bench
from xrt.harness.samples import Task
from xrt.harness.spells import LongStage
from xrt.harness.stage import Stage
from xrt.runtime.data import Data
from xrt.runtime.program import Program
from xrt.runtime.shardings import Index, slices
from xrt.runtime.unstable import Device

# These end the gang. The others last through their stage, since a suspect is measured again.
FATAL = ("kill", "freeze", "stall", "raise")
FLIPS = "drill_flips"  # In `metrics`.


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
    elif drill.kind == "corrupt":
        yield from _Corrupter(drill, bench).replacements(kind)
    elif drill.kind == "diverge":
        build = Program.from_function

        def fenced(function: Callable[..., Any], *specs: Any, **options: Any) -> Program:
            return build(lambda *given: jax.lax.optimization_barrier(function(*given)), *specs, **options)

        yield Program, "from_function", fenced


class _Corrupter:
    def __init__(self, drill: DrillConfig, bench: Bench) -> None:
        self._bench, self._client, self._rate = bench, bench.client, drill.rate
        self._aimed_at = [at for at in bench.devices if drill.device in (None, bench.group.ordinals[at])]
        self._random = random.Random()  # A real fault follows no seed.
        self._flips, self._counting = 0, threading.Lock()

    def replacements(self, kind: type[Stage] | None) -> Iterator[tuple[object, str, object]]:
        bench, download = self._bench, self._client._download
        operate, steps, tasks = bench.operate, bench.time_steps, bench.time_tasks
        if kind and issubclass(kind, LongStage):
            yield bench, "operate", lambda *given: self._spoilt(operate(*given), self._flip_low_bit)
        elif kind and kind.checks_on_devices:
            yield bench, "time_steps", lambda *given: self._spoilt(steps(*given), _flip_high_bit)
            yield bench, "time_tasks", lambda given: [self._spoilt(at, _flip_high_bit) for at in tasks(given)]
        else:
            yield self._client, "_download", lambda data, parts: self._fetched(download(data, parts), parts)

    def _strikes(self, device: Device) -> bool:
        if device not in self._aimed_at or self._random.random() >= self._rate:
            return False
        with self._counting:
            self._flips += 1
            self._bench.note(**{FLIPS: self._flips})
        return True

    def _spoilt(self, data: Data, flip: Callable[[np.ndarray], None]) -> Data:
        client, shards = self._client, self._client.get_shards(data)
        struck = list(filter(self._strikes, shards))
        for device in struck:
            flip(values := np.array(client.transfer_from_device(shards[device]), order="C"))
            shards[device] = client.transfer_to_device(values, device)
        return client.wrap_shards(shards, data.shape, data.sharding) if struck else data

    def _fetched(self, array: np.ndarray, parts: Mapping[Index, jax.Array]) -> np.ndarray:
        changed = np.array(array, order="C")
        for index, buffer in parts.items():
            if self._strikes(*buffer.devices()):
                place = (..., *slices(index)) if len(parts) > 1 else ...
                _flip_high_bit(part := changed[place].copy())
                changed[place] = part
        return changed

    def _flip_low_bit(self, values: np.ndarray) -> None:
        """The lowest of any one value, which only a comparison of bits can see."""
        values.reshape(-1).view(np.uint8)[values.itemsize * self._random.randrange(values.size)] ^= 1


def _flip_high_bit(values: np.ndarray) -> None:
    """Changes the last value by far more than any tolerance."""
    values.reshape(-1).view(np.uint8)[-1:] ^= 1 if values.dtype == bool else 0x40
