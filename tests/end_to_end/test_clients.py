"""conf/clients.yaml on two real hosts."""

import json
import re

import pytest
from benches import group, typed
from support import XRT, finish

import xrt
from xrt.harness.bench import Bench
from xrt.stages import resnet50
from xrt.stages.models import resnet, weights

pytestmark = pytest.mark.any_jax

EXACT = "stages.resnet50.dtype=float32"  # Which has the tighter check.
# The whole ResNet takes long to compile, so it runs once. test_resnet.py compares the clients on a part.
SHORT = [f"stages.resnet50.{setting}" for setting in ("image_size=32", "runs=1", "warmup=0", "client=ifrt")]


@pytest.fixture(scope="module")
def ran(processes, tmp_path_factory):
    out = tmp_path_factory.mktemp("clients") / "run"
    process = finish([*XRT, "run", "clients", f"out={out}", "pod.process_ids=[1,0]", *SHORT, EXACT])
    assert process.returncode == 0, process.stdout + process.stderr
    return xrt.load_run(out), process.stdout


def metrics(run, stage, client):
    cases = [row for row in run.cases.to_pylist() if json.loads(row["params"])["client"] == client]
    ids = [case["case_id"] for case in cases if case["stage"] == stage]
    return {
        (row["host"], row["name"]): row["value"] for row in run.metrics.to_pylist() if row["case_id"] in ids
    }


def test_the_clients_stand_side_by_side(ran):
    assert re.findall(r"(\S+)\s+[\d.]+ [um]?s +(?:<?\d+%|-) ", ran[1]) == [
        *["pjrt", "ifrt"] * 4,
        *["empty", "host", "device"] * 2,
        "train_step",
        *["pjrt", "ifrt"] * 2,
    ]
    assert all(unit in ran[1] for unit in ("calls/s", "images/s", "tokens/s"))


def test_the_clients_count_alike_and_the_second_compiles_nothing(ran):
    pjrt, ifrt = (
        {
            key: value
            for key, value in metrics(ran[0], "llama_decode", client).items()
            if not key[1].endswith(("_seconds", "_page_faults"))
        }
        for client in ("pjrt", "ifrt")
    )
    for host in (0, 1):
        assert ifrt[host, "compiles"] == 0 < pjrt[host, "compiles"]
        pjrt[host, "cache_hits"] += pjrt[host, "compiles"]
        pjrt[host, "compiles"] = 0
    assert pjrt == ifrt


@pytest.mark.parametrize("stage", ["resnet50", "llama_decode"])
@pytest.mark.parametrize("host", [0, 1])
def test_a_timed_step_makes_no_copy_and_no_compile(ran, stage, host):
    counted = metrics(ran[0], stage, "ifrt")
    assert counted[host, "timed_executions"] > 0
    steady = ("timed_copies", "timed_transfers_in", "timed_transfers_out", "timed_compiles", "live_handles")
    assert [counted[host, name] for name in steady] == [0] * 5


def test_the_first_loss_on_two_hosts_is_that_of_one_device(ran, monkeypatch):
    counted = metrics(ran[0], "resnet50", "ifrt")
    assert counted[0, "parameters"] == 25_557_032 == weights.parameter_count(resnet.tensors())
    bench = Bench(xrt.get_client(), group((0,)), 0, {})
    monkeypatch.setattr(bench, "compile", lambda program: None)  # The forward pass is enough.
    alone = resnet50.Training(typed("resnet50", batch=8, image_size=32, dtype="float32"), bench)
    loss, *_ = alone.on_one_device()
    assert counted[0, "first_loss"] == counted[1, "first_loss"] == pytest.approx(loss, rel=1e-5)
