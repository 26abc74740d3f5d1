"""Boils raw samples and checks down to a row for each case."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xrt.analysis.bandwidth import bus_factor, has_bus_bandwidth
from xrt.analysis.grouping import grouped

_CASE_OP = ["stage", "case_id", "op", "clock", "fabric", "hops"]
_TIMING_SUMMARY = pa.schema(
    {
        **dict.fromkeys(_CASE_OP, pa.string()),
        "hops": pa.int32(),
        "bytes": pa.int64(),
        "group_size": pa.int32(),
        "samples": pa.int64(),
        "median_seconds": pa.float64(),
        "gb_per_second": pa.float64(),
        "bus_gb_per_second": pa.float64(),
        "work_unit": pa.string(),
        "work_per_second": pa.float64(),
        "share_of_ceiling": pa.float64(),
        **{f"slowest_{end}": pa.int32() for end in ("host", "device", "peer_host", "peer")},
        "slowest_median_seconds": pa.float64(),
    }
)


def summarize_timings(timings: pa.Table) -> pa.Table:
    """The median over all devices' samples, its rates, and the device or pair with the worst median."""
    timings = timings.combine_chunks()
    all_seconds = timings["seconds"].to_numpy()
    devices, peers = (timings[name].fill_null(-1).to_numpy().astype(np.int64) for name in ("device", "peer"))
    all_ends = (devices << 32) + peers
    summaries = []
    for summary, rows in grouped(timings, _CASE_OP):
        seconds, ends = all_seconds[rows], all_ends[rows]
        by_end = np.argsort(ends, kind="stable")
        _, starts = np.unique(ends[by_end], return_index=True)
        medians = [np.median(samples) for samples in np.split(seconds[by_end], starts[1:])]
        (slowest,) = timings.slice(rows[by_end[starts[np.argmax(medians)]]], 1).to_pylist()
        summary |= _rates(slowest, float(np.median(seconds)))
        summary |= {f"slowest_{end}": slowest[end] for end in ("host", "device", "peer_host", "peer")}
        summaries.append(summary | {"samples": seconds.size, "slowest_median_seconds": max(medians)})
    return pa.Table.from_pylist(summaries, _TIMING_SUMMARY)


def _rates(sample: dict[str, Any], median: float) -> dict[str, Any]:
    op, size, work, ideal = (sample[name] for name in ("op", "bytes", "work", "ideal_seconds"))
    rate = None if size is None else size / median / 1e9
    return {
        **{name: sample[name] for name in ("bytes", "group_size", "work_unit")},
        "median_seconds": median,
        "gb_per_second": rate,
        "bus_gb_per_second": rate * bus_factor(op, sample["group_size"])
        if rate and has_bus_bandwidth(op)
        else None,
        "work_per_second": None if work is None else work / median,
        "share_of_ceiling": None if ideal is None else ideal / median,
    }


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
