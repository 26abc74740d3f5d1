"""Writes a run, committing each case as it ends."""

import contextlib
import itertools
import json
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any, Self

import pyarrow as pa

from xrt.errors import StoreError
from xrt.results import layout
from xrt.results.claims import Claim
from xrt.results.folder import Folder
from xrt.results.layout import CaseKey
from xrt.results.opening import opening, refuse_taken
from xrt.results.run import Run, read_run
from xrt.results.tables import FORMAT_VERSION, Finding, make_table, with_run_id

# Each driver numbers its parts apart, so that one which has yet to see its successor overwrites nothing.
_PARTS_A_DRIVER = 10**7
_CLAIM_CHECK_SECONDS = 10
Row = Mapping[str, Any]


@dataclass(frozen=True)
class StoredCase:
    status: str
    part: str
    tables: frozenset[str]
    attempt: int


class RunStore:
    """Make one with `create` or `reopen`, and `close` it or use it in a `with`."""

    def __init__(self, folder: Folder) -> None:
        self.location = folder.location
        self.attempt = 1
        self.cases: dict[CaseKey, StoredCase] = {}
        self.to_redo: dict[CaseKey, StoredCase] = {}  # Unfinished ones, and an earlier driver's errors.
        self.planned: dict[CaseKey, Row] = {}
        self.manifest: dict[str, Any] = {}
        self.is_resumed = False
        self._run_parts: defaultdict[str, set[str]] = defaultdict(set)  # By table.
        self._restated: dict[tuple[str, int], tuple[str, list[Row]]] = {}  # By table and attempt.
        # A bucket has no folder to take back, and its listings need not show the user's subfolders.
        self._folder, self._made_folder = folder, folder.on_disk is not None and not folder.exists()
        folder.make("")
        self._claim = Claim(folder)
        self._checked = time.monotonic()

    @classmethod
    def create(cls, location: str, **manifest: Any) -> Self:
        """Starts a new run, whose status is `incomplete` until `finish` says otherwise."""
        folder = Folder(location)
        with opening(folder):
            refuse_taken(folder)
            store = cls(folder)
            with store._closed_on_error():
                store._stake(lambda: refuse_taken(folder))
                folder.remove_drafts()
                begun = {"format_version": FORMAT_VERSION, "status": "incomplete", "started": _now()}
                begun["id"] = uuid.uuid4().hex
                store._claim.check()
                store._write_manifest(begun | manifest)
                store._lay_out()
        return store

    @classmethod
    def reopen(cls, location: str, **manifest: Any) -> Self:
        """Takes a stored run over, as it was left at any instant."""
        folder = Folder(location)
        with opening(folder):
            store = cls(folder)
            with store._closed_on_error():
                store._stake()
                store._take_stock()
                if manifest:
                    store._write_manifest(manifest)
        return store

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()
        if isinstance(error, StoreError):
            error.out, error.platform = self.location, self.manifest.get("platform")

    def close(self) -> None:
        self._claim.release()

    def load(self) -> Run:
        run = read_run(self._folder)
        # The status stands, even if the store is lost before the cases are read.
        run.status = self.manifest["status"]
        return run

    def describe(self, **facts: Any) -> None:
        """Adds to run.json."""
        with self._writing():
            self._write_manifest(facts)

    def finish(self, status: str) -> None:
        with self._writing():
            if self._claim.number:
                self._sweep()  # The driver before may have begun a commit before it saw this one.
            # A resumed pipeline that passes has taken a path on which those errors do not lie.
            stale, self.to_redo = (self.to_redo, {}) if status == "passed" else ({}, self.to_redo)
            # A resume adds to these and takes nothing away, so a reader can tell what was lost since.
            held = [f"{table}/{at}" for table, parts in self._run_parts.items() for at in sorted(parts)]
            contents = {"cases": len(self.cases) + len(self.to_redo), "parts": held}
            self._write_manifest({"status": status, "finished": _now(), "contents": contents})
            if stale:
                self._sweep()

    def next_attempt(self) -> None:
        self.attempt += 1

    def check_claim(self) -> None:
        """For calling often during a long case. Every write checks by itself."""
        if time.monotonic() - self._checked > _CLAIM_CHECK_SECONDS:
            with self._writing():
                pass

    def plan(self, rows: Iterable[Row]) -> None:
        """Records cases that are to run, so that they read as pending until they are committed."""
        new = {key: row for row in rows if (key := (row["stage"], row["case_id"])) not in self.planned}
        self._write_run_part(layout.PLANNED, make_table("cases", new.values(), status="pending"))
        self.planned.update(new)

    def append(self, table: str, rows: Iterable[Row]) -> None:
        """Adds rows that no later commit replaces."""
        self._write_run_part(table, make_table(table, rows, attempt=self.attempt))

    def restate(self, table: str, rows: Sequence[Row]) -> None:
        """Gives this attempt's rows, or adds to what is known of them. A null keeps the value before."""
        key = table, self.attempt
        part, before = self._restated.get(key) or (self._next_part(layout.RUN_PREFIX), [])
        merged: list[Row] = [
            {**old, **{name: at for name, at in new.items() if at is not None}}
            for old, new in zip(before or [{}] * len(rows), rows, strict=False)
        ]
        if merged and merged != before:
            self._write_run_part(table, make_table(table, merged, attempt=self.attempt), part)
            self._restated[key] = part, merged

    def record(self, findings: Sequence[Finding], key: CaseKey | None = None) -> None:
        """Each with an event. Apart from a case's own rows, so that they stay when it is run again."""
        where = {"stage": key[0], "case_id": key[1]} if key else {}
        self.append("findings", (asdict(finding) | where for finding in findings))
        now = time.time()
        self.append("events", ({"time": now, "host": at.host, "name": at.kind} | where for at in findings))

    def appended(self, table: str) -> pa.Table:
        parts = layout.list_parts(self._folder, table)
        return layout.read_parts(
            self._folder, table, (at for at in parts if at.startswith(layout.RUN_PREFIX))
        )

    def commit(self, case: Row, tables: Mapping[str, pa.Table]) -> None:
        """Replaces what the run held of that case. One that is `pending` is still to be finished."""
        key, part = (case["stage"], case["case_id"]), self._next_part(layout.CASE_PREFIX)
        filled = {name: rows for name, rows in tables.items() if rows.num_rows}
        with self._writing():
            self._write_parts(part, filled)
        with self._writing():
            row = layout.committing(make_table("cases", [case], attempt=self.attempt), filled)
            self._write_parts(part, {"cases": row})
            replaced = self.cases.get(key) or self.to_redo.pop(key, None)
            held = self.to_redo if case["status"] == "pending" else self.cases
            held[key] = StoredCase(case["status"], part, frozenset([*filled, "cases"]), self.attempt)
            if replaced:
                for name in _commit_first(replaced.tables):
                    self._folder.remove(f"{name}/{replaced.part}")

    def save(self, folder: str, files: Mapping[str, bytes]) -> None:
        if files:
            with self._writing():
                self._folder.make(folder)
                self._folder.write_all({f"{folder}/{name}": data for name, data in files.items()})

    def saved(self, folder: str, names: Sequence[str]) -> dict[str, bytes]:
        found = self._folder.read_all([f"{folder}/{name}" for name in names])
        return {name: data.to_pybytes() for name, data in zip(names, found, strict=True) if data is not None}

    def read(self, table: str, keys: Iterable[CaseKey]) -> pa.Table:
        stored = (self.cases.get(key) or self.to_redo[key] for key in keys)
        return layout.read_parts(self._folder, table, (case.part for case in stored if table in case.tables))

    def discard(self) -> None:
        """Removes a new run that holds no case, so that the corrected command can use the same `out`."""
        assert not self.cases and not self.is_resumed
        with self._writing():
            for name in (*layout.FOLDER_SCHEMAS, layout.MANIFEST):
                self._folder.remove(name)
            self._claim.withdraw()
            if self._made_folder and not self._folder.list():
                self._folder.remove()

    def _stake(self, check: Callable[[], None] | None = None) -> None:
        self._claim.stake(check)
        self._folder.put_to_use(self._claim.check)
        self._numbers = itertools.count(self._claim.number * _PARTS_A_DRIVER)

    def _lay_out(self) -> None:
        """An empty first part gives other readers the columns of a table that has no rows."""
        bare = [table for table in layout.FOLDER_SCHEMAS if not layout.list_parts(self._folder, table)]
        for table in bare:
            self._folder.make(table)
        empty = {table: layout.FOLDER_SCHEMAS[table].empty_table() for table in bare}
        self._write_parts(self._next_part(layout.RUN_PREFIX), empty)

    def _take_stock(self) -> None:
        folder, self.is_resumed = self._folder, True
        self.manifest = json.loads(folder.read(layout.MANIFEST).to_pybytes())
        parts = {table: set(layout.list_parts(folder, table)) for table in layout.FOLDER_SCHEMAS}
        self.attempt = 1 + max(map(layout.attempt_of, set().union(*parts.values())), default=0)
        for table in parts:
            self._run_parts[table] = {part for part in parts[table] if part.startswith(layout.RUN_PREFIX)}
        for part, rows in layout.committed(folder, parts["cases"]).items():
            (case,) = rows.to_pylist()
            tables = frozenset(table for table in parts if part in parts[table])
            held = self.to_redo if case["status"] in ("error", "pending") else self.cases
            held[case["stage"], case["case_id"]] = StoredCase(case["status"], part, tables, case["attempt"])
        self.planned = {
            (row["stage"], row["case_id"]): row for row in self.appended(layout.PLANNED).to_pylist()
        }
        self._sweep()
        self._lay_out()

    def _sweep(self) -> None:
        """Removes what an unfinished commit left, which readers other than xrt would take for rows."""
        kept = {case.part for case in (*self.cases.values(), *self.to_redo.values())}
        for table in _commit_first(layout.FOLDER_SCHEMAS):
            for part in layout.list_parts(self._folder, table):
                if part.startswith(layout.CASE_PREFIX) and part not in kept:
                    self._folder.remove(f"{table}/{part}")
        self._folder.remove_drafts()

    def _write_run_part(self, table: str, rows: pa.Table, part: str | None = None) -> None:
        if rows.num_rows:
            part = part or self._next_part(layout.RUN_PREFIX)
            with self._writing():
                self._write_parts(part, {table: rows})
            self._run_parts[table].add(part)

    def _write_parts(self, part: str, tables: Mapping[str, pa.Table]) -> None:
        marked = {name: with_run_id(rows, layout.id_of(self.manifest)) for name, rows in tables.items()}
        layout.write_parts(self._folder, part, marked)

    def _write_manifest(self, facts: Mapping[str, Any]) -> None:
        self.manifest.update(facts)
        self._folder.write(layout.MANIFEST, json.dumps(self.manifest, indent=2).encode() + b"\n")

    def _next_part(self, prefix: str) -> str:
        return layout.part_name(prefix, self.attempt, next(self._numbers))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self._claim.check()
            self._checked = time.monotonic()
            yield
        except (OSError, pa.ArrowException) as error:
            raise StoreError(f"cannot write to {self.location}: {error}") from error

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise


def _commit_first(tables: Iterable[str]) -> list[str]:
    """The order to remove a case's parts in, so that it never reads as committed with some of them gone."""
    return sorted(tables, key=lambda name: name != "cases")


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
