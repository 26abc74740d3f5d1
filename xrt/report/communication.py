"""What a function communicates, in a few lines."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from xrt.config.values import format_size
from xrt.results.communication import gathered_inputs
from xrt.wording import plural

Group = Mapping[str, Any]
SHOWN = 6
_MARKS = {"user": "", "autodiff": "**", "compiler": "*"}
_LEGEND = {
    "compiler": "* The compiler inserted this collective for that line.",
    "autodiff": "** This collective comes from the gradient of that line.",
}


def lead(groups: Sequence[Group]) -> str:
    counted = [group for group in groups if group["count"] is not None]
    if not groups:
        return "A call runs no collective."
    by_axes = Counter[str]()
    for group in counted:
        by_axes[" and ".join(group["axes"])] += group["total_bytes"]
    shares = ", ".join(f"{format_size(size)} over {axes}" for axes, size in by_axes.most_common())
    sure = f"A call moves {f'{format_size(by_axes.total())}: ' * (len(by_axes) > 1)}{shares}."
    if len(counted) == len(groups):
        return sure
    unsure = "Collectives marked ? run a data-dependent number of times, so their size is for one execution."
    return f"{sure} {unsure}" if counted else unsure


def table_rows(groups: Sequence[Group], shown: int = SHOWN) -> list[dict[str, str]]:
    return [
        {
            "collective": f"{group['op']}{_MARKS[group['origin']]} at {_short(group['source'], groups)}",
            "axes": ",".join(group["axes"]),
            "dtype": group["dtype"],
            "count": "?" if group["count"] is None else str(group["count"]),
            "in all": format_size(group["total_bytes"]),
            **({"fabric": group["fabric"]} if group["fabric"] else {}),
        }
        for group in groups[:shown]
    ]


def notes(groups: Sequence[Group], shown: int = SHOWN) -> Iterator[str]:
    if rest := groups[shown:]:
        yield f"... and {len(rest)} more, with {format_size(sum(at['total_bytes'] for at in rest))} in all."
    if marked := [
        said for origin, said in _LEGEND.items() if any(at["origin"] == origin for at in groups[:shown])
    ]:
        yield " ".join(marked)
    if names := gathered_inputs(groups):
        more = f" and {plural(len(names) - 2, 'more input')}" if len(names) > 2 else ""
        yield f"The compiler gathers {', '.join(names[:2])}{more} on every call."


def _short(source: str | None, groups: Sequence[Group]) -> str:
    """The source line without its folders, unless two files have the same name."""
    files = {group["source"].rpartition(":")[0] for group in groups if group["source"]}
    are_distinct = len({PurePath(file).name for file in files}) == len(files)
    return "an unknown line" if source is None else PurePath(source).name if are_distinct else source
