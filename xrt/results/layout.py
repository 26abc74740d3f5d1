"""The names inside a run's folder, shared by the writer and the reader."""

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from xrt.errors import InputError
from xrt.results.folder import Folder
from xrt.results.tables import SCHEMAS

MANIFEST = "run.json"
# Every case that the run means to do, with the schema of `cases`.
PLANNED = "planned"
FOLDER_SCHEMAS = {**SCHEMAS, PLANNED: SCHEMAS["cases"]}
# A case's parts share one name in every table. The part in `cases` is written last and commits the others.
CASE_PREFIX = "case"
RUN_PREFIX = "run"


def part_name(prefix: str, attempt: int, number: int) -> str:
    return f"{prefix}-{attempt:03}-{number:07}.parquet"


def trace_folder(stage: str, case_id: str) -> str:
    """Laid out so that XProf and TensorBoard open `traces`, with a session for each case."""
    return f"traces/plugins/profile/{re.sub(r'[^A-Za-z0-9_]+', '-', stage)[:64]}-{case_id}"


def list_parts(folder: Folder, table: str) -> list[str]:
    prefixes = (f"{CASE_PREFIX}-", f"{RUN_PREFIX}-")
    return [name for name in folder.list(table) if name.startswith(prefixes) and name.endswith(".parquet")]


def write_part(folder: Folder, table: str, part: str, rows: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(rows, sink)
    folder.write(f"{table}/{part}", sink.getvalue())


def read_parts(folder: Folder, table: str, parts: Iterable[str]) -> pa.Table:
    tables = [FOLDER_SCHEMAS[table].empty_table()]
    for part in parts:
        try:
            tables.append(pq.ParquetFile(pa.BufferReader(folder.read(f"{table}/{part}"))).read())
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"cannot read {folder.location}/{table}/{part}: {error}") from None
    # Promotion fills in columns that an older xrt did not write.
    return pa.concat_tables(tables, promote_options="default")
