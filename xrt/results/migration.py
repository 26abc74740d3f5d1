"""Gives the parts of older runs the columns that stage kinds now declare. Their kinds were a closed list."""

import json

import pyarrow as pa
import pyarrow.compute as pc

from xrt.results.traits import Traits

DECLARED = frozenset({"traits", "collective", "bus_factor"})
SOURCES = ("op", "group_size")  # Those of `timings` follow from these.
_SIZES = ("size", "total_size", "part_size")
_UNITS = dict.fromkeys([*_SIZES, "chunk_size"], "bytes") | dict.fromkeys(["model", "weights"], "checkpoint")
_LABELS = dict.fromkeys(["check", "target", "op", *_SIZES, "model"], "always") | dict.fromkeys(
    ["client", "strategy", "mode", "scope", "reduce", "dtype", "kernel"], "value"
)
_PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1}
_FACTORS = {"ppermute": 1, "broadcast": 1, "copy": 2, "scale": 2, "add": 3, "triad": 3}
_COLLECTIVE = (*_PASSES, "ppermute", "broadcast", "function", "train_step", "prefill", "decode")


def migrated(rows: pa.Table) -> pa.Table:
    """Takes a part of `cases` or of `timings`."""
    if "params" in rows.column_names:
        traits = map(_traits, rows["kind"].to_pylist(), rows["params"].to_pylist())
        return rows.append_column("traits", pa.array(map(json.dumps, traits), pa.string()))
    ops, members = rows["op"], pc.cast(rows["group_size"], pa.float64())
    of_rings = pc.divide(pc.multiply(_looked_up(ops, _PASSES), pc.subtract(members, 1)), members)
    factors, collective = (
        pc.coalesce(of_rings, _looked_up(ops, _FACTORS)),
        pc.is_in(ops, pa.array(_COLLECTIVE)),
    )
    return rows.append_column("bus_factor", factors).append_column("collective", collective)


def _traits(kind: str, written: str) -> Traits:
    params = json.loads(written)
    return Traits(
        units=_UNITS,
        labels=_LABELS | ({"op": "heading"} if "size" in params else {}),
        load=[name for name in (*_SIZES, "m", "batch") if name in params],
        is_fixed=params.get("pairs") not in (None, "auto", "all"),
        shows_ran=kind in ("function", "spmd", "fuzz")
        or (params.get("strategy") == "chunked" and not params.get("chunk_size")),
    )


def _looked_up(ops: pa.ChunkedArray, factors: dict[str, int]) -> pa.ChunkedArray:
    return pa.array(factors.values(), pa.float64()).take(pc.index_in(ops, pa.array(list(factors))))
