"""A store that is taken over after its writer was killed, or while it still writes."""

import itertools
import os
import signal
import sys

import pyarrow.parquet as pq
import pytest
from support import ROOT, column, finish, new_store

import xrt
from xrt.errors import SupersededError
from xrt.results.folder import Folder
from xrt.results.store import RunStore
from xrt.results.tables import make_table

pytestmark = pytest.mark.any_jax

TABLES = ("cases", "timings", "checks")


def commit(store, name, status="passed"):
    row = {"case_id": name, "stage": "s", "status": status}
    store.commit(row, {table: make_table(table, [row]) for table in TABLES[1:]})


def write_run(location):
    """As a driver would, whether or not one came before it. One case is an error first."""
    store = RunStore.reopen(str(location)) if (location / "run.json").exists() else new_store(location)
    store.plan({"case_id": name, "stage": "s"} for name in "ab")
    for name in "ab":
        if ("s", name) not in store.cases:
            if name == "b" and not store.is_resumed:
                commit(store, name, "error")
            commit(store, name)
    store.finish("passed")
    store.close()


def kill_at_each_step(root):
    """Forks, so it runs in a process that has no threads yet. Each writer dies one step later."""

    def die_at(last):
        steps = itertools.count()

        def counted(method):
            def call(folder, *arguments):
                if next(steps) == last:
                    os.kill(os.getpid(), signal.SIGKILL)
                method(folder, *arguments)
                if next(steps) == last:
                    os.kill(os.getpid(), signal.SIGKILL)

            return call

        Folder._put, Folder.remove, Folder.make = map(counted, (Folder._put, Folder.remove, Folder.make))

    for step in itertools.count():
        if not (pid := os.fork()):
            die_at(step)
            write_run(root / str(step))
            os._exit(0)
        if os.waitpid(pid, 0)[1] != signal.SIGKILL:
            return


@pytest.mark.processes
def test_a_writer_killed_at_any_step_is_followed_with_each_row_once(tmp_path):
    code = f"import pathlib, test_takeover; test_takeover.kill_at_each_step(pathlib.Path({str(tmp_path)!r}))"
    ended = finish([sys.executable, "-c", code], cwd=ROOT / "tests")
    folders = list(tmp_path.iterdir())
    assert (ended.returncode, len(folders) > 50) == (0, True), ended.stderr
    for folder in folders:
        if (folder / "run.json").exists():
            left = xrt.load_run(folder)
            stored = [row["case_id"] for row in left.cases.to_pylist() if row["status"] != "pending"]
            assert column(left.timings, "case_id") == column(left.checks, "case_id") == stored
        write_run(folder)
        for table in TABLES:
            assert sorted(column(pq.read_table(folder / table), "case_id")) == ["a", "b"], folder
        assert column(xrt.load_run(folder).cases, "status") == ["passed"] * 2
        assert not list(folder.glob(".draft*"))


def test_on_a_store_without_locks_the_older_driver_stops(tmp_path, monkeypatch):
    monkeypatch.setattr(Folder, "on_disk", None)
    older = new_store(tmp_path)
    commit(older, "a")
    newer = RunStore.reopen(str(tmp_path))
    for write in (lambda: commit(older, "b"), lambda: older.finish("failed")):
        with pytest.raises(SupersededError, match=rf"a newer driver \(process {os.getpid()} on"):
            write()
    commit(newer, "b")
    newer.finish("passed")
    run = xrt.load_run(tmp_path)
    assert (run.status, column(run.timings, "case_id"), column(run.cases, "attempt")) == (
        "passed",
        ["a", "b"],
        [1, 2],
    )
