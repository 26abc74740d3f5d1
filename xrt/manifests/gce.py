"""`xrt cluster gce`: a file for Ray's cluster launcher."""

from dataclasses import dataclass

from xrt.config import hardware, values
from xrt.config.hardware import SliceShape
from xrt.errors import InputError
from xrt.manifests import names
from xrt.manifests.rendering import machines_for, render

_capacity = values.choice("capacity", ("on-demand", "spot", "reserved"))


@dataclass(frozen=True)
class Cloud:
    """As the flags gave them."""

    project: str
    zone: str
    capacity: str
    runtime_version: str | None


def launcher_file(shape: SliceShape, slices: int, name: str, cloud: Cloud) -> str:
    usual_runtime = machines_for(shape).vm_runtime
    if usual_runtime is None:
        raise InputError(
            f"--accelerator: Ray's launcher cannot start {shape.accelerator} VMs; use `xrt cluster kuberay`"
        )
    usual = hardware.slice_shapes(shape.accelerator, shape.topology)[0]
    if shape != usual:
        raise InputError(
            f"--chips-per-host: as a TPU VM, {shape} is one host of {usual.chips_per_host} chips; "
            "`xrt cluster kuberay` can make it two"
        )
    zone = names.ZONE.check("--zone", cloud.zone)
    return render(
        "gce",
        shape,
        slices,
        name=names.LAUNCHER_CLUSTER.check("--name", name),
        project=names.PROJECT.check("--project", cloud.project),
        zone=zone,
        region=zone.rsplit("-", 1)[0],
        capacity=values.parse("--capacity", _capacity, cloud.capacity),
        runtime=names.RUNTIME_VERSION.check_given("--runtime-version", cloud.runtime_version)
        or usual_runtime,
    )
