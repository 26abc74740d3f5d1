import json

import pytest
from support import XRT, finish, last_line

import xrt
from xrt.config.load import load_config
from xrt.config.shipped import named_pipelines
from xrt.orchestrator.pipelines import loaded_pipeline


def contact(folder, *overrides):
    ended = finish([*XRT, "run", "first_contact", f"out={folder}", *overrides])
    lines = xrt.load_run(folder).conclusion.splitlines()[1:]
    return ended, {line[14:].partition(":")[0]: line[:14].strip() for line in lines}


@pytest.mark.processes
@pytest.mark.any_jax
def test_every_assumption_is_tried_and_the_kill_comes_last(tmp_path):
    ended, outcomes = contact(tmp_path)
    assert ended.returncode == 0, ended.stdout
    assert outcomes == dict.fromkeys(load_config("first_contact").stages, "held") | {"slices": "not tried"}
    assert "confirms nothing about a TPU" in last_line(ended.stdout)["conclusion"]
    run = xrt.load_run(tmp_path)
    assert [(at["kind"], at["stage"]) for at in run.findings.to_pylist()] == [("lost_host", "restart")]
    assert {at["stage"] for at in run.timings.to_pylist() if at["clock"] == "device"} == {"traces"}
    assert {at["hosts"] for at in run.cases.to_pylist() if at["stage"] == "sub_meshes"} == {1, 2}


@pytest.mark.processes
@pytest.mark.parametrize(
    "fault", [["drill.kind=corrupt"], ["drill.kind=stall", "drill.times=9", "timeouts.stall=8"]]
)
@pytest.mark.any_jax
def test_an_assumption_that_fails_is_named_and_the_rest_go_on(tmp_path, fault):
    stages = load_config("first_contact").stages
    few = json.dumps({name: stages[name] for name in ("pinned", "traces", "restart")})
    ended, outcomes = contact(tmp_path, f"stages={few}", "drill.stage=pinned", "pod.hosts=1", *fault)
    assert (ended.returncode, outcomes) == (1, {"pinned": "FAILED", "traces": "held", "restart": "not tried"})


def test_what_passes_without_showing_its_assumption():
    passed, sample = [{"status": "passed", "hosts": 1}], {"device": 0, "clock": "host", "ideal_seconds": None}
    with loaded_pipeline(named_pipelines()["first_contact"]) as pipeline:
        outcome_of = pipeline.run.__globals__["outcome_of"]
    assert outcome_of("traces", passed, [sample]) == ("FAILED", "1 of 1 devices have none")
    assert outcome_of("ceilings", passed, [sample])[0] == "FAILED"
    assert {outcome_of(stage, passed, [])[0] for stage in ("sub_meshes", "memory_limit")} == {"not tried"}
