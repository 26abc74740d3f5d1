"""`xrt run validate` as a gate: faults planted on host 1 of three, and the JUnit file of that run."""

import json
import re
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import support
from support import ROOT, XRT
from typer.testing import CliRunner

import xrt
from xrt.cli.main import app
from xrt.results.tables import Finding

pytestmark = pytest.mark.any_jax

# The last ones leave the host's client broken.
PLANTS = {
    "differing_input": (
        "diverged",
        r"host 1 differs from hosts 0, 2 and the driver in the values of input 0\n(.*\n)*\+\[\[ 2\. ",
    ),
    "differing_constant": ("diverged", r"in the program\n(.*\n)*-.*constant dense<digest.*\n\+.*constant"),
    "corrupted_element": ("wrong_result", r"on host 1, device 3: .* at \[15, 3\] expected \S+, found \S+"),
    "swapped_shards": (
        "wrong_result",
        r"on host 1, devices 2, 3: .* the one at \[8, 0\] holds the one at \[12, 0\]",
    ),
    "differing_replica": (
        "wrong_result",
        r"on host 1, device 3: output \(replicas differ\): it differs from its replica on host 0",
    ),
}


@pytest.fixture(scope="module")
def gate(processes, tmp_path_factory):
    out = tmp_path_factory.mktemp("gate")
    own = {name: {"kind": "spmd", "check": f"targets:{name}"} for name in PLANTS}
    stages = {"spmd": {"check": ["random", "smoke", "matmul_3d"]}, **own}
    pod = "pod.hosts=3", "pod.devices_per_host=2", "pod.process_ids=[2,0,1]"
    command = [*XRT, "run", "validate", *pod, f"stages={json.dumps(stages)}", f"out={out}"]
    ended = support.finish(command, cwd=ROOT / "tests")
    return SimpleNamespace(ended=ended, run=xrt.load_run(out))


def export(run, to, form="junit"):
    return CliRunner().invoke(app, ["export", str(run), "--format", form, "--to", str(to)])


def exported(run, folder):
    assert export(run, folder / "reports" / "junit.xml").exit_code == 0
    return ElementTree.parse(folder / "reports" / "junit.xml").getroot()


def test_the_gate_exits_1_and_keeps_the_passes_short(gate):
    assert (gate.ended.returncode, support.last_line(gate.ended.stdout)["status"]) == (1, "failed")
    assert "\nspmd\n18 cases passed, on pjrt and ifrt: random_bits, " in gate.ended.stdout
    assert "skipped matmul_3d pjrt, matmul_3d ifrt: 6 devices cannot form a mesh" in gate.ended.stdout


@pytest.mark.parametrize("plant", PLANTS)
def test_a_planted_fault_names_its_host(gate, plant):
    kind, expected = PLANTS[plant]
    found = [row for row in gate.run.findings.to_pylist() if row["stage"] == plant]
    assert {(row["kind"], row["host"]) for row in found} == {(kind, 1)}
    assert re.search(expected, found[0]["message"])
    assert found[0]["message"].splitlines()[0] in gate.ended.stdout


def test_junit_has_a_test_for_each_case(gate, tmp_path):
    root = exported(gate.run.out, tmp_path)
    assert [suite.get("name") for suite in root] == ["run", "spmd", *PLANTS]
    counts = {name: int(root.get(name)) for name in ("tests", "failures", "errors", "skipped")}
    assert counts == {"tests": 1 + 20 + 10, "failures": 1 + 4 + 3, "errors": 0, "skipped": 2}
    failure = root.find(".//testcase[@name='targets:differing_constant [pjrt, hosts=3]']/failure")
    assert (failure.get("type"), "+++ host 1" in failure.text) == ("diverged", True)


def test_junit_is_red_for_a_run_that_never_began(tmp_path):
    store = support.new_store(tmp_path / "run")
    store.append("findings", [vars(Finding("no_pod", "no <slice> & \x1b[1mno host"))])
    (error,) = exported(tmp_path / "run", tmp_path).iter("error")
    assert error.get("message") == "no <slice> & ?[1mno host"


@pytest.mark.parametrize(
    ("form", "to", "expected"),
    [("juint", "a.xml", "Did you mean 'junit'?"), ("junit", ".", "expected the name of a file")],
)
def test_a_bad_export_is_refused(tmp_path, form, to, expected):
    result = export(ROOT / "tests" / "runs" / "format-1", tmp_path / to, form)
    assert (result.exit_code, expected in result.stderr, list(tmp_path.iterdir())) == (2, True, [])
