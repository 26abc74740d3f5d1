"""The pieces that terminal output is made of."""

import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from xrt.config.values import format_size
from xrt.results.traits import Traits
from xrt.wording import plural, printable

STATUS_STYLES = {"passed": "green", "failed": "red", "error": "red", "incomplete": "yellow"}
_NAMED_IN_A_NOTE = 3
_BESIDES = ("hosts", "repeat", "side", "round")  # What tells cases apart besides their parameters.
_TEXT_WIDTH = 120
_LITERAL: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False}


class _PlainConsole(Console):
    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else segment._replace(text=printable(segment.text))


def console(*, stderr: bool = False) -> Console:
    """Names and error text stay text: nothing in them is read as markup, or steers the terminal."""
    return _PlainConsole(stderr=stderr, **_LITERAL)


def as_text(write: Callable[[Console], None]) -> str:
    file = io.StringIO()
    write(_PlainConsole(file=file, width=_TEXT_WIDTH, color_system=None, force_jupyter=False, **_LITERAL))
    return file.getvalue().rstrip()


def print_grid(headers: Sequence[str], rows: Sequence[Sequence[str]], console: Console) -> None:
    """Names, then figures, which never wrap. If the names do not fit beside them, each gets its own line."""
    name_width, *widths = (max(map(cell_len, column)) for column in zip(headers, *rows, strict=True))
    gap = 2 if sum(widths) + 2 * len(widths) <= console.width else 1
    figures_width = sum(widths) + gap * len(widths)
    indent = name_width if name_width + figures_width <= console.width else 0

    def line(name: str, *cells: str) -> Text:
        made = Text(name + " " * (indent - cell_len(name)) if indent else f"{name}\n" if name else "")
        for header, cell, width in zip(headers[1:], cells, widths, strict=True):
            if header == "status":
                made.append(" " * gap + cell.ljust(width), STATUS_STYLES.get(cell, ""))
            else:
                made.append(cell.rjust(gap + width))
        made.rstrip()
        return made

    console.print(line(headers[0] if indent else "", *headers[1:]), style="bold", soft_wrap=True)
    console.print(("-" if console.options.ascii_only else "─") * (indent + figures_width), soft_wrap=True)
    console.print(Text("\n").join(line(*row) for row in rows), soft_wrap=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]], numeric: Sequence[str] = ()) -> Table:
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        made.add_column(header, justify="right" if header in numeric else "left", overflow="fold")
    for row in rows:
        made.add_row(*row)
    return made


def labels_of(cases: Sequence[Mapping[str, Any]], **replaced: object) -> list[str]:
    """Short names for the cases of one stage, as if they had those parameters, hosts or repeat."""
    settings = [at["params"] | {name: at.get(name) for name in _BESIDES} | replaced for at in cases]
    return case_labels(settings, cases[0]["traits"]) if cases else []


def case_labels(cases: Sequence[Mapping[str, Any]], traits: Traits) -> list[str]:
    """Short names for these settings. A parameter is shown if it varies, or if its kind says so."""
    names = dict.fromkeys(name for params in cases for name in params)
    varying = [name for name in names if len({params.get(name) for params in cases} - {None}) > 1]
    # A parameter that only some cases have is shown where nothing else tells them apart.
    if len({tuple(params.get(name) for name in varying) for params in cases}) < len(set(map(str, cases))):
        varying = [name for name in names if len({params.get(name) for params in cases}) > 1]
    shown = dict.fromkeys([*(name for name, label in traits["labels"].items() if label != "value"), *varying])
    return [
        " ".join(
            _written(name, params[name], name in varying, traits)
            for name in shown
            if params.get(name) is not None
        )
        for params in cases
    ]


def _written(name: str, value: Any, varies: bool, traits: Traits) -> str:
    if traits["units"].get(name) == "bytes":
        value = format_size(value)
    if traits["units"].get(name) == "checkpoint" and (pinned := re.fullmatch(r"(.+)@(\w+)", value)):
        value = PurePath(pinned[1]).name + (f"@{pinned[2][:7]}" if varies else "")
    return str(value) if name in traits["labels"] else f"{name}={value}"


def is_op_implied(op: str, case: Mapping[str, Any], is_link: bool) -> bool:
    """Whether the case's kind, its parameters or its path already tell which op was timed."""
    return is_link or op in (case["kind"], *case["params"].values())


def grouped_notes(lead: str, labels_by_note: Mapping[str, Sequence[str]]) -> Iterator[str]:
    for note, labels in labels_by_note.items():
        who = ", ".join(labels) if len(labels) <= _NAMED_IN_A_NOTE else plural(len(labels), "case")
        yield f"{f'{lead} {who}'.strip()}: {note}"


def format_seconds(seconds: float) -> str:
    for unit, scale in (("us", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds:.2f} s"


def format_number(value: float) -> str:
    if value < 1e-4:
        return "<0.0001"
    return f"{value:.0f}" if value >= 99.95 else f"{value:.3g}" if value >= 0.1 else f"{value:.4f}"


def format_percent(share: float) -> str:
    return "<1%" if share < 0.005 else f"{share:.0%}"


def format_spread(spread: float | None) -> str:
    return "-" if spread is None else format_percent(spread)
