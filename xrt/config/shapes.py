"""The slice that the flags of `xrt cluster` describe."""

from xrt.config import hardware, values
from xrt.config.hardware import SliceShape
from xrt.errors import InputError

_DEFAULT_TOPOLOGY = "4x4"


def choose_shape(accelerator: str, topology: str | None, chips_per_host: int | None) -> SliceShape:
    given = values.parse("--topology", values.optional(values.topology), topology)
    name, sides = values.parse("--accelerator", lambda name: hardware.slice_named(name, given), accelerator)
    shapes = hardware.slice_shapes(name, sides or _DEFAULT_TOPOLOGY)
    for shape in shapes:
        if chips_per_host in (None, shape.chips_per_host):
            return shape
    counts = " or ".join(str(shape.chips_per_host) for shape in shapes)
    raise InputError(f"--chips-per-host: the hosts of a {shapes[0]} slice hold {counts} chips")
