"""Works round a fault of gloo, which carries collectives between CPU hosts.

On JAX 0.10 a reduce-scatter sets the send buffers of some sockets to the size of its smallest message.
Large collectives over loopback then take seconds, or stall.
"""

import contextlib
import os
import socket
from pathlib import Path

from xrt.runtime.program import Program

_TOO_SMALL = 128 * 1024  # Two of loopback's segments.
_AMPLE = 8 * 1024 * 1024  # The kernel caps it.


def shrinks_sockets(program: Program) -> bool:
    devices = program.signature.devices
    crosses_hosts = len({device.process_index for device in devices}) > 1
    return devices[0].platform == "cpu" and crosses_hosts and "reduce_scatter" in program.stablehlo


def restore_send_buffers() -> None:
    for entry in list(Path("/proc/self/fd").iterdir()):
        # Other threads open and close files meanwhile, and those are not gloo's.
        with contextlib.suppress(OSError):
            if str(entry.readlink()).startswith("socket:"):
                _restore(int(entry.name))


def _restore(descriptor: int) -> None:
    with socket.socket(fileno=os.dup(descriptor)) as own:
        is_small = own.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) < _TOO_SMALL
        if own.proto == socket.IPPROTO_TCP and is_small:
            own.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _AMPLE)
