"""A store that is taken over after its writer was killed, or while it still writes."""

import itertools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet as pq
import pytest
from support import PATIENCE, ROOT, column, finish, new_store

import xrt
from xrt.errors import SupersededError
from xrt.results import claims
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
    code = f"import pathlib, results.test_takeover as t; t.kill_at_each_step(pathlib.Path({str(tmp_path)!r}))"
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


def before_first_claims(monkeypatch, then):
    """`then` runs as each thread is about to write its first claim, having seen the folder as it was."""
    write, paused = Folder.write, set()

    def pausing(folder, name, data):
        if name.startswith("drivers/") and threading.get_ident() not in paused:
            paused.add(threading.get_ident())
            then()
        write(folder, name, data)

    monkeypatch.setattr(Folder, "on_disk", None)
    monkeypatch.setattr(Folder, "write", pausing)


def test_a_driver_that_began_first_and_stalled_does_not_join_the_others_run(tmp_path, monkeypatch):
    others = []

    def overtake():
        others.append(new_store(tmp_path))
        commit(others[0], "a", "failed")

    before_first_claims(monkeypatch, overtake)
    with pytest.raises(xrt.InputError, match="already holds a run"):
        new_store(tmp_path)
    commit(others[0], "b")
    others[0].finish("failed")
    assert column(xrt.load_run(tmp_path).cases, "status") == ["failed", "passed"]


def race(location, drivers):
    """Each driver tries to store one case, named for it. Returns those that got to the end."""

    def drive(name):
        try:
            with new_store(location) as store:
                commit(store, name)
                store.finish("passed")
        except xrt.InputError:
            return None
        return name

    with ThreadPoolExecutor(drivers) as threads:
        return list(filter(None, threads.map(drive, map(str, range(drivers)))))


def test_of_drivers_that_claim_a_new_run_at_once_exactly_one_gets_it(tmp_path, monkeypatch):
    before_first_claims(monkeypatch, threading.Barrier(3, timeout=PATIENCE).wait)
    (winner,) = race(tmp_path, 3)
    assert column(xrt.load_run(tmp_path).cases, "case_id") == [winner]


def test_drivers_that_take_a_run_over_at_once_number_their_parts_apart(tmp_path, monkeypatch):
    new_store(tmp_path).close()
    before_first_claims(monkeypatch, threading.Barrier(2, timeout=PATIENCE).wait)
    both = [claims.Claim(Folder(str(tmp_path))) for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(claims.Claim.stake, both))
    assert sorted(claim.number for claim in both) == [1, 2]


def test_the_claim_of_a_driver_that_died_before_it_made_its_run_lapses(tmp_path, monkeypatch):
    monkeypatch.setattr(Folder, "on_disk", None)
    monkeypatch.setattr(claims, "_STARTING_SECONDS", 0.01, raising=False)
    claims.Claim(Folder(str(tmp_path))).stake()
    assert race(tmp_path, 1) == ["0"]


@pytest.mark.parametrize(("case", "status"), [("failed", "failed"), ("error", "incomplete")])
def test_the_status_follows_from_the_stored_cases(tmp_path, case, status):
    with new_store(tmp_path) as store:
        commit(store, "a", case)
        store.finish("passed")
    assert xrt.load_run(tmp_path).status == status


def test_an_error_that_a_resumed_pipeline_passes_by_does_not_stay_in_a_passed_run(tmp_path):
    with new_store(tmp_path) as store:
        commit(store, "a", "error")
    with RunStore.reopen(str(tmp_path)) as store:
        commit(store, "b")
        store.finish("passed")
    assert (xrt.load_run(tmp_path).status, column(pq.read_table(tmp_path / "cases"), "case_id")) == (
        "passed",
        ["b"],
    )
