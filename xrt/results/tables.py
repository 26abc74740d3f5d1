"""The tables of a run. docs/results.md explains the columns."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import pyarrow as pa

from xrt.redaction import redactor

FORMAT_VERSION = 1

_TEXT, _INT, _LONG, _REAL = pa.string(), pa.int32(), pa.int64(), pa.float64()


def _schema(**columns: pa.DataType) -> pa.Schema:
    return pa.schema({**columns, "attempt": _INT, "run_id": _TEXT})


SCHEMAS = {
    "hosts": _schema(
        host=_INT,
        slice=_INT,
        worker_id=_INT,
        process_index=_INT,
        hostname=_TEXT,
        address=_TEXT,
        node_id=_TEXT,
        pid=_INT,
        platform=_TEXT,
        versions=_TEXT,
        flags=_TEXT,
        numa=_TEXT,
        clock_offset_seconds=_REAL,
        clock_error_seconds=_REAL,
        side=_TEXT,
    ),
    "devices": _schema(host=_INT, device=_INT, jax_id=_LONG, kind=_TEXT, coords=pa.list_(_INT)),
    "cases": _schema(
        case_id=_TEXT,
        stage=_TEXT,
        kind=_TEXT,
        hosts=_INT,
        repeat=_INT,
        params=_TEXT,
        scaling=_TEXT,
        base_params=_TEXT,
        input_shapes=_TEXT,
        traits=_TEXT,
        status=_TEXT,
        reason=_TEXT,
        ran=_TEXT,
        wall_seconds=_REAL,
        side=_TEXT,
        round=_INT,
        sources_digest=_TEXT,
    ),
    "timings": _schema(
        case_id=_TEXT,
        stage=_TEXT,
        op=_TEXT,
        hosts=_INT,
        host=_INT,
        device=_INT,
        peer=_INT,
        peer_host=_INT,
        fabric=_TEXT,
        hops=_INT,
        group_size=_INT,
        iteration=_INT,
        start=_REAL,
        seconds=_REAL,
        repeats=_INT,
        clock=_TEXT,
        bytes=_LONG,
        work=_REAL,
        work_unit=_TEXT,
        ideal_seconds=_REAL,
        collective=pa.bool_(),
        bus_factor=_REAL,
        dcn_factor=_REAL,
        wait_seconds=_REAL,
        premapped=pa.bool_(),
    ),
    "checks": _schema(
        case_id=_TEXT,
        stage=_TEXT,
        check=_TEXT,
        client=_TEXT,
        host=_INT,
        device=_INT,
        passed=pa.bool_(),
        max_error=_REAL,
        detail=_TEXT,
        digest=_TEXT,
        outcome=_TEXT,
        test_seconds=_REAL,
    ),
    "outputs": _schema(
        case_id=_TEXT,
        stage=_TEXT,
        leaf=_TEXT,
        passed=pa.bool_(),
        error=_REAL,
        noise=_REAL,
        ratio=_REAL,
        share=_REAL,
        devices=pa.list_(_INT),
        symptom=_TEXT,
        detail=_TEXT,
        sources=pa.list_(_TEXT),
        reference=_TEXT,
        fingerprint=pa.list_(_REAL),
        fingerprint_noise=_REAL,
    ),
    "collectives": _schema(
        case_id=_TEXT,
        stage=_TEXT,
        op=_TEXT,
        axes=pa.list_(_TEXT),
        group_size=_INT,
        bytes=_LONG,
        dtype=_TEXT,
        count=_LONG,
        at_most=_LONG,
        fabric=_TEXT,
        origin=_TEXT,
        cause=_TEXT,
        operand=_TEXT,
        source=_TEXT,
    ),
    "metrics": _schema(case_id=_TEXT, stage=_TEXT, host=_INT, name=_TEXT, value=_REAL),
    "findings": _schema(
        kind=_TEXT, host=_INT, device=_INT, peer=_INT, case_id=_TEXT, stage=_TEXT, message=_TEXT
    ),
    "events": _schema(time=_REAL, host=_INT, name=_TEXT, seconds=_REAL, case_id=_TEXT, stage=_TEXT),
}
# These can quote an error or a log.
_QUOTING = frozenset({"message", "reason", "detail", "ran"})
# A part may lack these, since runs of this format version were stored before them.
ADDED_LATER = frozenset(
    {"digest", "clock_offset_seconds", "clock_error_seconds", "input_shapes"}
    | {"traits", "collective", "bus_factor", "dcn_factor", "outcome", "test_seconds"}
    | {"wait_seconds", "premapped", "run_id", "side", "round", "sources_digest", "fingerprint_noise"}
)


@dataclass(frozen=True)
class Finding:
    """Something that a person should act on."""

    kind: str
    message: str
    host: int | None = None
    device: int | None = None
    peer: int | None = None

    @classmethod
    def of_row(cls, row: Mapping[str, Any]) -> "Finding":
        return cls(**{item.name: row[item.name] for item in fields(cls)})

    @property
    def headline(self) -> str:
        return self.message.partition("\n")[0]


def make_table(name: str, rows: Iterable[Mapping[str, Any]], **shared: Any) -> pa.Table:
    """`shared` holds the columns that are the same in every row. Columns left out are null."""
    whole = [{**shared, **row} for row in rows]
    for column in _QUOTING.intersection(SCHEMAS[name].names):
        if quoting := [row for row in whole if row.get(column)]:
            redact = functools.cache(redactor())
            for row in quoting:
                row[column] = redact(row[column])
    return pa.Table.from_pylist(whole, schema=SCHEMAS[name])


def with_run_id(rows: pa.Table, run_id: str) -> pa.Table:
    """So that the tables of many runs can be read as one."""
    column = pa.repeat(pa.scalar(run_id, _TEXT), rows.num_rows)
    return rows.set_column(rows.column_names.index("run_id"), "run_id", column)


def to_ipc(table: pa.Table) -> bytes:
    """Ray returns a table several times faster in this form."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def from_ipc(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()
