"""`xrt cluster kuberay`: a RayJob or a RayCluster for GKE."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from xrt.config import values
from xrt.config.hardware import SliceShape
from xrt.errors import InputError
from xrt.manifests import names
from xrt.manifests.entrypoint import Job, entrypoint
from xrt.manifests.rendering import machines_for, render
from xrt.manifests.storage import lasting_place, parse_volume
from xrt.version import VERSION

_LOCAL_IMAGE = f"xrt-pod:{VERSION}"
_kind = values.choice("kind", ("job", "cluster"), {"rayjob": "job", "raycluster": "cluster"})


@dataclass(frozen=True)
class Pods:
    """The pods' command-line options, not yet checked."""

    image: str | None
    namespace: str | None
    service_account: str | None
    volume: str | None
    node_selectors: Sequence[str]


def kuberay_manifest(
    shape: SliceShape,
    slices: int,
    kind: str,
    name: str | None,
    pods: Pods,
    job: Job,
    say: Callable[[str], None],
) -> str:
    volume = None if pods.volume is None else parse_volume(pods.volume)
    fields = {
        "image": names.IMAGE.check_given("--image", pods.image) or _LOCAL_IMAGE,
        "namespace": names.NAMESPACE.check_given("--namespace", pods.namespace),
        "service_account": names.OBJECT.check_given("--service-account", pods.service_account),
        "selectors": _selectors(shape, pods.node_selectors),
        "volume": volume,
    }
    if values.parse("--kind", _kind, kind) == "job":
        name = names.RAY_JOB.check_given("--name", name) or _named_after(job.config)
        command = entrypoint(job, lasting_place(job.out, volume), shape, slices, say)
    elif job.arguments or job.out is not None:
        raise InputError("a RayCluster runs no job, so it takes no config and no --out; give those to a job")
    else:
        name, command = names.RAY_CLUSTER.check_given("--name", name) or "xrt", None

    if pods.image is None:
        say(f"No registry has the image {_LOCAL_IMAGE}. Build and push cluster/Dockerfile, and give --image.")
    if slices > 1 and shape.hosts == 1:
        say("GKE documents multislice only for multi-host slices, and these slices have one host each.")
    return render("kuberay", shape, slices, name=name, entrypoint=command, retries=job.retries, **fields)


def _selectors(shape: SliceShape, given: Sequence[str]) -> dict[str, str]:
    selectors = {
        "cloud.google.com/gke-tpu-accelerator": machines_for(shape).gke_accelerator,
        "cloud.google.com/gke-tpu-topology": shape.topology,
    }
    for selector in given:
        label, _, value = names.SELECTOR.check("--node-selector", selector).partition("=")
        if selectors.setdefault(label, value) != value:
            raise InputError(f"--node-selector: {label} is already {selectors[label]}")
    return selectors


def _named_after(config: str) -> str:
    words = re.findall("[a-z0-9]+", PurePath(config).stem.lower())
    return "-".join(["xrt", *words])[: names.RAY_JOB.longest].rstrip("-")
