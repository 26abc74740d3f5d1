"""Whole runs on local hosts, started as a user starts them."""

import json
import os
import pty
import socket
import sys
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
import support
from support import ROOT, SMOKE_CASES, XRT, column, last_line

import xrt
from xrt.results.tables import SCHEMAS

pytestmark = pytest.mark.processes


@pytest.fixture(scope="module")
def smoke(optimized, tmp_path_factory):
    folder, home = tmp_path_factory.mktemp("smoke"), tmp_path_factory.mktemp("home")
    variables, dialled = support.watch_connections(tmp_path_factory.mktemp("watch"))
    seen, listening = set(), set()

    def has_ended():
        seen.update(support.family(process.pid))
        listening.update(support.listening_addresses(seen))
        return process.poll() is not None

    env = {**os.environ, **variables, "HOME": str(home), "PYTHONUSERBASE": os.path.expanduser("~/.local")}  # noqa: PTH111
    with support.started([sys.executable, ROOT / "pipelines" / "bench.py"], cwd=folder, env=env) as process:
        support.wait_until(has_ended, "the run's end")
        left = support.still_running(seen)
        stdout, stderr = process.communicate()
    assert process.returncode == 0, stdout + stderr
    (out,) = (folder / "runs").iterdir()
    return SimpleNamespace(**locals(), run=xrt.load_run(out))


def test_smoke_passes_on_two_hosts_of_two_devices(smoke):
    assert last_line(smoke.stdout) == {"status": "passed", "platform": "cpu", "out": str(smoke.out)}
    assert column(smoke.run.cases, "status") == ["passed"] * SMOKE_CASES
    assert column(smoke.run.devices, "host") == [0, 0, 1, 1]
    assert smoke.run.timings.num_rows == 4 * 5 * (2 * 2 + 2)
    assert {"python", "ray", "jax", "xrt_code"} <= json.loads(column(smoke.run.hosts, "versions")[1]).keys()
    assert column(smoke.run.events, "name") == [
        "placement",
        "roll_call",
        "join",
        *["case"] * SMOKE_CASES,
        "shutdown",
    ]


def test_a_log_gets_plain_lines(smoke):
    assert "Pod: local CPU hosts" in smoke.stderr
    assert f"[{SMOKE_CASES}/{SMOKE_CASES}] spmd matmul_contracted: passed" in smoke.stderr
    assert "\x1b" not in smoke.stderr + smoke.stdout
    assert smoke.stdout.startswith("PASSED: 10 cases")
    assert "say nothing about TPU hardware" in smoke.stdout


def test_it_ran_the_cases_that_the_plan_listed(smoke):
    planned = json.loads(support.finish([*XRT, "plan", "smoke", "--json"]).stdout)
    assert [case["id"] for case in planned["cases"]] == column(smoke.run.cases, "case_id")


def test_plain_pyarrow_sees_each_row_once(smoke):
    for table in SCHEMAS:
        assert pq.read_table(smoke.out / table).num_rows == getattr(smoke.run, table).num_rows
        assert set(column(getattr(smoke.run, table), "attempt")) <= {1}


def test_it_stays_on_loopback(smoke):
    assert smoke.listening == {"127.0.0.1"}
    assert {"127.0.0.1"} <= smoke.dialled() <= {"127.0.0.1", "localhost", socket.gethostname()}


def test_it_leaves_nothing_behind(smoke):
    assert set(column(smoke.run.hosts, "pid")) <= {process.pid for process in smoke.seen}
    assert smoke.left == []
    assert list(smoke.home.iterdir()) == []


def test_the_documented_pipeline_fails_its_gate_on_a_terminal(tmp_path):
    source = support.documented("pipelines.md", "python")
    # No machine meets this floor, so the gate closes.
    (tmp_path / "gate.py").write_text(source.replace("FLOOR = 1e6", "FLOOR = 1e18"))
    ours, theirs = pty.openpty()
    command = [*XRT, "run", "smoke", "pipeline=gate.py", "out=run", "pod.hosts=1"]
    with support.started(
        command, cwd=tmp_path, stderr=theirs, env={**os.environ, "TERM": "xterm"}
    ) as process:
        os.close(theirs)
        screen = b""
        while chunk := read_terminal(ours):
            screen += chunk
        stdout, _ = process.communicate()
    os.close(ours)

    run = xrt.load_run(tmp_path / "run")
    assert (process.returncode, last_line(stdout)["status"]) == (1, "failed")
    assert run.findings.select(["kind", "host"]).to_pylist() == [{"kind": "gate", "host": 0}]
    assert column(run.cases, "status") == ["passed"] * 3 + ["pending"] * 8
    assert b"\x1b[2K" in screen, "a live bar redraws its line"
    assert b"passed in" not in screen


def read_terminal(descriptor):
    try:
        return os.read(descriptor, 65536)
    except OSError:  # Linux's way to say that the other end has closed.
        return b""
