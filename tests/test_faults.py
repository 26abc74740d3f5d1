"""Real signals and real errors on local hosts. Each test spends one gang."""

import os
import signal
import textwrap

import pytest
import support
from ray._private import ray_constants
from support import XRT, column, last_line, wait_until

import xrt
from xrt.pod import actors, sim
from xrt.pod.errors import PodError

# One case that finishes, one that never does, and one that is never reached.
ENDLESS = "stages={first: {kind: host_device, size: 4KiB}, endless: {kind: collective, size: 4KiB, runs: 10000000}, spmd: {check: psum}}"  # noqa: E501


def run_with(tmp_path, body, *overrides):
    """Runs a pipeline that finishes one case, and then does `body`."""
    source = (
        f"import os, signal, xrt\nfrom support import on_host\ndef pipeline(flow):\n    flow.run('first')\n"  # noqa: F541
    )
    (tmp_path / "mine.py").write_text(source + textwrap.indent(textwrap.dedent(body), "    "))
    return xrt.run("smoke", [ENDLESS, f"pipeline={tmp_path}/mine.py", f"out={tmp_path}/run", *overrides])


def verdicts(run):
    return list(zip(column(run.findings, "kind"), column(run.findings, "host"), strict=True))


def strike(tmp_path, choose_pid, number):
    """Signals a process from outside, once the first case is stored."""
    with support.started([*XRT, "run", "smoke", ENDLESS, f"out={tmp_path}"]) as process:
        wait_until(lambda: list(tmp_path.glob("cases/case-*")) or process.poll() is not None, "a stored case")
        family = support.family(process.pid)
        os.kill(choose_pid(process, column(xrt.load_run(tmp_path).hosts, "pid")), number)
        stdout, stderr = process.communicate(timeout=support.PATIENCE)
    run = xrt.load_run(tmp_path)
    assert (process.returncode, last_line(stdout)["status"]) == (3, "incomplete")
    assert "Traceback" not in stderr
    assert support.still_running(family) == []
    assert (column(run.cases, "status")[0], run.timings.num_rows) == ("passed", 4 * 20 * 2)
    return run, stdout


def test_a_host_killed_from_outside_is_named(tmp_path):
    run, stdout = strike(tmp_path, lambda driver, hosts: hosts[1], signal.SIGKILL)
    assert verdicts(run) == [("lost_host", 1)]
    assert f"lost_host: host 1 ({column(run.hosts, 'hostname')[1]}, 127.0.0.1) died" in stdout
    assert column(run.cases, "status") == ["passed", "error", "pending"]


def test_the_coordinator_is_told_from_the_victims_that_died_after_it(tmp_path):
    body = """
        import psutil, support
        hosts = [psutil.Process(on_host(flow._gang, host, os.getpid)) for host in range(3)]
        hosts[1].kill()
        support.wait_until(lambda: not support.still_running(hosts), "JAX ending the victims")
        flow.run("endless")
    """
    run = run_with(tmp_path, body, "pod.hosts=3", "pod.process_ids=[1,0,2]")
    assert verdicts(run) == [("lost_host", 1)]


def test_sigterm_leaves_a_readable_run_and_no_process(tmp_path):
    run, _ = strike(tmp_path, lambda driver, hosts: driver.pid, signal.SIGTERM)
    assert verdicts(run) == [("interrupted", None)]
    assert column(run.cases, "status") == ["passed", "pending", "pending"]


def test_a_frozen_host_is_named_when_the_case_runs_out_of_time(tmp_path, monkeypatch):
    monkeypatch.setattr(actors, "_PING_SECONDS", 4)
    body = """
        os.kill(on_host(flow._gang, 1, os.getpid), signal.SIGSTOP)
        object.__setattr__(flow.config.timeouts, "case", 1)
        flow.run("endless")
    """
    run = run_with(tmp_path, body)
    assert (run.status, verdicts(run)) == ("incomplete", [("hung_host", 1)])
    assert "after 1 s, the limit of timeouts.case" in column(run.findings, "message")[0]


def test_an_error_on_one_host_cannot_be_caught_into_a_pass(tmp_path):
    body = """
        def break_transfers():
            from xrt.runtime.startup import get_client
            get_client("pjrt")._upload = lambda *arguments, copy: 1 / 0
        on_host(flow._gang, 1, break_transfers)
        try:
            flow.run("endless")
        except Exception:
            pass
    """
    run = run_with(tmp_path, body)
    assert (run.status, verdicts(run)) == ("incomplete", [("crashed_host", 1)])
    headline, traceback = column(run.findings, "message")[0].split("\n", 1)
    assert headline.endswith("failed during stage endless: ZeroDivisionError: division by zero")
    assert "in <lambda>" in traceback


def test_an_abort_is_reported_with_its_last_words(tmp_path):
    body = """
        def abort(*arguments, copy):
            os.write(2, b"Check failed: no such chip\\n")
            os.abort()
        def break_transfers():
            import resource
            from xrt.runtime.startup import get_client
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            get_client("pjrt")._upload = abort
        on_host(flow._gang, 1, break_transfers)
        flow.run("endless")
    """
    run = run_with(tmp_path, body)
    assert verdicts(run) == [("lost_host", 1)]
    assert "Check failed: no such chip" in column(run.findings, "message")[0]


def test_a_pipelines_own_error_shows_its_traceback_and_not_ours(tmp_path):
    before = dict(os.environ), signal.getsignal(signal.SIGTERM)
    run = run_with(tmp_path, "{}['missing']", "pod.hosts=1")
    assert (run.status, column(run.cases, "status")[0]) == ("incomplete", "passed")
    (message,) = column(run.findings, "message")
    assert message.startswith("the pipeline raised KeyError: 'missing'")
    assert 'mine.py", line 5' in message
    assert "runner.py" not in message
    assert (dict(os.environ), signal.getsignal(signal.SIGTERM)) == before


def test_a_ray_that_cannot_start_says_why_and_leaves_no_process(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path / ("too-long-for-a-socket" * 5)))
    before = set(support.family(os.getpid()))
    run = xrt.run("smoke", [f"out={tmp_path}/run"])
    assert verdicts(run) == [("no_pod", None)]
    assert "path length" in column(run.findings, "message")[0]
    assert support.still_running(set(support.family(os.getpid())) - before) == []


def test_a_job_server_that_ray_gave_up_on_is_ended_too(monkeypatch):
    monkeypatch.setattr(ray_constants, "RAY_DASHBOARD_STARTUP_TIMEOUT_S", 0)
    before = set(support.family(os.getpid()))
    with pytest.raises(PodError, match="could not start"), sim.simulate(sim.choose_shape("v6e", "2x2", None)):
        pass
    assert support.still_running(set(support.family(os.getpid())) - before) == []
