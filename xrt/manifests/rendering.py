"""Fills a template, and puts the result where it was asked for."""

import math
import sys
from dataclasses import dataclass

import jinja2
import yaml

from xrt.config.hardware import SliceShape
from xrt.config.paths import user_path
from xrt.config.shipped import CLUSTER
from xrt.errors import InputError
from xrt.wording import plural


@dataclass(frozen=True)
class Machines:
    """A row of cluster/machines.yaml."""

    gke_accelerator: str
    gke_machine: str
    workload_policy: bool = False
    vm_runtime: str | None = None
    vm_type: str | None = None


def machines_for(shape: SliceShape) -> Machines:
    return Machines(**yaml.safe_load((CLUSTER / "machines.yaml").read_bytes())[shape.accelerator])


def render(template: str, shape: SliceShape, slices: int, **fields: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(CLUSTER / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quoted"] = _quoted
    hosts, chips = plural(slices * shape.hosts, "host"), plural(shape.chips_per_host, "chip")
    return environment.get_template(f"{template}.yaml.j2").render(
        shape=shape,
        slices=slices,
        machines=machines_for(shape),
        summary=f"{slices} x {shape}: {hosts} of {chips}",
        **fields,
    )


def _quoted(text: str) -> str:
    """One line of ASCII, which YAML reads as this text. JSON's escapes would split an emoji in two."""
    return yaml.safe_dump(text, default_style='"', width=math.inf).rstrip("\n")


def deliver(manifest: str, to: str | None) -> None:
    if to is None:
        sys.stdout.write(manifest)
        return
    try:
        user_path(to).write_text(manifest, encoding="utf-8")
    except OSError as error:
        raise InputError(f"--to: cannot write '{to}': {error.strerror}") from None
