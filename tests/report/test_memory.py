"""The summary and the page hold only a few small rows for each case, however many devices the pod has."""

import json
import sys

import generated_run
import pytest
from support import finish

import xrt
from xrt.analysis import spool
from xrt.api import _reported
from xrt.report.page import document, maps, timeline
from xrt.report.summary import summarize
from xrt.results import run as reader
from xrt.results.store import RunStore
from xrt.results.tables import make_table

pytestmark = pytest.mark.any_jax

# The fixed budgets are made small, so that both runs fill them. Plotly's script would hide the other peaks.
MEASURE = """
import json, sys, tracemalloc, pyarrow, xrt
from xrt.analysis import digest
from xrt.report.page import document, maps, timeline
from xrt.report.summary import summarize
from xrt.results import run
digest._THREADS, run._PARTS_A_BATCH, timeline._MOST_BARS = 1, 1, 200
maps._CELLS_A_PANEL = maps._CELLS_IN_MEMORY = 2**14
document._rendered = lambda *given, **named: b""
tracemalloc.start()
document.page(stored := xrt.load_run(sys.argv[1]))
summarize(stored)
print(json.dumps([tracemalloc.get_traced_memory()[1], pyarrow.default_memory_pool().max_memory()]))
"""


def generated(folder, hosts, cases):
    generator = generated_run.Generator(folder, hosts)
    for number in range(cases):
        generator.transfer(4096 * (1 + number), runs=1)
    generator.finish()
    return folder


@pytest.mark.processes
def test_a_further_case_costs_less_than_one_number_for_each_device(tmp_path, monkeypatch):
    hosts, per_host, few, many = 256, 32, 8, 40
    monkeypatch.setattr(generated_run, "PER_HOST", per_host)
    peaks = []
    for cases in (few, many):
        ended = finish([sys.executable, "-c", MEASURE, str(generated(tmp_path / str(cases), hosts, cases))])
        assert ended.returncode == 0, ended.stderr
        peaks.append(json.loads(ended.stdout))
    for before, after in zip(*peaks, strict=True):  # Python's and NumPy's memory, and then Arrow's.
        assert (after - before) / (many - few) < 4 * hosts * per_host


def test_the_page_is_the_same_however_little_is_held_at_once(tmp_path, monkeypatch):
    folder = generated(tmp_path, hosts=6, cases=11)
    with RunStore.reopen(str(folder)) as store:
        for name in "abc":
            case = {"stage": "spmd", "case_id": name, "hosts": 6}
            rows = [{"host": at, "device": 4 * at, "passed": at < 4, "max_error": at} for at in range(6)]
            checks = make_table("checks", rows, **case, check="psum", detail=f"off in {name}")
            store.commit(case | {"kind": "spmd", "params": "{}", "status": "failed"}, {"checks": checks})
    whole = document.page(xrt.load_run(folder))
    assert b"Failures (3)" in whole
    monkeypatch.setattr(reader, "_PARTS_A_BATCH", 1)
    monkeypatch.setattr(maps, "_CELLS_IN_MEMORY", 50)
    monkeypatch.setattr(spool, "_BYTES_IN_MEMORY", 1)
    assert document.page(xrt.load_run(folder)) == whole


def test_bars_merged_as_they_arrive_are_those_merged_at_the_end(monkeypatch):
    monkeypatch.setattr(timeline, "_MOST_BARS", 12)
    starts = [number**1.5 for number in range(60)]
    cases = [[timeline._Bar(host, at, at + 0.5, "case") for host in range(3)] for at in starts]
    gradual, at_once = timeline._Bars(starts[-1]), timeline._Bars(starts[-1])
    for bars in cases:
        gradual.add("stage", bars)
    gradual.merge()
    at_once.add("stage", [bar for bars in cases for bar in bars])
    assert (gradual.gap, gradual.stages) == (at_once.gap, at_once.stages)
    assert sum(bar.cases for bar in gradual.stages["stage"]) == 180


def test_without_a_temporary_folder_only_the_page_is_lost(tmp_path, monkeypatch):
    run = xrt.load_run(generated(tmp_path / "run", hosts=2, cases=2))
    monkeypatch.setattr(spool, "_BYTES_IN_MEMORY", 1)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    assert _reported(run).startswith("No report: cannot write a temporary file")
    assert len(summarize(run)["cases"]) == 2
