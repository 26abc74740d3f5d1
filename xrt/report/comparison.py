"""A comparison in the terminal and as Markdown."""

import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from xrt.analysis.comparison.verdict import STATUSES
from xrt.analysis.comparison.wording import headline
from xrt.report import text
from xrt.report.comparison_sections import NUMERIC, Section, advice, preface, sections

# Words, and punctuation that means nothing inside a line. Names like a.com, @me and #1 would become links.
_PLAIN = re.compile(r"\(?[A-Za-z0-9]+(?:(?:[_=/-]|\.(?=\d))[A-Za-z0-9]+)*%?\)?[,.:;]?|->")
_LIST_NUMBER = re.compile(r"\d+[.)]")


def print_comparison(found: dict[str, Any], console: Console) -> None:
    print_verdict(found, console)
    print_details(found, console)


def print_verdict(found: dict[str, Any], console: Console) -> None:
    verdict, why = headline(found)
    colour = (
        "yellow" if found["verdict"] == "inconclusive" else text.STATUS_STYLES[STATUSES[found["verdict"]]]
    )
    console.print(Text.assemble((verdict, f"bold {colour}"), ": ", _one_line(why)))
    for at, line in enumerate(preface(found)):
        console.print(_one_line(line), soft_wrap=at < 2)  # The first two have paths.


def print_details(found: dict[str, Any], console: Console) -> None:
    wrapper = textwrap.TextWrapper(
        console.width, "  ", "    ", break_long_words=False, break_on_hyphens=False
    )
    for section in sections(found):
        console.print()
        console.print(section.title, style="bold")
        if section.rows:
            table = text.table(section.headers, [list(map(_one_line, row)) for row in section.rows], NUMERIC)
            for column in table.columns[1:]:
                column.no_wrap = True
            console.print(table)
        for line in section.lines:
            console.print(wrapper.fill(_one_line(line)), soft_wrap=True)
        if section.left_out:
            console.print(f"... and {section.left_out} more; --json has them all")
    if advised := advice(found):
        console.print(f"\n{advised[0]}")
        if advised[1]:
            console.print(f"  {_one_line(advised[1])}", soft_wrap=True)


def as_markdown(found: dict[str, Any]) -> str:
    verdict, why = headline(found)
    blocks = [f"**{verdict}**: {_quoted(why)}", *map(_quoted, preface(found))]
    for section in sections(found):
        blocks += [f"### {section.title}", "\n".join(_body(section))]
        if section.left_out:
            blocks.append(f"... and {section.left_out} more; `--json` has them all")
    if advised := advice(found):
        blocks += [advised[0], *([_code(_one_line(advised[1]))] if advised[1] else [])]
    return "\n\n".join(blocks)


def _body(section: Section) -> Iterator[str]:
    if section.rows:
        yield _table_row(section.headers)
        yield "|" + "".join("--:|" if header in NUMERIC else "---|" for header in section.headers)
        yield from map(_table_row, section.rows)
    for line in section.lines:
        yield f"- {_quoted(line)}"


def _table_row(cells: Sequence[str]) -> str:
    # A table is cut at its pipes before code spans are read.
    return "| " + " | ".join(_quoted(cell).replace("|", r"\|") for cell in cells) + " |"


def _quoted(words: str) -> str:
    """Puts whatever Markdown or GitHub could read a meaning into in code spans, where none is read."""
    return " ".join(
        word if _PLAIN.fullmatch(word) and not (at == 0 and _LIST_NUMBER.fullmatch(word)) else _code(word)
        for at, word in enumerate(_one_line(words).split())
    )


def _code(word: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", word)), default=0))
    return f"{fence} {word} {fence}" if "`" in word else f"`{word}`"


def _one_line(words: str) -> str:
    """Nothing in a name can start a line of its own, move the cursor or turn the text around."""
    return "".join(" " if unicodedata.category(at) in ("Cc", "Cf", "Zl", "Zp") else at for at in words)
