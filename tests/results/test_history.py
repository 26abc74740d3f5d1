"""Many runs, read as one."""

import json
import shutil

import duckdb
import pyarrow.dataset as ds
import pytest
from stored_runs import FORMAT_1, samples, with_cases
from support import column, documented

import xrt
from xrt.results.tables import SCHEMAS

pytestmark = pytest.mark.any_jax


@pytest.fixture
def runs(tmp_path):
    for name, seconds in (("monday", 1), ("tuesday", 2)):
        with_cases(tmp_path / "runs" / name, {"params": {}, "timings": samples("h2d", 8, [seconds] * 4)})
    return tmp_path / "runs"


def test_each_row_knows_its_run_also_in_a_run_that_was_stored_without_that(runs):
    shutil.copytree(FORMAT_1, runs / "old")
    (runs / "empty").mkdir()
    (runs / "report.html").touch()
    history = xrt.load_runs(runs)
    assert column(history.runs, "run") == ["old", "monday", "tuesday"]
    ids = dict(zip(column(history.runs, "run"), column(history.runs, "run_id"), strict=True))
    assert len(set(ids.values())) == 3
    for name in SCHEMAS:
        rows = getattr(history, name).select(["run", "run_id"]).to_pylist()
        assert len(rows) == sum(getattr(run, name).num_rows for run in history)
        assert all(row["run_id"] == ids[row["run"]] for row in rows)


def test_readers_without_xrt_tell_the_runs_apart(runs, monkeypatch):
    table = ds.dataset(sorted(runs.glob("*/timings/*.parquet"))).to_table()
    assert {(row["run_id"], row["seconds"]) for row in table.to_pylist()} == {
        (xrt.load_run(runs / name).id, seconds) for name, seconds in (("monday", 1), ("tuesday", 2))
    }
    shutil.copytree(FORMAT_1, runs / "old")
    monkeypatch.chdir(runs.parent)
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        rows = database.sql(documented("history.md", "sql")).fetchall()
    assert sorted(row[-1] for row in rows) == [1, 2]


def test_a_damaged_run_in_a_folder_is_named_and_not_left_out(runs):
    (runs / "monday" / "run.json").unlink()
    for path in (runs, runs / "monday"):
        with pytest.raises(xrt.InputError, match=r"monday is not a run: it has no run\.json"):
            xrt.load_runs(path)


def test_older_runs_are_told_apart_by_how_they_began_and_not_by_their_folders(tmp_path):
    for day in ("monday", "copy", "tuesday"):
        shutil.copytree(FORMAT_1, tmp_path / day / "run")
    manifest = tmp_path / "tuesday" / "run" / "run.json"
    manifest.write_text(
        json.dumps(json.loads(manifest.read_text()) | {"started": "2027-01-01T00:00:00+00:00"})
    )
    assert len(xrt.load_runs(*tmp_path.iterdir())) == 2
