"""Each drill plants a real fault, which the run must find by itself."""

import json

import pytest
from benches import counters, group, typed
from support import XRT, assert_each_row_once, column, finish, last_line, new_store, verdicts

import xrt
from xrt.config.schema import DrillConfig
from xrt.harness.bench import Bench
from xrt.harness.drills import drilled
from xrt.orchestrator.drilling import why_missed
from xrt.results.tables import make_table

FEW = {"size": "64KiB", "runs": 3, "warmup": 0}
STAGES = {"host_device": FEW, "collective": FEW}
EACH_IN_TURN = """
def pipeline(flow):
    flow.run("host_device")
    for turn, kind in enumerate(flow.stages[1:], start=1):
        vars(flow.config.drill).update(kind=kind, stage=kind, times=turn)
        flow.run(kind)
"""


def drills(folder, kinds, *overrides):
    """A config names one drill. This run has a stage for each, which spares a gang for each."""
    (folder / "each.py").write_text(EACH_IN_TURN)
    stages = {"host_device": FEW} | {kind: {"kind": "collective", "repeats": 2, **FEW} for kind in kinds}
    given = f"pipeline={folder}/each.py", f"stages={json.dumps(stages)}", f"out={folder}/run"
    first = f"drill={{kind: {kinds[0]}, host: 1, stage: {kinds[0]}}}"
    run = xrt.run("smoke", [*given, first, "retry.backoff=0", *overrides])
    assert run.drill == kinds[0]
    assert [at["stage"] for at in run.events.to_pylist() if at["name"] == "drill"] == kinds
    return run


@pytest.mark.processes
@pytest.mark.any_jax
def test_each_drill_that_costs_a_gang_is_blamed_and_got_over(tmp_path):
    expected = {
        "kill": ("lost_host", "its process was killed"),
        "freeze": ("hung_host", "its process is stopped"),
        "stall": ("hung_host", "in _strike"),
        "raise": ("crashed_host", "RuntimeError: a drill raised this"),
    }
    run = drills(tmp_path, list(expected), "timeouts.heartbeat=5", "timeouts.stall=8")
    assert (run.status, column(run.cases, "attempt")) == ("passed", [1, 2, 3, 4, 5])
    assert verdicts(run) == [(found, 1) for found, _ in expected.values()]
    for message, (_, words) in zip(column(run.findings, "message"), expected.values(), strict=True):
        assert words in message
    assert_each_row_once(run)


@pytest.mark.processes
@pytest.mark.any_jax
def test_a_wrong_host_fails_the_run_and_is_not_tried_again(tmp_path):
    run = drills(tmp_path, ["corrupt", "diverge"], "pod.hosts=3")
    found = {(at["stage"], at["kind"], at["host"]) for at in run.findings.to_pylist()}
    assert (run.status, found) == ("failed", {("corrupt", "wrong_result", 1), ("diverge", "diverged", 1)})
    assert set(column(run.hosts, "attempt")) == {1}
    for cases in (run.cases, xrt.resume(run.out).cases):
        assert column(cases, "status") == ["passed", "failed", "failed"]


@pytest.mark.processes
@pytest.mark.any_jax
def test_acceptance_measures_a_slow_host_again_and_then_names_it(tmp_path):
    aim = "drill.kind=slow", "drill.host=2", "drill.stage=host_device", "drill.delay=0.5"
    stages = {"host_device": FEW | {"direction": "h2d"}}
    ended = finish(
        [*XRT, "run", "accept", "pod.hosts=3", f"stages={json.dumps(stages)}", f"out={tmp_path}", *aim]
    )
    run, outcome = xrt.load_run(tmp_path), last_line(ended.stdout)
    assert (ended.returncode, verdicts(run), column(run.cases, "repeat")) == (
        1,
        [("slow_host", 2)],
        [0, 1, 2],
    )
    assert (outcome["status"], outcome["drill"]) == ("failed", "slow")
    assert outcome["conclusion"].startswith("Rejected: host 2 runs h2d at ")
    assert "DRILL: this run had a `slow` fault planted on host 2." in ended.stdout
    with pytest.raises(xrt.InputError, match="was a drill"):
        xrt.run("accept", [f"accept.baseline={tmp_path}"])


@pytest.mark.processes
@pytest.mark.any_jax
def test_the_shipped_acceptance_runs_whole_and_does_not_judge_two_hosts(tmp_path):
    run = xrt.run("accept", ["stages.soak.duration=1", f"out={tmp_path}/first"])
    assert (run.status, set(verdicts(run))) == ("passed", {("too_few_peers", None)})
    kinds = {"host_device", "memory", "matmul", "link", "collective", "spmd", "soak"}
    assert set(column(run.cases, "kind")) == kinds
    assert "too few peers to judge speed" in run.conclusion

    standard = f"accept={{baseline: {run.out}, floors: {{h2d: 1e9, DCN: 1}}}}"
    held = xrt.run("accept", [f"stages={json.dumps(STAGES)}", standard, f"out={tmp_path}/second"])
    assert (held.status, {kind for kind, _ in verdicts(held)}) == (
        "failed",
        {"too_few_peers", "no_baseline", "slow_pod", "unmeasured"},
    )


@pytest.mark.parametrize("stage", ["host_device", "collective", "matmul", "spmd"])
def test_a_corrupt_drill_strikes_its_device_alone_and_at_its_rate(stage):
    params = {"spmd": {"check": "psum"}, "matmul": {"m": 8, "k": 8, "n": 8}}.get(stage, {"size": 4096})
    made = typed(stage, **params, **({"direction": "d2h"} if stage == "host_device" else {}))
    for rate, expected in ((1, [1]), (1e-12, [])):
        run = drilled(DrillConfig("corrupt", device=1, rate=rate), type(made), made.run)
        measured = Bench(xrt.get_client("pjrt"), group(), 0, {}).measure(run)
        failed = sorted({row["device"] for row in measured.checks if not row["passed"]})
        assert (failed, "drill_flips" in counters(measured)) == (expected, bool(expected))


def test_a_drill_that_flipped_no_bit_says_so(tmp_path):
    store, drill = new_store(tmp_path), DrillConfig("corrupt", rate=1e-6)
    store.describe(drill_strikes=1)
    case = {"stage": "s", "case_id": "c", "status": "passed"}
    store.commit(case, {})
    assert why_missed(drill, store) == "at a drill.rate of 1e-06, the drill flipped no bit"
    store.commit(case, {"metrics": make_table("metrics", [{"name": "drill_flips", "value": 1}])})
    assert why_missed(drill, store) is None


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["drill.host=1"], "drill.kind is not set"),
        (["drill.kind=melt"], "unknown drill 'melt'"),
        (["drill.kind=kill", "drill.host=2"], "the pod has 2 hosts"),
        (["drill.kind=kill", "drill.stage=colective"], "collective"),
        (["drill.kind=diverge", "drill.stage=host_device"], "runs no compiled program"),
        (["drill.kind=slow", "drill.stage=spmd"], "takes no timed samples"),
        (["drill.kind=corrupt", "drill.device=4"], "the pod has 4 devices"),
        (["drill.kind=corrupt", "drill.device=1", "drill.host=1"], "device 1 is on host 0"),
        (["drill.kind=corrupt", "drill.rate=0"], "drill.rate: expected a share above 0"),
        (["drill.kind=corrupt", "drill.rate=5"], "drill.rate: expected a share above 0"),
        (["drill.kind=kill", "drill.device=1"], "are for a corrupt drill"),
        (["retry.lost_hosts=-1"], "retry.lost_hosts"),
        (["accept.tolerance=10"], "between 0 and 1"),
        (["accept.floors={h2dd: 3}"], "h2d"),
        (["accept.baseline=/no/such/run"], "accept.baseline: /no/such/run is not a run"),
    ],
)
def test_what_could_not_work_is_refused_before_any_host_starts(tmp_path, overrides, expected):
    with pytest.raises(xrt.InputError, match=expected):
        xrt.run("smoke", [*overrides, f"out={tmp_path}/run"])
    assert not (tmp_path / "run").exists()
