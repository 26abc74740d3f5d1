"""The upstream benchmarks that xrt supports: their parameters, and xrt's cases with the same byte counts."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from xrt.config import values

Row = dict[str, Any]
MIB = 2**20
ITEM_BITS = {
    "float32": 32,
    "int32": 32,
    "bfloat16": 16,
    "float16": 16,
    "float8_e4m3fn": 8,
    "float4_e2m1fn": 4,
}
_OTHER_DTYPES = ("float64", "float8_e5m2", "int4", "int8", "int16", "int64", "uint8", "uint16", "uint32")
_LARGEST = 10**15
_PIPELINED_CHUNK = 16 * MIB
OPS = {"psum": "all_reduce", "all_reduce_sum": "all_reduce", "psum_scatter": "reduce_scatter"}


class UnsupportedError(Exception):
    """A case that is valid in accelerator-microbenchmarks, but has no equivalent in xrt."""


def _mebibytes(value: object) -> int | float:
    found = values.number(value)
    if found is None or not 4 / MIB <= found <= _LARGEST:
        raise ValueError(f"expected a number of MiB above 0, found {value!r}")
    return int(found) if found.denominator == 1 else float(found)


def _count(value: object) -> int:
    if (count := values.integer(1)(value)) > _LARGEST:
        raise ValueError("expected a whole number of at most 10^15")
    return count


def _sides(value: object) -> str:
    text = values.sides_text(value)
    if not re.fullmatch(r"[1-9][0-9]{0,5}(x[1-9][0-9]{0,5}){0,4}", text):
        raise ValueError(f"expected up to five sizes such as 4x2x2, found {value!r}")
    return text


_POSITIVE = "matrix_dim ici_size dcn_size num_devices num_elements n_repeats num_runs size m k n"
PARSERS: dict[str, Callable[[object], Any]] = {
    **dict.fromkeys(_POSITIVE.split(), _count),
    **dict.fromkeys(["source_id", "target_id", "device_id", "warmup_tries"], values.integer(0)),
    **dict.fromkeys(["dtype", "in_dtype", "out_dtype"], values.choice("dtype", [*ITEM_BITS, *_OTHER_DTYPES])),
    **dict.fromkeys(["mesh_shape", "sharding_strategy"], _sides),
    "data_size_mib": _mebibytes,
    "smart_chunking": values.switch,
    "transfer_type": values.choice("transfer type", ["simple", "pipelined", "pinned_memory"]),
    "direction": values.choice("direction", ["uni", "bi"]),
    "reduce_op": values.choice("reduction", ["sum", "mean", "max", "min"]),
    "op_type": values.choice("op", ["copy", "scale", "add", "triad"]),
    "op_dimension": str,
}
SAME_AS = "SAME_AS_"
SYNONYMS = {"data_size_mb": "data_size_mib", "h2d_type": "transfer_type"}


def _payload(row: Row, elements: int, is_only_moved: bool) -> Row:
    """The size in bytes, and xrt's dtype. Two float4 values move as one byte."""
    dtype = row["dtype"]
    if dtype not in ITEM_BITS or (ITEM_BITS[dtype] < 8 and not is_only_moved):
        raise UnsupportedError(f"xrt cannot run this benchmark in {dtype}")
    size = max(1, elements * ITEM_BITS[dtype] // 8)
    return {"size": size, "dtype": "float8_e4m3fn" if ITEM_BITS[dtype] < 8 else dtype}


def _host_device(name: str, row: Row) -> list[Row]:
    size, how = round(row["data_size_mib"] * MIB), row["transfer_type"]
    devices = row["num_devices"]
    case = {"size": size, "devices": 1} if devices == 1 else {"total_size": size, "devices": devices}
    if how == "pipelined":  # xrt's chunk is split over the devices.
        return [case | {"strategy": how, "chunk_size": _PIPELINED_CHUNK * devices}]
    plain = "chunked" if row["smart_chunking"] else "simple"
    return [case | {"strategy": "pinned" if how == "pinned_memory" else plain}]


def _one_way(name: str, row: Row) -> list[Row]:
    direction = "h2d" if name == "host_to_device" else "d2h"
    return [{"size": round(row["data_size_mib"] * MIB), "devices": 1, "direction": direction}]


def chosen_axes(row: Row) -> list[int]:
    mesh = values.sides_of(row["mesh_shape"])
    strategy = values.sides_of(row["sharding_strategy"] or row["mesh_shape"])
    if len(strategy) != len(mesh):
        raise ValueError(f"sharding_strategy needs a size for each axis of the mesh {row['mesh_shape']}")
    axes = [axis for axis, side in enumerate(strategy) if side > 1]
    if math.prod(mesh[axis] for axis in axes) == 1:
        raise ValueError(
            f"no chosen axis of the mesh {row['mesh_shape']} is longer than 1, so nothing would move"
        )
    return axes


def _on_mesh(name: str, row: Row) -> list[Row]:
    op = OPS.get(name, name)
    block = row["matrix_dim"] * (256 if op == "reduce_scatter" else 8 * 128)
    case = {"op": op, **_payload(row, block, op in ("all_gather", "all_to_all")), "mesh": row["mesh_shape"]}
    if op == "all_reduce":  # A mean moves what a sum does.
        case["reduce"] = "sum" if row["reduce_op"] == "mean" else row["reduce_op"]
    is_for_each_rank = op in ("all_gather", "reduce_scatter")
    if row["mesh_shape"] is None:
        if row["sharding_strategy"]:
            raise ValueError("sharding_strategy needs a mesh_shape")
        return [case | {"size": None, "part_size": case["size"]} if is_for_each_rank else case]
    axes, mesh = chosen_axes(row), values.sides_of(row["mesh_shape"])
    if (row["ici_size"] or 1) > math.prod(mesh):
        raise ValueError(f"ici_size is {row['ici_size']}, but the mesh {row['mesh_shape']} has fewer devices")
    case["size"] *= math.prod(mesh[axis] for axis in axes) if is_for_each_rank else 1
    return [case | {"axes": "".join(values.MESH_AXES[axis] for axis in axes)}]


def sliced_axes(row: Row) -> list[str]:
    return [fabric for fabric in ("dcn", "ici") if row[f"{fabric}_size"] > 1]


def _on_slices(name: str, row: Row) -> list[Row]:
    """A case for each of `sliced_axes`. Between slices, the matrix starts out sharded over them."""
    op, slices = OPS.get(name, name), row["dcn_size"]
    whole = _payload(row, row["matrix_dim"] ** 2, op not in ("all_reduce", "reduce_scatter"))
    if not sliced_axes(row):
        raise UnsupportedError("nothing would move where ici_size and dcn_size are both 1")
    if slices == 1:
        return [{"op": op, **whole, "mesh": str(row["ici_size"]), "axes": "x"}]
    case = {"op": op, **whole, "mesh": f"{slices}x{row['ici_size']}"}
    across = whole["size"] if op == "all_gather" else max(1, whole["size"] // slices)
    on_axis = {"dcn": case | {"size": across, "axes": "x"}, "ici": case | {"axes": "y"}}
    return [on_axis[fabric] for fabric in sliced_axes(row)]


def _send_recv(name: str, row: Row) -> list[Row]:
    if row["source_id"] == row["target_id"]:
        raise UnsupportedError("nothing would move where source_id is target_id")
    pair = f"{row['source_id']}-{row['target_id']}"
    return [{**_payload(row, row["num_elements"], True), "scope": "within_host", "pairs": pair}]


def _device_to_device(name: str, row: Row) -> list[Row]:
    case = _payload(row, 1, True) | {"size": round(row["data_size_mib"] * MIB)}
    direction = "both" if row["direction"] == "bi" else "one_way"
    return [case | {"scope": "device", "pairs": "all", "direction": direction}]


def _hbm(name: str, row: Row) -> list[Row]:
    op = row.get("op_type", "copy")
    return [{"op": op, **_payload(row, row.get("size") or row["num_elements"], op == "copy")}]


def _gemm(name: str, row: Row) -> list[Row]:
    given, out = row["in_dtype"], row["out_dtype"]
    wide = ("bfloat16", "float16", "float32")
    if given not in (*wide, "float8_e4m3fn") or out not in wide:
        raise UnsupportedError(f"xrt has no matmul from {given} to {out}")
    lengths = {length: row[length] for length in "mkn"}
    return [lengths | {"dtype": given, "out_dtype": None if out == "float32" else out}]


Default = Callable[[Row], Any] | str | int | None


@dataclass(frozen=True)
class Benchmark:
    kind: str
    cases: Callable[[str, Row], list[Row]]
    required: tuple[str, ...]
    defaults: dict[str, Default] = field(default_factory=dict)

    @property
    def parameters(self) -> list[str]:
        return [*self.required, *self.defaults, "num_runs", "warmup_tries"]


_BF16: dict[str, Default] = {"dtype": "bfloat16"}
# A family is the benchmarks that share their parameters and their result columns.
FAMILIES = {
    "host_device": Benchmark(
        "host_device",
        _host_device,
        ("data_size_mib",),
        {
            "transfer_type": "simple",
            "num_devices": lambda row: 2 if row["transfer_type"] == "pipelined" else 1,
            "smart_chunking": False,
        },
    ),
    "mesh": Benchmark(
        "collective",
        _on_mesh,
        ("matrix_dim",),
        _BF16
        | dict.fromkeys(["mesh_shape", "sharding_strategy", "ici_size", "op_dimension"])
        | {"reduce_op": "sum"},
    ),
    "sliced": Benchmark("collective", _on_slices, ("matrix_dim", "ici_size"), _BF16 | {"dcn_size": 1}),
    "send_recv": Benchmark(
        "link", _send_recv, ("source_id", "target_id", "num_elements"), _BF16 | {"n_repeats": None}
    ),
    "hbm_copy": Benchmark("memory", _hbm, ("num_elements",), _BF16),
    "one_way": Benchmark("host_device", _one_way, ("data_size_mib",)),
    "device_to_device": Benchmark(
        "link", _device_to_device, ("data_size_mib",), _BF16 | {"direction": "uni"}
    ),
    "hbm_bandwidth": Benchmark("memory", _hbm, ("size",), _BF16 | {"op_type": "copy", "device_id": None}),
    "gemm": Benchmark(
        "matmul",
        _gemm,
        ("m", "k", "n"),
        {
            **_BF16,
            "in_dtype": lambda row: row["dtype"],
            "out_dtype": lambda row: row["dtype"] if ITEM_BITS.get(row["dtype"], 0) > 8 else "bfloat16",
        },
    ),
}
_COLLECTIVES = (*OPS, "all_reduce", "reduce_scatter", "all_gather", "all_to_all")
OLDER = {
    "host_device": "host_device",
    **dict.fromkeys([*_COLLECTIVES, "ppermute"], "sliced"),  # Or mesh, by their parameters.
    "send_recv": "send_recv",
    **dict.fromkeys(["single_device_hbm_copy", "single_chip_hbm_copy"], "hbm_copy"),
}
CURRENT = {
    **dict.fromkeys(["host_to_device", "device_to_host"], "one_way"),
    "device_to_device": "device_to_device",
    **dict.fromkeys(_COLLECTIVES, "mesh"),
    "hbm_bandwidth": "hbm_bandwidth",
    **dict.fromkeys(["gemm_generalized", "gemm"], "gemm"),
}


def cases_of(family: str, name: str, row: Row) -> list[Row]:
    """Raises ValueError for parameters that do not go together, and UnsupportedError."""
    sampling = {"runs": row.get("n_repeats") or row.get("num_runs"), "warmup": row.get("warmup_tries")}
    given = {key: count for key, count in sampling.items() if count is not None}
    return [case | given for case in FAMILIES[family].cases(name, row)]
