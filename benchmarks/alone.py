"""A group for running a stage in this process, with no Ray."""

import jax

from xrt.stages.group import Group
from xrt.stages.wiring import Site, Wiring


def one_host() -> Group:
    devices = jax.devices()
    wiring = Wiring(
        [Site(0, 0, getattr(device, "coords", None) and tuple(device.coords)) for device in devices]
    )
    return Group({device: ordinal for ordinal, device in enumerate(devices)}, wiring, barrier=lambda: None)
