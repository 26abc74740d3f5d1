"""`xrt compare`."""

import json
import math
import sys
from typing import Annotated, NoReturn

import typer

from xrt.cli import exits
from xrt.errors import InputError
from xrt.report import text
from xrt.wording import unknown

_FORMATS = ("terminal", "markdown", "json")
_STATUSES = {"no_regression": "passed", "regression": "failed", "undecided": "incomplete"}


def compare(
    base: Annotated[str, typer.Argument(metavar="BASE", help="The earlier run's folder or URI.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The run to judge.")],
    threshold: Annotated[
        str, typer.Option(metavar="SHARE", help="How much longer a case may always take: 10% or 0.1.")
    ] = "5%",
    form: Annotated[
        str | None, typer.Option("--format", metavar="FORMAT", help="terminal (default), markdown or json.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> NoReturn:
    """Say whether NEW is slower than BASE, or newly fails.

    Exits with 0 if there is no regression, 1 if there is one, 2 on bad input, and 3 if evidence is missing.
    """
    with exits.plain_errors():
        chosen, share = _chosen_format(form, as_json), _share(threshold)
        from xrt.analysis import comparison
        from xrt.report.comparison import as_markdown, print_comparison
        from xrt.results.run import load_run

        found = comparison.compare(load_run(base), load_run(new), share)
    if chosen == "terminal":
        print_comparison(found, text.console())
    else:
        print(json.dumps(found) if chosen == "json" else as_markdown(found))
    sys.exit(exits.FOR_STATUS[_STATUSES[found["verdict"]]])


def _chosen_format(form: str | None, as_json: bool) -> str:
    if form is not None and form not in _FORMATS:
        raise InputError(f"--format: {unknown('format', form, _FORMATS)}")
    if as_json and form not in (None, "json"):
        raise InputError(f"--json and --format {form} ask for different formats; give one")
    return "json" if as_json else form or "terminal"


def _share(written: str) -> float:
    refusal = InputError(f"--threshold is '{written}', but must be a percentage or a share: 10% or 0.1")
    is_percentage = written.strip().endswith("%")
    try:
        number = float(written.strip().removesuffix("%"))
    except ValueError:
        raise refusal from None
    if not math.isfinite(number) or number < 0:
        raise refusal
    if number >= 1 and not is_percentage:
        raise InputError(f"--threshold {written} could be a percentage or a ratio; write one such as 10%")
    return number / 100 if is_percentage else number
