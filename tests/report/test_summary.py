import json

import numpy as np
import pyarrow as pa
import pytest
from generated_run import generate
from hypothesis import given, settings
from hypothesis import strategies as st
from stored_runs import traits
from support import new_store
from typer.testing import CliRunner

import xrt
from xrt.analysis.digest import digest, series_of
from xrt.analysis.grouping import Groups
from xrt.cli.main import app
from xrt.report import text
from xrt.results.tables import make_table

pytestmark = pytest.mark.any_jax

STAGE = "[bold]copy[/x] :smile:"

# Three devices, of which the last fails one of its two checks.
CHECKS = [{"device": device, "passed": True} for device in range(3)] + [{"device": 2, "passed": False}]


@pytest.fixture
def run(tmp_path):
    store = new_store(tmp_path)
    case = {"case_id": "a", "stage": STAGE, "params": json.dumps({"size": 2_000_000}), "traits": traits()}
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
            "p25_seconds": 0.002,
            "p75_seconds": 0.005,
            "spread": 1.5,
            "gb_per_second": 1.0,
            "bus_gb_per_second": None,
            "share_of_ceiling": 0.25,
            "slowest_peer_host": None,
            "slowest_peer": None,
            "work_unit": None,
            "collective": None,
            "work_per_second": None,
            "slowest_host": 0,
            "slowest_device": 3,
            "slowest_median_seconds": 0.005,
            **dict.fromkeys(["premapped", "published", "longest_wait_seconds", "last_host", "last_device"]),
        }
    ]


def test_the_verdict_leads_and_names_stay_text(run):
    lines = CliRunner().invoke(app, ["show", run]).stdout.splitlines()
    assert lines[0] == "FAILED: 2 cases (1 failed, 1 pending)"
    assert {"wrong_result: host [1] is wrong", STAGE, "1 case not run"} <= set(lines)
    assert "h2d 1.907 MiB failed 2/3 2 ms 150% 1 25% 5 ms 0/3" in [" ".join(line.split()) for line in lines]


def test_a_workloads_rate_its_remarks_and_its_clients(tmp_path):
    store = new_store(tmp_path)
    for client, seconds in [("pjrt", 0.5), ("ifrt", 0.25)]:
        params = json.dumps({"model": f"owner/small@{'a' * 40}", "client": client})
        case = {"case_id": client, "stage": "llama", "params": params, "host": 0, "device": 1}
        case["traits"] = traits("llama_decode")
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
    start = lines.index("case median spread tokens/s slowest host/dev") + 2
    assert lines[start : start + 6] == [
        "prefill small pjrt 500 ms - 256 500 ms 0/1",
        "prefill small ifrt 250 ms - 512 250 ms 0/1",
        "decode small pjrt 500 ms - 16 500 ms 0/1",
        "decode small ifrt 250 ms - 32 250 ms 0/1",
        "completion: Paris",
        "",
    ]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return str(generate(tmp_path_factory.mktemp("large"), hosts=256, runs=2))


def test_256_hosts_fit_80_columns_and_no_figure_wraps(large):
    lines = CliRunner().invoke(app, ["show", large]).stdout.splitlines()
    assert lines[2] == "slow_host: host 37 is slow"
    assert max(len(line) for line in lines if not line.startswith("Results")) <= 80
    transfers = [line.split() for line in lines if line.startswith(("h2d", "d2h"))]
    assert len(transfers) == 160
    assert {row[-1].partition("/")[0] for row in transfers} == {"37"}
    assert lines[-3].endswith("255/1020 to 1/4")


@pytest.mark.parametrize("columns", [80, 200])
def test_a_name_too_long_for_its_row_gets_a_line(capsys, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    text.print_grid(["case", "median"], [["x" * 78, "1 ms"], ["short", "20 ms"]], text.console())
    rows = capsys.readouterr().out.splitlines()[2:]
    beside = [f"{'x' * 78}    1 ms", f"{'short':78}   20 ms"]
    assert rows == (["x" * 78, "    1 ms", "short", "   20 ms"] if columns == 80 else beside)


@settings(deadline=None)
@given(st.lists(st.tuples(st.none() | st.integers(0, 3), st.floats(1e-9, 1e3)), max_size=60))
def test_the_quantiles_of_groups_are_numpys(rows):
    keys, values = [key for key, _ in rows], np.array([value for _, value in rows])
    groups = Groups(pa.table({"key": pa.array(keys, pa.int32())}), ["key"])
    assert groups.keys["key"].to_pylist() == list(dict.fromkeys(keys))
    shares = [0, 0.25, 0.5, 1]
    for key, found in zip(dict.fromkeys(keys), groups.quantiles(values, shares).T, strict=True):
        assert found == pytest.approx(np.quantile(values[[at == key for at in keys]], shares))


def test_a_run_read_in_batches_has_the_figures_of_one_read_whole(large):
    run = xrt.load_run(large)
    assert len(list(run._batches("timings"))) > 1
    assert [at.summary for at in digest(run)] == [at.summary for at in series_of(run.timings)]
