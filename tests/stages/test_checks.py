"""The catalogue, random programs and fingerprints, on three hosts of four devices with permuted ids."""

import contextlib
import importlib
import json
import os
import re
import runpy
import shlex
import sys

import faults
import jax
import numpy as np
import pytest
from benches import group, measure, sweep
from support import ROOT, column, finish, live_gang, on_host, on_hosts

import xrt
from xrt.config.load import load_config
from xrt.orchestrator.gangs import record_hosts
from xrt.report import text
from xrt.report.summary import print_summary
from xrt.sharded.expected import expected_by
from xrt.sharded.trials import Computation
from xrt.stages import KINDS
from xrt.stages.fuzz.known_faults import FAULTS
from xrt.stages.spmd.checks import CHECKS, TAGS

validate = runpy.run_path(ROOT / "pipelines" / "validate.py")["pipeline"]
ONCE = {"runs": 1, "warmup": 0}


@pytest.fixture(scope="module")
def pod(processes, optimized, tmp_path_factory):
    shape = "pod.hosts=3", "pod.devices_per_host=4", "pod.process_ids=[2,0,1]"
    with live_gang(tmp_path_factory.mktemp("pod"), *shape, config="validate") as live:
        yield live


@pytest.fixture
def flow(pod, tmp_path):
    made = pod[1](tmp_path)
    made._store.describe(pod={"kind": "local", "hosts": 3})
    record_hosts(made._store, pod[0])
    return made


@contextlib.contextmanager
def planted(pod, host, *fault):
    for each in fault:
        on_host(pod[0], host, each)
    try:
        yield
    finally:
        on_host(pod[0], host, faults.mend)


def findings(folder):
    return xrt.load_run(folder).findings.to_pylist()


def test_every_check_passes_on_both_clients(flow, tmp_path, capsys):
    validate(flow)
    run = xrt.load_run(tmp_path)
    listed = [fault for fault in FAULTS.values() if fault.is_listed]
    assert flow._verdict() == "passed"
    assert [at["kind"] for at in findings(tmp_path)] == ["known_fault"] * 2 * len(listed)
    print_summary(run, text.console())
    printed = capsys.readouterr().out
    assert all(printed.count(f" {at.primitive} when {at.trigger}\n") == 1 for at in listed), printed
    assert column(run.cases, "status") == ["passed"] * 2 * (len(CHECKS) + 2)
    rounded = {row["check"] for row in run.checks.to_pylist() if row["max_error"]}
    assert rounded <= {*TAGS["rounding"], "pmean", "xrt.examples.mlp:build"}
    assert not any(row["value"] for row in run.metrics.to_pylist() if row["name"] == "live_handles")


def test_every_check_fails_on_the_host_whose_result_is_corrupted(pod, flow, tmp_path):
    computed = [name for name in CHECKS if name not in TAGS["copy"]]
    with planted(pod, 2, faults.corrupt_results):
        flow.run("spmd", check=computed)
    with planted(pod, 2, faults.corrupt_copies):
        flow.run("spmd", check="copy")
    blamed = {(found["message"].split()[0], found["kind"], found["host"]) for found in findings(tmp_path)}
    assert blamed == {(name, "wrong_result", 2) for name in CHECKS}
    for found in findings(tmp_path):
        assert re.search(r"device \d+: (output|copy).* at \[.*\] expected \S+, found \S+", found["message"])


def test_the_checks_are_distinct_and_their_shards_tell_places_apart():
    on = group(hosts=2)
    trials = {name: at.trial(on, 0) for name, at in CHECKS.items() if not at.mesh_choice.why_not(on.counts)}
    forms = {(*trial.programs, *getattr(trial, "route", ())) for trial in trials.values()}
    assert len(forms) == len(trials) >= 80
    for name, trial in trials.items():
        if isinstance(trial, Computation):
            bound = trial.bound
            inputs = bound.call.arguments([leaf.values for leaf in bound.leaves])
            expected = expected_by(bound.sharded.reference, inputs, bound)
            for output, whole in zip(bound.outputs, expected, strict=True):
                places = bound.sharding(output).devices_indices_map(whole.shape).values()
                shards = {str(place): whole[place].tobytes() for place in places}
                is_shared_by_groups = name in ("psum_in_groups", "all_gather_in_groups")
                assert len(set(shards.values())) == (2 if is_shared_by_groups else len(shards)), name
                assert np.unique(whole.astype(float)).size > 1, name


def test_a_check_that_cannot_apply_is_skipped_with_its_reason(flow):
    result = flow.run("spmd", hosts=1, check=["psum", "matmul_3d", "subset_of_hosts"])
    assert result.cases.select(["status", "reason"]).to_pylist() == [
        {"status": "passed", "reason": None},
        {"status": "skipped", "reason": "4 devices cannot form a mesh with 3 axes of 2 or more"},
        {"status": "skipped", "reason": "it needs two hosts"},
    ]


def test_checks_are_selected_by_name_or_tag():
    stages = sweep(load_config("validate"), "spmd", check=["donate", "sort", "donation"])
    assert [at.check for at in stages] == ["donation", "donation_swapped", "sort"]
    assert not TAGS.keys() & CHECKS.keys()


@pytest.mark.parametrize(
    ("fault", "check", "devices", "expected"),
    [
        (
            faults.corrupt_results,
            "roll",
            [7],
            r"1 of 24 elements differ; at \[23, 7\] expected (\S+), found -\1$",
        ),
        (faults.swap_results, "roll", [4, 7], r"It is the shard that starts at \[21, 0\]"),
        (faults.swap_inputs, "psum", [4, 7], r"input 0 was wrong before its use; at \[4, 0, 0\]"),
        (faults.corrupt_inputs, "psum", [7], r"input 0 was wrong before its use; at \[7, 1, 7\]"),
        (
            faults.nudge_results,
            "repeatable_psum",
            [7],
            r"its replica on host 0, device 0; at \[511\] expected",
        ),
        (
            lambda: faults.nudge_results([3]),
            "repeatable_psum",
            [7],
            r"run 4 differs from .* first; at \[511\]",
        ),
    ],
)
def test_a_wrong_shard_is_named_where_it_lives(pod, flow, tmp_path, fault, check, devices, expected):
    with planted(pod, 1, fault):
        flow.run("spmd", check=check)
    found = findings(tmp_path)
    assert [(at["kind"], at["host"], at["device"]) for at in found] == [
        ("wrong_result", 1, at) for at in devices
    ]
    assert found[0]["message"].startswith(f"{check} is wrong on host 1, device {devices[0]}: ")
    assert re.search(expected, found[0]["message"])


@pytest.mark.parametrize(
    ("fault", "stage", "params", "expected"),
    [
        (faults.draw_other_inputs, "spmd", {"check": "psum"}, "in the values of input 0"),
        (faults.draw_other_inputs, "spmd", {"check": "copy_to_one_device"}, "in the values of the input"),
        (faults.reverse_devices, "spmd", {"check": "all_gather"}, "in the device order"),
        (faults.reverse_devices, "spmd", {"check": "copy_to_one_device"}, "differs from hosts 0"),
        (faults.build_other_programs, "spmd", {"check": "subset_of_hosts"}, "optimization_barrier"),
        (faults.build_other_programs, "fuzz", {"known_faults": False}, "in the program"),
        (faults.build_other_programs, "example", {}, "and the driver in the program"),
        (faults.build_other_programs, "collective", {"size": 512, **ONCE}, "in the program"),
        (faults.build_other_programs, "link", {"size": 512, **ONCE}, "in the program"),
        (faults.build_other_programs, "memory", {"op": "add", "size": 512, **ONCE}, "in the program"),
        (faults.build_other_programs, "matmul", {"m": 8, "k": 8, "n": 8, **ONCE}, "in the program"),
        (faults.build_other_programs, "soak", {"duration": 1}, "in the program"),
        (faults.build_other_programs, "runtime", {"op": "replicated", **ONCE}, "in the program"),
        (faults.build_other_programs, "resnet50", {"batch": 1, "image_size": 32, **ONCE}, "in the program"),
        (faults.build_other_programs, "llama_decode", {"model": "tiny", **ONCE}, "in the program"),
    ],
)
def test_a_host_that_would_launch_something_else_is_named(
    pod, flow, tmp_path, fault, stage, params, expected
):
    with planted(pod, 1, fault):
        assert not flow.run(stage, **params).passed
    found = findings(tmp_path)
    assert {(at["kind"], at["host"]) for at in found} == {("diverged", 1)}
    assert expected in found[0]["message"]
    assert re.search(r"\n--- hosts 0.*\n\+\+\+ host 1\n@@", found[0]["message"])
    assert flow.run("spmd", check="ppermute").passed


def test_a_host_that_leaves_each_barrier_late_makes_no_link_look_slow(pod, flow):
    """Its peers would wait for it inside their samples."""
    with planted(pod, 1, faults.leave_barriers_late):
        rows = flow.run("link", size=512, repeats=1, pairs="1-0", runs=3, warmup=0).timings.to_pylist()
    left = on_host(pod[0], 1, faults.times_barriers_were_left)
    assert len(rows) == 3
    # The hosts share this machine's clock.
    assert not any(row["start"] < woke < row["start"] + row["seconds"] for row in rows for woke in left)


def test_two_hosts_that_differ_have_no_majority(pod, flow, tmp_path):
    with planted(pod, 1, faults.build_other_programs):
        flow.run("collective", hosts=2, size=512)
    (found,) = findings(tmp_path)
    assert (found["kind"], found["host"]) == ("diverged", None)
    assert found["message"].startswith("host 0 and host 1 differ in the program, and no side has a majority")


def test_clients_that_leave_other_bits_fail_validation(pod, flow, tmp_path):
    flow.stages, flow.config.stages["soft"] = ["soft"], {"kind": "spmd", "check": "softmax"}
    with planted(pod, 1, faults.nudge_results):
        validate(flow)
    assert [(at["kind"], at["host"], at["device"]) for at in findings(tmp_path)] == [("clients_differ", 1, 7)]
    assert flow._verdict() == "failed"


def test_a_validation_that_checks_nothing_does_not_pass(flow, tmp_path):
    flow.stages = ["blind"]
    flow.config.stages["blind"] = {"kind": "host_device", "size": "1TiB"}
    validate(flow)
    assert (flow._verdict(), [at["kind"] for at in findings(tmp_path)]) == ("failed", ["nothing_ran"])


def test_a_random_programs_failure_replays(pod, flow, tmp_path):
    with planted(pod, 1, faults.corrupt_results):
        flow.run("fuzz", first=5, count=2, known_faults=False)
        first = [at for at in findings(tmp_path) if at["kind"] == "wrong_result"][-1]
        config = load_config("validate", shlex.split(re.search("with: (.*)", first["message"])[1]))
        assert (list(config.stages), config.seed) == (["fuzz"], 0)
        replayed = flow.run("fuzz", **config.stages["fuzz"], known_faults=False)
    assert set(column(replayed.checks, "check")) == {"program 6"}
    again = [at for at in findings(tmp_path) if at["kind"] == "wrong_result"][-1]
    assert again["case_id"] != first["case_id"]
    assert again["message"].splitlines()[:2] == first["message"].splitlines()[:2]
    assert (first["host"], "right on CPU devices" in first["message"]) == (1, True)
    assert "def program(" in (tmp_path / re.search(r"Script: (\S+)", first["message"])[1]).read_text()


def test_a_budget_ends_all_hosts_at_the_same_program(flow, tmp_path):
    result = flow.run("fuzz", count=None, budget=1, known_faults=False)
    counts = [row["value"] for row in xrt.load_run(tmp_path).metrics.to_pylist() if row["name"] == "programs"]
    assert (result.passed, len(counts), len(set(counts))) == (True, 3, 1)
    assert column(result.cases, "ran") == [f"programs 0 to {counts[0] - 1:.0f}"]
    assert json.loads(column(result.cases, "params")[0])["count"] is None


def reshard_between_coprime_sides():
    client, mesh = xrt.get_client(), jax.sharding.Mesh(np.reshape(jax.devices(), (3, 4)), ("x", "y"))
    whole = np.arange(144, dtype=np.float32).reshape(12, 12)
    rows = client.transfer_to_device(whole, jax.NamedSharding(mesh, jax.P("x")))
    columns = client.reshard(rows, jax.NamedSharding(mesh, jax.P(None, ("x", "y"))))
    for device, shard in client.get_shards(columns).items():
        at = jax.devices().index(device)
        assert client.transfer_from_device(shard).tolist() == whole[:, at : at + 1].tolist()


@pytest.mark.processes
def test_the_client_avoids_a_reshard_that_aborts_jax_0_12():
    script = "from stages import test_checks; test_checks.reshard_between_coprime_sides()"
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": "12"}
    ended = finish([sys.executable, "-c", script], cwd=ROOT / "tests", env=env)
    assert ended.returncode == 0, ended.stderr


@pytest.mark.processes
@pytest.mark.parametrize("order", [(0,), (3, 1, 0)])
def test_odd_counts_of_devices(order):
    on = group(order)
    assert all(row["passed"] for row in measure("fuzz", on=on, count=3).checks)
    for name in (*TAGS["smoke"], "convolution", "strided_slice", "top_k", "while_around_psum"):
        assert [row["passed"] for row in measure("spmd", on=on, check=name).checks] == [True] * len(order)


def test_no_stage_is_left_out_of_the_fingerprint_test():
    (mark,) = test_a_host_that_would_launch_something_else_is_named.pytestmark
    # host_device launches nothing that spans hosts, and what the last two launch is not xrt's to compile.
    exempt = {"function", "host_device", "pytest", "command"}
    assert {row[1] for row in mark.args[1]} == {*KINDS, "example"} - exempt


@pytest.mark.parametrize("check", ["copy_from_one_device", "copy_to_one_device"])
def test_a_copy_is_right_with_fewer_shards_than_devices(pod, flow, check):
    def allow(shards):
        importlib.import_module("xrt.stages.spmd.checks.layouts")._MOST_SHARDS = shards

    on_hosts(pod[0], lambda: allow(2))
    try:
        assert column(flow.run("spmd", check=check).cases, "status") == ["passed"]
    finally:
        on_hosts(pod[0], lambda: allow(16))
