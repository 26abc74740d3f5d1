import dataclasses
import itertools
import mmap
import sys
import threading
import types

import numpy as np
import pytest
from benches import counters, failed_devices, group, measure
from support import finish

import xrt
from xrt.harness import loop
from xrt.harness.bench import Bench
from xrt.harness.compare import Expected, Verdict, compare
from xrt.harness.samples import Operation, Task
from xrt.runtime.pjrt import PjrtClient


def test_differences_past_the_first_chunk_and_nan():
    expected = np.zeros(3_000_000, np.float32)
    found = expected.copy()
    found[[2_000_000, -1]] = 5, np.nan
    difference = compare(found, Expected(expected))
    assert difference.detail == "2 of 3000000 elements differ; at [2000000] expected 0.0, found 5.0"
    assert difference.max_error == np.inf
    assert "found float32[1]" in compare(found[:1], Expected(expected)).detail


def test_barriers_fence_the_case_the_compile_and_each_sample():
    steps = []

    class Noting(PjrtClient):
        def compile(self, program):
            steps.append("compile")
            return super().compile(program)

        def execute_replicated(self, executable, arguments):
            steps.append("launch")
            return super().execute_replicated(executable, arguments)

    def host_reduce(word, judge):
        steps.append("|")
        return judge([word])

    on = dataclasses.replace(group((0, 1), lambda: steps.append("|")), host_reduce=host_reduce)
    measure("collective", Noting(), on, size=64, runs=2, warmup=0)
    # A round fills the input, is timed, and checks the output.
    assert " ".join(steps) == "| compile compile compile |" + " launch | launch | launch" * 2


def test_devices_are_timed_at_once_and_apart():
    all_inside = threading.Barrier(4, timeout=60)

    def stage(bench):
        bench.time_tasks([Task(Operation("wait"), [device], all_inside.wait) for device in bench.devices])

    timings = Bench(PjrtClient(), group(), 0, {}).measure(stage).timings
    assert len({row["start"] + row["seconds"] for row in timings}) == 4


@pytest.mark.parametrize("slow", range(4))
def test_a_device_that_ends_late_lends_its_time_to_no_other(slow, monkeypatch):
    """The slow device, and so the whole array, is ready only once each of the others has read the clock."""
    on, ticks, readings = group(), itertools.count(), threading.Semaphore(0)
    device, has_waited, others_done = list(on.ordinals)[slow], threading.local(), threading.Event()

    def clock():
        now = next(ticks)
        if vars(has_waited).pop("for_another", False):
            readings.release()
        return now

    class Late(PjrtClient):
        def wait(self, data):
            if data.sharding.device_set == {device}:
                assert all(readings.acquire(timeout=60) for _ in range(3))
                others_done.set()
            elif device in data.sharding.device_set:
                assert others_done.wait(60)
            else:
                has_waited.for_another = True

    def stage(bench):
        data = bench.client.transfer_to_device(np.zeros(4, np.float32), on.sharding(("x",)))
        bench.time_steps(Operation("step"), lambda: data)

    monkeypatch.setattr(loop, "time", types.SimpleNamespace(perf_counter=clock, time=lambda: 0))
    seconds = {row["device"]: row["seconds"] for row in Bench(Late(), on, 0, {}).measure(stage).timings}
    assert seconds.pop(slow) > max(seconds.values())


@pytest.mark.processes
def test_a_run_does_not_wait_for_scipy():
    script = "import sys, xrt.orchestrator.runner, xrt.report.page.document; print('scipy' in sys.modules)"
    assert finish([sys.executable, "-c", script]).stdout == "False\n"


@pytest.mark.parametrize("client", ["pjrt", "ifrt"])
@pytest.mark.parametrize(("op", "devices"), [("execute", 1), ("replicated", 4)])
def test_call_overhead(client, op, devices):
    measured = measure("runtime", xrt.get_client(client), op=op, arrays=3, calls=7, runs=2, warmup=1)
    assert [row["passed"] for row in measured.checks] == [True] * devices
    assert [(row["op"], row["repeats"], row["group_size"], row["work"]) for row in measured.timings] == [
        (op, 7, devices, 1)
    ] * (2 * devices)
    assert [counters(measured)[name] for name in ("executions", "timed_executions", "timed_copies")] == [
        21,
        14,
        0,
    ]


def test_a_call_that_is_skipped_fails_the_case():
    class Lazy(PjrtClient):
        calls = 0

        def execute_replicated(self, executable, arguments):
            self.calls += 1
            return arguments if self.calls == 5 else super().execute_replicated(executable, arguments)

    assert failed_devices(measure("runtime", Lazy(), op="replicated", calls=3, runs=2)) == [0, 1, 2, 3]


def test_a_tolerance_passes_small_errors_and_nothing_that_is_not_finite():
    expected = Expected(np.array([1, 2], np.float32))
    assert compare(np.array([1, 2.25], np.float32), expected, 0.25) == Verdict(True, 0.25)
    assert "differ by more than 0.2; at [1]" in compare(np.array([1, 2.25], np.float32), expected, 0.2).detail
    assert not compare(np.array([1, np.nan], np.float32), expected, 1e9).passed
    assert not compare(expected.values, expected, np.nan).passed


@pytest.mark.parametrize("stage", ["host_device", "collective", "spmd"])
def test_the_transfer_stages_run_on_ifrt(stage):
    params = {"check": "all_to_all"} if stage == "spmd" else {"size": "8KiB", "runs": 2}
    assert failed_devices(measure(stage, xrt.get_client("ifrt"), **params)) == []


@pytest.mark.parametrize("is_timed", [True, False])
def test_the_page_faults_of_samples_alone_are_counted(is_timed):
    def touch():
        with mmap.mmap(-1, 500 * mmap.PAGESIZE) as fresh:  # Too small for a huge page.
            fresh.write(bytes(len(fresh)))

    def stage(bench):
        if not is_timed:
            touch()
        bench.time_tasks([Task(Operation("touch"), bench.devices, touch if is_timed else int)])

    measured = Bench(PjrtClient(), group(), 0, {}).measure(stage)
    assert (counters(measured)["sample_page_faults"] >= 500) == is_timed
