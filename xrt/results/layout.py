"""The names inside a run's folder, shared by the writer and the reader."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from xrt.results.folder import Folder
from xrt.results.locations import child
from xrt.results.parts import Part, encoded, reading
from xrt.results.tables import SCHEMAS

MANIFEST = "run.json"
REPORT = "report.html"
# Every case that the run means to do, with the schema of `cases`.
PLANNED = "planned"
FOLDER_SCHEMAS = {**SCHEMAS, PLANNED: SCHEMAS["cases"]}
# A case's parts share one name in every table. The part in `cases` is written last and commits the others.
CASE_PREFIX = "case"
RUN_PREFIX = "run"
_PART = re.compile(rf"({CASE_PREFIX}|{RUN_PREFIX})-(\d+)-(\d+)\.parquet")
_COMMITS = b"xrt.commits"
_FETCHED_AT_ONCE = 64
CaseKey = tuple[str, str]  # The stage's name and the case's id.


def id_of(manifest: Mapping[str, Any]) -> str:
    """An older run has no id, so it gets a hash of how it started, which its copies share."""
    if "id" in manifest:
        return str(manifest["id"])
    began = [manifest.get(name) for name in ("started", "working_directory", "config")]
    return hashlib.sha256(json.dumps(began).encode()).hexdigest()[:32]


def part_name(prefix: str, attempt: int, number: int) -> str:
    return f"{prefix}-{attempt:03}-{number:07}.parquet"


def attempt_of(part: str) -> int:
    return int(part.split("-")[1])


def _written_order(part: str) -> int:
    return int(part.removesuffix(".parquet").split("-")[2])


def trace_folder(stage: str, case_id: str) -> str:
    """Laid out so that XProf and TensorBoard open `traces`, with a session for each case."""
    return f"traces/plugins/profile/{_folder_name(stage, case_id)}"


def files_folder(stage: str, case_id: str) -> str:
    """For a case's logs and scripts."""
    return f"files/{_folder_name(stage, case_id)}"


def libtpu_folder(attempt: int) -> str:
    return f"files/libtpu/attempt-{attempt}"


def _folder_name(stage: str, case_id: str) -> str:
    safe = re.sub(r"[^A-Za-z0-9_]+", "-", stage)[:64]
    mark = "" if safe == stage else f"-{hashlib.sha256(ascii(stage).encode()).hexdigest()[:8]}"
    return f"{safe}{mark}-{case_id}"


def list_parts(folder: Folder, table: str) -> list[str]:
    """In the order written."""
    return sorted(filter(_PART.fullmatch, folder.list(table)), key=_written_order)


def write_parts(folder: Folder, part: str, tables: Mapping[str, pa.Table]) -> None:
    """One part in each of those tables, in no particular order."""
    folder.write_all({f"{table}/{part}": encoded(rows) for table, rows in tables.items()})


def committing(case: pa.Table, tables: Collection[str]) -> pa.Table:
    """A commit names the tables that the case has parts in, so that a lost one is noticed."""
    return case.replace_schema_metadata({_COMMITS: ",".join(tables)})


def commits(case: pa.Table, table: str) -> bool:
    return table in (case.schema.metadata or {}).get(_COMMITS, b"").decode().split(",")


def read_parts(folder: Folder, table: str, parts: Iterable[str]) -> pa.Table:
    return joined(table, (part.read() for part in each_part(folder, table, parts)))


def joined(table: str, parts: Iterable[pa.Table]) -> pa.Table:
    # Promotion fills in columns that an older xrt did not write.
    return pa.concat_tables([FOLDER_SCHEMAS[table].empty_table(), *parts], promote_options="default")


def committed(folder: Folder, parts: Iterable[str]) -> dict[str, pa.Table]:
    """The row of each case by its part, in the order written. A case's newest part replaces the others."""
    newest: dict[CaseKey, tuple[str, pa.Table]] = {}
    for part in each_part(folder, "cases", sorted(parts, key=_written_order)):
        rows = part.read()
        for key in keys_of(rows):
            newest.pop(key, None)
            newest[key] = part.name, rows
    return dict(newest.values())


def keys_of(cases: pa.Table) -> list[CaseKey]:
    return list(zip(cases["stage"].to_pylist(), cases["case_id"].to_pylist(), strict=True))


def each_part(folder: Folder, table: str, parts: Iterable[str]) -> Iterator[Part]:
    """Skips a part that is gone, because a driver has replaced its case since the folder was listed."""
    names, where = list(parts), child(folder.location, table)
    step = 1 if folder.on_disk else _FETCHED_AT_ONCE  # Only a bucket's latency is worth the memory.
    for first in range(0, len(names), step):
        some = names[first : first + step]
        with reading(where):
            fetched = folder.read_all([f"{table}/{name}" for name in some])
        for name, data in zip(some, fetched, strict=True):
            if data is not None:
                yield Part(name, child(where, name), data, FOLDER_SCHEMAS[table])
