import csv
import itertools
import json
import shutil
import time
from collections import defaultdict
from xml.etree import ElementTree

import numpy as np
import pytest
from generated_run import generate
from stored_runs import FORMAT_1, ODD, ODD_AS_SHOWN, with_odd_names
from support import ROOT, column, new_store, on_host
from typer.testing import CliRunner

import xrt
from xrt.cli.main import app
from xrt.pod import clocks
from xrt.pod.gang import Gang
from xrt.report import perfetto
from xrt.report.spreadsheet import COLUMNS
from xrt.results.store import RunStore

pytestmark = pytest.mark.any_jax

AN_HOUR = 3600
NOTING = """
def pipeline(flow):
    for stage in flow.stages:
        flow.run(stage)
    for message in ("first", "second"):
        flow.note("odd", message, host=1)
"""


def exported(run, form, tmp_path):
    ended = CliRunner().invoke(app, ["export", str(run), "--format", form, "--to", str(tmp_path / form)])
    assert ended.exit_code == 0, ended.output
    return tmp_path / form, ended.stdout


def csv_rows(run, tmp_path):
    with exported(run, "csv", tmp_path)[0].open(newline="") as file:
        return list(csv.DictReader(file))


def tracks(run, tmp_path):
    """The events of each process and thread, by their names."""
    events = json.loads(exported(run, "perfetto", tmp_path)[0].read_text())["traceEvents"]
    names = {(at["pid"], at.get("tid")): at["args"]["name"] for at in events if at["name"].endswith("_name")}
    found = defaultdict(list)
    for event in events:
        if event["ph"] != "M":
            found[names[event["pid"], None].partition(" (")[0], names[event["pid"], event["tid"]]].append(
                event
            )
    return found


@pytest.fixture(scope="module")
def skewed(processes, tmp_path_factory):
    """A real run in which host 1's clock is an hour ahead."""

    def wind_on():
        real = time.time
        time.time = lambda: real() + AN_HOUR

    def before_clocks_are_read(gang, real=Gang.await_chips):
        real(gang)
        on_host(gang, 1, wind_on)

    stages = {
        "host_device": {"size": "1MiB", "direction": "both", "runs": 4},
        "collective": {"op": "all_reduce", "size": "4KiB", "runs": 4},
        "link": {"size": "4KiB", "pairs": "0-1", "runs": 4},
        "spmd": {"check": "psum"},
        "huge": {"kind": "memory", "op": "copy", "size": "1TiB"},
    }
    pipeline = tmp_path_factory.mktemp("pipeline") / "noting.py"
    pipeline.write_text(NOTING)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gang, "await_chips", before_clocks_are_read)
        out = tmp_path_factory.mktemp("skewed")
        run = xrt.run("smoke", [f"stages={json.dumps(stages)}", f"pipeline={pipeline}", f"out={out}"])
    assert run.passed
    return run


def test_a_hosts_clock_offset_is_measured(skewed):
    first, second = skewed.hosts.to_pylist()
    assert first["clock_offset_seconds"] == 0
    assert abs(second["clock_offset_seconds"] - AN_HOUR) <= second["clock_error_seconds"]


def test_the_offsets_of_many_hosts_are_read_a_few_at_a_time():
    asked = []

    def read(hosts):
        asked.append(len(hosts))
        return {host: time.time() - 100 * host for host in hosts}

    found = clocks.offsets(range(20), read)
    assert max(asked) == 8
    assert all(
        abs(found[host].seconds + 100 * host) <= found[host].error_seconds + 1e-6 for host in range(20)
    )


def test_every_sample_lies_within_its_case_on_one_timeline(skewed, tmp_path):
    assert np.ptp(skewed.timings["start"].to_numpy()) > AN_HOUR - 600
    found, slack = tracks(skewed.out, tmp_path), 1e6 * max(column(skewed.hosts, "clock_error_seconds"))
    cases = {span["name"]: span for span in found["driver", "run"]}
    samples = [
        event for (_, track), events in found.items() if track.startswith("device") for event in events
    ]
    assert len(samples) == skewed.timings.num_rows
    for sample in samples:
        case = cases[sample["args"]["case"]]
        assert case["ts"] - slack <= sample["ts"] <= case["ts"] + case["dur"] + slack - sample["dur"]
    assert [span["name"] for span in found["host 1", "cases"]][-1] == "spmd psum"


def test_the_slices_of_a_devices_track_never_overlap(skewed, tmp_path):
    found = tracks(skewed.out, tmp_path)
    assert {("host 1", "device 3 h2d"), ("host 1", "device 3 d2h")} <= found.keys()
    for events in (found[key] for key in found if key[1].startswith("device")):
        assert all(first["ts"] + first["dur"] <= second["ts"] for first, second in itertools.pairwise(events))


def test_a_run_with_too_many_samples_keeps_its_spans_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(perfetto, "MOST_SAMPLES", 1000)
    run = generate(tmp_path / "run", hosts=4, runs=2)
    assert "samples, which exceed the limit of 1,000" in exported(run, "perfetto", tmp_path)[1]
    assert {track for _, track in tracks(run, tmp_path)} == {"run", "cases"}


def test_a_run_without_offsets_says_so(tmp_path):
    assert "holds no clock offsets" in exported(FORMAT_1, "perfetto", tmp_path)[1]


def test_a_run_that_an_older_xrt_began_says_that_it_lacks_some(tmp_path):
    with RunStore.reopen(str(shutil.copytree(FORMAT_1, tmp_path / "run"))) as store:
        store.append("hosts", [{"host": 0, "hostname": "h", "clock_offset_seconds": 0}])
    assert "except in attempts that stored no offsets" in exported(tmp_path / "run", "perfetto", tmp_path)[1]


def test_what_a_pipeline_finds_is_on_the_timeline(skewed, tmp_path):
    incidents = tracks(skewed.out, tmp_path)["host 1", "incidents"]
    assert [(at["name"], at["args"]["message"]) for at in incidents] == [("odd", "first"), ("odd", "second")]


def test_a_csv_row_has_its_own_devices_figures(skewed, tmp_path):
    samples = defaultdict(list)
    for at in skewed.timings.to_pylist():
        samples[at["stage"], at["op"], at["device"]].append(at)
    timed = [row for row in csv_rows(skewed.out, tmp_path) if row["op"]]
    assert len(timed) == len(samples) == 4 * 2 + 4 + 1
    for row in timed:
        own = samples[row["stage"], row["op"], int(row["device"])]
        seconds = np.quantile([at["seconds"] for at in own], [0, 0.25, 0.5, 0.75, 1])
        assert [
            float(row[f"{at}_seconds"]) for at in ("min", "p25", "median", "p75", "max")
        ] == pytest.approx(seconds)
        assert float(row["gb_per_second"]) == pytest.approx(own[0]["bytes"] / seconds[2] / 1e9)
        assert float(row["share_of_ceiling"]) == pytest.approx(own[0]["ideal_seconds"] / seconds[2])
        assert (int(row["host"]), row["checks_passed"], row["platform"]) == (own[0]["host"], "true", "cpu")
        if row["op"] == "all_reduce":
            assert float(row["bus_gb_per_second"]) == pytest.approx(1.5 * float(row["gb_per_second"]))


def test_the_csv_leaves_no_case_out(skewed, tmp_path):
    rows = [(row["stage"], row["status"], row["device"]) for row in csv_rows(skewed.out, tmp_path)]
    assert rows[-5:] == [*(("spmd", "passed", str(device)) for device in range(4)), ("huge", "skipped", "")]


def test_the_csv_of_an_empty_run_has_the_documented_header(tmp_path):
    new_store(tmp_path / "run").close()
    with exported(tmp_path / "run", "csv", tmp_path)[0].open() as file:
        assert list(csv.reader(file)) == [COLUMNS.names]
    manual = (ROOT / "docs" / "reports.md").read_text()
    assert [name for name in COLUMNS.names if f"`{name}`" not in manual] == []


def test_names_stay_text_in_every_format(tmp_path):
    run = with_odd_names(tmp_path / "run")
    row = csv_rows(run, tmp_path)[-1]
    assert {row[name] for name in ("stage", "client", "hostname", "reason")} == {f"'{ODD_AS_SHOWN}"}
    assert row["checks_passed"] == "false"
    assert tracks(run, tmp_path)["host 0", "incidents"][0]["name"] == ODD
    suites = ElementTree.parse(exported(run, "junit", tmp_path)[0]).getroot()
    assert suites[1].get("name") == ODD_AS_SHOWN
