"""`xrt compare` on stored runs: verdicts, exit codes and the three formats."""

import itertools
import json
import sys

import pytest
import stored_runs
from markdown_it import MarkdownIt
from support import ROOT, finish
from typer.testing import CliRunner

from xrt.cli.main import app
from xrt.results.store import RunStore
from xrt.results.tables import make_table

pytestmark = pytest.mark.any_jax

TRAITS = stored_runs.traits()

NASTY = "a|b `c` ``d <img src=x> [e](http://f.g) www.h.com *i* _j_ &amp; \\| @k #1 [bold]\n# l\x1b[2J"


def case(size=1, ms=10, *, runs=8, checks=(), slow_host=None, timing=None, **row):
    """On four hosts of one device each."""
    row = {"stage": "copy", "case_id": f"id{size}", "kind": "memory", "hosts": 4, "repeat": 0} | row
    samples = [
        {"host": host, "device": host, "iteration": at, "seconds": ms / 1000 * (1 + (host == slow_host))}
        | {"op": "h2d", "clock": "host", "bytes": size * 1024}
        | (timing or {})
        for host in range(4)
        for at in range(runs)
    ]
    checked = [{"check": name, "passed": passed, "host": 1, "device": 1} for name, passed in checks]
    return (
        {"status": "passed", "params": json.dumps({"size": size * 1024}), "traits": TRAITS} | row,
        samples,
        checked,
    )


@pytest.fixture
def stored(tmp_path):
    numbers = itertools.count()

    def store(*cases, status="passed", hosts=(), devices=(), findings=(), **manifest):
        manifest = {"config": {}, "versions": {}, "platform": "tpu"} | manifest
        manifest["pod"] = {"kind": "slice", "hosts": 4, "slices": 1} | manifest.get("pod", {})
        with RunStore.create(str(tmp_path / f"run{next(numbers)}"), **manifest) as run:
            run.plan(row for row, _, _ in cases)
            for name, rows in {"hosts": hosts, "devices": devices, "findings": findings}.items():
                run.append(name, rows)
            for row, samples, checks in cases:
                key = {"stage": row["stage"], "case_id": row["case_id"]}
                tables = {"timings": samples, "checks": checks}
                if row["status"] != "pending":
                    run.commit(row, {name: make_table(name, tables[name], **key) for name in tables})
            run.finish(status)
        return run.location

    return store


def invoke(*arguments):
    return CliRunner().invoke(app, ["compare", *arguments], env={"COLUMNS": "80"}, catch_exceptions=False)


def compare(*arguments):
    ended = invoke(*arguments, "--json")
    return ended.exit_code, json.loads(ended.stdout)


def details(found, name):
    return [row["detail"] for row in found[name]]


def test_a_slower_case_fails_the_gate_and_leads_the_output(stored):
    base, new = stored(case(1), case(2), case(3)), stored(case(1), case(2, 20), case(3, 5))
    code, found = compare(base, new)
    assert (code, [at["verdict"] for at in found["timings"]]) == (1, ["same", "slower", "faster"])
    lines = [" ".join(line.split()) for line in invoke(base, new).stdout.splitlines()]
    assert lines[0] == "REGRESSION: 1 of 3 timings got slower"
    # The floors alone: 3.144 * hypot(1%, 0.7%) is 3.9%.
    assert lines[lines.index("Slower (1)") + 3] == "copy h2d 2 KiB 10 ms 20 ms 2.00 1.92 to 2.08"
    assert not any("CPU" in line or "Noise" in line for line in lines)
    assert invoke(base, new, "--format", "json").stdout == invoke(base, new, "--json").stdout


@pytest.mark.parametrize(("threshold", "code"), [("19%", 1), ("0.19", 1), ("21%", 0), ("0.21", 0)])
def test_the_threshold(stored, threshold, code):
    assert compare(stored(case()), stored(case(ms=12)), "--threshold", threshold)[0] == code


@pytest.mark.parametrize("form", ["terminal", "markdown"])
def test_cpu_runs_say_what_they_cannot_show(stored, form):
    ended = invoke(stored(case(), platform="cpu"), stored(case(ms=12), platform="cpu"), "--format", form)
    said = " ".join(ended.stdout.split())
    assert (ended.exit_code, "1 too noisy to show 5%" in said) == (0, True)
    assert "the timings say nothing about TPU hardware" in said


def test_one_slow_host_is_named_unless_base_had_one_too(stored):
    new = stored(case(slow_host=2))
    ended = invoke(stored(case()), new, "--format", "markdown")
    assert ended.exit_code == 1
    assert "| copy h2d 1 KiB, slowest: host 2 device 2 | 10 ms | 20 ms | 2.00 |" in ended.stdout
    assert compare(stored(case(slow_host=0)), new)[0] == 0


WRONG = {"status": "failed", "checks": [("sum", False), ("max", True)]}
MORE_WRONG = {"status": "failed", "checks": [("sum", False), ("max", False)]}
SKIPPED = {"status": "skipped", "reason": "too large", "runs": 0}


@pytest.mark.parametrize(
    ("before", "after", "code", "listed", "detail"),
    [
        ({}, WRONG, 1, "newly_failing", "sum fails on host 1, device 1"),
        (None, WRONG, 1, "newly_failing", "sum fails on host 1, device 1"),
        (WRONG, MORE_WRONG, 1, "newly_failing", "max fails on host 1, device 1"),
        ({}, {"status": "error", "reason": "lost"}, 1, "newly_failing", "error: lost"),
        (WRONG, {"status": "error"}, 1, "newly_failing", "error"),
        (WRONG, WRONG | {"ms": 99}, 0, "still_failing", "failed"),
        (WRONG, {"ms": 99}, 0, "newly_passing", "failed in BASE"),
        (SKIPPED, SKIPPED, 0, "run_by_neither", "skipped, then skipped"),
        ({}, None, 0, "only_in_base", "passed"),
        (None, {}, 0, "only_in_new", "passed"),
        ({}, SKIPPED, 3, "unjudged", "NEW skipped it: too large"),
        ({}, {"status": "pending"}, 3, "unjudged", "NEW has not run it"),
        ({"status": "pending"}, {}, 3, "unjudged", "BASE has not run it"),
        ({}, {"runs": 2}, 3, "unjudged", "NEW has under 3 samples of h2d"),
        ({}, {"runs": 0}, 3, "unjudged", "NEW has no timings of h2d"),
        ({}, {"timing": {"bytes": 7}}, 3, "unjudged", "one h2d is 2048 bytes in BASE, and 7 bytes in NEW"),
        (
            {"checks": [("sum", True)]},
            {"checks": [("sum", None)]},
            3,
            "unjudged",
            "NEW skipped the check sum",
        ),
    ],
)
def test_what_became_of_a_case(stored, before, after, code, listed, detail):
    runs = (stored(case(1), *([] if side is None else [case(2, **side)])) for side in (before, after))
    ended, found = compare(*runs)
    (said,) = details(found, listed)
    assert (ended, said[: len(detail)]) == (code, detail)


DRILL = {"config": {"drill": {"kind": "slow"}}}


@pytest.mark.parametrize(
    ("before", "after", "gap"),
    [
        ({}, {"status": "incomplete"}, "NEW is unfinished"),
        (DRILL, {}, "BASE is a drill, with a planted slow fault"),
        ({}, DRILL, "NEW is a drill, with a planted slow fault"),
    ],
)
def test_some_runs_can_fail_the_gate_but_never_pass_it(stored, before, after, gap):
    base = stored(case(), **before)
    ended = invoke(base, stored(case(), **after))
    assert (ended.exit_code, ended.stdout.splitlines()[0]) == (3, f"UNDECIDED: {gap}")
    code, found = compare(base, stored(case(ms=20), **after))
    assert (code, found["gaps"]) == (1, [gap])


def test_something_must_have_been_compared(stored):
    code, found = compare(stored(case(**WRONG)), stored(case(**WRONG)))
    assert (code, found["gaps"]) == (3, ["no case passed in both runs"])
    untimed = case(9, runs=0)
    code, found = compare(stored(untimed, case(1)), stored(untimed, case(2)))
    assert (code, found["gaps"]) == (3, ["no timing could be compared"])
    assert compare(stored(untimed), stored(untimed))[0] == 0


def test_a_run_that_its_pipeline_newly_failed(stored):
    rejected = {"status": "failed", "findings": [{"kind": "slow_link"}]}
    code, found = compare(stored(case()), stored(case(), **rejected))
    assert (code, found["regressions"]) == (1, ["NEW failed with findings of slow_link"])
    assert compare(stored(case(), **rejected), stored(case(), **rejected))[0] == 0


def test_stages_that_share_an_id_match_by_name_first(stored):
    base = stored(case(ms=40, stage="cold"), case(ms=10, stage="warm"))
    _, found = compare(base, stored(case(ms=20, stage="warm"), case(ms=40, stage="renamed")))
    assert {at["stage"]: at["ratio"] for at in found["timings"]} == pytest.approx({"warm": 2, "renamed": 1})


def test_repeats_are_pooled_and_any_of_them_can_fail(stored):
    base, again = stored(case()), {"repeat": 1, "case_id": "again"}
    _, found = compare(base, stored(case(ms=40, **again), case(ms=10)))
    (timing,) = found["timings"]
    assert (timing["ratio"], timing["new_samples"], found["only_in_new"]) == (pytest.approx(2), 16, [])
    assert compare(base, stored(case(), case(**again, **WRONG)))[0] == 1


def test_an_op_that_takes_another_fabric_is_still_compared(stored):
    base, new = stored(case(timing={"fabric": "ICI"})), stored(case(ms=90, timing={"fabric": "DCN"}))
    assert compare(base, new)[0] == 1


def test_differences_in_set_up(stored):
    def run(jax, libtpus, flags, kind):
        hosts = [
            {
                "host": at,
                "hostname": f"{kind if at else 'head'}-{at}",
                "flags": json.dumps({"XLA_FLAGS": flags}),
            }
            | {"versions": json.dumps({"jax": jax, "libtpu": libtpu, "ray": "2"})}
            for at, libtpu in enumerate(libtpus)
        ]
        devices = [{"device": at, "kind": kind} for at in range(2)]
        return stored(case(), hosts=hosts, devices=devices, versions={"jax": jax}, pod={"accelerator": kind})

    ended = invoke(run("0.10", "11", "--a=1 --b=1", "v5e"), run("0.11", "12", "--a=1 --b=2", "v6e"))
    listed = ended.stdout.split("Differences in set-up\n")[1].split("\n\n")[0]
    assert [line.strip() for line in listed.splitlines()] == [
        "version jax: 0.10 -> 0.11",
        "version libtpu: 1 -> 1 on host 0; 2 on host 1",
        "flag XLA_FLAGS: drops --b=1; adds --b=2",
        "hardware host names: drops v5e-1; adds v6e-1",
        "hardware accelerator: v5e -> v6e",
        "hardware devices: 2 x v5e -> 2 x v6e",
    ]


@pytest.fixture
def nasty(stored):
    broken = case(2, status="error", reason=NASTY, stage="1. x")
    new = stored(case(ms=20, stage=NASTY), broken, hosts=[{"host": 0, "hostname": NASTY}])
    return stored(case(stage=NASTY), case(2)), new


def test_names_stay_text_in_markdown(nasty):
    tokens = MarkdownIt("commonmark").enable("table").parse(invoke(*nasty, "--format", "markdown").stdout)
    kinds = [token.type for token in tokens]
    assert (kinds.count("td_open"), kinds.count("heading_open"), kinds.count("ordered_list_open")) == (
        5,
        3,
        0,
    )
    lines = [token.children for token in tokens[2:] if token.children]  # After the verdict, which is bold.
    assert {piece.type for line in lines for piece in line} == {"text", "code_inline"}
    flat = " ".join(NASTY.replace("\x1b", " ").split())
    assert sum(flat in " ".join("".join(at.content for at in line).split()) for line in lines) == 3
    bare = "".join(piece.content for line in lines for piece in line if piece.type == "text")
    assert [mark for mark in ("www", "http", "@", "#") if mark in bare] == []  # GitHub links these.


def test_names_stay_text_in_the_terminal(nasty):
    said = invoke(*nasty).stdout
    assert ("\x1b" in said, "\n# l" in said, said.count("[bold]")) == (False, False, 3)


def test_hundreds_of_cases_fit_a_terminal(stored):
    base = stored(*(case(size, runs=3) for size in range(1, 201)))
    new = stored(*(case(size, 30 if size == 77 else 10, runs=3) for size in range(1, 151)))
    lines = [line for line in invoke(base, new).stdout.splitlines() if not line.startswith(("BASE:", "NEW:"))]
    assert (len(lines) < 40, max(map(len, lines)) <= 80) == (True, True)
    assert lines[lines.index("Slower (1)") + 3].startswith("copy h2d 77 KiB")
    assert "... and 129 more; --json has them all" in lines


@pytest.mark.parametrize(
    ("new", "options", "cause"),
    [
        ({"platform": "cpu"}, [], "BASE ran on tpu and NEW on cpu"),
        ({}, ["--threshold", "5"], "could be a percentage or a ratio"),
        *(({}, [f"--threshold={at}"], "must be a percentage or a share") for at in ("x", "-1%", "nan", "")),
        ({}, ["--format", "markdwn"], "Did you mean 'markdown'?"),
        ({}, ["--format", "markdown", "--json"], "different formats"),
    ],
)
def test_bad_input(stored, new, options, cause):
    ended = invoke(stored(case()), stored(case(), **new), *options)
    assert (ended.exit_code, ended.stdout, cause in ended.stderr) == (2, "", True)


def test_runs_with_nothing_in_common_are_refused_with_the_cause(stored, tmp_path):
    causes = {
        stored(case(case_id="other", hosts=8)): "no case in common: `hosts` is 4 in BASE, and 8 in NEW",
        stored(case(case_id="other")): "your own code and files",
        stored(status="incomplete", platform=None): "NEW holds none",
        str(tmp_path / "absent"): "absent is not a run",
    }
    for new, cause in causes.items():
        ended = invoke(stored(case()), new)
        assert (ended.exit_code, cause in ended.stderr) == (2, True)


@pytest.mark.processes
def test_a_run_of_format_1_compares_without_jax_or_ray():
    run = ROOT / "tests" / "runs" / "format-1"
    ended = finish([sys.executable, "-X", "importtime", "-m", "xrt", "compare", run, run])
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert (ended.returncode, imported & {"jax", "ray", "pyarrow"}) == (3, {"pyarrow"})
    assert "BASE and NEW are the same run." in ended.stdout
    assert "BASE has under 3 samples of h2d" in ended.stdout
