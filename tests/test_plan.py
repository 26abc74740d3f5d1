import json

from support import SMOKE_CASES
from typer.testing import CliRunner

from xrt.cli.main import app
from xrt.stages.case import KINDS, Case
from xrt.stages.checks import CHECKS


def xrt(*arguments):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def plan(*overrides):
    return json.loads(xrt("plan", "smoke", *overrides, "--json"))


def ids(*overrides):
    return [case["id"] for case in plan(*overrides)["cases"]]


def test_a_sweep_is_the_product_of_its_parameters():
    planned = plan("stages={sums: {kind: collective, size: [1KiB, 1MiB], dtype: [bf16, int32]}}")
    assert planned["skipped"] == []
    assert [(case["params"]["size"], case["params"]["dtype"]) for case in planned["cases"]] == [
        (1024, "bfloat16"),
        (1024, "int32"),
        (2**20, "bfloat16"),
        (2**20, "int32"),
    ]
    assert {(case["stage"], case["kind"]) for case in planned["cases"]} == {("sums", "collective")}


def test_ids_ignore_names_spellings_and_hardware():
    plain = ids("stages={collective: {size: 1MiB}}", "pod.hosts=4")
    assert plain == ids(
        "stages={other: {kind: collective, size: 1048576, dtype: f32, runs: 20}}", "pod.hosts=4"
    )
    assert plain == ids("stages={collective: {size: 1MiB}}", "pod.accelerator=v6e", "pod.topology=4x4")


def test_ids_follow_parameters_hosts_and_seed():
    variants = [[], ["seed=1"], ["pod.hosts=3"], ["stages.host_device.runs=6"]]
    assert len({ids(*overrides)[0] for overrides in variants}) == len(variants)
    assert Case("s", "spmd", {}, 2, 0, repeat=0).id != Case("s", "spmd", {}, 2, 0, repeat=1).id


def test_ids_stay_the_same_between_releases():
    assert ids()[0] == "356658e6b575ba58"


def test_memory_follows_the_slice():
    planned = plan("pod.accelerator=7x", "pod.topology=2x2x4", "pod.slices=2")
    assert planned["pod"] == {"hosts": 8, "devices_per_host": 8, "assumed": False}
    first = planned["cases"][0]
    assert (first["device_memory_bytes"], first["host_memory_bytes"]) == (2**20, 16 * 2**20)


def test_the_plan_says_when_it_assumes_a_pod():
    printed = xrt("plan", "smoke")
    assert f"{SMOKE_CASES} cases on 2 hosts of 2 devices" in printed
    assert "assumed" in printed
    assert "assumed" not in xrt("plan", "smoke", "pod.hosts=2")


def test_list_names_everything():
    parameters = [name for kind in KINDS.values() for name in kind.parameters]
    assert {"smoke", *parameters, *CHECKS, *(f"{kind}:" for kind in KINDS)} <= set(xrt("list").split())
