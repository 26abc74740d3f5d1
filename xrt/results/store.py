"""Writes a run, committing each case as it ends."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa

from xrt.errors import InputError, StoreError
from xrt.results import layout
from xrt.results.folder import Folder
from xrt.results.tables import FORMAT_VERSION, make_table

CaseKey = tuple[str, str]  # The stage's name and the case's id.


@dataclass(frozen=True)
class StoredCase:
    status: str
    part: str
    tables: frozenset[str]


class RunStore:
    def __init__(self, location: str, **manifest: Any) -> None:
        """Starts a new run, whose status is `incomplete` until `finish` says otherwise."""
        self.attempt = 1
        self.cases: dict[CaseKey, StoredCase] = {}
        self._folder = Folder(location)
        self.location = self._folder.location
        self._numbers = itertools.count()
        self._planned: set[CaseKey] = set()
        self._manifest = {"format_version": FORMAT_VERSION, "status": "incomplete", "started": _now()}
        try:
            self._create(manifest)
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"out: cannot write to {self.location}: {error}") from None

    def _create(self, manifest: Mapping[str, Any]) -> None:
        self._made_folder = not self._folder.exists()
        present = set(self._folder.list())
        if layout.MANIFEST in present:
            raise InputError(f"out: {self.location} already holds a run; choose another folder")
        if taken := sorted(present & layout.FOLDER_SCHEMAS.keys()):
            raise InputError(f"out: {self.location} already holds '{taken[0]}', a name that a run needs")
        self._folder.make("")
        self._write_manifest(manifest)
        # An empty first part gives other readers the columns of a table that has no rows.
        part = self._next_part(layout.RUN_PREFIX)
        for table, schema in layout.FOLDER_SCHEMAS.items():
            self._folder.make(table)
            layout.write_part(self._folder, table, part, schema.empty_table())

    @property
    def planned_count(self) -> int:
        return len(self._planned)

    def describe(self, **facts: Any) -> None:
        """Adds to run.json."""
        with self._writing():
            self._write_manifest(facts)

    def finish(self, status: str) -> None:
        self.describe(status=status, finished=_now())

    def plan(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Records cases that are to run, so that they read as pending until they are committed."""
        new = {key: row for row in rows if (key := (row["stage"], row["case_id"])) not in self._planned}
        self._write_run_part(layout.PLANNED, make_table("cases", new.values(), status="pending"))
        self._planned.update(new)

    def append(self, table: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Adds rows that belong to no case."""
        self._write_run_part(table, make_table(table, rows, attempt=self.attempt))

    def commit(self, case: Mapping[str, Any], tables: Mapping[str, pa.Table]) -> None:
        part = self._next_part(layout.CASE_PREFIX)
        filled = {name: rows for name, rows in tables.items() if rows.num_rows}
        filled["cases"] = make_table("cases", [case], attempt=self.attempt)
        with self._writing():
            for name, rows in filled.items():
                layout.write_part(self._folder, name, part, rows)
        self.cases[case["stage"], case["case_id"]] = StoredCase(case["status"], part, frozenset(filled))

    def save_traces(self, key: CaseKey, traces: Mapping[int, bytes]) -> None:
        folder = layout.trace_folder(*key)
        with self._writing():
            for host, trace in traces.items():
                self._folder.make(folder)
                self._folder.write(f"{folder}/host-{host}.xplane.pb", trace)

    def read(self, table: str, keys: Iterable[CaseKey]) -> pa.Table:
        stored = (self.cases[key] for key in keys)
        return layout.read_parts(self._folder, table, (case.part for case in stored if table in case.tables))

    def discard(self) -> None:
        """Removes a run that holds no case, so that the corrected command can use the same `out`."""
        assert not self.cases
        with self._writing():
            for name in (*layout.FOLDER_SCHEMAS, layout.MANIFEST):
                self._folder.remove(name)
            if self._made_folder and not self._folder.list():
                self._folder.remove()

    def _write_run_part(self, table: str, rows: pa.Table) -> None:
        if rows.num_rows:
            with self._writing():
                layout.write_part(self._folder, table, self._next_part(layout.RUN_PREFIX), rows)

    def _write_manifest(self, facts: Mapping[str, Any]) -> None:
        self._manifest.update(facts)
        self._folder.write(layout.MANIFEST, json.dumps(self._manifest, indent=2).encode() + b"\n")

    def _next_part(self, prefix: str) -> str:
        return layout.part_name(prefix, self.attempt, next(self._numbers))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            raise StoreError(f"cannot write to {self.location}: {error}") from error


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
