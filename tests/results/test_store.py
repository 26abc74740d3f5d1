import json
import shutil
import sys

import pyarrow.parquet as pq
import pytest
from stored_runs import FORMAT_1
from support import column, finish, new_store

import xrt
from xrt.errors import StoreError
from xrt.results.folder import Folder
from xrt.results.tables import SCHEMAS, make_table

pytestmark = pytest.mark.any_jax


def case(name, **more):
    return {"case_id": name, "stage": "s", "params": "{}", **more}


def rows(name):
    return {table: make_table(table, [{"case_id": name, "stage": "s"}]) for table in ("timings", "checks")}


@pytest.fixture
def store(tmp_path):
    store = new_store(tmp_path / "run")
    store.plan([case("a"), case("b")])
    store.commit(case("a", status="passed"), rows("a"))
    return store


def test_cases_not_yet_run_are_pending(store):
    run = xrt.load_run(store.location)
    assert (run.status, run.passed) == ("incomplete", False)
    assert list(zip(column(run.cases, "case_id"), column(run.cases, "status"), strict=True)) == [
        ("a", "passed"),
        ("b", "pending"),
    ]


def test_two_stages_may_hold_the_same_case(store):
    store.plan([case("a", stage="twin")])
    assert column(xrt.load_run(store.location).cases, "status") == ["passed", "pending", "pending"]


def test_a_loaded_run_does_not_change_under_its_reader(store):
    run = xrt.load_run(store.location)
    store.commit(case("b", status="passed"), rows("b"))
    assert column(run.timings, "case_id") == ["a"]
    assert column(run.cases, "status") == ["passed", "pending"]


@pytest.mark.processes
@pytest.mark.parametrize("writes_before_death", range(3))
def test_a_writer_killed_mid_file_leaves_no_trace_of_its_case(tmp_path, writes_before_death):
    script = f"""
import os, signal
from xrt.results.folder import Folder
from xrt.results.store import RunStore
from xrt.results.tables import make_table

def commit(name):
    row = {{"case_id": name, "stage": "s", "status": "passed"}}
    store.commit(row, {{table: make_table(table, [row]) for table in ("timings", "checks")}})

def put_and_die(self, path, data, put=Folder._put, left=iter(range({writes_before_death}))):
    if next(left, None) is None:
        put(self, path, data[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)
    put(self, path, data)

store = RunStore.create({str(tmp_path)!r}, config={{}}, versions={{}})
commit("a")
Folder._put = put_and_die
commit("b")
"""
    assert finish([sys.executable, "-c", script]).returncode == -9
    run = xrt.load_run(tmp_path)
    assert [column(table, "case_id") for table in (run.cases, run.timings, run.checks)] == [["a"]] * 3
    for table, schema in SCHEMAS.items():
        assert pq.read_table(tmp_path / table).schema.names == schema.names


def test_a_failed_write_names_the_run_and_keeps_the_rest(store, tmp_path):
    shutil.rmtree(tmp_path / "run" / "metrics")
    with pytest.raises(StoreError, match=store.location):
        store.commit(case("b", status="passed"), {**rows("b"), "metrics": make_table("metrics", [{}])})
    assert column(xrt.load_run(store.location).timings, "case_id") == ["a"]
    assert not list((tmp_path / "run").glob(".draft*"))


def test_a_uri_is_a_place_too(tmp_path):
    uri = (tmp_path / "a run").as_uri()
    new_store(uri).finish("passed")
    assert xrt.load_run(uri).passed
    assert xrt.load_run(tmp_path / "a run").passed


def test_discarding_spares_the_users_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    new_store(tmp_path).discard()
    assert Folder(str(tmp_path)).list() == ["notes.txt"]


@pytest.mark.parametrize("name", ["events", "report.html"])
def test_a_folder_that_holds_one_of_a_runs_names_is_refused(tmp_path, name):
    (tmp_path / name).mkdir()
    with pytest.raises(xrt.InputError, match=f"already holds '{name}'"):
        new_store(tmp_path)


def test_a_run_of_format_1_opens_whole():
    run = xrt.load_run(FORMAT_1)
    assert (run.status, run.platform, run.pod["hosts"]) == ("passed", "cpu", 2)
    assert {table: getattr(run, table).num_rows for table in SCHEMAS} == {
        "hosts": 2,
        "devices": 4,
        "cases": 6,
        "timings": 28,
        "checks": 18,
        "outputs": 0,
        "collectives": 0,
        "metrics": 153,
        "findings": 0,
        "events": 10,
    }
    assert json.loads(run.cases["params"][0].as_py())["size"] == 2**20
