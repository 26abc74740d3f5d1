"""The measuring loop that every stage runs on: barriers, warm-up, clocks and rows."""

import contextlib
import gc
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np

from xrt.runtime.client import ComputationClient
from xrt.runtime.data import Data
from xrt.runtime.executable import Executable
from xrt.runtime.program import Program
from xrt.runtime.unstable import Device
from xrt.stages.arrays import LocalParts
from xrt.stages.compare import Difference, Expected, exact_difference
from xrt.stages.group import Group

T = TypeVar("T")
Row = dict[str, Any]


@dataclass(frozen=True)
class Measurements:
    timings: list[Row]
    checks: list[Row]
    metrics: list[Row]


class Bench:
    """What a stage works with on one host. Every host must make the same calls in the same order."""

    def __init__(
        self, client: ComputationClient, group: Group, seed: int, inputs: Mapping[str, LocalParts]
    ) -> None:
        self.client, self.group, self.seed, self.inputs = client, group, seed, inputs
        self.devices = list(group.local_ranks)
        self._threads = ThreadPoolExecutor(len(self.devices), thread_name_prefix="xrt-device")
        self._epoch = time.time() - time.perf_counter()
        self._iteration = 0
        self._timings: list[Row] = []
        self._verdicts: dict[tuple[str, Device], Difference | None] = {}

    def measure(self, stage: Callable[["Bench"], None]) -> Measurements:
        before = self.client.metrics.snapshot()
        with self._threads:
            self.group.barrier()
            stage(self)
        checks = [
            {
                "check": check,
                "device": self.group.ordinals[device],
                "passed": difference is None,
                "max_error": difference.max_error if difference else 0.0,
                "detail": difference.detail if difference else None,
            }
            for (check, device), difference in self._verdicts.items()
        ]
        checks.sort(key=itemgetter("device"))
        metrics = [
            {"name": name, "value": value} for name, value in self.client.metrics.since(before).items()
        ]
        return Measurements(self._timings, checks, metrics)

    def compile(self, program: Program) -> Executable:
        """Waits for the slowest compiler, since gloo can fail when hosts launch far apart."""
        executable = self.client.compile(program)
        self.group.barrier()
        return executable

    def rounds(self, runs: int, warmup: int) -> Iterator[None]:
        """Warm-up rounds are run and verified like the rest, but their times are not kept."""
        for iteration in range(-warmup, runs):
            self._iteration = iteration
            yield

    def on_each_device(self, work: Callable[[Device], T]) -> dict[Device, T]:
        """Runs untimed work, such as verification, on one thread a device."""
        return dict(zip(self.devices, self._threads.map(work, self.devices), strict=True))

    def time_each(self, op: str, work: Callable[[Device], T], *, size_bytes: int) -> dict[Device, T]:
        """Times `work` for every device of every host at once. It must return only when it is done."""
        start_line = threading.Barrier(len(self.devices))
        spans: dict[Device, tuple[float, float]] = {}

        def timed(device: Device) -> T:
            start_line.wait()
            began = time.perf_counter()
            result = work(device)
            spans[device] = began, time.perf_counter()
            return result

        with self._sample():
            results = self.on_each_device(timed)
        for device in self.devices:
            self._record(op, device, *spans[device], size_bytes=size_bytes, group_size=1)
        return results

    def time_launch(
        self, op: str, executable: Executable, arguments: Sequence[Data], *, size_bytes: int
    ) -> dict[Device, Data]:
        """Times a program of one output, from this host's launch until each device's shard is ready."""

        def ready_at(device: Device) -> float:
            # Waiting on the devices in turn would give the later ones the time of the slowest before them.
            self.client.wait(shards[device])
            return time.perf_counter()

        with self._sample():
            began = time.perf_counter()
            (output,) = self.client.execute_replicated(executable, arguments)
            shards = self.client.get_shards(output)
            ends = self.on_each_device(ready_at)
        for device, ended in ends.items():
            self._record(op, device, began, ended, size_bytes=size_bytes, group_size=self.group.size)
        return shards

    def verify(self, check: str, device: Device, found: np.ndarray, expected: Expected) -> None:
        """A check passes on a device only if it passes every time. The first failure is the one kept."""
        if self._verdicts.get((check, device)) is None:
            self._verdicts[check, device] = exact_difference(found, expected)

    @contextlib.contextmanager
    def _sample(self) -> Iterator[None]:
        """All hosts start together, and none begins to verify while another is still being timed."""
        collecting = gc.isenabled()
        gc.disable()
        try:
            self.group.barrier()
            yield
            self.group.barrier()
        finally:
            if collecting:
                gc.enable()

    def _record(
        self, op: str, device: Device, began: float, ended: float, *, size_bytes: int, group_size: int
    ) -> None:
        if self._iteration >= 0:
            self._timings.append(
                {
                    "op": op,
                    "device": self.group.ordinals[device],
                    "group_size": group_size,
                    "iteration": self._iteration,
                    "start": self._epoch + began,
                    "seconds": ended - began,
                    "repeats": 1,
                    "clock": "host",
                    "bytes": size_bytes,
                }
            )
