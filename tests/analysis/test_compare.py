"""`xrt compare` on stored runs: verdicts, exit codes and the three formats."""

import itertools
import json
import shutil
import sys

import pytest
from markdown_it import MarkdownIt
from stored_sides import case, store, store_rounds
from support import ROOT, finish
from typer.testing import CliRunner

from xrt.cli.main import app

pytestmark = pytest.mark.any_jax


NASTY = "a|b `c` ``d <img src=x> [e](http://f.g) www.h.com *i* _j_ &amp; \\| @k #1 [bold]\n# l\x1b[2J"


@pytest.fixture
def stored(tmp_path):
    numbers = itertools.count()
    return lambda *cases, **about: store(tmp_path / f"run{next(numbers)}", *cases, **about)


@pytest.fixture
def several(tmp_path):
    """A folder with a run for each of those times."""

    def folder(name, *times, **about):
        for at, ms in enumerate(times):
            store(tmp_path / name / str(at), case(ms=ms), **about)
        return str(tmp_path / name)

    return folder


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
    assert (code, [at["verdict"] for at in found["timings"]]) == (1, ["inconclusive", "slower", "faster"])
    lines = [" ".join(line.split()) for line in invoke(base, new).stdout.splitlines()]
    assert lines[0] == "REGRESSION: 1 of 3 timings got slower"
    # The samples are all equal, which leaves the 15% by which two runs on a TPU may drift.
    assert lines[lines.index("Slower (1)") + 3] == "copy h2d 2 KiB 10 ms 20 ms 2.00 1.74 to 2.30"
    assert not any("CPU" in line for line in lines)
    assert invoke(base, new, "--format", "json").stdout == invoke(base, new, "--json").stdout


@pytest.mark.parametrize(("margin", "code"), [("19%", 1), ("0.19", 1), ("21%", 0), ("0.21", 0)])
def test_the_margin(stored, margin, code):
    assert compare(stored(case()), stored(case(ms=12)), "--margin", margin)[0] == code


@pytest.mark.parametrize("form", ["terminal", "markdown"])
def test_what_drift_could_explain_is_inconclusive_with_the_command_that_settles_it(stored, form):
    base = stored(case(), platform="cpu", config={"pod": {"flags": []}})
    new = stored(case(ms=20), platform="cpu", config={"pod": {"flags": ["fast"], "env": {"A": "b c"}}})
    ended = invoke(base, new, "--format", form)
    said = " ".join(ended.stdout.split())
    assert (ended.exit_code, said.strip("*").startswith("INCONCLUSIVE")) == (0, True)
    assert f"""xrt ab {base} --b 'pod.flags=["fast"]' --b 'pod.env.A=b c'""" in said
    assert "the timings say nothing about TPU hardware" in said


def test_the_command_asks_for_interpreters_and_there_is_none_for_other_hardware(stored):
    def run(jax, **pod):
        return stored(
            case(), hosts=[{"host": 0, "versions": json.dumps({"jax": jax, "jaxlib": jax})}], pod=pod
        )

    command = compare(run("0.10"), run("0.12"))[1]["to_settle"]
    assert command.endswith("--a pod.python=PYTHON_WITH_JAX_0.10 --b pod.python=PYTHON_WITH_JAX_0.12")
    said = " ".join(invoke(run("0.10"), run("0.10", accelerator="v6e")).stdout.split())
    assert ("xrt ab" in said, "store five runs of each" in said) == (False, True)


STEADY, WILD = [10, 10.1, 9.9, 10.05, 9.95], [10, 20, 5, 14, 7]


@pytest.mark.parametrize(
    ("platform", "times", "factor", "verdict"),
    [
        ("tpu", STEADY, 1, "same"),
        ("tpu", STEADY, 1.08, "slower"),
        ("tpu", STEADY, 0.9, "faster"),
        ("tpu", WILD, 1.5, "inconclusive"),  # More than the assumed drift, and less than these runs show.
        ("cpu", STEADY, 2, "slower"),
        ("cpu", STEADY, 1.3, "inconclusive"),  # Steady runs in a row say nothing of the next hour.
    ],
)
def test_several_runs_a_side_teach_it_their_spread(several, platform, times, factor, verdict):
    base = several("base", *times, platform=platform)
    code, found = compare(base, several("new", *(at * factor for at in times), platform=platform))
    (timing,) = found["timings"]
    assert (code, timing["verdict"], timing["ratio"]) == (verdict == "slower", verdict, pytest.approx(factor))


def test_runs_may_be_named_one_by_one_and_each_counts_once(several, tmp_path):
    base, new = several("base", *STEADY), several("new", 11, 11.1)
    shutil.copytree(f"{base}/0", f"{base}/copy")
    (tmp_path / "base" / "notes.txt").touch()
    _, found = compare(base, "--base", f"{base}/1", "--new", f"{new}/0", "--new", f"{new}/1")
    assert [len(found[side]["runs"]) for side in ("base", "new")] == [5, 2]
    _, found = compare(base, f"{base}/4")
    assert [len(found[side]["runs"]) for side in ("base", "new")] == [4, 1]


def test_a_failure_that_base_had_only_now_and_then_is_new(stored):
    base = ["--base", stored(case(1), case(2)), "--base", stored(case(1), case(2, **WRONG))]
    code, found = compare(*base, "--new", stored(case(1), case(2, **WRONG)))
    assert (code, len(found["newly_failing"])) == (1, 1)


def test_what_one_new_run_of_several_skipped_is_not_judged(stored):
    checked, unchecked = ({"checks": [("sum", passed)]} for passed in (True, None))
    base = ["--base", stored(case(status="error")), "--base", stored(case(**checked))]
    for later in (SKIPPED, unchecked):
        code, found = compare(*base, "--new", stored(case(**checked)), "--new", stored(case(**later)))
        assert (code, details(found, "unjudged")[0].startswith("NEW skipped")) == (3, True)


def test_a_folder_may_also_hold_drills_and_runs_of_ab(several, tmp_path):
    base = several("base", *STEADY)
    store(f"{base}/drill", case(ms=99), **DRILL)
    store_rounds(f"{base}/ab", 1, lambda at: [case()], lambda at: [case()])
    ended = invoke(base, f"{base}/4", "--json")
    assert (
        ended.exit_code,
        ended.stderr.count("Left out"),
        len(json.loads(ended.stdout)["base"]["runs"]),
    ) == (0, 2, 4)


def test_one_slow_host_is_named(stored):
    ended = invoke(stored(case()), stored(case(slow_host=2)), "--format", "markdown")
    assert ended.exit_code == 1
    assert "| copy h2d 1 KiB, on host 2 | 10 ms | 20 ms | 2.00 |" in ended.stdout


def test_a_host_that_sends_slowly_is_named_and_its_receivers_are_not(stored):
    def links(slow):
        row, tables = case()
        samples = [
            at | {"peer": peer, "peer_host": peer, "seconds": 0.01 * (1 + (peer == slow))}
            for at in tables["timings"]
            for peer in range(4)
            if peer != at["host"]
        ]
        return stored((row, {"timings": samples}))

    (timing,) = compare(links(None), links(3))[1]["timings"]
    assert (timing["verdict"], timing["slow_hosts"]) == ("slower", [{"host": 3, "is_sending": True}])


def test_a_case_is_still_found_after_its_code_was_edited(stored):
    base, new = (
        stored(case(ms=ms, case_id=code, sources_digest=code)) for ms, code in ((10, "old"), (20, "new"))
    )
    ended = invoke(base, new)
    assert (ended.exit_code, "code and files of copy: old -> new" in ended.stdout) == (1, True)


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
        ({}, {"timing": {"bytes": 7}}, 3, "unjudged", "one h2d is 2048 bytes in one run, and 7 bytes in"),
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
    assert (code, found["gaps"]) == (3, ["no case passed on both sides"])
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
    assert (timing["ratio"], found["only_in_new"]) == (pytest.approx(2), [])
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
        ({"platform": "cpu"}, [], "run1 on cpu, so they are not comparable"),
        ({}, ["--margin", "5"], "could be a percentage or a ratio"),
        *(({}, [f"--margin={at}"], "expected a percentage or a share") for at in ("x", "-1%", "nan", "")),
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
        store_rounds(tmp_path / "ab", 1, lambda at: [case()], lambda at: [case()]): "is a run of `xrt ab`",
        str(ROOT / "conf"): "is not a run, and no folder directly inside it is one",
        stored(status="incomplete", platform=None): "NEW holds no case",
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
