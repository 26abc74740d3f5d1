"""A run as CSV: a row for each case, op and device. docs/reports.md explains the columns."""

import io
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from xrt.analysis.checks import by_device
from xrt.analysis.digest import Series, each_series, rates
from xrt.analysis.grouping import grouped
from xrt.report.stage_tables import case_names
from xrt.report.summary import described_cases
from xrt.results.run import Run
from xrt.wording import printable

_TEXT, _WHOLE, _REAL = pa.string(), pa.int64(), pa.float64()
COLUMNS = pa.schema(
    {
        **dict.fromkeys(["platform", "stage", "kind", "case_id", "case", "client", "status"], _TEXT),
        **dict.fromkeys(["hosts", "repeat", "attempt", "host"], _WHOLE),
        "hostname": _TEXT,
        **dict.fromkeys(["device", "peer_host", "peer"], _WHOLE),
        "checks_passed": pa.bool_(),
        **dict.fromkeys(["op", "clock", "fabric"], _TEXT),
        **dict.fromkeys(["hops", "group_size", "bytes", "samples"], _WHOLE),
        **{f"{name}_seconds": _REAL for name in ("min", "p25", "median", "p75", "max")},
        **dict.fromkeys(["gb_per_second", "bus_gb_per_second", "work_per_second"], _REAL),
        "work_unit": _TEXT,
        "share_of_ceiling": _REAL,
        **dict.fromkeys(["reason", "params"], _TEXT),
        "wait_seconds": _REAL,
        "side": _TEXT,
        "round": _WHOLE,
    }
)


def spreadsheet(run: Run) -> bytes:
    sink = io.BytesIO()
    with csv.CSVWriter(sink, COLUMNS) as writer:
        for rows in _rows(run):
            writer.write_table(rows)
    return sink.getvalue()


def _rows(run: Run) -> Iterator[pa.Table]:
    cases, timed = described_cases(run), defaultdict(list)
    for series in each_series(run):
        timed[series.key].append(series)
    names, verdicts = case_names(cases), by_device(run.checks)
    checked = {(key["stage"], key["case_id"]): rows for key, rows in grouped(verdicts, ["stage", "case_id"])}
    hostnames: defaultdict[int, dict[int, str]] = defaultdict(dict)
    for row in run.hosts.to_pylist():
        hostnames[row["attempt"]][row["host"]] = _inert(row["hostname"])

    for case, params in zip(cases, run.cases["params"].to_pylist(), strict=True):
        key = case["stage"], case["case_id"]
        shared = case | {"platform": run.platform, "case": names[key], "params": params}
        shared["client"] = case["params"].get("client")
        own = verdicts.take(checked.get(key, np.empty(0, int)))
        passed = dict(zip(own["device"].to_pylist(), own["passed"].to_pylist(), strict=True))
        parts = [_timed(series) for series in timed[key]]
        # A device that only sent, or was only checked, still has its verdict.
        seen = pa.chunked_array([at for part in parts for at in part["device"].chunks], pa.int32())
        rest = own.filter(pc.invert(pc.is_in(own["device"], seen)))
        parts += [{"host": rest["host"], "device": rest["device"]}] if rest.num_rows else []
        for part in parts:
            found = {
                "hostname": _looked_up(part["host"], hostnames[case["attempt"]]),
                "checks_passed": _looked_up(part["device"], passed),
            }
            yield _table(shared | part | found, len(part["device"]))
        if not parts:
            yield _table(shared, 1)


def _timed(series: Series) -> dict[str, Any]:
    units, summary = series.units, series.summary
    columns = {name: units[name] for name in units.column_names if name != "work_unit"}
    found = {name: pa.array(at, from_pandas=True) for name, at in rates(units).items()}
    return summary | columns | found


def _looked_up(keys: pa.ChunkedArray, values: Mapping[int, Any]) -> pa.ChunkedArray:
    return pa.array(list(values.values())).take(pc.index_in(keys, pa.array(list(values), keys.type)))


def _table(columns: Mapping[str, Any], rows: int) -> pa.Table:
    def column(field: pa.Field) -> pa.Array:
        value = columns.get(field.name)
        if isinstance(value, pa.Array | pa.ChunkedArray):
            return value.cast(field.type)
        return pa.repeat(pa.scalar(_inert(value), field.type), rows)

    return pa.table(list(map(column, COLUMNS)), schema=COLUMNS)


def _inert(value: Any) -> Any:
    """Escapes text, because a spreadsheet runs a cell that looks like a formula, even in quotes."""
    if not isinstance(value, str):
        return value
    return ("'" if value.lstrip().startswith(("=", "+", "-", "@")) else "") + printable(value)
