import threading

import jax.numpy as jnp
import numpy as np
import pytest
from benches import Corrupting, counters, failed_devices, group, measure

import xrt
from xrt.runtime.pjrt import PjrtClient
from xrt.stages import collective
from xrt.stages.checks import CHECKS
from xrt.stages.compare import Expected, Verdict, compare
from xrt.stages.loop import Bench


def test_a_sample_for_each_device_direction_and_run():
    measured = measure("host_device", size=4099, runs=3, warmup=2)
    assert sorted((row["op"], row["device"], row["iteration"]) for row in measured.timings) == [
        (op, device, iteration) for op in ("d2h", "h2d") for device in range(4) for iteration in range(3)
    ]
    assert {row["bytes"] for row in measured.timings} == {4096}
    assert failed_devices(measured) == []
    counted = counters(measured)
    assert counted["bytes_in"] == counted["bytes_out"] == 4096 * 4 * 5
    assert (counted["timed_transfers_in"], counted["copies"], counted["live_handles"]) == (4 * 3, 0, 0)


def test_no_timed_transfer_is_an_alias_or_a_cached_fetch():
    sources, buffers, fetches = set(), [], []

    class Watching(PjrtClient):
        def transfer_to_device(self, array, device):
            sources.add(array.ctypes.data)
            return super().transfer_to_device(array, device)

        def transfer_from_device(self, data):
            # Both are kept alive, so that no address can be used twice.
            buffers.append(data.storage.each[0])
            fetches.append(array := super().transfer_from_device(data))
            return array

    measured = measure("host_device", Watching(), size="64KiB", runs=3, warmup=0)
    assert len(measured.timings) == 2 * len(fetches) == 24
    addresses = [*sources, *(b.unsafe_buffer_pointer() for b in buffers), *(f.ctypes.data for f in fetches)]
    assert len(set(addresses)) == len(addresses) == 4 + 12 + 12
    assert len({fetch.tobytes() for fetch in fetches}) == 12


class Aliasing(PjrtClient):
    """The device's memory is the source itself."""

    def transfer_to_device(self, array, device):
        return array

    def transfer_from_device(self, data):
        return data.copy()


class AliasingAndViewing(Aliasing):
    def transfer_from_device(self, data):
        return data


class Caching(PjrtClient):
    def __init__(self):
        super().__init__()
        self.cache = {}

    def _download(self, data, parts):
        return self.cache.setdefault(data.sharding, super()._download(data, parts))


@pytest.mark.parametrize("cheat", [Aliasing, AliasingAndViewing, Caching])
def test_a_client_that_skips_the_copy_fails_the_case(cheat):
    assert failed_devices(measure("host_device", cheat(), size="4KiB", runs=2, warmup=0)) == [0, 1, 2, 3]


@pytest.mark.parametrize("stage", ["host_device", "collective"])
@pytest.mark.parametrize("fetch", [0, 1, 2])
def test_one_bad_element_in_any_round_names_its_device(stage, fetch):
    assert failed_devices(measure(stage, Corrupting(fetch), size="8KiB", runs=2, warmup=1)) == [1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int32"])
def test_all_reduce(dtype):
    measured = measure("collective", size=10_001, dtype=dtype, runs=2)
    assert failed_devices(measured) == []
    assert len(measured.timings) == 8
    assert {(row["op"], row["bytes"], row["group_size"]) for row in measured.timings} == {
        ("all_reduce", 10_000, 4)
    }


@pytest.mark.parametrize("ranks", [1, 3, 128, 129, 256, 1000, 9216])
def test_sums_stay_exact_in_bfloat16_on_any_pod(ranks):
    table = collective.addends(ranks, "bfloat16", seed=0)
    assert table.any(axis=1).all(), "every rank must count towards the sum"
    running = np.zeros(table.shape[1], jnp.bfloat16)
    for row in table.astype(jnp.bfloat16):
        running += row
    np.testing.assert_array_equal(running.astype(np.int64), table.sum(axis=0))


@pytest.mark.parametrize("check", CHECKS)
def test_each_check_passes_and_can_fail(check):
    for order in [(0,), (3, 1, 0), (2, 0, 3, 1)]:
        assert [row["passed"] for row in measure("spmd", on=group(order), check=check).checks] == [
            True
        ] * len(order)
    assert failed_devices(measure("spmd", Corrupting(), check=check)) == [1]


def test_a_failure_gives_the_global_index():
    (row,) = (row for row in measure("spmd", Corrupting(), check="axis_index").checks if not row["passed"])
    assert row["detail"].startswith("1 of 16 elements differ; at [3, 7] expected")
    assert row["max_error"] >= 85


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
        def _compile(self, program):
            steps.append("compile")
            return super()._compile(program)

        def execute_replicated(self, executable, arguments):
            steps.append("launch")
            return super().execute_replicated(executable, arguments)

        def _download(self, data, parts):
            steps.append("fetch")
            return super()._download(data, parts)

    measure("collective", Noting(), group((0,), lambda: steps.append("|")), size=64, runs=2, warmup=0)
    assert " ".join(steps) == "| compile | | launch | fetch | launch | fetch"


def test_devices_are_timed_at_once_and_apart():
    bench = Bench(PjrtClient(), group(), 0, {})
    all_inside = threading.Barrier(4, timeout=60)
    bench.measure(lambda bench: bench.time_each("wait", lambda device: all_inside.wait(), size_bytes=1))
    assert len({row["start"] + row["seconds"] for row in bench._timings}) == 4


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
