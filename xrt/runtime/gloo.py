"""Works round a fault of gloo, which carries collectives between CPU hosts.

On JAX 0.10 a reduce-scatter sets the send buffers of some sockets to the size of its smallest message.
Large collectives over loopback then take seconds, or stall.
"""

import socket

from xrt.runtime.program import Program
from xrt.runtime.sockets import on_each_tcp_socket

_TOO_SMALL = 128 * 1024  # Two of loopback's segments.
_AMPLE = 8 * 1024 * 1024  # The kernel caps it.


def shrinks_sockets(program: Program) -> bool:
    devices = program.signature.devices
    crosses_hosts = len({device.process_index for device in devices}) > 1
    return devices[0].platform == "cpu" and crosses_hosts and "reduce_scatter" in program.stablehlo


def restore_send_buffers() -> None:
    on_each_tcp_socket(_restore)


def _restore(own: socket.socket) -> None:
    if own.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) < _TOO_SMALL:
        own.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _AMPLE)
