"""A CSV file with one case a row, as a spreadsheet saves it."""

import csv
import io
import itertools
import re
from collections.abc import Collection
from pathlib import Path

from xrt.config import values
from xrt.config.files import read_text
from xrt.config.limits import MAX_CASES
from xrt.config.microbenchmarks.benchmarks import SYNONYMS
from xrt.config.paths import user_path
from xrt.errors import InputError

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 50
_COMMENT = re.compile(r"#+(\s|$)")  # Without the space it may be a formula's error, such as #N/A.
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\N{RIGHT SINGLE QUOTATION MARK}\s])\d{3}(\1\d{3})*")


def find(name: str, config: Path) -> Path:
    """In the working directory, then beside the config."""
    given = user_path(name)
    places = list(dict.fromkeys([given, config.parent / given, config.parent / given.name]))
    found = next(filter(Path.is_file, places), None)
    if found is None:
        raise InputError(f"no such file; looked for {', '.join(map(str, places))}")
    return found


def read(path: Path, parameters: Collection[str]) -> list[tuple[int, dict[str, str]]]:
    """Each row's line, and its filled cells. The header is the first line that names a parameter."""
    # Only a comment can be other than ASCII, so a code page needs no guess.
    lines = io.StringIO(read_text(path, errors="replace"), newline=None).readlines()
    try:
        start, delimiter, header = _header(path, lines, parameters)
        reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
        rows = ((start + 1 + reader.line_num, cells) for cells in reader if _is_data(cells))
        listed = list(itertools.islice(rows, MAX_CASES + 1))
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV: {error}") from None
    if len(listed) > MAX_CASES:
        raise InputError(f"{path} has more rows than the limit of {MAX_CASES:,} cases")
    parsed = [
        (line, _row(f"{path}: line {line}", header, cells, delimiter, parameters)) for line, cells in listed
    ]
    cases = [(line, row) for line, row in parsed if row.keys() & parameters]  # Others hold only a note.
    if not cases:
        raise InputError(f"{path} has no row under its header")
    return cases


def _is_data(cells: list[str]) -> bool:
    return any(map(str.strip, cells)) and not _COMMENT.match(cells[0])


def _header(path: Path, lines: list[str], parameters: Collection[str]) -> tuple[int, str, list[str]]:
    known = {values.folded(at): SYNONYMS.get(at, at) for at in (*parameters, *SYNONYMS)}

    def names(line: str, delimiter: str) -> list[str]:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        return [known.get(values.folded(cell), cell.strip()) for cell in cells]

    for number, line in enumerate(lines[:_MOST_TITLE_LINES]):
        counts = {at: sum(name in parameters for name in names(line, at)) for at in _DELIMITERS}
        delimiter = max(counts, key=counts.__getitem__)
        if counts[delimiter] and not _COMMENT.match(line):
            header = names(line, delimiter)
            if twice := [name for name in parameters if header.count(name) > 1]:
                raise InputError(f"{path}: line {number + 1}: two columns are named {twice[0]}")
            return number, delimiter, header
    raise InputError(f"{path} has no header that names any of {', '.join(parameters)}")


def _row(
    where: str, header: list[str], cells: list[str], delimiter: str, parameters: Collection[str]
) -> dict[str, str]:
    named = len(header) - len(list(itertools.takewhile(lambda name: not name, reversed(header))))
    if any(map(str.strip, cells[named:])):
        raise InputError(f"{where}: there are {len(cells)} cells under a header of {named}")
    if len(cells) < len(header) and any(name in parameters for name in header[len(cells) :]):
        raise InputError(f"{where}: there are only {len(cells)} cells under a header of {len(header)}")
    row = {name: cell.strip() for name, cell in zip(header, cells, strict=False) if name and cell.strip()}
    return {
        name: _ungrouped(f"{where}: {name}", cell, delimiter) if name in parameters else cell
        for name, cell in row.items()
    }


def _ungrouped(where: str, cell: str, delimiter: str) -> str:
    """A spreadsheet saves a number as it shows it."""
    if re.fullmatch(r"0\d+", cell):
        raise InputError(f"{where}: {cell} is ambiguous; write a plain decimal number, with no separator")
    if (shown := re.fullmatch(r"\d[.,](\d+)E\+(\d\d)", cell)) and len(shown[1]) < int(shown[2]):
        raise InputError(f"{where}: {cell} may have been rounded for display; save it with all its digits")
    grouped = _GROUPED.fullmatch(cell)
    if grouped is None:
        return re.sub(r"^(\d+),(\d{1,2})$", r"\1.\2", cell) if delimiter != "," else cell
    # A file that is split at commas comes from a place where a comma is no decimal mark.
    if not grouped[2] and (grouped[1] == "." or (grouped[1] == "," and delimiter != ",")):
        raise InputError(f"{where}: {cell} could be thousands or a fraction; write it with no separator")
    return cell.replace(grouped[1], "")
