"""The `xrt explain` command."""

import dataclasses
import functools
import json
from typing import Annotated

import typer

from xrt.cli import exits
from xrt.report import text


def explain(
    function: Annotated[
        str,
        typer.Argument(
            metavar="MODULE:FUNCTION",
            help="Takes a mesh and returns an xrt.Sharded. With --arg, any JAX function.",
        ),
    ],
    mesh: Annotated[
        str | None,
        typer.Option(
            metavar="AXES",
            help="Such as data=-1,model=4 or 2x4. With --accelerator, data,model picks the best sizes.",
        ),
    ] = None,
    axis_types: Annotated[
        str | None,
        typer.Option(metavar="TYPES", help="explicit for all axes, or for one, as in data=explicit."),
    ] = None,
    accelerator: Annotated[
        str | None,
        typer.Option(metavar="TPU", help="The TPU generation or pod type, such as v6e or v6e-256."),
    ] = None,
    topology: Annotated[
        str | None, typer.Option(metavar="SIZES", help="The chips of one slice, such as 16x16.")
    ] = None,
    slices: Annotated[int, typer.Option(min=1, metavar="COUNT", help="The number of slices.")] = 1,
    across_slices: Annotated[
        str | None, typer.Option(metavar="AXIS", help="The mesh axis that crosses slices.")
    ] = None,
    rank: Annotated[bool, typer.Option(help="Try every mesh of the slice with these axes.")] = True,
    arg: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ARRAY",
            help="An argument of a plain function, such as float32[8,8] or host:int32[4]. Repeatable.",
        ),
    ] = None,
    target: Annotated[str, typer.Option(metavar="PLATFORM", help="tpu, cuda or cpu.")] = "tpu",
    compiler: Annotated[
        str | None,
        typer.Option(metavar="TPU", help="Also check the ops with this generation's compiler, such as v6e."),
    ] = None,
    code: Annotated[bool, typer.Option("--code", help="Also print the generated executor.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say what a function communicates, which mesh is best, and what leaves the devices. Needs no TPU."""
    exits.stop_on_signals()
    with exits.plain_errors():
        from xrt.orchestrator.explaining import Request, explain_named
        from xrt.report.explanation import print_study

        where = mesh, axis_types, accelerator, topology, slices, across_slices, rank
        say = functools.partial(text.console(stderr=True).print, soft_wrap=True)
        found, study = explain_named(Request(function, arg or [], target, compiler, *where), say)
    if as_json:
        print(json.dumps(dataclasses.asdict(found) | study))
        return
    is_plain = study and not (found.fallbacks or found.unsupported)
    print("All of it runs on the devices." if is_plain else found)
    if study:
        print_study(study, text.console())
    if code:
        print(f"\n{found.code}")
