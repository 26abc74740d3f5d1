"""A Parquet file of a run. It is decoded on demand, and an error names it if it is damaged."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from xrt.errors import InputError
from xrt.results import migration
from xrt.results.tables import ADDED_LATER

_ROWS_WORTH_THREADS = 10_000


def encoded(rows: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    pq.write_table(rows, sink, write_page_checksum=True)
    return sink.getvalue()


@contextlib.contextmanager
def reading(where: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"cannot read {where}: {error}") from None


class Part:
    def __init__(self, name: str, where: str, data: pa.Buffer, schema: pa.Schema) -> None:
        self.name, self._where, self._data = name, where, data
        with reading(where):
            self._file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
            self._held = self._file.schema_arrow
            _confirm_columns(self._held, schema)
        held = set(self._held.names)
        self._absent = {name: schema.field(name) for name in schema.names if name not in held}
        self._lacking = migration.DECLARED.intersection(schema.names) - held
        self.rows: int = self._file.metadata.num_rows

    def read(self) -> pa.Table:
        with reading(self._where):
            rows = self._file.read(use_threads=self.rows > _ROWS_WORTH_THREADS)
            return migration.migrated(rows) if self._lacking else rows

    def select(self, columns: Sequence[str]) -> pa.Table:
        """With text as dictionaries, which take a fraction of the time and memory."""
        if self._lacking.intersection(columns):
            stored = dict.fromkeys(at for at in (*columns, *migration.SOURCES) if at not in self._lacking)
            return migration.migrated(self.select(list(stored))).select(columns)
        if absent := [name for name in columns if name in self._absent]:
            rows = self.select([name for name in columns if name not in absent])
            blanks = {name: pa.nulls(self.rows, self._absent[name].type) for name in absent}
            return pa.table({name: blanks[name] if name in blanks else rows[name] for name in columns})
        words = [name for name in columns if self._held.field(name).type == pa.string()]
        with reading(self._where):
            return pq.ParquetFile(
                pa.BufferReader(self._data),
                metadata=self._file.metadata,
                read_dictionary=words,
                page_checksum_verification=True,
            ).read(columns, use_threads=False)


@dataclass(frozen=True)
class Batch:
    """Whole cases. One can have millions of rows, so a reader takes a few columns at a time."""

    parts: Sequence[Part]

    def select(self, columns: Sequence[str]) -> pa.Table:
        return pa.concat_tables(part.select(columns) for part in self.parts).unify_dictionaries()


def _confirm_columns(held: pa.Schema, wanted: pa.Schema) -> None:
    types = dict(zip(held.names, held.types, strict=True))
    for name, kind in zip(wanted.names, wanted.types, strict=True):
        if name not in types and name not in ADDED_LATER:
            raise ValueError(f"it has no column '{name}'")
        if types.get(name, kind) != kind:
            raise ValueError(f"its column '{name}' is {types[name]}, and should be {kind}")
