"""What the driver makes of the user's code, before any host is reserved."""

import re
import sys
import threading

import in_process
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import ROOT, SharedSandboxes

import xrt
from xrt.config.load import load_config
from xrt.harness.user_code import UserError
from xrt.orchestrator.planning.preview import describe_plan
from xrt.sharded.server import TargetServer
from xrt.topology.axes import MeshAxes

MINE = """
import helper, xrt
from jax.sharding import PartitionSpec as P

def build(mesh):
    return xrt.Sharded(helper.fn, ("rows.npy",), P("x"), P("x"))
"""
# pyarrow opens a file where Python cannot see it.
LOADS = """
import functools, json, pathlib, jax, pyarrow.parquet as pq, xrt
from jax.sharding import PartitionSpec as P

def loaded(name):
    return pq.read_table(name)["a"].to_numpy()

BIAS, SETTINGS = loaded("global"), json.loads(pathlib.Path("settings").read_text())

class Layer:
    def __init__(self):
        self.weights = {"w": loaded("field")}

    def apply(self, x, shift):
        return x * self.weights["w"] + BIAS + shift

def build(mesh):
    layer, mask, gain = Layer(), loaded("closure"), float(pathlib.Path("gain").read_text())
    pathlib.Path(".cache").read_text()
    apply = functools.partial(layer.apply, shift=SETTINGS)
    return xrt.Sharded(jax.jit(lambda x: apply(x) * mask * gain), (loaded("input"),), P(), P())
"""


def planned(target):
    return describe_plan(load_config("smoke", [f"stages={{function: {{target: '{target}'}}}}"]))


def mistake(target):
    with pytest.raises(UserError) as caught:
        in_process.judge(target)
    return str(caught.value)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("absent:build", "there is no module absent in the working directory"),
        ("targets:plan", "unknown function 'plan'. Did you mean 'plain'?"),
        ("targets:takes_nothing", "must be a function of one argument, the mesh"),
        ("targets:returns_a_tuple", "must return xrt.Sharded(fn, inputs, in_specs, out_specs), found tuple"),
        ("targets:does_not_divide", "cuts dimension 0 into 4, which does not divide 5"),
        ("targets:output_does_not_divide", "output has shape [5, 4]"),
        ("targets:unknown_axis", "the mesh {'x': 4} has no axis 'data'"),
        ("targets:no_comma", "inputs must be a tuple, such as (x,) for a single input"),
        ("targets:too_many_specs", "in_specs has the form (*, *), but the inputs have the form (*,)"),
        ("targets:reference_of_another_shape", "gives output the shape [4], and fn gives it [24, 4]"),
        ("targets:underflows", "input 0 holds 1e-40, which would flush to zero in float32"),
        ("targets:number_underflows", "input 1 holds 1e-50, which would flush to zero in float32"),
        (
            "targets:state_of_other_leaves",
            "input 0 has different leaves on a mesh of one device, so its State cannot take its static",
        ),
        ("targets:missing_file", "cannot read absent.npy: No such file"),
    ],
)
def test_a_mistake_is_named(target, expected):
    assert expected in mistake(target)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("raises", "KeyError: 'missing'"),
        ("raises_in_fn", "tracing fn raised TypeError: dot_general requires"),
        ("raises_in_the_reference", "reference raised ZeroDivisionError"),
    ],
)
def test_the_traceback_is_the_users_alone(monkeypatch, name, expected):
    monkeypatch.chdir(ROOT)
    message = mistake(f"targets:{name}")
    assert expected in message
    assert re.findall(r'File "(.*?)"', message) == ["tests/targets.py"]


@pytest.mark.processes
def test_a_module_that_does_not_import_is_bad_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MINE)
    with pytest.raises(xrt.InputError) as caught:
        xrt.run("validate", ["stages.example.target=mine:build"])
    assert str(caught.value).splitlines()[:3] == [
        "stages.example: importing mine raised ModuleNotFoundError: No module named 'helper'",
        "Traceback (most recent call last):",
        '  File "mine.py", line 2, in <module>',
    ]
    assert not (tmp_path / "runs").exists()


@pytest.mark.processes
def test_a_target_that_ends_its_process_does_not_end_the_driver():
    with pytest.raises(xrt.InputError, match="the process that inspected targets:exits ended with status 7"):
        planned("targets:exits")


@pytest.mark.processes
def test_a_cases_id_follows_the_users_code_and_files_but_not_their_folder(tmp_path, monkeypatch):
    def case_id(folder, operator, first):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        (tmp_path / folder / "mine.py").write_text(MINE)
        (tmp_path / folder / "helper.py").write_text(f"def fn(x): return x {operator} 1")
        np.save("rows.npy", np.arange(first, first + 8))
        return planned("mine:build")["cases"][0]["id"]

    ids = [case_id("a", "+", 0), case_id("b", "+", 0), case_id("c", "-", 0), case_id("d", "+", 1)]
    assert (ids[0] == ids[1], len(set(ids))) == (True, 3)


def test_a_cases_id_follows_what_the_target_loads_itself(tmp_path, monkeypatch):
    names = ["input", "closure", "global", "field", "settings", "gain", ".cache"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "loads.py").write_text(LOADS)

    def digest(changed):
        for at, name in enumerate(names):
            value = at + 100.0 * (name == changed)
            if at < 4:
                pq.write_table(pa.table({"a": np.float32([value])}), name)
            else:
                (tmp_path / name).write_text(str(value))
        try:
            return TargetServer().describe("loads:build", MeshAxes.of("1"), None, None).provenance.digest
        finally:
            del sys.modules["loads"]

    first = digest(None)
    assert [name for name in names if digest(name) == first] == [".cache"]


@pytest.mark.processes
def test_all_bad_targets_are_reported_together_each_with_its_line(monkeypatch):
    monkeypatch.chdir(ROOT)
    names = [
        "targets:does_not_divide",
        "targets:plain",
        "absent:build",
        "targets:raises_in_fn",
        "targets:returns_a_tuple",
    ]
    stages = {f"s{number}": {"kind": "function", "target": name} for number, name in enumerate(names)}
    monkeypatch.setattr("xrt.orchestrator.runner.Sandboxes", SharedSandboxes)
    with pytest.raises(xrt.InputError) as caught:
        xrt.run({"stages": stages})
    said = dict(re.findall(r"(?ms)^stages\.(s\d): (.*?)(?=\n\nstages|\Z)", str(caught.value)))
    has_line = {name: bool(re.search(r'tests/targets.py(:|", line )\d+', at)) for name, at in said.items()}
    assert has_line == {"s0": True, "s2": False, "s3": True, "s4": True}


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"target": lambda mesh, lock=threading.Lock(): None}, "__main__:lambda cannot be sent to the hosts"),  # noqa: B008
        ({"target": "a:b", "runs": {1}}, "stages.function.runs: expected text, a number"),
    ],
)
def test_a_dict_that_cannot_be_run_is_refused(parameters, expected):
    with pytest.raises(xrt.InputError, match=expected):
        xrt.run({"stages": {"function": parameters}})
