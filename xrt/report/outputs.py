"""The outputs of a user's function that did not pass, as a table for each case."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from xrt.report import text
from xrt.wording import plural

Row = Mapping[str, Any]
_LISTED = 4
_SOURCES_SHOWN = 8


def table_rows(leaves: Sequence[Row], devices: int) -> list[dict[str, str]]:
    """One for each wrong leaf. `devices` is how many the case was checked on."""
    return [
        {
            "wrong": row["leaf"],
            "error": f"{row['error']:.2g}",
            "noise": f"{row['noise']:.2g}",
            "elements": text.format_percent(row["share"]) if row["share"] else "-",
            "devices": _devices(row["devices"], devices),
        }
        for row in leaves
        if row["share"] is not None
    ]


def notes(leaves: Sequence[Row]) -> Iterator[str]:
    """What the errors look like and what feeds them. Leaves of which the same is said stand together."""
    wrong = [row for row in leaves if row["share"] is not None]
    looks, feeders, blind = defaultdict(list), defaultdict(list), defaultdict(list)
    for row in wrong:
        looks[row["symptom"] or row["detail"]].append(row["leaf"])
        feeders[tuple(row["sources"])].append(row["leaf"])
    for row in leaves:
        if row["share"] is None:
            blind[row["detail"].partition("\n")[0]].append(row["leaf"])
    yield from (f"{_names(names)}: {said}" for said, names in looks.items())
    for sources, names in feeders.items():
        more = [f"and {len(sources) - _SOURCES_SHOWN} more"] if len(sources) > _SOURCES_SHOWN else []
        listed = "".join(f"\n    {source}" for source in (*sources[:_SOURCES_SHOWN], *more))
        yield f"What feeds {_names(names)}:{listed or ' only collectives that the compiler placed'}"
    if wrong:
        yield f"The reference was {wrong[0]['reference']}."
    yield from (f"Not compared: {_names(names)}: {why}" for why, names in blind.items())


def as_text(leaves: Sequence[Row], devices: int) -> list[str]:
    rows = table_rows(leaves, devices)
    return [*(", ".join(f"{name} {cell}" for name, cell in row.items()) for row in rows), *notes(leaves)]


def _names(names: Sequence[str]) -> str:
    more = f" and {plural(len(names) - _LISTED, 'more output')}" if len(names) > _LISTED else ""
    return f"{', '.join(names[:_LISTED])}{more}"


def _devices(wrong: Sequence[int], devices: int) -> str:
    if len(wrong) == devices:
        return f"all {devices}"
    return ",".join(map(str, wrong)) if len(wrong) <= 2 * _LISTED else f"{len(wrong)} of {devices}"
