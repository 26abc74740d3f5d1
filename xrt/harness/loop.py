"""The measuring loop that every stage runs on: barriers, warm-up, clocks and rows."""

import contextlib
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from operator import itemgetter
from typing import Any, Self, TypeVar

from xrt.harness import agreement, libc, tracing
from xrt.harness.arrays import LocalParts
from xrt.harness.audit import AUDIT, Intent, audit
from xrt.harness.compare import Verdict
from xrt.harness.samples import Measurements, Operation, Row, Task
from xrt.results.tables import Finding
from xrt.runtime import gloo, unstable
from xrt.runtime.activity import HELPER_THREADS
from xrt.runtime.client import ComputationClient
from xrt.runtime.data import Data
from xrt.runtime.errors import ProgramError
from xrt.runtime.executable import Executable
from xrt.runtime.garbage import collection_paused
from xrt.runtime.program import Program
from xrt.runtime.unstable import Device
from xrt.topology.group import Group
from xrt.wording import numbered

T = TypeVar("T")
R = TypeVar("R")
# These are also counted within the timed samples alone, to show that no sample copied or compiled.
_TIMED_COUNTERS = ("transfers_in", "transfers_out", "copies", "compiles", "executions")


class Loop:
    """One host's share of a case."""

    def __init__(
        self,
        client: ComputationClient,
        group: Group,
        seed: int,
        inputs: Mapping[str, LocalParts],
        trace: bool = False,
        brief: Any = None,
        runs: int = 1,
        warmup: int = 0,
        kept: Mapping[str, Any] | None = None,
    ) -> None:
        self.client, self.group, self.seed = client, group, seed
        self.inputs, self.brief, self.runs, self.warmup = inputs, brief, runs, warmup
        self.devices = list(group.local_ranks)
        self.is_first_host = 0 in group.local_ranks.values()
        # These two describe the whole group, so only the first host fills them in.
        self.outputs: list[Row] = []
        self.collectives: list[Row] = []
        self.findings: list[Finding] = []  # They fail the case, and come before those of its checks.
        self.warnings: list[Finding] = []  # These do not fail it.
        self.files: dict[str, bytes] = {}  # By name. The run keeps them in `files_folder`.
        self.files_folder = "files"
        self.kept = dict(kept or {})  # What one call of a case leaves for its next.
        self.answer: object = None  # Returned to the driver, which sent `brief`.
        self.line_up = group.barrier  # What starts a sample on all hosts at once.
        self.iteration = 0  # Negative during the warm-up, whose samples are not kept.
        # Two for each device, which can send and receive at once.
        self._threads = [ThreadPoolExecutor(1, HELPER_THREADS) for _ in range(2 * len(self.devices))]
        self._tracer = tracing.Tracer() if trace else None
        self._epoch = time.time() - time.perf_counter()
        self._samples = 0
        self._timings: list[tuple[int, Device, Row]] = []  # With the number of the sample.
        self._verdicts: dict[tuple[str, Device], Verdict] = {}
        self._notes: defaultdict[str, float] = defaultdict(float)
        self._ran: dict[str, None] = {}
        self._shrinks_sockets = False

    def measure(self, stage: Callable[[Self], None]) -> Measurements:
        before, stop = self.client.metrics.baseline(), None
        self.client.on_compile = self.agree_on
        try:
            with contextlib.ExitStack() as running:
                for thread in self._threads:
                    running.enter_context(thread).submit(int).result()  # Started before anything is timed.
                self.group.barrier()
                stage(self)
        except agreement.CaseStopError as error:
            stop = error.with_traceback(None)  # Its frames hold the case's arrays.
        finally:
            self.client.on_compile = None
            trace = self._tracer.stop() if self._tracer else None
        self._restore_sockets()
        libc.give_back_freed_memory()
        counted = self.client.metrics.since(before) | self._notes
        return Measurements(
            self._timings_with(trace),
            self.checks(),
            self.outputs,
            self.collectives,
            [{"name": name, "value": counted[name]} for name in counted],
            list(self._ran),
            trace,
            stop,
        )

    def checks(self, *, only_failed: bool = False) -> list[Row]:
        """Another thread may ask while the case runs."""
        rows = [
            {"check": check, "device": self.group.ordinals[device], **vars(verdict)}
            for (check, device), verdict in list(self._verdicts.items())
            if not only_failed or verdict.passed is False
        ]
        return sorted(rows, key=itemgetter("device"))

    def agree_on(self, program: Program) -> None:
        """The client calls this for every program that spans hosts."""
        agreement.agree(self.group, agreement.fingerprint_of(program, self.group))

    def note(self, **amounts: float) -> None:
        """Stores facts about the case beside its counters."""
        self._notes.update(amounts)

    def ran(self, what: str) -> None:
        """Records what really ran, where the parameters do not determine it."""
        self._ran[what] = None

    def compile(self, program: Program, intent: Intent | None = None) -> Executable:
        """Waits for the slowest compiler, since gloo can fail when hosts launch far apart."""
        executable = self.compile_where_held(program)
        assert executable is not None
        if intent:
            audited = audit(unstable.optimized_hlo(executable.raw), intent)
            self.ran(audited.ran)
            for device in self.devices:
                self.judge(AUDIT, device, audited.verdict)
        return executable

    def compile_where_held(self, program: Program) -> Executable | None:
        """None on a host that has none of the program's devices."""
        executable = refusal = None
        self._restore_sockets()  # An untimed program may have run.
        if self.group.local_ranks.keys().isdisjoint(program.signature.devices):
            self.client.announce(program)
        else:
            try:
                executable = self.client.compile(program)
            except ProgramError as error:
                refusal = [self.group.site(self.devices[0]).host, str(error)]
        if message := self.group.host_reduce(refusal, _refusals):
            raise agreement.RefusalError(message)
        self._shrinks_sockets |= gloo.shrinks_sockets(program)
        return executable

    def rounds(self) -> Iterator[None]:
        """Warm-up rounds are run and verified like the rest, but their times are not kept."""
        for iteration in range(-self.warmup, self.runs):
            self.iteration = iteration
            yield

    def at_once(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Runs work for several devices in parallel. The first item stays on the caller's thread, which is
        already awake and has warm caches.

        An item's position fixes its thread. malloc keeps what each thread frees for that thread, so a
        payload that moved between threads would end up held once by each.
        """
        listed = list(items)
        started = [at.submit(work, item) for item, at in zip(listed[1:], itertools.cycle(self._threads))]
        return [*map(work, listed[:1]), *(each.result() for each in started)]

    def time_tasks(self, tasks: Sequence[Task]) -> list[Any]:
        """Times the tasks of every host at once, each on a thread of its own, and returns their results."""
        start_line = threading.Barrier(len(tasks))

        def timed(task: Task) -> tuple[float, Any, float]:
            start_line.wait()
            return time.perf_counter(), task.call(), time.perf_counter()

        with self._sample():
            outcomes = self.at_once(timed, tasks)
        for task, (began, _, ended) in zip(tasks, outcomes, strict=True):
            for device in task.devices:
                self._record(task.operation, device, began, ended, len(task.devices))
        return [result for _, result, _ in outcomes]

    def time_steps(
        self, operation: Operation | Mapping[Device, Operation], launch: Callable[[], Data]
    ) -> Data:
        """Times `launch` until each device's shard of its result is ready. A mapping times some devices."""

        def ready_at(data: Data) -> float:
            self.client.wait(data)
            return time.perf_counter()

        with self._sample():
            began = time.perf_counter()
            output = launch()
            shards = self.client.get_shards(output)
            # Waiting on the devices in turn would give the later ones the time of the slowest before them.
            first, *rest = shards.values()
            waiting = [thread.submit(ready_at, at) for at, thread in zip(rest, self._threads, strict=False)]
            first_end, last = ready_at(first), ready_at(output)
            # A thread can take longer to wake than a small program does to run.
            ends = [first_end, *(min(other.result(), last) for other in waiting)]
        for device, ended in zip(shards, ends, strict=True):
            if own := operation.get(device) if isinstance(operation, Mapping) else operation:
                self._record(own, device, began, ended, output.sharding.num_devices)
        return output

    def time_program(self, operations: Mapping[Device, Operation], program: Executable, inputs: Any) -> Data:
        return self.time_steps(operations, lambda: self.client.execute_replicated(program, inputs)[0])

    def operate(self, executable: Executable, inputs: Sequence[Data]) -> Data:
        """Launches one of a long stage's own operations. A `corrupt` drill flips bits only in these."""
        return self.client.execute_replicated(executable, inputs)[0]

    def judge(self, check: str, device: Device, verdict: Verdict) -> None:
        """A check passes on a device only if it always does. Its first failure is kept, or its worst pass."""
        kept = self._verdicts.setdefault((check, device), verdict)
        if kept.passed and (not verdict.passed or (verdict.max_error or 0) > (kept.max_error or 0)):
            self._verdicts[check, device] = verdict

    @contextlib.contextmanager
    def _sample(self) -> Iterator[None]:
        """All hosts start together, and none begins to verify while another is still being timed."""
        is_kept, self._samples = self.iteration >= 0, self._samples + 1
        tracer = self._tracer if is_kept else None
        if tracer:
            tracer.start()
        self.line_up()
        before, faults = self.client.metrics.snapshot(), libc.page_faults()
        with collection_paused():
            with tracer.sample(self._samples) if tracer else contextlib.nullcontext():
                yield
            faults = libc.page_faults() - faults
            self.group.barrier()
        self._restore_sockets()
        if is_kept:
            self._notes["sample_page_faults"] += faults
            moved = self.client.metrics.since(before)
            for name in _TIMED_COUNTERS:
                self._notes[f"timed_{name}"] += moved[name]

    def _restore_sockets(self) -> None:
        if self._shrinks_sockets:
            gloo.restore_send_buffers()

    def _record(self, operation: Operation, device: Device, began: float, ended: float, devices: int) -> None:
        if self.iteration < 0:
            return
        row = {
            **vars(replace(operation, group_size=operation.group_size or devices)),
            "device": self.group.ordinals[device],
            "peer_host": None if operation.peer is None else self.group.wiring.sites[operation.peer].host,
            "iteration": self.iteration,
            "start": self._epoch + began,
            "seconds": (ended - began) / operation.repeats,
            "clock": "host",
        }
        self._timings.append((self._samples, device, row))

    def _timings_with(self, trace: bytes | None) -> list[Row]:
        if not trace:
            return [row for _, _, row in self._timings]
        samples = [(number, tracing.number_of(device), row) for number, device, row in self._timings]
        return tracing.with_trace(samples, trace, self.ran)


def _refusals(hosts: list[Any]) -> str | None:
    refusals = dict(filter(None, hosts))
    return f"on {numbered('host', sorted(refusals))}, {refusals[min(refusals)]}" if refusals else None
