"""The Workflow API on one shared gang of three hosts, whose process ids are permuted."""

import json
import os
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
from jax.sharding import PartitionSpec as P
from support import SMOKE_CASES, column, live_gang, on_host

import xrt
from xrt.config.environment import environment
from xrt.harness.arrays import Block, GlobalArray, Layout
from xrt.orchestrator.inputs import shard_inputs
from xrt.pod.gang import Gang
from xrt.results.store import RunStore
from xrt.results.tables import Finding
from xrt.topology.axes import MeshAxes

PROCESS_IDS = [2, 0, 1]


@pytest.fixture(scope="module")
def pod(processes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pod")
    with (
        environment({"MEGASCALE_NUM_SLICES": "2"}),
        live_gang(folder, "pod.hosts=3", f"pod.process_ids={PROCESS_IDS}") as (gang, new_flow),
    ):
        yield gang, new_flow, xrt.load_run(folder)


@pytest.fixture
def flow(pod, tmp_path):
    return pod[1](tmp_path)


def test_hosts_processes_and_devices_are_numbered_apart(pod):
    run = pod[2]
    assert column(run.hosts, "host") == [0, 1, 2]
    assert column(run.hosts, "process_index") == PROCESS_IDS
    assert len(set(column(run.hosts, "pid"))) == 3
    assert column(run.devices, "device") == list(range(6))
    assert column(run.devices, "host") == [0, 0, 1, 1, 2, 2]
    assert column(run.devices, "jax_id") == [4096, 4097, 0, 1, 2048, 2049]


def test_smoke_passes_with_permuted_process_ids(flow, tmp_path):
    assert (flow.hosts, flow.stages) == (3, ["host_device", "collective", "spmd"])
    assert all(flow.run(stage).passed for stage in flow.stages)
    run = xrt.load_run(tmp_path)
    assert (flow._verdict(), run.checks.num_rows) == ("passed", 6 * (SMOKE_CASES + 2))
    for table in (run.timings, run.checks):
        pairs = set(zip(column(table, "host"), column(table, "device"), strict=True))
        assert pairs == {(device // 2, device) for device in range(6)}


def test_each_host_gets_only_the_parts_that_its_devices_hold(pod):
    whole = np.arange(96, dtype=np.float32).reshape(12, 8)
    # These blocks end inside shards.
    blocks = [Block((0, 0), whole[:5]), Block((5, 0), whole[5:, :3]), Block((5, 3), whole[5:, 3:])]
    array = GlobalArray(Layout(whole.shape, whole.dtype, MeshAxes.of("-1"), P("x")), lambda: blocks)
    # In this order, a cut by host number or by process index would be wrong.
    shard_inputs(pod[0], {"rows": array}, [1, 2, 0])
    for position, host in enumerate([1, 2, 0]):
        parts = ray.get(pod[0].actors.handles[host].__ray_call__.remote(lambda at: at._inputs["rows"].parts))
        assert sorted(parts) == [((row, row + 2), (0, 8)) for row in (4 * position, 4 * position + 2)]
        np.testing.assert_array_equal(np.vstack([parts[i] for i in sorted(parts)]), whole[4 * position :][:4])


def test_a_stored_case_is_not_run_again_unless_repeated(flow, tmp_path):
    first = flow.run("host_device", size="4KiB")
    wider = flow.run("host_device", size=["4KiB", "8KiB"])
    afresh = flow.run("host_device", size="4KiB", repeat=1)
    assert wider.timings.slice(0, first.timings.num_rows) == first.timings
    assert min(column(afresh.timings, "start")) > max(column(wider.timings, "start"))
    assert xrt.load_run(tmp_path).cases.num_rows == 3


def test_fewer_hosts_are_a_part_of_the_same_gang(flow):
    for hosts in (2, 1, 3):
        result = flow.run("collective", hosts=hosts, size="1KiB")
        assert result.passed
        assert set(column(result.timings, "host")) == set(range(hosts))
        assert set(column(result.timings, "group_size")) == {2 * hosts}
    assert flow.run("spmd", hosts=2, check="all_gather").passed
    with pytest.raises(xrt.InputError, match="It can give: 1, 2, 3"):
        flow.run("collective", hosts=4)


def test_all_hosts_start_each_sample_after_all_ended_the_last(flow):
    samples = flow.run("host_device", size="256KiB").timings.to_pylist()
    rounds = [
        [row for row in samples if (row["iteration"], row["op"]) == (i, op)]
        for i in range(5)
        for op in ("h2d", "d2h")
    ]
    for earlier, later in zip(rounds, rounds[1:], strict=False):  # noqa: RUF007
        assert max(row["start"] + row["seconds"] for row in earlier) < min(row["start"] for row in later)


def test_a_wrong_result_names_its_host_and_the_rest_go_on(pod, flow, tmp_path):
    def spoil_fetches():
        from xrt.runtime.startup import get_client

        client = get_client("pjrt")
        client._download = lambda *arguments, real=client._download: real(*arguments) + 1

    def mend():
        from xrt.runtime.startup import get_client

        del get_client("pjrt")._download

    on_host(pod[0], 2, spoil_fetches)
    assert not flow.run("spmd", check="psum").passed
    on_host(pod[0], 2, mend)
    assert flow.run("spmd", check="ppermute").passed

    run = xrt.load_run(tmp_path)
    assert (flow._verdict(), column(run.cases, "status")) == ("failed", ["failed", "passed"])
    assert run.findings.select(["kind", "host", "device"]).to_pylist() == [
        {"kind": "wrong_result", "host": 2, "device": device} for device in (4, 5)
    ]
    assert column(run.cases, "reason")[0].startswith("psum is wrong on host 2, device 4: input 0 was wrong")


def test_a_pipeline_that_runs_nothing_does_not_pass(flow, tmp_path):
    assert flow._verdict() == "failed"
    assert column(xrt.load_run(tmp_path).findings, "kind") == ["nothing_ran"]


def test_mistakes_in_a_pipeline_leave_the_gang_usable(flow):
    for stage, params, expected in [
        ("spdm", {}, "Did you mean 'spmd'"),
        ("collective", {"sizes": 1}, "Did you mean 'size'"),
        ("collective", {"repeat": -1}, "repeat: expected a whole number"),
    ]:
        with pytest.raises(xrt.InputError, match=expected):
            flow.run(stage, **params)
    result = flow.run("collective", size=np.int64(64), dtype="bf16")
    assert result.passed
    assert json.loads(column(result.cases, "params")[0])["dtype"] == "bfloat16"


def test_hosts_run_at_full_priority(pod):
    assert on_host(pod[0], 1, lambda: os.nice(0)) == os.nice(0)


def test_a_cpu_host_starts_with_its_malloc_settings(pod):
    at_start = on_host(pod[0], 1, lambda: Path("/proc/self/environ").read_text())
    assert "glibc.malloc.hugetlb=1" in at_start


def test_one_slice_does_not_wait_for_the_others_that_its_nodes_were_made_for(pod):
    assert on_host(pod[0], 1, lambda: os.environ.get("MEGASCALE_NUM_SLICES")) is None


def test_only_a_new_machine_clears_a_crash_even_one_before_the_gang_was_up(flow):
    store = flow._store
    store.describe(pod={"kind": "slice"})
    for crashed, nodes in ([0], ""), ([1, 2], "abc"), ([], "abd"):
        store.next_attempt()
        store.restate("hosts", [{"host": host, "node_id": node} for host, node in enumerate(nodes)])
        store.record([Finding("crashed_host", "a chip halted", host) for host in crashed])
    assert [at.host for at in flow.crashes()] == [0, 1]


@pytest.mark.parametrize(
    ("stage", "is_elsewhere", "overlaps"),
    [("spmd", False, True), ("host_device", False, False), ("host_device", True, True)],
)
def test_a_case_is_stored_during_the_next_but_never_beside_a_timed_sample(
    pod, flow, monkeypatch, stage, is_elsewhere, overlaps
):
    steps, run_case, commit = [], Gang.run_case, RunStore.commit

    def noted(*arguments):
        steps.append("(")
        got = run_case(*arguments)
        steps.append(")")
        return got

    assert pod[0].actors.share_drivers_machine
    monkeypatch.setattr(pod[0].actors, "share_drivers_machine", not is_elsewhere)
    monkeypatch.setattr(Gang, "run_case", noted)
    monkeypatch.setattr(RunStore, "commit", lambda *given: (steps.append("s"), commit(*given)))
    two = {"check": ["psum", "pmax"]} if stage == "spmd" else {"size": [4, 8], "runs": 1}
    assert column(flow.run(stage, **two).cases, "status") == ["passed"] * 2
    assert "".join(steps) == ("()(s)s" if overlaps else "()s()s")


def test_an_interrupt_between_cases_loses_no_finished_one(flow, tmp_path, monkeypatch):
    def interrupt(case, done, planned):
        if "pmax" in case["params"]:
            raise KeyboardInterrupt

    monkeypatch.setattr(flow._progress, "case_started", interrupt)
    with pytest.raises(KeyboardInterrupt):
        flow.run("spmd", check=["psum", "pmax"])
    assert column(xrt.load_run(tmp_path).cases, "status") == ["passed", "pending"]


def test_a_local_pods_ray_agent_opens_no_port(pod):
    (agent,) = (at for at in psutil.Process().children(recursive=True) if "DashboardA" in at.name())
    assert [at for at in agent.net_connections() if at.status == psutil.CONN_LISTEN] == []
