"""Adds up and words rows of the table `collectives`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

Row = Mapping[str, Any]
_ALIKE = ("op", "axes", "dtype", "fabric", "origin", "source")


def total_bytes(rows: Iterable[Row], count: str = "count") -> int:
    """Leaves out those whose count is not known."""
    return sum(row["bytes"] * (row[count] or 0) for row in rows)


def described(row: Row) -> str:
    of, at = (
        f" {word} {row[name]}" if row[name] else "" for word, name in (("of", "operand"), ("at", "source"))
    )
    return f"the {row['op']}{of} over {', '.join(row['axes'])}{at}"


def grouped(rows: Iterable[Row]) -> list[dict[str, Any]]:
    """Like collectives of one line together, the largest first. One with no count is taken once."""
    groups = defaultdict(list)
    for row in rows:
        groups[str([row["count"] is None, *map(row.get, _ALIKE)])].append(row)
    summed = [
        {name: own[0][name] for name in _ALIKE}
        | {
            "count": None if own[0]["count"] is None else sum(row["count"] for row in own),
            "total_bytes": sum(row["bytes"] * (row["count"] or 1) for row in own),
            "operands": list(dict.fromkeys(row["operand"] for row in own if row["operand"])),
        }
        for own in groups.values()
    ]
    return sorted(summed, key=lambda group: -group["total_bytes"])


def gathered_inputs(groups: Iterable[Row]) -> list[str]:
    """Those that the compiler all-gathers, which is right for FSDP and otherwise mostly a mistake."""
    gathers = (group for group in groups if (group["op"], group["origin"]) == ("all_gather", "compiler"))
    return list(dict.fromkeys(name for group in gathers for name in group["operands"]))
