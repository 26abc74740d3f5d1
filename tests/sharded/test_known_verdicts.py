"""Programs whose verdict is known, under the defaults, on two and on three real hosts."""

import io
import json
import re
from xml.etree import ElementTree

import known_verdicts
import psutil
import pytest
from rich.console import Console
from support import column, live_gang

import xrt
from xrt.report.junit import junit
from xrt.report.summary import print_summary, summarize

NAMES = [name for name in vars(known_verdicts) if name.startswith(("right_", "wrong_"))]


@pytest.fixture(scope="module")
def pod(processes, tmp_path_factory):
    with live_gang(tmp_path_factory.mktemp("pod"), "pod.hosts=3", "pod.process_ids=[2,0,1]") as live:
        yield live


@pytest.fixture
def run(pod, tmp_path):
    flow = pod[1](tmp_path)
    return lambda name, **params: flow.run(
        "function", target=f"known_verdicts:{name}", runs=1, warmup=0, **params
    )


def test_there_are_eleven_right_programs_and_twelve_wrong():
    assert [sum(name.startswith(kind) for name in NAMES) for kind in ("right", "wrong")] == [11, 12]


@pytest.mark.parametrize(
    ("name", "hosts"),
    [
        pytest.param(name, hosts, marks=[pytest.mark.any_jax] * (hosts == 2 or "large" in name))
        for name in NAMES
        for hosts in (2, 3)
        if hosts == 3 or "large" not in name  # Each takes a quarter of a minute.
    ],
)
def test_a_program_gets_its_verdict(run, tmp_path, name, hosts):
    result = run(name, hosts=hosts)
    kinds = [] if name.startswith("right") else ["not_compared" if "nan" in name else "wrong_result"]
    assert column(xrt.load_run(tmp_path).findings, "kind") == kinds
    assert column(result.cases, "status") == ["failed" if kinds else "passed"]
    if "large" in name:  # Neither the driver nor a process of its own held the arrays.
        assert column(result.outputs, "reference") == ["the target on one CPU device on host 0"]
        tried = [
            at for at in psutil.Process().children(recursive=True) if "fork_server" in " ".join(at.cmdline())
        ]
        assert tried and max(at.memory_info().rss for at in tried) < 2**30


def test_the_report_has_every_wrong_leaf_with_its_shape_and_its_lines(run, tmp_path):
    run("wrong_bf16_gradients", client=["pjrt", "ifrt"])
    stored, printed = xrt.load_run(tmp_path), io.StringIO()
    print_summary(stored, Console(file=printed, width=100))
    rows = re.findall(r"^output (\w+) +(\S+) +(\S+) +\d+% +all 6$", printed.getvalue(), re.MULTILINE)
    ratios = [float(error) / float(noise) for _, error, noise in rows]
    assert (sorted(row[0] for row in rows), ratios) == (["b1", "w1", "w2"], sorted(ratios, reverse=True))

    lines = dict(enumerate(known_verdicts.__loader__.get_source("known_verdicts").splitlines(), start=1))
    failure = ElementTree.fromstring(junit(stored)).find(".//testsuite[@name='function']//failure").text
    for text in (printed.getvalue(), failure):
        assert ": 6 times the reference, the size of axis x\n" in text
        places = re.findall(r"^    (.*) at tests/known_verdicts.py:(\d+)$", text, re.MULTILINE)
        assert [name for name, _ in places] == ["psum over x", "shard_map"]
        assert "jax.lax.psum" in lines[int(places[0][1])]
    assert len(json.loads(json.dumps(summarize(stored), allow_nan=False))["cases"][0]["outputs"]) == 3


def test_a_drowned_leaf_is_reported_and_a_fingerprint_ignores_the_mesh(run, tmp_path):
    two, three = (run("right_cancelling", hosts=hosts).outputs.to_pylist() for hosts in (2, 3))
    assert [(row["leaf"], row["passed"]) for row in three] == [("output shift", None), ("output w", True)]
    assert two[1]["fingerprint"] == pytest.approx(three[1]["fingerprint"], abs=1e-6)
    print_summary(xrt.load_run(tmp_path), Console(file=(printed := io.StringIO()), width=200))
    assert "Not compared: output shift: drowned in rounding noise" in printed.getvalue()
