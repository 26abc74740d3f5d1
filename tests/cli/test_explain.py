"""The `xrt explain` command, on the manual's example."""

import json
import shlex

import pytest
from support import ROOT, XRT, documented, finish

import xrt
from xrt.orchestrator.explaining import Request, explain_named


@pytest.fixture(scope="module")
def explain(processes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("explain")
    (folder / "spectral.py").write_text(documented("graphs.md", "python"))
    return lambda *arguments, cwd=folder: finish([*XRT, "explain", *arguments], cwd=cwd)


def test_it_prints_what_the_manual_shows(explain):
    ended = explain(*shlex.split(documented("graphs.md", "sh").splitlines()[0])[2:])
    assert (ended.returncode, ended.stdout) == (0, documented("graphs.md", "text"))


def test_a_target_is_explained_on_its_mesh(explain):
    found = json.loads(
        explain("targets:partly_on_the_host", "--mesh", "4", "--json", cwd=ROOT / "tests").stdout
    )
    assert [(at["op"], at["source"].partition(":")[0]) for at in found["fallbacks"]] == [
        ("eig", "graphs.py"),
        ("host_op", "targets.py"),
    ]
    eigenvalues, flipped, firsts = 2 * 4 * 32, 384, 32
    assert found["bytes_to_device"] == eigenvalues + flipped
    assert found["bytes_to_host"] == 2 * 64 + flipped + firsts


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["spectral:step"], "describe each with --arg"),
        (["spectral:step", "--arg", "float32(4)"], "--arg: expected an array such as float32[8,8]"),
        (
            ["spectral:step", "--arg", "float32[4,3,2]", "--arg", "int32[2]"],
            "cannot be traced, at spectral.py:",
        ),
    ],
)
def test_bad_input_exits_2(explain, arguments, expected):
    ended = explain(*arguments)
    assert (ended.returncode, expected in ended.stderr, "xrt/graph" in ended.stderr) == (2, True, False)


def test_an_argument_can_be_a_number_or_static():
    def explained(*arguments):
        return explain_named(Request("graphs:head", ["float32[4]", "0.5", *arguments], mesh="4"), print)[0]

    (partition,) = explained("static:2", "static:'sum'").partitions
    assert (partition.inputs, partition.ops[-1]) == (["float32[4]", "float32[]"], "reduce_sum")
    with pytest.raises(
        xrt.InputError, match=r"\(count\).*\nOn the command line, write static: before its value"
    ):
        explained("2", "static:'sum'")
    with pytest.raises(xrt.InputError, match="or a Python literal such as static:3"):
        explained("static:2", "static:sum")


def test_the_meshes_of_a_large_step_are_ranked_as_the_manual_shows(explain):
    command = shlex.split(documented("communication.md", "sh"))[2:]
    found = json.loads(explain(*command, "--json").stdout)
    best, *others = found["meshes"]
    assert (found["mesh"], best["fits"], len(others)) == (best["mesh"], "yes", 8)
    assert [at["fits"] for at in found["meshes"]] == ["yes"] * 6 + ["maybe"] * 3
    times = [at["least_seconds"] for at in found["meshes"]]
    assert times == pytest.approx(sorted(times), rel=0.05)
    parameters, tokens = 2 * 32_000 * 4096 + 32 * (4 * 4096**2 + 3 * 4096 * 11_008), 256 * 2048
    assert best["memory_bytes"]["inputs"] == pytest.approx(3 * 4 * parameters / 256, rel=1e-3)
    assert best["compute_seconds"] == pytest.approx(8 * parameters * tokens / 256 / 918e12, rel=0.05)
    # FSDP gathers the bfloat16 weights twice and scatters their gradients, over four links.
    assert best["traffic_seconds"] == {"data": pytest.approx(3 * 2 * parameters / (4 * 90e9), rel=0.05)}
    assert {at["fabric"] for at in found["collectives"]} == {"ICI"}


def test_it_says_which_meshes_cannot_run_and_that_its_figures_are_bounds(explain):
    arguments = ["steps:gathers_its_weights", "--mesh=data=-1,model=4", "--accelerator=v6e-16"]
    said = " ".join(explain(*arguments, cwd=ROOT / "tests").stdout.split())
    assert "Communication on the mesh data=4,model=4 of v6e 4x4" in said
    assert "Cannot run on data=16,model=1: input 1 has shape [24, 8]" in said
    assert ("are lower bounds" in said, "The TPU compiler may still" in said) == (True, True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"mesh": "data,model"}, "the axis data needs a size"),
        ({"mesh": "data=-1,model=2"}, "name a slice with --accelerator"),
        ({"topology": "4x4"}, "need --accelerator"),
        ({"accelerator": "v5p", "topology": "16x16x16"}, "up to 1,024 devices"),
        ({"accelerator": "v6e-16", "mesh": "data,model=3"}, "do not divide the slice's device count"),
        ({"accelerator": "v6e-16", "mesh": "data=3,model=3"}, "does not match the 16 devices"),
    ],
)
def test_a_mesh_that_cannot_be_explained_is_refused(options, expected):
    with pytest.raises(xrt.InputError, match=expected):
        explain_named(Request("a:b", **options), print)
