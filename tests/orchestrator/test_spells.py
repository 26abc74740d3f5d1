"""Soaks on real hosts, which are struck and interrupted."""

import json
import signal

import pytest
import support
from support import XRT, assert_each_row_once, column, finish, last_line, verdicts, wait_until

import xrt

pytestmark = pytest.mark.processes


def soaked(folder):
    logbooks = list(folder.glob("files/soak-*/logbook.json"))
    return json.loads(logbooks[0].read_text())["logbook"] if logbooks else {"seconds": 0}


def replace_machines(folder):
    """Local hosts cannot be replaced, so the logbook is made to name others."""
    (logbook,) = folder.glob("files/soak-*/logbook.json")
    saved = json.loads(logbook.read_text())
    logbook.write_text(json.dumps(saved | {"machines": ["gone"] * len(saved["machines"])}))


@pytest.mark.any_jax
def test_a_soak_starts_over_on_another_machine(tmp_path):
    given = "stages={soak: {duration: 2}}", "pod.hosts=1", "drill.kind=kill", "retry.lost_hosts=0"
    first = xrt.run("smoke", [*given, f"out={tmp_path}"])
    assert (column(first.cases, "status"), soaked(tmp_path)["seconds"] >= 1) == (["error"], True)
    replace_machines(tmp_path)
    run = xrt.resume(tmp_path)
    assert (run.status, verdicts(run)[-1]) == ("passed", ("replaced_host", 0))
    assert set(column(run.timings, "attempt")) == {2}
    assert run.timings.num_rows == 2 * (soaked(tmp_path)["rounds"] - 8)


@pytest.mark.any_jax
def test_acceptance_names_a_device_that_flips_a_low_bit_now_and_then_and_counts_the_flips(tmp_path):
    drill = "drill.kind=corrupt", "drill.device=2", "drill.rate=0.1"
    ended = finish([*XRT, "run", "accept", "stages={soak: {duration: 2}}", f"out={tmp_path}", *drill])
    run = xrt.load_run(tmp_path)
    assert (ended.returncode, verdicts(run), column(run.findings, "device")) == (
        1,
        [("corrupt_device", 1)],
        [2],
    )
    (flips,) = [at["value"] for at in run.metrics.to_pylist() if at["name"] == "drill_flips"]
    assert last_line(ended.stdout)["conclusion"].startswith(
        f"Rejected: device 2 of host 1 computes wrongly: {flips:.0f} of "
    )
    assert {at["device"] for at in run.checks.to_pylist() if at["passed"] is False} == {2}
    assert "fault planted on device 2." in ended.stdout


@pytest.mark.any_jax
def test_a_wrong_value_outlives_ctrl_c_and_stays_with_the_machine_that_made_it(tmp_path):
    given = "stages={soak: {duration: 3600}}", "pod.devices_per_host=1", "drill={kind: corrupt, device: 1}"
    with support.started([*XRT, "run", "smoke", *given, f"out={tmp_path}"]) as driver:
        wait_until(lambda: soaked(tmp_path).get("faults"), "a stored fault")
        driver.send_signal(signal.SIGINT)
        driver.communicate(timeout=support.PATIENCE)
    assert (driver.returncode, ("corrupt_device", 1) in verdicts(xrt.load_run(tmp_path))) == (3, True)
    replace_machines(tmp_path)
    run = xrt.resume(tmp_path)
    (found,) = [at for at in run.findings.to_pylist() if at["kind"] == "corrupt_device"]
    assert (run.status, found["attempt"], found["device"]) == ("failed", 1, 1)
    assert found["message"].startswith("on a machine that has since been replaced, device 1 of host 1")


@pytest.mark.any_jax
def test_a_soak_outlasts_its_deadline_a_lost_host_and_a_killed_driver(tmp_path):
    given = "stages={soak: {duration: 14}}", "timeouts.case=12", "drill.kind=kill", "retry.backoff=0"
    with support.started(
        [*XRT, "run", "smoke", "pod.devices_per_host=1", *given, f"out={tmp_path}"]
    ) as driver:
        wait_until(lambda: list(tmp_path.glob("cases/case-*")), "a stored spell")
        driver.send_signal(signal.SIGSTOP)
        support.kill_with_family(driver)
    first, before = xrt.load_run(tmp_path), soaked(tmp_path)["seconds"]
    assert (first.status, column(first.cases, "status"), before > 0) == ("incomplete", ["pending"], True)
    assert f"Soaked for {before:.0f} s" in finish([*XRT, "show", tmp_path]).stdout

    ended = finish([*XRT, "resume", tmp_path])
    run, rows = xrt.load_run(tmp_path), xrt.load_run(tmp_path).timings.to_pylist()
    assert (run.status, verdicts(run)) == ("passed", [("lost_host", 0)])
    assert " of 14 s, " in ended.stderr
    assert soaked(tmp_path)["seconds"] >= 14
    assert all(row in rows for row in first.timings.to_pylist())
    samples = [(at["op"], at["device"], at["iteration"]) for at in rows]
    assert len(set(samples)) == len(samples) == 2 * (soaked(tmp_path)["rounds"] - 8)
    assert_each_row_once(run)
