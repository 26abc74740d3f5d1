"""Drivers that are killed, stopped, doubled or out of disk, and the run that goes on after them."""

import json
import os
import shutil
import signal
import sys

import psutil
import pytest
import support
from support import XRT, assert_each_row_once, column, finish, last_line, verdicts, wait_until

import xrt

pytestmark = [pytest.mark.any_jax, pytest.mark.processes]

FEW = ["pod.hosts=1", "stages={spmd: {check: [psum, all_gather]}}"]


@pytest.fixture(scope="module")
def orphans():
    """Ray's agents spend a minute reporting to a head that is gone. The other tests run meanwhile."""
    yield (left := [])
    wait_until(lambda: not support.still_running(left), "Ray's processes ending")


def test_a_driver_that_is_ended_leaves_no_process_and_a_run_that_resumes(tmp_path, orphans):
    same = [*XRT, *support.until_struck(tmp_path, "resume=true", strikes=3)]  # As Kubernetes would give it.
    resume, kept = [*XRT, "resume", tmp_path], []
    turns = [(same, signal.SIGKILL), (same, signal.SIGTERM), (resume, signal.SIGINT)]
    for attempt, (command, number) in enumerate(turns, start=1):
        with support.started(command) as driver:
            hosts = list(map(psutil.Process, support.await_collectives(tmp_path, driver, attempt)))
            family = support.family(driver.pid)
            driver.send_signal(number)
            stdout, stderr = driver.communicate(timeout=support.PATIENCE)
        left = xrt.load_run(tmp_path)
        kept += [row for row in left.timings.to_pylist() if row["attempt"] == attempt]
        if number == signal.SIGKILL:
            wait_until(lambda hosts=hosts: not support.still_running(hosts), "the hosts ending")
            orphans.extend(family)
        else:
            assert (driver.returncode, last_line(stdout)["status"]) == (3, "incomplete")
            assert (support.still_running(family), verdicts(left)) == (
                [],
                [("interrupted", None)] * (attempt - 1),
            )
            assert f"To go on: xrt resume {tmp_path}" in stdout
            assert "Traceback" not in stderr

    assert finish(resume).returncode == 0
    run = xrt.load_run(tmp_path)
    assert set(column(run.cases, "status")) == {"passed"}
    assert kept == [row for row in run.timings.to_pylist() if row["attempt"] <= len(turns)]
    assert_each_row_once(run)


def test_a_second_driver_is_refused_and_the_first_goes_on(tmp_path):
    with support.started([*XRT, *support.until_struck(tmp_path, "pod.hosts=1")]) as first:
        support.await_first_case(tmp_path, first)
        with pytest.raises(
            xrt.InputError, match=rf"being written by another driver \(process {first.pid} on"
        ):
            xrt.resume(tmp_path)
        stored = len(list(tmp_path.glob("cases/case-*")))
        wait_until(lambda: len(list(tmp_path.glob("cases/case-*"))) > stored, "another case")
    assert verdicts(xrt.load_run(tmp_path)) == [("interrupted", None)]


def test_a_full_disk_leaves_a_readable_run_that_resumes(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    script = (
        f'mount -t tmpfs -o size=200k none {disk}; "$@"; code=$?; cp -a {disk}/run {tmp_path}; exit $code'
    )
    private = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    one_host = "pod.hosts=1", f"out={disk}/run"
    ended = finish([*private, "sh", "-c", script, "sh", *XRT, "run", "smoke", *one_host])
    assert (ended.returncode, last_line(ended.stdout)["status"]) == (3, "incomplete"), ended.stderr
    assert "No space left on device" in ended.stdout + ended.stderr
    assert "Traceback" not in ended.stderr
    left = xrt.load_run(tmp_path / "run")
    assert set(column(left.cases, "status")) == {"passed", "pending"}
    assert left.timings.num_rows

    run = xrt.resume(tmp_path / "run")
    assert column(run.cases, "status") == ["passed"] * support.SMOKE_CASES
    assert_each_row_once(run)


@pytest.fixture(scope="module")
def with_an_error(tmp_path_factory):
    out = tmp_path_factory.mktemp("errored")
    run = xrt.run("smoke", [*FEW, "drill.kind=raise", "retry.failures=0", f"out={out}"])
    assert (run.status, column(run.cases, "status")) == ("incomplete", ["error", "passed"])
    return out


@pytest.fixture
def stopped(with_an_error, tmp_path):
    return shutil.copytree(with_an_error, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_resuming_runs_an_errored_case_again_and_keeps_its_incident(stopped):
    run = xrt.resume(stopped, ["timeouts.case=500"])
    assert (run.status, verdicts(run)) == ("passed", [("crashed_host", 0)])
    assert sorted(column(run.cases, "attempt")) == [2, 3]
    assert_each_row_once(run)

    before = contents(stopped)
    assert xrt.resume(stopped).passed
    assert contents(stopped) == before


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("seed=7", "seed was 0 and is now 7"),
        ("stages.spmd.check=psum", r'stages.spmd.check was \["psum", "all_gather"\] and is now "psum"'),
        ("pod.hosts=2", "pod.hosts was 1 and is now 2"),
    ],
)
def test_a_changed_config_is_refused_by_name(stopped, override, named):
    before = contents(stopped)
    with pytest.raises(xrt.InputError, match=named):
        xrt.resume(stopped, [override])
    with pytest.raises(xrt.InputError, match=named):
        xrt.run("smoke", [*FEW, "drill.kind=raise", f"out={stopped}", "resume=true", override])
    assert contents(stopped) == before


def test_changed_versions_are_refused_by_name(stopped):
    manifest = json.loads((stopped / "run.json").read_text())
    now, manifest["versions"]["jax"] = manifest["versions"]["jax"], "0.4.0"
    (stopped / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(xrt.InputError, match=f'jax was "0.4.0" and is now "{now}"'):
        xrt.resume(stopped)


def test_changed_flags_on_the_hosts_are_refused_by_name(stopped, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    with pytest.raises(xrt.InputError, match=r"XLA_FLAGS was .* and is now .*fast_math"):
        xrt.resume(stopped)
    assert sorted(column(xrt.load_run(stopped).cases, "status")) == ["error", "passed"]


def test_resume_needs_a_place_and_a_run(tmp_path):
    with pytest.raises(xrt.InputError, match="resume=true needs `out`"):
        xrt.run("smoke", ["resume=true"])
    ended = finish([sys.executable, "-m", "xrt", "resume", tmp_path])
    assert (ended.returncode, "is not a run" in ended.stderr) == (2, True)
