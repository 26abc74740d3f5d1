"""The user's own function, on three hosts of two devices. Host 1 has the process id 0."""

import itertools
import json
import re
import sys

import graphs
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import steps
import targets
from support import column, live_gang, on_host, on_hosts

import xrt
from xrt.pod.gang import Gang
from xrt.report.summary import summarize
from xrt.sharded import supplying

STATIC = "runtime.static_dispatch_backends=device"
ONCE = {"runs": 1, "warmup": 0}
READS_FILES = """
import pathlib, numpy as np, xrt
from jax.sharding import PartitionSpec as P

def build(mesh):
    here = pathlib.Path(__file__).parent
    scale = np.load(here / "scale.npy")
    return xrt.Sharded(lambda x: x * scale, (here / "parts",), P("x"), P("x"))
"""


@pytest.fixture(scope="module")
def pod(processes, tmp_path_factory):
    with live_gang(tmp_path_factory.mktemp("pod"), "pod.hosts=3", "pod.process_ids=[2,0,1]", STATIC) as live:
        yield live


@pytest.fixture
def flow(pod, tmp_path):
    return pod[1](tmp_path)


def run(flow, name, **params):
    return flow.run("function", target=f"targets:{name}", **{**ONCE, **params})


def messages(folder):
    return column(xrt.load_run(folder).findings, "message")


def test_the_example_is_checked_and_timed_on_each_count_of_hosts(flow, tmp_path):
    for hosts in (3, 1):
        result = flow.run("function", target="xrt.examples.mlp:build", runs=3, hosts=hosts, scaling="weak")
        assert result.passed
        assert sorted(column(result.timings, "device")) == sorted(3 * [*range(2 * hosts)])
        assert set(column(result.timings, "work")) == {16 * 2 * hosts}
        compared = [row for row in result.checks.to_pylist() if row["check"] == "xrt.examples.mlp:build"]
        assert [row["max_error"] < 1e-6 for row in compared] == [True] * 2 * hosts
    stored = xrt.load_run(tmp_path)
    assert [point["hosts"] for point in summarize(stored)["scaling"]] == [1, 3]
    counted = {row["name"]: row["value"] for row in stored.metrics.to_pylist()}
    assert [counted[f"timed_{name}"] for name in ("executions", "transfers_in", "compiles")] == [3, 0, 0]


def test_a_check_of_the_users_runs_beside_ours(flow):
    result = flow.run("spmd", check=["psum", "targets:by_hand"], mesh="3x-1")
    assert (result.passed, result.timings.num_rows) == (True, 0)
    assert column(result.checks, "check").count("targets:by_hand") == 6
    assert [json.loads(at).get("mesh") for at in column(result.cases, "params")] == [None, "3x-1"]


def test_each_host_gets_only_its_own_rows_of_a_file(flow, tmp_path, monkeypatch):
    (folder := tmp_path / "on-the-driver-alone").mkdir()
    monkeypatch.chdir(folder)
    np.save("a.npy", 2 * targets.ROWS.astype(np.float64))
    pq.write_table(pa.table({"rows": (4 * targets.ROWS).tolist()}), "b.parquet", row_group_size=5)
    pyarrow.feather.write_feather(pa.table(list(5 * targets.ROWS.T.copy()), names=list("abcd")), "c.arrow")
    sent, deliver = [], Gang.deliver

    def watched(gang, name, pieces, held):
        sent.extend((name, host, part) for host in held for part in held[host] if part in pieces)
        deliver(gang, name, pieces, held)

    monkeypatch.setattr(Gang, "deliver", watched)
    result = run(flow, "from_files")
    assert (result.passed, set(column(result.checks, "max_error"))) == (True, {0})
    assert "input 0 is float64, and ran as float32" in column(result.cases, "ran")[0]
    for name in ("input 0", "input 1", "input 2"):
        rows = {(host, part[0]) for array, host, part in sent if array == name}
        assert rows == {(device // 2, (4 * device, 4 * device + 4)) for device in range(6)}


@pytest.mark.parametrize(
    ("name", "devices", "expected"),
    [
        ("slightly_off_by_leave", [], ""),
        ("nan_in_both", [], ""),
        ("steps_by_a_number", [], ""),
        ("tiny_and_off", [*range(6)], r"output \(1.01 times the reference\)"),
        ("miscounts", [*range(6)], "output 1: expected 96, found 97"),
        ("overflows", [*range(6)], r"\(NaN or infinite\): at \[0\] expected 112788.0, found inf"),
        ("wrong_as_timed", [*range(6)], r"in the timed runs, at \[0, 0\] expected 1.0, found 2.0"),
        ("slightly_off", [*range(6)], r"on every device: .* at \[0, 0\] expected 1.0, found 1.01"),
        ("forgets_its_psum", [*range(6)], r"replicas differ\): at \[0\] expected 1128.0, found 28.0"),
        ("nan_in_the_result", [0], r"on host 0, device 0: .* at \[0, 0\] expected 1.0, found nan"),
        ("nan_in_the_reference", [0], r"at \[0, 0\] expected nan, found 1.0"),
        ("cancels", [*range(6)], "output of targets:cancels was not compared: drowned in rounding"),
        ("reference_ends_its_process", [*range(6)], "was not compared: the process .* ended with status 7"),
    ],
)
def test_a_result_is_judged_by_its_reference(flow, tmp_path, name, devices, expected):
    result = run(flow, name)
    assert result.passed == (not devices)
    assert sorted(row["device"] for row in result.checks.to_pylist() if not row["passed"]) == devices
    assert len(messages(tmp_path)) == bool(devices)
    assert re.search(expected, "".join(messages(tmp_path)))


def test_when_every_device_is_wrong_the_reference_is_suspected(flow):
    assert "meant to depend on the mesh's size" in column(run(flow, "depends_on_the_mesh").cases, "ran")[0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("reference_with_other_keys", "reference gives output 0 where fn gives output high"),
        ("unseeded", "the reference differs in the values of input 0"),
    ],
)
def test_a_reference_that_cannot_be_compared_is_bad_input(flow, name, expected):
    with pytest.raises(xrt.InputError, match=expected):
        run(flow, name, hosts=1)


def test_a_driver_whose_inputs_differ_in_the_last_bit_is_noted_and_passes(flow):
    result = run(flow, "rounds_otherwise_on_the_driver")
    assert (result.passed, column(result.cases, "ran")) == (
        True,
        ["the reference differs in the values of input 0"],
    )


@pytest.mark.parametrize(
    "params", [{"client": "pjrt", "hosts": 2}, {"client": "ifrt"}, {"mode": "op_by_op"}], ids=str
)
def test_a_function_with_fallbacks_runs_in_partitions_across_hosts(flow, tmp_path, params):
    result = run(flow, "partly_on_the_host", runs=2, **params)
    assert (result.passed, result.timings.num_rows) == (True, 2 * 2 * params.get("hosts", 3))
    assert "2 fallbacks, 2 unsupported nodes for tpu" in column(result.cases, "ran")[0]
    counted = {row["name"]: row["value"] for row in xrt.load_run(tmp_path).metrics.to_pylist()}
    assert (counted["timed_compiles"], counted["fallbacks"] % 3, counted["live_handles"]) == (0, 0, 0)
    assert counted["fallbacks"] >= 9


def test_the_static_backends_reach_the_hosts(pod):
    assert on_host(pod[0], 2, lambda: xrt.get_dispatcher().static_backends) == ("device",)


def test_hosts_whose_fallbacks_differ_all_refuse_to_replicate_the_result(pod):
    for refusals, agreed in on_hosts(pod[0], graphs.refusals_of_hosts_that_differ):
        assert agreed
        names = ["of the host_op shifted", "of shifted", "(rate)", "operand 1"]
        for name, refusal in zip(names, refusals, strict=True):
            assert name in refusal.partition(" has other values on process 2 than on process 0")[0]


def test_a_host_whose_fallback_has_another_constant_is_named(flow, tmp_path):
    run(flow, "differing_host_constant")
    assert xrt.load_run(tmp_path).findings.select(["kind", "host"]).to_pylist() == [
        {"kind": "diverged", "host": 1}
    ]


@pytest.mark.parametrize(
    ("name", "params", "expected"),
    [
        (
            "partly_on_the_host",
            {"fallback": "error"},
            r"eig at tests/graphs.py:\d+.*\n  host_op at tests/targets",
        ),
        ("uses_numpy", {}, r"(?s)TracerArrayConversionError.*can go in an xrt\.host_op"),
    ],
)
def test_what_may_not_or_cannot_fall_back_is_bad_input(flow, name, params, expected):
    with pytest.raises(xrt.InputError, match=expected):
        run(flow, name, **params)


def test_a_modules_jax_settings_hold_for_its_own_cases_alone(flow):
    for repeat in range(2):
        assert flow.run("function", target="wide_target:build", repeat=repeat, **ONCE).passed
        assert run(flow, "slightly_off_by_leave", repeat=repeat).passed


def test_a_host_computes_the_reference_that_the_driver_may_not_hold(flow, tmp_path, monkeypatch):
    (folder := tmp_path / "on-the-driver-alone").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(supplying, "DRIVER_BYTES", 0)
    np.save("a.npy", targets.ROWS)
    result = run(flow, "from_a_file_by_hand")
    (reference,) = column(result.outputs, "reference")  # On whichever host found the most memory free.
    assert (result.passed, reference[:-1]) == (True, "the target on one CPU device on host ")
    assert not run(flow, "reference_ends_its_process").passed
    assert "ended with status 7" in messages(tmp_path)[0]


def test_a_host_ends_its_helper_before_the_case(pod, flow, monkeypatch):
    monkeypatch.setattr(supplying, "DRIVER_BYTES", 0)
    assert not run(flow, "negated_when_sharded").passed
    assert on_hosts(pod[0], lambda: len(psutil.Process().children())) == [0, 0, 0]


@pytest.mark.parametrize(
    ("target", "mesh", "is_right"),
    [
        ("known_verdicts:right_cancelling", "6", True),
        ("known_verdicts:wrong_masked", "6", False),
        ("targets:plain", "3", True),
        ("targets:negated_when_sharded", "3", False),
    ],
)
def test_the_pod_computes_the_reference_that_no_host_can_hold(flow, target, mesh, is_right):
    result = flow.run("function", target=target, reference_limit=1, **ONCE)
    compared = f"the target for one device, partitioned by the compiler on the mesh {mesh}"
    assert (result.passed, set(column(result.outputs, "reference"))) == (is_right, {compared})
    assert f"reference_limit is 1 B, so the reference was {compared}" in column(result.cases, "ran")[0]


def test_a_reference_of_the_users_that_fits_nowhere_fails_the_case(flow, tmp_path):
    result = run(flow, "slightly_off_by_leave", reference_limit=1)
    assert (column(result.cases, "status"), result.timings.num_rows) == (["failed"], 0)
    assert column(xrt.load_run(tmp_path).findings, "kind") == ["not_compared"]
    assert "reference_limit is 1 B; check a smaller size" in messages(tmp_path)[0]


def test_a_target_that_raises_on_one_host_names_it_and_spares_the_gang(flow, tmp_path):
    assert not run(flow, "raises_on_one_host").passed
    (found,) = xrt.load_run(tmp_path).findings.to_pylist()
    assert (found["kind"], found["host"]) == ("diverged", 1)
    assert "FileNotFoundError: no vocabulary" in found["message"]
    assert flow.run("spmd", check="psum").passed


def test_a_file_that_changes_during_the_run_is_named_and_no_host_is(pod, tmp_path, monkeypatch):
    (tmp_path / "parts").mkdir()
    np.save(part := tmp_path / "parts" / "0.npy", targets.ROWS)
    np.save(scale := tmp_path / "scale.npy", np.float32(2))
    (code := tmp_path / "reads_files.py").write_text(READS_FILES)
    on_hosts(pod[0], lambda folder=str(tmp_path): sys.path.append(folder))
    monkeypatch.chdir(tmp_path)

    def run_into(out):
        return pod[1](tmp_path / out).run("function", target="reads_files:build", **ONCE)

    def assert_refused(name):
        with pytest.raises(xrt.InputError, match=f"^stages.function: {name} has changed since the run began"):
            run_into(out := f"after {name}".replace("/", " "))
        stored = xrt.load_run(tmp_path / out)
        assert (column(stored.cases, "status"), stored.findings.num_rows) == (["pending"], 0)

    assert run_into("first").passed
    np.save(part, -targets.ROWS)
    assert_refused("parts/0.npy")
    np.save(part, targets.ROWS)
    np.save(added := tmp_path / "parts" / "1.npy", targets.ROWS)
    assert_refused("parts")
    added.unlink()
    code.write_text(f"{READS_FILES}\n")
    assert_refused("reads_files.py")
    code.write_text(READS_FILES)
    assert run_into("put back").passed

    run_case = Gang.run_case
    monkeypatch.setattr(Gang, "run_case", lambda *given: np.save(scale, np.float32(3)) or run_case(*given))
    assert_refused("scale.npy")


def test_a_function_with_no_work_has_no_rate_and_its_speed_up_follows_its_inputs(flow, tmp_path):
    for hosts in (3, 1):
        timings = run(flow, "plain", hosts=hosts, scaling="weak").timings
        assert set(column(timings, "work")) == {None}
    one, three = summarize(xrt.load_run(tmp_path))["scaling"]
    assert three["timing"]["work_per_second"] is None
    assert three["speed_up"] == one["timing"]["median_seconds"] / three["timing"]["median_seconds"]


@pytest.mark.parametrize(("stage", "key"), [("function", "target"), ("spmd", "check")])
def test_the_users_code_that_does_not_fit_fails_the_run(flow, tmp_path, stage, key):
    assert flow.run("spmd", check="psum").passed
    assert not flow.run(stage, **{key: "targets:too_large"}).passed
    assert re.match(r"targets:too_large was not run: it needs .* TiB", messages(tmp_path)[0])
    assert flow._verdict() == "failed"


def test_the_users_code_that_the_pipeline_never_runs_fails_the_run(flow, tmp_path):
    for target in ("plain", "nan_in_both"):
        cases = flow._planner.cases(flow._gangs.latest.shape, "function", target=f"targets:{target}")
        flow._store.plan(case.row() for case in cases)
    assert run(flow, "plain", hosts=1).passed
    assert flow._verdict() == "failed"
    assert messages(tmp_path) == ["the pipeline never ran targets:nan_in_both, which the config names"]


@pytest.mark.parametrize(
    ("name", "client"),
    [
        ("an_array_on_the_devices", "pjrt"),
        ("a_mesh_of_its_own", "ifrt"),
        ("unreduced_output", "pjrt"),
        ("host_memory", "pjrt"),
        ("optax_state", "ifrt"),
        *itertools.product(["prints", "calls_back_in_a_shard_map"], ["pjrt", "ifrt"]),
    ],
)
def test_a_step_as_people_write_it_runs_across_hosts(flow, tmp_path, name, client):
    result = flow.run(
        "function", target=f"steps:{name}", client=client, runs=2, warmup=0, **steps.RIGHT[name]
    )
    assert (result.passed, result.timings.num_rows, messages(tmp_path)) == (True, 12, [])


def test_a_step_beyond_its_communication_limit_fails_and_is_still_checked(flow, tmp_path):
    result = flow.run(
        "function", target="steps:gathers_its_weights", communication_limit=100, **steps.GRID, **ONCE
    )
    assert (result.passed, column(result.outputs, "passed"), result.timings.num_rows) == (False, [True], 6)
    assert column(result.cases, "reason")[0].endswith(
        "moves 388 B in a call, and its communication_limit is 100 B"
    )
    assert result.collectives.select(["op", "axes", "bytes", "fabric"]).to_pylist() == [
        {"op": "all_gather", "axes": ["model"], "bytes": 384, "fabric": "RAM"},
        {"op": "all_reduce", "axes": ["data"], "bytes": 4, "fabric": "TCP"},
    ]


def test_a_host_that_makes_other_state_is_named_before_the_step_runs(pod, flow, tmp_path):
    def spoil():
        from xrt.sharded.checker import Checker

        def once(checker, data, shards=Checker._shards):
            Checker._shards = shards
            return ((device, part, values + 1) for device, part, values in shards(checker, data))

        Checker._shards = once

    on_host(pod[0], 2, spoil)
    result = flow.run("function", target="steps:nnx_split", **ONCE)
    assert (result.passed, result.outputs.num_rows) == (False, 0)
    assert set(column(xrt.load_run(tmp_path).findings, "host")) == {2}
