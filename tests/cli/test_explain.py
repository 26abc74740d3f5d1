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
    with pytest.raises(xrt.InputError, match=r"\(count\).*\nHere, write static: before its value"):
        explained("2", "static:'sum'")
    with pytest.raises(xrt.InputError, match="or a Python literal such as static:3"):
        explained("static:2", "static:sum")
