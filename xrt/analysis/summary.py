"""Boils raw samples and checks down to a row for each case."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_CASE_OP = ["stage", "case_id", "op", "clock"]
_TIMING_SUMMARY = pa.schema(
    {
        **dict.fromkeys(_CASE_OP, pa.string()),
        "bytes": pa.int64(),
        "samples": pa.int64(),
        "median_seconds": pa.float64(),
        "gb_per_second": pa.float64(),
        "work_unit": pa.string(),
        "work_per_second": pa.float64(),
        "slowest_host": pa.int32(),
        "slowest_device": pa.int32(),
        "slowest_median_seconds": pa.float64(),
    }
)


def summarize_timings(timings: pa.Table) -> pa.Table:
    """The median over all devices' samples, its rates, and the device with the worst median."""
    gathered = [(column, "list") for column in ("seconds", "device", "host")]
    gathered += [(column, "max") for column in ("bytes", "work", "work_unit")]
    groups = timings.group_by(_CASE_OP, use_threads=False).aggregate(gathered)
    rows = groups.select(_CASE_OP).to_pylist()
    for position, row in enumerate(rows):
        seconds, devices, hosts = (
            groups[f"{column}_list"][position].values.to_numpy() for column in ("seconds", "device", "host")
        )
        by_device = np.argsort(devices, kind="stable")
        _, starts = np.unique(devices[by_device], return_index=True)
        medians = [np.median(samples) for samples in np.split(seconds[by_device], starts[1:])]
        slowest = by_device[starts[np.argmax(medians)]]
        size, work, unit = (
            groups[f"{name}_max"][position].as_py() for name in ("bytes", "work", "work_unit")
        )
        median = float(np.median(seconds))
        row.update(
            bytes=size,
            samples=seconds.size,
            median_seconds=median,
            gb_per_second=None if size is None else size / median / 1e9,
            work_unit=unit,
            work_per_second=None if work is None else work / median,
            slowest_host=hosts[slowest],
            slowest_device=devices[slowest],
            slowest_median_seconds=max(medians),
        )
    return pa.Table.from_pylist(rows, _TIMING_SUMMARY)


def summarize_checks(checks: pa.Table) -> pa.Table:
    """On how many devices each case was checked, and on how many it passed every check."""
    case = ["stage", "case_id"]
    devices = checks.group_by([*case, "device"], use_threads=False).aggregate([("passed", "all")])
    counted = devices.append_column("right", pc.cast(devices["passed_all"], pa.int64()))
    groups = counted.group_by(case, use_threads=False).aggregate([("right", "sum"), ("right", "count")])
    return groups.rename_columns({"right_sum": "passed", "right_count": "checked"})


def remarks(checks: pa.Table) -> pa.Table:
    """What passing checks had to say, such as a model's completion, each once."""
    remarked = checks.filter(pc.field("passed") & pc.field("detail").is_valid())
    return remarked.group_by(["stage", "case_id", "check", "detail"], use_threads=False).aggregate([])
