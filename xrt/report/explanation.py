"""What `xrt explain` prints of a target's communication, memory and meshes."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console

from xrt.config.values import format_size
from xrt.report import text
from xrt.report.stage_tables import StageView, communication_view, grid
from xrt.report.summary import print_findings, print_view
from xrt.results.communication import grouped

Row = Mapping[str, Any]
_SHOWN, _QUOTED = 12, 200
_MAY_REWRITE = (
    "This is the program as XLA partitions it. The TPU compiler may still merge, move or rewrite collectives."
)
_BOUNDS = (
    "The times are lower bounds, from published peaks with no latency: a real call takes longer. "
    "Inputs and outputs are a lower bound on memory, and temporaries are an estimate."
)
_MAYBE = "`maybe`: the inputs and outputs fit, and the estimated temporaries do not."
_OTHER_LOADS = "The inputs' shapes differ between the meshes. To rank them by rate, give Sharded its `work`."


def print_study(found: Row, console: Console) -> None:
    where = f" of {found['slice']}" if found["slice"] else ""
    heading = f"Communication on the mesh {_written(found['mesh'])}{where}"
    print_view(communication_view(heading, grouped(found["collectives"]), _SHOWN), console)
    print_findings([finding | {"attempt": 1, "stage": None} for finding in found["findings"]], console)
    print_view(StageView("On each device", None, notes=list(_costs(found))), console)
    if len(found["meshes"]) > 1:
        print_view(_ranking(found), console)
    console.print()
    console.print(f"{_BOUNDS} {_MAY_REWRITE}" if found["slice"] else _MAY_REWRITE)


def _costs(found: Row) -> Iterator[str]:
    inputs, outputs, temporaries = map(format_size, found["memory_bytes"].values())
    room = f", out of {format_size(found['device_bytes'])}" if found["slice"] else ""
    yield f"Memory{room}: {inputs} of inputs, {outputs} more of outputs, about {temporaries} of temporaries."
    if largest := [f"{name} ({format_size(size)})" for name, size in found["largest_inputs"].items()]:
        yield f"The largest inputs: {', '.join(largest)}."
    if found["slice"]:
        longest = sorted(found["traffic_seconds"].items(), key=lambda pair: -pair[1])
        traffic = (f", {text.format_seconds(at)} over {axes}" for axes, at in longest if at)
        compute = text.format_seconds(found["compute_seconds"])
        yield f"Time, at least: {compute} of matrix products{''.join(traffic)}."
    else:
        yield "For times, fabrics and the best mesh, name a slice, as in --accelerator v6e --topology 16x16."


def _ranking(found: Row) -> StageView:
    ranked: Sequence[Row] = [row for row in found["meshes"] if "error" not in row]
    # Traffic over several axes at once is mostly a few scalars.
    large = (
        axes
        for row in ranked
        for axes, at in row["traffic_seconds"].items()
        if at > row["least_seconds"] / 100
    )
    columns = dict.fromkeys([*found["mesh"], *large])
    rows = [
        {
            "mesh": _written(row["mesh"]),
            "fits": row["fits"],
            "memory": format_size(sum(row["memory_bytes"].values())),
            "at least": text.format_seconds(row["least_seconds"]),
            "compute": text.format_seconds(row["compute_seconds"]),
            **{f"[{axes}]": _time(row["traffic_seconds"].get(axes)) for axes in columns},
        }
        for row in ranked
    ]
    notes = [_MAYBE] * any(row["fits"] == "maybe" for row in ranked) + [_OTHER_LOADS] * found["loads_differ"]
    notes += ["The meshes are ranked by time per unit of `work`."] * (
        len({row["work"] for row in ranked}) > 1
    )
    for row in (row for row in found["meshes"] if "error" in row):
        why = textwrap.shorten(row["error"].splitlines()[0], _QUOTED)
        notes.append(f"Cannot run on {_written(row['mesh'])}: {why}")
    return StageView(
        "Meshes, the best first, with the least time for compute and each [axis]", None, [grid(rows)], notes
    )


def _time(seconds: float | None) -> str:
    return text.format_seconds(seconds) if seconds else "-"


def _written(mesh: Mapping[str, int]) -> str:
    return ",".join(f"{name}={size}" for name, size in mesh.items())
