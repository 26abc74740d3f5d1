"""`xrt compare`."""

import json
import sys
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from xrt.cli import exits
from xrt.config import values
from xrt.errors import InputError
from xrt.report import text
from xrt.wording import unknown

if TYPE_CHECKING:
    from xrt.results.history import Runs
    from xrt.results.run import Run

Margin = Annotated[
    str | None,
    typer.Option(metavar="SHARE", help="Times this close count as the same. 5% by default, and 20% on CPU."),
]
_FORMATS = ("terminal", "markdown", "json")
_A_SIDE = "A run, or a folder of runs."


def compare(
    base: Annotated[str | None, typer.Argument(metavar="BASE", help=f"The baseline. {_A_SIDE}")] = None,
    new: Annotated[str | None, typer.Argument(metavar="NEW", help=f"The runs to check. {_A_SIDE}")] = None,
    more_base: Annotated[
        list[str] | None, typer.Option("--base", metavar="RUN", help="Add a run to BASE. Repeatable.")
    ] = None,
    more_new: Annotated[
        list[str] | None, typer.Option("--new", metavar="RUN", help="Add a run to NEW. Repeatable.")
    ] = None,
    margin: Margin = None,
    form: Annotated[
        str | None, typer.Option("--format", metavar="FORMAT", help="terminal (default), markdown or json.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> NoReturn:
    """Say whether stored runs got slower, changed their results, or newly fail.

    Exits with 0 if no regression is shown, 1 if one is, 2 on bad input, and 3 if evidence is missing.
    """
    with exits.plain_errors():
        chosen, share = (
            _chosen_format(form, as_json),
            values.parse("--margin", values.optional(values.margin), margin),
        )
        from xrt.analysis.comparison import verdict
        from xrt.report.comparison import as_markdown, print_comparison

        before, after = _runs("BASE", base, more_base), _runs("NEW", new, more_new)
        # A run on both sides counts only as NEW, so a run can be compared with its own folder.
        earlier = [run for run in before if all(run.id != other.id for other in after)]
        found = verdict.compare(earlier or before, after, share)
    if chosen == "terminal":
        print_comparison(found, text.console())
    else:
        print(json.dumps(found) if chosen == "json" else as_markdown(found))
    sys.exit(exits.FOR_STATUS[verdict.STATUSES[found["verdict"]]])


def _runs(name: str, first: str | None, more: list[str] | None) -> "list[Run]":
    from xrt.results.history import Runs, load_runs

    if not (paths := [*([] if first is None else [first]), *(more or [])]):
        raise InputError(f"{name} is missing; give a run, or a folder of runs")
    return list(Runs(run for path in paths for run in _ordinary(load_runs(path))))


def _ordinary(runs: "Runs") -> "list[Run]":
    """A folder of runs also collects drills and runs of `xrt ab`, which say nothing of how runs differ."""
    kept = [run for run in runs if not (run.sides or run.drill)] or list(runs)
    for run in (run for run in runs if run not in kept):
        why = "it is a run of `xrt ab`" if run.sides else "it is a drill"
        text.console(stderr=True).print(f"Left out {run.out}: {why}.", soft_wrap=True)
    return kept


def _chosen_format(form: str | None, as_json: bool) -> str:
    if form is not None and form not in _FORMATS:
        raise InputError(f"--format: {unknown('format', form, _FORMATS)}")
    if as_json and form not in (None, "json"):
        raise InputError(f"--json and --format {form} ask for different formats; give one")
    return "json" if as_json else form or "terminal"
