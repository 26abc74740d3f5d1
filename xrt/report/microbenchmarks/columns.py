"""Their columns and formulas, for each family of benchmarks."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xrt.analysis.grouping import grouped
from xrt.config.microbenchmarks.benchmarks import ITEM_BITS, Row, chosen_axes, sliced_axes
from xrt.config.values import sides_of

_GB, _GIB = 1e9, 2**30
_OP_TYPES = {"all_reduce": "AR", "all_gather": "AG", "reduce_scatter": "RS", "all_to_all": "A2A"}


@dataclass(frozen=True)
class Samples:
    """The timings of one case."""

    rows: pa.Table

    def where(self, **wanted: object) -> "Samples":
        rows = self.rows
        for name, value in wanted.items():
            rows = rows.filter(pc.field(name) == value)
        return replace(self, rows=rows)

    def on_best_clock(self) -> "Samples":
        """The devices' own, where a trace has every sample."""
        device, host = self.where(clock="device"), self.where(clock="host")
        return device if device.rows.num_rows == host.rows.num_rows else host

    def first(self, column: str) -> Any:
        return self.rows[column][0].as_py()

    def milliseconds(self, over_devices: Callable[[np.ndarray], Any] = np.median) -> np.ndarray:
        """One time for each run."""
        seconds = self.rows["seconds"].to_numpy()
        return np.array([1e3 * over_devices(seconds[at]) for _, at in grouped(self.rows, ["iteration"])])


# What describes a case, and what was measured.
Result = tuple[Row, Row]


def _statistics(name: str, runs: np.ndarray) -> Row:
    found = {f"p{share}": float(np.percentile(runs, share)) for share in (50, 90, 95, 99)}
    found |= {
        "avg": float(runs.mean()),
        "max": float(runs.max()),
        "num_runs": runs.size,
        "min": float(runs.min()),
    }
    return {f"{name}_{suffix}": value for suffix, value in found.items()}


def _host_device(row: Row, cases: Sequence[Samples]) -> Iterator[Result]:
    metrics: Row = {}
    for op in ("h2d", "d2h"):
        if (samples := cases[0].where(op=op)).rows.num_rows:
            rates = samples.first("bytes") / _GIB / samples.milliseconds() * 1e3
            metrics |= _statistics(f"{op.upper()}_bw (GiB/s)", rates)
    yield (
        row | {"data_size_mb": row["data_size_mib"], "h2d_type": row["transfer_type"], "dtype": "float32"},
        metrics,
    )


def _is_parallel(row: Row) -> bool:
    """Whether every position in the first group is even: each chosen axis then has an even stride."""
    mesh = sides_of(row["mesh_shape"])
    return all(math.prod(mesh[axis + 1 :]) % 2 == 0 for axis in chosen_axes(row) if mesh[axis] > 1)


def _on_mesh(row: Row, cases: Sequence[Samples]) -> Iterator[Result]:
    (samples,) = cases
    op, members, is_parallel = samples.first("op"), samples.first("group_size"), _is_parallel(row)
    given = samples.first("bytes") // (members if op == "all_gather" else 1)
    peers = 2 * (members - 1) if is_parallel else members - 2
    moved = given * peers * {"all_gather": 1, "all_reduce": 2 / members}.get(op, 1 / members) / _GB
    times = samples.milliseconds(np.max)
    about = {
        "iteration": row["matrix_dim"],
        "op_type": _OP_TYPES[op],
        "replica_group_type": "parallel" if is_parallel else "non-parallel",
        "rank": members,
        "ici_size": math.prod(sides_of(row["mesh_shape"])),
        "input_num_elements": given * 8 // ITEM_BITS[row["dtype"]],
        "transferred_data (GB)": moved,
        "dtype_bytes": ITEM_BITS[row["dtype"]] / 8,
    }
    yield (
        row | about,
        _statistics("step_time_ms", times) | _statistics("achieved_bw (GB/s)", moved / times * 1e3),
    )


def _bus_bytes(samples: Samples) -> float:
    return float(samples.first("bytes") * (samples.first("bus_factor") or 1))


def _on_slices(row: Row, cases: Sequence[Samples]) -> Iterator[Result]:
    """With the sizes that these cases have, their formulas come to the bus bandwidth."""
    metrics: Row = {}
    for fabric, samples in zip(sliced_axes(row), cases, strict=True):
        if samples.rows.num_rows:
            times = samples.milliseconds(np.max)
            metrics |= _statistics(f"{fabric}_bandwidth_gbyte_s", _bus_bytes(samples) / _GB / times * 1e3)
            metrics |= _statistics(f"{fabric}_time_ms", times)
    yield row, metrics


def _send_recv(row: Row, cases: Sequence[Samples]) -> Iterator[Result]:
    size, longest = cases[0].first("bytes") / _GB, float(cases[0].milliseconds().max())
    yield (
        row | {"tensor_size_gbytes": size},
        {"runtime_ms (ms)": longest, "achieved_bw (GB/s)": size / longest * 1e3},
    )


def _hbm_copy(row: Row, cases: Sequence[Samples]) -> Iterator[Result]:
    size, times = _bus_bytes(cases[0]) / _GB, cases[0].milliseconds()
    metrics = _statistics("time_ms", times) | _statistics("bw_gbyte_sec", size / times * 1e3)
    yield row | {"tensor_size_gbytes": size}, metrics


OLDER = {
    "host_device": _host_device,
    "mesh": _on_mesh,
    "sliced": _on_slices,
    "send_recv": _send_recv,
    "hbm_copy": _hbm_copy,
}


def _summary(times: np.ndarray, giga: float) -> Row:
    return {
        "p50_ms": float(np.percentile(times, 50)),
        "p90_ms": float(np.percentile(times, 90)),
        "avg_ms": float(times.mean()),
        "std_ms": float(times.std()),
        "bandwidth_gb_s": giga / float(times.mean()) * 1e3,
    }


def _one_way(row: Row, cases: Sequence[Samples]) -> Iterator[Result]:
    yield row | {"dtype": "float32"}, _summary(cases[0].milliseconds(), cases[0].first("bytes") / _GIB)


def _collective(row: Row, cases: Sequence[Samples]) -> Iterator[Result]:
    yield row, _summary(cases[0].milliseconds(np.max), _bus_bytes(cases[0]) / _GB)


def _device_to_device(row: Row, cases: Sequence[Samples]) -> Iterator[Result]:
    size, timings = cases[0].first("bytes") * (2 if row["direction"] == "bi" else 1) / _GB, cases[0].rows
    pairs = sorted((ends["peer"], ends["device"], at) for ends, at in grouped(timings, ["peer", "device"]))
    seconds = timings["seconds"].to_numpy()
    for source, target, at in pairs:
        yield (
            row | {"src_device_index": source, "dst_device_index": target},
            _summary(1e3 * seconds[at], size),
        )


def _hbm_bandwidth(row: Row, cases: Sequence[Samples]) -> Iterator[Result]:
    samples = cases[0] if row["device_id"] is None else cases[0].where(device=row["device_id"])
    if samples.rows.num_rows:
        yield row, _summary(samples.milliseconds(), _bus_bytes(samples) / _GB)


def _gemm(row: Row, cases: Sequence[Samples]) -> Iterator[Result]:
    m, k, n = (row[length] for length in "mkn")
    bits = k * (m + n) * ITEM_BITS[row["in_dtype"]] + m * n * ITEM_BITS[row["out_dtype"]]
    metrics = _summary(cases[0].milliseconds(), bits / 8 / _GB)
    yield row, metrics | {"tflops_per_sec": cases[0].first("work") / 1e9 / metrics["avg_ms"]}


CURRENT = {
    "one_way": _one_way,
    "mesh": _collective,
    "device_to_device": _device_to_device,
    "hbm_bandwidth": _hbm_bandwidth,
    "gemm": _gemm,
}
