"""`xrt cluster`."""

import contextlib
import shlex
import sys
from typing import Annotated

import typer

from xrt.cli import exits
from xrt.wording import plural

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Bring up a cluster to run on.")


@app.command()
def sim(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND", help="Run this on the slice, then exit with its status."),
    ] = None,
    accelerator: Annotated[str, typer.Option(help="v4, v5e, v5p, v6e or 7x.")] = "v6e",
    topology: Annotated[str, typer.Option(help="The chips of one slice.")] = "4x4",
    slices: Annotated[int, typer.Option(min=1, help="How many slices.")] = 1,
    chips_per_host: Annotated[int | None, typer.Option(help="4 makes a 2x4 slice two hosts.")] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The job server's port; 0 finds one.")] = 0,
) -> None:
    """Simulate a TPU slice on this machine, for runs with pod.platform=cpu."""
    from xrt.pod.errors import PodError
    from xrt.pod.sim import choose_shape, simulate

    exits.stop_on_signals()
    status = 130 if command else 0
    with exits.plain_errors(PodError), contextlib.suppress(KeyboardInterrupt):
        shape = choose_shape(accelerator, topology, chips_per_host)
        print(
            f"Starting {slices} x {shape}: {plural(slices * shape.hosts, 'simulated host')}", file=sys.stderr
        )
        with simulate(shape, slices, port) as simulated:
            if command:
                print(
                    f"The job server is at {simulated.variables['RAY_API_SERVER_ADDRESS']}", file=sys.stderr
                )
                status = simulated.run(command)
            else:
                print("# To reach the slice from another shell:")
                for name, value in simulated.variables.items():
                    print(f"export {name}={shlex.quote(value)}")
                print("# Then: ray job submit --working-dir . -- python -m xrt run smoke pod.platform=cpu")
                print("# Ready. Ctrl-C stops it.", flush=True)
                simulated.serve()
    sys.exit(status)
