"""`xrt export`."""

from collections.abc import Callable

from xrt.config import values
from xrt.errors import InputError
from xrt.report.junit import junit
from xrt.report.perfetto import perfetto
from xrt.report.spreadsheet import spreadsheet
from xrt.results.folder import write_file
from xrt.results.locations import without_keys
from xrt.results.run import Run, load_run, refuse_own_files

Say = Callable[[str], None]
FORMATS: dict[str, Callable[[Run, Say], bytes]] = {
    "csv": lambda run, say: spreadsheet(run),
    "junit": lambda run, say: junit(run),
    "perfetto": perfetto,
}


def export_run(path: str, form: str, to: str, say: Say) -> str:
    """Returns where it wrote."""
    write = FORMATS[values.parse("--format", values.choice("format", FORMATS), form)]
    run = load_run(path)
    refuse_own_files(run, to)
    contents = write(run, say)
    try:
        write_file(to, contents)
    except InputError as error:
        raise InputError(f"--to: {error}") from None
    return without_keys(to)
