"""Whole runs on local hosts, started as a user starts them."""

import json
import os
import pty
import socket
import subprocess
import sys
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
import support
from stored_runs import FORMAT_1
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


@pytest.mark.any_jax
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


BENCH = """
import os, jax, numpy as np, xrt
from jax.sharding import PartitionSpec as P

def build(mesh):
    if jax.process_count() > 1 and jax.process_index():
        raise PermissionError(f"the hub refused {os.environ['HF_TOKEN']}")
    return xrt.Sharded(lambda x: -x, (np.ones(4, np.float32),), P("x"), P("x"))
"""


@pytest.mark.any_jax
def test_names_stay_apart_and_secrets_stay_out_with_a_bench_py_of_the_users(tmp_path):
    token, names = "hf_Zq81xLm4pVd0", ["a b", "a/b", "a\x1b[2Jb"]
    (tmp_path / "bench.py").write_text(BENCH)
    (tmp_path / "mine.yaml").write_text(f"HF_TOKEN: {token}")
    stages = {name: {"kind": "memory", "op": "copy", "size": 1024, "runs": 1} for name in names[:2]}
    stages |= {names[2]: {"kind": "function", "target": "bench:build"}}
    given = f"stages={json.dumps(stages)}", "pod.flags=mine.yaml", "trace=true", "out=run"
    # As in a Ray job, the working directory is on the path from the start, behind the script's folder.
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    ended = support.finish([sys.executable, ROOT / "pipelines" / "bench.py", *given], cwd=tmp_path, env=env)
    assert ended.returncode == 1, ended.stderr

    run, printed = xrt.load_run(tmp_path / "run"), ended.stdout + ended.stderr
    assert "PermissionError: the hub refused <hidden>" in printed
    assert ("a?[2Jb" in printed, "\x1b" in printed) == (True, False)
    assert column(run.cases, "stage") == names
    assert len(list(tmp_path.glob(f"run/traces/plugins/profile/*{run.cases['case_id'][0]}/host-0*"))) == 2
    stored = [str(pq.read_table(tmp_path / "run" / table).to_pylist()) for table in SCHEMAS]
    stored += [(tmp_path / "run" / name).read_text() for name in ("run.json", "report.html")]
    assert ("HF_TOKEN" in stored[0], token in "".join([printed, *stored])) == (True, False)


@pytest.mark.any_jax
@pytest.mark.parametrize(
    ("arguments", "code"),
    [(["list"], 0), (["--help"], 0), (["show", FORMAT_1, "--json"], 0), (["show", "absent"], 2)],
    ids=["list", "help", "json", "error"],
)
def test_a_reader_that_leaves_changes_no_exit_code(arguments, code):
    gone, ours = os.pipe()
    os.close(gone)
    with open(ours, "wb") as pipe:  # noqa: PTH123
        assert subprocess.call([*XRT, *arguments], stdout=pipe, stderr=pipe, timeout=support.PATIENCE) == code


def read_terminal(descriptor):
    try:
        return os.read(descriptor, 65536)
    except OSError:  # Linux's way to say that the other end has closed.
        return b""
