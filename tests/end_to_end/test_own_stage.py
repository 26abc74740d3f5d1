"""A stage kind of the user's, on real hosts."""

import contextlib
import json
import sys

import pytest
from support import PATIENCE, ROOT, XRT, SharedSandboxes, column, documented, finish, live_gang, verdicts
from typer.testing import CliRunner

import xrt
from xrt.cli.main import app
from xrt.config.load import load_config
from xrt.orchestrator.planning.planner import Planner
from xrt.report.summary import summarize
from xrt.topology.subsets import PodShape

EXAMPLE = documented("own-stage.md", "python")
DOUBLE, SUM = "own_stages:Double", "own_stages:Sum"


@pytest.fixture(scope="module")
def pod(processes, tmp_path_factory):
    with live_gang(tmp_path_factory.mktemp("pod"), "pod.hosts=3", "pod.process_ids=[2,0,1]") as started:
        yield started


@pytest.fixture
def flow(pod, tmp_path):
    return pod[1](tmp_path)


def test_it_is_swept_scaled_and_reported(flow, tmp_path):
    for hosts in (3, 1):
        assert flow.run(
            DOUBLE, size=["3KiB", "6KiB"], client="pjrt,ifrt", hosts=hosts, scaling="strong"
        ).passed
        assert flow.run(SUM, name="total", hosts=hosts, scaling="weak").passed
    summary = summarize(run := xrt.load_run(tmp_path))
    assert [(at["hosts"], at["timing"]["bytes"]) for at in summary["scaling"][:2]] == [(1, 3072), (3, 1024)]
    assert all(at["speed_up"] for at in summary["scaling"])
    assert [(at["params"]["rows"], at["reason"]) for at in summary["cases"] if at["kind"] == SUM] == [
        (24, None),
        (8, "it needs two hosts"),
    ]
    assert "double 6 KiB ifrt" in CliRunner().invoke(app, ["show", run.out]).stdout


def test_a_wrong_result_names_its_host_and_device(flow, tmp_path):
    assert not flow.run(DOUBLE, fault="wrong").passed
    (finding,) = xrt.load_run(tmp_path).findings.to_pylist()
    assert finding["message"].startswith("double is wrong on host 2, device 5: 1 of 256 elements differ")


@pytest.mark.parametrize(("fault", "what"), [("program", "the program"), ("call", "its call on the bench")])
def test_a_host_that_differs_is_named_and_the_gang_goes_on(flow, tmp_path, fault, what):
    assert not flow.run(DOUBLE, fault=fault).passed
    run = xrt.load_run(tmp_path)
    assert verdicts(run) == [("diverged", 2)]
    assert column(run.cases, "reason") == [f"host 2 differs from hosts 0, 1 in {what}"]
    assert flow.run(DOUBLE).passed


def test_what_was_not_compared_has_not_passed(flow, tmp_path):
    assert not flow.run(DOUBLE, fault="unchecked").passed
    assert verdicts(xrt.load_run(tmp_path)) == [("not_compared", None)]


def test_a_mistake_on_every_host_is_bad_input_with_the_users_traceback_alone(flow):
    with pytest.raises(xrt.InputError) as caught:
        flow.run(DOUBLE, fault="all")
    headline, _, frame, code, *_ = str(caught.value).splitlines()
    assert headline.startswith(f"stages.{DOUBLE}: on the hosts, {DOUBLE} raised ValueError: cannot reshape")
    assert ("own_stages.py" in frame, code.strip()) == (True, "whole = whole.reshape(7, 11)")
    assert str(caught.value).count("File") == 1


@pytest.mark.processes
@pytest.mark.any_jax
def test_a_mistake_on_one_host_names_it_though_the_others_wait_in_the_users_collective(tmp_path):
    stages = json.dumps({"mine": {"kind": DOUBLE, "fault": "one"}})
    ended = finish(
        [*XRT, "run", "smoke", f"stages={stages}", "retry.failures=0", f"out={tmp_path}"], cwd=ROOT / "tests"
    )
    run = xrt.load_run(tmp_path)
    assert (ended.returncode, verdicts(run)) == (3, [("crashed_host", 1)])
    assert "whole = whole.reshape(7, 11)" in column(run.findings, "message")[0]


@pytest.mark.processes
@pytest.mark.any_jax
def test_the_manuals_example_runs_the_cases_that_were_planned(tmp_path, monkeypatch):
    assert len(EXAMPLE.splitlines()) <= 20
    (tmp_path / "mine.py").write_text(EXAMPLE)
    monkeypatch.chdir(tmp_path)
    given = ['stages={gelu: {kind: "mine:Gelu", size: [1MiB, 16MiB], runs: 2}}']
    planned = json.loads(CliRunner().invoke(app, ["plan", "smoke", *given, "--json"]).stdout)["cases"]
    assert finish([*XRT, "run", "smoke", *given, "out=run"]).returncode == 0
    run = xrt.load_run("run")
    assert column(run.cases, "case_id") == [case["id"] for case in planned]
    assert (run.checks.num_rows, run.timings.num_rows) == (8, 16)
    assert "gelu: gelu" in (tmp_path / "run" / "report.html").read_text()
    assert "mine" not in sys.modules  # It could have taken a chip.

    (tmp_path / "mine.py").write_text(EXAMPLE.replace("-4, 4", "-5, 5"))
    edited = json.loads(CliRunner().invoke(app, ["plan", "smoke", *given, "--json"]).stdout)["cases"]
    assert {case["id"] for case in edited}.isdisjoint(case["id"] for case in planned)


@pytest.mark.processes
@pytest.mark.any_jax
def test_mistakes_that_need_no_pod_are_found_by_the_planner(tmp_path, monkeypatch):
    (tmp_path / "bad.py").write_text("""import xrt
class NoRun(xrt.Stage): ...
class Skips(xrt.Stage):
    def run(self, bench): ...
    def why_skip(self, size):
        return size.chips
class Settles(Skips):
    def settle(self): ...
def build(mesh): ...
""")
    (tmp_path / "worse.py").write_text("import xrt\nclass Kind(xrt.Stage):\n    hosts: int = 1\n")
    monkeypatch.chdir(tmp_path)
    with contextlib.closing(SharedSandboxes(PATIENCE)) as sandboxes:
        planner = Planner(load_config("smoke"), sandboxes)
        for kind, expected in {
            "bad:NoRun": "must define run",
            "bad:Skip": "unknown class 'Skip'. Did you mean 'Skips'",
            "bad:Skips": r'(?s)AttributeError.*File "bad.py", line 6, in why_skip',
            "bad:Settles": "settle must return the stage",
            "bad:build": "must be a subclass of xrt.Stage; for a function, write kind: function",
            "bad.py:Skips": "expected MODULE:CLASS",
            "worse:Kind": r'(?s)uses the name hosts.*File "worse.py", line 2',
        }.items():
            with pytest.raises(xrt.InputError, match=expected):
                planner.cases(PodShape.of_cpus(2, 2), kind)


@pytest.mark.any_jax
@pytest.mark.processes
def test_the_id_covers_modules_that_only_run_imports(tmp_path, monkeypatch):
    files = {
        "pack/__init__.py": "",
        "pack/kind.py": "import xrt\nclass Lazy(xrt.Stage):\n  def run(self, bench): from . import near",
        "pack/near.py": "import loose.far, json",
        "loose/far.py": "",
        "unused.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    with contextlib.closing(SharedSandboxes(PATIENCE)) as sandboxes:
        (planned,) = Planner(load_config("smoke"), sandboxes).cases(PodShape.of_cpus(2, 2), "pack.kind:Lazy")
    covered = {stamp.path for stamp in planned.assessment.provenance.stamps}
    assert {name for name in files if tmp_path / name in covered} == files.keys() - {"unused.py"}
    (tmp_path / "loose" / "far.py").write_text("K = 2")
    with pytest.raises(xrt.InputError, match=r"loose/far\.py has changed"):
        planned.refuse_changes()
