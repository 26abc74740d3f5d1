"""`pod.python` and `pod.env` hold for every process that runs the user's code."""

import json
import subprocess
import sys

import numpy as np
import psutil
import pytest
from groups import OTHER_PYTHON
from support import XRT, finish, still_running, verdicts, wait_until

import xrt
from xrt.analysis.comparison.verdict import compare_sides
from xrt.runtime.child import confirm_runs_xrt
from xrt.runtime.interpreter import Interpreter

pytestmark = [pytest.mark.processes, pytest.mark.any_jax]

TARGET = """
import os
import sys

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

import xrt

SCALE = float(os.environ["SCALE"])
with open(os.environ["LOG"], "a") as log:
    print(SCALE, os.environ.get("WRAPPED"), jax.__version__, os.getpid(), file=log)


def build(mesh):
    inputs = jax.ShapeDtypeStruct((8, 4), np.float32), "weights.npy"
    return xrt.Sharded(lambda x, w: {"kept": (x * w).sum(0), "scaled": x * SCALE}, inputs, (P("x"), P("x")))


def test_scale():
    assert SCALE
"""
STAGES = {"step": {"kind": "function", "target": "target:build", "runs": 1}, "pytest": {"path": "target.py"}}


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def in_turns(folder, python, scale):
    """Also gives what each process that imported the target saw."""
    (folder / "target.py").write_text(TARGET)
    np.save(folder / "weights.npy", np.arange(32, dtype="float32").reshape(8, 4))
    shared = f"stages={json.dumps(STAGES)}", f"pod.env.LOG={folder}/log.txt", "pod.env.SCALE=2", "out=run"
    own = "--b", f"pod.python={python}", "--b", f"pod.env.SCALE={scale}"
    ended = finish([*XRT, "ab", "smoke", *shared, *own, "--budget", "0.01"], cwd=folder)
    return ended, [line.split() for line in (folder / "log.txt").read_text().splitlines()]


def test_each_side_has_its_own_interpreter_and_variables_in_its_reference_hosts_and_tests(tmp_path):
    python = script(tmp_path / "python", f'WRAPPED=yes exec {sys.executable} "$@"')
    ended, seen = in_turns(tmp_path, python, 3)
    assert ended.returncode == 1, ended.stdout + ended.stderr
    assert ended.stdout.startswith("REGRESSION: 1 output changed by more than rounding")
    assert ("build: output scaled changed by about 0.33" in ended.stdout, "output kept" in ended.stdout) == (
        True,
        False,
    )
    assert set(xrt.load_run(tmp_path / "run").cases["status"].to_pylist()) == {"passed"}
    # One sandbox, two hosts and two pytest processes.
    assert sorted(tuple(line[:2]) for line in seen) == [("2.0", "None")] * 5 + [("3.0", "yes")] * 5


@pytest.mark.two_pythons
def test_another_python_with_another_jax_gives_the_same_results(tmp_path):
    ended, seen = in_turns(tmp_path, OTHER_PYTHON, 2)
    assert ended.stdout.startswith("UNDECIDED: it takes 4 rounds"), ended.stdout + ended.stderr
    found = compare_sides(xrt.load_run(tmp_path / "run"))
    assert (found["leaves_compared"], found["changes"], len(found["timings"])) == (2, [], 1)
    asked = [OTHER_PYTHON, "-c", "from importlib import metadata; print(metadata.version('jax'))"]
    ours, theirs = (
        xrt.load_run(tmp_path / "run").versions["jax"],
        subprocess.check_output(asked, text=True).strip(),
    )
    assert f"version jax: {ours} -> {theirs}" in ended.stdout
    assert sorted(line[2] for line in seen) == sorted([ours, theirs] * 5)


def test_a_host_that_dies_under_another_interpreter_is_named_and_none_outlives_the_run(tmp_path):
    stages = {"collective": {"size": "4KiB", "runs": 3}}
    given = f"stages={json.dumps(stages)}", f"pod.python={sys.executable}", "drill.kind=kill", "drill.host=1"
    ended = finish([*XRT, "run", "smoke", *given, "retry.backoff=0", f"out={tmp_path}"])
    run = xrt.load_run(tmp_path)
    assert (ended.returncode, verdicts(run)) == (0, [("lost_host", 1)]), ended.stdout + ended.stderr
    pids = run.hosts["pid"].to_pylist()
    wait_until(
        lambda: not still_running(psutil.Process(at) for at in pids if psutil.pid_exists(at)), "their end"
    )


def test_an_interpreter_that_lacks_xrt_or_has_another_is_refused(tmp_path):
    bare = script(tmp_path / "python", f'cd /; exec {sys.executable} -IS "$@"')
    with pytest.raises(
        xrt.InputError, match=r"pod\.python: .* No module named 'xrt'.* this same xrt installed"
    ):
        confirm_runs_xrt(Interpreter(str(bare)), 60)
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(xrt.InputError, match="other code than the driver's"),
    ):
        patch.setattr("xrt.runtime.interpreter.code_digest", lambda: "other")
        confirm_runs_xrt(Interpreter(sys.executable), 60)
