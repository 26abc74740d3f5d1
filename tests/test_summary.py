import json

import pytest
from support import new_store
from typer.testing import CliRunner

from xrt.cli.main import app
from xrt.results.tables import make_table

STAGE = "[bold]copy[/x] :smile:"

# Three devices, of which the last fails one of its two checks.
CHECKS = [{"device": device, "passed": True} for device in range(3)] + [{"device": 2, "passed": False}]


@pytest.fixture
def run(tmp_path):
    store = new_store(tmp_path)
    case = {"case_id": "a", "stage": STAGE, "params": json.dumps({"size": 2_000_000})}
    store.plan([{**case, "case_id": "b", "stage": "later"}])
    # Device 7 has the worst single sample, and device 3 the worst median.
    milliseconds = {(1, 7): [1, 1, 90], (0, 3): [4, 5, 6], (0, 2): [2, 2, 2]}
    samples = [
        {"host": host, "device": device, "seconds": times[iteration] / 1000}
        for iteration in range(3)
        for (host, device), times in milliseconds.items()
    ]
    tables = {
        "timings": make_table(
            "timings", samples, **case, op="h2d", clock="host", bytes=2_000_000, ideal_seconds=5e-4
        ),
        "checks": make_table("checks", CHECKS, **case),
        "findings": make_table("findings", [{"kind": "wrong_result", "message": "host [1] is wrong"}]),
    }
    store.commit({**case, "status": "failed"}, tables)
    store.finish("failed")
    return str(tmp_path)


def test_figures_worked_by_hand(run):
    shown = json.loads(CliRunner().invoke(app, ["show", run, "--json"]).stdout)
    done, waiting = shown["cases"]
    assert (shown["status"], done["checks"], waiting["status"]) == (
        "failed",
        {"passed": 2, "checked": 3},
        "pending",
    )
    assert done["timings"] == [
        {
            "op": "h2d",
            "clock": "host",
            "fabric": None,
            "hops": None,
            "bytes": 2_000_000,
            "group_size": None,
            "samples": 9,
            "median_seconds": 0.002,
            "gb_per_second": 1.0,
            "bus_gb_per_second": None,
            "share_of_ceiling": 0.25,
            "slowest_peer_host": None,
            "slowest_peer": None,
            "work_unit": None,
            "work_per_second": None,
            "slowest_host": 0,
            "slowest_device": 3,
            "slowest_median_seconds": 0.005,
        }
    ]


def test_the_verdict_leads_and_names_stay_text(run):
    lines = CliRunner().invoke(app, ["show", run]).stdout.splitlines()
    assert lines[0] == "FAILED: 2 cases (1 failed, 1 pending)"
    assert {"wrong_result: host [1] is wrong", STAGE, "1 case not run"} <= set(lines)
    assert "h2d 1.907 MiB failed 2/3 2 ms 1 25% 5 ms 0/3" in [" ".join(line.split()) for line in lines]


def test_a_workloads_rate_its_remarks_and_its_clients(tmp_path):
    store = new_store(tmp_path)
    for client, seconds in [("pjrt", 0.5), ("ifrt", 0.25)]:
        params = json.dumps({"model": f"owner/small@{'a' * 40}", "client": client})
        case = {"case_id": client, "stage": "llama", "params": params, "host": 0, "device": 1}
        samples = [{"op": "prefill", "work": 128}, {"op": "decode", "work": 8}]
        tables = {
            "timings": make_table("timings", samples, **case, seconds=seconds, work_unit="tokens"),
            "checks": make_table(
                "checks", [{"check": "completion", "passed": True, "detail": "Paris"}], **case
            ),
        }
        store.commit({**case, "status": "passed"}, tables)
    lines = [
        " ".join(line.split())
        for line in CliRunner().invoke(app, ["show", str(tmp_path)]).stdout.splitlines()
    ]
    start = lines.index("case status median tokens/s slowest host/dev") + 2
    assert lines[start : start + 6] == [
        "prefill small pjrt passed 500 ms 256 500 ms 0/1",
        "prefill small ifrt passed 250 ms 512 250 ms 0/1",
        "decode small pjrt passed 500 ms 16 500 ms 0/1",
        "decode small ifrt passed 250 ms 32 250 ms 0/1",
        "completion: Paris",
        "",
    ]
