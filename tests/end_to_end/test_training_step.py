"""The README's training step across hosts, and targets that a script defines."""

import inspect
import json
import re
import sys

import pytest
from support import ROOT, XRT, column, finish

import xrt

pytestmark = pytest.mark.processes

README = (ROOT / "README.md").read_text().partition("## Check a training step")[2]
EXAMPLE = (ROOT / "xrt" / "examples" / "transformer.py").read_text()
SCRIPT = """
import argparse, functools, pathlib, sys, jax, numpy as np, xrt
jax.config.update("jax_enable_x64", True)
SETTINGS = argparse.Namespace(scale=float(sys.argv[1]))

@jax.jit
def step(x):
    return SETTINGS.scale * x.sum(0)

def build(mesh, rows=4):
    return xrt.Sharded(step, (jax.ShapeDtypeStruct((rows, 2), np.float64),), jax.P("x"))

stages = {
    "named": {"kind": "function", "target": "__main__:build", "runs": 1},
    "given": {"kind": "function", "target": functools.partial(build, rows=8), "runs": np.int64(1)},
}
run = xrt.run({"out": pathlib.Path("run"), "resume": True, "stages": stages}, ["pod.devices_per_host=1"])
print(run.status, *run.cases["input_shapes"].to_pylist(), "ran as float32" in str(run.cases["ran"]))
"""


def shown(language):
    return README.split(f"```{language}\n")[1].split("```")[0]


def test_the_readme_shows_the_examples_own_target():
    from xrt.examples import transformer

    assert shown("python") == inspect.getsource(transformer.build)
    assert len(shown("python").splitlines()) <= 15


def test_the_step_passes_and_a_planted_psum_is_named_by_leaf_ratio_and_line(tmp_path):
    planted = EXAMPLE.replace("embedding = jax.lax.pmean", "embedding = jax.lax.psum")
    line = planted[: planted.index("lax.psum")].count("\n") + 1
    (tmp_path / "train.py").write_text(planted)
    (tmp_path / "step.yaml").write_text(shown("yaml"))
    both = "stages.step.target=[xrt.examples.transformer:build, train:build]"
    ended = finish([*XRT, "run", "step.yaml", both, "stages.step.runs=2", "out=run"], cwd=tmp_path)
    run = xrt.load_run(tmp_path / "run")
    assert (ended.returncode, column(run.cases, "status")) == (1, ["passed", "failed"]), ended.stdout
    wrong = [row for row in run.outputs.to_pylist() if not row["passed"]]
    assert {row["leaf"]: row["symptom"] for row in wrong} == {
        "output 0.opt_state.0.mu.Embed_0.embedding": "2 times the reference, the size of axis data",
        "output 0.opt_state.0.nu.Embed_0.embedding": "4 times the reference, the squared size of axis data",
    }
    assert {row["sources"][0] for row in wrong} == {f"psum over data at train.py:{line}"}
    assert column(run.findings, "message")[0].endswith(f"Look first at the psum over data at train.py:{line}")
    rows = run.collectives.to_pylist()
    assert {(row["origin"], *row["axes"], row["fabric"]) for row in rows} == {
        ("user", "data", "TCP"),
        ("compiler", "model", "RAM"),
    }
    # The figures differ between versions of JAX.
    for said in shown("text").splitlines():
        assert re.search(r"\d\.\d|─|  ", said) or said in ended.stdout


@pytest.mark.any_jax
def test_a_script_runs_its_own_functions_from_a_dict_and_resumes_only_the_same_code(tmp_path):
    def script(scale):
        return finish([sys.executable, "-c", SCRIPT, scale], cwd=tmp_path)

    first = script(2)
    assert first.stdout == "passed [[4, 2]] [[8, 2]] False\n", first.stderr
    manifest = json.loads((path := tmp_path / "run" / "run.json").read_text())
    path.write_text(json.dumps(manifest | {"status": "incomplete"}))
    elsewhere = finish([*XRT, "resume", "run"], cwd=tmp_path)
    assert (elsewhere.returncode, "known only to the script or notebook" in elsewhere.stderr) == (2, True)
    assert "the code or the files of the stage named have changed" in script(3).stderr
    again = script(2)
    assert (again.stdout, "Resuming after 2 finished cases" in again.stderr) == (first.stdout, True)
