"""`xrt cluster`."""

import contextlib
import shlex
import sys
from typing import Annotated

import typer

from xrt.cli import exits
from xrt.config.shapes import choose_shape
from xrt.wording import plural

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Bring up a cluster to run on.")

Accelerator = Annotated[str, typer.Option(help="v4, v5e, v5p, v6e or 7x, or a pod type such as v6e-16.")]
Topology = Annotated[
    str | None, typer.Option(help="The chips of one slice. Default: the pod type's, or 4x4.")
]
Slices = Annotated[int, typer.Option(min=1, help="How many slices.")]
ChipsPerHost = Annotated[int | None, typer.Option(help="Give 4 to split a 2x4 slice over two hosts.")]
To = Annotated[str | None, typer.Option(metavar="FILE", help="Write here, and not to standard output.")]


def _say(notice: str) -> None:
    print(notice, file=sys.stderr)


@app.command()
def sim(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND", help="Run this on the slice, then exit with its status."),
    ] = None,
    accelerator: Accelerator = "v6e",
    topology: Topology = None,
    slices: Slices = 1,
    chips_per_host: ChipsPerHost = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The job server's port; 0 finds one.")] = 0,
) -> None:
    """Simulate a TPU slice on this machine, for runs with pod.platform=cpu."""
    from xrt.pod.errors import PodError
    from xrt.pod.sim import simulate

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


@app.command()
def kuberay(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="CONFIG KEY=VALUE", help="The job's arguments to `xrt run`. Default: accept."),
    ] = None,
    accelerator: Accelerator = "v6e",
    topology: Topology = None,
    slices: Slices = 1,
    chips_per_host: ChipsPerHost = None,
    kind: Annotated[str, typer.Option(help="job runs once and ends; cluster stays up.")] = "job",
    out: Annotated[
        str | None, typer.Option(help="A job's results: gs://BUCKET/RUN, or a folder on --volume.")
    ] = None,
    volume: Annotated[
        str | None,
        typer.Option(
            metavar="CLAIM[:PATH]", help="A volume claim to mount on the head, at /results or PATH."
        ),
    ] = None,
    image: Annotated[str | None, typer.Option(help="Your build of cluster/Dockerfile.")] = None,
    name: Annotated[
        str | None, typer.Option(help="The resource's name. Default: xrt-CONFIG, or xrt for a cluster.")
    ] = None,
    namespace: Annotated[
        str | None, typer.Option(help="The Kubernetes namespace. Default: kubectl's.")
    ] = None,
    service_account: Annotated[str | None, typer.Option(help="The pods' Kubernetes account.")] = None,
    node_selector: Annotated[
        list[str] | None,
        typer.Option(metavar="LABEL=VALUE", help="A label that each TPU node must also have."),
    ] = None,
    retries: Annotated[int, typer.Option(min=0, max=1000, help="How often a failed job is resumed.")] = 2,
    plan: Annotated[
        bool, typer.Option(help="Check the job's config first. This needs its files on this machine.")
    ] = True,
    to: To = None,
) -> None:
    """Write a RayJob or a RayCluster for KubeRay on GKE."""
    from xrt.manifests.entrypoint import Job
    from xrt.manifests.kuberay import Pods, kuberay_manifest
    from xrt.manifests.rendering import deliver

    with exits.plain_errors():
        shape = choose_shape(accelerator, topology, chips_per_host)
        pods = Pods(image, namespace, service_account, volume, node_selector or [])
        job = Job(arguments or [], out, retries, plan)
        deliver(kuberay_manifest(shape, slices, kind, name, pods, job, _say), to)


@app.command()
def gce(
    project: Annotated[str, typer.Option(help="The Google Cloud project's id.")],
    zone: Annotated[str, typer.Option(help="Where you have TPU quota, such as us-east5-b.")],
    accelerator: Accelerator = "v6e",
    topology: Topology = None,
    slices: Slices = 1,
    chips_per_host: ChipsPerHost = None,
    capacity: Annotated[str, typer.Option(help="on-demand, spot or reserved.")] = "on-demand",
    runtime_version: Annotated[
        str | None, typer.Option(help="The TPU VMs' software. Default: the generation's own.")
    ] = None,
    name: Annotated[str, typer.Option(help="The cluster's name.")] = "xrt",
    to: To = None,
) -> None:
    """Write a file for `ray up`, which starts a head and TPU VMs."""
    from xrt.manifests.gce import Cloud, launcher_file
    from xrt.manifests.rendering import deliver

    with exits.plain_errors():
        shape = choose_shape(accelerator, topology, chips_per_host)
        deliver(launcher_file(shape, slices, name, Cloud(project, zone, capacity, runtime_version)), to)
