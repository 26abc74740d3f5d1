"""Totals a function's collectives, and finds the fabric that each uses."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xrt.config.values import format_size
from xrt.results.communication import described, total_bytes
from xrt.sharded.communication.survey import Transfer
from xrt.topology.wiring import Wiring

_LISTED = 3


def rows_of(
    transfers: Sequence[Transfer], numbers: np.ndarray, wiring: Wiring | None
) -> list[dict[str, Any]]:
    """`numbers` are those of the mesh's devices, flattened. With no wiring, no fabric is known."""
    fabrics: dict[object, str | None] = {}
    for transfer in transfers:
        if (key := transfer.pattern) not in fabrics:
            fabrics[key] = wiring.widest_fabric(numbers[transfer.groups].tolist()) if wiring else None
    return [transfer.row(fabrics[transfer.pattern]) for transfer in transfers]


def why_beyond(transfers: Sequence[Transfer], limit: int) -> str | None:
    """Why the function fails its communication limit, if it does. Every branch counts as taken."""
    rows, allowed = [transfer.row(None) for transfer in transfers], format_size(limit)
    if endless := [row for row in rows if row["at_most"] is None]:
        return (
            f"cannot be checked against its communication_limit of {allowed}, because a loop with a "
            f"data-dependent trip count runs {described(endless[0])}"
        )
    if (total := total_bytes(rows, "at_most")) <= limit:
        return None
    largest = sorted(rows, key=lambda row: -row["bytes"] * row["at_most"])[:_LISTED]
    amount = format_size(total) if format_size(total) != allowed else f"{total:,} bytes"
    return f"moves {amount} in a call, and its communication_limit is {allowed}" + "".join(
        f"\n{format_size(total_bytes([row], 'at_most'))}: {described(row)}" for row in largest
    )
