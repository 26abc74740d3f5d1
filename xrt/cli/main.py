"""The `xrt` command. Each command imports what it needs itself, so `--help` and `show` stay light."""

import atexit
import functools
import gc
import json
import sys
from typing import Annotated, Any, NoReturn

import typer

from xrt.cli import cluster, compare, exits, explain, streams
from xrt.errors import StoreError
from xrt.report import text
from xrt.version import VERSION


class _Command(typer.Typer):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        streams.outlast_readers()
        return super().__call__(*args, **kwargs)


app = _Command(
    no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
)
app.add_typer(cluster.app, name="cluster")

ConfigName = Annotated[str, typer.Argument(metavar="CONFIG", help="A name from `xrt list`, or a YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Config overrides, such as pod.hosts=4.")
]
RunPath = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or URI.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"xrt {VERSION}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Measure and check a multi-host TPU pod from one Ray job."""


@app.command()
def run(config: ConfigName, overrides: Overrides = None) -> NoReturn:
    """Run a config on a pod and store the results.

    Exits with 0 if it passed, 1 if a check or gate failed, 2 on bad input, and 3 if it could not finish.
    """
    _drive("run", config, overrides or [])


@app.command()
def ab(
    config: Annotated[
        str, typer.Argument(metavar="CONFIG", help="A config, or a stored run whose config to use.")
    ],
    overrides: Overrides = None,
    a: Annotated[
        list[str] | None, typer.Option("--a", metavar="KEY=VALUE", help="An override for side A. Repeatable.")
    ] = None,
    b: Annotated[
        list[str] | None, typer.Option("--b", metavar="KEY=VALUE", help="An override for side B. Repeatable.")
    ] = None,
    margin: compare.Margin = None,
    budget: Annotated[
        str | None, typer.Option(metavar="SECONDS", help="Stop adding rounds after this long. Default: 300.")
    ] = None,
) -> NoReturn:
    """Run two settings in turns on one pod, and say whether B is slower than A or changes the results.

    Exits with 0 if no regression is shown, 1 if one is, 2 on bad input, and 3 if it could not finish.
    """
    keys = [f"ab.{name}={at}" for name, at in (("margin", margin), ("budget", budget)) if at is not None]
    _drive("ab", config, [*(overrides or []), *keys], a=a or [], b=b or [])


@app.command()
def resume(
    path: RunPath,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="KEY=VALUE", help="Only timeouts.*, retry.* and ab.budget may change."),
    ] = None,
) -> NoReturn:
    """Finish an interrupted run: run its pending and errored cases. Exits as `run` does."""
    _drive("resume", path, overrides or [])


@app.command(context_settings={"ignore_unknown_options": True})
def test(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A folder, a file, or FILE::TEST.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="KEY=VALUE | OPTION", help="Overrides such as pod.hosts=4, and pytest's options."
        ),
    ] = None,
) -> NoReturn:
    """Run your pytest suite on every host of a pod in lockstep. Exits as `run` does."""
    from xrt.config.load import suite_config

    with exits.plain_errors():
        config, overrides = suite_config(path, arguments or [])
    _drive("run", config, overrides)


def _drive(command: str, source: str | dict[str, Any], overrides: list[str], **sides: list[str]) -> NoReturn:
    exits.stop_on_signals()
    with exits.plain_errors():
        try:
            from xrt import api
            from xrt.report.summary import outcome, print_summary

            result = getattr(api, command)(source, overrides=overrides, **sides)
        except (KeyboardInterrupt, StoreError) as error:  # Once a run is open, it records these itself.
            exits.end_unread(error)
        try:
            print_summary(result, text.console())
        except StoreError as error:  # The verdict is stored, and stands.
            exits.print_error(f"no summary: {error}")
    print(json.dumps(outcome(result)), flush=True)
    atexit.register(gc.freeze)  # Skips a slow final collection of all that JAX and Ray imported.
    sys.exit(exits.FOR_STATUS[result.status])


@app.command()
def plan(
    config: ConfigName,
    overrides: Overrides = None,
    as_json: AsJson = False,
    lowers: Annotated[
        bool,
        typer.Option("--lower", help="Also lower every program for the configured slice. Needs no libtpu."),
    ] = False,
    compiles: Annotated[
        bool,
        typer.Option(
            "--compile",
            help="Also put every program through the TPU compiler. Needs the tpu extra, and no TPU.",
        ),
    ] = False,
) -> None:
    """List a config's cases and their memory, without a pod.

    With --lower or --compile, exits with 1 if that fails for a case that a run would not skip.
    """
    from xrt.config.load import load_config, naming_the_file

    with exits.plain_errors():
        loaded = load_config(config, overrides or [])
        # Only now, so that a mistake in the file is reported without waiting for JAX to import.
        from xrt.orchestrator.planning.preview import describe_plan, would_fail
        from xrt.report.listings import print_plan

        with naming_the_file(config, overrides or []):
            say = functools.partial(text.console(stderr=True).print, soft_wrap=True)
            planned = describe_plan(loaded, lowers=lowers, compiles=compiles, say=say)
    if as_json:
        print(json.dumps(planned))
    else:
        print_plan(planned, text.console())
    if would_fail(planned):
        sys.exit(exits.FOR_STATUS["failed"])


@app.command()
def show(path: RunPath, as_json: AsJson = False) -> None:
    """Summarise a stored run, finished or not."""
    from xrt.report.summary import print_summary, summarize
    from xrt.results.run import load_run

    with exits.plain_errors():
        if as_json:
            print(json.dumps(summarize(load_run(path))))
        else:
            print_summary(load_run(path), text.console())


app.command()(compare.compare)


@app.command()
def report(
    path: RunPath,
    to: Annotated[
        str | None, typer.Option(metavar="PATH", help="Where to write. Default: RUN/report.html.")
    ] = None,
) -> None:
    """Write a stored run, or the history of a folder of runs, as one HTML page that works offline."""
    from xrt.report.page.document import write_history, write_page
    from xrt.results.run import holds_run, load_run

    with exits.plain_errors():
        print(f"Wrote {write_page(load_run(path), to) if holds_run(path) else write_history(path, to)}")


@app.command()
def export(
    path: RunPath,
    form: Annotated[str, typer.Option("--format", metavar="FORMAT", help="csv, junit or perfetto.")],
    to: Annotated[str, typer.Option(metavar="PATH", help="A file or URI.")],
) -> None:
    """Write a stored run in another tool's format."""
    from xrt.report.exports import export_run

    with exits.plain_errors():
        print(f"Wrote {export_run(path, form, to, print)}")


app.command()(explain.explain)


@app.command("list")
def list_catalogue(
    kinds: Annotated[
        list[str] | None, typer.Argument(metavar="KIND", help="A stage kind's name, or MODULE:CLASS.")
    ] = None,
) -> None:
    """List the configs, flag sets, stage kinds and checks, or only the stage kinds that you name."""
    with exits.plain_errors():
        from xrt.orchestrator.planning.catalogue import describe_catalogue
        from xrt.report.listings import print_catalogue

        print_catalogue(describe_catalogue(kinds or []), text.console())


def run_pipeline(file: str, config: str) -> NoReturn:
    """Makes a pipeline file a script: runs it on `config`, with overrides from the command line."""
    app(["run", config, f"pipeline={file}", *sys.argv[1:]], prog_name="xrt")
    raise AssertionError("the command always exits")
