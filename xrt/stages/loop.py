"""The measuring loop that every stage runs on: barriers, warm-up, clocks and rows."""

import contextlib
import gc
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np

from xrt.runtime.client import ComputationClient
from xrt.runtime.data import Data
from xrt.runtime.executable import Executable
from xrt.runtime.program import Program
from xrt.runtime.unstable import Device
from xrt.stages.arrays import LocalParts
from xrt.stages.compare import Expected, Verdict, compare
from xrt.stages.group import Group

T = TypeVar("T")
Row = dict[str, Any]
# These are also counted within the timed samples alone, where they show whether a state was steady.
_TIMED_COUNTERS = ("transfers_in", "transfers_out", "copies", "compiles", "executions")


@dataclass(frozen=True)
class Measurements:
    timings: list[Row]
    checks: list[Row]
    metrics: list[Row]


@dataclass(frozen=True)
class Work:
    """What the devices of an operation do together."""

    amount: float
    unit: str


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
        self._verdicts: dict[tuple[str, Device], Verdict] = {}
        self._notes: defaultdict[str, float] = defaultdict(float)

    def measure(self, stage: Callable[["Bench"], None]) -> Measurements:
        before = self.client.metrics.snapshot()
        with self._threads:
            self.group.barrier()
            stage(self)
        checks = [
            {"check": check, "device": self.group.ordinals[device], **asdict(verdict)}
            for (check, device), verdict in self._verdicts.items()
        ]
        checks.sort(key=itemgetter("device"))
        counted = self.client.metrics.since(before) | self._notes
        return Measurements(
            self._timings, checks, [{"name": name, "value": counted[name]} for name in counted]
        )

    def note(self, **amounts: float) -> None:
        """Stores facts about the case beside its counters."""
        self._notes.update(amounts)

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
            self._record(op, device, *spans[device], 1, bytes=size_bytes, group_size=1)
        return results

    def time_steps(
        self,
        op: str,
        launch: Callable[[], Data],
        *,
        repeats: int = 1,
        size_bytes: int | None = None,
        work: Work | None = None,
    ) -> dict[Device, Data]:
        """Times `launch`, of `repeats` operations, until each device's shard of its result is ready."""

        def ready_at(device: Device) -> float:
            self.client.wait(shards[device])
            return time.perf_counter()

        with self._sample():
            began = time.perf_counter()
            output = launch()
            shards = self.client.get_shards(output)
            # Waiting on the devices in turn would give the later ones the time of the slowest before them.
            ends = list(self._threads.map(ready_at, shards) if len(shards) > 1 else map(ready_at, shards))
        amounts = {"bytes": size_bytes, "work": work and work.amount, "work_unit": work and work.unit}
        for device, ended in zip(shards, ends, strict=True):
            self._record(op, device, began, ended, repeats, group_size=output.sharding.num_devices, **amounts)
        return shards

    def verify(self, check: str, device: Device, found: np.ndarray, expected: Expected) -> None:
        self.judge(check, device, compare(found, expected))

    def judge(self, check: str, device: Device, verdict: Verdict) -> None:
        """A check passes on a device only if it always does. Its first failure is kept, or its worst pass."""
        kept = self._verdicts.setdefault((check, device), verdict)
        if kept.passed and (not verdict.passed or (verdict.max_error or 0) > (kept.max_error or 0)):
            self._verdicts[check, device] = verdict

    @contextlib.contextmanager
    def _sample(self) -> Iterator[None]:
        """All hosts start together, and none begins to verify while another is still being timed."""
        collecting, before = gc.isenabled(), self.client.metrics.snapshot()
        gc.disable()
        try:
            self.group.barrier()
            yield
            self.group.barrier()
        finally:
            if collecting:
                gc.enable()
        if self._iteration >= 0:
            moved = self.client.metrics.since(before)
            for name in _TIMED_COUNTERS:
                self._notes[f"timed_{name}"] += moved[name]

    def _record(
        self, op: str, device: Device, began: float, ended: float, repeats: int, **columns: Any
    ) -> None:
        if self._iteration >= 0:
            self._timings.append(
                {
                    "op": op,
                    "device": self.group.ordinals[device],
                    "iteration": self._iteration,
                    "start": self._epoch + began,
                    "seconds": (ended - began) / repeats,
                    "repeats": repeats,
                    "clock": "host",
                    **columns,
                }
            )
